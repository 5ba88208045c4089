"""An ensemble of online linear models with different forgetting rates."""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg.lapack import dposv

from cl_runtime.config.model import ModelConfig
from cl_runtime.features.live.running_sums import Floats
from cl_runtime.tasks import get_task

_TIME_CONSTANTS = np.array([40_000.0, 3000, 400, 100])
"""Each model's exponential forgetting time constant, in labels."""
_PARENTS = [0, 0, 0, 2]
"""The model whose weights are each model's prior mean. The first has a prior mean of zero."""
_PRECISIONS = np.array([30, 0.02, 6, 6])
"""Each model's prior precision. The second is almost unregularized, to fit large weights."""
_MAX_PRIOR_FACTOR = 10
"""The prior precision is up to this many times higher for an autocorrelated input."""
_SCALER_MEMORY, _LOSS_MEMORY, _ERROR_MEMORY = 4000, 600, 200
"""Time constants, in labels."""
_ENSEMBLE_LEARNING_RATE = 0.1
"""The ensemble weights are the softmax of the models' losses, in nats, times minus this rate."""
_INPUT_LIMIT, _OUTLIER_LIMIT = 3.0, 20.0
"""In standard deviations: the clipping of model inputs, and of values that update the scaler."""


class RegressionState(NamedTuple):
    """The state of an `OnlineRegression`. The field names are stored.

    Columns are the inputs and then the intercept or, in `frame` and `totals`, the label.
    """

    frame: Floats
    """The scaler: each column's center and spread."""
    totals: Floats
    """Decayed sums: non-missing values, squared deviations and squared successive differences."""
    gram: Floats
    """Each model's curvature-weighted Gram matrix, with the right-hand side as the last row."""
    weights: Floats
    losses: Floats
    usual: Floats
    """The label count, the mean weight and the mean absolute error."""

    @classmethod
    def empty(cls, input_count: int) -> Self:
        model_count, width = len(_TIME_CONSTANTS), input_count + 1
        scaler, totals, weights = (np.zeros((rows, width)) for rows in (2, 3, model_count))
        gram = np.zeros((model_count, width + 1, width))
        return cls(scaler, totals, gram, weights, np.zeros(model_count), np.array([0.0, 1, 1]))

    @property
    def block_size(self) -> int:
        """The number of labels in the next block. It grows with the label count."""
        return int(min(max(self.usual[0] // 512, 16), 128))


class OnlineRegression:
    """Predicts the residual of a label's logit or value from a given offset."""

    def __init__(self, config: ModelConfig, min_spreads: Floats, user_input_count: int) -> None:
        """Inputs after the first `user_input_count` are assumed to be autocorrelated."""
        task = get_task(config)
        approximation = task.create_approximation()
        assert approximation, "a task whose aggregation supports a forecast needs an approximation"
        self._approximation, self._has_label_units = approximation, task.has_label_units
        self._min_spreads, self._user_input_count = np.append(min_spreads, 0), user_input_count

    def fit_block(
        self, state: RegressionState, observations: Floats, event_time_fit: Floats
    ) -> tuple[RegressionState, Floats]:
        """Learn `observations` (weight, offset, inputs, label). Returns the new state and fit.

        The ensemble weights use the losses of `event_time_fit`, the fit as of the rows' event time.
        With delayed labels, the latest fit would favor short time constants, because it has already
        learned neighboring rows.
        """
        count, (total, mean_weight, error) = len(observations), state.usual
        weight, offset, values = observations[:, 0], observations[:, 1], observations[:, 2:]
        mean_weight = mean_weight if total else np.median(weight)
        weight = np.minimum(weight, count * _OUTLIER_LIMIT * mean_weight)
        mean_weight += (weight.mean() - mean_weight) * count / min(total + count, _SCALER_MEMORY)
        weight = weight / max(mean_weight, weight.mean() / _INPUT_LIMIT)
        scaler, totals = _update_scaler(state, values)
        center, spread = scaler[0], np.maximum(scaler[1], self._min_spreads)
        scale = np.divide(1, spread, np.zeros_like(spread), where=spread > 0)
        inputs = _standardize(values, center, scale)
        target, inputs[:, -1] = values[:, -1], 1
        if self._has_label_units:
            target = ((target - offset) * scale[-1]).clip(-_OUTLIER_LIMIT, _OUTLIER_LIMIT)
            offset, weight = 0 * offset, weight * (np.abs(target) < _OUTLIER_LIMIT)

        fitted = state.weights @ inputs.T
        outputs, past_outputs = (
            (x + offset)[..., None] for x in (fitted, event_time_fit[3:] @ inputs.T)
        )
        if self._has_label_units:
            rate = count / min(total + count, _ERROR_MEMORY)
            error += rate * (np.abs(target - fitted).mean(1).min() - error)
        losses = state.losses * np.exp(-count / _LOSS_MEMORY)
        losses += self._approximation.compute_loss(past_outputs, target[:, None], error) @ weight
        curvature, step = self._approximation.compute_newton_step(outputs, target[:, None], error)
        curvature = curvature[..., 0] * weight
        gram = state.gram * np.exp(-count / _TIME_CONSTANTS)[:, None, None]
        gram[:, :-1] += (inputs.T * curvature[:, None]) @ inputs
        gram[:, -1] += (curvature * (fitted + step[..., 0])) @ inputs
        weights = _solve_weights(gram, self._compute_prior_factors(totals))

        softmax = np.exp(_ENSEMBLE_LEARNING_RATE * (losses.min() - losses))
        mixed = softmax @ weights * ((spread[-1] if self._has_label_units else 1) / softmax.sum())
        statistics = np.array([total + count, mean_weight, error])
        fit = np.array([center, scale, mixed, *weights])
        return RegressionState(scaler, totals, gram, weights, losses, statistics), fit

    def _compute_prior_factors(self, totals: Floats) -> Floats:
        _, squares, jumps = totals[:, : self._user_input_count]
        roughness = np.minimum(jumps / (2 * squares + 1e-300), 1)
        factors = np.full(len(self._min_spreads), float(_MAX_PRIOR_FACTOR))
        factors[: len(jumps)] = 1 / np.maximum(roughness / (2 - roughness), 1 / _MAX_PRIOR_FACTOR)
        factors[-1] = 1
        return factors


def create_zero_fit(input_count: int) -> Floats:
    """A fit that predicts zero. Its rows: centers, scales, mixed weights, each model's weights."""
    return np.zeros((3 + len(_TIME_CONSTANTS), input_count + 1))


def predict_from_fits(fits: Floats, inputs: Floats) -> Floats:
    """Predict `inputs` with a single fit, or with one fit per row."""
    center, scale, weights = (fits[:, i, :-1] for i in range(3))
    return np.asarray(np.vecdot(_standardize(inputs, center, scale), weights) + fits[:, 2, -1])


def _standardize(values: Floats, center: Floats, scale: Floats) -> Floats:
    z_scores = values - center
    z_scores *= scale
    np.putmask(z_scores, np.isnan(z_scores), 0)
    return z_scores.clip(-_INPUT_LIMIT, _INPUT_LIMIT, out=z_scores)


def _update_scaler(state: RegressionState, values: Floats) -> tuple[Floats, Floats]:
    """`state.frame` and `state.totals`, updated with `values`."""
    (center, spread), is_present = state.frame.copy(), ~np.isnan(values)
    for column in np.flatnonzero((spread == 0) & is_present.any(0)):  # New, or constant so far.
        present_values = values[is_present[:, column], column]
        center[column] = center[column] if state.totals[0, column] else np.median(present_values)
        distances = np.abs(present_values[present_values != center[column]] - center[column])
        spread[column] = np.median(distances) if len(distances) else 0
    limit = _OUTLIER_LIMIT * spread
    offsets = np.where(is_present, values - center, 0).clip(-limit, limit)
    steps = offsets[1:] - offsets[:-1]
    totals = state.totals * np.exp(-len(values) / _SCALER_MEMORY)
    totals += [is_present.sum(0), np.vecdot(offsets.T, offsets.T), np.vecdot(steps.T, steps.T)]
    count = np.maximum(totals[0], 1)
    shift = offsets.sum(0) / count
    totals[1] = np.maximum(totals[1] - count * shift**2, 0)
    return np.array([center + shift, np.sqrt(totals[1] / count)]), totals


def _solve_weights(gram: Floats, factors: Floats) -> Floats:
    weights = np.zeros((len(gram), len(factors)))
    for i, precision in enumerate(_PRECISIONS[:, None] * factors):
        system = gram[i, :-1] + np.diag(precision)
        target = gram[i, -1] + precision * weights[_PARENTS[i]]
        weights[i] = dposv(system.T, target, overwrite_a=True)[1]
    return weights
