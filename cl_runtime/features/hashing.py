"""A 64-bit hash of strings that is the same in every process and release.

Checkpoints depend on it. No library offers such a hash over a whole Arrow column.
"""

import zlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_BASE = np.uint64(0x9E3779B97F4A7C15)


def hash_strings(values: pa.Array | pa.ChunkedArray, salt: str = "") -> NDArray[np.uint64]:
    """Hash each string. A null hashes as the empty string; `salt` distinguishes columns.

    >>> int(hash_strings(pa.array(["UA"]), "carrier")[0])
    15190641059306410600
    """
    return mix_bits(_compute_polynomial_hash(values) ^ _hash_salt(salt))


def hash_columns(columns: Mapping[str, pa.ChunkedArray]) -> NDArray[np.uint64]:
    """`hash_strings` of each column, salted by its name: (rows, columns), in one pass."""
    chunks = [chunk for column in columns.values() for chunk in column.chunks]
    hashes = _compute_polynomial_hash(pa.chunked_array(chunks, pa.string())).reshape(
        len(columns), -1
    )
    return mix_bits(hashes.T ^ np.array([_hash_salt(name) for name in columns], np.uint64))


def _hash_salt(text: str) -> np.uint64:
    return np.uint64(zlib.crc32(text.encode()) << 16)


def _compute_polynomial_hash(values: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if not len(values):
        return np.empty(0, np.uint64)
    if values.null_count:
        values = values.fill_null("")
    _, offsets_buffer, data = values.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32, len(values) + 1, 4 * values.offset)
    text = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]
    lengths = np.diff(offsets)
    powers = np.cumprod(np.full(lengths.max(), _BASE))
    positions = np.arange(len(text), dtype=np.int32) - np.repeat(offsets[:-1], lengths)
    totals = np.zeros(len(text) + 1, np.uint64)
    np.cumsum(powers[positions] * (text + np.uint64(1)), out=totals[1:])
    return np.diff(totals[offsets])


def mix_bits(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finalizer."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def to_float_keys(hashes: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Nonzero keys that float64 holds exactly."""
    return (hashes >> np.uint64(11) | np.uint64(1)).astype(np.float64)
