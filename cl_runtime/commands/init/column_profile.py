"""Infer the type and statistics of each column of a sample."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.data.parsing.values import MISSING_NUMBER_MARKERS, AmbiguousValueError, ValueParser

ColumnKind = Literal["empty", "constant", "number", "time", "list", "text", "category"]
Floats = NDArray[np.float64]

_PARSED_VALUE_COUNT = 300
"""The number of a column's values that are parsed to infer its kind."""
_MIN_PARSED_FRACTION = 0.95
_TIME_WORDS = {"time", "timestamp", "datetime", "date", "day", "ts", "at", "epoch"}
_KEY_WORDS = {"id", "uuid", "guid", "key", "code", "zip", "zipcode", "postcode", "sku"}
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+( [^\d\s]{1,6}|[%€°].?)")
_DELIMITED_DATE = re.compile(
    r"\d\d?([/.-])\d\d?\1(\d{4}|\d\d)(?:( |T)\d\d?:\d\d(:\d\d)?( ?[AaPp][Mm])?)?"
)


@dataclass
class ColumnProfile:
    """A sampled column, with lazily computed statistics."""

    name: str
    text: pa.ChunkedArray
    """The values as strings."""
    numbers: Floats | None = None
    """The parsed values of a numeric or time column, once they are read."""

    @cached_property
    def non_missing(self) -> pa.ChunkedArray:
        blank = pc.is_in(pc.utf8_lower(self.text), pa.array(MISSING_NUMBER_MARKERS))
        return self.text.filter(pc.invert(blank)).drop_null()

    @cached_property
    def distinct_count(self) -> int:
        return len(self.non_missing.unique())

    @cached_property
    def name_words(self) -> set[str]:
        return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.name)}

    @property
    def is_key(self) -> bool:
        """Whether the column's name suggests an identifier."""
        return bool(self.name_words & _KEY_WORDS)

    @cached_property
    def kind(self) -> ColumnKind:
        if len(self.text.unique()) == 1 or not self.distinct_count:
            return "constant" if self.distinct_count else "empty"
        if self._get_parsed_fraction(ValueParser().parse_number) >= _MIN_PARSED_FRACTION:
            if self.name_words & _TIME_WORDS and self._numeric_time_format:
                return "time"
            has_codes = any(re.fullmatch(r"0\d+|\d{16,}", value) for value in self._sampled_values)
            return "category" if has_codes or self.is_key else "number"
        if self._get_parsed_fraction(ValueParser().parse_time) >= _MIN_PARSED_FRACTION:
            return "time"
        if (
            self._get_parsed_fraction(lambda value: re.fullmatch(r"(?s)\[.*\]", value))
            >= _MIN_PARSED_FRACTION
        ):
            return "list"
        has_many_words = np.mean([len(value.split()) for value in self._sampled_values]) >= 4
        return (
            "text"
            if has_many_words and self.distinct_count > len(self.non_missing) / 4
            else "category"
        )

    @cached_property
    def time_format(self) -> str | None:
        """The `strptime` format, if the values need one and exactly one fits."""
        if self._get_parsed_fraction(ValueParser().parse_number) >= _MIN_PARSED_FRACTION:
            return self._numeric_time_format if self._numeric_time_format != "epoch" else None
        if not (match := _DELIMITED_DATE.fullmatch(self._sampled_values[0])):
            return None
        separator, year, time_separator, seconds, meridiem = match.groups()
        suffix = "%Y" if len(year) == 4 else "%y"
        if time_separator:
            suffix += f"{time_separator}{'%I' if meridiem else '%H'}:%M{':%S' if seconds else ''}"
            suffix += f"{meridiem[:-2]}%p" if meridiem else ""
        formats = [separator.join([*order, suffix]) for order in (("%d", "%m"), ("%m", "%d"))]
        fractions = [
            self._get_parsed_fraction(ValueParser(time_format=order).parse_time)
            for order in formats
        ]
        unambiguous = max(fractions) >= _MIN_PARSED_FRACTION and fractions[0] != fractions[1]
        return formats[int(np.argmax(fractions))] if unambiguous else None

    @cached_property
    def monotonicity(self) -> float:
        """The fraction of changes between consecutive rows that have the majority sign."""
        assert self.numbers is not None
        steps = np.sign(np.diff(self.numbers[np.isfinite(self.numbers)]))
        return max(Counter(steps[steps != 0]).values(), default=0) / max(np.abs(steps).sum(), 1)

    @property
    def has_units(self) -> bool:
        return (
            not self.is_key
            and self._get_parsed_fraction(_WITH_UNIT.fullmatch) >= _MIN_PARSED_FRACTION
        )

    @property
    def is_integer(self) -> bool:
        return self.numbers is not None and not np.nan_to_num(self.numbers % 1).any()

    @cached_property
    def _sampled_values(self) -> list[str]:
        indices = np.random.default_rng(0).permutation(len(self.non_missing))[:_PARSED_VALUE_COUNT]
        return list(self.non_missing.take(indices).to_pylist())

    @cached_property
    def _numeric_time_format(self) -> str | None:
        """The numeric time format that matches every sampled value, if any."""
        patterns = {"%Y%m%d": r"(19|20)\d\d[01]\d[0-3]\d", "epoch": r"\d{9,19}([.,]\d+)?"}
        patterns["excel"] = r"(3[2-9]|4\d|5[0-4])\d{3}([.,]\d+)?"
        matching = (
            name
            for name, p in patterns.items()
            if self._get_parsed_fraction(re.compile(p).fullmatch) == 1
        )
        return next(matching, None)

    def _get_parsed_fraction(self, parse: Callable[[str], Any]) -> float:
        count = 0
        for value, occurrences in Counter(self._sampled_values).items():
            with suppress(OverflowError, ValueError):
                try:
                    count += occurrences * (parse(value) is not None)
                except AmbiguousValueError:
                    count += occurrences
        return count / len(self._sampled_values)
