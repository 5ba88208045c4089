"""What the tasks that predict probabilities share."""

from abc import abstractmethod

import numpy as np

from cl_runtime.tasks.base import Floats, Task
from cl_runtime.tasks.quadratic_approximation import QuadraticApproximation

MIN_PROBABILITY = 1e-6
"""A smaller probability counts as this, which bounds the log loss."""
MAX_LOGIT_STEP = 8
"""A confident mistake has no curvature of its own. Its step is limited to this many logits."""


class Classification(Task):
    """Outputs are logits, and predictions are probabilities, scored by log loss."""

    prediction_range = 0, 1 + MIN_PROBABILITY
    loss_name = "log loss"

    @abstractmethod
    def compute_likelihood(self, predictions: Floats, label: Floats) -> Floats:
        """The probability that each prediction gives to its row's label."""

    def compute_loss(self, predictions: Floats, label: Floats) -> Floats:
        return -np.log(self._compute_bounded_likelihood(predictions, label))

    def compute_information(self, predictions: Floats, label: Floats) -> Floats:
        return 1 - self._compute_bounded_likelihood(predictions, label)

    def _compute_bounded_likelihood(self, predictions: Floats, label: Floats) -> Floats:
        return np.fmin(np.fmax(self.compute_likelihood(predictions, label), MIN_PROBABILITY), 1)


class LogLossApproximation(QuadraticApproximation):
    """The log loss of logits, with a lower bound on the curvature."""

    def clip_outputs(self, output: Floats) -> Floats:
        return output.clip(-MAX_LOGIT_STEP, MAX_LOGIT_STEP)

    @staticmethod
    def compute_bounded_step(
        probability: Floats, target: Floats, curvature_factor: int
    ) -> tuple[Floats, Floats]:
        """`compute_newton_step`, from probabilities."""
        slope = target - probability
        curvatures = np.maximum(probability * (1 - probability), np.abs(slope) / MAX_LOGIT_STEP)
        curvature = curvature_factor * curvatures.max(-1, keepdims=True) + 1e-12
        return curvature, slope / curvature
