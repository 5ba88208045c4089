"""What each entry adds to the sums of a `DecayedAggregator`, with outliers clipped.

Every public function here is an `IncrementFunction`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.live.running_sums import Floats, solve_recurrence

MAX_OUTLIER_RATIO = 1000
"""A weight or value is clipped to this multiple of its column's geometric mean magnitude."""
MAX_SPIKE_RATIO = 50
"""For variances, an isolated jump is clipped to this multiple of the geometric mean jump."""
MAX_LABEL_SPIKE_RATIO = 20
"""A label's isolated jump is clipped to this multiple of the root mean square of recent jumps."""
_MAGNITUDE_DECAY, _SQUARE_DECAY, _MIN_JUMP_COUNT = 0.99, 0.999, 30

_ClipFunction = Callable[[Floats, Floats], tuple[Floats, Floats]]


def compute_weighted_sums(observations: Floats, state: Floats) -> tuple[Floats, Floats]:
    """The weight, then each value times the weight. A missing value adds nothing."""
    clipped, state = _clip_outliers(observations, state, MAX_OUTLIER_RATIO)
    clipped[:, 1:] *= clipped[:, :1]
    return clipped, state


def compute_weighted_labels(observations: Floats, state: Floats) -> tuple[Floats, Floats]:
    """Like `compute_weighted_sums`, and clips spikes in the first value, a regression label."""
    magnitudes, spikes = np.split(state, [2 * observations.shape[1]])
    clipped, magnitudes = _clip_outliers(observations, magnitudes, MAX_OUTLIER_RATIO)
    present = np.isfinite(observations[:, 1:2])
    clipped[:, 1:2], spikes = _clip_spikes(clipped[:, 1:2], present, spikes, _clip_label_jumps)
    clipped[:, 1:] *= clipped[:, :1]
    return clipped, np.append(magnitudes, spikes)


def compute_weighted_moments(observations: Floats, state: Floats) -> tuple[Floats, Floats]:
    """The weight of each non-missing value, then the weighted values and weighted squares."""
    magnitudes, spikes = state[: 2 * observations.shape[1]], state[2 * observations.shape[1] :]
    clipped, magnitudes = _clip_outliers(observations, magnitudes, MAX_OUTLIER_RATIO)
    present, clip = np.isfinite(observations[:, 1:]), partial(_clip_outliers, ratio=MAX_SPIKE_RATIO)
    values, spikes = _clip_spikes(clipped[:, 1:], present, spikes, clip)
    weight = clipped[:, :1] * present
    return np.hstack([weight, weight * values, weight * values**2]), np.append(magnitudes, spikes)


def compute_class_weights(
    observations: Floats, state: Floats, max_classes: int
) -> tuple[Floats, Floats]:
    """The weight, then the weighted one-hot encoding of the first `max_classes` classes seen."""
    weight, magnitudes = _clip_outliers(observations[:, :1], state[:2], MAX_OUTLIER_RATIO)
    seen = np.concatenate([state[2:], observations[:, 1]])
    classes = seen[np.sort(np.unique(seen, return_index=True)[1])[:max_classes]]
    increments = np.zeros((len(observations), 1 + max_classes))
    increments[:, :1] = weight
    increments[:, 1 : 1 + len(classes)] = weight * (observations[:, 1:] == classes)
    return increments, np.concatenate([magnitudes, classes])


def _clip_spikes(
    values: Floats, present: NDArray[np.bool_], state: Floats, clip: _ClipFunction
) -> tuple[Floats, Floats]:
    """Apply `clip` to each value's distance from the median of itself and the previous two."""
    width, medians = values.shape[1], np.zeros_like(values)
    last = state[: 2 * width].reshape(-1, 2).copy() if len(state) else np.full((width, 2), np.nan)
    for i, rows in enumerate(present.T):
        series = np.append(last[i], values[rows, i])
        low, high = np.fmin(series[:-2], series[1:-1]), np.fmax(series[:-2], series[1:-1])
        medians[rows, i], last[i] = np.fmin(np.fmax(series[2:], low), high), series[-2:]
    jumps, clip_state = clip(values - medians, state[2 * width :])
    return medians + jumps, np.append(last, clip_state)


def _clip_label_jumps(jumps: Floats, state: Floats) -> tuple[Floats, Floats]:
    """Clip one column against its running root mean square.

    Unlike the geometric mean in `_clip_outliers`, this limit adapts to rare, recurring magnitudes.
    """
    rows, clipped = np.flatnonzero(jumps), jumps.copy()
    squares = np.column_stack([jumps[rows] ** 2, np.ones(len(rows))])
    initial = state if len(state) else np.zeros(2)
    running_sums = solve_recurrence(
        np.full(len(rows) + 1, _SQUARE_DECAY), np.vstack([initial, squares])
    )
    total, count = running_sums[:-1].T
    rms = np.where(count < _MIN_JUMP_COUNT, np.inf, np.sqrt(total / np.maximum(count, 1)))
    limit = MAX_LABEL_SPIKE_RATIO * rms
    clipped[rows, 0] = jumps[rows, 0].clip(-limit, limit)
    return clipped, running_sums[-1]


def _clip_outliers(observations: Floats, state: Floats, ratio: float) -> tuple[Floats, Floats]:
    """Clip each column to `ratio` times the geometric mean of its recent non-zero magnitudes."""
    observations = np.where(np.isfinite(observations), observations, 0).clip(-1e18, 1e18)
    state = state.reshape(-1, 2).copy() if len(state) else np.zeros((observations.shape[1], 2))
    for column, initial in zip(observations.T, state, strict=True):
        rows = np.flatnonzero(column)
        logs = np.column_stack([np.log(np.abs(column[rows])), np.ones(len(rows))])
        running_sums = solve_recurrence(
            np.full(len(rows) + 1, _MAGNITUDE_DECAY), np.vstack([initial, logs])
        )
        total, count = running_sums[:-1].T
        limit = np.where(count > 0, ratio * np.exp(total / np.maximum(count, 1)), np.inf)
        column[rows] = column[rows].clip(-limit, limit)
        initial[:] = running_sums[-1]
    return observations, state.ravel()
