"""The `Task` interface.

Every process imports the task modules, so they import PyTorch only inside the methods that use it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.data.parsing import columns, values
from cl_runtime.tasks.aggregation import LabelAggregation
from cl_runtime.tasks.monitoring import LabelMonitoring

if TYPE_CHECKING:
    from torch import Tensor

    from cl_runtime.config.model import ModelConfig
    from cl_runtime.tasks.quadratic_approximation import QuadraticApproximation

Floats = NDArray[np.float64]
Classes = tuple[str, ...]
Loss = Callable[["Tensor", "Tensor"], "Tensor"]

MAX_VALUE = 1e30
"""The largest magnitude of a valid prediction, and of an error."""
TASK_CLASSES: dict[str, type[Task]] = {}
"""By name. Defining a subclass with a `name` adds it."""


class Task(ABC):
    """The meaning of labels and predictions. The defaults suit one numeric label per row.

    A row's raw value is parsed into a *label*. A network maps the row to *outputs*, such as
    logits. These become a *prediction*, such as class probabilities, which the gate scores, and
    that becomes the *answer* that a client receives. Each array has one entry per row on axis 0.

    A subclass sets `name` and implements `compute_training_loss` and `compute_loss`.
    """

    name: ClassVar[str]
    """The value of `label.task` that selects it."""
    label_type: ClassVar[pa.DataType] = pa.float64()
    answer_type: ClassVar[pa.DataType] = pa.float64()
    prediction_range: ClassVar[tuple[float, float]] = -MAX_VALUE, MAX_VALUE
    """A version that predicts outside it is rejected."""
    has_label_units: ClassVar[bool] = False
    """Whether outputs are in the label's units, so that models must standardize them."""
    guard_metrics: ClassVar[tuple[str, ...]] = ("flag_rate", "ndcg")
    """The kinds of `guards.metrics` that apply."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASK_CLASSES[cls.name] = cls

    def check_config(self) -> None:
        """Raise ValueError if a label setting does not apply to this task."""
        label, feedback = self.config.label, self.config.feedback
        if label.positive is not None:
            raise ValueError("label.positive is for a binary task")
        if feedback.keep_negatives < 1:
            raise ValueError("feedback.keep_negatives is for a binary task")
        if isinstance(feedback.default, str) and pa.types.is_floating(self.label_type):
            raise ValueError(f"feedback.default must be a number for {self.name}")

    # Labels

    def create_label_parser(self, spelling: values.ValueParser) -> columns.ColumnConverter:
        """The converter from raw values to `label_type`."""
        limit = values.MAX_LABEL
        convert_column = partial(columns.convert_numbers, spelling, -limit, limit)
        return columns.ColumnConverter(
            self.label_type, spelling.parse_regression_label, convert_column
        )

    def encode_labels(self, column: pa.ChunkedArray) -> tuple[Floats, Classes]:
        """Parsed labels as numbers, NaN for null, and the classes that the numbers refer to."""
        return np.asarray(column.to_numpy(zero_copy_only=False), np.float64), ()

    def to_targets(self, label: Floats, output_count: int) -> Floats:
        """The labels with a column per output. A row that no output can match is NaN."""
        return label[:, None]

    # Classes: names of outputs, which are learned from the labels and so differ between versions

    def count_outputs(self, classes: Classes) -> int:
        """The width of a network's output layer."""
        return max(len(classes), 1)

    def find_classes(self, label: Floats, classes: Classes) -> Classes:
        """Those of `classes` that occur in `label`."""
        return ()

    def reindex_labels(self, label: Floats, classes: Classes, new_classes: Classes) -> Floats:
        """Labels that refer to `classes`, made to refer to `new_classes`."""
        return label

    def reindex_predictions(
        self, predictions: NDArray[Any], classes: Classes, new_classes: Classes, fill: float = 0
    ) -> NDArray[Any]:
        """Predictions for `new_classes`, with `fill` for those that `classes` lacks."""
        return predictions

    # Predictions

    def to_predictions(self, outputs: Tensor) -> Tensor:
        """Apply the inverse link function to float64 outputs."""
        return outputs[:, 0]

    def to_answers(self, predictions: Floats, classes: Classes) -> NDArray[Any]:
        """What clients receive, as values of `answer_type`."""
        return predictions

    # Training

    @abstractmethod
    def compute_training_loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        """Each row's differentiable loss."""

    def compute_standardized_loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        """With `has_label_units`: the training loss for labels of mean 0 and variance 1."""
        return self.compute_training_loss(outputs, label)

    def compute_distillation_loss(self, outputs: Tensor, teacher: Tensor, loss: Loss) -> Tensor:
        """Each row's loss against a teacher's predictions, which are NaN for a class that it lacks.

        By default they are soft labels for `loss`, the model's training loss.
        """
        return loss(outputs, teacher)

    def estimate_bias(self, label_mean: float, row_count: int) -> float:
        """The prior mean of the output layer's bias."""
        return 0

    def create_approximation(self) -> QuadraticApproximation | None:
        """The loss for second-order learners. With None, the built-in model is a plain network."""
        return None

    # Evaluation

    @property
    def loss_name(self) -> str:
        """What reports call `compute_loss`."""
        return f"{self.name} loss"

    @property
    def min_positives(self) -> int:
        """The nonzero labels, and the zero labels, that a winner must have been scored on."""
        return 0

    @abstractmethod
    def compute_loss(self, predictions: Floats, label: Floats) -> Floats:
        """Each row's loss at the gate. It is finite, and largest for a NaN prediction."""

    def compute_information(self, predictions: Floats, label: Floats) -> Floats:
        """From 0 to 1, how well each row separates models: little if its label was near certain."""
        return np.full(len(label), 0.5)

    def compute_residuals(self, predictions: Floats, label: Floats, classes: Classes) -> Floats:
        """A signed error from -1 to 1 for each row, from which autocorrelation is measured."""
        return np.sign(replace_nonfinite(label - predictions))

    def compute_spread(self, predictions: Floats) -> float:
        """How much predictions vary between rows. It is 0 for a model that has collapsed."""
        return float(np.abs(predictions - np.median(predictions, axis=0)).mean())

    def compute_row_metrics(self, predictions: Floats, label: Floats) -> dict[str, Floats]:
        """For each reported metric, one number per row, from which `reduce_metrics` computes it."""
        return {"loss": self.compute_loss(predictions, label)}

    def reduce_metrics(
        self, row_metrics: dict[str, Floats], label: Floats, weight: Floats
    ) -> dict[str, float]:
        """The metrics that these rows define. The sum of `weight` is positive."""
        return {name: float(np.average(row, weights=weight)) for name, row in row_metrics.items()}

    def compute_metrics(
        self, predictions: Floats, label: Floats, weight: Floats
    ) -> dict[str, float]:
        """The reported metrics of labelled rows. Subclasses override the two steps above."""
        if not weight.sum():
            return {}
        return self.reduce_metrics(self.compute_row_metrics(predictions, label), label, weight)

    # Label statistics

    def create_aggregation(self) -> LabelAggregation:
        """What live features aggregate."""
        return LabelAggregation()

    def create_monitoring(self) -> LabelMonitoring:
        """What label monitoring counts and scores."""
        return LabelMonitoring()


def replace_nonfinite(errors: Floats) -> Floats:
    """The errors, with 0 for NaN and infinity."""
    return np.where(np.isfinite(errors), errors, 0)
