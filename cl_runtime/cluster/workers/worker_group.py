"""A long-lived `TorchTrainer` run that executes successive rounds."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.util import placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup

from cl_runtime.cluster.nodes import NodeInfo, WorkerResources, find_unreachable_nodes
from cl_runtime.cluster.rpc.client import RpcClient
from cl_runtime.cluster.rpc.messages import TrainResult, WorkLostError


class WorkerGroup(RpcClient):
    """The controller's client of a group with a fixed size and fixed nodes.

    Each start of its workers is a generation, which has its own channel in the message queue.
    """

    def __init__(
        self,
        message_queue: Any,
        launcher: Any,
        nodes: Sequence[NodeInfo],
        resources: WorkerResources,
        on_change: Callable[[], None],
    ) -> None:
        self.nodes, self.node_ids, self.resources = nodes, [m.id for m in nodes], resources
        self._launcher, self._on_change = launcher, on_change
        # Train does not expose its placement group, so a random memory amount identifies it.
        self._bundle = {**resources, "memory": 1 + secrets.randbelow(1 << 24)}
        self._generation: str | None = None
        self._has_started = False
        self.changed_at = time.monotonic()
        """The monotonic time at which it last became ready, began to start, or ended."""
        self.has_ended = self.is_retiring = False
        self.lost_nodes: set[str] = set()
        self.start_failure: WorkLostError | None = None
        self.unsaved_rounds: dict[object, int] = {}
        """The number of each model's last round on this group, unless it is checkpointed."""
        super().__init__(message_queue)

    @property
    def is_ready(self) -> bool:
        return self.is_open and self._generation is not None

    def close(self) -> None:
        if self.is_ready:
            super().close()
        elif self.is_open:
            self.abort("the workers are not needed")

    def abort(self, cause: str) -> None:
        """End immediately. Pending requests fail without counting as a crash."""
        self._end(WorkLostError(cause, crash=False))

    def _run(self) -> None:
        receiver = threading.Thread(target=self._receive_events, daemon=True)
        receiver.start()
        try:
            arguments = self.message_queue, self._channel, self.node_ids, self._bundle
            if error := ray.get(self._launcher.fit.remote(*arguments)):
                raise error
        finally:
            self.message_queue.put.remote([f"{self._channel}/events"], None)
            receiver.join()
            self._remove_placement_group()

    def _receive_events(self) -> None:
        try:
            while event := ray.get(self.message_queue.get.remote(f"{self._channel}/events")):
                self._handle_event(*event)
        except ray.exceptions.RayError:
            self.abort("the message queue actor died")

    def _handle_event(self, *event: Any) -> None:
        match event:
            case "ready", generation:
                with self._lock:
                    self._generation, self._has_started = generation, True
                    self.changed_at = time.monotonic()
                    self._addresses = [f"{generation}/{rank}" for rank in range(len(self.node_ids))]
            case "reply", request_id, result:
                if isinstance(result, TrainResult):
                    size = len(self.node_ids)
                    result = replace(result, worker_count=size, is_group_retiring=self.is_retiring)
                return self._complete_request(request_id, result)
            case "down", request_id, error:
                self._end_generation(error, request_id)
            case "failed", cause:
                self._end_generation(WorkLostError(cause))
                if self._has_started and self.is_open and not self.is_retiring:
                    self._has_started = False
                    self.message_queue.put.remote([f"{self._channel}/restart"], True)
                else:
                    self._end(WorkLostError(cause))
        self._on_change()

    def _end_generation(self, error: Exception, request_id: int | None = None) -> None:
        with self._lock:
            generation, self._generation, self._addresses = self._generation, None, ()
            self.changed_at, self.unsaved_rounds = time.monotonic(), {}
        if generation:
            self.message_queue.drop_channel.remote(generation)
        if not self.has_ended and (lost_nodes := find_unreachable_nodes(self.nodes)):
            self.lost_nodes |= lost_nodes
            self.is_retiring = True
        if self.lost_nodes:
            error = WorkLostError("a node was lost", crash=False)
        self._fail_requests(error, request_id)

    def _complete_request(self, request_id: int, result: object) -> None:
        if isinstance(result, WorkLostError) and self.is_retiring:
            result = WorkLostError(result.cause, crash=False)
        super()._complete_request(request_id, result)

    def _end(self, error: WorkLostError) -> None:
        with self._lock:
            if self.has_ended:
                return
            self.is_open = False
        self._end_generation(error)
        if error.crash and not (self._has_started or self.is_retiring):
            self.start_failure = error
        self.has_ended = True
        super()._end(error)
        self._remove_placement_group()
        self._on_change()

    def _remove_placement_group(self) -> None:
        """Remove its placement group, and so its workers. Train cannot if it hangs or is killed."""
        with contextlib.suppress(ray.exceptions.RayError):
            for name, table in placement_group_table().items():
                if table["state"] != "REMOVED" and self._bundle in table["bundles"].values():
                    remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))
