"""Convert raw records to the schema in `rows`. An invalid record sets `ERROR` and never raises."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from threading import Lock
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows
from cl_runtime.data.parsing import columns, payloads, values
from cl_runtime.data.parsing.column_matching import match_columns, normalize_name
from cl_runtime.data.parsing.columns import ColumnConverter, RowErrors
from cl_runtime.tasks import get_task

_MAX_PYTHON_BATCH_SIZE = 80
"""Up to this many records, Arrow's cost per call outweighs Python's cost per value."""
_DUPLICATE_ERROR = "several columns have this name"
_Converted = tuple[pa.Array, RowErrors] | None


def clean_table(raw: pa.Table, config: ModelConfig) -> pa.Table:
    return get_cleaner(config).clean_table(raw)


def clean_records(records: Sequence[Any], config: ModelConfig) -> pa.Table:
    """Clean parsed JSON objects, with any mix of types."""
    return get_cleaner(config).clean_records(records)


class RowCleaner:
    """Converts tables and records to the cleaned rows of one config."""

    def __init__(self, config: ModelConfig, decimal: str | None = None) -> None:
        """`decimal` is the separator detected in a file. `data.decimal` overrides it."""
        self.config = config
        self.schema = rows.build_schema(config)
        current = _build_converters(config.model_copy(update={"former_features": ()}), decimal)
        self.fields = dict(current)
        """For each column of `schema` that comes from the input: its name there, and converter."""
        for former in rows.list_config_versions(config)[1:]:
            self.fields = _build_converters(former, decimal) | self.fields
        self._optional_columns = self.fields.keys() - current.keys()
        self.required_columns = dict.fromkeys(name for name, _ in current.values()).keys()
        """`inputs`, except those that only older versions read, which may be absent or invalid."""
        self.input_columns = dict.fromkeys(name for name, _ in self.fields.values()).keys()
        self._types = dict(zip(self.schema.names, self.schema.types, strict=True))

    def clean_table(self, raw: pa.Table) -> pa.Table:
        indexes = match_columns(self.input_columns, raw.column_names)

        def convert(name: str, converter: ColumnConverter) -> _Converted:
            if len(indexes[name]) > 1:
                errors = dict.fromkeys(range(len(raw)), _DUPLICATE_ERROR)
                return pa.nulls(len(raw), converter.type), errors
            if not indexes[name]:
                return None
            column = raw.column(indexes[name][0])
            array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            return converter.convert_array(array)

        return self._build_table(len(raw), convert, {})

    def clean_records(self, records: Sequence[Any]) -> pa.Table:
        errors: RowErrors = {}
        if set(map(type, records)) - {dict}:
            invalid = (row for row, record in enumerate(records) if not isinstance(record, dict))
            errors = dict.fromkeys(invalid, "record: is not an object with named fields")
            records = [{} if row in errors else record for row, record in enumerate(records)]
        # A dict finds its own key object twice as fast as an equal one.
        keys = {key: key for key in set().union(*records)}
        unknown = keys.keys() - self.input_columns
        if unknown and {normalize_name(str(k)) for k in unknown} & set(
            map(normalize_name, self.input_columns)
        ):
            records = [self._normalize_keys(record, i, errors) for i, record in enumerate(records)]
            keys = {name: name for name in self.input_columns}

        def convert(name: str, converter: ColumnConverter) -> _Converted:
            if name not in keys:
                return None
            column = list(map(dict.get, records, repeat(keys[name])))
            if len(column) > _MAX_PYTHON_BATCH_SIZE and _is_uniform(column):
                with suppress(pa.ArrowException, OverflowError, UnicodeError):
                    return converter.convert_array(pa.array(column, from_pandas=False))
            return converter.convert_values(column)

        return self._build_table(len(records), convert, errors)

    def _normalize_keys(
        self, record: dict[str, Any], row: int, errors: RowErrors
    ) -> dict[str, Any]:
        matches, items = (match_columns(self.input_columns, record), list(record.values()))
        if duplicates := [name for name, indexes in matches.items() if len(indexes) > 1]:
            errors[row] = f"{duplicates[0]}: {_DUPLICATE_ERROR}"
        return {name: items[indexes[0]] for name, indexes in matches.items() if len(indexes) == 1}

    def _build_table(
        self, size: int, convert: Callable[[str, ColumnConverter], _Converted], errors: RowErrors
    ) -> pa.Table:
        arrays = {}
        for target, (name, converter) in self.fields.items():
            if converted := convert(name, converter):
                arrays[target] = converted[0]
                for row, reason in () if target in self._optional_columns else converted[1].items():
                    errors.setdefault(row, f"{name}: {reason}")
        if rows.WEIGHT not in arrays:
            arrays[rows.WEIGHT] = pa.repeat(_DEFAULT_WEIGHT, size)
        elif arrays[rows.WEIGHT].null_count:
            arrays[rows.WEIGHT] = arrays[rows.WEIGHT].fill_null(_DEFAULT_WEIGHT)
        if errors:
            arrays[rows.ERROR] = pa.array(map(errors.get, range(size)), pa.string(), size=size)
        filled = [arrays[n] if n in arrays else pa.nulls(size, t) for n, t in self._types.items()]
        return pa.Table.from_arrays(filled, schema=self.schema)


_DEFAULT_WEIGHT = pa.scalar(1.0)


@cached(LRUCache(1024), key=lambda config, decimal=None: (id(config), decimal), lock=Lock())
def get_cleaner(config: ModelConfig, decimal: str | None = None) -> RowCleaner:
    """Cached by `id(config)`, since configs are unhashable. Each entry keeps its config alive."""
    return RowCleaner(config, decimal)


def reject_rows(table: pa.Table, errors: RowErrors) -> pa.Table:
    """Set the errors of cleaned rows by index, replacing any that they had."""
    if not errors:
        return table
    new_errors = pa.array(map(errors.get, range(len(table))), pa.string(), size=len(table))
    return _replace_column(table, rows.ERROR, pc.coalesce(new_errors, table[rows.ERROR]))


def locate(
    table: pa.Table, partition: str | pa.Array, offsets: Any, config: ModelConfig
) -> pa.Table:
    """Set the partition and offset of a source's rows, and reject those without an event time.

    Only the event time of a request can default to the current time.
    """
    if config.data.event_time and table[rows.EVENT_TIME].null_count:
        missing = f"{config.data.event_time}: is missing"
        time_errors = pc.if_else(table[rows.EVENT_TIME].is_null(), missing, None)
        table = _replace_column(table, rows.ERROR, pc.coalesce(table[rows.ERROR], time_errors))
    partitions = pa.repeat(partition, len(table)) if isinstance(partition, str) else partition
    table = _replace_column(table, rows.PARTITION, partitions)
    return _replace_column(table, rows.OFFSET, pa.array(offsets, pa.int64()))


def _replace_column(table: pa.Table, name: str, column: Any) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, column)


def _is_uniform(column: list[Any]) -> bool:
    """Whether Arrow converts `column` without loss. It would convert true among numbers to 1."""
    types = set(map(type, column)) - {type(None)}
    if types == {list}:
        types = {type(item) for items in column if items for item in items}
    return types <= {int, float} or types in ({str}, {bool})


def _build_converters(
    config: ModelConfig, decimal: str | None
) -> dict[str, tuple[str, ColumnConverter]]:
    data, label = config.data, config.label
    parser = values.ValueParser(
        data.decimal or decimal, data.time_format, frozenset(data.missing), label.positive
    )

    def build_numeric(parse: Callable[[Any], Any], low: float, high: float) -> ColumnConverter:
        return ColumnConverter(
            pa.float64(), parse, partial(columns.convert_numbers, parser, low, high)
        )

    category = ColumnConverter(
        pa.string(), parser.parse_category, partial(columns.convert_categories, parser)
    )
    time = ColumnConverter(pa.float64(), parser.parse_time, partial(columns.convert_times, parser))
    fields = {
        rows.ID: (data.id, category),
        rows.EVENT_TIME: (data.event_time, time),
        rows.LABEL_TIME: (data.label_time, time),
        rows.LABEL: (label.column, get_task(config).create_label_parser(parser)),
        rows.WEIGHT: (data.weight, build_numeric(parser.parse_weight, 0, values.MAX_WEIGHT)),
        rows.CENSORED: (
            config.feedback.censored,
            ColumnConverter(pa.bool_(), parser.parse_boolean),
        ),
    }
    convert_ids = partial(columns.convert_id_lists, category)
    converters: dict[Callable[[str], str], ColumnConverter] = {
        rows.get_numeric_name: build_numeric(
            parser.parse_number, -values.MAX_NUMBER, values.MAX_NUMBER
        ),
        rows.get_category_name: category,
        rows.get_id_list_name: ColumnConverter(
            pa.list_(pa.string()), parser.parse_id_list, convert_ids
        ),
    }
    for kind, converter in payloads.build_payload_converters(config.features).items():
        converters[partial(rows.get_payload_name, kind)] = converter
    for target in rows.build_schema(config).names:
        name = target.partition(":")[2]
        for key, converter in converters.items():
            if key(name) == target:
                fields[target] = name, converter
    for name, length in config.features.vectors.items():
        parse = partial(parser.parse_vector, length=length)
        fast_path = partial(columns.convert_vectors, parser, length)
        fields[rows.get_vector_name(name)] = (
            name,
            ColumnConverter(pa.list_(pa.float32()), parse, fast_path),
        )
    return {target: (name, converter) for target, (name, converter) in fields.items() if name}
