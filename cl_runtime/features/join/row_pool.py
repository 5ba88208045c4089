"""Rows that are kept until a deadline and looked up by key, in bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.features.join.row_page import SERIAL, Indexes, RowPage

PAGE_BYTES = 32 << 20
ABSENT = -1

Serials = NDArray[np.int64]


class RowPool:
    """An indexed table, stored as log-structured pages. To update a row, remove it and add it."""

    def __init__(self, schema: pa.Schema, indexes: Indexes) -> None:
        self.schema = schema.append(pa.field(SERIAL, pa.int64()))
        self.indexes = indexes
        self.pages: list[RowPage] = []
        self.next_serial = 0
        """The serial number of the next row."""
        self._added: list[pa.Table] = []
        self._removed: list[Serials] = []

    def __len__(self) -> int:
        return sum(page.row_count for page in self.pages)

    def add(self, rows: pa.Table) -> None:
        if not len(rows):
            return
        serials = pa.array(np.arange(self.next_serial, self.next_serial + len(rows)))
        rows = rows.select(self.schema.names[:-1]).append_column(SERIAL, serials)
        self.next_serial += len(rows)
        self._added.append(rows)
        self.pages = [page for page in self.pages if page.row_count]
        tables, row_count, max_rows = [rows], len(rows), PAGE_BYTES * len(rows) / rows.nbytes
        while (
            self.pages
            and (last_count := self.pages[-1].row_count) <= 2 * row_count
            and last_count + row_count <= max_rows
        ):
            tables.insert(0, self.pages.pop().get_remaining_rows())
            row_count += last_count
        self.pages.append(RowPage(pa.concat_tables(tables), self.indexes))

    def remove(self, serials: Serials) -> None:
        if len(serials):
            self._removed.append(serials)
            for page, indices in self._locate_rows(np.sort(serials)):
                page.remove(indices)

    def take(self, serials: Serials) -> pa.Table:
        """The rows with these serials, in that order."""
        unique_serials, inverse = np.unique(serials, return_inverse=True)
        parts = [page.rows.take(indices) for page, indices in self._locate_rows(unique_serials)]
        return pa.concat_tables(parts).take(inverse) if parts else self.schema.empty_table()

    def pop(self, serials: Serials) -> pa.Table:
        rows = self.take(serials)
        self.remove(serials)
        return rows

    def find_all(self, column: str, keys: NDArray[Any]) -> tuple[NDArray[np.intp], Serials]:
        """All matches, as pairs of a position in `keys` and the serial of a row with that key."""
        order = keys.argsort()
        keys, positions, serials = keys[order], [order[:0]], [np.empty(0, np.int64)]
        for page in self.pages if len(keys) else ():
            found, start, stop = page.find_ranges(column, keys)
            if len(found):
                counts = stop - start
                entries = np.repeat(stop - counts.cumsum(), counts) + np.arange(counts.sum())
                indices = page.get_array(f"order:{column}")[entries]
                is_remaining = ~page.is_removed[indices]
                positions.append(np.repeat(order[found], counts)[is_remaining])
                serials.append(page.serials[indices[is_remaining]])
        return np.concatenate(positions), np.concatenate(serials)

    def find(self, column: str, keys: NDArray[Any]) -> Serials:
        """For each key, the serial of the row that has it, or ABSENT."""
        result = np.full(len(keys), ABSENT)
        positions, serials = self.find_all(column, keys)
        result[positions] = serials
        return result

    def find_latest(self, column: str, keys: NDArray[Any], times: NDArray[np.float64]) -> Serials:
        """An as-of lookup: the serial of each key's last row not after its time, or ABSENT."""
        result, best = np.full(len(keys), ABSENT), np.full(len(keys), -np.inf)
        for page in self.pages:
            found, start, high = page.find_ranges(column, keys)
            order = page.get_array(f"order:{column}")
            values = page.get_array(str(self.indexes[column]))
            low = start
            while (searching := low < high).any():
                middle = (low + high) // 2
                earlier = values[order.take(middle, mode="clip")] <= times[found]
                low = np.where(searching & earlier, middle + 1, low)
                high = np.where(searching & ~earlier, middle, high)
            indices = order[low - 1]
            better = (low > start) & ~page.is_removed[indices] & (values[indices] >= best[found])
            found, indices = found[better], indices[better]
            result[found], best[found] = page.serials[indices], values[indices]
        return result

    def find_due(self, column: str, bound: float, limit: int) -> Serials:
        """The serials of up to `limit` rows whose value is at most `bound`, in ascending order."""
        values, serials = np.empty(0), np.empty(0, np.int64)
        for page in self.pages:
            if len(indices := page.find_smallest(column, bound, limit)):
                values = np.concatenate([values, page.get_array(column)[indices]])
                smallest = values.argsort(kind="stable")[:limit]
                values = values[smallest]
                serials = np.concatenate([serials, page.serials[indices]])[smallest]
        return serials

    def pop_changes(self) -> tuple[pa.Table, Serials] | None:
        """What was added and removed since the last call."""
        added, removed, self._added, self._removed = self._added, self._removed, [], []
        if not added and not removed:
            return None
        rows = pa.concat_tables(added) if added else self.schema.empty_table()
        return rows, np.concatenate([np.empty(0, np.int64), *removed])

    def compact(self, purge_removed: bool) -> None:
        """Rewrite pages that are mostly removed rows or, if `purge_removed`, that contain any."""
        pages, self.pages = self.pages, []
        for page in filter(lambda page: page.row_count, pages):
            if page.row_count < len(page.rows) * (1 if purge_removed else 0.25):
                rows = page.get_remaining_rows()
                if self.pages and self.pages[-1].row_count <= page.row_count:
                    rows = pa.concat_tables([self.pages.pop().get_remaining_rows(), rows])
                page = RowPage(rows, self.indexes)
            self.pages.append(page)

    def _locate_rows(self, serials: Serials) -> Iterator[tuple[RowPage, NDArray[np.intp]]]:
        start = 0
        for page in self.pages:
            stop = int(serials.searchsorted(page.serials[-1], "right"))
            if stop > start:
                yield page, page.serials.searchsorted(serials[start:stop])
            start = stop
