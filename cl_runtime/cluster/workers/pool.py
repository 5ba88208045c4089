"""The readers and the worker groups that all of a run's models share."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from cachetools.func import ttl_cache

from cl_runtime.cluster.nodes import ResourceUsage, WorkerResources, list_live_nodes, sum_resources
from cl_runtime.cluster.ray_internals import get_autoscaler_status
from cl_runtime.cluster.readers.blocks import parse_blocks
from cl_runtime.cluster.rpc.client import RpcClient
from cl_runtime.cluster.rpc.message_queue import MessageQueue, start_local_actor
from cl_runtime.cluster.rpc.messages import (
    TrainRequest,
    TrainResult,
    WorkerAllocation,
    WorkLostError,
)
from cl_runtime.cluster.workers.launcher import Launcher
from cl_runtime.cluster.workers.worker_group import WorkerGroup
from cl_runtime.cluster.workers.worker_group_manager import WorkerGroupManager
from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.workers import WorkersConfig
from cl_runtime.policies.planning.plans import RoundPlan
from cl_runtime.policies.scheduling.placement import MARKET, ROLE, Node, get_role_selector

logger = logging.getLogger(__name__)

_RECONCILE_SECONDS = 0.5
_AUTOSCALER_POLL_SECONDS = 1.0
_MAX_READS_PER_EXECUTION = 1000
"""Ray Data keeps a record of every block until its execution ends."""
_NODE_EXCLUSION_SECONDS = 30.0
"""How long an unreachable node is excluded, while Ray still reports it as alive."""


class ReaderClient(RpcClient):
    """The client of one execution of the Ray Data datasource, which outlives worker groups."""

    def _run(self) -> None:
        from cl_runtime.cluster.readers.datasource import stream_blocks

        if self.is_open or self._pending:
            for request_id, result in parse_blocks(
                stream_blocks(self.message_queue, self._channel)
            ):
                self._complete_request(request_id, result)
        if self.is_open:
            raise WorkLostError("the reader died")


class RayWorkers:
    """Implements `WorkerPool` on the Ray cluster that this process is connected to."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._launcher = start_local_actor(Launcher, max_concurrency=256, max_restarts=-1)
        self._start_message_queue()
        self._readers: dict[WorkersConfig, ReaderClient] = {}
        self._managers: dict[WorkersConfig, WorkerGroupManager] = {}
        self._unreachable_since: dict[str, float] = {}
        self._get_status = ttl_cache(ttl=_AUTOSCALER_POLL_SECONDS)(get_autoscaler_status)
        self._closed, self._wake = False, threading.Event()
        self._reconciler = threading.Thread(target=self._run_reconciler, name="nodes", daemon=True)
        self._reconciler.start()

    def warm_up(self, config: ModelConfig) -> None:
        """Start this model's reader and worker group, without waiting for them."""
        self._get_reader(config)
        self._get_manager(config).last_used = time.monotonic()
        self._wake.set()

    def get_allocation(self, section: WorkersConfig) -> WorkerAllocation | None:
        manager = self._managers.get(section)
        if not (groups := [group for group in manager.groups if group.is_ready] if manager else []):
            return None
        primary = groups[0]
        return WorkerAllocation(
            len(primary.node_ids),
            standby=sum(len(group.node_ids) for group in groups[1:]),
            gpu="GPU" in primary.resources,
            spot=primary.nodes[0].labels.get(MARKET) == "spot",
            since=time.time() - time.monotonic() + primary.changed_at,
        )

    def set_keep_alive(self, section: WorkersConfig, keep_alive: bool) -> None:
        with self._lock:
            manager = self._managers.setdefault(
                section, WorkerGroupManager(section, self._wake.set)
            )
        manager.last_used = time.monotonic() if keep_alive else float("-inf")

    def read(self, config: ModelConfig, plan: RoundPlan) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            reader = self._get_reader(config)
            if not reader.submit_request(future, config, plan):
                future.set_exception(WorkLostError("the reader has ended", crash=False))
            if reader.request_count >= _MAX_READS_PER_EXECUTION:
                reader.close()
        return future

    def train(self, request: TrainRequest, data: Any) -> Future[TrainResult]:
        return self._get_manager(request.config).submit_request(request, data)

    def save(self, request: TrainRequest) -> Future[str]:
        return self._get_manager(request.config).submit_request(request, None)

    def close(self) -> None:
        """Stop all readers and groups, and join every thread that calls Ray."""
        self._closed = True
        self._wake.set()
        self._reconciler.join()
        groups = self._list_groups()
        running = [group for group in groups if group.is_ready]
        clients = [*groups, *self._readers.values()]
        for client in clients:
            client.close()
        for manager in self._managers.values():
            manager.provisioner.demand.withdraw()
        _join_clients(running, 3)
        ray.kill(self._launcher)
        ray.kill(self._message_queue)
        _join_clients(clients, 30)

    def _start_message_queue(self) -> None:
        self._message_queue = start_local_actor(MessageQueue)
        self._queue_liveness = self._message_queue.wait_forever.remote()

    def _get_message_queue(self) -> Any:
        with self._lock:
            if ray.wait([self._queue_liveness], timeout=0)[0]:
                self._start_message_queue()
            return self._message_queue

    def _get_reader(self, config: ModelConfig) -> ReaderClient:
        with self._lock:
            reader = self._readers.get(config.workers)
            if not reader or not reader.is_open:
                reader = self._readers[config.workers] = ReaderClient(self._get_message_queue(), 1)
            return reader

    def _get_manager(self, config: ModelConfig) -> WorkerGroupManager:
        with self._lock:
            if config.workers not in self._managers:
                self._managers[config.workers] = WorkerGroupManager(config.workers, self._wake.set)
            return self._managers[config.workers]

    def _list_groups(self) -> list[WorkerGroup]:
        return [group for manager in list(self._managers.values()) for group in manager.groups]

    def _run_reconciler(self) -> None:
        while not self._closed:
            self._wake.clear()
            try:
                self._reconcile(list(self._managers.values()), time.monotonic())
            except Exception as error:
                logger.warning("cannot reconcile the worker groups: %r", error)
            self._wake.wait(_RECONCILE_SECONDS)

    def _reconcile(self, managers: Sequence[WorkerGroupManager], now: float) -> None:
        for config, reader in list(self._readers.items()):
            if reader.get_idle_seconds() > config.idle_timeout:
                reader.close()
        lost = {node: now for group in self._list_groups() for node in group.lost_nodes}
        unreachable_since = (lost | self._unreachable_since).items()
        cutoff = now - _NODE_EXCLUSION_SECONDS
        self._unreachable_since = {n: since for n, since in unreachable_since if since > cutoff}
        live_nodes = list_live_nodes(self._unreachable_since)
        for manager in managers:
            manager.reconcile_groups(live_nodes)
        granted = (manager.provisioner.demand.get_granted_resources() for manager in managers)
        owned = sum(granted, _sum_group_resources(self._list_groups()))

        def get_capacity(resources: WorkerResources, excluded: Sequence[WorkerGroup]) -> list[Node]:
            active = (group for manager in managers for group in manager.active_groups)
            retained = _sum_group_resources(group for group in active if group not in excluded)
            return [n.to_placement_node(resources, owned, retained) for n in live_nodes.values()]

        role = get_role_selector(live_nodes.values()).get(ROLE)
        has_gpu = any("GPU" in n.total and n.labels.get(ROLE) == role for n in live_nodes.values())
        for manager in managers:
            if nodes := manager.select_group_nodes(get_capacity, has_gpu, self._get_status):
                if manager.groups:
                    logger.info("starting another worker group, of size %d", len(nodes))
                for other in managers:
                    other.provisioner.demand.withdraw()
                queue, selected = self._get_message_queue(), [live_nodes[node.id] for node in nodes]
                group = WorkerGroup(
                    queue, self._launcher, selected, manager.resources, self._wake.set
                )
                manager.groups = [*manager.groups, group]
        # A demand made while a group starts could be granted that group's resources.
        if all(group.is_ready for manager in managers for group in manager.active_groups):
            for manager in managers:
                manager.request_nodes(get_capacity(manager.resources, []), self._get_status)


def _sum_group_resources(groups: Iterable[WorkerGroup]) -> ResourceUsage:
    return sum((sum_resources(group.node_ids, group.resources) for group in groups), Counter())


def _join_clients(clients: Iterable[RpcClient], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for client in clients:
        client.thread.join(max(deadline - time.monotonic(), 0))
