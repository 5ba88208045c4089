"""Conversion between object arrays of strings or bytes and numeric tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.store.checkpoints.patches import MIN_PATCHED_BYTES

Arrays = dict[str, NDArray[Any]]


def flatten(arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    """A large value becomes a tensor of its own, which is written only when it changes."""
    flat = {name: array for name, array in arrays.items() if array.dtype != object}
    for name in arrays.keys() - flat.keys():
        values = [v.encode() if isinstance(v, str) else v for v in arrays[name].flat]
        flat[f"{name}#sizes"] = np.array([*map(len, values)], np.int64).reshape(arrays[name].shape)
        small = b"".join(value for value in values if len(value) < MIN_PATCHED_BYTES)
        flat[f"{name}#small"] = np.frombuffer(small, np.uint8)[None]
        large = ((i, value) for i, value in enumerate(values) if len(value) >= MIN_PATCHED_BYTES)
        flat |= {f"{name}#{i}": np.frombuffer(value, np.uint8)[None] for i, value in large}
    return flat


def unflatten(flat: Mapping[str, NDArray[Any]]) -> Arrays:
    arrays = {name: array for name, array in flat.items() if "#" not in name}
    for name in (key.removesuffix("#sizes") for key in flat if key.endswith("#sizes")):
        sizes, small, start = flat[f"{name}#sizes"], flat[f"{name}#small"].tobytes(), 0
        arrays[name] = np.empty(sizes.shape, object)
        for i, size in enumerate(sizes.ravel().tolist()):
            if size < MIN_PATCHED_BYTES:
                value, start = small[start : start + size], start + size
            else:
                value = flat[f"{name}#{i}"].tobytes()
            arrays[name].flat[i] = value.decode() if name == "text" else value
    return arrays
