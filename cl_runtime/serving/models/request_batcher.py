"""Batch concurrent requests, with no timer that waits for a batch to fill."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from cl_runtime.serving.http.messages import HttpError

MAX_BATCH_ROWS = 4096
MAX_QUEUED_ROWS = 100_000


class PredictionResult(NamedTuple):
    """The id, prediction and predicting version of each row."""

    ids: list[Any]
    predictions: list[Any]
    versions: list[int]


@dataclass(slots=True)
class PendingRequest:
    """One request's rows, from JSON or tensors, and the future for its result."""

    rows: list[dict[str, Any]] | pa.Table
    version: int | None
    result: asyncio.Future[PredictionResult]

    def finish(self, result: PredictionResult | Exception) -> None:
        if self.result.done():  # The client has disconnected.
            return
        if isinstance(result, Exception):
            self.result.set_exception(result)
        else:
            self.result.set_result(result)


@dataclass
class _RequestQueue:
    """Pending requests that can share a batch, and the task that drains them."""

    requests: deque[PendingRequest] = field(default_factory=deque)
    row_count: int = 0
    task: asyncio.Task[None] | None = None

    def pop_batch(self) -> list[PendingRequest]:
        batch, initial_row_count = [], self.row_count
        while self.requests and initial_row_count - self.row_count < MAX_BATCH_ROWS:
            batch.append(self.requests.popleft())
            self.row_count -= len(batch[-1].rows)
        return batch


class RequestBatcher:
    """Calls `process_batch` with requests that have the same `version` and row schema."""

    def __init__(self, process_batch: Callable[[list[PendingRequest]], Awaitable[None]]) -> None:
        self._process_batch = process_batch
        self._queues: dict[Hashable, _RequestQueue] = {}

    def submit(
        self, rows: list[dict[str, Any]] | pa.Table, version: int | None
    ) -> asyncio.Future[PredictionResult]:
        loop = asyncio.get_running_loop()
        queue_key = (version, None if isinstance(rows, list) else rows.schema)
        if not (queue := self._queues.get(queue_key)):
            queue = self._queues[queue_key] = _RequestQueue()
            queue.task = loop.create_task(self._drain_queue(queue_key, queue))
        if queue.row_count + len(rows) > MAX_QUEUED_ROWS:
            raise HttpError(503, f"overloaded: more than {MAX_QUEUED_ROWS:,} rows are queued")
        request = PendingRequest(rows, version, loop.create_future())
        queue.requests.append(request)
        queue.row_count += len(rows)
        return request.result

    async def _drain_queue(self, queue_key: Hashable, queue: _RequestQueue) -> None:
        try:
            while queue.requests:
                # Requests that have already arrived reach the queue a few loop iterations later.
                previous_length = 0
                while previous_length < len(queue.requests) and queue.row_count < MAX_BATCH_ROWS:
                    previous_length = len(queue.requests)
                    await asyncio.sleep(0)
                await self._run_batch(queue.pop_batch())
                await asyncio.sleep(0)
        finally:
            del self._queues[queue_key]

    async def _run_batch(self, requests: list[PendingRequest]) -> None:
        if not (requests := [request for request in requests if not request.result.done()]):
            return
        try:
            await self._process_batch(requests)
        except Exception as error:
            if len(requests) == 1:
                return requests[0].finish(error)
            for request in requests:  # Retry singly to isolate the failing request.
                await self._run_batch([request])
