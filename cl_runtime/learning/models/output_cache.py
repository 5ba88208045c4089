"""A cache of frozen encoders' outputs, shared by all rounds and versions in a process."""

import threading
from collections.abc import Callable, Hashable, Sequence
from hashlib import blake2b

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
_ENTRY_OVERHEAD_BYTES = 300
"""Python's memory overhead for each entry."""


class OutputCache:
    """An LRU cache of up to `max_bytes`. It keeps a text's hash, never the text."""

    def __init__(self, max_bytes: int) -> None:
        self._lock = threading.Lock()
        self._vectors = LRUCache[Hashable, Vectors](
            max_bytes, lambda vector: vector.nbytes + _ENTRY_OVERHEAD_BYTES
        )

    def get(
        self, encoder: Hashable, texts: Sequence[str], encode: Callable[[list[str]], Vectors]
    ) -> Vectors:
        keys = [(encoder, blake2b(text.encode(), digest_size=16).digest()) for text in texts]
        with self._lock:
            cached = {key: self._vectors[key] for key in keys if key in self._vectors}
        if missing := {
            key: text for key, text in zip(keys, texts, strict=True) if key not in cached
        }:
            encoded = dict(zip(missing, map(np.copy, encode(list(missing.values()))), strict=True))
            cached |= encoded
            with self._lock:
                self._vectors.update(encoded.items())
        return np.stack([cached[key] for key in keys])


shared_cache = OutputCache(256 << 20)
