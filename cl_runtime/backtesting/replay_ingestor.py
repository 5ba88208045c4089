"""The ingestion of `run`, with history as its input.

Ingestion does not depend on any model, so it runs ahead of training, in large steps. Each row that
it releases gets the time at which ingestion with no lag would have released it.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.backtesting.replay_history import (
    LABEL_COLUMNS,
    POSITION,
    Positions,
    ReplayHistory,
    ReplaySource,
)
from cl_runtime.data import rows as columns
from cl_runtime.data.spans import SourceName
from cl_runtime.features.join.label_reader import compute_join_keys, get_label_schema
from cl_runtime.features.join.label_updates import set_columns, to_bool_array
from cl_runtime.features.join.window_clock import WindowClock
from cl_runtime.ingestion.ingestor import IngestionInput, Ingestor
from cl_runtime.ingestion.input_readers import STEP_ROWS, InputBatch
from cl_runtime.ingestion.join_input import JoinStage
from cl_runtime.ingestion.live_feature_writer import LiveFeatureWriter
from cl_runtime.store.ingestion.ingestion_log import IngestionStep
from cl_runtime.store.ingestion.ingestion_state import IngestionState
from cl_runtime.store.model_store import ModelStore

STEP_EVENTS = (32_768, 512, 32)
"""Rows and labels in a step. One in which a quarantine begins or ends is discarded and repeated
in the next size, so that live features roll back when they would have in real time."""
_UNTIMED_WINDOW = 0.5
"""Without event times, a row's feedback window closes before the next row."""


class _QuarantineChangedError(Exception):
    """Discards a step."""


class _ExactWindowClock(WindowClock):
    """Events come in real time, so no watermark is needed."""

    def observe(self, times: np.ndarray, now: float) -> None:
        pass

    def get_time(self, now: float, is_idle: bool) -> float:
        return now


class _ReplayInput:
    """The `IngestionInput` of a `ReplayIngestor`, which chooses each step's events."""

    poll_interval, has_pending_input = 0.0, False

    def __init__(self, ingestor: "ReplayIngestor") -> None:
        self.read, self.process = ingestor.read_events, ingestor.process_events

    def acknowledge(self, state: IngestionState) -> None:
        """There is no broker to commit offsets to."""

    def close(self) -> None:
        """There is no resource to release."""


class ReplayIngestor(Ingestor):
    """A model with a `data.stream` gets labelled records; any other, requests and feedback."""

    def __init__(self, store: ModelStore, history: ReplayHistory) -> None:
        config, cut = history.config, history.warmup_rows
        super().__init__(store, config.model_copy(update={"archive": None, "retention": "none"}))
        self.quarantine_changes: list[tuple[float, str | None]] = []
        """The time and the new value of each change of `quarantine_reason`."""
        self._history, self._joins = history, config.data.stream is None
        self._window = config.feedback.window if history.has_event_time else _UNTIMED_WINDOW
        self._labels: dict[SourceName, list[pa.Table]] = {"history": [], "stream": []}
        self._requests = np.flatnonzero((history.label_positions > cut) & self._joins)
        self._step_requests = self._step_labels = self._requests[:0]
        self._may_discard = False

    def run(self) -> tuple[ReplaySource, Positions, np.ndarray]:
        """Ingest all events. Return the stream, and each row's release position and time."""
        history, sources = self._history, self._store.sources
        self.step(0)
        self.quarantine_changes.append((-np.inf, self.quarantine_reason))
        if self._labels["history"]:
            labels = pa.concat_tables(self._labels["history"])
            labels = labels.filter(
                history.label_positions[labels[POSITION].to_numpy()] <= history.warmup_rows
            )
            sources["history"] = ReplaySource(history, "history", labels)
        self._ingest_events()
        empty = history.read_labels(history.fit_positions[:0])
        labels = pa.concat_tables([empty, *self._labels["stream"]])
        positions = labels[POSITION].to_numpy()
        times, release_positions = (
            history.label_times[positions],
            history.label_positions[positions],
        )
        if self._joins and history.has_event_time:
            closed = (
                to_bool_array(labels[columns.LABEL].is_null())
                | history.config.feedback.waits_for_window
            )
            times[closed] = history.times[positions[closed]] + self._window
            release_positions[closed] = history.times.searchsorted(times[closed], "right")
        order = np.lexsort([times, release_positions])
        return (
            ReplaySource(history, "stream", labels.take(order)),
            release_positions[order],
            times[order],
        )

    def _ingest_events(self) -> None:
        history, requests, labels = self._history, self._requests, self._history.stream_positions
        # Each request's index in the merged sequence of requests and labels.
        indices = np.arange(len(requests)) + history.label_positions[labels].searchsorted(
            requests, "right"
        )
        start = level = level_stop = 0
        now = end = history.label_times.max() + self._window + 1
        while start < len(requests) + len(labels):
            stop = start + history.config.features.limit_round_rows(STEP_EVENTS[level])
            first, last = indices.searchsorted([start, stop])
            self._step_requests = requests[first:last]
            self._step_labels = labels[start - first : stop - last]
            next_request, next_label = requests[last:][:1], labels[stop - last :][:1]
            now = min([*history.times[next_request], *history.label_times[next_label], end])
            self._may_discard = level + 1 < len(STEP_EVENTS)
            try:
                self.step(now)
            except _QuarantineChangedError:
                level, level_stop = level + 1, stop
                self.step(now)  # It restores the last commit, as after a crash.
                continue
            if changed := self.quarantine_reason != self.quarantine_changes[-1][1]:
                self.quarantine_changes.append(
                    (history.label_times[labels[: stop - last][-1]], self.quarantine_reason)
                )
            start, level = stop, 0 if changed or stop >= level_stop else level
        self._step_requests = self._step_labels = requests[:0]
        self._may_discard = False
        while self.step(now):  # A step closes a limited number of windows.
            pass

    def read_events(self, state: IngestionState, now: float) -> InputBatch:
        if not self._joins:
            return InputBatch(
                [self._history.read(self._step_labels)] * bool(len(self._step_labels))
            )
        rows = self._read_requests(self._step_requests)
        labelled = self._read_requests(self._step_labels)
        labelled = labelled.filter(labelled[columns.LABEL].is_valid())
        times = pc.coalesce(labelled[columns.LABEL_TIME], labelled[columns.EVENT_TIME])
        all_false = pa.repeat(False, len(labelled))
        arrays = [
            compute_join_keys(labelled, ()),
            labelled[columns.LABEL],
            times,
            all_false,
            all_false,
        ]
        labels = pa.table(arrays, schema=get_label_schema(self._config))
        return InputBatch([rows] * bool(rows), [labels] * bool(labels))

    def process_events(self, inputs: InputBatch, step: IngestionStep, now: float) -> list[pa.Table]:
        if self._joins:
            _, labels, released = self._join.process(inputs, step, now)
            self._serve(step, labels)
        else:
            released = [self._add_labelled(step, rows) for rows in inputs.rows]
        before, after = self._log.state, step.state
        if self._may_discard and (before.hold, before.quarantine_count) != (
            after.hold,
            after.quarantine_count,
        ):
            raise _QuarantineChangedError
        return released

    def _add_labelled(self, step: IngestionStep, rows: pa.Table) -> pa.Table:
        history, features = self._history, self._live.features
        history.save_live_values(rows := self._live.add_labelled(step, rows))
        if features and features is not self._live.features and not self._may_discard:
            # The rollback cannot change what was answered before it.
            first, last = history.label_positions[self._step_labels[[0, -1]]]
            history.save_served_values(
                np.flatnonzero(history.label_positions[:last] >= first), features
            )
        return rows

    def _read_requests(self, positions: Positions) -> pa.Table:
        """The rows that a replica would log. Each is a request of its own, whatever its id."""
        positions = positions[self._history.is_valid[positions]]
        ids, times = pa.array(positions).cast(pa.string()), self._history.times[positions]
        return set_columns(
            self._history.read(positions), {columns.ID: ids, columns.EVENT_TIME: times}
        )

    def _serve(self, step: IngestionStep, labels: pa.Table | None) -> None:
        """Attach live values as of each request's event time, and aggregate the step's labels."""
        history, requests = self._history, self._step_requests
        if not (history.config.features.live and (labels or len(requests))):
            return self._live.update(step, None, None)
        labels = labels or history.read_labels(requests[:0])
        labelled, new = labels[POSITION].to_numpy(), requests[requests >= history.warmup_rows]
        earlier = np.setdiff1d(labelled, new)
        positions = np.concatenate([earlier, new])
        labels = labels.select(LABEL_COLUMNS).take(pc.index_in(positions, pa.array(labelled)))
        names = [columns.LABEL, columns.QUARANTINED]
        names += [columns.LABEL_TIME] * (history.config.feedback.default is not None)
        rows = set_columns(history.read(positions), {name: labels[name] for name in names})
        rows = self._live.attach(step, rows, history.live_values[earlier])
        history.save_live_values(rows[len(earlier) :])

    def _open_input(self, live: LiveFeatureWriter, step: IngestionStep) -> IngestionInput:
        self._live, config = live, self._history.config
        if self._joins:
            changes = {
                "features": config.features.model_copy(update={"live": None}),
                "feedback": config.feedback.model_copy(update={"key": (), "window": self._window}),
                "retention": "keep",
            }
            config = config.model_copy(update=changes)
            self._join = JoinStage(self._store, config, live, step, _ExactWindowClock())
        return _ReplayInput(self)

    def _read_history(self) -> Iterator[pa.Table]:
        """A request counts in live features from its event on, also while its label is pending."""
        history = self._history
        positions = np.arange(history.warmup_rows) if self._joins else history.fit_positions
        size = history.config.features.limit_round_rows(STEP_ROWS)
        for part in np.split(positions, range(size, len(positions), size)):
            rows, pending = history.read(part), history.label_positions[part] > history.warmup_rows
            label = pc.if_else(pending, None, rows[columns.LABEL])
            censored = pending | to_bool_array(rows[columns.CENSORED])  # They get no default label.
            yield set_columns(rows, {columns.LABEL: label, columns.CENSORED: censored})

    def _write_rows(
        self, step: IngestionStep, name: SourceName, rows: pa.Table, first: int
    ) -> None:
        if name == "history":
            self._history.save_live_values(rows)
        if not self._history.has_event_time:
            rows = set_columns(rows, {columns.LABEL_TIME: pa.nulls(len(rows), pa.float64())})
        self._labels[name].append(rows.select([POSITION, *LABEL_COLUMNS]))
