"""The label anomaly detector's model: linear, over hashed inputs, and invariant to the base rate.

Scores and labels are centered within each window. So the model learns only the ranking of a
window's rows, and a shift of all labels does not affect it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.examples import NO_ID

Floats = NDArray[np.float64]

_BUCKET_COUNT = 384
_LEARNING_RATE = 0.05
_SQUARE_DECAY = 0.997


@dataclass(frozen=True)
class ScoredWindow:
    """One window of labels, with the scorer's inputs and centered scores."""

    inputs: Floats
    targets: Floats
    """Centered, with a mean squared norm of 1 per row."""
    scores: Floats

    def compute_agreement(self) -> Floats:
        """Normalized score-target products. The trace is about N(0, 1) for independent labels."""
        norm = np.sqrt(np.vdot(self.scores, self.scores))
        return self.scores.T @ self.targets / (norm + 1e-12)


class LabelScorer:
    """A linear model of a window's centered labels, trained online."""

    def __init__(self, numeric_count: int, output_count: int) -> None:
        self.arrays: dict[str, NDArray[Any]] = {
            "weights": np.zeros((numeric_count + _BUCKET_COUNT, output_count)),
            "squares": np.zeros((numeric_count + _BUCKET_COUNT, 1)),
        }

    def score_window(
        self, numbers: Floats, ids: NDArray[np.int64], targets: Floats
    ) -> ScoredWindow:
        count, width = numbers.shape
        row, column = np.nonzero(ids != NO_ID)
        inputs = np.zeros((count, width + _BUCKET_COUNT))
        inputs[row, width + ids[row, column] % _BUCKET_COUNT] = 1
        inputs[:, :width] = _standardize(numbers)
        scores = inputs @ self.arrays["weights"]
        targets = targets - targets.sum(axis=0) / count
        targets /= np.sqrt(np.vdot(targets, targets) / count) + 1e-300
        return ScoredWindow(inputs, targets, scores - scores.sum(axis=0) / count)

    def learn_window(self, window: ScoredWindow) -> None:
        """One AdaGrad step, with a decaying accumulator."""
        gradient = window.inputs.T @ (window.targets - window.scores)
        squares = self.arrays["squares"]
        squares *= _SQUARE_DECAY
        squares += (gradient**2).sum(axis=1, keepdims=True)
        self.arrays["weights"] += _LEARNING_RATE * gradient / np.sqrt(squares + 10)


def _standardize(numbers: Floats) -> Floats:
    """Z-scores within the window, so an outlier affects no other. Missing values become 0."""
    is_finite = np.isfinite(numbers)
    counts = np.maximum(is_finite.sum(axis=0), 1)
    numbers = np.where(is_finite, numbers, 0)
    numbers = (numbers - numbers.sum(axis=0) / counts) * is_finite
    return numbers / (np.sqrt((numbers**2).sum(axis=0) / counts) + 1e-12)
