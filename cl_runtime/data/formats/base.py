"""The interface of the reader of one file."""

from collections.abc import Collection
from typing import Protocol

import pyarrow as pa

from cl_runtime.data.sources.files.filesystem import FileInfo
from cl_runtime.errors import DataError


class IncompleteFileError(DataError):
    """A file is truncated or corrupt, possibly because it is still being written."""


class FileReader(Protocol):
    """Random access to one version of a file, in chunks of consecutive rows."""

    file: FileInfo
    chunk_bounds: list[int]
    """The index of each chunk's first row, followed by the row count."""
    final_row_count: int
    """The number of rows that an append to the file cannot alter."""
    is_truncated: bool
    """Whether the last record is known to be truncated."""

    def get_fingerprint(self, row_count: int) -> str:
        """A checksum of the content of the first `row_count` rows."""

    def list_columns(self, expected: Collection[str]) -> list[str]:
        """The column names. Without a header, records are read until all `expected` are seen."""

    def read_chunk(self, index: int) -> pa.Table:
        """A chunk's cleaned rows. Thread-safe."""
