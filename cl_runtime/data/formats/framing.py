"""Find where records start and end in a block of bytes."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Offsets = NDArray[np.int64]
BOM = b"\xef\xbb\xbf"


class RecordBoundaries(NamedTuple):
    """The start and end offsets of the records in a block."""

    starts: Offsets
    ends: Offsets
    consumed_bytes: int
    """The number of bytes consumed: the offset at which the next block starts."""

    def split_records(self, data: bytes) -> list[bytes]:
        return [data[a:b] for a, b in zip(self.starts.tolist(), self.ends.tolist(), strict=True)]


class RecordFormat(Protocol):
    """A sequential file format. Each block starts at a record boundary."""

    preamble_bytes: int
    """The number of bytes before the first record."""

    def find_boundaries(self, data: bytes, final: bool) -> RecordBoundaries:
        """Unless `final`, omit the records that further bytes could extend."""

    def parse(self, data: bytes) -> pa.Table:
        """A cleaned row for each of a block's records."""

    def list_columns(self, data: bytes) -> Collection[str]: ...

    def is_complete(self, record: bytes) -> bool | None:
        """Whether an unterminated last record is complete, or None if that is undecidable."""


def find_line_breaks(data: bytes) -> Offsets:
    array = np.frombuffer(data, np.uint8)
    return np.flatnonzero((array == 10) | (array == 13) if b"\r" in data else array == 10)


def split_lines(data: bytes, breaks: Offsets, final: bool, blank_bytes: bytes) -> RecordBoundaries:
    """Split `data` at the offsets `breaks`, omitting lines that contain only `blank_bytes`."""
    ends = np.append(breaks, len(data)) if final else breaks
    starts = np.append(0, ends + 1)[:-1]
    used = min(int(ends[-1]) + 1, len(data)) if len(ends) else 0
    starts, ends = starts[ends > starts], ends[ends > starts]
    array, is_blank = np.frombuffer(data, np.uint8), np.zeros(256, bool)
    is_blank[list(blank_bytes)] = True
    candidates = np.flatnonzero(is_blank[array[starts]])
    for step in range(1, 6):
        candidates = candidates[
            is_blank[array[np.minimum(starts[candidates] + step, ends[candidates] - 1)]]
        ]
    empty = [i for i in candidates if not data[starts[i] : ends[i]].strip(blank_bytes)]
    return RecordBoundaries(np.delete(starts, empty), np.delete(ends, empty), used)
