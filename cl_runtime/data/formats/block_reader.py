"""Sequentially read files: text and tar, compressed or not.

One scan splits the content into blocks of complete records. A block is later read again at its
offset, or from the disk cache if the file is compressed or transcoded.
"""

import io
import lzma
import threading
import zipfile
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
from crc32c import crc32c

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.formats.framing import RecordBoundaries, RecordFormat
from cl_runtime.data.formats.webdataset import WebDatasetFormat
from cl_runtime.data.parsing.column_matching import match_columns
from cl_runtime.data.sources.files.disk_cache import DiskCache
from cl_runtime.data.sources.files.filesystem import FileInfo, Filesystem
from cl_runtime.errors import DataError, UnavailableError

BLOCK_BYTES = 1 << 20
_MAX_RECORD_BYTES = 64 << 20
_MAX_RESCAN_BLOCKS = 4
"""After an append, a file of up to this many blocks is rescanned fully; a larger one at its end."""


class RecordBlock(NamedTuple):
    """A byte range of a file's decompressed content that holds complete records."""

    start: int
    stop: int
    start_checksum: int
    """The CRC-32C of all content before `start`."""
    stop_checksum: int


class BlockReader:
    """The `FileReader` for any `RecordFormat`. Each block is one chunk."""

    def __init__(
        self,
        filesystem: Filesystem,
        file: FileInfo,
        config: ModelConfig,
        format_class: Callable[[bytes, str, ModelConfig], RecordFormat],
        compression: str | None,
        cache: DiskCache,
    ) -> None:
        self.file, self._filesystem, self._config, self._cache = file, filesystem, config, cache
        self._format_class, self._compression = format_class, compression
        self._encoding = "utf-8" if format_class is WebDatasetFormat else config.data.encoding
        self._is_seekable = not compression and self._encoding == "utf-8"
        self.chunk_bounds, self.final_row_count, self.is_truncated = [0], 0, False
        self._blocks: list[RecordBlock] = []
        self._fingerprints = {0: "0"}
        self._lock = threading.Lock()
        self._block_iterator: Iterator[tuple[RecordBlock, bytes, RecordBoundaries]] = iter(())
        self._iterator_offset = float("inf")

    def scan(self, previous: Any, cache_blocks: bool) -> "BlockReader":
        """Index the file's blocks, or only those appended since `previous` scanned it."""
        if self._is_appended(previous):
            self._format: RecordFormat = previous._format
            self._blocks, self.chunk_bounds = previous._blocks[:-2], previous.chunk_bounds[:-2]
            start, _, checksum, _ = previous._blocks[-2]
            blocks = self._split_blocks(self._read_chunks(start), start, checksum)
        else:
            blocks = self._iterate_blocks()
        last_block = None
        for block, data, boundaries in blocks:
            if len(boundaries.ends):
                last_block = block, data, boundaries
                self._blocks.append(block)
                self.chunk_bounds.append(self.chunk_bounds[-1] + len(boundaries.ends))
                if cache_blocks and not self._is_seekable:
                    self._cache.put((self.file, block), data)
        self.final_row_count = self.chunk_bounds[-1]
        if last_block:
            self._inspect_last_record(*last_block)
        return self

    def get_fingerprint(self, row_count: int) -> str:
        if row_count not in self._fingerprints:
            index = bisect_left(self.chunk_bounds, row_count) - 1
            data = self._load_block(index)
            end = self._format.find_boundaries(data, final=True).ends[
                row_count - 1 - self.chunk_bounds[index]
            ]
            self._fingerprints[row_count] = (
                f"{crc32c(data[:end], self._blocks[index].start_checksum):x}"
            )
        return self._fingerprints[row_count]

    def list_columns(self, expected: Collection[str]) -> list[str]:
        column_names = dict.fromkeys(self._format.list_columns(b"")) if self._blocks else {}
        if not column_names:  # There is no header.
            blocks = map(self._load_block, range(len(self._blocks)))
            for data in chain([self._load_block(0)[:8192]] if self._blocks else [], blocks):
                column_names |= dict.fromkeys(self._format.list_columns(data))
                if all(match_columns(expected, column_names).values()):
                    break
        return list(column_names)

    def read_chunk(self, index: int) -> pa.Table:
        return self._format.parse(self._load_block(index))

    def _is_appended(self, previous: Any) -> bool:
        if not (previous and self._is_seekable and len(previous._blocks) > _MAX_RESCAN_BLOCKS):
            return False
        same_file = self.file.inode is not None and self.file.inode == previous.file.inode
        return same_file and self.file.size > previous.file.size

    def _inspect_last_record(
        self, block: RecordBlock, data: bytes, boundaries: RecordBoundaries
    ) -> None:
        checksum = crc32c(data[: boundaries.ends[-1]], block.start_checksum)
        self._fingerprints[self.chunk_bounds[-1]] = f"{checksum:x}"
        if self._compression or self.file.inode is None:
            return  # Compressed files and S3 objects are known to be complete.
        is_complete = self._format.is_complete(data[boundaries.starts[-1] : boundaries.ends[-1]])
        if not is_complete:
            self.final_row_count = self.chunk_bounds[-2] + len(
                self._format.find_boundaries(data, final=False).ends
            )
            self.is_truncated = is_complete is False and boundaries.ends[-1] == len(data)

    def _load_block(self, index: int) -> bytes:
        block = self._blocks[index]
        if self._is_seekable:
            with self._filesystem.open(self.file, [block[:2]]) as handle:
                handle.seek(block.start)
                data = handle.read(block.stop - block.start)
        else:
            data = self._cache.get((self.file, block)) or self._decompress_block(block)
        if crc32c(data, block.start_checksum) != block.stop_checksum:
            raise UnavailableError(f"{self.file.url} changed while it was being read")
        return bytes(data)

    def _decompress_block(self, target: RecordBlock) -> bytes:
        """Resume decompression after the last block, or restart it if `target` is earlier."""
        with self._lock:
            if cached := self._cache.get((self.file, target)):
                return cached
            if self._iterator_offset > target.start:
                self._block_iterator = self._iterate_blocks()
            self._iterator_offset = float("inf")
            for block, data, _ in self._block_iterator:
                self._cache.put((self.file, block), data)
                if block.stop >= target.stop:
                    self._iterator_offset = block.stop
                    if block == self._blocks[-1]:
                        self._block_iterator = iter(())
                    return data
            return b""

    def _iterate_blocks(self) -> Iterator[tuple[RecordBlock, bytes, RecordBoundaries]]:
        chunks = self._read_chunks(0)
        head = next(chunks, b"")
        if len(head) < BLOCK_BYTES and not head.strip(b"\xef\xbb\xbf \t\r\n"):
            return
        if b"\0" in head[:4] and self._format_class is not WebDatasetFormat:
            raise DataError(f"{self.file.url} is not UTF-8 text; data.encoding can name another")
        self._format = self._format_class(head, self.file.url, self._config)
        start = self._format.preamble_bytes
        yield from self._split_blocks(chain([head[start:]], chunks), start, crc32c(head[:start]))

    def _split_blocks(
        self, chunks: Iterator[bytes], start: int, checksum: int
    ) -> Iterator[tuple[RecordBlock, bytes, RecordBoundaries]]:
        data, final = next(chunks, b""), False
        while not final:
            next_chunk = next(chunks, b"")
            final = not next_chunk
            boundaries = self._format.find_boundaries(data, final)
            if boundaries.consumed_bytes:
                content = data[: boundaries.consumed_bytes]
                block = RecordBlock(
                    start, start + boundaries.consumed_bytes, checksum, crc32c(content, checksum)
                )
                yield block, content, boundaries
                start, checksum = block.stop, block.stop_checksum
            elif len(data) > _MAX_RECORD_BYTES:
                raise DataError(f"{self.file.url} has a record over {_MAX_RECORD_BYTES >> 20} MB")
            data = data[boundaries.consumed_bytes :] + next_chunk

    def _read_chunks(self, start: int) -> Iterator[bytes]:
        with self._filesystem.open(self.file) as stream:
            if self._is_seekable:  # Stop at the size that was seen, as a writer may be appending.
                stream.seek(start)
                for offset in range(start, self.file.size, BLOCK_BYTES):
                    yield stream.read(min(BLOCK_BYTES, self.file.size - offset))
                return
            content = _open_decompressed(stream, self._compression, self.file.url)
            if self._encoding == "utf-8":
                yield from iter(lambda: content.read(BLOCK_BYTES), b"")
            else:
                text = io.TextIOWrapper(content, self._encoding, newline="")
                yield from iter(lambda: text.read(BLOCK_BYTES).encode(), b"")


def _open_decompressed(stream: Any, compression: str | None, url: str) -> Any:
    if compression == "xz":
        return lzma.open(stream)
    if compression == "zip":
        archive = zipfile.ZipFile(stream)
        members = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(members) != 1:
            raise DataError(f"{url} contains {len(members)} files, expected 1: extract it")
        return archive.open(members[0])
    return pa.input_stream(stream, compression=compression)
