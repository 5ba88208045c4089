"""The reference set: the last rows of the first fit, on which guards check every version."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.examples import Examples
from cl_runtime.learning.interfaces import Predictor

REFERENCE_ROWS = 1024


class ReferenceSet:
    """The reference examples, with a cache of each version's predictions on them."""

    def __init__(self, tensors: Mapping[str, NDArray[Any]], classes: tuple[str, ...]) -> None:
        self.tensors = dict(tensors)
        """Never changed, so that snapshots can share them."""
        inputs = dict(tensors)
        label, weight = inputs.pop("label", np.empty(0)), inputs.pop("weight", np.empty(0))
        no_time = np.full(len(label), np.nan)
        self.examples = Examples(inputs, label, weight, no_time, no_time, classes)
        self._predictions: WeakKeyDictionary[Predictor, NDArray[np.float64]] = WeakKeyDictionary()

    @classmethod
    def from_examples(cls, examples: Examples) -> "ReferenceSet":
        """Labels must be indices into the learner's classes, which only ever grow."""
        last_rows = examples[-REFERENCE_ROWS:]
        arrays = {**last_rows.inputs, "label": last_rows.label, "weight": last_rows.weight}
        return cls({name: array.copy() for name, array in arrays.items()}, examples.classes)

    def predict(self, predictor: Predictor) -> NDArray[np.float64]:
        """Computed once for each version."""
        if predictor not in self._predictions:
            self._predictions[predictor] = predictor.predict(self.examples)
        return self._predictions[predictor]
