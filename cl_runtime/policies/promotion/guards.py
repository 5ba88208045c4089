"""Further checks on a winning challenger. Guards only block, so `gate.error_level` still holds."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.gate import GuardsConfig, MetricGuard
from cl_runtime.policies.promotion.records import Evidence, PairedLossStatistics, VersionHealth
from cl_runtime.policies.promotion.scores import Scores
from cl_runtime.tasks import Task, get_task, metrics
from cl_runtime.tasks.base import Floats
from cl_runtime.tasks.classification import MIN_PROBABILITY

MAX_GROUPS = 32
"""How many of the most frequent classes, and values of each slice, are tracked."""
_SIGNIFICANCE = 3.0
"""Standard errors."""
_MIN_COUNT = 10
_CLASS_LOSS_FLOOR = 0.5
"""The minimum baseline loss per row of a class. Without it, any increase from near zero blocks."""
_SLOW_CALL_TOLERANCE = 0.1

GroupSums = Iterator[tuple[str, int, float, float, float]]
"""A group's name, then the fields of its `PairedLossStatistics`."""


def update_guard_statistics(
    evidence: Evidence, scores: Scores, pair: tuple[int, int], weight: Floats, config: ModelConfig
) -> Evidence:
    """Add a round to the guard statistics of `pair`, which is (version, champion)."""
    evidence, version, task = evidence.model_copy(), pair[0], get_task(config)
    if not _is_in_range(scores.predictions[version], task):
        evidence.guard_failure = "it gave predictions that are not finite or out of range"
    reference = scores.reference
    if (
        not evidence.is_reference_checked
        and reference
        and set(pair) <= reference.predictions.keys()
    ):
        evidence.is_reference_checked = True
        evidence.guard_failure = evidence.guard_failure or _check_reference_set(
            reference, pair, task, config.guards
        )
    counted = weight > 0
    if evidence.guard_failure or not counted.any():
        return evidence
    if task.min_positives:
        positives = int(np.count_nonzero(scores.label[counted]))
        evidence.positive_count += positives
        evidence.negative_count += int(np.count_nonzero(counted)) - positives
    if config.guards.classes:
        _add_statistics(evidence, "class ", _sum_by_class(scores, pair, weight, task))
    for column in config.guards.slices:
        _add_statistics(
            evidence, f"slice {column}=", _sum_by_slice(scores, pair, weight, column, task)
        )
    for metric in config.guards.metrics:
        _add_statistics(evidence, "metric ", _sum_by_metric(scores, pair, weight, metric))
    return evidence


def find_missing_evidence(evidence: Evidence, config: ModelConfig) -> str | None:
    """Describe the label count that is still too low for the guards to pass, if any."""
    required_count = get_task(config).min_positives
    for name, count in (
        ("positives", evidence.positive_count),
        ("negatives", evidence.negative_count),
    ):
        if count < required_count:
            return f"{name}: {count} of {required_count}"
    return None


def find_degradation(evidence: Evidence, guards: GuardsConfig) -> str | None:
    """Describe the first class, slice or metric that is significantly worse than `tolerance`."""
    for name, statistics in evidence.guard_statistics.items():
        standard_error = math.sqrt(
            max(
                statistics.squared_degradation_sum
                - statistics.degradation_sum**2 / statistics.count,
                0,
            )
        )
        excess = statistics.degradation_sum - guards.tolerance * statistics.baseline_sum
        if statistics.count >= _MIN_COUNT and excess > _SIGNIFICANCE * standard_error:
            suffix = (
                f" by {statistics.degradation_sum / statistics.baseline_sum:.0%}"
                if statistics.baseline_sum
                else ""
            )
            return f"{name.removeprefix('metric ')} is worse{suffix}"
    return None


def check_error_rate(own: VersionHealth, other: VersionHealth, guards: GuardsConfig) -> str | None:
    """Describe the errors of `own` if their rate significantly exceeds that of `other`."""
    if _exceeds_rate(
        own.errors, own.calls, other.errors / max(other.calls, 1) + guards.max_error_rate
    ):
        return f"{own.errors} of {own.calls} calls failed"
    return None


def check_latency(own: VersionHealth, other: VersionHealth, guards: GuardsConfig) -> str | None:
    """Describe slow calls likewise. An overloaded replica slows both versions, so neither fails."""
    if _exceeds_rate(own.slow, own.calls, other.slow / max(other.calls, 1) + _SLOW_CALL_TOLERANCE):
        return f"{own.slow} of {own.calls} calls took over {guards.latency * 1000:g} ms"
    return None


def _exceeds_rate(count: int, calls: int, rate: float) -> bool:
    return count > calls * rate + _SIGNIFICANCE * math.sqrt(calls * rate * max(1 - rate, 0))


def _is_in_range(predicted: Floats, task: Task) -> bool:
    low, high = task.prediction_range
    return bool(low <= predicted.min() and predicted.max() <= high)


def _check_reference_set(
    reference: Scores, pair: tuple[int, int], task: Task, guards: GuardsConfig
) -> str | None:
    """Check the predictions on the reference set. The loss check is optional, since drift raises
    it."""
    if not len(reference.label):
        return None
    if not _is_in_range(reference.predictions[pair[0]], task):
        return "on the reference set its predictions are not finite or out of range"
    own, other = (task.compute_spread(reference.predictions[version]) for version in pair)
    if own < guards.min_spread * other:
        return f"on the reference set its predictions vary {own / other:.1%} as much as before"
    if limit := guards.max_reference_loss:
        own, other = (float(reference.compute_loss(task, v) @ reference.weight) for v in pair)
        if own > limit * other:
            return f"on the reference set its loss is over {limit:g} times the champion's"
    return None


def _add_statistics(evidence: Evidence, prefix: str, sums: GroupSums) -> None:
    statistics = dict(evidence.guard_statistics)
    for name, count, baseline, degradation, squares in sums:
        old = statistics.get(prefix + name) or PairedLossStatistics()
        statistics[prefix + name] = PairedLossStatistics(
            count=old.count + count,
            baseline_sum=_round_for_storage(old.baseline_sum + baseline),
            degradation_sum=_round_for_storage(old.degradation_sum + degradation),
            squared_degradation_sum=_round_for_storage(old.squared_degradation_sum + squares),
        )
    names = sorted(
        (n for n in statistics if n.startswith(prefix)), key=lambda n: -statistics[n].count
    )
    for name in names[MAX_GROUPS:]:
        del statistics[name]
    evidence.guard_statistics = statistics


def _round_for_storage(value: float) -> float:
    return float(f"{value:.7g}")


def _select_most_frequent(
    names: list[str], counts: NDArray[np.intp], *sums: np.ndarray
) -> GroupSums:
    for i in np.argsort(-counts, kind="stable")[: 4 * MAX_GROUPS].tolist():
        if counts[i]:
            yield (names[i][:64], int(counts[i]), sums[0][i], sums[1][i], sums[2][i])


def _sum_by_class(scores: Scores, pair: tuple[int, int], weight: Floats, task: Task) -> GroupSums:
    """One-versus-rest log loss on all rows: a proper scoring rule, which recalibration improves."""
    if not (class_count := len(scores.classes)):
        return iter(())
    truth = (task.to_targets(scores.label, class_count) > 0) & (weight > 0)[:, None]
    own, baseline = (
        -np.log(np.fmax(np.where(truth, p, 1 - p), MIN_PROBABILITY).clip(None, 1)) * weight[:, None]
        for p in (scores.predictions[version] for version in pair)
    )
    degradation = own - baseline
    # A class counts in every round, with or without rows of its own.
    counts = np.maximum(truth.sum(axis=0), 1)
    baseline_sums = np.maximum(baseline.sum(0), _CLASS_LOSS_FLOOR * (weight @ truth))
    return _select_most_frequent(
        list(scores.classes), counts, baseline_sums, degradation.sum(0), (degradation**2).sum(0)
    )


def _sum_by_slice(
    scores: Scores, pair: tuple[int, int], weight: Floats, column: str, task: Task
) -> GroupSums:
    names, group = np.unique(scores.slices[column], return_inverse=True)
    own, baseline = (weight * scores.compute_loss(task, version) for version in pair)
    sums = (
        np.bincount(group, values) for values in (baseline, own - baseline, (own - baseline) ** 2)
    )
    return _select_most_frequent(
        names.tolist(), np.bincount(group[weight > 0], minlength=len(names)), *sums
    )


def _sum_by_metric(
    scores: Scores, pair: tuple[int, int], weight: Floats, metric: MetricGuard
) -> GroupSums:
    counted = weight > 0
    label, weight = scores.label[counted], weight[counted]
    predictions = [scores.predictions[version][counted] for version in pair]
    if metric.kind == "flag_rate":
        own, baseline = (weight * (p >= metric.threshold) for p in predictions)
        baseline = weight * metric.at_most if metric.at_most else baseline
        degradation = own - baseline
    elif metric.group:
        groups = scores.slices[metric.group][counted]
        own, baseline = (metrics.compute_ndcg(p, label, groups, metric.k) for p in predictions)
        degradation = baseline - own
    elif label.min() < 0.5:
        rate = metric.false_positive_rate
        own, baseline = (
            weight[label >= 0.5] * metrics.find_recalled(p, label, weight, rate)
            for p in predictions
        )
        degradation = baseline - own
    else:
        return
    if len(degradation):
        yield (
            metrics.describe_metric(metric),
            len(degradation),
            baseline.sum(),
            degradation.sum(),
            float(degradation @ degradation),
        )
