"""An exponential moving average of the weights, which has less noise than a single step."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cl_runtime.learning.model import add_rows

_WINDOW_STEPS = 50
"""The approximate window. Early in training, it is the last quarter of all steps instead."""


class WeightAverages:
    """The moving average of each parameter, updated after every optimizer step."""

    def __init__(self, parameters: Mapping[str, Tensor], steps: int) -> None:
        """Start from the parameters as they are now."""
        self.parameters, self.steps = dict(parameters), steps
        self.tensors = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    def grow(self) -> None:
        for name, tensor in self.tensors.items():
            add_rows(tensor, len(self.parameters[name]))

    @torch.no_grad()
    def update(self) -> None:
        rate, self.steps = max(1 / _WINDOW_STEPS, 4 / (self.steps + 4)), self.steps + 1
        if self.tensors:
            torch._foreach_lerp_([*self.tensors.values()], [*self.parameters.values()], rate)
