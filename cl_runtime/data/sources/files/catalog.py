"""The files of one location, their readers, and the tokens that identify their content."""

import threading
from typing import NamedTuple, Self

from cachetools import LRUCache

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.formats import registry
from cl_runtime.data.formats.base import FileReader
from cl_runtime.data.sources.base import DataGapError
from cl_runtime.data.sources.files.disk_cache import DiskCache
from cl_runtime.data.sources.files.filesystem import FileInfo, Filesystem, LocalFilesystem
from cl_runtime.data.sources.files.s3_filesystem import S3Filesystem
from cl_runtime.data.spans import Span

_MAX_CACHED_READERS = 1024


class FileToken(NamedTuple):
    """The `Span.token` of a file: identifies the content of its first rows."""

    row_count: int
    """The file's row count when the token was made."""
    fingerprint: str
    stamp: str
    """The file's stamp, if the token covers all rows. While it matches, no scan is needed."""

    @classmethod
    def parse(cls, text: str) -> Self:
        rows, fingerprint, stamp = (text or "0::").split(":", 2)
        return cls(int(rows), fingerprint, stamp)

    @classmethod
    def from_reader(cls, reader: FileReader, row_count: int) -> Self:
        with registry.translate_errors(reader.file):
            stamp = reader.file.stamp if row_count == reader.chunk_bounds[-1] else ""
            return cls(row_count, reader.get_fingerprint(row_count), stamp)

    def __str__(self) -> str:
        return f"{self.row_count}:{self.fingerprint}:{self.stamp}"

    def matches_content(self, reader: FileReader) -> bool:
        if not self.row_count or self.row_count > reader.chunk_bounds[-1]:
            return not self.row_count
        return FileToken.from_reader(reader, self.row_count).fingerprint == self.fingerprint


class FileCatalog:
    """The filesystem of one location, with an LRU cache of its files' readers."""

    def __init__(self, location: str, config: ModelConfig) -> None:
        self.location, self._config = location, config
        self._cache = DiskCache(config.data.cache_gb * 1e9)
        self.filesystem: Filesystem = (
            S3Filesystem(location, config, self._cache)
            if location.startswith("s3://")
            else LocalFilesystem(location, config.store)
        )
        self._readers = LRUCache[str, FileReader](_MAX_CACHED_READERS)
        self._lock = threading.Lock()

    def get_reader(self, file: FileInfo, cache_blocks: bool = False) -> FileReader:
        with self._lock:
            reader = self._readers.get(file.name)
        if not reader or reader.file.stamp != file.stamp:
            reader = registry.open_reader(
                self.filesystem, file, self._config, self._cache, reader, cache_blocks
            )
            with self._lock:
                self._readers[file.name] = reader
        return reader

    def describe_deletion(self, name: str, offset: int, token: str) -> tuple[str, Span]:
        stop = FileToken.parse(token).row_count
        message = f"{name} was deleted from {self.location} with {stop - offset:,} untrained rows"
        return message, Span(partition=name, start=offset, stop=stop, token=token)

    def describe_modification(self, reader: FileReader, offset: int) -> tuple[str, Span]:
        stop = reader.chunk_bounds[-1]
        message = (
            f"{reader.file.url} changed after it was read. Restore it, and put new rows in a file"
            f" with a new name; or skip the {stop:,} rows it now has"
        )
        token = str(FileToken.from_reader(reader, stop))
        return message, Span(
            partition=reader.file.name, start=min(offset, stop), stop=stop, token=token
        )

    def close(self) -> None:
        self.filesystem.close()
        self._cache.close()


def make_gap_error(gaps: list[tuple[str, Span]]) -> DataGapError:
    suffix = f" (and {len(gaps) - 1:,} similar errors)" if len(gaps) > 1 else ""
    return DataGapError(gaps[0][0] + suffix, [span for _, span in gaps])
