"""Parquet files."""

from collections.abc import Collection, Iterator
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from crc32c import crc32c

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.clean import get_cleaner
from cl_runtime.data.formats.base import IncompleteFileError
from cl_runtime.data.parsing.column_matching import describe_missing_columns, match_columns
from cl_runtime.data.sources.files.filesystem import FileInfo, Filesystem
from cl_runtime.errors import DataError

_CHUNK_ROWS, _CHUNK_BYTES = 32_768, 8 << 20
_SMALL_FILE_BYTES, _TAIL_BYTES = 4 << 20, 1 << 16
"""A small file's fingerprint covers all of it; a larger one's its footer, with its statistics."""


class ParquetReader:
    """The `FileReader` for Parquet. A chunk is a range of consecutive row groups."""

    is_truncated = False

    def __init__(self, filesystem: Filesystem, file: FileInfo, config: ModelConfig) -> None:
        self.file, self._filesystem, self._cleaner = file, filesystem, get_cleaner(config)
        tail_start = 0 if file.size <= _SMALL_FILE_BYTES else file.size - _TAIL_BYTES
        tail = filesystem.read(file, tail_start, file.size)
        footer_size = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or footer_size > file.size:
            raise IncompleteFileError(f"{file.url} has no valid Parquet footer")
        if footer_size > len(tail):
            tail = filesystem.read(file, file.size - footer_size, file.size)
        self._checksum = crc32c(tail)
        parquet_file = pq.ParquetFile(pa.BufferReader(tail))
        self._metadata, self._column_names = parquet_file.metadata, parquet_file.schema_arrow.names
        pairs = (part.split("=", 1) for part in file.name.split("/")[:-1] if "=" in part)
        self._hive_values = {k: unquote(v) for k, v in pairs if k not in self._column_names}
        expected = self._cleaner.input_columns
        matches = match_columns(expected, self._column_names)
        if parquet_file.metadata.num_rows and not any(matches.values()):
            raise DataError(f"{file.url} {describe_missing_columns(expected, self._column_names)}")
        self._row_group_bounds, self.chunk_bounds, size = [0], [0], 0
        self.final_row_count = 0
        for index in range(group_count := self._metadata.num_row_groups):
            group = self._metadata.row_group(index)
            self.final_row_count += group.num_rows
            size += group.total_byte_size
            is_full = (
                self.final_row_count - self.chunk_bounds[-1] >= _CHUNK_ROWS or size >= _CHUNK_BYTES
            )
            if is_full or index == group_count - 1:
                self._row_group_bounds.append(index + 1)
                self.chunk_bounds.append(self.final_row_count)
                size = 0

    def get_fingerprint(self, row_count: int) -> str:
        return f"{self._checksum:x}"

    def list_columns(self, expected: Collection[str]) -> list[str]:
        return [*self._column_names, *self._hive_values]

    def read_chunk(self, index: int) -> pa.Table:
        groups = range(self._row_group_bounds[index], self._row_group_bounds[index + 1])
        matches = match_columns(self._cleaner.input_columns, self._column_names).values()
        selected = list(
            dict.fromkeys(self._column_names[i] for indexes in matches for i in indexes)
        )
        with self._filesystem.open(self.file, self._list_ranges(groups, set(selected))) as handle:
            parquet_file = pq.ParquetFile(
                handle, metadata=self._metadata, pre_buffer=False, page_checksum_verification=True
            )
            raw = parquet_file.read_row_groups(groups, selected, use_threads=False)
        for name, value in self._hive_values.items():
            text = None if value == "__HIVE_DEFAULT_PARTITION__" else value
            raw = raw.append_column(name, pa.repeat(pa.scalar(text, pa.string()), len(raw)))
        return self._cleaner.clean_table(raw)

    def _list_ranges(self, groups: range, selected: set[str]) -> Iterator[tuple[int, int]]:
        for group in map(self._metadata.row_group, groups):
            for chunk in map(group.column, range(group.num_columns)):
                if selected & {chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]}:
                    start = chunk.dictionary_page_offset or chunk.data_page_offset
                    yield start, start + chunk.total_compressed_size
