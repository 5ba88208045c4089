"""Estimates the number of rows over which a model's residuals are autocorrelated.

Errors are summed over runs of doubling length. Half the squared difference between neighbouring
runs, per row (the Allan variance), is the same at every length for independent errors, and grows
with the length until runs outlast the correlation. A constant bias does not show in it.
"""

import math

import numpy as np

from cl_runtime.policies.promotion.records import EvaluationBlocks
from cl_runtime.tasks.base import Floats

MIN_RUN_ROWS = 8
_LEVEL_COUNT = 13
_VARIANCE_WINDOW_RUNS = 256
"""The moving average's length, in runs of each length."""
_ERROR_WINDOW_ROWS = 512
_MAX_VARIANCE_RATIO = 12
"""The cap on one run's sample, as a multiple of the variance: a single step is drift."""
_SIGNIFICANCE = 1.4, 0.16
"""Standard errors, and the increase per doubling: a false positive costs more on longer runs."""
_WARMUP_ROWS = 1024
_WARMUP_BLOCK_ROWS = 96
"""The minimum block length until correlation has been measured on `_WARMUP_ROWS` rows."""
_DRIFT_GAIN = 0.03
"""While newer weights reduce the loss by this fraction, correlation is attributed to drift."""
_DRIFT_BLOCK_ROWS = 32
_DRIFT_WINDOW_ROWS = 8192
_MIN_RUN_COUNT = 64
_TOLERANCE = 1.15

AllanLevel = tuple[int, float, float]


def update_correlation(blocks: EvaluationBlocks, errors: Floats) -> EvaluationBlocks:
    """Add `errors` to the Allan variance levels, and estimate the block length again."""
    partial_count, partial_sum = blocks.remainder
    run_count, remaining_count = divmod(partial_count + len(errors), MIN_RUN_ROWS)
    sums = np.bincount(
        (partial_count + np.arange(len(errors))) // MIN_RUN_ROWS, errors, run_count + 1
    )
    sums[0] += partial_sum
    # Normalize by the root mean square error, since levels average over different periods.
    step_size = 1 - math.exp(-len(errors) / _ERROR_WINDOW_ROWS) if blocks.mean_squared_error else 1
    mean_square = blocks.mean_squared_error + step_size * (
        errors @ errors / len(errors) - blocks.mean_squared_error
    )
    levels, values = (
        list(blocks.allan_variance_levels),
        (sums[:run_count] / (math.sqrt(mean_square) + 1e-6)).tolist(),
    )
    for depth in range(_LEVEL_COUNT):
        if not values:
            break
        if depth == len(levels):
            levels.append((0, 0, 0))
        shorter_variance = levels[depth - 1][2] if depth else 0
        levels[depth], values = _update_level(
            levels[depth], values, MIN_RUN_ROWS << depth, shorter_variance
        )
    update = {
        "allan_variance_levels": levels,
        "remainder": (remaining_count, float(sums[run_count])),
        "mean_squared_error": float(mean_square),
    }
    return blocks.model_copy(update=update | {"block_rows": _estimate_block_rows(levels)})


def get_min_block_rows(blocks: EvaluationBlocks) -> int:
    """The minimum row count of the next block."""
    is_warmed_up = (
        blocks.allan_variance_levels
        and blocks.allan_variance_levels[0][0] * MIN_RUN_ROWS >= _WARMUP_ROWS
    )
    rows = max(blocks.block_rows, 0 if is_warmed_up else _WARMUP_BLOCK_ROWS)
    gain, loss = blocks.recency_gain_sums
    return min(rows, _DRIFT_BLOCK_ROWS) if gain > _DRIFT_GAIN * loss else rows


def update_recency_gain(
    blocks: EvaluationBlocks, oldest: Floats, newest: Floats
) -> EvaluationBlocks:
    """Track how much lower the newest challenger's weighted loss is than the oldest one's."""
    decay = math.exp(-len(oldest) / _DRIFT_WINDOW_ROWS)
    gain, loss = blocks.recency_gain_sums
    # Clip the losses, so that one outlier does not dominate the moving sums.
    limit = 100 * float(np.minimum(oldest, newest).mean())
    old, new = (float(np.minimum(losses, limit).sum()) for losses in (oldest, newest))
    gain_sums = (decay * gain + old - new, decay * loss + old)
    return blocks.model_copy(update={"recency_gain_sums": gain_sums})


def _update_level(
    level: AllanLevel, sums: list[float], run_rows: int, shorter_variance: float
) -> tuple[AllanLevel, list[float]]:
    """Add run `sums` to `level`. Also return the sums of the completed runs of twice the length."""
    count, last, variance = level
    pair_sums = []
    for value in sums:
        if count:
            sample = (value - last) ** 2 / (2 * run_rows)
            if baseline := max(variance, shorter_variance):
                sample = min(sample, _MAX_VARIANCE_RATIO * baseline)
            variance += (sample - variance) / min(count, _VARIANCE_WINDOW_RUNS)
        if count % 2:
            pair_sums.append(last + value)
        count, last = count + 1, value
    return (count, last, variance), pair_sums


def _estimate_block_rows(levels: list[AllanLevel]) -> int:
    """Twice the shortest run length whose variance no longer run significantly exceeds."""
    length, highest = MIN_RUN_ROWS, 0.0
    for depth, (count, _, variance) in reversed(list(enumerate(levels))):
        if count < 3:
            continue
        if variance * _TOLERANCE >= highest:
            length = MIN_RUN_ROWS << depth
        spread = 1 / (
            3 * min(count - 1, _VARIANCE_WINDOW_RUNS)
        )  # Wilson and Hilferty's chi-square quantile
        margin = _SIGNIFICANCE[0] + depth * _SIGNIFICANCE[1]
        highest = max(highest, variance / (1 - spread + margin * math.sqrt(spread)) ** 3)
    if length > MIN_RUN_ROWS and levels[0][0] * MIN_RUN_ROWS < _MIN_RUN_COUNT * length:
        return 4 * length  # too few longer runs to show that the growth has stopped
    return 2 * length
