"""Regression on one number."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cl_runtime.tasks.aggregation import LabelAggregation
from cl_runtime.tasks.base import MAX_VALUE, Floats, Task
from cl_runtime.tasks.quadratic_approximation import QuadraticApproximation

if TYPE_CHECKING:
    from torch import Tensor

_MIN_ERROR = 1e-3
"""In standard deviations of the label. A smaller mean error counts as this."""


class Regression(Task):
    """It predicts the label's median, or with `gate.regression_loss: squared` its mean."""

    name = "regression"
    has_label_units = True

    def compute_training_loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        from torch.nn.functional import huber_loss

        return huber_loss(outputs[:, 0], label.float(), reduction="none")

    def compute_standardized_loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        from torch.nn.functional import huber_loss, smooth_l1_loss

        if self._is_squared:
            return huber_loss(outputs[:, 0], label.float(), reduction="none", delta=10)
        return smooth_l1_loss(outputs[:, 0], label.float(), reduction="none", beta=0.05)

    def create_approximation(self) -> HuberApproximation:
        return HuberApproximation(delta=10.0 if self._is_squared else 0.5)

    @property
    def loss_name(self) -> str:
        return f"{self.config.gate.regression_loss} error"

    def compute_loss(self, predictions: Floats, label: Floats) -> Floats:
        error = np.fmin(np.abs(predictions - label), MAX_VALUE)
        return error**2 if self._is_squared else error

    def compute_row_metrics(self, predictions: Floats, label: Floats) -> dict[str, Floats]:
        return {"mae": np.abs(predictions - label)}

    def create_aggregation(self) -> LabelAggregation:
        return LabelAggregation(supports_forecast=True)

    @property
    def _is_squared(self) -> bool:
        return self.config.gate.regression_loss == "squared"


@dataclass(frozen=True)
class HuberApproximation(QuadraticApproximation):
    """Iteratively reweighted least squares for the Huber loss."""

    delta: float
    """Where the loss turns linear, in mean absolute errors."""

    def compute_loss(self, output: Floats, target: Floats, error: float) -> Floats:
        return np.asarray(np.minimum(np.abs(target - output) / max(error, _MIN_ERROR), 10).sum(-1))

    def compute_newton_step(
        self, output: Floats, target: Floats, error: float
    ) -> tuple[Floats, Floats]:
        step, error = target - output, max(error, _MIN_ERROR)
        return max(self.delta, 1) / error / np.maximum(np.abs(step), self.delta * error), step

    def compute_curvature_ratio(self, previous_error: float, error: float) -> float:
        return (max(previous_error, _MIN_ERROR) / max(error, _MIN_ERROR)) ** 2
