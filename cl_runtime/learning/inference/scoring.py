"""Score rows with frozen versions, before the learner trains on them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.examples import Examples
from cl_runtime.features.round_data import RoundData
from cl_runtime.learning.inference.reference_set import ReferenceSet
from cl_runtime.learning.interfaces import Predictor
from cl_runtime.policies.promotion.scores import Scores
from cl_runtime.tasks import Task

MAX_ROWS = 8192
"""A larger round, as in a backlog, is scored on a random sample of this size."""


def score_round(
    data: RoundData, predictors: Mapping[int, Predictor], reference: ReferenceSet | None = None
) -> Scores | None:
    """The scores of the round's new rows, or None without new rows or without `predictors`."""
    rows = np.flatnonzero(data.is_new)
    if not len(rows) or not predictors:
        return None
    if len(rows) > MAX_ROWS:
        rows = np.sort(np.random.default_rng(len(rows)).choice(rows, MAX_ROWS, replace=False))
    examples = data.examples if len(rows) == len(data.examples) else data.examples[rows]
    task = next(iter(predictors.values())).task
    scores = _compute_scores(
        task, examples, predictors, lambda predictor: predictor.predict(examples)
    )
    if reference and len(reference.examples):
        compatible = {version: p for version, p in predictors.items() if not p.needs_repacking}
        reference_scores = _compute_scores(task, reference.examples, compatible, reference.predict)
        scores = replace(scores, reference=reference_scores)
    return replace(scores, slices={name: v[rows] for name, v in data.slices.items()})


def _compute_scores(
    task: Task,
    examples: Examples,
    predictors: Mapping[int, Predictor],
    predict: Callable[[Predictor], NDArray[np.float64]],
) -> Scores:
    names = [name for predictor in predictors.values() for name in predictor.classes]
    classes = tuple(dict.fromkeys((*names, *examples.classes)))
    predictions = {
        version: task.reindex_predictions(predict(predictor), predictor.classes, classes)
        for version, predictor in predictors.items()
    }
    return Scores(
        predictions=predictions,
        label=task.reindex_labels(examples.label, examples.classes, classes),
        weight=examples.weight,
        event_time=examples.event_time,
        label_time=examples.label_time,
        classes=classes,
    )
