"""The inbox: blobs of served rows and labels, written by replicas and read by ingestion."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.errors import ClError, DataError, UnavailableError
from cl_runtime.features.join.label_reader import LabelReader
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.ingestion.served_log import ServedLog
from cl_runtime.store.ingestion.sources import build_served_schema
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)

PREFIX = "inbox/"
ROWS, LABELS, DROPPED = "rows", "labels", "dropped"
BATCH_SECONDS = 0.25
"""How long served rows are batched. A label flushes the batch."""
BUFFER_BYTES = 64 << 20
_TABLE_OVERHEAD_BYTES = 8192
"""The approximate memory overhead of a table."""
_RETRY_SECONDS = 1.0


class InboxBlobKey(NamedTuple):
    """The parsed key of an inbox blob. Keys sort by time."""

    key: str
    sent_at: float
    row_count: int
    label_count: int

    @classmethod
    def parse(cls, key: str) -> "InboxBlobKey":
        microseconds, _, _, row_count, label_count = key.removeprefix(PREFIX).split("-")
        return cls(key, int(microseconds) / 1e6, int(row_count), int(label_count))


class InboxWriter:
    """Buffers rows and labels. One thread writes each batch as one blob (group commit)."""

    def __init__(
        self, store: ModelStore, config: ModelConfig, clock: Callable[[], float] = time.time
    ) -> None:
        self.logs_rows = config.data.stream is None or config.feedback.log is not None
        """Whether served rows are logged."""
        self.dropped_row_count = 0
        """Served rows that did not fit in the buffer."""
        self._blobs, self._config, self._clock = store.blobs, config, clock
        self._schema, self._label_reader = build_served_schema(config), LabelReader(config)
        self._writer_id, self._blob_count, self._reported_drop_count = uuid.uuid4().hex[:12], 0, 0
        self._rows: list[pa.Table] = []
        self._buffered_bytes = 0
        self._failure: Exception | None = None
        self._external_log = ServedLog(config.feedback.log, config) if config.feedback.log else None
        self._labels: list[tuple[pa.Table, Future[None]]] = []
        self._closed, self._condition = False, threading.Condition()
        self._thread = threading.Thread(target=self._run_writer, name="inbox", daemon=True)
        self._thread.start()

    def log_rows(self, rows: pa.Table) -> None:
        """Buffer served rows with their `version` and live values. It never waits for the store."""
        if not self.logs_rows or not len(rows):
            return
        size = _estimate_bytes(rows)
        with self._condition:
            if self._buffered_bytes + size > BUFFER_BYTES and self._buffered_bytes:
                self.dropped_row_count += len(rows)
                return
            self._rows.append(rows)
            self._buffered_bytes += size
            if len(self._rows) == 1:
                self._condition.notify()

    def add_labels(self, labels: list[dict[str, Any]]) -> int:
        """Store all `labels` or none. Blocks until they and all earlier rows are durable."""
        if self._config.data.stream is not None:
            raise DataError(f"{self._config.name} takes its labels from data.stream, not feedback")
        if len(table := self._label_reader.read_strict(labels, self._clock())):
            self._write_and_wait(table)
        return len(table)

    def flush(self) -> None:
        self._write_and_wait(self._label_reader.read_strict([], 0))

    def close(self) -> None:
        """Try once to write the buffer, and stop the writer thread."""
        with self._condition:
            self._closed = True
            self._condition.notify()
        self._thread.join()

    def _write_and_wait(self, labels: pa.Table) -> None:
        written: Future[None] = Future()
        with self._condition:
            if self._closed:
                raise UnavailableError("the replica is shutting down")
            self._labels.append((labels, written))
            self._condition.notify()
        written.result()

    def _run_writer(self) -> None:
        interval = self._external_log.batch_seconds if self._external_log else BATCH_SECONDS
        closed = False
        while not closed:
            with self._condition:
                self._condition.wait_for(lambda: self._rows or self._labels or self._closed)
                timeout = _RETRY_SECONDS if self._failure else interval
                self._condition.wait_for(lambda: self._labels or self._closed, timeout)
                rows, waiters, closed = self._rows, self._labels, self._closed
                self._rows, self._labels, size = [], [], self._buffered_bytes
            labels = [table for table, _ in waiters if len(table)]
            failure = None
            if rows and (self._external_log or self._config.feedback.key):
                # Separate blobs: ingestion delays labels with a composite key, but not rows.
                failure = self._try_write(rows, [])
                label_failure = self._try_write([], labels) if labels else failure
            else:
                label_failure = self._try_write(rows, labels)
            self._failure = failure or label_failure
            with self._condition:
                self._rows[:0] = rows
                self._buffered_bytes -= 0 if rows else size
            for _, written in waiters:
                written.set_exception(label_failure) if label_failure else written.set_result(None)
        if self._external_log:
            self._external_log.close()

    def _try_write(self, rows: list[pa.Table], labels: list[pa.Table]) -> Exception | None:
        try:
            self._write(rows, labels)
        except Exception as error:
            if not self._failure:
                unexpected = not isinstance(error, ClError)
                logger.warning(
                    "%s: cannot log served rows or labels: %s",
                    self._config.name,
                    error,
                    exc_info=unexpected,
                )
            return error
        return None

    def _write(self, rows: list[pa.Table], labels: list[pa.Table]) -> None:
        """Write one batch, and clear `rows` on success."""
        tables = {LABELS: pa.concat_tables(labels)} if labels else {}
        if rows and self._external_log:
            oversized = self._external_log.write_rows(self._prepare_rows(rows))
            # Ingestion reads the inbox as well as the topic, but only without `data.stream`.
            rows[:] = [oversized] if len(oversized) and self._config.data.stream is None else []
        if rows:
            tables[ROWS] = self._prepare_rows(rows)
        if (
            dropped := self.dropped_row_count - self._reported_drop_count
        ) and self._config.data.stream is None:
            tables[DROPPED] = pa.table({DROPPED: [dropped]})
        if tables:
            self._blob_count += 1
            sizes = "-".join(str(len(tables.get(name, ()))) for name in (ROWS, LABELS))
            name = (
                f"{int(self._clock() * 1e6):018}-{self._writer_id}-{self._blob_count:012}-{sizes}"
            )
            self._blobs.put(PREFIX + name, arrow_codec.encode_tables(tables))
        self._reported_drop_count += dropped
        rows.clear()

    def _prepare_rows(self, tables: list[pa.Table]) -> pa.Table:
        rows = pa.concat_tables(tables).select(self._schema.names).combine_chunks()
        if rows[columns.ERROR].null_count < len(rows):
            rows = rows.filter(rows[columns.ERROR].is_null())
        times = rows[columns.EVENT_TIME].fill_null(self._clock())
        index = self._schema.get_field_index(columns.EVENT_TIME)
        return rows.set_column(index, columns.EVENT_TIME, times).cast(self._schema)


def _estimate_bytes(rows: pa.Table) -> int:
    return int(rows.get_total_buffer_size()) + _TABLE_OVERHEAD_BYTES
