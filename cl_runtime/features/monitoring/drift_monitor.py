"""Detects drift of each numeric and categorical feature from its reference distribution.

The metric is the total variation distance between histograms. Each feature's threshold is
calibrated on its distances during warm-up, so that a daily cycle is not reported as drift.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.triggers import DriftTrigger
from cl_runtime.features.drift_report import Drift
from cl_runtime.features.examples import Examples

_BIN_COUNT = 32
_MAX_WINDOWS = 64
"""The maximum number of windows in the warm-up, and in a reference."""
_MIN_REFERENCE_WINDOWS = 4
"""After drift, the new reference needs this many windows before drift is detected again."""
_THRESHOLD_FACTOR = 1.5
"""A feature's threshold, as a multiple of its largest distance during warm-up."""
_MAX_SAMPLED_ROWS = 128
"""Without a drift trigger, at most this many rows of a round are sampled."""


class DriftMonitor:
    """Compares each window of rows with per-feature reference histograms."""

    arrays: dict[str, NDArray[Any]]
    """The stored state. Arrays are replaced, never mutated, so that snapshots can share them."""

    def __init__(self, config: ModelConfig, saved_arrays: Mapping[str, NDArray[Any]]) -> None:
        numeric, self._is_sampled = config.features.numeric, not config.triggers.drift
        self._settings, self._numeric_count = config.triggers.drift or DriftTrigger(), len(numeric)
        categorical = (
            f"{c} (category)" if c in numeric else c for c in config.features.categorical
        )
        self._names = [*numeric, *categorical]
        self._key = json.dumps([self._names, self._settings.model_dump()]).encode()
        self._reset()
        if "key" in saved_arrays and saved_arrays["key"].tobytes() == self._key:
            self.arrays = dict(saved_arrays)

    def _reset(self) -> None:
        self.arrays = {
            "key": np.frombuffer(self._key, np.uint8),
            "open": np.zeros((len(self._names), _BIN_COUNT)),
            "warmup": np.zeros((0, len(self._names), _BIN_COUNT)),
        }

    def observe(self, examples: Examples, is_fit: bool = False) -> Drift | None:
        """Returns the distances of the last completed window. `is_fit` restarts the warm-up."""
        if not self._names or not len(examples):
            return None
        window, rows = self._settings.window, slice(None)
        if is_fit:
            self._reset()
            rows = slice(-_MAX_WINDOWS * window, None)
        elif self._is_sampled:
            rows = slice(None, None, -(-len(examples) // _MAX_SAMPLED_ROWS))
        bin_indices, arrays = self._compute_bin_indices(examples, rows), self.arrays
        drift, drifted_features = None, []
        for part in np.split(
            bin_indices, range(window - int(arrays["open"][0].sum()), len(bin_indices), window)
        ):
            counts = np.bincount(part.ravel(), minlength=arrays["open"].size).reshape(
                -1, _BIN_COUNT
            )
            arrays["open"] = arrays["open"] + counts
            if arrays["open"][0].sum() < window:
                break
            histograms, arrays["open"] = arrays["open"] / window, np.zeros_like(arrays["open"])
            if "limit" in arrays:
                drift = self._compare_with_reference(histograms)
                drifted_features += drift.moved
            else:
                arrays["warmup"] = np.concatenate([arrays["warmup"], histograms[None]])
            if not is_fit:
                self._calibrate()
        self._calibrate()
        return drift and Drift(distances=drift.distances, moved=[*dict.fromkeys(drifted_features)])

    def _compute_bin_indices(self, examples: Examples, rows: slice) -> NDArray[np.int64]:
        """Each value's index in the flattened histograms. Bins are arcsinh-spaced; 0 is missing."""
        numbers = examples.inputs["numbers"][rows, : self._numeric_count]
        if "scale" not in self.arrays:
            self.arrays["scale"] = (
                np.array([*map(_estimate_scale, numbers.T)]).reshape(-1, 2).T.copy()
            )
        center, spread = self.arrays["scale"]
        bins = (3 * np.arcsinh((numbers - center) / spread) + _BIN_COUNT / 2 + 0.5).clip(
            1, _BIN_COUNT - 1
        )
        categories = examples.inputs["categories"][rows] % _BIN_COUNT
        bin_indices = np.hstack([np.nan_to_num(bins).astype(np.int64), categories])
        return bin_indices + _BIN_COUNT * np.arange(len(self._names))

    def _calibrate(self) -> None:
        windows = self.arrays["warmup"]
        if len(windows) >= self._settings.warmup:
            total = windows.sum(0)
            largest = _compute_distance(windows, total - windows).max(0)
            threshold = np.maximum(_THRESHOLD_FACTOR * largest, self._settings.min_distance)
            self.arrays |= {"limit": threshold, "reference": total, "warmup": windows[:0]}
            self.arrays["over"] = np.zeros(len(threshold), bool)

    def _compare_with_reference(self, histograms: NDArray[Any]) -> Drift:
        """Two consecutive windows over the threshold are drift, and start a new reference."""
        arrays = self.arrays
        reference, threshold = arrays["reference"], arrays["limit"]
        distance, window_count = _compute_distance(histograms, reference), round(reference[0].sum())
        exceeds = (distance > threshold) & (window_count >= _MIN_REFERENCE_WINDOWS)
        confirmed, arrays["over"] = exceeds & arrays["over"], exceeds
        if confirmed.any():
            arrays["reference"] = histograms
        elif window_count < _MAX_WINDOWS and not exceeds.any():
            arrays["reference"] = reference + histograms
        pairs = zip(distance.round(3).tolist(), threshold.round(3).tolist(), strict=True)
        return Drift(
            distances=dict(zip(self._names, pairs, strict=True)),
            moved=[self._names[i] for i in np.argsort(-distance) if confirmed[i]],
        )


def _compute_distance(histograms: NDArray[Any], reference: NDArray[Any]) -> NDArray[Any]:
    return np.abs(histograms - reference / reference.sum(-1, keepdims=True)).sum(-1) / 2


def _estimate_scale(values: NDArray[Any]) -> tuple[float, float]:
    values = values[np.isfinite(values)][-4096:].astype(np.float64)
    if not len(values):
        return 0, 1
    low, center, high = np.quantile(values, [0.16, 0.5, 0.84])
    return center, (high - low) / 2 or values.std() or max(abs(center), 1)
