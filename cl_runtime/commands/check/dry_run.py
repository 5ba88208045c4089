"""Validate a sample of each source's rows, and train a few steps on them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from cl_runtime.commands.check.services import CheckMessage, format_duration
from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import get_cleaner
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.sources.sample import SAMPLE_ROW_COUNT, sample_spans
from cl_runtime.data.spans import Cursor
from cl_runtime.features.examples import Examples, to_float_array
from cl_runtime.features.live.live_features import LiveFeatures, attach_history
from cl_runtime.features.round_data import prepare_round
from cl_runtime.policies.planning.plans import FirstFitPlan
from cl_runtime.store.ingestion.ingestion_state import read_ingestion_status
from cl_runtime.store.model_store import ModelStore

_STEPS = 16
_MAX_REJECTED_FRACTION = 0.05


class DryRun:
    """Reads a sample of each source, then trains on the first one that has labels."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._rows: pa.Table | None = None
        self.loader_rows_per_second: float | None = None
        self.model_rows_per_second: float | None = None

    def check_source(self, location: str, growing: bool) -> Iterator[CheckMessage]:
        config, max_rows = (
            self._config,
            256 if self._config.features.has_payloads else SAMPLE_ROW_COUNT,
        )
        with closing(open_source(location, config, growing=growing)) as source:
            if growing and (cursor := self._read_stream_cursor()):
                source.waiting(cursor)
            spans = source.waiting({})
            if not (total := sum(span.size for span in spans)):
                yield "ok", f"{location} has no rows yet"
                return
            source.read(source.take(spans, 1))
            rows = source.read(sample_spans(spans, max_rows))
            yield "ok", f"{location} has {total:,} rows, of which {len(rows):,} were tried"
            is_valid = rows[columns.ERROR].is_null()
            if self._rows is None and len(rows[columns.LABEL].filter(is_valid).drop_null()):
                started = time.perf_counter()
                self._prepare_examples(timed_rows := source.read(source.take(spans, max_rows)))
                self._rows, self.loader_rows_per_second = (
                    rows,
                    len(timed_rows) / (time.perf_counter() - started),
                )
        yield from _check_rejections(rows)
        sampled_count = len(rows)
        if (
            len(rows := rows.filter(is_valid)) > sampled_count / 2
        ):  # Otherwise the sample is too biased.
            yield from _check_labels(rows, config)
            yield from _check_columns(rows, config)

    def check_training(self) -> Iterator[CheckMessage]:
        if (rows := self._rows) is None or self.loader_rows_per_second is None:
            yield "warning", "not checked: no source has labelled rows"
            return
        from cl_runtime.learning.factory import create_learner, load_predictor

        config = self._config
        examples = self._prepare_examples(rows)[: _STEPS * config.training.step_rows]
        learner = create_learner(config)
        plan = FirstFitPlan(number=1, source="history", spans=(), seed=0, trigger="check")
        first = learner.train(examples, plan)
        started = time.perf_counter()
        second = learner.train(examples, plan.model_copy(update={"number": 2, "epoch": 1}))
        self.model_rows_per_second = len(examples) / (time.perf_counter() - started)
        if not np.isfinite(load_predictor(config, learner.snapshot()).predict(examples[:32])).all():
            yield "error", "its predictions are not finite"
        steps = first.steps + second.steps
        yield "ok", f"{steps} steps took the loss from {first.loss:.3g} to {second.loss:.3g}"
        read_rate, train_rate = self.loader_rows_per_second, self.model_rows_per_second
        ratio = read_rate / train_rate
        verdict = f"the loader keeps up {ratio:.1f} times over"
        speeds = f"{read_rate:,.0f} rows/s read, {train_rate:,.0f} trained"
        if ratio < 1:
            bottleneck = "reading and live features set" if config.features.live else "reading sets"
            verdict = f"{bottleneck} the pace"
        yield "ok", f"{speeds}: {verdict}"

    def _prepare_examples(self, rows: pa.Table) -> Examples:
        if self._config.features.live:
            rows = attach_history(LiveFeatures(self._config), rows)
        return prepare_round(rows, self._config).examples

    def _read_stream_cursor(self) -> Cursor:
        """Return the committed stream cursor, to check that the stream still contains it."""
        store = ModelStore(self._config)
        if self._config.uses_ingestion:
            return read_ingestion_status(store).cursors.get("stream", {})
        return store.ledger.state.cursors["stream"]


def _check_rejections(rows: pa.Table) -> Iterator[CheckMessage]:
    rejected, causes = rows.filter(rows[columns.ERROR].is_valid()), defaultdict(list)
    for row in rejected.select([columns.ERROR, columns.PARTITION, columns.OFFSET]).to_pylist():
        causes[row[columns.ERROR].partition(": ")[0]].append(row)
    for group in sorted(causes.values(), key=len, reverse=True)[:3]:
        error, partition, offset = group[0].values()
        yield (
            "error" if len(rejected) > _MAX_REJECTED_FRACTION * len(rows) else "warning",
            f"{len(group):,} rows ({len(group) / len(rows):.1%}) are rejected, as at offset "
            f"{offset:,} of {'partition ' * partition.isdigit()}{partition}: {error}",
        )


def _check_labels(rows: pa.Table, config: ModelConfig) -> Iterator[CheckMessage]:
    name, labels = config.label.column, rows[columns.LABEL].drop_null()
    if len(labels) < len(rows) / 2:
        fraction = f"{1 - len(labels) / len(rows):.0%} of the rows"
        yield "warning" if len(labels) else "error", f"{name} is missing in {fraction}"
    if len(labels.unique()) == 1:
        hint = ": check label.positive" if config.label.positive is not None else ""
        yield "error", f"{name} has the same value in every row, so there is nothing to learn{hint}"
    delays = to_float_array(rows[columns.LABEL_TIME]) - to_float_array(rows[columns.EVENT_TIME])
    if not len(delays := delays[np.isfinite(delays)]):
        return
    if (early := np.mean(delays < 0)) > 0.01:
        yield "warning", f"{config.data.label_time} is before its event in {early:.0%} of the rows"
    window = config.feedback.window
    if not config.data.stream and (late := np.mean(delays > window)) > 0.01:
        yield (
            "warning",
            f"{late:.0%} of the labels come after feedback.window ({format_duration(window)})",
        )


def _check_columns(rows: pa.Table, config: ModelConfig) -> Iterator[CheckMessage]:
    for target, (name, kind) in get_cleaner(config).fields.items():
        values = rows[target].drop_null()
        if target == columns.ID and len(values.unique()) < len(values):
            yield "warning", f"data.id ({name}) repeats, so labels cannot be joined by it"
        elif ":" in target and not len(values):
            yield "error", f"{name} is empty in every row"
        elif ":" in target and not pa.types.is_list(kind.type) and len(rows[target].unique()) == 1:
            yield "warning", f"{name} has the same value in every row"
