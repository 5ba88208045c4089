"""A round's data as Ray Data blocks of one cell, which Ray Data neither splits nor merges."""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray

_MAX_INLINE_BYTES = 4 << 20
"""Data up to this size is sent inline. Ray keeps metadata for each reference that is forwarded."""


def make_blocks(request_id: int, result: object) -> Iterator[pa.Table]:
    """Yield a header block with the error or the inline data, then a block of larger data."""
    if isinstance(result, Exception):
        yield _make_block(pickle.dumps((request_id, result)))
    elif len(data := pickle.dumps(result, protocol=5)) <= _MAX_INLINE_BYTES:
        yield _make_block(pickle.dumps((request_id, data)))
    else:
        yield _make_block(pickle.dumps((request_id, None)))
        yield _make_block(data)


def parse_blocks(blocks: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    """Yield each request ID from block references, with its error or `load_block`'s input."""
    for header in blocks:
        request_id, result = load_block(header)
        if result := result or next(blocks, None):
            yield request_id, result


def load_block(data: Any) -> Any:
    return pickle.loads(data if isinstance(data, bytes) else ray.get(data)["value"][0].as_buffer())


def _make_block(data: bytes) -> pa.Table:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    cell = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])
    return pa.table({"value": cell})
