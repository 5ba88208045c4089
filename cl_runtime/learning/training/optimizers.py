"""The built-in table model's optimizers."""

from collections.abc import Iterable
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_MOMENTUM = 0.95
_NOISE_FRACTION = 2 * (1 - _MOMENTUM) / (1 + _MOMENTUM)
"""Twice the fraction of a squared gradient that remains in the momentum of pure noise."""
_MAX_STEP_SCALE = 10
_NEWTON_SCHULZ_STEPS = 3
_A, _B, _C = 3.4445, -4.775, 2.0315


class _EagerOptimizer(Optimizer):
    """Omits the wrappers for PyTorch's compiler, whose import is a third of a worker's startup."""

    add_param_group = unwrap(Optimizer.add_param_group)
    state_dict = unwrap(Optimizer.state_dict)
    load_state_dict = unwrap(Optimizer.load_state_dict)

    def _patch_step_function(self) -> None:
        """Hooks and profiler marks cost more than a small step does."""


class AdamW(_EagerOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW` that does not import the compiler."""

    step = torch.no_grad()(unwrap(torch.optim.AdamW.step))


class RowOptimizer(_EagerOptimizer):
    """Adagrad with exponential decay and one accumulator per row, for sparse gradients.

    A new id takes steps of `lr`; a frequent one settles at `lr * sqrt(1 - decay)`.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, decay: float = 0.99) -> None:
        super().__init__(parameters, {"lr": lr, "decay": decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is None:
                    continue
                if not self.state[table]:
                    self.state[table]["squares"] = table.new_zeros(len(table), 1)
                squares, gradient = self.state[table]["squares"], table.grad.coalesce()
                rows, values = gradient.indices()[0], gradient.values()
                accumulated = values.square().mean(1, keepdim=True)
                accumulated.add_(squares.index_select(0, rows), alpha=group["decay"])
                squares.index_copy_(0, rows, accumulated)
                table.index_add_(
                    0, rows, values / accumulated.sqrt_().add_(1e-6), alpha=-group["lr"]
                )


class Muon(_EagerOptimizer):
    """Orthogonalizes each matrix's update (Jordan and others, 2024).

    That suits inputs as correlated as live features. `torch.optim.Muon` works in bfloat16, which is
    slow on most CPUs, and would make the weights depend on the number of workers. An orthogonalized
    update has a constant norm, so it is scaled by the gradients' signal-to-noise ratio.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__([{"params": matrices}], {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in (matrix for matrix in group["params"] if matrix.grad is not None):
                if not (state := self.state[matrix]):
                    state["momentum"] = torch.zeros_like(matrix)
                    state["squares"] = matrix.grad.square().sum()
                momentum = state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                squares = state["squares"].lerp_(matrix.grad.square().sum(), 1 - _MOMENTUM)
                scale = (momentum.square().sum() / (_NOISE_FRACTION * squares + 1e-30)).clamp(
                    1, _MAX_STEP_SCALE
                )
                step = _orthogonalize(matrix.grad.lerp(momentum, _MOMENTUM))
                matrix.addcmul_(step, scale, value=-group["lr"])


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Push the singular values toward 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = matrix / torch.linalg.vector_norm(matrix).add_(1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=_B, alpha=_C), matrix, beta=_A)
    return matrix
