"""Inference over any number of examples, in chunks."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cl_runtime.features.examples import Examples
from cl_runtime.learning.compute.prefetch import prefetch
from cl_runtime.learning.model import Inputs, Model

Forward = Callable[[Inputs], Tensor]
_CHUNK_ROWS, _LARGE_CHUNK_ROWS = 2048, 64


class ForwardPass:
    """Computes a model's predictions. Running out of memory halves a large model's chunks."""

    def __init__(self, model: Model, device: str) -> None:
        self._model, self._device = model, device
        self._large_chunk_rows = _LARGE_CHUNK_ROWS

    @torch.inference_mode()
    def predict(self, forward: Forward, examples: Examples) -> NDArray[np.float64]:
        is_large = self._model.config.features.has_payloads and len(examples)
        outputs = (self._run_large if is_large else self._run_small)(forward, examples)
        return self._model.predictions(outputs.cpu().double()).numpy()

    def _run_small(self, forward: Forward, examples: Examples) -> Tensor:
        outputs = []
        for start in range(0, max(len(examples), 1), _CHUNK_ROWS):
            is_whole = len(examples) <= _CHUNK_ROWS
            inputs = self._model.inputs(examples if is_whole else examples[start:][:_CHUNK_ROWS])
            outputs.append(forward({name: x.to(self._device) for name, x in inputs.items()}))
        return torch.cat(outputs)

    def _run_large(self, forward: Forward, examples: Examples) -> Tensor:
        """Rows are sorted by size, so that a chunk needs little padding."""
        payloads = (examples.inputs[kind] for kind in self._model.config.features.payload_columns)
        sizes = np.frompyfunc(len, 1, 1)(np.hstack([*payloads])).sum(1).astype(np.int64)
        order = np.argsort(-sizes, kind="stable")

        def load(rows: NDArray[np.intp]) -> Inputs:
            return self._model.inputs(examples[rows])

        while True:
            chunk_rows = min(self._large_chunk_rows, len(examples))
            chunks = np.split(order, range(chunk_rows, len(order), chunk_rows))
            try:
                outputs = torch.cat([*map(forward, prefetch(load, chunks, self._device))]).cpu()
                return outputs[torch.from_numpy(np.argsort(order))]
            except torch.OutOfMemoryError:
                if chunk_rows == 1:
                    raise
                self._large_chunk_rows = chunk_rows // 2
