"""Applies new labels and default labels to rows. The label with the latest time takes effect."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.config.sections.feedback import FeedbackConfig
from cl_runtime.data.parsing.values import ValueParser
from cl_runtime.data.rows import CENSORED, EVENT_TIME, LABEL, LABEL_TIME
from cl_runtime.features.examples import to_float_array

CONFIRMED = "join:confirmed"
"""The time of the row's latest label. A duplicate label advances it, but not LABEL_TIME."""


def apply_labels(
    rows: pa.Table, labels: pa.Table, row_indices: NDArray[np.intp], counts: Counter[str]
) -> tuple[pa.Table, NDArray[np.bool_]]:
    """The updated rows, and a mask of the changed ones. `row_indices` gives each label's row."""
    censored = to_bool_array(rows[CENSORED]).copy()
    censored[row_indices[to_bool_array(labels[CENSORED])]] = True
    has_value, times = to_bool_array(labels[LABEL].is_valid()), to_float_array(labels[LABEL_TIME])
    current = np.flatnonzero(has_value & ~(times < to_float_array(rows[CONFIRMED])[row_indices]))
    current = current[np.lexsort((times[current], row_indices[current]))]
    row_indices, times = row_indices[current], times[current]

    # The rows' own labels, then the new ones, row by row in the order of their times.
    values = pa.chunked_array([*rows[LABEL].chunks, *labels[LABEL].take(current).chunks])
    new_indices = len(rows) + np.arange(len(current))
    previous = values.take(
        np.where(np.diff(row_indices, prepend=-1) > 0, row_indices, new_indices - 1)
    )
    first_count = int(previous.null_count)
    corrected_count = int(to_bool_array(pc.not_equal(previous, values.take(new_indices))).sum())
    counts["labels.joined"] += first_count + int((~has_value).sum())
    counts["labels.corrected"] += corrected_count
    counts["labels.duplicate"] += int(has_value.sum()) - first_count - corrected_count

    is_last = np.diff(row_indices, append=len(rows)) > 0
    value_indices, confirmed = np.arange(len(rows)), to_float_array(rows[CONFIRMED]).copy()
    value_indices[row_indices[is_last]] = new_indices[is_last]
    confirmed[row_indices[is_last]] = times[is_last]
    label = values.take(value_indices)
    changed = to_bool_array(label.is_valid()) & ~to_bool_array(pc.equal(label, rows[LABEL]))
    label_time = pc.if_else(changed, confirmed, rows[LABEL_TIME])
    changes = {LABEL: label, LABEL_TIME: label_time, CONFIRMED: confirmed, CENSORED: censored}
    return set_columns(rows, changes), changed


def apply_default_label(rows: pa.Table, feedback: FeedbackConfig, now: float = np.inf) -> pa.Table:
    """Fill missing labels with `feedback.default`, as of the window's end, at most `now`."""
    if (default := feedback.default) is None:
        return rows
    value = (
        ValueParser().parse_category(default) if rows[LABEL].type == "string" else float(default)
    )
    label = pc.if_else(
        to_bool_array(rows[LABEL].is_null()) & ~to_bool_array(rows[CENSORED]), value, rows[LABEL]
    )
    # Both classes get the same delay: positives dated by their arrival would bias the rates.
    window_end = np.fmax(
        to_float_array(rows[EVENT_TIME]) + feedback.window, to_float_array(rows[LABEL_TIME])
    )
    label_time = pa.array(np.minimum(window_end, now), from_pandas=True)
    return set_columns(rows, {LABEL: label, LABEL_TIME: label_time})


def set_columns(rows: pa.Table, new_columns: Mapping[str, Any]) -> pa.Table:
    """The table with these columns set or added."""
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | dict(new_columns))


def to_bool_array(column: pa.ChunkedArray) -> NDArray[np.bool_]:
    """A boolean column as an array, with False for null."""
    return np.asarray(column.fill_null(False) if column.null_count else column, bool)
