"""A bounded sample of old rows, which are trained again with new ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.examples import Examples

HORIZON = 4
"""A row's mean lifetime in the buffer, as a multiple of the capacity."""


class ReplayBuffer:
    """A reservoir sample of the rows trained so far, biased toward recent ones."""

    def __init__(self, capacity: int, tensors: Mapping[str, NDArray[Any]], seen_rows: int) -> None:
        self._capacity = capacity
        self._seen_rows = seen_rows
        self.tensors = {name: array[:capacity].copy() for name, array in tensors.items()}

    def __len__(self) -> int:
        return len(self.tensors.get("label", ()))

    def add(self, examples: Examples, generator: np.random.Generator) -> None:
        row_count = len(examples)
        free_count = min(self._capacity - len(self), row_count)
        row_numbers = self._seen_rows + 1 + np.arange(free_count, row_count)
        slots = generator.integers(np.minimum(row_numbers, HORIZON * self._capacity + 1))
        accepted = np.flatnonzero(slots < min(self._capacity, len(self) + free_count))
        for name, new in _to_arrays(examples).items():
            if free_count:
                self.tensors[name] = np.concatenate(
                    [self.tensors.get(name, new[:0]), new[:free_count]]
                )
            if len(accepted):
                self.tensors[name][slots[accepted]] = new[free_count + accepted]
        self._seen_rows += row_count

    def append_sample(
        self, examples: Examples, count: int, generator: np.random.Generator
    ) -> Examples:
        """`examples`, followed by up to `count` rows sampled from the buffer."""
        count = min(count, len(self))
        if not count:
            return examples
        indices = generator.choice(len(self), count, replace=False)
        arrays = {
            name: np.concatenate([new, self.tensors[name][indices]])
            for name, new in _to_arrays(examples).items()
        }
        label, weight = arrays.pop("label"), arrays.pop("weight")
        no_time = np.full(len(label), np.nan)
        return Examples(arrays, label, weight, no_time, no_time, examples.classes)


def _to_arrays(examples: Examples) -> dict[str, NDArray[Any]]:
    return {**examples.inputs, "label": examples.label, "weight": examples.weight}
