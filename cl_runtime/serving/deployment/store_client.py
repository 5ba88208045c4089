"""The background threads that a Serve replica needs for an S3 store."""

from contextlib import ExitStack

from cl_runtime.cluster.notifications import exchange_notifications
from cl_runtime.store.blobs.request_log import record_requests


class StoreClientReplica:
    """Base of deployments that exchange store notifications and record their S3 requests."""

    _store_threads: ExitStack | None = None

    def start_store_threads(self) -> None:
        self._store_threads = ExitStack()
        self._store_threads.enter_context(record_requests())
        self._store_threads.enter_context(exchange_notifications())

    def __del__(self) -> None:
        """Serve calls it on shutdown, after an ASGI application has flushed its served rows."""
        if self._store_threads:
            self._store_threads.close()
