"""JSON records, from files and Kafka. Arrow parses regular batches, and `json` the others."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.clean import get_cleaner, reject_rows
from cl_runtime.data.formats.framing import BOM, RecordBoundaries, find_line_breaks, split_lines
from cl_runtime.data.parsing.column_matching import match_columns, normalize_name
from cl_runtime.data.parsing.columns import RowErrors
from cl_runtime.errors import DataError

_OBJECT_PATTERN = r"(?s)^\s*\{.*\}\s*$"


def parse_record(record: bytes) -> Any:
    """Unlike orjson, the standard parser takes NaN and keeps the digits of any integer."""
    try:
        return json.loads(record.decode("utf-8-sig"), strict=False)
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({getattr(error, 'msg', 'too large')})") from None


def parse_records(
    records: Sequence[bytes], parse: Callable[[bytes], Any] = parse_record
) -> tuple[list[Any], RowErrors]:
    objects, errors = [], {}
    for row, record in enumerate(records):
        try:
            objects.append(parse(record))
        except ValueError as error:
            objects.append({})
            errors[row] = f"record: {error}: {record[:100].decode(errors='replace')!r}"
    return objects, errors


class JsonDecoder:
    """Decodes JSON records to cleaned rows. The field types that it infers affect only speed."""

    def __init__(self, config: ModelConfig) -> None:
        self._cleaner = get_cleaner(config)
        fields = self._cleaner.fields.values()
        self._string_names = {
            n for n, k in fields if k.type in (pa.string(), pa.list_(pa.string()))
        }
        self._known_keys = set(map(normalize_name, self._cleaner.input_columns))
        self._types: dict[str, tuple[str, pa.DataType]] = {}

    def decode(self, records: Sequence[bytes]) -> pa.Table:
        if not self._types:
            self._infer_types(parse_records(records[:8])[0])
        if len(records) > 8:
            with suppress(pa.ArrowInvalid):
                if (raw := self._read_with_arrow(records)) is not None:
                    return self._cleaner.clean_table(raw)
        objects, errors = parse_records(records)
        self._infer_types(objects)
        return self.clean_objects(objects, errors)

    def clean_objects(self, objects: list[Any], errors: RowErrors) -> pa.Table:
        for row, record in enumerate(objects):
            if isinstance(record, dict) and self._known_keys.isdisjoint(
                map(normalize_name, record)
            ):
                errors.setdefault(row, "record: has none of the configured fields")
        return reject_rows(self._cleaner.clean_records(objects), errors)

    def _infer_types(self, objects: list[Any]) -> None:
        objects = [record for record in objects if isinstance(record, dict)]
        keys, types = sorted(set().union(*objects)), dict(self._types)
        for name, indexes in match_columns(self._cleaner.input_columns, keys).items():
            key = keys[indexes[0]] if indexes else name
            values = [record.get(key) for record in objects]
            data_type = _infer_arrow_type(values, name in self._string_names)
            if data_type != pa.null() or name not in types:
                types[name] = key, data_type
        self._types = types

    def _read_with_arrow(self, records: Sequence[bytes]) -> pa.Table | None:
        """None unless the result is guaranteed to equal that of parsing each record separately."""
        types, data = self._types, b"\n".join(records)
        texts = pa.array(records, pa.large_binary()).cast(pa.large_string())
        has_braces = pc.all(pc.and_(pc.starts_with(texts, "{"), pc.ends_with(texts, "}"))).as_py()
        if not has_braces and not pc.all(pc.match_substring_regex(texts, _OBJECT_PATTERN)).as_py():
            return None
        raw = arrow_json.read_json(
            pa.BufferReader(data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            arrow_json.ParseOptions(pa.schema(types.values()), unexpected_field_behavior="ignore"),
        )
        if len(raw) != len(records):
            return None
        is_empty = np.ones(len(raw), bool)
        for name, (key, _) in types.items():
            column = raw[key]
            if name in self._string_names and _has_lost_digits(column):
                return None
            if column.null_count and _is_renamed(texts.filter(column.is_null()), key):
                return None
            is_empty &= column.is_null().to_numpy() if column.null_count else False
        return None if is_empty.any() else raw


class JsonLinesFormat:
    """The `RecordFormat` of files with one JSON object per line."""

    def __init__(self, head: bytes, url: str, config: ModelConfig) -> None:
        self.preamble_bytes = len(BOM) if head.startswith(BOM) else 0
        if re.match(rb"\s*(\[\s*[{\]]|\{\s*\n)", head[self.preamble_bytes :]):
            raise DataError(f"{url} is not JSON Lines: write one object a line, as `jq -c` does")
        self._decoder = JsonDecoder(config)

    def find_boundaries(self, data: bytes, final: bool) -> RecordBoundaries:
        return split_lines(data, find_line_breaks(data), final, b" \t\x1a")

    def parse(self, data: bytes) -> pa.Table:
        return self._decoder.decode(self.find_boundaries(data, final=True).split_records(data))

    def list_columns(self, data: bytes) -> Collection[str]:
        keys: dict[str, Any] = {}
        for line in self.find_boundaries(data, final=True).split_records(data):
            with suppress(ValueError):
                keys |= record if isinstance(record := parse_record(line), dict) else {}
        return keys

    def is_complete(self, record: bytes) -> bool | None:
        try:
            return isinstance(parse_record(record), dict)
        except ValueError:
            return False


def _infer_arrow_type(values: list[Any], is_exact: bool, in_list: bool = False) -> pa.DataType:
    types = set(map(type, values)) - {type(None)}
    if types == {list} and not in_list:
        return pa.list_(
            _infer_arrow_type([x for items in values for x in items or ()], is_exact, True)
        )
    if types and types <= {int, float}:
        return pa.int64() if is_exact and types == {int} else pa.float64()
    return pa.string() if types == {str} else pa.bool_() if types == {bool} else pa.null()


def _has_lost_digits(column: pa.ChunkedArray) -> bool:
    values = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    return values.type == pa.float64() and not (pc.max(pc.abs(values)).as_py() or 0) < 2**53


def _is_renamed(texts: pa.Array, key: str) -> bool:
    """Whether records that lack `key` may have it in another case or with other separators."""
    key_pattern = r"[\s_-]+".join(map(re.escape, normalize_name(key).split("_")))
    pattern = rf'(?i)"\s*{key_pattern}\s*"\s*:\s*[^n\s]'
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())
