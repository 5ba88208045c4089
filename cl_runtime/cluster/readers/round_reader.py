"""Read a round's spans into arrays. This runs inside the Ray Data read task."""

import logging
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.sources.base import Source
from cl_runtime.data.spans import SourceName, Span
from cl_runtime.errors import DataError
from cl_runtime.features.round_data import RoundData, prepare_round
from cl_runtime.policies.planning.plans import RefitPlan, RoundPlan
from cl_runtime.store.dead_letters import write_dead_letters
from cl_runtime.store.ingestion.backfill import read_backfilled
from cl_runtime.store.ingestion.row_log import RowLog
from cl_runtime.store.ingestion.sources import open_row_log, open_training_source
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)


class RoundReader:
    """Keeps each model's sources open between rounds, so that reads are sequential."""

    def __init__(self, open_store: Callable[[ModelConfig], ModelStore] = ModelStore) -> None:
        self._open_store = open_store
        self._sources: dict[tuple[str, str, str], tuple[ModelConfig, ModelStore, Source]] = {}

    def read(self, config: ModelConfig, plan: RoundPlan) -> RoundData:
        if isinstance(plan, RefitPlan):
            return prepare_round(self._read_refit_rows(config, plan), config)
        store, source = self._get_source(config, plan.source)
        data = prepare_round(source.read(plan.spans), config)
        if len(data.rejected) and plan.consumes_rows:
            write_dead_letters(store, plan, data.rejected)
        return data

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1][2].close()

    def _read_refit_rows(self, config: ModelConfig, plan: RefitPlan) -> pa.Table:
        store, _ = self._get_source(config, "stream")
        tables = [*self._read_available_spans(config, "history", plan.history)]
        tables += self._read_available_spans(config, "stream", plan.spans)
        return pa.concat_tables(
            map(open_row_log(store, config, "stream").conform_to_schema, tables or [pa.table({})])
        )

    def _read_available_spans(
        self, config: ModelConfig, name: SourceName, spans: Sequence[Span]
    ) -> Iterator[pa.Table]:
        """Skip spans that can no longer be read. They were already counted, so it is no gap."""
        try:
            if spans and isinstance(source := self._get_source(config, name)[1], RowLog):
                yield read_backfilled(source, spans, config, name)
            elif spans:
                yield source.read(spans)
        except DataError as error:
            if len(spans) == 1:
                logger.warning(
                    "%s: skipped an unreadable span in retraining: %s", config.name, error.args[0]
                )
            for span in spans if len(spans) > 1 else ():
                yield from self._read_available_spans(config, name, [span])

    def _get_source(self, config: ModelConfig, name: SourceName) -> tuple[ModelStore, Source]:
        key = (config.store, config.name, name)
        if key in self._sources and self._sources[key][0] != config:
            self._sources.pop(key)[2].close()
        if key not in self._sources:
            store = self._open_store(config)
            source = open_training_source(store, config, name)
            assert source is not None
            self._sources[key] = (config, store, source)
        return self._sources[key][1:]
