"""Multiclass classification, with classes that appear over time."""

from __future__ import annotations

import zlib
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import scipy  # It imports `scipy.special` on first use.
from numpy.typing import NDArray

from cl_runtime.data.parsing import columns, values
from cl_runtime.features.hashing import hash_strings, to_float_keys
from cl_runtime.features.live import aggregation_inputs
from cl_runtime.tasks.aggregation import PRIOR_ROWS, LabelAggregation, clip_total
from cl_runtime.tasks.base import Classes, Floats, Loss, replace_nonfinite
from cl_runtime.tasks.classification import MAX_LOGIT_STEP, Classification, LogLossApproximation
from cl_runtime.tasks.monitoring import BUCKET_COUNT, LabelMonitoring

if TYPE_CHECKING:
    from torch import Tensor


class Multiclass(Classification):
    """The label indexes the classes. A prediction has a probability for each class, and the answer
    is the name of the likeliest."""

    name = "multiclass"
    label_type = answer_type = pa.string()
    guard_metrics = ()

    def create_label_parser(self, spelling: values.ValueParser) -> columns.ColumnConverter:
        convert_column = partial(columns.convert_categories, spelling)
        return columns.ColumnConverter(self.label_type, spelling.parse_category, convert_column)

    def encode_labels(self, column: pa.ChunkedArray) -> tuple[Floats, Classes]:
        encoded = column.combine_chunks().dictionary_encode()
        return super().encode_labels(encoded.indices)[0], tuple(encoded.dictionary.to_pylist())

    def to_targets(self, label: Floats, output_count: int) -> Floats:
        targets = np.asarray(label[:, None] == np.arange(output_count), np.float64)
        targets[label >= output_count] = np.nan
        return targets

    def find_classes(self, label: Floats, classes: Classes) -> Classes:
        return tuple(classes[int(index)] for index in np.unique(label))

    def reindex_labels(self, label: Floats, classes: Classes, new_classes: Classes) -> Floats:
        indices = _find_indices(classes, new_classes)
        return np.where(indices < 0, np.nan, indices)[label.astype(np.intp)]

    def reindex_predictions(
        self, predictions: NDArray[Any], classes: Classes, new_classes: Classes, fill: float = 0
    ) -> NDArray[Any]:
        if classes == new_classes:
            return predictions
        padded = np.pad(predictions, ((0, 0), (0, 1)), constant_values=fill)
        return padded.take(_find_indices(new_classes, classes), axis=1)

    def to_predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def to_answers(self, predictions: Floats, classes: Classes) -> NDArray[Any]:
        return np.array(classes, object)[predictions.argmax(1)]

    def compute_training_loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, label.long(), reduction="none")

    def compute_distillation_loss(self, outputs: Tensor, teacher: Tensor, loss: Loss) -> Tensor:
        known = outputs.masked_fill(teacher.isnan(), -1e4)
        return -(known.log_softmax(1) * teacher.nan_to_num()).sum(1)

    def create_approximation(self) -> SoftmaxApproximation:
        return SoftmaxApproximation()

    def compute_likelihood(self, predictions: Floats, label: Floats) -> Floats:
        return predictions[np.arange(len(predictions)), label.astype(np.intp)]

    def compute_residuals(self, predictions: Floats, label: Floats, classes: Classes) -> Floats:
        """Of a random projection: each class stands for a number derived from its name."""
        codes = np.array([zlib.crc32(name.encode()) / 2**32 for name in classes])
        return replace_nonfinite(codes[label.astype(np.intp)] - predictions @ codes).clip(-1, 1)

    def compute_row_metrics(self, predictions: Floats, label: Floats) -> dict[str, Floats]:
        return {
            "log_loss": self.compute_loss(predictions, label),
            "accuracy": (predictions.argmax(axis=1) == label).astype(float),
        }

    def create_aggregation(self) -> ShareAggregation:
        live = self.config.features.live
        names = tuple(f"share{index}" for index in range(live.max_classes if live else 0))
        return ShareAggregation(names, min_spread=0.25)

    def create_monitoring(self) -> MulticlassMonitoring:
        return MulticlassMonitoring()


class SoftmaxApproximation(LogLossApproximation):
    """The log loss of a softmax. Twice the largest diagonal entry bounds its Hessian."""

    def compute_loss(self, output: Floats, target: Floats, error: float) -> Floats:
        return np.asarray((-target * scipy.special.log_softmax(output, 1)).sum(-1))

    def compute_newton_step(
        self, output: Floats, target: Floats, error: float
    ) -> tuple[Floats, Floats]:
        return self.compute_bounded_step(scipy.special.softmax(output, 1), target, 2)

    def compute_directional_terms(
        self, output: Floats, target: Floats, error: float, direction: Floats
    ) -> tuple[Floats, Floats]:
        """Along one direction the exact curvature is cheap: a variance under the probabilities."""
        probability = scipy.special.softmax(output, 1)
        curvature, step = self.compute_bounded_step(probability, target, 2)
        weight = probability * (1 - 1 / MAX_LOGIT_STEP) + target / MAX_LOGIT_STEP
        centred = direction - (weight * direction).sum(1, keepdims=True)
        return (weight * centred**2).sum(1), (curvature * step * direction).sum(1)


class ShareAggregation(LabelAggregation):
    """The share of each of the first classes seen."""

    def encode_labels(self, column: pa.ChunkedArray) -> Floats:
        return to_float_keys(hash_strings(column))

    def compute_increments(self, observations: Floats, state: Floats) -> tuple[Floats, Floats]:
        return aggregation_inputs.compute_class_weights(observations, state, len(self.names))

    def compute_estimates(
        self, weight: Floats, total: Floats, overall_weight: Floats, overall_total: Floats
    ) -> Floats:
        prior = clip_total(overall_total, overall_weight) / (overall_weight + 1)
        return (clip_total(total, weight) + PRIOR_ROWS * prior) / (weight + PRIOR_ROWS)


class MulticlassMonitoring(LabelMonitoring):
    """Classes are scored one against the rest, by the hash of their name."""

    output_count = BUCKET_COUNT

    def encode_labels(self, label: Floats, classes: Classes) -> Floats:
        hashes = hash_strings(pa.array(classes)) >> np.uint64(12)
        return hashes[label.astype(int)].astype(float)

    def to_targets(self, encoded: Floats, buckets: NDArray[np.intp]) -> Floats:
        return np.eye(BUCKET_COUNT)[buckets]


def _find_indices(names: Classes, classes: Classes) -> NDArray[np.intp]:
    """Each name's index in `classes`, or -1."""
    indices = {name: index for index, name in enumerate(classes)}
    return np.array([indices.get(name, -1) for name in names], np.intp)
