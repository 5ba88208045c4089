"""The file source: a file, directory, glob or s3:// prefix. Each file is a partition."""

import os
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows
from cl_runtime.data.clean import get_cleaner, locate
from cl_runtime.data.formats import registry
from cl_runtime.data.formats.base import FileReader, IncompleteFileError
from cl_runtime.data.parsing.values import AMBIGUOUS
from cl_runtime.data.sources.files.catalog import FileCatalog, FileToken, make_gap_error
from cl_runtime.data.sources.files.directory_scanner import DirectoryScanner
from cl_runtime.data.sources.files.filesystem import FileInfo
from cl_runtime.data.spans import Cursor, Span
from cl_runtime.errors import DataError, UnavailableError

_S3_THREADS = 16
_LOCAL_THREADS = min(_S3_THREADS, 2 * (os.cpu_count() or 1))
"""Local reads are CPU-bound, so more threads would slow them."""
_Chunk = tuple[FileReader, int]


class AmbiguousDataError(DataError):
    """A value in history has several interpretations, and the config does not select one."""


class FileSource:
    """The `Source` for local files and S3 objects. A row's offset is its index in its file."""

    def __init__(self, location: str, config: ModelConfig, *, growing: bool) -> None:
        self._config, self._growing = config, growing
        self._catalog = FileCatalog(location, config)
        self._is_remote = location.startswith("s3://")
        self._pool = ThreadPoolExecutor(_S3_THREADS if self._is_remote else _LOCAL_THREADS, "files")
        self._scanner = DirectoryScanner(self._catalog, config, growing, self._map_jobs)
        self._last_chunk: dict[_Chunk, pa.Table] = {}
        self.poll_interval = self._catalog.filesystem.poll_interval

    @property
    def incomplete_files(self) -> list[str]:
        """The files whose last rows the latest `waiting` omitted as possibly incomplete."""
        return self._scanner.incomplete_files

    def waiting(self, cursor: Cursor) -> list[Span]:
        return self._scanner.list_pending_spans(cursor)

    def take(self, waiting: Sequence[Span], limit: int) -> list[Span]:
        taken = []
        for span in waiting:
            if limit <= 0:
                break
            taken.append(span.model_copy(update={"stop": min(span.stop, span.start + limit)}))
            limit -= span.size
        return taken

    def read(self, spans: Sequence[Span]) -> pa.Table:
        spans = [span for span in spans if span.size]
        first_spans = {(s.partition, s.token): s for s in sorted(spans, key=lambda s: -s.start)}
        opened = self._map_jobs(self._open_reader, list(first_spans.values()))
        readers = dict(zip(first_spans, opened, strict=True))
        chunk_spans = []
        for span in spans:
            reader = readers[span.partition, span.token]
            first_index = bisect_right(reader.chunk_bounds, span.start) - 1
            for index in range(first_index, bisect_left(reader.chunk_bounds, span.stop)):
                chunk_spans.append(((reader, index), span))
        chunks = list(dict.fromkeys(chunk for chunk, _ in chunk_spans))
        tables = self._map_jobs(self._load_chunk, chunks, len(chunks) > len(first_spans))
        loaded = dict(zip(chunks, tables, strict=True))
        self._last_chunk = {chunk: loaded[chunk] for chunk in chunks[-1:]}
        parts = []
        for (reader, index), span in chunk_spans:
            start = max(span.start - reader.chunk_bounds[index], 0)
            parts.append(loaded[reader, index][start : span.stop - reader.chunk_bounds[index]])
        return pa.concat_tables(parts) if parts else get_cleaner(self._config).schema.empty_table()

    def committed(self, cursor: Cursor) -> None:
        pass

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._catalog.close()

    def _map_jobs(
        self, function: Callable[[Any], Any], jobs: list[Any], is_large: bool = False
    ) -> Iterable[Any]:
        """Small local files gain nothing from threads."""
        parallel = len(jobs) > 1 and (self._is_remote or is_large)
        return self._pool.map(function, jobs) if parallel else map(function, jobs)

    def _open_reader(self, span: Span) -> FileReader:
        token = FileToken.parse(span.token)
        try:
            file = self._catalog.filesystem.stat(span.partition)
            reader = self._catalog.get_reader(file, cache_blocks=True)
        except FileNotFoundError:
            raise make_gap_error(
                [self._catalog.describe_deletion(span.partition, span.start, span.token)]
            ) from None
        except IncompleteFileError:
            self._raise_if_recently_modified(file)
            raise
        if token.row_count > reader.chunk_bounds[-1]:
            self._raise_if_recently_modified(file)
        if span.stop > reader.chunk_bounds[-1] or not token.matches_content(reader):
            raise make_gap_error([self._catalog.describe_modification(reader, span.start)])
        return reader

    def _raise_if_recently_modified(self, file: FileInfo) -> None:
        if self._growing and time.time() < file.modified_time + self._config.data.settle:
            raise UnavailableError(f"{file.url} is being rewritten")

    def _load_chunk(self, chunk: _Chunk) -> pa.Table:
        if chunk in self._last_chunk:
            return self._last_chunk[chunk]
        reader, index = chunk
        try:
            with registry.translate_errors(reader.file):
                table = reader.read_chunk(index)
        except FileNotFoundError:
            raise UnavailableError(
                f"{reader.file.url} was deleted while it was being read"
            ) from None
        offsets = np.arange(reader.chunk_bounds[index], reader.chunk_bounds[index + 1])
        if not self._growing:
            self._raise_if_ambiguous(table, reader.file.url, reader.chunk_bounds[index])
        return locate(table, reader.file.name, offsets, self._config)

    def _raise_if_ambiguous(self, table: pa.Table, url: str, first_offset: int) -> None:
        """Rejecting just the ambiguous rows would leave a biased history."""
        if table[rows.ERROR].null_count < len(table):
            row = pc.index(pc.match_substring(table[rows.ERROR], f"{AMBIGUOUS}: set"), True).as_py()
            if row >= 0:
                raise AmbiguousDataError(
                    f"{url}, data row {first_offset + row + 1:,}: {table[rows.ERROR][row]}"
                )
        if not first_offset and not self._config.data.time_format:
            low, high = pc.min_max(table[rows.EVENT_TIME]).as_py().values()
            if low and low > 32_000 and high < 55_000:
                raise AmbiguousDataError(
                    f"{url}: {self._config.data.event_time}: {low:g} {AMBIGUOUS}, as it may be a"
                    ' spreadsheet\'s date: set data.time_format to "excel" or "seconds"'
                )
