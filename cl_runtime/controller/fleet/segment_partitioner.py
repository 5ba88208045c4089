"""One model per segment: the fallback model ingests the stream, and its rows are partitioned."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.spans import Cursor, Position, SourceName, Span, subtract_spans
from cl_runtime.ingestion.input_readers import STEP_ROWS
from cl_runtime.ingestion.maintenance import RowLogMaintenance
from cl_runtime.store.ingestion.ingestion_log import IngestionLog, IngestionStep
from cl_runtime.store.ingestion.row_log import BLOCK_ROWS, PARTITION
from cl_runtime.store.ingestion.sources import open_row_log, open_training_source
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.segment_index import SegmentIndex, read_segment_index, write_segment_index

_MAX_CACHE_BYTES = 64 << 20
_MAX_COUNTED_VALUES = 10_000
_SAVE_SECONDS = 10.0


class _Chunk(NamedTuple):
    """The rows at offsets [start, stop) by segment value, and their approximate size in bytes."""

    start: int
    stop: int
    tables: dict[str, pa.Table]
    size: int


class SegmentPartitioner:
    """Discovers segments, and caches the newest rows by segment. One thread calls `step`."""

    def __init__(self, store: ModelStore, config: ModelConfig) -> None:
        assert config.segment is not None
        self._store, self._config, self._segment_config = store, config, config.segment
        self._stream = open_row_log(store, config, "stream")
        self._cached_chunks: deque[_Chunk] = deque()
        self._saved_at = -math.inf
        self.index = read_segment_index(store)
        """Replaced rather than mutated, so that other threads can read it."""
        self.drained = False
        """Whether no more rows are expected."""
        self.quarantine_reason: str | None = None
        """Why the fallback model's ingestion is quarantining labels."""

    def step(self, now: float) -> bool:
        """Partition the next rows, once history is ingested. Returns whether there were any."""
        if (index := self.index) is None:
            write_segment_index(self._store, index := self._partition_history())
            self.index = index
            return True
        waiting = self._stream.waiting({PARTITION: Position(offset=index.cursor)})
        if not waiting:
            return False
        chunk = self._read_chunk(index.cursor, min(waiting[0].stop, index.cursor + STEP_ROWS))
        updated = self._update_index(index, chunk.tables).model_copy(update={"cursor": chunk.stop})
        if updated.parts != index.parts or now >= self._saved_at + _SAVE_SECONDS:
            write_segment_index(self._store, updated)
            self._saved_at = now
        self._cached_chunks.append(chunk)
        while (
            len(self._cached_chunks) > 1
            and sum(c.size for c in self._cached_chunks) > _MAX_CACHE_BYTES
        ):
            self._cached_chunks.popleft()
        self.index = updated
        return True

    def read_segment_rows(self, value: str, start: int | None) -> tuple[list[pa.Table], int]:
        """Return a segment's rows from `start` (None: the oldest kept), and the next offset."""
        assert self.index is not None
        if start is None:
            start = next((span.start for span in self._stream.waiting({})), 0)
        if start >= (end := self.index.cursor):
            return [], start
        cached = list(self._cached_chunks)
        chunks = [chunk for chunk in cached if start <= chunk.start < start + STEP_ROWS]
        if not chunks or chunks[0].start > start:
            stop = next((chunk.start for chunk in cached if chunk.start > start), end)
            chunks = [self._read_chunk(start, min(stop, start + STEP_ROWS))]
        return [chunk.tables[value] for chunk in chunks if value in chunk.tables], chunks[-1].stop

    def _read_chunk(self, start: int, stop: int) -> _Chunk:
        rows = self._stream.read([Span(partition=PARTITION, start=start, stop=stop)])
        tables = self._split_by_segment(rows)
        return _Chunk(start, stop, tables, rows.nbytes + 8192 * (len(tables) + 1))

    def _split_by_segment(self, rows: pa.Table) -> dict[str, pa.Table]:
        """Group by segment value, without rejected rows and rows whose value is null."""
        key = columns.get_category_name(self._segment_config.by)
        rows = rows.filter(pc.field(columns.ERROR).is_null() & pc.field(key).is_valid())
        encoded = rows[key].combine_chunks().dictionary_encode()
        codes = encoded.indices.to_numpy()
        rows, sizes = rows.take(np.argsort(codes, kind="stable")), np.bincount(codes)
        slices = zip(encoded.dictionary.to_pylist(), sizes.cumsum() - sizes, sizes, strict=True)
        return {value: rows.slice(start, size) for value, start, size in slices}

    def _update_index(self, index: SegmentIndex, tables: Mapping[str, pa.Table]) -> SegmentIndex:
        counts = Counter(index.counts)
        counts.update(
            {v: _count_labelled_rows(rows) for v, rows in tables.items() if v not in index.parts}
        )
        free_slots = max(self._segment_config.max_models - len(index.parts), 0)
        new_segments = {
            v: 0
            for v, count in counts.most_common(free_slots)
            if count >= self._segment_config.min_rows
        }
        candidates = heapq.nlargest(
            _MAX_COUNTED_VALUES, counts.keys() - new_segments.keys(), key=counts.__getitem__
        )
        return SegmentIndex(
            parts=index.parts | new_segments, counts={value: counts[value] for value in candidates}
        )

    def _partition_history(self) -> SegmentIndex:
        """Count rows per value, then write each segment's history. This is idempotent."""
        counts: Counter[str] = Counter()
        for tables in self._iterate_history():
            counts.update({value: _count_labelled_rows(rows) for value, rows in tables.items()})
            counts = Counter(dict(counts.most_common(_MAX_COUNTED_VALUES)))
        index = self._update_index(SegmentIndex(counts=counts), {})
        stores = {
            value: ModelStore(self._config.make_segment_config(value)) for value in index.parts
        }
        for tables in self._iterate_history() if stores else ():
            for value in tables.keys() & stores.keys():
                history = open_row_log(stores[value], self._config, "history")
                for key, data in history.encode_rows(tables[value], index.parts[value], 0).items():
                    stores[value].blobs.put(key, data)
                index.parts[value] += len(tables[value])
        return index

    def _iterate_history(self) -> Iterator[dict[str, pa.Table]]:
        if source := open_training_source(self._store, self._config, "history"):
            with closing(source):
                remaining = source.waiting({})
                while remaining and (spans := source.take(remaining, 8 * STEP_ROWS)):
                    yield self._split_by_segment(source.read(spans))
                    remaining = subtract_spans(remaining, spans)


class SegmentIngestor:
    """A segment model's ingestion. It commits rows atomically with its fallback stream offset."""

    def __init__(
        self, store: ModelStore, config: ModelConfig, partitioner: SegmentPartitioner
    ) -> None:
        assert config.segment and config.segment.part and partitioner.index
        self.history_ready = self.drained = False
        self.poll_interval = store.blobs.poll_interval
        self._partitioner, self._value = partitioner, config.segment.part[1]
        self._history_rows = partitioner.index.parts[self._value]
        self._log = IngestionLog(store.blobs, store.ledger.state.epoch)
        self._row_log = open_row_log(store, config, "stream")
        self._maintenance = RowLogMaintenance(config, self._row_log)
        self._cursor: int | None = None
        self._staged: IngestionStep | None = None

    @property
    def quarantine_reason(self) -> str | None:
        return self._partitioner.quarantine_reason

    def step(self, now: float) -> bool:
        drained, self.drained, before = self._partitioner.drained, False, self._cursor
        step = self._staged = self._staged or self._prepare_step(now)
        if self._log.is_changed(step):
            self._log.commit(step)
            self._log.delete_expired(step)
        self._staged, self.history_ready = None, True
        self.drained = drained and self._cursor == before
        return self._cursor != before

    def delete_trained_rows(self, cursors: Mapping[SourceName, Cursor]) -> None:
        """Do nothing: `gc` expires a segment's rows."""

    def close(self) -> None:
        self._maintenance.close()
        self._log.close()

    def _prepare_step(self, now: float) -> IngestionStep:
        if not self._log.state.controller:
            self._log.claim()
        step = self._log.begin_step()
        state = step.state
        state.history_rows = self._history_rows
        position = state.cursors.get("stream", {}).get(PARTITION)
        start = self._cursor or (position.offset if position else None)
        tables, self._cursor = self._partitioner.read_segment_rows(self._value, start)
        if tables:
            rows = pa.concat_tables(tables)
            step.writes |= self._row_log.encode_rows(rows, state.stream_rows, state.epoch)
            state.stream_rows += len(rows)
        if tables or not position or self._cursor >= position.offset + BLOCK_ROWS:
            state.cursors["stream"] = {PARTITION: Position(offset=self._cursor)}
        self._maintenance.advance(self._log.state, state, now)
        return step


def _count_labelled_rows(rows: pa.Table) -> int:
    return int(len(rows) - rows[columns.LABEL].null_count)
