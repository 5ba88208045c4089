"""The weight of one model in a blend with another, fitted on rows that neither trained on."""

import numpy as np
import torch
from torch import Tensor, nn

from cl_runtime.learning.models.statistics import Array
from cl_runtime.tasks.quadratic_approximation import QuadraticApproximation

_DECAY_ROWS = 30_000
"""The time constant with which the evidence decays."""
_PRIOR_HALVING_NATS = 4.0
"""The loss reduction, in nats, at which the prior's precision is halved."""
_INITIAL_NEWTON_STEPS = 20


class EnsembleWeight(nn.Module):
    """Keeps a quadratic approximation of the blend's past loss, and takes its minimizer."""

    value: Tensor
    """The weight of the second model. It is 1 until there is evidence."""
    evidence: Tensor
    """The approximation's curvature, and the curvature times its minimizer."""

    def __init__(self, approximation: QuadraticApproximation, prior_precision: float) -> None:
        """`prior_precision` is that of a prior which gives the second model weight 0."""
        super().__init__()
        self._approximation, self._prior_precision = approximation, prior_precision
        self.register_buffer("value", torch.ones(1, dtype=torch.float64))
        self.register_buffer("evidence", torch.zeros(2, dtype=torch.float64))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.lerp(first, second, self.value.float())

    def update_weight(
        self, first: Array, second: Array, target: Array, effective_rows: Array, error: float
    ) -> Array:
        """Update `value`, and return the blend. `effective_rows` weights each row."""
        past = self.evidence.cpu().numpy() * np.exp(-len(target) / _DECAY_ROWS)
        difference, weight, is_first = second - first, self.value.item(), not past.any()
        for _ in range(_INITIAL_NEWTON_STEPS if is_first else 1):
            output = first + weight * difference
            error = np.abs(target - output).mean() if is_first else error
            curvature, descent = self._approximation.compute_directional_terms(
                output, target, error, difference
            )
            evidence = past + np.array([curvature, curvature * weight + descent]) @ effective_rows
            best = min(max(evidence[1] / (evidence[0] + 1e-12), 0), 1)
            loss_reduction = best * (evidence[1] - best * evidence[0] / 2)
            precision = self._prior_precision / (1 + (loss_reduction / _PRIOR_HALVING_NATS) ** 2)
            weight = min(max(evidence[1] / (evidence[0] + precision), 0), 1)
        self.evidence.copy_(torch.from_numpy(evidence))
        self.value.fill_(weight)
        return first + weight * difference
