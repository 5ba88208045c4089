"""The client of a long-running Ray job that replies to requests from the message queue."""

import logging
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from cl_runtime.cluster.rpc.messages import WorkLostError

logger = logging.getLogger(__name__)


class RpcClient:
    """Runs the job in a thread. When it ends, each pending request fails with `WorkLostError`."""

    def __init__(self, message_queue: Any, receiver_count: int = 0) -> None:
        self.message_queue, self._channel = message_queue, uuid.uuid4().hex
        self._addresses: Sequence[str] = [f"{self._channel}/{i}" for i in range(receiver_count)]
        self._lock = threading.RLock()
        self.request_count = 0
        self._pending: dict[int, Future[Any]] = {}
        self._last_used = time.monotonic()
        self.is_open = True
        """False once it has ended or was closed."""
        self.thread = threading.Thread(
            target=self._supervise, name=type(self).__name__, daemon=True
        )
        self.thread.start()

    def submit_request(self, future: Future[Any], *request: object) -> bool:
        """Send a request, whose reply completes `future`. False if the job has no receiver."""
        with self._lock:
            if not (self.is_open and self._addresses):
                return False
            request_id, self.request_count = self.request_count, self.request_count + 1
            self._pending[request_id] = future
            self.message_queue.put.remote(self._addresses, (request_id, *request))
        return True

    def get_idle_seconds(self) -> float:
        return 0 if self._pending else time.monotonic() - self._last_used

    def close(self) -> None:
        """End the job after its pending requests."""
        with self._lock:
            if self.is_open:
                self.is_open = False
                self.message_queue.put.remote(self._addresses, None)

    def _run(self) -> None:
        """Run the job to its end, calling `_complete_request` for each reply."""
        raise NotImplementedError

    def _complete_request(self, request_id: int, result: object) -> None:
        with self._lock:
            self._last_used = time.monotonic()
            future = self._pending.pop(request_id, None)
        if future and isinstance(result, Exception):
            future.set_exception(result)
        elif future:
            future.set_result(result)

    def _fail_requests(self, error: Exception, request_id: int | None = None) -> None:
        """Fail one request with `error`, by default the oldest. The others are no crash."""
        with self._lock:
            self._addresses = ()
            request_ids = sorted(self._pending, key=lambda other: (other != request_id, other))
        collateral = WorkLostError(
            error.cause if isinstance(error, WorkLostError) else str(error), crash=False
        )
        for other in request_ids:
            self._complete_request(other, error if other == request_ids[0] else collateral)

    def _end(self, lost_error: WorkLostError) -> None:
        self.is_open = False
        self._fail_requests(lost_error)
        self.message_queue.drop_channel.remote(self._channel)

    def _supervise(self) -> None:
        lost_error = WorkLostError("the workers have ended", crash=False)
        try:
            self._run()
        except Exception as error:
            logger.debug("%s failed", type(self).__name__, exc_info=True)
            lost_error = error if isinstance(error, WorkLostError) else WorkLostError(str(error))
        self._end(lost_error)
