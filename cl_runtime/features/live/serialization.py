"""Serializes named arrays as `.npz` bytes, for the snapshots and deltas of live features."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.storage_format import upgrade_array_name

Arrays = dict[str, NDArray[Any]]


def add_prefix(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """The arrays whose names start with `prefix`, with the prefix removed."""
    return {
        name.removeprefix(f"{prefix}."): array
        for name, array in arrays.items()
        if name.startswith(f"{prefix}.")
    }


def encode_arrays(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def decode_arrays(data: bytes) -> Arrays:
    arrays = np.load(io.BytesIO(data), allow_pickle=False)
    return {upgrade_array_name(name): array for name, array in arrays.items()}
