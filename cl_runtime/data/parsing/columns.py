"""Convert whole columns.

A vectorized fast path converts the values that are in canonical form. Each distinct other value
goes to `ValueParser`, which defines the meaning of every value.
"""

import re
import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.data.parsing.values import (
    DECIMAL_PATTERN,
    MAX_NUMBER,
    MISSING_CATEGORY_MARKERS,
    ValueParser,
    get_max_time,
)

Mask = NDArray[np.bool_]
FastPathResult = tuple[pa.Array, Mask] | None
"""Converted values, and a mask of those that are valid. None if the fast path does not apply."""
RowErrors = dict[int, str]

_RESERVED_WORDS = "|".join(map(re.escape, sorted(MISSING_CATEGORY_MARKERS | {"true", "false"})))
_NONCANONICAL_CATEGORY = rf"(?i)^({_RESERVED_WORDS}|[^!-~].*|.*[^!-~]|.*\.0+)$|\n"
_SAMPLE_SIZE = 512
_ISO_TIME = r"^[12]\d{3}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"


@dataclass(frozen=True)
class ColumnConverter:
    """Converts a column to `type`: with the vectorized `fast_path`, then `parse` for the rest."""

    type: pa.DataType
    parse: Callable[[Any], Any]
    fast_path: Callable[[pa.Array], FastPathResult] = lambda array: None

    def convert_values(self, values: Iterable[Any]) -> tuple[pa.Array, RowErrors]:
        parsed, errors = [], {}
        for index, value in enumerate(values):
            try:
                value = value.as_py() if isinstance(value, pa.Scalar) else value
                parsed.append(self.parse(value))
            except (ValueError, OverflowError) as error:
                parsed.append(None)
                description = value.type if isinstance(value, pa.Scalar) else reprlib.repr(value)
                errors[index] = f"{description} {error}"
        return pa.array(parsed, self.type, from_pandas=False), errors

    def convert_array(self, array: pa.Array) -> tuple[pa.Array, RowErrors]:
        if pa.types.is_dictionary(array.type):
            values, errors = self.convert_array(array.dictionary)
            if not errors:
                return values.take(array.indices), {}
            array = array.dictionary_decode()
        array = array if self.type == pa.large_binary() else _normalize_type(array)
        result = None
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            result = self.fast_path(array)
        values, is_valid = result or (pa.nulls(len(array), self.type), np.zeros(len(array), bool))
        if array.null_count:
            is_valid = is_valid | _to_mask(array.is_null())
        if is_valid.all():
            return values, {}
        slow_indexes = np.flatnonzero(~is_valid)
        distinct, codes = array.take(slow_indexes), np.arange(len(slow_indexes))
        with suppress(pa.ArrowNotImplementedError):
            encoded = distinct.dictionary_encode()
            distinct, codes = encoded.dictionary, encoded.indices.to_numpy()
        parsed, errors = self.convert_values(distinct)
        indexes = np.arange(len(array))
        indexes[slow_indexes] = len(array) + codes
        failed = np.flatnonzero(np.isin(codes, list(errors)))
        merged = pa.concat_arrays([values, parsed]).take(indexes)
        return merged, {int(slow_indexes[i]): errors[int(codes[i])] for i in failed}


def convert_numbers(
    parser: ValueParser, low: float, high: float, array: pa.Array
) -> FastPathResult:
    if _is_text(array):
        array = _parse_decimals(array, parser)
    elif not _is_number(array):
        return None
    original, array = array, array.cast(pa.float64(), safe=False)
    if len(array) and not (array.null_count or parser.missing):
        x = original.to_numpy(zero_copy_only=False)
        if low <= float(x.min()) and float(x.max()) <= high:
            return array, np.ones(len(x), bool)
    x = array.to_numpy(zero_copy_only=False)
    is_valid = (x >= low) & (x <= high)
    for marker in parser.missing:
        with suppress(ValueError):
            is_valid &= x != float(marker)
    return array, is_valid


def convert_binary_labels(parser: ValueParser, array: pa.Array) -> FastPathResult:
    if parser.positive is not None or not (result := convert_numbers(parser, 0, 1, array)):
        return None
    return result[0], result[1] & _to_mask(pc.equal(result[0], pc.floor(result[0])))


def convert_times(parser: ValueParser, array: pa.Array) -> FastPathResult:
    if _is_text(array) and not parser.time_format and not parser.missing:
        first = next((value.as_py() for value in array[:99] if value.is_valid), "")
        for zone, ending in (("UTC", r"(Z|[+-]\d\d:\d\d)$"), (None, "$")):
            if re.match(_ISO_TIME + ending, first):
                array = _keep_matching(array, _ISO_TIME + ending).cast(pa.timestamp("us", zone))
                break
    if pa.types.is_timestamp(array.type):
        micros = array.cast(pa.timestamp("us", array.type.tz), safe=False).cast(pa.int64())
        seconds = pc.divide(micros.cast(pa.float64(), safe=False), 1e6)
        return convert_numbers(ValueParser(), 0, get_max_time(), seconds)
    if parser.time_format not in (None, "seconds") or array.type == pa.bool_():
        return None
    if not (result := convert_numbers(parser, 0, 1e20, array)):
        return None
    x, is_valid = result[0].to_numpy(zero_copy_only=False), result[1]
    if not parser.time_format:
        is_valid &= (x < 1.9e7) | (x > 2.1e7)  # Values in between may be YYYYMMDD dates.
        x = x / np.select([x < 1e11, x < 1e14, x < 1e17], [1, 1e3, 1e6], 1e9)
    return pa.array(x, from_pandas=True), is_valid & (x <= get_max_time())


def convert_categories(parser: ValueParser, array: pa.Array) -> FastPathResult:
    if pa.types.is_floating(array.type):
        x = array.to_numpy(zero_copy_only=False).astype(np.float64)
        is_valid = (np.abs(x) < 2**53) & (x == np.floor(x))
        array = pa.array(np.where(is_valid, x, 0).astype(np.int64), mask=~is_valid).cast(
            pa.string()
        )
    elif pa.types.is_integer(array.type):
        array, is_valid = array.cast(pa.string()), np.ones(len(array), bool)
    elif _is_text(array):
        if len(array) > _SAMPLE_SIZE and len(array[:_SAMPLE_SIZE].unique()) < _SAMPLE_SIZE / 2:
            encoded = array.dictionary_encode()
            matches = pc.match_substring_regex(encoded.dictionary, _NONCANONICAL_CATEGORY)
            is_noncanonical = matches.take(encoded.indices)
        else:
            is_noncanonical = pc.match_substring_regex(array, _NONCANONICAL_CATEGORY)
        is_valid = ~_to_mask(is_noncanonical)
    else:
        return None
    if parser.missing:
        is_valid &= ~_to_mask(pc.is_in(array, pa.array(parser.missing, pa.string())))
    return array, is_valid


def convert_vectors(parser: ValueParser, length: int, array: pa.Array) -> FastPathResult:
    if not pa.types.is_list(array.type) or not _is_number(items := array.flatten()):
        return None
    if parser.missing:
        return None
    x = items.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    x = np.where(np.abs(x) <= MAX_NUMBER, x, np.nan).astype(np.float32)
    return _build_lists(array, pa.array(x)), _to_mask(pc.equal(pc.list_value_length(array), length))


def convert_id_lists(category: ColumnConverter, array: pa.Array) -> FastPathResult:
    if not pa.types.is_list(array.type):
        return None
    items, _ = category.convert_array(array.flatten())
    is_valid = np.ones(len(array), bool)
    if items.null_count:
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        is_valid[np.repeat(np.arange(len(array)), lengths)[_to_mask(items.is_null())]] = False
    return _build_lists(array, items), is_valid


def _normalize_type(array: pa.Array) -> pa.Array:
    data_type = array.type
    with suppress(pa.ArrowInvalid):  # Bytes that are not UTF-8 are left for the parser to report.
        if data_type in (pa.binary(), pa.large_binary(), pa.large_string(), pa.string_view()):
            return array.cast(pa.string())
    if pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type):
        return array.cast(pa.list_(data_type.value_type))
    return array


def _parse_decimals(text: pa.Array, parser: ValueParser) -> pa.Array:
    if parser.decimal == ",":
        text = pc.replace_substring(_keep_matching(text, r"^-?\d+(,\d+)?$"), ",", ".")
    with suppress(pa.ArrowInvalid):
        text[:64].cast(pa.float64())  # A cast is slow to fail, so test a prefix first.
        return text.cast(pa.float64())
    return _keep_matching(text, f"^{DECIMAL_PATTERN}$").cast(pa.float64())


def _keep_matching(text: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(text, pattern), text, None)


def _build_lists(template: pa.Array, items: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(template).fill_null(0).to_numpy()
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=template.is_null())


def _to_mask(array: pa.Array) -> Mask:
    filled = array.fill_null(False) if array.null_count else array
    return np.asarray(filled.to_numpy(zero_copy_only=False))


def _is_text(array: pa.Array) -> bool:
    return bool(pa.types.is_string(array.type))


def _is_number(array: pa.Array) -> bool:
    dtype = array.type
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or dtype == pa.bool_())
