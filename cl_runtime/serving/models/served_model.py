"""One model in a replica: its poller, request batcher and inbox."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ClError, DataError
from cl_runtime.serving.deployment.remote_predictor import RemoteCall
from cl_runtime.serving.http.messages import HttpError
from cl_runtime.serving.models.batch_predictor import BatchPredictor
from cl_runtime.serving.models.ledger_poller import LedgerPoller
from cl_runtime.serving.models.replica_metrics import ReplicaMetrics
from cl_runtime.serving.models.request_batcher import PredictionResult, RequestBatcher
from cl_runtime.store.ingestion.inbox import InboxWriter
from cl_runtime.store.model_store import ModelStore


class ServedModel:
    """Predicts and accepts labels for one model. It can be unloaded and loaded again."""

    def __init__(
        self,
        config: ModelConfig,
        replica_id: str,
        model_count: int,
        remote_call: RemoteCall | None = None,
        fallback: "ServedModel | None" = None,
    ) -> None:
        """A segment model writes its served rows and labels to the inbox of its `fallback`."""
        self.config, self.metrics, self.fallback = config, ReplicaMetrics(replica_id), fallback
        self.last_request_at, self.waiting_request_count = 0.0, 0
        self._model_count, self._remote_call = model_count, remote_call
        self.store = ModelStore(config)
        self._inbox: InboxWriter = fallback._inbox if fallback else InboxWriter(self.store, config)
        self._label_executor = ThreadPoolExecutor(32, f"feedback-{config.name}")
        self._reset_to_unloaded()

    def load(self) -> None:
        self.is_loaded = True
        self.poller.start()

    def unload(self) -> None:
        """Release the loaded versions. Requests in progress keep their references to them."""
        self.poller.stop(wait=False)
        self.store = ModelStore(self.config)
        self._reset_to_unloaded()

    def _reset_to_unloaded(self) -> None:
        config, fallback_poller = self.config, self.fallback.poller if self.fallback else None
        self.is_loaded = False
        self.poller: LedgerPoller = LedgerPoller(
            self.store, config, self.metrics, self._model_count, self._remote_call, fallback_poller
        )
        log_rows = self._inbox.log_rows if self._inbox.logs_rows else None
        self._batcher = RequestBatcher(BatchPredictor(config, self.poller, self.metrics, log_rows))

    async def predict(
        self, rows: list[dict[str, Any]] | pa.Table, version: int | None
    ) -> PredictionResult:
        self.poller.get_serving_versions()
        return (
            await self._batcher.submit(rows, version) if len(rows) else PredictionResult([], [], [])
        )

    async def add_labels(self, labels: list[dict[str, Any]]) -> int:
        """Return how many labels were accepted, once they are durable."""
        if self.fallback:
            return await self.fallback.add_labels(labels)
        if self.config.data.stream:
            reason = "learns from data.stream: send labelled rows there, or remove that key"
            raise HttpError(409, f"{self.config.name} {reason} to learn from feedback")
        try:
            accepted_count = await asyncio.wrap_future(
                self._label_executor.submit(self._inbox.add_labels, labels)
            )
        except DataError as error:
            raise HttpError(400, str(error)) from None
        except (ClError, OSError):
            raise HttpError(503, "the labels could not be stored: send them again") from None
        self.metrics.increment("labels", "accepted", accepted_count)
        return accepted_count

    def close(self) -> None:
        """Flush served rows to the store."""
        self.poller.stop()
        self._label_executor.shutdown(cancel_futures=True)
        if not self.fallback:
            self._inbox.close()
