"""The immutable, indexed pages of a `RowPool`."""

import mmap
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

SERIAL = "join:serial"
"""Numbers the rows of a pool in the order in which they were added."""
IN_MEMORY_BYTES = 1 << 20
"""A larger page is memory-mapped from a temporary file."""

Indexes = Mapping[str, str | None]
"""Maps each indexed column to its secondary sort column, if any."""


class RowPage:
    """Immutable rows with sorted indexes and a deletion mask."""

    def __init__(self, rows: pa.Table, indexes: Indexes) -> None:
        self.blob_key: str | None = None
        """The blob key of the stored copy."""
        self.row_count = len(rows)
        """The number of rows that are not removed."""
        self.row_bytes = rows.nbytes / len(rows)
        self._columns = rows.column_names
        for column, secondary_column in indexes.items():
            values = rows[column].to_numpy()
            order = (
                np.lexsort((rows[secondary_column].to_numpy(), values))
                if secondary_column
                else values.argsort()
            )
            rows = rows.append_column(f"order:{column}", pa.array(order.astype(np.int32)))
            rows = rows.append_column(f"sorted:{column}", pa.array(values[order]))
        self._table, self.is_removed = _spill_to_disk(rows.combine_chunks())
        self._arrays: dict[str, NDArray[Any]] = {}
        self._scan_starts = dict.fromkeys(indexes, 0)
        self.rows = self._table.select(self._columns)
        self.serials = self.get_array(SERIAL)

    def get_array(self, column: str) -> NDArray[Any]:
        if column not in self._arrays:
            self._arrays[column] = self._table[column].chunk(0).to_numpy()
        return self._arrays[column]

    def remove(self, indices: NDArray[Any]) -> None:
        self.is_removed[indices] = True
        self.row_count -= len(indices)

    def get_remaining_rows(self) -> pa.Table:
        return self.rows.filter(~self.is_removed) if self.row_count < len(self.rows) else self.rows

    def find_ranges(self, column: str, keys: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """The positions of the `keys` that are present, and their start and stop in the index."""
        values = self.get_array(f"sorted:{column}")
        start = values.searchsorted(keys)
        found = np.flatnonzero(values.take(start, mode="clip") == keys)
        return found, start[found], values.searchsorted(keys[found], "right")

    def find_smallest(self, column: str, bound: float, limit: int) -> NDArray[Any]:
        """The indices of the `limit` remaining rows with the smallest values up to `bound`."""
        order, values = self.get_array(f"order:{column}"), self.get_array(f"sorted:{column}")
        if not len(due := order[self._scan_starts[column] : values.searchsorted(bound, "right")]):
            return due
        remaining = np.flatnonzero(~self.is_removed[due])
        self._scan_starts[column] += int(remaining[0]) if len(remaining) else len(due)
        return np.asarray(due[remaining[:limit]])


def _spill_to_disk(table: pa.Table) -> tuple[pa.Table, NDArray[np.bool_]]:
    """The table and its deletion mask, memory-mapped from an unlinked file if large."""
    if table.nbytes <= IN_MEMORY_BYTES:
        return table, np.zeros(len(table), bool)
    with tempfile.TemporaryFile() as file:
        file.write(bytes(start := len(table) + -len(table) % 64))
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0)
    stream = pa.ipc.open_stream(pa.py_buffer(mapped).slice(start))
    return stream.read_all(), np.frombuffer(mapped, bool, len(table))
