"""A model's ingestion: the only writer between raw rows and the rows that are trained.

Each step commits its cursors, counts, live features and new rows together, so a crash or a second
controller loses and repeats nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Protocol

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.spans import Cursor, SourceName, subtract_spans
from cl_runtime.errors import ClError, CorruptError, DataError
from cl_runtime.ingestion.history import read_ordered_history
from cl_runtime.ingestion.input_readers import STEP_ROWS, InputBatch
from cl_runtime.ingestion.join_input import JoinInput
from cl_runtime.ingestion.live_feature_writer import LiveFeatureWriter
from cl_runtime.ingestion.maintenance import RowLogMaintenance
from cl_runtime.ingestion.stream_input import StreamInput
from cl_runtime.store.ingestion.ingestion_log import IngestionLog, IngestionStep
from cl_runtime.store.ingestion.ingestion_state import IngestionState
from cl_runtime.store.ingestion.row_log import PARTITION
from cl_runtime.store.ingestion.sources import open_row_log, open_training_source
from cl_runtime.store.model_store import ModelStore


class IngestionInput(Protocol):
    """One kind of input: labelled records, or served rows and their feedback."""

    poll_interval: float

    @property
    def has_pending_input(self) -> bool:
        """Whether the last `read` left input that will soon be readable."""

    def read(self, state: IngestionState, now: float) -> InputBatch: ...

    def process(self, inputs: InputBatch, step: IngestionStep, now: float) -> list[pa.Table]:
        """Returns the rows released for training."""

    def acknowledge(self, state: IngestionState) -> None: ...

    def close(self) -> None: ...


class Ingestor:
    """Create it after the ledger is claimed. One thread calls `step` and `close`."""

    def __init__(self, store: ModelStore, config: ModelConfig) -> None:
        self.history_ready = not (config.data.history and config.features.live)
        self.drained = False
        """Whether the last step found no input."""
        self.poll_interval = store.blobs.poll_interval
        self._store, self._config = store, config
        self._log = IngestionLog(store.blobs, store.ledger.state.epoch)
        self._row_logs = {name: open_row_log(store, config, name) for name in ("history", "stream")}
        self._maintenance = RowLogMaintenance(config, self._row_logs["stream"])
        self._components: tuple[LiveFeatureWriter, IngestionInput] | None = None
        """The in-memory state, as of the last commit or of `_staged`."""
        self._staged: IngestionStep | None = None
        self._deleted_offsets: dict[str, int] = {}
        self._precedes_first_fit = not store.ledger.state.round_count

    @property
    def quarantine_reason(self) -> str | None:
        """Why labels are being quarantined, as of the last commit."""
        return self._log.state.hold

    def step(self, now: float) -> bool:
        """Process and commit the waiting input, and return whether anything changed.

        After `SupersededError`, stop. After any other error nothing is lost: call it again.
        """
        self.drained = False
        if self._staged is None:
            try:
                self._staged = (
                    self._prepare_step(*self._components, now)
                    if self._components
                    else self._prepare_first_step()
                )
            except CorruptError:
                self._log.check_ownership()  # A later controller deletes what it has consumed.
                raise
        assert self._components is not None
        reader = self._components[1]
        if (step := self._staged) is None:
            self.drained = not reader.has_pending_input
            return False
        self._log.commit(step)
        self.history_ready = True
        self._log.delete_expired(step)
        reader.acknowledge(step.state)
        self._staged = None
        return True

    def delete_trained_rows(self, cursors: Mapping[SourceName, Cursor]) -> None:
        """With `retention: none`, delete the rows before the committed training `cursors`."""
        if self._config.retains_rows or self._store.ledger.state.latest_version is None:
            return  # The first fit may read its rows again.
        for name, cursor in cursors.items():
            if (position := cursor.get(PARTITION)) and position.offset > self._deleted_offsets.get(
                name, 0
            ):
                self._row_logs[name].delete(position.offset)
                self._deleted_offsets[name] = position.offset

    def close(self) -> None:
        """Finish the archive if that is possible now. If not, the next start does."""
        with suppress(ClError):
            while self._components and not self._staged:
                step = self._log.begin_step()
                self._maintenance.advance_final_archive(step.state)
                if not self._log.is_changed(step):
                    break
                self._log.commit(step)
        self._close_input()
        self._maintenance.close()
        self._log.close()

    def _prepare_first_step(self) -> IngestionStep:
        self._log.claim()
        config, step = self._config, self._log.begin_step()
        live = LiveFeatureWriter(self._store.blobs, config, step)
        if config.data.history and config.features.live and step.state.live is None:
            self._write_history(live, step)
        elif self._precedes_first_fit and config.guards.labels and not step.state.label_monitor_key:
            self._warm_up_detector(live)
        live.publish_initial_state(step)
        self._components = live, self._open_input(live, step)
        self.poll_interval = self._components[1].poll_interval
        return step

    def _open_input(self, live: LiveFeatureWriter, step: IngestionStep) -> IngestionInput:
        if self._config.data.stream:
            return StreamInput(self._store, self._config, live)
        return JoinInput(self._store, self._config, live, step)

    def _read_history(self) -> Iterator[pa.Table]:
        return read_ordered_history(self._config)

    def _write_rows(
        self, step: IngestionStep, name: SourceName, rows: pa.Table, first: int
    ) -> None:
        step.writes |= self._row_logs[name].encode_rows(rows, first, step.state.epoch)

    def _warm_up_detector(self, live: LiveFeatureWriter) -> None:
        """Without live features, history is trained raw: only its last rows are read here."""
        if source := open_training_source(self._store, self._config, "history"):
            with closing(source), suppress(DataError):  # The first fit reports it.
                spans = source.waiting({})
                excess = sum(s.size for s in spans) - self._config.features.limit_round_rows(
                    STEP_ROWS
                )
                if spans := subtract_spans(spans, source.take(spans, excess) if excess > 0 else []):
                    live.add_history(source.read(spans))

    def _write_history(self, live: LiveFeatureWriter, step: IngestionStep) -> None:
        """Attach live values to all of history, and write it to the row log."""
        count = 0
        for rows in self._read_history():
            self._write_rows(step, "history", live.add_history(rows), count)
            self._log.write_blobs(step)
            count += len(rows)
        if not count:
            raise DataError(f"{self._config.data.history} holds no rows")
        step.state.history_rows = count

    def _prepare_step(
        self, live: LiveFeatureWriter, reader: IngestionInput, now: float
    ) -> IngestionStep | None:
        step = self._log.begin_step()
        state, step.state.behind = step.state, 0
        accepted, inputs = live.is_accept_requested(state), reader.read(state, now)
        try:
            if accepted:
                live.accept_labels(step)
            if released := reader.process(inputs, step, now):
                rows = pa.concat_tables(map(self._row_logs["stream"].conform_to_schema, released))
                self._write_rows(step, "stream", rows, state.stream_rows)
                state.stream_rows += len(rows)
            self._maintenance.advance(self._log.state, state, now)
        except BaseException:
            self._close_input()
            raise
        return step if self._log.is_changed(step) else None

    def _close_input(self) -> None:
        if self._components:
            self._components[1].close()
        self._components = None
