"""CSV, TSV and other delimited text. Arrow parses every value.

Arrow fails a whole block on one malformed record, and accepts a misplaced quote without an error.
So a block with either has its records validated one by one first.
"""

import csv
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows
from cl_runtime.data.clean import get_cleaner, reject_rows
from cl_runtime.data.formats.framing import (
    BOM,
    Offsets,
    RecordBoundaries,
    find_line_breaks,
    split_lines,
)
from cl_runtime.data.parsing.column_matching import describe_missing_columns, match_columns
from cl_runtime.data.parsing.columns import RowErrors
from cl_runtime.errors import DataError

DELIMITERS = ",;\t|"
_MAX_QUOTED_BYTES = 1 << 20
"""A quote that is unclosed after this many bytes makes only its own line malformed."""
_DECIMAL_COMMA = re.compile(r"-?(\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d+|\d+(\.\d{3})+,\d+)([eE].+)?")
_DECIMAL_POINT = re.compile(r"-?(\d+\.(\d\d?|\d{4,})|0\.\d+)")
_BLANK_FIELD = re.compile(rb'\s*|"\s*"')


class CsvFormat:
    """The `RecordFormat` of delimited text. Detects the header, delimiter and decimal separator."""

    def __init__(self, head: bytes, url: str, config: ModelConfig) -> None:
        expected = get_cleaner(config).input_columns
        self.header, self.delimiter, self.preamble_bytes = find_header(head, expected, url)
        matches = match_columns(expected, self.header)
        if duplicates := [name for name, indexes in matches.items() if len(indexes) > 1]:
            raise DataError(f"{url} has several columns named {duplicates[0]!r}: keep one")
        self._column_indexes = {name: indexes[0] for name, indexes in matches.items() if indexes}
        binary_columns = {*config.features.images, *config.features.binary}
        self._base64_columns = binary_columns & self._column_indexes.keys()
        self._blank_bytes = b' \t"\x1a' + self.delimiter.encode()
        self._is_field_boundary = np.isin(np.arange(256), list(b'"\r\n' + self.delimiter.encode()))
        sep = re.escape(self.delimiter.encode())
        self._quoted_field = re.compile(rb'(?<![^%b\r\n])"(?:[^"]++|"")*+(")?' % sep)
        self._closed_field = re.compile(rb'(?<![^%b])"(?:[^"]++|"")*+"(?![^%b])' % (sep, sep))
        self._open_field = re.compile(rb'(?<![^%b])"|[\r\n]' % sep)
        self._min_field_count = max(i for i, name in enumerate(self.header) if name.strip()) + 1
        decimal = self._detect_decimal_separator(head[self.preamble_bytes :][:65_536], config)
        self._cleaner = get_cleaner(config, decimal)

    def find_boundaries(self, data: bytes, final: bool) -> RecordBoundaries:
        breaks = find_line_breaks(data)
        if b'"' in data:
            quotes = self._find_regular_quotes(data, final)
            quotes = self._find_field_quotes(data, final) if quotes is None else quotes
            breaks = breaks[np.searchsorted(quotes, breaks) % 2 == 0]
        return split_lines(data, breaks, final, self._blank_bytes)

    def parse(self, data: bytes) -> pa.Table:
        boundaries = self.find_boundaries(data, final=True)
        if b'"' not in data or self._find_regular_quotes(data, final=True) is not None:
            with suppress(pa.ArrowInvalid):
                if len(raw := self._read_csv(data)) == len(boundaries.starts):
                    return self._clean_table(raw)
        raw, errors = self._read_records(boundaries.split_records(data))
        return reject_rows(self._clean_table(raw), errors)

    def list_columns(self, data: bytes) -> Collection[str]:
        return self.header

    def is_complete(self, record: bytes) -> bool | None:
        try:
            self._normalize_record(record)
        except ValueError:
            return False
        return None

    def _clean_table(self, raw: pa.Table) -> pa.Table:
        for name in self._base64_columns:  # As bytes, they would not be decoded from base64.
            text = raw[name].cast(pa.string(), safe=False)
            raw = raw.drop_columns(name).append_column(name, text)
        return self._cleaner.clean_table(raw)

    def _read_csv(self, data: bytes) -> pa.Table:
        column_names = [str(index) for index in range(len(self.header))]
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(
                column_names=column_names, use_threads=False, block_size=len(data) + 1
            ),
            arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(column_names, pa.binary()),
                include_columns=[str(index) for index in self._column_indexes.values()],
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return table.rename_columns(list(self._column_indexes))

    def _read_records(self, records: list[bytes]) -> tuple[pa.Table, RowErrors]:
        """One row for each record. A malformed record gives a row of nulls and an error."""
        lines, errors = [b""], {}  # Arrow would strip a byte order mark from the first line.
        for index, record in enumerate(records):
            try:
                lines.append(self._normalize_record(record) or b'""')
            except ValueError as error:
                lines.append(b'""' + self.delimiter.encode() * (len(self.header) - 1))
                errors[index] = f"line: {error}: {record[:100].decode(errors='replace')!r}"
        return self._read_csv(b"\n".join(lines) + b"\n"), errors

    def _normalize_record(self, record: bytes) -> bytes:
        """Add or remove blank trailing fields to match the header, or raise `ValueError`."""
        delimiter, unquoted = self.delimiter.encode(), record
        if b'"' in record:
            unquoted = self._closed_field.sub(b"", record)
            if self._open_field.search(unquoted):
                raise ValueError("has a quoted field that does not end with its closing quote")
        field_count, header_count = unquoted.count(delimiter) + 1, len(self.header)
        if self._min_field_count <= field_count <= header_count:
            return record + delimiter * (header_count - field_count)
        if field_count > header_count:
            record, *surplus = record.rsplit(delimiter, field_count - header_count)
            if all(map(_BLANK_FIELD.fullmatch, surplus)):
                return record
        raise ValueError(f"has {field_count} fields, and the header {header_count}")

    def _find_regular_quotes(self, data: bytes, final: bool) -> Offsets | None:
        """The offsets of all quotes; None unless each opens a field, closes one or is doubled."""
        array = np.frombuffer(b"\n" + data + b"\n", np.uint8)
        quotes = np.flatnonzero(array == 34) - 1
        adjacent = np.concatenate([array[quotes[::2]], array[quotes[1::2] + 2]])
        lengths = np.diff(np.append(quotes, len(data)))[::2]
        is_regular = self._is_field_boundary[adjacent].all() and lengths.max() < _MAX_QUOTED_BYTES
        return quotes if is_regular and not (final and len(quotes) % 2) else None

    def _find_field_quotes(self, data: bytes, final: bool) -> Offsets:
        """The first and last quote of each well-formed quoted field."""
        quotes, position = [], 0
        while match := self._quoted_field.search(data, position):
            start, position = match.span()
            if position - start > _MAX_QUOTED_BYTES:
                position = start + 1
            elif position == len(data) and not final:
                quotes.append(start)
            elif match[1] and (position == len(data) or self._is_field_boundary[data[position]]):
                quotes += [start, position - 1]
            else:
                position = start + 1
        return np.array(quotes, np.int64)

    def _detect_decimal_separator(self, data: bytes, config: ModelConfig) -> str | None:
        """The separator in the first 200 records, or None if they are inconclusive."""
        if self.delimiter == "," and b'"' not in data:
            return None
        fields = get_cleaner(config).fields
        numeric = {name for name, converter in fields.values() if converter.type == pa.float64()}
        numeric -= {fields[t][0] for t in (rows.EVENT_TIME, rows.LABEL_TIME) if t in fields}
        raw, _ = self._read_records(
            self.find_boundaries(data, final=False).split_records(data)[:200]
        )
        columns = (raw[n].drop_null().to_pylist() for n in numeric & self._column_indexes.keys())
        values = [value.decode(errors="replace").strip() for column in columns for value in column]
        comma = any(map(_DECIMAL_COMMA.fullmatch, values))
        point = any(map(_DECIMAL_POINT.fullmatch, values))
        if self.delimiter == ";" and not point:
            comma = any("," in value for value in values)
        return None if comma == point else "," if comma else "."


def find_header(head: bytes, expected: Collection[str], url: str) -> tuple[list[str], str, int]:
    """The names, delimiter and end offset of the line that matches most of `expected`.

    Only the first 50 lines are searched.
    """
    start = len(BOM) if head.startswith(BOM) else 0
    best: tuple[tuple[int, int], list[str], str, int] = (0, 0), [], ",", 0
    lines = re.compile(rb'(?:"[^"]{0,200}"|[^\r\n])+').finditer(head, start)
    for line in islice(lines, 50):
        text = line[0].decode(errors="replace")
        for delimiter in DELIMITERS:
            with suppress(csv.Error):
                header = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
                matches = sum(map(bool, match_columns(expected, header).values()))
                score = matches, sum(bool(name.strip()) for name in header)
                if score > best[0] and (
                    matches > best[0][0] or line.end() == best[3] or not best[1]
                ):
                    best = score, header, delimiter, line.end()
        if best[0][0] == len(expected):
            break
    if not best[0][0]:
        raise DataError(f"{url} {describe_missing_columns(expected, best[1])}")
    return best[1:]
