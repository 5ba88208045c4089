"""The live feature values that are computed from decayed sums, and their names."""

import numpy as np
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.features.live.running_sums import Floats
from cl_runtime.tasks import get_task
from cl_runtime.tasks.aggregation import PRIOR_ROWS, LabelAggregation

Values = NDArray[np.float32]

MAX_DEVIATIONS = 16
"""The number of leading numeric columns that get a `deviation` value."""
MAX_FORECAST_NUMBERS = 48
"""The number of leading numeric columns that are inputs of the forecast."""
_MIN_SPREADS: dict[str, float] = {"count": 4, "sum": 4, "deviation": 0.5, "slowness": 0.05}
_EPSILON = 1e-30


def list_value_names(config: ModelConfig) -> tuple[str, ...]:
    if not (live := config.features.live):
        return ()
    task, forecast_enabled = get_task(config), has_forecast(config)
    kinds = [*task.create_aggregation().names, "count", *(f"sum({column})" for column in live.sums)]
    scaled_enabled = forecast_enabled and task.has_label_units
    half_lives, deviation_half_lives = (
        [life if isinstance(life, str) else f"{life:g}" for life in section.half_lives]
        for section in (live, live.interpolate_half_lives())
    )
    keys = ["", *(f"/{column}" for column in live.by)]
    shorter_half_lives = np.delete(half_lives, np.argmax(live.half_life_values))
    deviation_columns = config.initial_features.numeric[:MAX_DEVIATIONS]
    return (
        *(f"{kind}{key}@{life}" for key in keys for life in half_lives for kind in kinds),
        *(
            f"slowness{key}@{life}"
            for key in keys
            for life in shorter_half_lives
            if tracks_label_delay(config)
        ),
        *(
            f"deviation({column})@{life}"
            for life in deviation_half_lives
            for column in deviation_columns
        ),
        *(
            f"scaled{key}@{life}"
            for key in keys[1:]
            for life in shorter_half_lives
            if scaled_enabled
        ),
        *["forecast"] * forecast_enabled,
    )


def tracks_label_delay(config: ModelConfig) -> bool:
    """Whether the delay from event to label is aggregated, for the `slowness` values."""
    return bool(config.data.label_time) and has_forecast(config)


def has_forecast(config: ModelConfig) -> bool:
    """Whether the last value estimates the label, in the units of a model's output."""
    return bool(config.features.live) and get_task(config).create_aggregation().supports_forecast


def list_min_spreads(config: ModelConfig) -> list[float]:
    """For each value, the smallest spread by which a model may standardize it.

    A slowly varying value is nearly monotonic in a short history. Scaled to unit variance, it would
    be a proxy for time, and the model would overfit to it.
    """
    aggregation = get_task(config).create_aggregation()
    min_spreads = _MIN_SPREADS | dict.fromkeys(
        (*aggregation.names, "forecast"), aggregation.min_spread
    )
    return [
        next((spread for kind, spread in min_spreads.items() if name.startswith(kind)), 0)
        for name in list_value_names(config)
    ]


def compute_keyed_values(
    aggregation: LabelAggregation,
    has_label_delay: bool,
    longest_index: int,
    label_sums: Floats,
    event_sums: Floats,
) -> list[Values]:
    """Map sums of shape (rows, keys, half-lives, increments) to blocks of (rows, keys, ...)."""
    # The label count is not a value: an outage or a quarantine would look like label delay.
    weight, slowness = np.maximum(label_sums[..., :1], 0), []
    if has_label_delay:
        slowness = [_compute_slowness(longest_index, weight[..., 0], label_sums[..., -1])]
        label_sums = label_sums[..., :-1]
    total, overall = label_sums[..., 1:], np.s_[:, :1, longest_index : longest_index + 1]
    estimates = aggregation.compute_estimates(weight, total, weight[overall], total[overall])
    counts = np.copysign(np.log1p(np.abs(event_sums)), event_sums)
    return list(map(_to_finite_float32, [np.concatenate([estimates, counts], axis=-1), *slowness]))


def _to_finite_float32(values: Floats) -> Values:
    values[np.isnan(values)] = 0
    return np.minimum(np.maximum(values, -1e18), 1e18).astype(np.float32)


def _compute_slowness(longest_index: int, weight: Floats, total: Floats) -> Floats:
    """A key's recent mean log label delay, minus its mean at the longest half-life."""
    baseline = total[..., longest_index, None] / np.maximum(
        weight[..., longest_index, None], _EPSILON
    )
    slowness = (total - weight * baseline) / (weight + PRIOR_ROWS)
    return np.delete(slowness.clip(-1, 1), longest_index, axis=-1)


def compute_deviations(longest_index: int, sums: Floats, numbers: Floats) -> Values:
    """The arcsinh of each number's z-score under the decayed mean and variance."""
    width = numbers.shape[-1]
    weight = np.maximum(sums[..., :width], _EPSILON)
    mean = sums[..., width : 2 * width] / weight
    variance = np.maximum(sums[..., 2 * width :] / weight - mean**2, 0)
    offset = (np.minimum(np.maximum(numbers, -1e18), 1e18) - mean) * (weight > _EPSILON)
    # Regularize the variance with the long-run variance, rounding error and the row's own offset.
    variance += 0.1 * variance[:, longest_index, None] / (weight + 1) + 1e-12 * mean**2
    variance = variance + offset**2 / (weight + 1)
    return np.arcsinh(_to_finite_float32(offset / (np.sqrt(variance) + _EPSILON)))
