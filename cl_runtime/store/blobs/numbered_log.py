"""A numbered, append-only log of checksummed blobs, with snapshots of the derived state."""

import logging
import os
from collections.abc import Iterable, Iterator
from itertools import count

from xxhash import xxh3_64

from cl_runtime.errors import CorruptError, UnavailableError
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.blobs.read_cache import cache_reads

logger = logging.getLogger(__name__)


class NumberedLog:
    """Records are numbered from 1. The object is stateless, and therefore thread-safe."""

    def __init__(self, blobs: BlobStore, name: str) -> None:
        self._blobs = blobs
        self._record_prefix, self._snapshot_prefix = f"{name}/entries/", f"{name}/snapshots/"

    def get(self, number: int) -> bytes | None:
        return self._read_verified(self._get_key(number))

    def read(self, start: int, max_age: float = 0) -> Iterator[tuple[int, bytes]]:
        """The records from `start` up to the first absent one. For `max_age`, see `read_cache`."""
        for number in count(start):
            if (data := self._read_verified(self._get_key(number), max_age)) is None:
                return
            yield number, data

    def append(self, number: int, data: bytes) -> bool:
        """Write a record if `number` is free. Returns whether the stored record is this call's.

        After UnavailableError the outcome is unknown: read the log before the next write.
        """
        key = self._get_key(number)
        blob = _add_header(key, data)
        try:
            created = self._blobs.create(key, blob)
        except UnavailableError:
            # The first attempt may have succeeded, or still may. Both write the same bytes.
            created = self._blobs.create(key, blob)
        return created or self._blobs.get(key) == blob

    def list_numbers(self, after: int = 0) -> list[int]:
        keys = self._blobs.list(self._record_prefix, self._get_key(after))
        return [int(key.removeprefix(self._record_prefix).replace("/", "")) for key in keys]

    def prune(self, through: int) -> None:
        """Delete records. Their numbers become free, so stale writers need another fence."""
        self._blobs.delete(self._get_key(n) for n in self.list_numbers() if n <= through)

    def list_sizes(self, through: int) -> dict[str, int]:
        """Return the sizes by key, in order, of the records up to `through`."""
        all_sizes: dict[str, int] = {}
        for directory in range(through // 1000, -1, -1):
            sizes = self._blobs.list_sizes(f"{self._record_prefix}{directory:09}/")
            if not sizes and directory < through // 1000:
                break
            all_sizes |= sizes
        return {key: all_sizes[key] for key in sorted(all_sizes) if key <= self._get_key(through)}

    def delete(self, numbers: Iterable[int]) -> None:
        self._blobs.delete(map(self._get_key, numbers))

    def list_snapshots(self) -> list[int]:
        return [int(key.rpartition("/")[2]) for key in self._blobs.list(self._snapshot_prefix)]

    def read_snapshot(self, number: int) -> bytes | None:
        return self._read_verified(self._get_snapshot_key(number))

    def save_snapshot(self, number: int, data: bytes, retained_count: int = 2) -> None:
        """Store the state after record `number`. Retain the `retained_count` newest snapshots."""
        key = self._get_snapshot_key(number)
        self._blobs.put(key, _add_header(key, data))
        self._blobs.delete(map(self._get_snapshot_key, self.list_snapshots()[:-retained_count]))

    def read_latest_snapshot(self) -> tuple[int, bytes] | None:
        """Return the number and data of the newest snapshot that is not corrupt."""
        tried: set[int] = set()
        while untried := set(self.list_snapshots()) - tried:
            tried.add(number := max(untried))
            try:
                if (data := self.read_snapshot(number)) is not None:
                    return number, data
            except CorruptError as error:
                logger.warning("%s; falling back to an earlier snapshot", error)
        return None

    def _get_key(self, number: int) -> str:
        return f"{self._record_prefix}{number // 1000:09}/{number % 1000:03}"

    def _get_snapshot_key(self, number: int) -> str:
        return f"{self._snapshot_prefix}{number:012}"

    def _read_verified(self, key: str, max_age: float = 0) -> bytes | None:
        if (blob := cache_reads(self._blobs, max_age).get(key)) is None:
            return None
        header, _, data = blob.partition(b"\n")
        if header != _make_header(key, header[:16], data):
            raise CorruptError(f"{self._blobs.location}/{key} fails its checksum")
        return data


def _add_header(key: str, data: bytes) -> bytes:
    """Prepend a nonce and a checksum. The nonce distinguishes equal records of two writers."""
    return b"%s\n%s" % (_make_header(key, os.urandom(8).hex().encode(), data), data)


def _make_header(key: str, nonce: bytes, data: bytes) -> bytes:
    checksum = xxh3_64(key.encode() + nonce)
    checksum.update(data)
    return b"%s %s" % (nonce, checksum.hexdigest().encode())
