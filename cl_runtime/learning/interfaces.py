"""What the runtime requires of any kind of model. `cl_runtime.testing` checks it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.examples import Examples
from cl_runtime.policies.planning.plans import TrainingPlan
from cl_runtime.store.checkpoints.snapshot import Snapshot
from cl_runtime.tasks import Task

if TYPE_CHECKING:
    from cl_runtime.learning.inference.reference_set import ReferenceSet


@dataclass(frozen=True)
class TrainingProgress:
    """What one round's training did."""

    loss: float | None = None
    steps: int = 0
    reused_rows: int = 0
    """Rows trained beyond one pass over the new ones."""
    skipped_steps: int = 0
    """Steps whose gradients were not finite."""


class Predictor(ABC):
    """A saved version. It never changes, and a row's prediction does not depend on its batch."""

    task: Task
    classes: tuple[str, ...] = ()
    needs_repacking = False
    """Whether its features differ from the config's, so that it needs `Examples.rows`."""

    @abstractmethod
    def predict(self, examples: Examples) -> NDArray[np.float64]:
        """One prediction for each example, in the task's form, with a column for each class."""

    def compute_answers(self, examples: Examples) -> list[Any]:
        """What clients receive. Raises ValueError if a prediction is not finite."""
        predictions = self.predict(examples)
        if not np.isfinite(predictions).all():
            raise ValueError("the model gave an output that is not a finite number")
        return list(self.task.to_answers(predictions, self.classes).tolist())


class Learner(ABC):
    """The model that keeps training. The same snapshot, examples and plan give the same result."""

    reference: "ReferenceSet | None" = None
    """The rows on which guards check every version, if it keeps any."""

    @abstractmethod
    def train(
        self, examples: Examples, plan: TrainingPlan, teacher: Predictor | None = None
    ) -> TrainingProgress:
        """Train one round. Every example has a label and a positive weight.

        With `training.distill`, predictions are regularised toward those of the `teacher`.
        """

    @abstractmethod
    def predict(self, examples: Examples) -> NDArray[np.float64]:
        """What the `Predictor` of a snapshot taken now would predict."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """A copy of all that resuming needs. A `Predictor` gets only its MODEL tensors."""

    def compute_quality_metrics(self, examples: Examples) -> dict[str, float]:
        """Metrics of the present weights, to be stored with their version."""
        return {}
