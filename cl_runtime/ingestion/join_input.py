"""The ingestion input of a model that trains on its own served rows and their feedback."""

import logging
import math

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.rows import ERROR
from cl_runtime.data.sources.kafka.source import KafkaSource
from cl_runtime.features.join.label_join import LabelJoin
from cl_runtime.features.join.window_clock import WindowClock
from cl_runtime.ingestion.input_readers import (
    LABEL_GRACE_SECONDS,
    InboxReader,
    InputBatch,
    read_source,
)
from cl_runtime.ingestion.live_feature_writer import LiveFeatureWriter
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.ingestion.ingestion_log import IngestionStep
from cl_runtime.store.ingestion.ingestion_state import IngestionState
from cl_runtime.store.ingestion.join_log import JoinLog
from cl_runtime.store.ingestion.served_log import LabelTopic, ServedTopic
from cl_runtime.store.ingestion.sources import build_served_schema
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)

_TOPIC_BATCH_ROWS = 1024
CLOSE_SECONDS = 1.0
"""The interval at which feedback windows are closed while no input arrives."""
PURGE_SECONDS, PURGE_ROWS_PER_SECOND = 5.0, 20_000
"""With `retention: none`: how often the join's rows are rewritten to delete closed ones."""


class JoinStage:
    """Runs the label join, and stores its state and counts with each ingestion step."""

    def __init__(
        self,
        store: ModelStore,
        config: ModelConfig,
        live: LiveFeatureWriter,
        step: IngestionStep,
        clock: WindowClock,
    ) -> None:
        self.grace_seconds = LABEL_GRACE_SECONDS if config.feedback.key else 0
        self._config, self._live, self._schema = config, live, build_served_schema(config)
        self._join = LabelJoin(config, self._schema, live.detect_anomalies)
        self._join.clock = clock
        self._log = JoinLog(store.blobs, self._join.pools, step.state.join)
        self._log.save_snapshot(step, purge_removed=not config.retains_rows)
        self._purge_at, self._close_at = math.inf, -math.inf

    def may_close_windows(self, now: float) -> bool:
        return now >= self._close_at and self._join.has_expired_windows(now - self.grace_seconds)

    def process(
        self, inputs: InputBatch, step: IngestionStep, now: float
    ) -> tuple[pa.Table | None, pa.Table | None, list[pa.Table]]:
        """The events and the labels for live features, and the rows released for training."""
        join, state = self._join, step.state
        rows = [arrow_codec.conform_to_schema(batch, self._schema) for batch in inputs.rows]
        output = join.add(rows, inputs.labels, now)
        has_input = bool(rows or inputs.labels)
        if not state.behind and (has_input or now >= self._close_at):
            has_more = join.close_windows(now - self.grace_seconds, inputs.is_complete, output)
            self._close_at = now if has_input or has_more else now + CLOSE_SECONDS
        for name, count in output.counts.items():
            group, _, outcome = name.partition(".")
            counts = getattr(state, group)
            setattr(counts, outcome, getattr(counts, outcome) + count)
        if self._log.save_delta(step) or has_input:
            state.recent_times, state.arrived_at = join.clock.recent_times, join.clock.arrived_at
            state.clock = (
                join.clock.get_time(now, inputs.is_complete) if join.clock.recent_times else None
            )
            wait = max(PURGE_SECONDS, len(join.pools["rows"]) / PURGE_ROWS_PER_SECOND)
            self._purge_at = min(self._purge_at, now + wait)
        if now >= self._purge_at and not self._config.retains_rows:
            self._log.save_snapshot(step, purge_removed=True)
            self._purge_at = math.inf
        labels = (
            self._live.exclude_suspects(pa.concat_tables(output.labels)) if output.labels else None
        )
        return output.events, labels, output.released


class JoinInput:
    """Reads served rows and labels from the inbox and from Kafka, and joins them."""

    def __init__(
        self, store: ModelStore, config: ModelConfig, live: LiveFeatureWriter, step: IngestionStep
    ) -> None:
        clock = WindowClock(step.state.recent_times, step.state.arrived_at)
        self._config, self._live = config, live
        self._join = JoinStage(store, config, live, step, clock)
        self._inbox = InboxReader(store, self._join.grace_seconds)
        self._store, self._topics = store, _open_topics(config)
        self.poll_interval = max(
            store.blobs.poll_interval, KafkaSource.poll_interval if self._topics else 0
        )

    @property
    def has_pending_input(self) -> bool:
        return self._inbox.has_deferred_labels

    def acknowledge(self, state: IngestionState) -> None:
        self._inbox.delete_consumed(state.consumed_keys)
        for name, topic in self._topics.items():
            if cursor := state.cursors.get(name):
                topic.committed(cursor)

    def read(self, state: IngestionState, now: float) -> InputBatch:
        rows = self._read_topic("log", state)
        if state.behind and self._config.feedback.key:
            return InputBatch(rows, is_complete=False)  # Read all rows before their labels.
        labels = [batch.drop_columns(ERROR) for batch in self._read_topic("labels", state)]
        # A window must never close on a cached listing, which may lack an acknowledged label.
        may_close = self._join.may_close_windows(now)
        from_inbox = self._inbox.read(state, now, allow_cached=not (rows or labels or may_close))
        return InputBatch(
            from_inbox.rows + rows,
            from_inbox.labels + labels,
            from_inbox.is_complete and not state.behind,
        )

    def process(self, inputs: InputBatch, step: IngestionStep, now: float) -> list[pa.Table]:
        events, labels, released = self._join.process(inputs, step, now)
        self._live.update(step, events, labels)
        return released

    def close(self) -> None:
        for topic in self._topics.values():
            topic.close()

    def _read_topic(self, name: str, state: IngestionState) -> list[pa.Table]:
        """The topic's valid records, in batches that the window clock observes separately."""
        topic = self._topics.get(name)
        if topic is None or not (table := read_source(self._store, topic, name, state)):
            return []
        if rejected_count := len(table) - table[ERROR].null_count:
            reason = table[ERROR].drop_null()[0]
            logger.warning(
                "%s: %d records were rejected, such as %s", topic.url, rejected_count, reason
            )
            if name == "log":
                state.served.logged += rejected_count
                state.served.rejected += rejected_count
            else:
                state.labels.received += rejected_count
                state.labels.rejected += rejected_count
            table = table.filter(table[ERROR].is_null())
        return [
            table.slice(start, _TOPIC_BATCH_ROWS)
            for start in range(0, len(table), _TOPIC_BATCH_ROWS)
        ]


def _open_topics(config: ModelConfig) -> dict[str, KafkaSource]:
    settings = {
        "log": (ServedTopic, config.feedback.log),
        "labels": (LabelTopic, config.feedback.labels),
    }
    return {name: topic_type(url, config) for name, (topic_type, url) in settings.items() if url}
