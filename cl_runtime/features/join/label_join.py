"""The label join: served rows wait in a pool until their label arrives or their window closes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.rows import (
    CENSORED,
    CORRECTION,
    EVENT_TIME,
    LABEL,
    LABEL_TIME,
    QUARANTINED,
    WEIGHT,
)
from cl_runtime.features.examples import to_float_array
from cl_runtime.features.hashing import mix_bits
from cl_runtime.features.join.label_reader import (
    HAS_RECEIPT_TIME,
    KEY,
    compute_join_keys,
    get_label_schema,
)
from cl_runtime.features.join.label_updates import (
    CONFIRMED,
    apply_default_label,
    apply_labels,
    set_columns,
    to_bool_array,
)
from cl_runtime.features.join.row_pool import ABSENT, RowPool, Serials
from cl_runtime.features.join.window_clock import WindowClock

IDENTITY = "join:id"
DUE = "join:due"
"""The expiry time by the window clock."""
WALL_DUE = "join:wall_due"
"""The latest expiry time by the wall clock, regardless of the event time."""
RELEASED = "join:released"
MAX_CLOSED_ROWS = 65_536
"""The maximum number of rows that one call of `close_windows` removes per pool and clock."""

LabelCheck = Callable[[pa.Table], NDArray[np.bool_]]


@dataclass
class JoinResult:
    """The output of one step of the label join."""

    released: list[pa.Table] = field(default_factory=list)
    """For training."""
    events: pa.Table | None = None
    labels: list[pa.Table] = field(default_factory=list)
    """For live features. A negative weight retracts a label."""
    counts: Counter[str] = field(default_factory=Counter)

    def add_count(self, name: str, mask_or_count: NDArray[np.bool_] | int) -> None:
        self.counts[name] += int(np.sum(mask_or_count))


class LabelJoin:
    """Matches labels to served rows by id or `feedback.key`, within `feedback.window`."""

    def __init__(
        self, config: ModelConfig, served_schema: pa.Schema, check_labels: LabelCheck
    ) -> None:
        self.clock = WindowClock()
        self._feedback, self._check_labels = config.feedback, check_labels
        self._has_event_time = config.data.event_time is not None
        self._key = KEY if config.feedback.key else IDENTITY

        deadlines = [(DUE, pa.float64()), (WALL_DUE, pa.float64())]
        closed_schema = pa.schema([(IDENTITY, pa.uint64()), *deadlines])
        flags = [(QUARANTINED, pa.bool_()), (RELEASED, pa.bool_())]
        indexes: dict[str, str | None] = dict.fromkeys(closed_schema.names)
        self._rows = RowPool(
            pa.schema(
                [
                    *served_schema,
                    *closed_schema,
                    (KEY, pa.uint64()),
                    (CONFIRMED, pa.float64()),
                    *flags,
                ]
            ),
            indexes | ({KEY: EVENT_TIME} if config.feedback.key else {}),
        )
        self._labels = RowPool(
            get_label_schema(config).append(pa.field(WALL_DUE, pa.float64())),
            {KEY: None, WALL_DUE: None},
        )
        self._closed = RowPool(closed_schema, indexes)
        self.pools = {"rows": self._rows, "labels": self._labels, "closed": self._closed}

    def add(self, rows: Sequence[pa.Table], labels: Sequence[pa.Table], now: float) -> JoinResult:
        """Add batches of served rows and of labels, each in arrival order."""
        result, watermark = JoinResult(), self.clock.watermark
        for batch in rows:
            self.clock.observe(to_float_array(batch[EVENT_TIME]), now)
        for batch in labels:
            self.clock.observe(
                to_float_array(batch[LABEL_TIME])[~to_bool_array(batch[HAS_RECEIPT_TIME])], now
            )
        if rows:
            result.events = self._add_rows(pa.concat_tables(rows), watermark, now, result)
            self._join_early_labels(result.events[self._key].to_numpy(), now, result)
        if labels:
            self._join_new_labels(pa.concat_tables(labels), now, result)
        return result

    def has_expired_windows(self, now: float) -> bool:
        """Whether `close_windows` would remove anything, if no input is waiting."""
        bounds = {DUE: self.clock.get_time(now, is_idle=True), WALL_DUE: now}
        return bool(len(self._labels.find_due(WALL_DUE, now, 1))) or any(
            len(pool.find_due(column, bound, 1))
            for pool in (self._rows, self._closed)
            for column, bound in bounds.items()
        )

    def close_windows(self, now: float, is_idle: bool, result: JoinResult) -> bool:
        """Close expired windows, and return whether more remain. `is_idle`: no input waits."""
        max_removed = 0
        bounds = {DUE: self.clock.get_time(now, is_idle), WALL_DUE: now if is_idle else -np.inf}
        for column, bound in bounds.items():
            if len(due := self._rows.find_due(column, bound, MAX_CLOSED_ROWS)):
                self._close_rows(self._rows.pop(due), now, result)
            self._closed.remove(expired := self._closed.find_due(column, bound, MAX_CLOSED_ROWS))
            max_removed = max(max_removed, len(due), len(expired))
        if len(due := self._labels.find_due(WALL_DUE, bounds[WALL_DUE], MAX_CLOSED_ROWS)):
            self._labels.remove(due)
            result.counts.update({"labels.waiting": -len(due), "labels.unmatched": len(due)})
        return max(max_removed, len(due)) == MAX_CLOSED_ROWS

    def _add_rows(
        self, rows: pa.Table, watermark: float, now: float, result: JoinResult
    ) -> pa.Table:
        ids, window = compute_join_keys(rows, ()), self._feedback.window
        is_new = np.zeros(len(ids), bool)
        is_new[np.unique(ids, return_index=True)[1]] = True
        for pool in (self._rows, self._closed):
            is_new &= pool.find(IDENTITY, ids) == ABSENT
        result.add_count("served.logged", len(ids))
        result.add_count("served.duplicate", ~is_new)
        result.add_count("served.waiting", is_new)
        rows, ids = (rows, ids) if is_new.all() else (rows.filter(is_new), ids[is_new])
        # Ties are broken by the id's hash, so that a partial close is an unbiased sample.
        due, tiebreak = to_float_array(rows[EVENT_TIME]) + window, _to_unit_interval(ids) / 1000
        rows = set_columns(
            rows,
            {
                IDENTITY: ids,
                KEY: compute_join_keys(rows, self._feedback.key) if self._feedback.key else ids,
                DUE: np.where(due < watermark, watermark + window, due) + tiebreak,
                WALL_DUE: now + window + tiebreak,
                LABEL: pa.nulls(len(rows), rows[LABEL].type),
                LABEL_TIME: pa.nulls(len(rows), pa.float64()),
                CONFIRMED: np.full(len(rows), np.nan),
                QUARANTINED: np.zeros(len(rows), bool),
                RELEASED: np.zeros(len(rows), bool),
            },
        )
        self._rows.add(rows)
        return rows

    def _join_early_labels(self, keys: NDArray[np.uint64], now: float, result: JoinResult) -> None:
        if len(waiting := np.unique(self._labels.find_all(KEY, keys)[1])):
            labels = self._labels.take(waiting)
            found = (targets := self._find_target_rows(labels)) != ABSENT
            self._labels.remove(waiting[found])
            result.add_count("labels.early", found)
            result.add_count("labels.waiting", -int(found.sum()))
            self._apply_labels(labels.filter(found), targets[found], now, result)

    def _join_new_labels(self, labels: pa.Table, now: float, result: JoinResult) -> None:
        result.add_count("labels.received", len(labels))
        found = (targets := self._find_target_rows(labels)) != ABSENT
        if not found.all():
            unmatched = labels.filter(~found)
            late = self._closed.find(IDENTITY, unmatched[KEY].to_numpy()) != ABSENT
            late &= not self._feedback.key
            result.add_count("labels.late", late)
            result.add_count("labels.waiting", ~late)
            due = np.full(len(unmatched), now + self._feedback.early)
            self._labels.add(set_columns(unmatched, {WALL_DUE: due}).filter(~late))
            labels = labels.filter(found)
        self._apply_labels(labels, targets[found], now, result)

    def _find_target_rows(self, labels: pa.Table) -> Serials:
        if self._feedback.key:
            return self._rows.find_latest(
                KEY, labels[KEY].to_numpy(), to_float_array(labels[LABEL_TIME])
            )
        return self._rows.find(IDENTITY, labels[KEY].to_numpy())

    def _apply_labels(
        self, labels: pa.Table, targets: Serials, now: float, result: JoinResult
    ) -> None:
        if not len(labels):
            return
        serials, row_indices = np.unique(targets, return_inverse=True)
        before, window = self._rows.pop(serials), self._feedback.window
        event_times = to_float_array(before[EVENT_TIME])[row_indices]
        times = to_float_array(labels[LABEL_TIME])
        has_receipt_time = to_bool_array(labels[HAS_RECEIPT_TIME])
        if self._has_event_time:
            # A row that arrived after its window ended is a replay: ignore the receipt time.
            is_replayed = (
                to_float_array(before[WALL_DUE])[row_indices] - window > event_times + window
            )
            clock = np.minimum(self.clock.get_time(now, is_idle=False), event_times + window)
            times = np.where(has_receipt_time & is_replayed, clock, times)
        times = np.where(
            has_receipt_time, np.fmax(times, to_float_array(before[CONFIRMED])[row_indices]), times
        )
        late = times > event_times + window
        result.add_count("labels.late", late)
        labels = set_columns(labels, {LABEL_TIME: np.maximum(times, event_times)}).filter(~late)
        after, changed = apply_labels(before, labels, row_indices[~late], result.counts)
        if changed.any() and self._feedback.default is None:
            after = self._publish_labels(before, after, changed, result)
        self._rows.add(after)

    def _publish_labels(
        self, before: pa.Table, after: pa.Table, changed: NDArray[np.bool_], result: JoinResult
    ) -> pa.Table:
        """Pass new labels to live features and, unless `feedback.hold` is set, to training."""
        if (corrected := changed & to_bool_array(before[LABEL].is_valid())).any():
            old = before.filter(corrected)
            result.labels.append(set_columns(old, {WEIGHT: pc.negate(old[WEIGHT])}))
        order = np.flatnonzero(changed)
        order = order[to_float_array(after[LABEL_TIME])[order].argsort(kind="stable")]
        changed_rows = self._flag_quarantined(after.take(order), result)
        quarantined = to_bool_array(after[QUARANTINED]).copy()
        quarantined[order] = to_bool_array(changed_rows[QUARANTINED])
        released = to_bool_array(after[RELEASED])
        if not self._feedback.hold:
            self._release_rows(changed_rows, np.zeros(len(changed_rows), bool), result)
            released = released | changed
        return set_columns(after, {QUARANTINED: quarantined, RELEASED: released})

    def _flag_quarantined(self, rows: pa.Table, result: JoinResult) -> pa.Table:
        result.labels.append(rows := set_columns(rows, {QUARANTINED: self._check_labels(rows)}))
        return rows

    def _close_rows(self, rows: pa.Table, now: float, result: JoinResult) -> None:
        window = self._feedback.window
        self._closed.add(
            set_columns(rows, {c: to_float_array(rows[c]) + window for c in (DUE, WALL_DUE)})
        )
        if not len(rows := rows.filter(~to_bool_array(rows[RELEASED]))):
            return
        defaulted = np.zeros(len(rows), bool)
        if self._feedback.default is not None:
            defaulted = to_bool_array(rows[LABEL].is_null()) & ~to_bool_array(rows[CENSORED])
            rows = self._flag_quarantined(apply_default_label(rows, self._feedback, now), result)
        self._release_rows(rows, defaulted, result)

    def _release_rows(
        self, rows: pa.Table, defaulted: NDArray[np.bool_], result: JoinResult
    ) -> None:
        keep, is_first = np.ones(len(rows), bool), ~to_bool_array(rows[RELEASED])
        changes: dict[str, Any] = {CORRECTION: ~is_first}
        if (keep_fraction := self._feedback.keep_negatives) < 1:
            negative = to_float_array(rows[LABEL]) == 0
            keep = ~negative | (
                _to_unit_interval(mix_bits(rows[IDENTITY].to_numpy())) < keep_fraction
            )
            changes[WEIGHT] = to_float_array(rows[WEIGHT]) / np.where(negative, keep_fraction, 1)
        labelled, censored = to_bool_array(rows[LABEL].is_valid()), to_bool_array(rows[CENSORED])
        result.add_count("served.waiting", -int(is_first.sum()))
        result.add_count("served.sampled_out", is_first & ~keep)
        result.add_count("served.defaulted", defaulted & keep)
        result.add_count("served.labelled", is_first & keep & labelled & ~defaulted)
        result.add_count("served.censored", ~labelled & censored)
        result.add_count("served.unlabelled", ~labelled & ~censored)
        rows = set_columns(rows, changes)
        result.released.append(rows if keep.all() else rows.filter(keep))


def _to_unit_interval(hashes: NDArray[np.uint64]) -> NDArray[np.float64]:
    return (hashes >> np.uint64(11)) / float(1 << 53)
