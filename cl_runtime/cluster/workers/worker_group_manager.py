"""Starts, replaces and stops the worker groups of one `workers` section as nodes change."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from cl_runtime.cluster.nodes import NodeInfo, WorkerResources
from cl_runtime.cluster.provisioner import WorkerProvisioner
from cl_runtime.cluster.rpc.messages import TrainRequest
from cl_runtime.cluster.runtime import is_on_cluster
from cl_runtime.cluster.workers.worker_group import WorkerGroup
from cl_runtime.config.sections.workers import WorkersConfig
from cl_runtime.errors import ConfigError
from cl_runtime.policies.scheduling.capacity_search import AutoscalerStatus
from cl_runtime.policies.scheduling.placement import (
    MARKET,
    ZONE,
    Node,
    count_on_demand,
    place_workers,
    should_grow,
)

logger = logging.getLogger(__name__)

START_TIMEOUT = 300.0
_CHECKPOINT_WAIT_SECONDS = 30.0
"""How long an idle retiring group with unsaved rounds waits for a checkpoint request."""
_RELEASE_DELAY_SECONDS = 2.0
"""How long an ended group stays listed: Ray reports its resources as free with a delay."""

CapacityGetter = Callable[[WorkerResources, Sequence[WorkerGroup]], list[Node]]
"""Returns the nodes, with the worker slots that they would have without the given groups."""
StatusGetter = Callable[[], AutoscalerStatus | None]
"""Called only when the status is needed. It returns None without an autoscaler."""


class WorkerGroupManager:
    """Routes requests to a ready group, and queues them while there is none.

    Only one thread may call `reconcile_groups` and `select_group_nodes`.
    """

    def __init__(self, config: WorkersConfig, on_change: Callable[[], None]) -> None:
        self.config, self._on_change = config, on_change
        self.groups: list[WorkerGroup] = []
        self.provisioner = WorkerProvisioner()
        self.resources: WorkerResources = {"CPU": 1}
        self.last_used = time.monotonic()
        self._lock = threading.RLock()
        self._pending: list[tuple[Future[Any], TrainRequest, Any]] = []
        self._can_launch_gpu = True
        self._replacement_since: float | None = None

    @property
    def active_groups(self) -> list[WorkerGroup]:
        """The open groups that are not retiring. The first receives new requests."""
        groups = [group for group in self.groups if group.is_open and not group.is_retiring]
        return sorted(groups, key=lambda group: (not group.is_ready, group.changed_at))

    @property
    def is_needed(self) -> bool:
        is_busy = self._pending or any(not group.get_idle_seconds() for group in self.groups)
        idle_seconds = time.monotonic() - self.last_used
        return bool(is_busy) or idle_seconds <= max(self.config.idle_timeout, 1)

    def submit_request(self, request: TrainRequest, data: Any) -> Future[Any]:
        """Request training on `data`, or a checkpoint if `data` is None."""
        future: Future[Any] = Future()
        with self._lock:
            self.last_used = time.monotonic()
            if self._pending or not self._dispatch_request(future, request, data):
                self._pending = [
                    (f, other, d)
                    for f, other, d in self._pending
                    if _get_model_key(other) != _get_model_key(request)
                    or other.attempt == request.attempt
                ]
                self._pending.append((future, request, data))
                self._on_change()
        return future

    def reconcile_groups(self, live_nodes: Mapping[str, NodeInfo]) -> None:
        """End failed and unneeded groups, and dispatch queued requests."""
        now = time.monotonic()
        for group in self.groups:
            if failure := group.start_failure:
                group.start_failure = None
                self._fail_pending(failure)
            if not group.has_ended:
                self._reconcile_group(group, live_nodes, now)
        with self._lock:
            cutoff = now - _RELEASE_DELAY_SECONDS
            self.groups = [g for g in self.groups if g.thread.is_alive() or g.changed_at > cutoff]
            self._pending = [
                request for request in self._pending if not self._dispatch_request(*request)
            ]

    def select_group_nodes(
        self, get_capacity: CapacityGetter, has_gpu_node: bool, get_status: StatusGetter
    ) -> list[Node]:
        """The nodes for a group to start now, if any. A group that it replaces is retired.

        `has_gpu_node` is whether a live training node has a GPU.
        """
        config, groups = self.config, self.active_groups
        if not self.is_needed:
            self._can_launch_gpu = True
            return []
        if config.market == "on-demand":
            get_capacity = _exclude_spot_nodes(get_capacity)
        if not groups:
            self.resources = self._select_resources(has_gpu_node, get_status)
            self._replacement_since = None
            return place_workers(get_capacity(self.resources, []), config.count)
        primary = groups[0]
        if len(primary.node_ids) < config.count:
            replacement = place_workers(get_capacity(self.resources, groups), config.count)
            is_better = self._retire_if_better(primary, len(primary.node_ids), len(replacement))
            return replacement if is_better else []
        if config.standby and len(groups) == 1:
            standby = place_workers(
                get_capacity(self.resources, []), config.count, avoid=primary.node_ids
            )
            if len(standby) == config.count:
                return standby
        if group := self._find_on_demand_group():
            used_ids = [node for other in groups if other is not group for node in other.node_ids]
            replacement = place_workers(
                get_capacity(self.resources, [group]), config.count, avoid=used_ids
            )
            spot_count = config.count - count_on_demand(group.nodes)
            possible_count = len(replacement) - count_on_demand(replacement)
            is_full = len(replacement) == config.count
            if self._retire_if_better(group, spot_count, possible_count if is_full else 0):
                logger.info("spot nodes are available: moving workers off on-demand nodes")
                return replacement
        return []

    def request_nodes(self, nodes: Sequence[Node], get_status: StatusGetter) -> None:
        """Request the missing workers or, if none is missing, spot nodes for on-demand ones."""
        config, groups = self.config, self.active_groups
        size = sum(len(group.node_ids) for group in groups)
        missing_count = config.count * (1 + config.standby) - size if self.is_needed else 0
        on_demand_after = 0 if config.market == "on-demand" else config.on_demand_after
        if missing_count > 0:
            group = next(iter(groups), None)
            if not self.provisioner.search:
                logger.info(
                    "the cluster has capacity for %d of %d workers: requesting nodes",
                    size,
                    size + missing_count,
                )
        elif group := self._find_on_demand_group():
            missing_count, on_demand_after = count_on_demand(group.nodes), None
        else:
            return self.provisioner.cancel_request()
        self.provisioner.request_workers(
            self.resources,
            nodes,
            get_status() or AutoscalerStatus(),
            group_zone=group.nodes[0].labels.get(ZONE) if group else None,
            missing_count=missing_count,
            group_size=config.count,
            on_demand_after=on_demand_after,
        )

    def _select_resources(self, has_gpu_node: bool, get_status: StatusGetter) -> WorkerResources:
        """`auto` requests GPU nodes until the autoscaler reports that it has no such type."""
        device, search = self.config.device, self.provisioner.search
        if device == "cuda" and not has_gpu_node and not is_on_cluster():
            self._fail_pending(ConfigError("workers.device is cuda, and this machine has no GPU"))
        if device == "auto" and "GPU" in self.resources and search and search.has_no_matching_type:
            logger.info("the autoscaler can add no GPU node for training")
            self._can_launch_gpu = False
        if device == "auto" and (has_gpu_node or (self._can_launch_gpu and get_status())):
            device = "cuda"
        return {"CPU": 1, "GPU": 1} if device == "cuda" else {"CPU": 1}

    def _find_on_demand_group(self) -> WorkerGroup | None:
        """A group that should move to spot nodes."""
        groups = [] if self.config.market == "on-demand" else self.active_groups
        return next((group for group in groups if count_on_demand(group.nodes)), None)

    def _retire_if_better(self, group: WorkerGroup, count: int, possible_count: int) -> bool:
        """Compare the group's workers, or its spot workers, with those of a replacement."""
        now = time.monotonic()
        since = (self._replacement_since or now) if possible_count > count else None
        self._replacement_since, waited = since, now - (since or now)
        if not (group.is_ready and should_grow(count, possible_count, self.config.count, waited)):
            return False
        group.is_retiring, self._replacement_since = True, None
        return True

    def _reconcile_group(
        self, group: WorkerGroup, nodes: Mapping[str, NodeInfo], now: float
    ) -> None:
        if group.lost_nodes or not all(node in nodes for node in group.node_ids):
            return group.abort("a node was lost")
        if not group.is_ready and now - group.changed_at > START_TIMEOUT:
            logger.warning("workers did not start within %.0f s: trying again", START_TIMEOUT)
            return group.abort("the workers did not start")
        if not group.is_retiring and any(nodes[node].is_draining for node in group.node_ids):
            logger.info("a node is draining: moving its workers after a checkpoint")
            group.is_retiring = True
        group.is_retiring |= not self.is_needed
        with self._lock:
            idle_timeout = _CHECKPOINT_WAIT_SECONDS if group.unsaved_rounds else 0
            if group.is_retiring and group.get_idle_seconds() > idle_timeout:
                group.close()

    def _dispatch_request(self, future: Future[Any], request: TrainRequest, data: Any) -> bool:
        """Dispatch a request. A model stays on its group while it has unsaved rounds there."""
        model_key, round_number = _get_model_key(request), request.plan.number
        holders = [g for g in self.groups if g.is_ready and model_key in g.unsaved_rounds]
        group = next(iter(holders + self.active_groups), None)
        if not group:
            return False
        unsaved_rounds = group.unsaved_rounds
        if not group.submit_request(future, request, data):
            return False

        def on_done(_: object) -> None:
            with self._lock:
                self.last_used = time.monotonic()
                if data is None and unsaved_rounds.get(model_key) == round_number:
                    del unsaved_rounds[model_key]

        if data is not None:
            unsaved_rounds[model_key] = round_number
        future.add_done_callback(on_done)
        return True

    def _fail_pending(self, error: Exception) -> None:
        """Fail all queued requests with `error`, and start no group until the next request."""
        with self._lock:
            pending, self._pending = self._pending, []
            if not self.active_groups:
                self.last_used = float("-inf")
        for future, _, _ in pending:
            future.set_exception(error)


def _exclude_spot_nodes(get_capacity: CapacityGetter) -> CapacityGetter:
    return lambda resources, groups: [
        n for n in get_capacity(resources, groups) if n.labels.get(MARKET) != "spot"
    ]


def _get_model_key(request: TrainRequest) -> tuple[str, str]:
    return request.config.store, request.config.name
