"""Turn a round's examples into this worker's batches, on its device."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cl_runtime.features.examples import Examples
from cl_runtime.learning.compute.batch import Batch, map_tensors
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.learning.compute.prefetch import prefetch
from cl_runtime.learning.model import Model

Rows = NDArray[np.int64]
_Shard = tuple[Rows | slice, NDArray[np.float32]]
"""This worker's rows of a step, and each one's fraction of the step's weight."""


class BatchLoader:
    """Small rows are preprocessed once. Text, images and bytes are prefetched batch by batch."""

    def __init__(
        self,
        model: Model,
        examples: Examples,
        context: DistributedContext,
        teacher_predictions: NDArray[Any] | None = None,
    ) -> None:
        self._model, self.examples, self._context = model, examples, context
        self._teacher_predictions = teacher_predictions
        self._all_rows: Batch | None = None
        if not model.config.features.has_payloads:
            loaded = self._load_shard((slice(None), np.empty(0, np.float32)))
            self._all_rows = map_tensors(lambda tensor: tensor.to(context.device), loaded)

    def iterate_batches(self, steps: Sequence[Rows]) -> Iterator[Batch]:
        """`steps` holds the rows of each global batch."""
        shards = [self._get_shard(rows) for rows in steps]
        if self._all_rows:
            sizes = [len(weight) for _, weight in shards]
            rows, weights = (
                torch.from_numpy(np.concatenate(arrays)).to(self._context.device).split(sizes)
                for arrays in zip(*shards, strict=True)
            )
            return map(self._select_rows, rows, weights)
        return prefetch(self._load_shard, shards, self._context.device)

    def _get_shard(self, rows: Rows) -> _Shard:
        weight, own_rows = (
            self.examples.weight,
            rows[self._context.rank :: self._context.world_size],
        )
        if not len(own_rows):
            # With fewer rows than workers, a row of zero weight keeps this one in the collectives.
            return rows[:1], np.zeros(1, np.float32)
        return own_rows, (weight[own_rows] / weight[rows].sum()).astype(np.float32)

    def _load_shard(self, shard: _Shard) -> Batch:
        (rows, weight), teacher = shard, self._teacher_predictions
        examples = self.examples[rows]
        return Batch(
            self._model.inputs(examples),
            torch.tensor(examples.label),
            torch.from_numpy(weight),
            None if teacher is None else torch.from_numpy(teacher[rows]),
        )

    def _select_rows(self, rows: Tensor, weight: Tensor) -> Batch:
        assert self._all_rows
        inputs, label, _, teacher = self._all_rows
        return Batch(
            {name: tensor.index_select(0, rows) for name, tensor in inputs.items()},
            label.index_select(0, rows),
            weight,
            None if teacher is None else teacher[rows],
        )
