"""The tensors of one training step, and functions over nested tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from cl_runtime.learning.model import Inputs


class Batch(NamedTuple):
    """One worker's rows of a step."""

    inputs: Inputs
    label: Tensor
    weight: Tensor
    """Each row's fraction of the total weight of the step, over all workers."""
    teacher_predictions: Tensor | None


def map_tensors[T](function: Callable[[Tensor], Any], value: T) -> T:
    """Apply `function` to each tensor of a tensor, a dict of them, a `Batch` or None."""
    result: Any = value
    if isinstance(value, Tensor):
        result = function(value)
    elif isinstance(value, dict):
        result = {name: function(tensor) for name, tensor in value.items()}
    elif isinstance(value, Batch):
        result = Batch._make(map_tensors(function, field) for field in value)
    return result
