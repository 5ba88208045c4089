"""Optimizer steps on global batches, shared among any number of workers."""

import logging
import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from cl_runtime.config.model import ModelConfig
from cl_runtime.learning.compute.batch import Batch, map_tensors
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.learning.model import Model
from cl_runtime.learning.training.gradient_reduction import sum_gradients

logger = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """Scalars on the device, so that the host need not wait for a step."""

    loss: Tensor
    """This worker's part of the weighted mean loss."""
    gradient_norm: Tensor
    """Over all workers. If it is not finite, the step was skipped."""


class StepExecutor:
    """Runs a model's forward pass, backward pass and optimizers."""

    def __init__(
        self, model: Model, optimizers: Sequence[Optimizer], context: DistributedContext
    ) -> None:
        self._model, self._optimizers, self._context = model, optimizers, context
        self._training = training = model.config.training
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._forward = torch.compile(model, dynamic=True) if training.compile else model
        self._autocast = _make_autocast(model.config, context.device)
        self._max_micro_batch_size = sys.maxsize
        self._can_skip_on_device = all(map(_is_fused_adam, optimizers))

    def run_step(self, batch: Batch) -> StepResult:
        loss = self._accumulate_gradients(batch)
        if self._context.world_size > 1:
            sum_gradients(self._parameters, self._context)
        return StepResult(loss, self._apply_gradients())

    def _accumulate_gradients(self, batch: Batch) -> Tensor:
        """Returns the loss. When memory runs out, starts again with half the micro-batch size."""
        row_count = len(batch.label)
        size = min(math.ceil(row_count / self._training.accumulate), self._max_micro_batch_size)
        try:
            if size == row_count:
                return self._backpropagate(batch)
            slices = (slice(start, start + size) for start in range(0, row_count, size))
            losses = [self._backpropagate(map_tensors(itemgetter(rows), batch)) for rows in slices]
            return torch.stack(losses).sum()
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        # Outside the handler, whose traceback holds the activations.
        self._max_micro_batch_size = math.ceil(size / 2)
        logger.warning("out of memory: micro-batch size lowered to %d", self._max_micro_batch_size)
        self._model.zero_grad()
        return self._accumulate_gradients(batch)

    def _backpropagate(self, batch: Batch) -> Tensor:
        with self._autocast:
            outputs = self._forward(batch.inputs)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        losses = self._model.loss(outputs, batch.label)
        if batch.teacher_predictions is not None:
            distance = self._model.distillation(outputs, batch.teacher_predictions)
            losses = losses.add(distance, alpha=self._training.distill)
        loss = losses.float() @ batch.weight
        loss.backward()
        return loss.detach()

    def _apply_gradients(self) -> Tensor:
        """Clip and apply the gradients, unless they are not finite. Returns their norm."""
        dense = {p: p.grad for p in self._parameters if p.grad is not None and not p.grad.is_sparse}
        gradients = list(dense.values())
        norms = torch._foreach_norm(gradients or [self._parameters[0].new_zeros(1)])
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        if self._training.clip:
            torch.nn.utils.clip_grads_with_norm_(list(dense), self._training.clip, norm)
        if self._can_skip_on_device:
            for optimizer in self._optimizers:
                # Fused Adam reads this on the device, as it does for `torch.amp.GradScaler`.
                vars(optimizer)["found_inf"] = norm.isfinite().logical_not().float()
        if self._can_skip_on_device or math.isfinite(norm.item()):
            for optimizer in self._optimizers:
                optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        return norm


def _is_fused_adam(optimizer: Optimizer) -> bool:
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and all(group["fused"] for group in optimizer.param_groups)


def _make_autocast(config: ModelConfig, device: str) -> AbstractContextManager[None]:
    precision, device_type = config.training.precision, device.partition(":")[0]
    is_large_on_gpu = device_type == "cuda" and config.features.has_payloads
    is_faster = is_large_on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bfloat16" or (precision == "auto" and is_faster):
        return torch.autocast(device_type, torch.bfloat16)
    return nullcontext()
