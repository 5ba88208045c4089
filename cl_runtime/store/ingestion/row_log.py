"""The row log: the immutable rows that ingestion provides to training, numbered from 0.

The log is stored in segments, each keyed by its row range and its writer's epoch. A crashed or
superseded writer may leave uncommitted segments, but only after its last commit, where a later
epoch writes. So of the segments that cover a committed row, that of the highest epoch is valid.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.data import rows as columns
from cl_runtime.data.spans import Cursor, SourceName, Span
from cl_runtime.errors import CorruptError, DataError
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.blobs.read_cache import BACKSTOP_MAX_AGE, cache_reads
from cl_runtime.store.ingestion.ingestion_state import IngestionStateReader

PARTITION = "intake"
BLOCK_ROWS = 16_384
"""No segment crosses a multiple of this, which keeps a reader's listings short."""
COMPACTED_EPOCH = 99_999_999
"""The epoch of a compacted segment, which replaces all others of its block."""


class _Segment(NamedTuple):
    """The parsed key of a segment. `stop` is exclusive."""

    start: int
    stop: int
    epoch: int
    key: str


class RowLog:
    """The rows of the history or the stream: a `Source` that can also be written and compacted."""

    def __init__(self, blobs: BlobStore, name: SourceName, schema: pa.Schema) -> None:
        self.poll_interval = blobs.poll_interval
        self._blobs, self._name, self._schema = blobs, name, schema
        self._prefix = f"intake/segments/{name}/"
        self._reader = IngestionStateReader(blobs, BACKSTOP_MAX_AGE)

    def waiting(self, cursor: Cursor) -> list[Span]:
        state = self._reader.read_latest()
        start = (
            cursor[PARTITION].offset
            if PARTITION in cursor
            else self._read_first_row(BACKSTOP_MAX_AGE)
        )
        stop = state.stream_rows if self._name == "stream" else state.history_rows or 0
        return [Span(partition=PARTITION, start=start, stop=stop)] if start < stop else []

    def take(self, waiting: Sequence[Span], limit: int) -> list[Span]:
        return [s.model_copy(update={"stop": min(s.stop, s.start + limit)}) for s in waiting]

    def read(self, spans: Sequence[Span]) -> pa.Table:
        if raw := [span.partition for span in spans if span.partition != PARTITION]:
            raise DataError(
                f"{raw[0]} was planned before the config had live features or an archive"
            )
        tables = [
            self._read_range(*row_range)
            for s in spans
            for row_range in _split_by_block(s.start, s.stop)
        ]
        return pa.concat_tables(tables) if tables else self._schema.empty_table()

    def committed(self, cursor: Cursor) -> None:
        """Does nothing: ingestion commits to the raw source itself."""

    def close(self) -> None:
        """Does nothing: no resource is held."""

    def read_origin(self, spans: Sequence[Span]) -> list[Span]:
        """Return the spans of the raw source that the rows in `spans` were read from."""
        positions = [
            self._read_range(*row_range).select([columns.PARTITION, columns.OFFSET])
            for span in spans
            for row_range in _split_by_block(span.start, span.stop)
        ]
        if not positions:
            return []
        valid = pa.concat_tables(positions).filter(pc.field(columns.PARTITION).is_valid())
        ranges = valid.group_by(columns.PARTITION, use_threads=False).aggregate(
            [(columns.OFFSET, "min"), (columns.OFFSET, "max")]
        )
        return [
            Span(
                partition=row[columns.PARTITION],
                start=row["offset_min"],
                stop=row["offset_max"] + 1,
            )
            for row in ranges.to_pylist()
        ]

    def conform_to_schema(self, rows: pa.Table) -> pa.Table:
        return arrow_codec.conform_to_schema(rows, self._schema)

    def encode_rows(self, rows: pa.Table, first_row: int, epoch: int) -> dict[str, bytes]:
        """Return the blobs, by key, that store `rows` from row number `first_row`."""
        rows = self.conform_to_schema(rows)
        return {
            self._get_key(a, b, epoch): arrow_codec.encode_tables(
                {"rows": rows.slice(a - first_row, b - a)}
            )
            for a, b in _split_by_block(first_row, first_row + len(rows))
        }

    def compact_block(self, block: int) -> None:
        """Merge the segments of a fully committed block into one compressed segment."""
        start, stop = block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS
        key = self._get_key(start, stop, COMPACTED_EPOCH)
        self._blobs.put(
            key, arrow_codec.encode_tables({"rows": self._read_range(start, stop)}, "zstd")
        )
        self._blobs.delete(
            s.key for s in self._list_segments(self._get_block_prefix(start)) if s.key != key
        )

    def expire_blocks(self, before: int, dry_run: bool) -> dict[str, int]:
        """Delete the complete blocks before row `before`. Returns sizes by key."""
        if (before := before - before % BLOCK_ROWS) <= self._read_first_row():
            return {}
        sizes = self._blobs.list_sizes(self._prefix)
        sizes = {key: size for key, size in sizes.items() if key < self._get_block_prefix(before)}
        if not dry_run:
            self._blobs.put(f"intake/first-{self._name}-row", b"%d" % before)
            self._blobs.delete(sizes)
        return sizes

    def delete(self, before: int) -> None:
        self._blobs.delete(s.key for s in self._list_segments(self._prefix) if s.stop <= before)

    def _read_first_row(self, max_age: float = 0) -> int:
        return int(cache_reads(self._blobs, max_age).get(f"intake/first-{self._name}-row") or 0)

    def _read_range(self, start: int, stop: int) -> pa.Table:
        for retry_count in (2, 1, 0):  # A compaction may run between the listing and the reads.
            if not (
                selected := _select_segments(
                    self._list_segments(self._get_block_prefix(start)), start, stop
                )
            ):
                continue
            try:
                loaded = arrow_codec.load_concurrently(
                    arrow_codec.load_tables, self._blobs, [s.key for s in selected]
                )
                rows = pa.concat_tables(self.conform_to_schema(tables["rows"]) for tables in loaded)
                return rows.slice(start - selected[0].start, stop - start).combine_chunks()
            except CorruptError:
                if not retry_count:
                    raise
        raise DataError(
            f"rows {start} to {stop} of the {self._name} are no longer in {self._blobs.location}"
        )

    def _list_segments(self, prefix: str) -> list[_Segment]:
        segments = []
        for key in self._blobs.list(prefix):
            start, stop, epoch = map(int, key.rpartition("/")[2].split("-"))
            segments.append(_Segment(start, stop, epoch, key))
        return segments

    def _get_block_prefix(self, row: int) -> str:
        return f"{self._prefix}{row // BLOCK_ROWS:010}/"

    def _get_key(self, start: int, stop: int, epoch: int) -> str:
        return f"{self._get_block_prefix(start)}{start:015}-{stop:015}-{epoch:08}"


def _split_by_block(start: int, stop: int) -> Iterator[tuple[int, int]]:
    while start < stop:
        yield start, (start := min(stop, (start // BLOCK_ROWS + 1) * BLOCK_ROWS))


def _select_segments(segments: list[_Segment], start: int, stop: int) -> list[_Segment]:
    """Select from the sorted `segments` those that cover the rows; none if a row is missing."""
    selected: list[_Segment] = []
    candidates: list[_Segment] = []
    remaining = segments[::-1]
    while start < stop:
        while remaining and remaining[-1].start <= start:
            candidates.append(remaining.pop())
        if not (candidates := [segment for segment in candidates if segment.stop > start]):
            return []
        selected.append(max(candidates, key=lambda segment: segment.epoch))
        start = selected[-1].stop
    return selected
