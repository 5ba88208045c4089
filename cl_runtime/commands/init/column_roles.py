"""Assign each sampled column a role in the config, or a reason to exclude it."""

import logging
import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.commands.init.column_profile import ColumnProfile, Floats
from cl_runtime.commands.init.label_leakage import compute_relevance, leaks_label
from cl_runtime.config.base import parse_duration
from cl_runtime.config.sections.data import LabelConfig
from cl_runtime.data import rows
from cl_runtime.data.sources.files.source import AmbiguousDataError
from cl_runtime.data.sources.sample import SourceSample
from cl_runtime.errors import DataError
from cl_runtime.features.examples import to_float_array
from cl_runtime.tasks.detection import detect_label_config

logger = logging.getLogger(__name__)

_MAX_CATEGORIES = 32
"""Integer columns with at most this many distinct values are also categorical."""
_EVENT_WORDS = {"event", "time", "timestamp", "datetime", "created", "ts"}
_HALF_LIFE_CHOICES = ["1m", "10m", "1h", "6h", "1d", "7d", "14d", "30d", "90d", "365d"]


class ColumnRoles:
    """Infers the `data`, `label` and `features` sections from a sample."""

    def __init__(
        self, sample: SourceSample, task: str | None, positive: str | None, time_format: str | None
    ) -> None:
        self._sample = sample
        self.excluded: dict[str, str] = {}
        self.data: dict[str, Any] = {"time_format": time_format}
        self.features: dict[str, Any] = defaultdict(list)
        self._label, self._unassigned = self._read_text()
        self.row_count = len(self._label.text)
        self.label = self._choose_task(task, positive)
        self.excluded |= {column.name: "is constant" for column in self._pop_columns("constant")}
        if unread := self._pop_columns("empty", "list"):
            self._read_lists([column.name for column in unread])
        event = self._choose_times()
        self._read_numbers()
        self._choose_id()
        texts = self._pop_columns("text")
        keys = [column for column in self._unassigned if self._assign_feature(column)]
        if texts and not self.features:
            self.features["text"] = [column.name for column in texts]
            return
        for column in texts:
            self.excluded[column.name] = "is text: features.text reads it with a pretrained encoder"
        self._choose_live(keys, event)

    def _read_text(self) -> tuple[ColumnProfile, list[ColumnProfile]]:
        sample, names = self._sample, []
        for name, count in Counter(sample.columns).items():
            if count > 1 and name.strip():
                self.excluded[name] = "is the name of several columns"
            elif name.strip() and name != sample.label:
                names.append(name)
        table = sample.read(categorical=tuple(names))
        columns = [ColumnProfile(name, table[rows.get_category_name(name)]) for name in names]
        label, errors = (
            ColumnProfile(sample.label, table[rows.LABEL]),
            table[rows.ERROR].drop_null(),
        )
        encoding_errors = errors.filter(pc.match_substring(errors, "is not UTF-8")).to_pylist()
        prefixes = tuple(f"{c.name}: " for c in (label, *columns) if c.distinct_count)
        if "\ufffd" in "".join(names) or any(
            e.startswith((*prefixes, "record")) for e in encoding_errors
        ):
            raise DataError(f"{sample.location} is not UTF-8 text: give --encoding, as cp1252")
        return label, columns

    def _choose_task(self, task: str | None, positive: str | None) -> LabelConfig:
        label = self._label
        counts = Counter(label.non_missing.to_pylist())
        config, accepts_any_text = detect_label_config(
            label.name, counts, label.kind == "number", task, positive, self._sample.location
        )
        if accepts_any_text:
            raw_values = label.text.drop_null().unique().to_pylist()
            self.data["missing"] = sorted({*raw_values} - {*counts})
        return config

    def _read_lists(self, names: list[str]) -> None:
        """Read these columns again as lists, since a list read as a category is null."""
        table = self._sample.read(id_lists=tuple(names))
        errors = table[rows.ERROR].drop_null().to_pylist()
        has_errors = any(error.startswith(tuple(f"{name}: " for name in names)) for error in errors)
        for name in names:
            lists = table[rows.get_id_list_name(name)].drop_null()
            items = ColumnProfile(name, pc.list_flatten(lists))
            lengths = pc.list_value_length(lists).unique().to_pylist()
            if not items.distinct_count:
                self.excluded[name] = "is empty" + ", or holds bytes or nested values" * has_errors
            elif len(lengths) == 1 and items.kind == "number":
                self.features.setdefault("vectors", {})[name] = lengths[0]
            else:
                self.features["id_lists"].append(name)

    def _choose_times(self) -> ColumnProfile | None:
        times, given_format = self._pop_columns("time"), self.data["time_format"]
        parsed_times: dict[str, Floats] = {}
        for column in times:
            self.excluded[column.name] = "is a time"
            data = {"event_time": column.name, "time_format": given_format or column.time_format}
            try:
                column.numbers = parsed_times[column.name] = to_float_array(
                    self._read(data)[rows.EVENT_TIME]
                )
            except DataError:  # It is ambiguous, which matters only for the likeliest event time.
                if column is max(times, key=lambda c: ("event" in c.name_words, c.distinct_count)):
                    raise
        times = [column for column in times if column.name in parsed_times]
        complete = [
            c
            for c in times
            if len(c.non_missing) >= 0.98 * self.row_count and "label" not in c.name_words
        ]
        events = [c for c in complete if c.monotonicity > 0.9 or _has_event_time_name(c)]
        if not events:
            return None
        max_distinct = max(column.distinct_count for column in events)
        events.sort(key=lambda column: np.nanmedian(parsed_times[column.name]))
        event = max(
            events,
            key=lambda c: (
                "event" in c.name_words,
                c.monotonicity > 0.9,
                2 * c.distinct_count > max_distinct,
            ),
        )
        self.data |= {"event_time": event.name, "time_format": given_format or event.time_format}
        for column in sorted(times, key=lambda c: "label" not in c.name_words):
            delays = parsed_times[column.name] - parsed_times[event.name]
            min_delayed_rows = (
                0 if "label" in column.name_words else 0.9 * len(self._label.non_missing)
            )
            follows_event = np.sum(delays > 0) > max(min_delayed_rows, 99 * np.sum(delays < 0))
            if follows_event and (given_format or column.time_format == event.time_format):
                self.data.setdefault("label_time", column.name)
        for key in "event_time", "label_time":
            self.excluded.pop(self.data.get(key, ""), None)
        return event

    def _read_numbers(self) -> None:
        numeric = [column for column in self._unassigned if column.kind == "number"]
        table = self._read(self.data, self.label, numeric=tuple(c.name for c in numeric))
        for column in numeric:
            column.numbers = to_float_array(table[rows.get_numeric_name(column.name)])
        if pa.types.is_floating(table[rows.LABEL].type):
            self._label.numbers = to_float_array(table[rows.LABEL])
        if len(errors := table[rows.ERROR].drop_null()) > self.row_count / 2:
            raise DataError(f"{self._sample.location}: most rows are rejected: {errors[0]}")
        if len(errors):
            logger.warning("%d sampled rows are rejected. The first: %s", len(errors), errors[0])

    def _read(
        self, data: dict[str, Any], label: LabelConfig | None = None, **kinds: Any
    ) -> pa.Table:
        """Read the sample, replacing config keys with CLI options in ambiguity errors."""
        try:
            return self._sample.read(
                label, data | {"missing": (*data.get("missing", ()),)}, **kinds
            )
        except AmbiguousDataError as error:
            text = str(error).replace("set data.time_format", "give --time-format")
            raise DataError(text.replace("set data.decimal to", "give --decimal")) from None

    def _choose_id(self) -> None:
        unique = [
            c
            for c in self._unassigned
            if c.distinct_count == len(c.non_missing) >= 0.98 * self.row_count
        ]
        if named := sorted((c for c in unique if c.is_key), key=lambda c: len(c.name_words)):
            self.data["id"] = named[0].name
            self._unassigned = [column for column in self._unassigned if column is not named[0]]

    def _assign_feature(self, column: ColumnProfile) -> bool:
        """Add `column` as a feature, or exclude it. Returns whether it can key live features."""
        numeric, distinct_fraction = (
            column.kind == "number",
            column.distinct_count / len(column.non_missing),
        )
        if leaks_label(column, self._label):
            reason = "gives the label away: add it only if it is known at prediction time"
        elif numeric and column.distinct_count > _MAX_CATEGORIES and column.monotonicity >= 0.99:
            reason = "follows the order of the rows, like an id or a clock"
        elif not numeric and column.distinct_count > _MAX_CATEGORIES and column.has_units:
            reason = "has a unit or currency beside its numbers: take that out to use it"
        elif not numeric and distinct_fraction > 0.9 and column.distinct_count > 20:
            reason = "looks like an id: nearly every row has its own value"
        else:
            is_low_cardinality = column.is_integer and 2 < column.distinct_count <= min(
                _MAX_CATEGORIES, self.row_count / 10
            )
            if numeric:
                self.features["numeric"].append(column.name)
            if is_low_cardinality or not numeric:
                self.features["categorical"].append(column.name)
            return (is_low_cardinality or not numeric) and distinct_fraction <= 0.1
        self.excluded[column.name] = reason
        return False

    def _choose_live(self, keys: list[ColumnProfile], event: ColumnProfile | None) -> None:
        if not self.features:
            reasons = "; ".join(f"{name!r} {reason}" for name, reason in self.excluded.items())
            raise DataError(f"no column can be a feature: {reasons or 'there is only the label'}")
        half_lives: list[Any] = [1, 30, 1000]
        if event and event.numbers is not None:
            gaps = np.sort(np.diff(np.sort(event.numbers[np.isfinite(event.numbers)])))
            gap = max(gaps[: len(gaps) - len(gaps) // 2000].mean(), 1e-3)
            nearest = (_round_half_life(gap * count) for count in (1, 30, 300, 5000))
            half_lives = list(dict.fromkeys(nearest))
        keys.sort(key=lambda column: -compute_relevance(column, self._label))
        keys.sort(
            key=lambda column: (
                column.distinct_count > self.row_count / 50,
                column.kind == "number",
            )
        )
        self.features["live"] = {"by": [c.name for c in keys[:3]], "half_lives": half_lives}

    def _pop_columns(self, *kinds: str) -> list[ColumnProfile]:
        taken = [column for column in self._unassigned if column.kind in kinds]
        self._unassigned = [column for column in self._unassigned if column.kind not in kinds]
        return taken


def _has_event_time_name(column: ColumnProfile) -> bool:
    """Return whether the name suggests an event time: `date` does, `birth_date` does not."""
    return bool(column.name_words & _EVENT_WORDS) or column.name_words in ({"date"}, {"day"})


def _round_half_life(duration: float) -> str:
    return min(_HALF_LIFE_CHOICES, key=lambda step: abs(math.log(parse_duration(step) / duration)))
