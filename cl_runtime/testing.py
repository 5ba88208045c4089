"""Conformance suites for a model, learner, predictor, task or source of your own.

Each raises AssertionError with the requirement that is violated.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from cl_runtime.config.load import ConfigLike, load_config
from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_records
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.spans import Cursor, advance_cursor
from cl_runtime.features.examples import Examples
from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.features.round_data import prepare_round
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.learning.interfaces import Learner, Predictor
from cl_runtime.policies.planning.plans import FirstFitPlan, TrainingPlan, UpdatePlan
from cl_runtime.store.blobs.blob_store import open_blob_store
from cl_runtime.store.checkpoints.checkpoint_store import CheckpointStore
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.tasks import Task, get_task
from cl_runtime.tasks.base import Classes, Floats
from cl_runtime.tasks.monitoring import BUCKET_COUNT

_SAMPLE_ROWS = 96


def check_model(config: ConfigLike, records: list[dict[str, Any]] | None = None) -> None:
    """Train the config's model briefly, on these labelled records or on the first of its data."""
    check_learner(create_learner, load_predictor, config, records)


def check_learner(
    create_learner: Callable[[ModelConfig, Snapshot | None, DistributedContext], Learner],
    load_predictor: Callable[[ModelConfig, Snapshot, str], Predictor],
    config: ConfigLike,
    records: list[dict[str, Any]] | None = None,
) -> None:
    """Check a `Learner` and its `Predictor`, given their constructors, as `check_model` does."""
    config = load_config(config)
    rows = _read_first_rows(config) if records is None else clean_records(records, config)
    blank = clean_records([{config.label.column: config.label.positive or 1}], config)
    rows = pa.concat_tables([rows, blank], promote_options="default")
    if config.features.live:
        rows = LiveFeatures(config).attach_values(rows)[0]
    examples = prepare_round(rows, config).examples
    examples, missing = examples[:-1], examples[-1:]
    _require(len(examples) >= 8, "the check needs 8 good labelled rows")
    # The first round lacks the last class, so that the second has to grow the model.
    task, label, classes = get_task(config), examples.label, examples.classes
    last_class = set(task.find_classes(label, classes)[-1:])
    row_classes = (task.find_classes(row[None], classes) for row in label)
    without_last = np.array([last_class.isdisjoint(found) for found in row_classes])
    is_split = 0 < without_last.sum() < len(without_last)
    first = examples[without_last] if is_split else examples[: len(examples) // 2]

    uninterrupted = create_learner(config, None, DistributedContext())
    uninterrupted.train(first, _make_plan(1, fit=True))
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = CheckpointStore(open_blob_store(directory)).save(uninterrupted.snapshot())
        saved = CheckpointStore(open_blob_store(directory)).load(checkpoint)
    resumed = create_learner(config, saved, DistributedContext())
    for learner in (uninterrupted, resumed):
        learner.train(examples, _make_plan(2))
    final = uninterrupted.snapshot()
    _check_resumed(final, resumed.snapshot())
    changed = (
        not np.array_equal(v, final.tensors[k])
        for k, v in saved.tensors.items()
        if k.startswith(MODEL_PREFIX)
    )
    _require(any(changed), "training must change the model")
    weights = {
        name: array for name, array in final.tensors.items() if name.startswith(MODEL_PREFIX)
    }
    predictor = load_predictor(config, Snapshot(weights, final.meta), "cpu")
    check_predictor(predictor, examples, missing)
    _require(
        _is_close(predictor.predict(examples), uninterrupted.predict(examples)),
        "a loaded version must predict as the learner did: keep all that is learnt in state_dict",
    )


def check_task(config: ConfigLike, records: list[dict[str, Any]] | None = None) -> None:
    """Check the config's task, on these labelled records or on the first of its data."""
    config = load_config(config)
    task = get_task(config)
    rows = _read_first_rows(config) if records is None else clean_records(records, config)
    column = rows.filter(rows[columns.ERROR].is_null())[columns.LABEL].drop_null()
    _require(len(column.unique()) >= 2, "the check needs good rows with two different labels")
    unlabelled = clean_records([{config.label.column: None}], config)
    _require(
        not unlabelled[columns.ERROR][0].is_valid
        and np.isnan(task.encode_labels(unlabelled[columns.LABEL])[0]).all(),
        "a missing label must be parsed without an error, and encoded as NaN",
    )
    label, classes = task.encode_labels(column)
    _require(len(label) == len(column), "encode_labels must return one label for each row")
    shape = len(label), task.count_outputs(classes)
    outputs = torch.from_numpy(np.random.default_rng(0).normal(size=shape))
    predictions = task.to_predictions(outputs).numpy()
    _check_answers(task, predictions, classes)
    _check_evaluation(task, predictions, label, classes)
    _check_training_losses(task, outputs, label)
    _check_approximation(task, outputs.numpy(), label)
    _check_label_statistics(task, column)
    check_model(config, records)


def check_source(location: str, config: ConfigLike) -> None:
    """Read the start of a source that holds at least two records, and gains none meanwhile."""
    config = load_config(config)
    with closing(open_source(location, config, growing=True)) as source:
        waiting = source.waiting({})
        total = sum(span.size for span in waiting)
        _require(total >= 2, "the check needs two records")
        spans = source.take(waiting, limit := min(total // 2, _SAMPLE_ROWS))
        taken, rows = sum(span.size for span in spans), source.read(spans)
        _require(0 < taken <= limit and len(rows) <= taken, "take and read must keep to the limit")
        _require(rows.schema == columns.build_schema(config), "read must return cleaned rows")
        cursor: Cursor = {}
        advance_cursor(cursor, spans)
        source.committed(cursor)
    with closing(open_source(location, config, growing=True)) as source:
        remaining = sum(span.size for span in source.waiting(cursor))
        _require(remaining == total - taken, "waiting must go on exactly from the cursor")
        reread = source.read(spans).to_pylist()
        _require(
            repr(reread) == repr(rows.to_pylist()), "a span must give the same rows every time"
        )


def _check_answers(task: Task, predictions: Floats, classes: Classes) -> None:
    low, high = task.prediction_range
    _require(
        low <= predictions.min() and predictions.max() <= high,
        "predictions must be within prediction_range",
    )
    answers = task.to_answers(predictions, classes).tolist()
    try:
        decoded = pa.array(json.loads(json.dumps(answers)), task.answer_type).to_pylist()
    except (TypeError, ValueError):
        decoded = None
    _require(
        len(answers) == len(predictions) and decoded == answers,
        "to_answers must return one JSON value of answer_type for each row",
    )


def _check_evaluation(task: Task, predictions: Floats, label: Floats, classes: Classes) -> None:
    loss, row_count = task.compute_loss(predictions, label), len(label)
    _require(loss.shape == (row_count,), "compute_loss must return one loss for each row")
    invalid = np.full_like(predictions, np.nan)
    worst = task.compute_loss(invalid, label)
    _require(
        np.isfinite(worst).all() and (loss <= worst).all(),
        "compute_loss must be finite, and largest for a NaN prediction",
    )
    for given in predictions, invalid:
        information = task.compute_information(given, label)
        residuals = task.compute_residuals(given, label, classes)
        for name, array, low in ("information", information, 0), ("residuals", residuals, -1):
            _require(
                array.shape == (row_count,) and low <= array.min() and array.max() <= 1,
                f"compute_{name} must return a number from {low} to 1 for each row",
            )
    _require(
        task.compute_spread(predictions[[0, 0]]) == 0 < task.compute_spread(predictions),
        "compute_spread must be 0 for constant predictions, and only for them",
    )
    # Another version has the classes in another order, and one that no row has.
    new_classes = (*(f"{name}\0" for name in classes[:1]), *reversed(classes))
    reindexed = (
        task.reindex_predictions(predictions, classes, new_classes),
        task.reindex_labels(label, classes, new_classes),
    )
    _require(_is_close(task.compute_loss(*reindexed), loss), "reindexing must not change the loss")
    counts = 1 + np.arange(row_count) % 3
    copies = np.repeat(np.arange(row_count), counts)
    weighted = task.compute_metrics(predictions, label, counts.astype(float))
    repeated = task.compute_metrics(predictions[copies], label[copies], np.ones(len(copies)))
    _require(
        weighted and all(_is_close(value, repeated[name]) for name, value in weighted.items()),
        "metrics must be finite, and count a row of weight n as n rows",
    )


def _check_training_losses(task: Task, outputs: torch.Tensor, label: Floats) -> None:
    def evaluate(outputs: torch.Tensor) -> float:
        return float(task.compute_loss(task.to_predictions(outputs).numpy(), label).sum())

    for compute_loss in task.compute_training_loss, task.compute_standardized_loss:
        name, variable = compute_loss.__name__, outputs.float().requires_grad_()
        loss = compute_loss(variable, torch.tensor(label))
        _require(loss.shape == (len(label),), f"{name} must return one loss for each row")
        (gradient,) = torch.autograd.grad(loss.sum(), variable)
        _require(
            evaluate(outputs - 0.01 * gradient.sign()) < evaluate(outputs),
            f"a gradient step on {name} must lower compute_loss",
        )


def _check_approximation(task: Task, outputs: Floats, label: Floats) -> None:
    if approximation := task.create_approximation():
        targets = task.to_targets(label, outputs.shape[1])
        error = float(np.abs(targets - outputs).mean())
        curvature, step = approximation.compute_newton_step(outputs, targets, error)
        before, after = (
            approximation.compute_loss(given, targets, error).sum()
            for given in (outputs, outputs + 0.1 * step)
        )
        _require(
            (curvature > 0).all() and after < before,
            "compute_newton_step must have a positive curvature, and lower the loss",
        )


def _check_label_statistics(task: Task, column: pa.ChunkedArray) -> None:
    aggregation, monitoring = task.create_aggregation(), task.create_monitoring()
    _require(
        not aggregation.supports_forecast
        or (len(aggregation.names) == 1 and task.create_approximation()),
        "an aggregation with supports_forecast needs one name, and create_approximation",
    )
    facts = np.column_stack([np.ones(len(column)), aggregation.encode_labels(column)])
    amounts, _ = aggregation.compute_increments(facts, np.empty(0))
    first, memo = aggregation.compute_increments(facts[:1], np.empty(0))
    _require(
        amounts.shape == (len(column), 1 + len(aggregation.names))
        and _is_close(
            np.vstack([first, aggregation.compute_increments(facts[1:], memo)[0]]), amounts
        ),
        "compute_increments must return the weight and a value per name, however rows are batched",
    )
    for sums in amounts.sum(0), 0 * amounts[0]:
        estimates = aggregation.compute_estimates(sums[:1], sums[1:], sums[:1], sums[1:])
        _require(
            np.isfinite(estimates).all(), "compute_estimates must be finite, even with no rows"
        )
    encoded = monitoring.encode_labels(*task.encode_labels(column))
    backward = monitoring.encode_labels(*task.encode_labels(column[::-1]))
    _require(np.array_equal(encoded, backward[::-1]), "monitoring must encode a label consistently")
    buckets = monitoring.to_buckets(encoded)
    _require(
        0 <= buckets.min() <= buckets.max() < BUCKET_COUNT
        and monitoring.to_targets(encoded, buckets).shape == (len(column), monitoring.output_count),
        f"monitoring must give each label a bucket below {BUCKET_COUNT}, and output_count targets",
    )


def _check_resumed(uninterrupted: Snapshot, resumed: Snapshot) -> None:
    for name in sorted(uninterrupted.tensors.keys() | resumed.tensors.keys()):
        a, b = uninterrupted.tensors.get(name), resumed.tensors.get(name)
        _require(
            a is not None and b is not None and np.array_equal(a, b, equal_nan=True),
            f"train, save, load, train must equal training straight through, but {name} differs: "
            "keep all state in parameters and buffers, and draw random numbers only in forward",
        )


def check_predictor(predictor: Predictor, examples: Examples, missing: Examples) -> None:
    """Check a `Predictor` on at least four `examples`, and on rows whose values are `missing`."""
    predicted, count = predictor.predict(examples), len(examples)
    outputs = torch.zeros(count, predictor.task.count_outputs(predictor.classes))
    shape = tuple(predictor.task.to_predictions(outputs).shape)
    _require(
        predicted.shape == shape, f"predictions must have shape {shape}, not {predicted.shape}"
    )
    _require(np.isfinite(predicted).all(), "predictions must be finite")
    _require(
        np.isfinite(predictor.predict(missing)).all(), "a row of missing values needs an answer"
    )
    individual = np.concatenate([predictor.predict(examples[i : i + 1]) for i in range(4)])
    _require(
        _is_close(individual, predicted[:4]),
        "a prediction must not depend on its batch, or on chance",
    )


def _read_first_rows(config: ModelConfig) -> pa.Table:
    location = config.data.history or config.data.stream or ""
    with closing(open_source(location, config, growing=not config.data.history)) as source:
        return source.read(source.take(source.waiting({}), _SAMPLE_ROWS))


def _make_plan(number: int, fit: bool = False) -> TrainingPlan:
    return (FirstFitPlan if fit else UpdatePlan)(number=number, spans=(), seed=number, trigger="")


def _is_close(a: Any, b: Any) -> bool:
    return np.allclose(a, b, rtol=1e-3, atol=1e-4)


def _require(condition: Any, requirement: str) -> None:
    if not condition:
        raise AssertionError(requirement)
