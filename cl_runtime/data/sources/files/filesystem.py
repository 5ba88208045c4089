"""The filesystem interface of the file source, and its local implementation."""

import glob
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

_TEMPORARY = (".tmp", ".temp", ".part", ".partial", ".crdownload", ".inprogress", ".crc", "~")
_SMALL_FILE_COUNT = 64


class FileInfo(NamedTuple):
    """The metadata of a local file or an S3 object."""

    name: str
    """The path relative to the location, which is also the partition name."""
    url: str
    size: int
    stamp: str
    """Changes whenever the content may have. The part before the slash is unchanged by a rename."""
    modified_time: float
    inode: int | None = None
    """None for an S3 object, which is written atomically."""


class Filesystem(Protocol):
    """Lists and reads the files of one location."""

    poll_interval: float

    def list_files(self) -> dict[str, FileInfo]:
        """Files by name; the same dict object while unchanged. May raise FileNotFoundError."""

    def stat(self, name: str) -> FileInfo: ...

    def open(self, file: FileInfo, ranges: Iterable[tuple[int, int]] | None = None) -> Any:
        """A binary file for reading the byte `ranges`, or if None, for reading sequentially."""

    def read(self, file: FileInfo, start: int, stop: int) -> bytes: ...

    def close(self) -> None: ...


def is_hidden(name: str) -> bool:
    """Whether `name` is that of a hidden, temporary or metadata file."""
    return name.startswith((".", "_", "~$")) or name.lower().endswith(_TEMPORARY)


@lru_cache(maxsize=65_536)
def get_natural_sort_key(name: str) -> tuple[list[Any], str]:
    """The key for natural sort order.

    >>> sorted(["10.csv", "9.csv"], key=get_natural_sort_key)
    ['9.csv', '10.csv']
    """
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"(\d+)", name))], name


def split_glob(location: str) -> tuple[str, str]:
    """Split a glob into its fixed directory and its pattern.

    >>> split_glob("/data/2024-*/a.csv")
    ('/data', '2024-*/a.csv')
    """
    root = re.split(r"[*?[]", location)[0].rpartition("/")[0]
    return root, location[len(root) + 1 :]


class LocalFilesystem:
    """A directory tree, a glob, or one file.

    A poll checks the modification times of the directories and the newest files. Full scans, which
    check every file, are limited to 2% of the time.
    """

    poll_interval = 0.015

    def __init__(self, location: str, store: str) -> None:
        self._location, self._store = location, store
        self._files: dict[str, FileInfo] = {}
        self._directory_mtimes: dict[str, int] = {}
        self._newest: list[str] = []
        self._next_full_scan = 0.0
        self._root, self._pattern = location, ""
        if os.path.isfile(location):
            self._root, name = os.path.split(location)
            self._pattern = glob.escape(name)
        elif not os.path.isdir(location) and re.search(r"[*?[]", location):
            self._root, self._pattern = split_glob(location)
        elif not os.path.isdir(location) and os.path.splitext(location)[1]:
            self._root, self._pattern = os.path.split(location)  # A file that does not exist yet.

    def list_files(self) -> dict[str, FileInfo]:
        start_time, previous = time.monotonic(), self._files
        is_full_scan = len(previous) <= _SMALL_FILE_COUNT or start_time >= self._next_full_scan
        refreshed = {} if is_full_scan else {name: self._try_stat(name) for name in self._newest}
        if is_full_scan or any(_get_mtime(d) != t for d, t in self._directory_mtimes.items()):
            reusable = {} if is_full_scan else previous | refreshed
            found = {n: reusable.get(n) or self._try_stat(n) for n in self._list_names()}
        elif all(previous[name] == file for name, file in refreshed.items()):
            return previous
        else:
            found = previous | refreshed
        if found != previous:
            self._files = {name: file for name, file in found.items() if file}
            self._newest = sorted(self._files, key=lambda n: self._files[n].modified_time)[-16:]
        if is_full_scan:
            self._next_full_scan = start_time + 50 * (time.monotonic() - start_time)
        if not self._files:
            os.stat(self._root if re.search(r"[*?[]", self._pattern) else self._location)
        return self._files

    def stat(self, name: str) -> FileInfo:
        path = os.path.join(self._root, name)
        info = os.stat(path)
        if not stat.S_ISREG(info.st_mode):
            raise FileNotFoundError(path)
        stamp = f"{info.st_size:x}.{info.st_ino:x}.{info.st_mtime_ns:x}/{info.st_ctime_ns:x}"
        return FileInfo(name, path, info.st_size, stamp, info.st_mtime, info.st_ino)

    def open(self, file: FileInfo, ranges: Iterable[tuple[int, int]] | None = None) -> Any:
        return pa.OSFile(file.url)

    def read(self, file: FileInfo, start: int, stop: int) -> bytes:
        with Path(file.url).open("rb") as handle:
            handle.seek(start)
            return handle.read(stop - start)

    def close(self) -> None:
        pass

    def _try_stat(self, name: str) -> FileInfo | None:
        try:
            return self.stat(name)
        except FileNotFoundError:
            return None

    def _list_names(self) -> Iterator[str]:
        self._directory_mtimes = {}
        if not self._pattern:
            yield from self._walk_directory("")
            return
        self._watch_directory(self._root)
        for name in glob.glob(self._pattern, root_dir=self._root or "/", recursive=True):
            path, parts = os.path.join(self._root, name), name.split("/")
            if path != self._location and any(map(is_hidden, parts)):
                continue
            if os.path.isdir(path):
                yield from self._walk_directory(name.rstrip("/") + "/")
            elif not path.startswith(self._store + "/") or self._root.startswith(self._store):
                if len(parts) > 1:
                    self._watch_directory(os.path.dirname(path))
                yield name

    def _walk_directory(self, prefix: str) -> Iterator[str]:
        path = os.path.join(self._root, prefix)
        self._watch_directory(path)
        try:
            entries = list(os.scandir(path))
        except FileNotFoundError:
            return
        for entry in entries:
            if entry.name not in self._files and is_hidden(entry.name):
                continue
            if not entry.is_dir():
                yield prefix + entry.name
            elif entry.path != self._store:
                yield from self._walk_directory(f"{prefix}{entry.name}/")

    def _watch_directory(self, path: str) -> None:
        if path not in self._directory_mtimes:
            # Timestamps are coarse: a second change within 20 ms may leave the mtime unchanged.
            modified = _get_mtime(path)
            self._directory_mtimes[path] = -1 if abs(time.time_ns() - modified) < 20e6 else modified


def _get_mtime(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except FileNotFoundError:
        return 0
