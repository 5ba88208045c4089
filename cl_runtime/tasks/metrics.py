"""Ranking metrics, which are not means over rows."""

import numpy as np

from cl_runtime.config.sections.gate import MetricGuard
from cl_runtime.tasks.base import Floats


def describe_metric(metric: MetricGuard) -> str:
    return {
        "recall": f"recall at a false-positive rate of {metric.false_positive_rate:g}",
        "flag_rate": f"the flag rate at {metric.threshold:g}",
        "ndcg": f"NDCG@{metric.k} by {metric.group}",
    }[metric.kind]


def find_recalled(predicted: Floats, label: Floats, weight: Floats, rate: float) -> Floats:
    """For each positive, whether it outscores all but `rate` of the negatives.

    >>> find_recalled(np.array([0.1, 0.4, 0.3, 0.9]), np.array([0, 0, 1, 1]), np.ones(4), 0.01)
    array([0., 1.])
    """
    negative = label < 0.5
    threshold = np.quantile(
        predicted[negative], 1 - rate, weights=weight[negative], method="inverted_cdf"
    )
    return (predicted[~negative] > threshold).astype(float)


def compute_ndcg(predicted: Floats, label: Floats, groups: np.ndarray, k: int) -> Floats:
    """For each group with a relevant row. Ties are ranked worst first.

    >>> groups = np.array(["a", "a", "b"])
    >>> compute_ndcg(np.array([0.2, 0.8, 0.5]), np.array([1.0, 0, 0]), groups, 10)
    array([0.63092975])
    """
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    gain, ordered = label.clip(0), np.sort(group)
    rank = np.arange(len(group)) - (sizes.cumsum() - sizes)[ordered]
    discount = (rank < k) / np.log2(rank + 2)
    dcg, ideal_dcg = (
        np.bincount(ordered, gain[np.lexsort((gain, -score, group))] * discount)
        for score in (predicted, gain)
    )
    return dcg[ideal_dcg > 0] / ideal_dcg[ideal_dcg > 0]


def compute_auc(predicted: Floats, label: Floats, weight: Floats) -> float | None:
    """The chance that a positive outscores a negative, or None without both. A tie counts half.

    >>> compute_auc(np.array([0.1, 0.4, 0.4, 0.9]), np.array([0, 0, 1, 1]), np.ones(4))
    0.875
    """
    rank = np.unique(predicted, return_inverse=True)[1]
    positives, negatives = (np.bincount(rank, weight * (label == value)) for value in (1, 0))
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None
