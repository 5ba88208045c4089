"""Binary classification."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import scipy  # It imports `scipy.special` on first use.
from numpy.typing import NDArray

from cl_runtime.data.parsing import columns, values
from cl_runtime.features.live import aggregation_inputs
from cl_runtime.tasks.aggregation import PRIOR_ROWS, LabelAggregation, clip_total
from cl_runtime.tasks.base import Classes, Floats, replace_nonfinite
from cl_runtime.tasks.classification import MIN_PROBABILITY, Classification, LogLossApproximation
from cl_runtime.tasks.metrics import compute_auc
from cl_runtime.tasks.monitoring import LabelMonitoring

if TYPE_CHECKING:
    from torch import Tensor


class Binary(Classification):
    """The label is 0 or 1. The prediction and the answer are the probability of 1."""

    name = "binary"
    guard_metrics = ("recall", "flag_rate", "ndcg")

    def check_config(self) -> None:
        if self.config.feedback.default not in (None, 0, 1):
            raise ValueError("feedback.default must be 0 or 1 for a binary task")

    def create_label_parser(self, spelling: values.ValueParser) -> columns.ColumnConverter:
        convert_column = partial(columns.convert_binary_labels, spelling)
        return columns.ColumnConverter(self.label_type, spelling.parse_binary_label, convert_column)

    def to_predictions(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].sigmoid()

    def compute_training_loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(outputs[:, 0], label.float(), reduction="none")

    def estimate_bias(self, label_mean: float, row_count: int) -> float:
        return float(scipy.special.logit((label_mean * row_count + 0.5) / (row_count + 1)))

    def create_approximation(self) -> LogisticApproximation:
        return LogisticApproximation()

    @property
    def min_positives(self) -> int:
        return self.config.guards.min_positives

    def compute_likelihood(self, predictions: Floats, label: Floats) -> Floats:
        return np.where(label > 0.5, predictions, 1 - predictions)

    def compute_residuals(self, predictions: Floats, label: Floats, classes: Classes) -> Floats:
        return replace_nonfinite(label - predictions).clip(-1, 1)

    def compute_spread(self, predictions: Floats) -> float:
        """As log odds, which a new base rate only shifts."""
        odds = (predictions + MIN_PROBABILITY) / (1 - predictions + 2 * MIN_PROBABILITY)
        return super().compute_spread(np.log(odds))

    def compute_row_metrics(self, predictions: Floats, label: Floats) -> dict[str, Floats]:
        return {
            "auc": predictions,
            "log_loss": self.compute_loss(predictions, label),
            "accuracy": ((predictions > 1 - predictions) == label).astype(float),
        }

    def reduce_metrics(
        self, row_metrics: dict[str, Floats], label: Floats, weight: Floats
    ) -> dict[str, float]:
        averaged = dict(row_metrics)
        auc = compute_auc(averaged.pop("auc"), label, weight)
        means = super().reduce_metrics(averaged, label, weight)
        return means if auc is None else {"auc": auc, **means}

    def create_aggregation(self) -> RateAggregation:
        return RateAggregation(("rate",), min_spread=1, supports_forecast=True)

    def create_monitoring(self) -> BinaryMonitoring:
        return BinaryMonitoring()


class LogisticApproximation(LogLossApproximation):
    """The log loss of independent sigmoids."""

    def compute_loss(self, output: Floats, target: Floats, error: float) -> Floats:
        return np.asarray((np.logaddexp(0, output) - target * output).sum(-1))

    def compute_newton_step(
        self, output: Floats, target: Floats, error: float
    ) -> tuple[Floats, Floats]:
        return self.compute_bounded_step(scipy.special.expit(output), target, 1)


class RateAggregation(LabelAggregation):
    """The log odds of the positive class."""

    def compute_increments(self, observations: Floats, state: Floats) -> tuple[Floats, Floats]:
        return aggregation_inputs.compute_weighted_sums(observations, state)

    def compute_estimates(
        self, weight: Floats, total: Floats, overall_weight: Floats, overall_total: Floats
    ) -> Floats:
        total = clip_total(total, weight)
        prior = (clip_total(overall_total, overall_weight) + 0.5) / (overall_weight + 1)
        return np.log((total + PRIOR_ROWS * prior) / (weight - total + PRIOR_ROWS * (1 - prior)))


class BinaryMonitoring(LabelMonitoring):
    """With two classes, the base rate is also evidence of inversion."""

    def to_buckets(self, encoded: Floats) -> NDArray[np.intp]:
        return encoded.astype(np.intp)

    def is_base_rate_mirrored(self, encoded: Floats, bucket_counts: Floats) -> bool:
        imbalance = bucket_counts[1] / bucket_counts.sum() - 0.5
        return bool(abs(imbalance) > 0.1 and imbalance * (encoded.mean() - 0.5) < 0)

    def detect_inversion(self, encoded: Floats, bucket_counts: Floats) -> int:
        """With a rare class, windows are mostly constant, and only the base rate shows a swap."""
        rare_class = int(bucket_counts[1] < bucket_counts[0])
        if bucket_counts[rare_class] > 0.1 * bucket_counts.sum():
            return 0
        fraction = float((encoded == rare_class).mean())
        return 1 if fraction > 0.85 else -1 if fraction < 0.15 else 0
