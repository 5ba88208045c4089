"""The Open Inference Protocol's tensors, as JSON or binary, to and from Arrow columns."""

import math
import struct
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

from cl_runtime.serving.http.messages import MAX_ROWS, HttpError

_DTYPES = {
    "BOOL": "?",
    **{f"INT{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}
_NONE_TYPE = type(None)
_JSON_TYPES: dict[str, tuple[set[type], pa.DataType]] = {
    "S": ({str, _NONE_TYPE}, pa.string()),
    "b": ({bool, _NONE_TYPE}, pa.bool_()),
    "i": ({int, _NONE_TYPE}, pa.int64()),
    "u": ({int, _NONE_TYPE}, pa.uint64()),
    "f": ({int, float, _NONE_TYPE}, pa.float64()),
}
"""By NumPy dtype kind: the allowed JSON value types, and the Arrow type of the column."""
_LENGTH_PREFIX, _PREFIX_BYTE_INDICES = struct.Struct("<I"), np.arange(4)


class Parameters(BaseModel, frozen=True):
    """The parameters of the binary tensor extension."""

    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class Tensor(BaseModel):
    """One column: shape [rows], or [rows, width] for a vector or a list of ids."""

    name: str
    shape: list[NonNegativeInt] = Field(min_length=1, max_length=2)
    datatype: str
    parameters: Parameters = Parameters()
    data: list[Any] | None = None


def decode_tensor(
    tensor: Tensor, binary: memoryview | None, *, as_lists: bool, as_bytes: bool = False
) -> pa.Array:
    """Decode `tensor`. `as_lists` gives a list per row; `as_bytes` skips UTF-8 decoding."""
    row_count, count = tensor.shape[0], math.prod(tensor.shape)
    if row_count > MAX_ROWS:
        raise HttpError(413, f"a request can have at most {MAX_ROWS:,} rows")
    try:
        if tensor.datatype != "BYTES" and tensor.datatype not in _DTYPES:
            raise ValueError(f"the datatypes are BYTES, {', '.join(_DTYPES)}")
        values = (
            _decode_json(tensor)
            if binary is None
            else _decode_binary(tensor, binary, count, as_bytes)
        )
        if len(values) != count:
            raise ValueError(f"shape {tensor.shape} needs {count} values, not {len(values)}")
        if not as_lists and count != row_count:
            raise ValueError(f"expected shape [{row_count}] or [{row_count}, 1]")
    except (ValueError, TypeError, OverflowError, struct.error, pa.ArrowException) as error:
        raise HttpError(400, f"input {tensor.name}: {error}") from None
    if not as_lists:
        return values
    offsets = np.arange(row_count + 1, dtype=np.int32) * (count // max(row_count, 1))
    return pa.ListArray.from_arrays(pa.array(offsets), values)


def _decode_json(tensor: Tensor) -> pa.Array:
    if (data := tensor.data) is None:
        raise ValueError("has neither data nor binary_data_size")
    if data and len(tensor.shape) == 2 and all(isinstance(row, list) for row in data):
        if set(map(len, data)) != {tensor.shape[1]}:
            raise ValueError(f"every row must have {tensor.shape[1]} values")
        data = [value for row in data for value in row]
    kind = "S" if tensor.datatype == "BYTES" else np.dtype(_DTYPES[tensor.datatype]).kind
    allowed_types, arrow_type = _JSON_TYPES[kind]
    if not set(map(type, data)) <= allowed_types:
        index = next(i for i, value in enumerate(data) if type(value) not in allowed_types)
        row = index // max(math.prod(tensor.shape[1:]), 1)
        raise ValueError(f"row {row}: expected {tensor.datatype}")
    return pa.array(data, arrow_type)


def _decode_binary(tensor: Tensor, binary: memoryview, count: int, as_bytes: bool) -> pa.Array:
    if tensor.datatype != "BYTES":
        values = np.frombuffer(binary, _DTYPES[tensor.datatype])
        # The copy also aligns values, which follow a header of any length.
        return pa.array(values.astype(np.float32 if tensor.datatype == "FP16" else values.dtype))
    data = np.frombuffer(binary, np.uint8)
    prefix_offsets = _find_prefix_offsets(data, count)
    is_text = np.ones(len(data), bool)
    is_text[prefix_offsets[:-1, None] + _PREFIX_BYTE_INDICES] = False
    offsets = (prefix_offsets - 4 * np.arange(count + 1)).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data[is_text])]
    strings = pa.Array.from_buffers(pa.binary(), count, buffers)
    return strings if as_bytes else strings.cast(pa.string())


def _find_prefix_offsets(data: NDArray[np.uint8], count: int) -> NDArray[np.intp]:
    """The offsets of the length prefixes of `count` strings, followed by the end offset."""
    # Fast path: the prefix of a string of 1 to 255 bytes is a nonzero byte and three zeros.
    # The candidates are correct if each one's string ends at the next candidate.
    candidates = np.flatnonzero((data[:-3] > 0) & (data[1:-2] | data[2:-1] | data[3:] == 0))
    prefix_offsets = np.append(0, candidates + 4 + data[candidates])
    if len(candidates) != count or not np.array_equal(prefix_offsets[:-1], candidates):
        offsets = [0]
        for _ in range(count):
            offsets.append(offsets[-1] + 4 + _LENGTH_PREFIX.unpack_from(data.data, offsets[-1])[0])
        prefix_offsets = np.array(offsets)
    if prefix_offsets[-1] != len(data):
        raise ValueError(f"binary_data_size does not match {count} strings")
    return prefix_offsets


def encode_tensor(values: list[Any], datatype: str) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _DTYPES[datatype]).tobytes()
    texts = pa.array(values, pa.binary())
    lengths = pc.binary_length(texts).view(pa.binary(4)).cast(pa.binary())
    joined = pc.binary_join_element_wise(lengths, texts, b"")
    return bytes(joined.buffers()[2][: joined.total_values_length]) if values else b""
