"""Parse single values, in any of their supported formats.

Each parser returns None for a missing value. The message of its ValueError is meant to follow the
value, as in "'abc' is not a number".
"""

import json
import math
import re
import time
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

from dateutil import parser as date_parser

MAX_NUMBER = 3e38
"""Features are float32."""
MAX_LABEL = 1e15
MAX_WEIGHT = 1e12
AMBIGUOUS = "is ambiguous"
_NUMERIC_TIME_FORMATS = (None, "seconds", "excel")
"""The values of `data.time_format` under which a time can be a number."""

MISSING_CATEGORY_MARKERS = frozenset({"", "null", "nan", "n/a", "#n/a", "<na>", "\\n"})
"""Markers of a missing category. NA, None and a dash are excluded: they can be real ones."""
MISSING_NUMBER_MARKERS = MISSING_CATEGORY_MARKERS | {
    "na",
    "n.a.",
    "none",
    "nil",
    "nat",
    "(null)",
    "missing",
}
MISSING_NUMBER_MARKERS |= {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "."}
_BOOLEAN_WORDS = dict.fromkeys(("true", "yes", "y", "t"), 1.0)
_BOOLEAN_WORDS |= dict.fromkeys(("false", "no", "n", "f"), 0.0)

DECIMAL_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_NUMBER = re.compile(rf"{DECIMAL_PATTERN}|[+-]?inf(inity)?", re.ASCII)
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([,.'\s\u2019])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")
_INTEGRAL_FLOAT = re.compile(r"(0|-?[1-9]\d*)\.0+", re.ASCII)
_YEAR_FIRST = re.compile(r"\d{4}\D")
_DAY_FIRST = re.compile(r"\d\d?\.\d\d?\.\d{4}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class AmbiguousValueError(ValueError):
    """A value has several interpretations, and the config does not select one."""


@dataclass(frozen=True)
class ValueParser:
    """Parses single values, with the settings of the `data` and `label` sections."""

    decimal: str | None = None
    time_format: str | None = None
    missing: frozenset[str] = frozenset()
    positive: str | None = None

    def parse_category(self, value: Any) -> str | None:
        """The canonical string of a category.

        >>> [ValueParser().parse_category(v) for v in (5, 5.0, "5.0", "007", True, "NA", "")]
        ['5', '5', '5', '007', 'true', 'NA', None]
        """
        text = to_text(value)
        if text in self.missing or (lower := text.lower()) in MISSING_CATEGORY_MARKERS:
            return None
        if lower in ("true", "false"):
            return lower
        return match[1] if "." in text and (match := _INTEGRAL_FLOAT.fullmatch(text)) else text

    def parse_number(self, value: Any) -> float | None:
        number = self._parse_float(value)
        return number if number is not None and abs(number) <= MAX_NUMBER else None

    def parse_boolean(self, value: Any) -> bool | None:
        try:
            number = self._parse_float(value)
        except ValueError:
            number = -1
        if number not in (None, 0, 1):
            raise ValueError("is not 1/0, true/false or yes/no")
        return None if number is None else bool(number)

    def parse_binary_label(self, value: Any) -> float | None:
        if self.positive is not None:
            name, positive = self.parse_category(value), self.parse_category(self.positive) or ""
            return None if name is None else float(name.casefold() == positive.casefold())
        try:
            boolean = self.parse_boolean(value)
        except ValueError as error:
            raise ValueError(
                f"{error}; label.positive can name the value for yes, or label.task another task"
            ) from None
        return None if boolean is None else float(boolean)

    def parse_regression_label(self, value: Any) -> float | None:
        number = self._parse_float(value)
        if number is not None and abs(number) > MAX_LABEL:
            raise ValueError(f"is beyond ±{MAX_LABEL:g}")
        return number

    def parse_weight(self, value: Any) -> float:
        number = self._parse_float(value)
        if number is None and to_text(value).lower() != "nan":
            return 1.0
        if number is None or not 0 <= number <= MAX_WEIGHT:
            raise ValueError(f"is not a weight from 0 to {MAX_WEIGHT:g}")
        return number

    def parse_time(self, value: Any) -> float | None:
        """Seconds since 1970. A time with no zone is in UTC.

        >>> {ValueParser().parse_time(v) for v in ("2024-01-02", "2 Jan 2024", 1704153600000)}
        {1704153600.0}
        """
        text = to_text(value)
        if text in self.missing or text.lower() in MISSING_NUMBER_MARKERS:
            return None
        if self.time_format not in _NUMERIC_TIME_FORMATS and not isinstance(value, date):
            seconds = self._parse_formatted_time(text)
        else:
            seconds = self._infer_time(text)
        if seconds > get_max_time():
            raise ValueError("is more than a day in the future")
        if seconds < -1e11:
            raise ValueError("is not a time")
        return seconds

    def parse_vector(self, value: Any, length: int) -> list[float] | None:
        items = self._split_items(value, r"\s*[,;|]\s*|\s+", MISSING_NUMBER_MARKERS)
        if items is None:
            return None
        if len(items) != length:
            raise ValueError(f"has {len(items)} numbers, not {length}")
        return [
            math.nan if (number := self.parse_number(item)) is None else number for item in items
        ]

    def parse_id_list(self, value: Any) -> list[str] | None:
        items = self._split_items(value, r"[,;|]", MISSING_CATEGORY_MARKERS)
        if items is None:
            return None
        return [name for name in map(self.parse_category, items) if name is not None]

    def _parse_float(self, value: Any) -> float | None:
        if type(value) is float and not self.missing:
            return None if math.isnan(value) else value
        text = to_text(value)
        if text in self.missing or (self.missing and self.parse_category(text) is None):
            return None
        text = text.lower().replace("\N{MINUS SIGN}", "-")
        if text in MISSING_NUMBER_MARKERS:
            return None
        if text in _BOOLEAN_WORDS:
            return _BOOLEAN_WORDS[text]
        if isinstance(value, str | bytes):
            text = self._normalize_separators(text)
        if not _NUMBER.fullmatch(text):
            raise ValueError("is not a number")
        return float(text)

    def _normalize_separators(self, text: str) -> str:
        if grouped := _GROUPED_NUMBER.fullmatch(text):
            separator = grouped[1]
            is_only_separator = separator in ",." and text.count(separator) == 1 and not grouped[2]
            if is_only_separator and separator == "," and not self.decimal:
                raise AmbiguousValueError(f'{AMBIGUOUS}: set data.decimal to "." or ","')
            if not is_only_separator or separator != (self.decimal or "."):
                return text.replace(separator, "").replace(",", ".")
        return text if self.decimal == "." else text.replace(",", ".")

    def _parse_formatted_time(self, text: str) -> float:
        try:
            return _to_timestamp(datetime.strptime(text, self.time_format or ""))
        except (ValueError, re.error):
            if _YEAR_FIRST.match(text):
                return _to_timestamp(_parse_datetime(text))
            raise ValueError(f"does not match data.time_format {self.time_format!r}") from None

    def _infer_time(self, text: str) -> float:
        if not _NUMBER.fullmatch(text.replace(",", ".")):
            return _to_timestamp(_parse_datetime(text))
        number = float(text.replace(",", "."))
        if self.time_format:
            return number if self.time_format == "seconds" else (number - 25_569) * 86_400
        if re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d", text):
            raise AmbiguousValueError(f'{AMBIGUOUS}: set data.time_format to "%Y%m%d" or "seconds"')
        return number / next((u for u in (1, 1e3, 1e6) if abs(number) < 1e11 * u), 1e9)

    def _split_items(self, value: Any, separator: str, markers: frozenset[str]) -> list[Any] | None:
        if isinstance(value, list | tuple):
            return list(value)
        text = to_text(value)
        if text in self.missing or text.lower() in markers:
            return None
        if not (text.startswith("[") and text.endswith("]")):
            return re.split(separator, text)
        try:
            return list(json.loads(text))
        except (ValueError, RecursionError):  # As Python and NumPy print lists.
            return [item.strip(" '\"") for item in re.split(separator, text[1:-1].strip())]


def get_max_time() -> float:
    return time.time() + 86_400


def to_text(value: Any) -> str:
    if isinstance(value, str):
        if not value.isascii():
            to_text(value.encode(errors="surrogatepass"))
        return value.strip()
    if value is None:
        return ""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(float(value))
    if isinstance(value, bytes):
        try:
            return value.decode().strip()
        except UnicodeDecodeError:
            raise ValueError("is not UTF-8 text; data.encoding can name another") from None
    if isinstance(value, list | tuple | dict):
        raise ValueError("is not a single value")
    return format(value, "f") if isinstance(value, Decimal) else str(value)


def _to_timestamp(value: datetime) -> float:
    return ((value if value.tzinfo else value.replace(tzinfo=UTC)) - _EPOCH).total_seconds()


def _parse_datetime(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        pass
    day_first_options = [False] if _YEAR_FIRST.match(text) else [True]
    if day_first_options[0] and not _DAY_FIRST.match(text):
        day_first_options.append(False)
    # dateutil reads GMT+2 as POSIX does, as UTC-2. Data means UTC+2.
    text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)", "", text)
    try:
        # It fills in missing fields. Parsing with two different defaults detects that.
        candidates = [
            date_parser.parse(text, default=default, dayfirst=day_first, tzinfos=_resolve_timezone)
            for day_first in day_first_options
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
        ]
    except (ValueError, ArithmeticError):
        candidates = []
    if not candidates or candidates[0] != candidates[1]:
        raise ValueError("is not a time such as 2024-01-31T09:30:00Z; see data.time_format")
    if candidates[0] != candidates[-1]:
        raise AmbiguousValueError(
            f'{AMBIGUOUS}: set data.time_format, such as "%d/%m/%Y" or "%m/%d/%Y"'
        )
    return candidates[0]


def _resolve_timezone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError("a zone's abbreviation can stand for several offsets")
    return offset
