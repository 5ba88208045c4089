"""A Bayesian linear model.

It keeps a quadratic approximation of the loss on past rows, and minimizes it after each round. That
is far more sample-efficient than gradient steps, and has no hyperparameter to tune.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cl_runtime.learning.model import add_rows
from cl_runtime.learning.models.statistics import Array, clip_sample_weights
from cl_runtime.tasks.quadratic_approximation import QuadraticApproximation

MAX_INPUTS = 640
"""The state's size is quadratic in the number of inputs."""
_CLIP = 4.0
"""Inputs are clipped to this many standard deviations."""
_EFFECTIVE_ROW_SIZE = 0.15
"""The effective sample size of one row, since consecutive rows are correlated. It rises to 1 for an
input without autocorrelation."""
_DECAY_ROWS, _LEAD_DECAY_ROWS, _RECENT_DECAY_ROWS, _ERROR_DECAY_ROWS = 60_000, 1500, 300, 200
"""Time constants of exponential decay, in rows."""
_DRIFT_THRESHOLD = 0.07
"""Reset the long-run fit when the recent fit's loss is lower by this many nats per row."""
_INITIAL_VARIANCE = 0.01
_INITIAL_NEWTON_STEPS = 20
_UNSEEN_CLASS_LOGIT = -4.0
"""The logit that is imputed for a new class on past rows."""


class BayesianLinear(nn.Module):
    """Maps standardized numbers to logits or to a standardized value."""

    weight: Tensor
    """A row for each output. The last column is the bias."""
    precision: Tensor
    """The precision of each column's prior. It is learned, which shrinks irrelevant inputs."""
    gram: Tensor
    """The curvature-weighted product of [inputs, 1, targets] and [inputs, 1]."""
    recent: Tensor
    """`gram` with a faster decay."""
    lead: Tensor
    """The moving average of the long-run fit's loss less the recent fit's, in nats per row."""
    frame: Tensor
    """The means and standard deviations of the inputs, the constant and a target."""
    error: Tensor
    """The moving average of the absolute error."""
    roughness: Tensor
    """For each static input, one minus its lag-1 autocorrelation."""
    mass: Tensor
    """The sums of the rows' weights, and of their squares."""

    def __init__(self, approximation: QuadraticApproximation, width: int, static: int) -> None:
        """Inputs after the first `static` ones are live features, assumed autocorrelated."""
        super().__init__()
        self._approximation, self._width = approximation, width
        buffers = {
            "weight": np.zeros((1, width + 1)),
            "precision": np.full(width + 1, 1 / _INITIAL_VARIANCE),
            "gram": np.zeros((width + 2, width + 1)),
            "recent": np.zeros((width + 2, width + 1)),
            "lead": np.zeros(1),
            "frame": np.ones((2, width + 2)),
            "error": np.ones(1),
            "roughness": np.zeros(static),
            "mass": np.zeros(2),
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.from_numpy(array))

    def forward(self, numbers: Tensor) -> Tensor:
        weight = self.weight.float()
        return torch.addmm(weight[:, -1], numbers.clamp(-_CLIP, _CLIP), weight[:, :-1].T)

    def grow(self, class_count: int) -> None:
        add_rows(self.weight, class_count)
        for gram in (self.gram, self.recent):
            known = len(gram)
            add_rows(gram, self._width + 1 + class_count)
            gram[known:] = _UNSEEN_CLASS_LOGIT * gram[self._width]

    def fit(
        self, numbers: Array, target: Array, weight: Array, prior: Array, frame: Array
    ) -> float:
        """Add rows. `prior` is the mean of the weights' prior.

        Returns the fraction of past evidence that is retained: 1, unless concept drift is detected.
        """
        row_count, decay = len(target), np.exp(-len(target) / _DECAY_ROWS)
        past = self._restandardize(self.gram, frame) * decay
        recent = self._restandardize(self.recent, frame)
        weight, mass, effective_rows = self._normalize_weights(weight)
        inputs = np.ones((row_count, self._width + 1))
        inputs[:, :-1] = numbers.clip(-_CLIP, _CLIP)
        is_first, precision, error = not past.any(), _to_numpy(self.precision), self.error.item()
        discount = self._compute_prior_discount(inputs, weight.sum() / mass[0])
        fitted, _ = _solve_posterior(effective_rows * past, precision * discount, prior)
        retained_fraction = 1.0
        if not is_first:
            recent_fit, _ = _solve_posterior(effective_rows * recent, precision * discount, prior)
            if self._detect_drift(inputs @ fitted.T, inputs @ recent_fit.T, target, weight):
                retained_fraction = recent[self._width, -1] / past[self._width, -1]
                past, fitted = recent, recent_fit
        for _ in range(_INITIAL_NEWTON_STEPS if is_first else 1):
            output = inputs @ fitted.T
            rate = 1 if is_first else min(row_count / _ERROR_DECAY_ROWS, 1)
            error += rate * (np.abs(target - output).mean() - error)
            curvature, step = self._approximation.compute_newton_step(output, target, error)
            weighted = curvature[:, 0] * weight
            rows = np.hstack([inputs, output + step]).T * weighted
            gram = past + rows @ inputs
            fitted, precision = _solve_posterior(effective_rows * gram, precision * discount, prior)
        row_decay = np.exp(np.arange(-row_count, 0) / _RECENT_DECAY_ROWS)
        curvature_ratio = self._approximation.compute_curvature_ratio(self.error.item(), error)
        recent *= row_decay[0] * curvature_ratio
        rows[self._width + 1 :] = (self._approximation.clip_outputs(output) + step).T * weighted
        self._set_buffers(weight=fitted, precision=precision, gram=gram, frame=frame, error=error)
        self._set_buffers(mass=mass * decay, recent=recent + (rows * row_decay) @ inputs)
        return retained_fraction

    def compute_effective_rows(self, weight: Array) -> Array:
        """The effective sample size of each new row, given its `weight`."""
        weight, _, effective_rows = self._normalize_weights(weight)
        return weight * effective_rows

    def _detect_drift(
        self, old_output: Array, new_output: Array, target: Array, weight: Array
    ) -> bool:
        """Update `lead`, given the outputs of both fits on new rows."""
        old_loss, new_loss = (
            self._approximation.compute_loss(output, target, self.error.item())
            for output in (old_output, new_output)
        )
        decay = np.exp(-len(target) / _LEAD_DECAY_ROWS)
        lead = decay * self.lead.item() + (1 - decay) * np.average(
            old_loss - new_loss, weights=weight
        )
        self._set_buffers(lead=lead)
        return bool(lead > _DRIFT_THRESHOLD)

    def _restandardize(self, gram: Tensor, frame: Array) -> Array:
        """`gram`, converted to the standardization of `frame`."""
        (centre, spread), old_frame, array = frame, _to_numpy(self.frame), _to_numpy(gram)
        for _ in range(2):
            indices = np.minimum(np.arange(len(array)), self._width + 1)[:, None]
            shift = (old_frame[0] - centre)[indices] * array[self._width]
            array = ((old_frame[1, indices] * array + shift) / spread[indices]).T
        return array

    def _normalize_weights(self, weight: Array) -> tuple[Array, Array, float]:
        """The clipped weights, the updated `mass`, and the effective rows per unit of weight."""
        weight = clip_sample_weights(weight)
        mass = _to_numpy(self.mass) + np.array([weight.sum(), weight @ weight])
        return weight, mass, _EFFECTIVE_ROW_SIZE * mass[0] / mass[1]

    def _compute_prior_discount(self, inputs: Array, rate: float) -> Array:
        """Update `roughness`. Returns a factor for each prior, lower if rows are independent."""
        static, discount = len(self.roughness), np.ones(self._width + 1)
        jumps = np.square(np.diff(inputs[:, :static], axis=0)).sum(0) / (2 * len(inputs))
        roughness = (1 - rate) * _to_numpy(self.roughness) + rate * np.minimum(jumps, 1)
        self._set_buffers(roughness=roughness)
        discount[:static] = _EFFECTIVE_ROW_SIZE / np.maximum(
            roughness / (2 - roughness), _EFFECTIVE_ROW_SIZE
        )
        return discount

    def _set_buffers(self, **values: Any) -> None:
        for name, value in values.items():
            self.get_buffer(name).copy_(torch.as_tensor(value, dtype=torch.float64))


def _solve_posterior(gram: Array, precision: Array, prior: Array) -> tuple[Array, Array]:
    """The MAP weights, and MacKay's update of the precisions, shrunk toward their mean."""
    covariance = np.linalg.inv(gram[: len(prior)] + np.diag(precision))
    weight = (gram[len(prior) :] + precision * prior) @ covariance
    determined = (1 - precision * covariance.diagonal())[:-1].clip(0, 1)
    squares = np.square(weight - prior).mean(0)[:-1]
    pooled = (squares.sum() + _INITIAL_VARIANCE) / (determined.sum() + 1)
    return weight, np.append((determined + 1) / (squares + pooled), 1)


def _to_numpy(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()
