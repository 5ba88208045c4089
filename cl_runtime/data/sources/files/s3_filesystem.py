"""Files on S3, fetched in concurrent fixed-size pages through the disk cache."""

import io
import re
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Any
from weakref import WeakValueDictionary

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import s3
from cl_runtime.data.request_counts import get_model_location
from cl_runtime.data.sources.files.disk_cache import DiskCache
from cl_runtime.data.sources.files.filesystem import FileInfo, is_hidden

PAGE_BYTES = 2 << 20
_PREFETCH_PAGES = 16


class S3Filesystem:
    """The `Filesystem` of an S3 prefix, a glob, or one object."""

    poll_interval = 1.0

    def __init__(self, location: str, config: ModelConfig, cache: DiskCache) -> None:
        self._location, self._store, self._cache = location, config.store.rstrip("/") + "/", cache
        self._bucket, self._key = s3.split_url(location)
        self._prefix = re.split(r"[*?[]", self._key)[0]
        self._root = self._prefix[: self._prefix.rfind("/") + 1]
        self._files: dict[str, FileInfo] = {}
        self._next_listing_time, self._listing_interval = 0.0, config.data.poll_interval or 0
        self._futures: WeakValueDictionary[tuple[FileInfo, int], Future[bytes]] = (
            WeakValueDictionary()
        )
        self._pool = ThreadPoolExecutor(s3.MAX_CONCURRENT_REQUESTS, "s3")
        self._client = s3.S3Client(location, get_model_location(config))

    def list_files(self) -> dict[str, FileInfo]:
        if (start_time := time.monotonic()) < self._next_listing_time:
            return self._files
        found = {}
        for item in self._client.list_objects(self._prefix):
            if name := self._get_file_name(item["Key"]):
                found[name] = self._make_file_info(name, item["Key"], item["Size"], item)
        # Limit long listings to 5% of the time.
        backoff = 20 * (time.monotonic() - start_time) if len(found) > 1000 else 0
        self._next_listing_time = start_time + max(backoff, self._listing_interval)
        if found != self._files:
            self._files = found
        return self._files

    def stat(self, name: str) -> FileInfo:
        key = self._get_key(name)
        with self._client.request(f"s3://{self._bucket}/{key}") as client:
            item = client.head_object(Bucket=self._bucket, Key=key)
        return self._make_file_info(name, key, item["ContentLength"], item)

    def open(self, file: FileInfo, ranges: Iterable[tuple[int, int]] | None = None) -> Any:
        return _S3File(self, file, ranges)

    def read(self, file: FileInfo, start: int, stop: int) -> bytes:
        if start >= min(stop, file.size):
            return b""
        bucket, key = s3.split_url(file.url)
        with self._client.request(file.url) as client:
            response = client.get_object(
                Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", IfMatch=f'"{file.stamp}"'
            )
            return bytes(response["Body"].read())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._client.close()

    def request_page(self, file: FileInfo, index: int) -> Future[bytes]:
        """Start or join the download of a page. Adjacent chunks can share one."""
        page = self._futures.get((file, index))
        if page is None or (page.done() and page.exception()):
            page = self._futures[file, index] = self._pool.submit(self._fetch_page, file, index)
        return page

    def _fetch_page(self, file: FileInfo, index: int) -> bytes:
        key = file.url, file.stamp, "page", index
        if (page := self._cache.get(key)) is None:
            page = self.read(file, index * PAGE_BYTES, (index + 1) * PAGE_BYTES)
            self._cache.put(key, page)
        return page

    def _get_file_name(self, key: str) -> str | None:
        """None if `key` is not selected. A trailing slash in the location makes no difference."""
        if key.endswith("/"):
            return None
        if key == self._key:
            return "./" + key[len(self._root) :]
        if self._prefix != self._key:
            name = key[len(self._root) :]
            pattern = self._key[len(self._root) :].rstrip("/").split("/")
            if not _matches_glob(pattern, name.split("/")):
                return None
        elif key.startswith(base := self._get_key("")):
            name = key[len(base) :]
        else:
            return None
        is_in_store = f"s3://{self._bucket}/{key}".startswith(self._store)
        if is_in_store and not self._location.startswith(self._store):
            return None
        return None if any(map(is_hidden, name.split("/"))) else name

    def _get_key(self, name: str) -> str:
        if name.startswith("./"):
            return self._key
        return (self._root if self._prefix != self._key else self._key.rstrip("/") + "/").lstrip(
            "/"
        ) + name

    def _make_file_info(self, name: str, key: str, size: int, item: dict[str, Any]) -> FileInfo:
        url, modified = f"s3://{self._bucket}/{key}", item["LastModified"].timestamp()
        return FileInfo(name, url, size, item["ETag"].strip('"'), modified)


def _matches_glob(pattern: list[str], parts: list[str]) -> bool:
    """Whether a path, or one of its parent directories, matches a glob."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches_glob(pattern[1:], parts) or _matches_glob(pattern, parts[1:])
    return fnmatchcase(parts[0], pattern[0]) and _matches_glob(pattern[1:], parts[1:])


class _S3File(io.RawIOBase):
    """A seekable, read-only file that prefetches `ranges`, or reads ahead if there are none."""

    def __init__(
        self, filesystem: S3Filesystem, file: FileInfo, ranges: Iterable[tuple[int, int]] | None
    ) -> None:
        self._filesystem, self._file, self._is_sequential = filesystem, file, ranges is None
        self._position = 0
        self._pages: dict[int, Future[bytes]] = {}
        for start, stop in ranges or ():
            self._request_pages(start, stop)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._file.size if size < 0 else min(start + size, self._file.size)
        if start >= stop:
            return b""
        if self._is_sequential:
            self._pages = {n: page for n, page in self._pages.items() if n >= start // PAGE_BYTES}
        self._request_pages(
            start, stop + self._is_sequential * min(start, _PREFETCH_PAGES * PAGE_BYTES)
        )
        self._position = stop
        return b"".join(
            memoryview(self._pages[n].result())[
                max(start - n * PAGE_BYTES, 0) : stop - n * PAGE_BYTES
            ]
            for n in range(start // PAGE_BYTES, (stop - 1) // PAGE_BYTES + 1)
        )

    def _request_pages(self, start: int, stop: int) -> None:
        for index in range(start // PAGE_BYTES, (min(stop, self._file.size) - 1) // PAGE_BYTES + 1):
            if index not in self._pages:
                self._pages[index] = self._filesystem.request_page(self._file, index)
