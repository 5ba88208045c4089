"""The interface between the runtime and a network."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from cl_runtime.config.model import ModelConfig
from cl_runtime.features.examples import Examples
from cl_runtime.tasks import get_task

Inputs = dict[str, Tensor]


class Model(nn.Module):
    """A network with its preprocessing. All that it learns must be in its `state_dict`.

    `forward` takes `Inputs` and returns logits or values: (n, 1), or (n, classes).
    """

    cached = False
    """Whether `inputs` runs a frozen part of the network, and caches its outputs."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.pins: dict[str, NDArray[Any]] = {}
        """What `pinned` kept while it was built."""

    def observe(self, examples: Examples) -> None:
        """Called with a round's new rows before training, to update statistics and grow tables."""

    def tried(self, trial: Self, unseen: Examples) -> None:
        """In a first fit, after `observe`: `trial` is a copy trained on all rows but `unseen`."""

    def inputs(self, examples: Examples) -> Inputs:
        """Preprocess examples into CPU tensors, each with one row for each example.

        It may run in another thread, ahead of training: it must change nothing, nor draw at random.
        """
        raise NotImplementedError

    def loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        """The loss of each row."""
        return get_task(self.config).compute_training_loss(outputs, label)

    def distillation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        """Each row's loss against a teacher's predictions. A class that it lacks is NaN."""
        return get_task(self.config).compute_distillation_loss(outputs, taught, self.loss)

    def predictions(self, outputs: Tensor) -> Tensor:
        """Probabilities or values, from float64 outputs on the CPU."""
        return get_task(self.config).to_predictions(outputs)

    def optimizers(self) -> "list[torch.optim.Optimizer]":
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return [torch.optim.Adam(trained, self.config.training.learning_rate, fused=True)]

    def averaged(self) -> dict[str, Tensor]:
        """The parameters, by name, that a version takes as their average over recent steps."""
        return {}

    def saved(self) -> dict[str, Tensor]:
        """The `state_dict`, less the frozen weights of a pretrained base."""
        state = self.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if not hasattr(tensor, "in_base")}

    def arrays(self) -> dict[str, NDArray[Any]]:
        """A copy of the tensors that make up a version."""
        return {name: to_array(tensor) for name, tensor in self.saved().items()} | self.pins

    def restore(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        """Load saved `tensors`, which may have more rows than the model was built with."""
        for name, tensor in self.saved().items():
            tensor.data = match_layout(
                torch.tensor(tensors[name], dtype=tensor.dtype, device=tensor.device), tensor
            )


class Head(nn.Module):
    """An output layer for any task. It grows with the classes, and scales a regression's output."""

    scale: Tensor

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self._task = get_task(config)
        output_count = self._task.count_outputs(())
        self.weight = nn.Parameter(torch.zeros(output_count, width))
        self.bias = nn.Parameter(torch.zeros(output_count))
        self.register_buffer("scale", torch.zeros(2))

    def grow(self, classes: int) -> None:
        add_rows(self.weight, classes)
        add_rows(self.bias, classes)

    def observe(self, examples: Examples) -> None:
        self.grow(self._task.count_outputs(examples.classes))
        if self._task.has_label_units and not self.scale[1]:
            low, centre, high = np.quantile(examples.label, [0.05, 0.5, 0.95])
            self.scale.copy_(torch.tensor([centre, (high - low) / 3 or max(abs(centre), 1)]))

    def forward(self, features: Tensor, offset: Tensor | None = None) -> Tensor:
        device_type = features.device.type
        is_mixed = torch.is_autocast_enabled(device_type)
        # bfloat16 has under three digits, too few for a prediction.
        with torch.autocast(device_type, enabled=False) if is_mixed else nullcontext():
            outputs = functional.linear(features.to(self.weight.dtype), self.weight, self.bias)
        outputs = outputs.float()
        outputs = outputs if offset is None else outputs + offset
        return self.scale[0] + self.scale[1] * outputs if self._task.has_label_units else outputs


def find_heads(model: Model) -> list[Head]:
    return [module for module in model.modules() if isinstance(module, Head)]


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A copy on the CPU. NumPy has no bfloat16, which float32 holds exactly."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


def match_layout(tensor: Tensor, template: Tensor) -> Tensor:
    """`tensor` with the strides of a `template` of its shape, such as those of channels-last."""
    if template.is_contiguous() or tensor.shape != template.shape:
        return tensor
    return torch.empty_like(template, dtype=tensor.dtype).copy_(tensor)


def add_rows(tensor: Tensor, rows: int) -> None:
    """Grow a parameter or buffer in place to `rows` rows. The new ones are zero."""
    if rows > len(tensor):
        padding = tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])
        tensor.data = torch.cat([tensor.data, padding])
