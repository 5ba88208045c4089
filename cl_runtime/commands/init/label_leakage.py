"""Measure a column's association with the label, to detect label leakage."""

import numpy as np
from numpy.typing import NDArray

from cl_runtime.commands.init.column_profile import ColumnProfile, Floats
from cl_runtime.tasks.metrics import compute_auc

Codes = NDArray[np.intp]
_BINS = 64
_MIN_ROWS = 30


def leaks_label(column: ColumnProfile, label: ColumnProfile) -> bool:
    """Return whether `column` almost determines `label`, or the reverse."""
    labelled = _get_labelled_mask(label)
    if labelled.sum() < _MIN_ROWS:
        return False
    column_codes, label_codes = _discretize(column, labelled), _discretize(label, labelled)
    if (
        max(
            _compute_agreement(column_codes, label_codes),
            _compute_agreement(label_codes, column_codes),
        )
        >= 0.95
    ):
        return True
    if column.numbers is None or label.numbers is None:
        return False
    labelled &= np.isfinite(column.numbers)
    x, y = _compute_ranks(column.numbers[labelled]), _compute_ranks(label.numbers[labelled])
    if len(x) < _MIN_ROWS or not (x.std() and y.std()):
        return False
    for score, classes in (x, y), (y, x):
        is_positive = classes == classes.max()
        if len(np.unique(classes)) == 2 and min(is_positive.sum(), (~is_positive).sum()) >= 5:
            return abs((compute_auc(score, is_positive * 1.0, np.ones(len(x))) or 0) - 0.5) >= 0.497
    return bool(abs(np.corrcoef(x, y)[0, 1]) >= 0.99)


def compute_relevance(column: ColumnProfile, label: ColumnProfile) -> float:
    labelled = _get_labelled_mask(label)
    return _compute_agreement(_discretize(column, labelled), _discretize(label, labelled, bins=4))


def _compute_agreement(groups: Codes, values: Codes) -> float:
    """Return the chance-corrected probability that two rows of one group have the same value.

    >>> _compute_agreement(np.array([0, 0, 1, 1, 2, 2]), np.array([0, 0, 1, 1, 0, 0]))
    1.0
    """
    width, sizes = values.max() + 1, np.bincount(groups)
    cells, counts = np.unique(groups * width + values, return_counts=True)
    agreement = (counts * (counts - 1) / np.maximum(sizes[cells // width] - 1, 1)).sum() / len(
        values
    )
    chance = ((np.bincount(values) / len(values)) ** 2).sum()
    return float((agreement - chance) / (1 - chance)) if chance < 1 else 0.0


def _get_labelled_mask(label: ColumnProfile) -> NDArray[np.bool_]:
    return np.array(label.text.is_valid()) if label.numbers is None else np.isfinite(label.numbers)


def _discretize(column: ColumnProfile, rows: NDArray[np.bool_], bins: int = _BINS) -> Codes:
    """Discretize `column`. Missing values get a code, since missingness can leak the label."""
    if column.numbers is None:
        encoded = column.text.filter(rows).combine_chunks().fill_null("").dictionary_encode()
        return np.asarray(encoded.indices, np.intp)
    values = column.numbers[rows]
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) <= bins:
        return codes
    return np.where(np.isnan(values), bins, _compute_ranks(values) * bins // len(values)).astype(
        np.intp
    )


def _compute_ranks(values: Floats) -> Floats:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts + 1) / 2)[inverse], np.float64)
