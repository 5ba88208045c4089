"""The predictions that one approach to updating a model would have served."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.backtesting.replay_history import Positions, ReplayHistory
from cl_runtime.features.examples import Examples, pack_examples
from cl_runtime.features.join.label_updates import apply_default_label
from cl_runtime.learning.interfaces import Predictor
from cl_runtime.tasks import get_task


class PredictionLog:
    """Predicts the rows after the warm-up, with version 1 until `switch_version` replaces it."""

    def __init__(self, history: ReplayHistory, predictor: Predictor, delay: float) -> None:
        self._history, self._delay = history, delay
        self.start = self._next_position = history.warmup_rows
        self._version, self._predictor = 1, predictor
        self._task, count = get_task(history.config), len(history.times)
        self._versions = np.zeros(count, np.int64)
        self._predictions: NDArray[Any] = np.zeros(count, self._task.answer_type.to_pandas_dtype())
        self._labels, self._weights = np.zeros((2, count))
        self._batch_rows = history.config.features.limit_round_rows(8192)
        self._row_metrics: dict[str, NDArray[np.float64]] = {}

    def switch_version(
        self, version: int, predictor: Predictor, time: float, position: int
    ) -> None:
        """Serve `version` from `time` plus the delay, and no earlier than the row at `position`."""
        self._predict_until(
            max(position, int(self._history.times.searchsorted(time + self._delay)))
        )
        self._version, self._predictor = version, predictor

    def finish(self) -> "PredictionLog":
        self._predict_until(len(self._versions))
        return self

    def compute_metrics(
        self, start: int | None = None, stop: int | None = None
    ) -> dict[str, float]:
        """The metrics of the labelled rows at positions from `start` to `stop`."""
        part = slice(start or self.start, stop)
        if not len(rows := part.start + np.flatnonzero(self._weights[part])):
            return {}
        row_metrics = {name: values[rows] for name, values in self._row_metrics.items()}
        return self._task.reduce_metrics(row_metrics, self._labels[rows], self._weights[rows])

    def to_table(self) -> pa.Table:
        """The predictions in input order. A rejected row has a null prediction and version."""
        rows = self.start + np.argsort(self._history.input_indices[self.start :])
        rejected = ~self._history.is_valid[rows]
        return pa.table(
            {
                "row": self._history.input_indices[rows],
                "prediction": pa.array(
                    self._predictions[rows], self._task.answer_type, mask=rejected
                ),
                "version": pa.array(self._versions[rows], mask=rejected),
            }
        )

    def _predict_until(self, stop: int) -> None:
        history, config = self._history, self._history.config
        while self._next_position < stop:
            positions = np.arange(
                self._next_position, min(stop, self._next_position + self._batch_rows)
            )
            rows = apply_default_label(history.read(positions, as_served=True), config.feedback)
            examples = pack_examples(rows, config)
            predicted = self._predictor.predict(examples)
            self._predictions[positions] = self._task.to_answers(predicted, self._predictor.classes)
            self._versions[positions], self._next_position = (
                self._version,
                self._next_position + len(positions),
            )
            if (scored := history.is_labelled[positions]).any():
                self._record_row_metrics(positions[scored], examples[scored], predicted[scored])

    def _record_row_metrics(
        self, positions: Positions, examples: Examples, predicted: NDArray[Any]
    ) -> None:
        """Keep each row's metrics, which are smaller than its class probabilities."""
        task, known = self._task, self._predictor.classes
        classes = tuple(dict.fromkeys((*known, *examples.classes)))
        label = task.reindex_labels(examples.label, examples.classes, classes)
        predicted = task.reindex_predictions(predicted, known, classes)
        self._labels[positions], self._weights[positions] = label, examples.weight
        for name, values in task.compute_row_metrics(predicted, label).items():
            if name not in self._row_metrics:
                self._row_metrics[name] = np.zeros(len(self._versions))
            self._row_metrics[name][positions] = values
