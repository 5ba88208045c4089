"""Sum gradients over the workers of a group."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from cl_runtime.learning.compute.context import DistributedContext


def sum_gradients(parameters: Sequence[Tensor], context: DistributedContext) -> None:
    """Workers may use different dense parameters in a step, but the same sparse ones."""
    dense = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = _sum_sparse(parameter.grad.coalesce(), context)
        else:
            dense.append(parameter)
    parts = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in dense]
    used = torch.tensor([float(p.grad is not None) for p in dense])
    flat = torch.cat([*parts, used.to(context.device, non_blocking=True)])
    distributed.all_reduce(flat)
    *totals, used = flat.split([*map(len, parts), len(dense)])
    for i, (parameter, total) in enumerate(zip(dense, totals, strict=True)):
        if parameter.grad is not None:
            parameter.grad.copy_(total.view(parameter.shape))
        elif used[i]:
            parameter.grad = torch.empty_like(parameter).copy_(total.view(parameter.shape))


def _sum_sparse(gradient: Tensor, context: DistributedContext) -> Tensor:
    """NCCL has no sparse reduction, so each worker fills its own part of a dense buffer."""
    rows, values = gradient.indices()[0], gradient.values()
    counts = rows.new_zeros(context.world_size)
    counts[context.rank] = len(rows)
    distributed.all_reduce(counts)
    start, total = int(counts[: context.rank].sum()), int(counts.sum())
    gathered = []
    for part in (rows, values):
        buffer = part.new_zeros(total, *part.shape[1:])
        buffer[start : start + len(rows)] = part
        distributed.all_reduce(buffer)
        gathered.append(buffer)
    return torch.sparse_coo_tensor(
        gathered[0][None], gathered[1], gradient.shape, check_invariants=False
    )
