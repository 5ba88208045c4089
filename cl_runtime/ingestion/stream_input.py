"""The ingestion input of a model whose rows carry their labels."""

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.sources.base import has_incomplete_files
from cl_runtime.data.sources.factory import open_source
from cl_runtime.ingestion.input_readers import InputBatch, read_source
from cl_runtime.ingestion.live_feature_writer import LiveFeatureWriter
from cl_runtime.store.ingestion.ingestion_log import IngestionStep
from cl_runtime.store.ingestion.ingestion_state import IngestionState
from cl_runtime.store.model_store import ModelStore


class StreamInput:
    """Reads labelled records from `data.stream`."""

    def __init__(self, store: ModelStore, config: ModelConfig, live: LiveFeatureWriter) -> None:
        assert config.data.stream is not None
        self._store, self._live = store, live
        self._source = open_source(config.data.stream, config, growing=True)
        self.poll_interval = self._source.poll_interval

    @property
    def has_pending_input(self) -> bool:
        return has_incomplete_files(self._source)

    def acknowledge(self, state: IngestionState) -> None:
        if cursor := state.cursors.get("stream"):
            self._source.committed(cursor)

    def read(self, state: IngestionState, now: float) -> InputBatch:
        rows = read_source(self._store, self._source, "stream", state)
        return InputBatch([rows] if rows else [], is_complete=not state.behind)

    def process(self, inputs: InputBatch, step: IngestionStep, now: float) -> list[pa.Table]:
        return [self._live.add_labelled(step, rows) for rows in inputs.rows]

    def close(self) -> None:
        self._source.close()
