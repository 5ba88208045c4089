"""The predictions that a worker reports for rows before it trains on them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from cl_runtime.tasks import Task


@dataclass(frozen=True)
class Scores:
    """Labelled rows, in the order in which they arrived, and each version's predictions."""

    predictions: dict[int, NDArray[np.float64]]
    """By version, as `Task.to_predictions` gives them."""
    label: NDArray[np.float64]
    """From `Task.encode_labels`, such as an index into `classes`."""
    weight: NDArray[np.float64]
    event_time: NDArray[np.float64]
    """NaN if the config has no event time."""
    label_time: NDArray[np.float64]
    classes: tuple[str, ...] = ()
    """The columns of every version's predictions. A version gives 0 to one it never saw."""
    slices: dict[str, NDArray[np.str_]] = field(default_factory=dict)
    """Each row's value in `guards.columns`."""
    reference: "Scores | None" = None
    """The same versions' predictions on the reference set: the last rows of history, in order."""

    def compute_loss(self, task: Task, version: int) -> NDArray[np.float64]:
        """The version's loss on each row."""
        return task.compute_loss(self.predictions[version], self.label)

    def compute_residuals(self, task: Task, version: int) -> NDArray[np.float64]:
        """The version's signed, bounded error on each row."""
        return task.compute_residuals(self.predictions[version], self.label, self.classes)
