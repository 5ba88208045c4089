"""The label statistics of live features."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cl_runtime.features.live import aggregation_inputs
from cl_runtime.features.live.running_sums import Floats

PRIOR_ROWS = 2.0
"""A rate is shrunk toward the overall rate at the longest half-life, by this many rows."""
_MEAN_PRIOR_ROWS = 0.01
"""The prior weight of a mean. It is small: a value is far more informative than a class."""
_MIN_WEIGHT = 1e-30


@dataclass(frozen=True)
class LabelAggregation:
    """Estimates labels from their decayed sums, for each key. By default it takes their mean."""

    names: tuple[str, ...] = ("mean",)
    """The names of the estimates."""
    min_spread: float = 0
    """The smallest spread by which a model may standardize an estimate."""
    supports_forecast: bool = False
    """Whether there is one estimate, in the units of a model's output. The live forecast starts
    from it, and also needs `Task.create_approximation`."""

    def encode_labels(self, column: pa.ChunkedArray) -> Floats:
        """One number for each parsed label, which is the same in every call."""
        return np.asarray(column.to_numpy(zero_copy_only=False), np.float64)

    def compute_increments(self, observations: Floats, state: Floats) -> tuple[Floats, Floats]:
        """An `IncrementFunction` of each row's weight and encoded label."""
        return aggregation_inputs.compute_weighted_labels(observations, state)

    def compute_estimates(
        self, weight: Floats, total: Floats, overall_weight: Floats, overall_total: Floats
    ) -> Floats:
        """From decayed sums, shrunk toward those of all keys at the longest half-life."""
        has_rows = overall_weight > _MIN_WEIGHT
        prior = overall_total / np.maximum(overall_weight, _MIN_WEIGHT) * has_rows
        return (total + _MEAN_PRIOR_ROWS * prior) / (weight + _MEAN_PRIOR_ROWS)


def clip_total(total: Floats, weight: Floats) -> Floats:
    """Keep a class's weight within the total weight, which retracted labels can violate."""
    return np.minimum(np.maximum(total, 0), weight)
