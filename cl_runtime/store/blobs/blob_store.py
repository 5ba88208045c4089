"""The interface of a key-value store with atomic writes, and its local implementation."""

import builtins
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from cl_runtime.errors import ConfigError, UnavailableError


class BlobStore(Protocol):
    """A thread-safe store of byte strings. Keys are paths separated by `/`.

    A failure raises UnavailableError, or ConfigError if S3 rejects the bucket or the credentials.
    """

    location: str

    @property
    def poll_interval(self) -> float:
        """Seconds to wait between polls."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, data: bytes) -> None:
        """Write atomically and durably."""

    def create(self, key: str, data: bytes) -> bool:
        """Like `put`, but only if `key` is absent. Returns True to one concurrent writer only."""

    def list(self, prefix: str, after: str = "") -> builtins.list[str]:
        """The keys that start with `prefix` and sort after the key `after`, in order."""

    def list_sizes(self, prefix: str) -> dict[str, int]: ...

    def delete(self, keys: Iterable[str]) -> None:
        """Absent keys are ignored."""


def open_blob_store(location: str, account: str | None = None) -> BlobStore:
    """Opening creates nothing. S3 requests are counted for `account`, a model's location."""
    if location.startswith("s3://"):
        from cl_runtime.store.blobs.s3 import S3BlobStore

        return S3BlobStore(location, account)
    if "://" in location:
        scheme = location.partition("://")[0]
        raise ConfigError(f"store: expected a directory or s3://, not {scheme}://")
    return LocalBlobStore(location)


class LocalBlobStore:
    """`BlobStore` in a directory. A blob is written to a temporary file, then moved or linked."""

    poll_interval = 0.02

    def __init__(self, location: str | Path) -> None:
        self.location = os.path.abspath(location)
        self._temporary_directory = f"{self.location}/.drafts"

    def get(self, key: str) -> bytes | None:
        path = self._get_path(key)
        with self._translate_errors(), suppress(FileNotFoundError), open(path, "rb", 0) as file:
            return file.readall()
        return None

    def put(self, key: str, data: bytes) -> None:
        self._publish(key, data, os.replace)

    def create(self, key: str, data: bytes) -> bool:
        return self._publish(key, data, os.link)

    def list(self, prefix: str, after: str = "") -> builtins.list[str]:
        with self._translate_errors():
            return sorted(self._walk(prefix[: prefix.rfind("/") + 1], prefix, after))

    def list_sizes(self, prefix: str) -> dict[str, int]:
        sizes = {}
        for key in self.list(prefix):
            with self._translate_errors(), suppress(FileNotFoundError):
                sizes[key] = os.path.getsize(self._get_path(key))
        return sizes

    def delete(self, keys: Iterable[str]) -> None:
        directories = set()
        for key in keys:
            directories.add(os.path.dirname(path := self._get_path(key)))
            with self._translate_errors(), suppress(FileNotFoundError):
                os.unlink(path)
        for directory in directories - {self.location}:
            with suppress(OSError):  # It is not empty.
                os.rmdir(directory)

    def delete_temporary_files(self, older_than: float) -> None:
        """Delete files that killed writers left, once they are `older_than` seconds old."""
        for temporary in Path(self._temporary_directory).glob("*"):
            with self._translate_errors(), suppress(FileNotFoundError):
                if temporary.stat().st_mtime < time.time() - older_than:
                    temporary.unlink()

    def _publish(self, key: str, data: bytes, move: Callable[[str, str], None]) -> bool:
        path, temporary = self._get_path(key), f"{self._temporary_directory}/{uuid.uuid4().hex}"
        with self._translate_errors():
            _make_directory(self._temporary_directory)
            try:
                with open(temporary, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                _move_file(move, temporary, path)
            except FileExistsError:
                return False
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temporary)
        return True

    def _walk(self, directory: str, prefix: str, after: str) -> Iterator[str]:
        with suppress(FileNotFoundError), os.scandir(f"{self.location}/{directory}") as children:
            for child in children:
                key = directory + child.name
                if not key.startswith(prefix) or child.name.startswith("."):
                    continue
                if not child.is_dir():
                    if key > after:
                        yield key
                elif f"{key}/" >= after[: len(key) + 1]:
                    yield from self._walk(f"{key}/", prefix, after)

    def _get_path(self, key: str) -> str:
        if "/." in f"/{key}":
            raise ValueError(f"no part of a key may start with a dot: {key!r}")
        return f"{self.location}/{key}"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnavailableError(f"the store at {self.location}: {error.strerror}") from error


def _move_file(
    move: Callable[[str, str], None], temporary: str, path: str, retry_count: int = 20
) -> None:
    directory = os.path.dirname(path)
    try:
        _make_directory(directory)
        move(temporary, path)
    except FileNotFoundError:  # A concurrent `delete` removed the empty directory.
        if not retry_count:
            raise
        return _move_file(move, temporary, path, retry_count - 1)
    with suppress(FileNotFoundError):
        _sync_directory(directory)


def _make_directory(path: str) -> None:
    if not os.path.exists(path):
        _make_directory(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
        _sync_directory(os.path.dirname(path))


def _sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
