"""Running means and standard deviations that are robust to outliers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Array = NDArray[Any]

_CLIP_DEVIATIONS = 10.0
"""Values are clipped to this many standard deviations from the mean."""
_DECAY_ROWS = 262_144
"""The time constant with which old rows decay, so that the statistics follow drift."""
_MAX_WEIGHT_RATIO = 1000.0
"""The maximum ratio of a row's weight to the median weight."""
_INITIAL_SAMPLE_ROWS = 4096
_UPDATE_SAMPLE_ROWS = 8192
"""Each update but the first is subsampled to this many rows."""


class RunningStatistics(nn.Module):
    """The weighted mean and variance of each column. NaN is a missing value."""

    total: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, rounding: float = 1e-7) -> None:
        """A column is constant if its relative standard deviation is at most `rounding`."""
        super().__init__()
        self._rounding = rounding
        for name in ("total", "mean", "variance"):
            self.register_buffer(name, torch.zeros(width, dtype=torch.float64))

    def get_moments(self) -> tuple[Array, Array]:
        """Means and standard deviations. That of a constant column is max(|mean|, 1)."""
        mean, variance = self.mean.cpu().numpy(), self.variance.cpu().numpy()
        constant = variance <= (self._rounding * mean) ** 2
        return mean, np.where(constant, np.maximum(np.abs(mean), 1), np.sqrt(variance))

    def update(self, values: Array, weight: Array) -> None:
        total, variance = self.total.cpu().numpy(), self.variance.cpu().numpy()
        sampling_ratio = max(len(values) / _UPDATE_SAMPLE_ROWS, 1) if total.any() else 1
        if sampling_ratio > 1:
            rows = np.sort(
                np.random.default_rng(len(values)).integers(len(values), size=_UPDATE_SAMPLE_ROWS)
            )
            values, weight = values[rows], weight[rows] * sampling_ratio
        if not weight.any():
            return
        weight = clip_sample_weights(weight)
        centre, spread = (moment.copy() for moment in self.get_moments())
        present = np.isfinite(values) & (weight > 0)[:, None]
        for column in np.flatnonzero((total == 0) & present.any(0)):
            centre[column], spread[column] = _estimate_moments(values[present[:, column], column])

        offsets = np.clip(
            np.where(present, values - centre, 0),
            -_CLIP_DEVIATIONS * spread,
            _CLIP_DEVIATIONS * spread,
        )
        added = np.einsum("i,ij->j", weight, present)
        retained = total * np.exp(-sampling_ratio * present.sum(0) / _DECAY_ROWS)
        total = np.where(retained + added > 0, retained + added, 1)
        shift = np.einsum("i,ij->j", weight, offsets) / total
        squares = (retained * variance + np.einsum("i,ij,ij->j", weight, offsets, offsets)) / total
        self.total.copy_(torch.from_numpy(retained + added))
        self.mean.copy_(torch.from_numpy(centre + shift))
        self.variance.copy_(torch.from_numpy(np.maximum(squares - shift**2, 0)))


def clip_sample_weights(weight: Array) -> Array:
    return np.asarray(np.minimum(weight, _MAX_WEIGHT_RATIO * np.median(weight[weight > 0])))


def standardize_values(values: Array, centre: Array, spread: Array) -> Array:
    with np.errstate(over="ignore"):
        scaled = values - centre.astype(values.dtype)
        scaled /= spread.astype(values.dtype)
    return np.clip(scaled, -_CLIP_DEVIATIONS, _CLIP_DEVIATIONS, out=scaled)


def _estimate_moments(values: Array) -> tuple[float, float]:
    """A robust centre and spread by which to clip a column's first values."""
    values = values[:: len(values) // _INITIAL_SAMPLE_ROWS + 1].astype(np.float64)
    centre = float(np.median(values))
    distances = np.abs(values[values != centre] - centre)
    if len(distances) < 5:
        return centre, max(abs(centre), 1)
    return centre, float(np.quantile(distances, 0.9, method="lower"))
