"""A bounded disk cache in one unlinked file, so that a killed process leaves nothing on disk."""

import math
import os
import tempfile
import threading
from collections.abc import Hashable
from typing import IO

from cachetools import LRUCache

SLOT_BYTES = 1 << 18


class DiskCache:
    """A thread-safe LRU cache of byte strings, stored in fixed-size slots."""

    def __init__(self, capacity: float) -> None:
        self._max_slot_count = int(capacity // SLOT_BYTES)
        self._entries = LRUCache[Hashable, tuple[list[int], int]](math.inf)
        """Each entry's slots and byte count. `_allocate_slot` evicts, since it reuses the slots."""
        self._free_slots: list[int] = []
        self._allocated_slot_count = 0
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> bytes | None:
        with self._lock:
            if key not in self._entries or not self._file:
                return None
            (slots, size), descriptor = self._entries[key], self._file.fileno()
            return b"".join(
                os.pread(descriptor, min(SLOT_BYTES, size - i * SLOT_BYTES), slot * SLOT_BYTES)
                for i, slot in enumerate(slots)
            )

    def put(self, key: Hashable, data: bytes) -> None:
        parts = [memoryview(data)[i : i + SLOT_BYTES] for i in range(0, len(data), SLOT_BYTES)]
        with self._lock:
            if key in self._entries or len(parts) > self._max_slot_count:
                return
            slots = [self._allocate_slot() for _ in parts]
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                descriptor = self._file.fileno()
                written = sum(
                    map(
                        os.pwrite, [descriptor] * len(parts), parts, [s * SLOT_BYTES for s in slots]
                    )
                )
            except OSError:  # On a full disk, the entry is not cached.
                written = -1
            if written == len(data):
                self._entries[key] = slots, written
            else:
                self._free_slots += slots

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()
            self._entries.clear()
            self._file, self._free_slots, self._allocated_slot_count = None, [], 0

    def _allocate_slot(self) -> int:
        while not self._free_slots and self._allocated_slot_count == self._max_slot_count:
            self._free_slots += self._entries.popitem()[1][0]
        if self._free_slots:
            return self._free_slots.pop()
        self._allocated_slot_count += 1
        return self._allocated_slot_count - 1
