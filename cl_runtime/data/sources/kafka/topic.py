"""One topic's offsets and raw records."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka import errors as kafka
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.protocol.consumer import OffsetSpec

from cl_runtime.data.sources.base import DataGapError, LogTruncationError
from cl_runtime.data.sources.kafka import connection
from cl_runtime.data.sources.kafka.client_internals import fetch_epoch_end_offset, list_offsets
from cl_runtime.data.sources.kafka.fetching import (
    CONSUMER_SETTINGS,
    Records,
    SpanFetcher,
    concatenate_records,
)
from cl_runtime.data.sources.kafka.log_token import LogToken
from cl_runtime.data.spans import Cursor, Position, Span
from cl_runtime.errors import ClError, DataError, UnavailableError

_MAX_REPORTED_PARTITIONS = 8


class PartitionLog(NamedTuple):
    """The offsets that one partition holds now."""

    partition: str
    start_offset: int
    end_offset: int
    """The last stable offset: the end of the committed records."""
    token: LogToken

    def make_span(self, start: int, stop: int) -> Span:
        return Span(partition=self.partition, start=start, stop=stop, token=str(self.token))


class KafkaTopic:
    """Reads one topic. Not thread-safe. It connects on first use, and again after a failure."""

    poll_interval = 0.1

    def __init__(self, url: str) -> None:
        self.url, self.name = url, connection.get_topic_name(url)
        self.start_positions: Cursor = {}
        """Where the last `waiting` started the partitions that its cursor lacked."""
        self._admin: Any = None
        self._consumer: Any = None
        self._epoch_end_offsets: dict[str, tuple[tuple[LogToken, LogToken], int]] = {}
        """By partition: a position's token and the log's, and where the former's epoch ends."""

    def waiting(self, cursor: Cursor) -> list[Span]:
        logs = self._describe_logs()
        # A partition that was added after a position was taken must be read from offset 0.
        counts = (LogToken.parse(position.token).partition_count for position in cursor.values())
        known_count = min(filter(None, counts), default=len(logs))
        start_positions = {
            name: Position(
                offset=log.start_offset if int(name) < known_count else 0, token=str(log.token)
            )
            for name, log in logs.items()
            if name not in cursor
        }
        positions = cursor | start_positions
        self._validate_ranges([_make_empty_span(*item) for item in positions.items()], logs)
        self.start_positions = start_positions
        return [
            log.make_span(positions[name].offset, log.end_offset)
            for name, log in logs.items()
            if log.end_offset > positions[name].offset
        ]

    def take(self, waiting: Sequence[Span], limit: int) -> list[Span]:
        """The same fraction of each partition's backlog, rounded by largest remainder."""
        total = sum(span.size for span in waiting)
        if total <= limit:
            return list(waiting)
        shares = [divmod(span.size * limit, total) for span in waiting]
        shortfall = limit - sum(quotient for quotient, _ in shares)
        rounded_up = set(sorted(range(len(shares)), key=lambda i: -shares[i][1])[:shortfall])
        sizes = [quotient + (i in rounded_up) for i, (quotient, _) in enumerate(shares)]
        return [
            span.model_copy(update={"stop": span.start + size})
            for span, size in zip(waiting, sizes, strict=True)
            if size
        ]

    def fetch_records(self, spans: Sequence[Span]) -> Records:
        """All but tombstones: merged by timestamp, each partition in offset order."""
        spans = sorted((s for s in spans if s.size), key=lambda s: (int(s.partition), s.start))
        if not spans:
            return concatenate_records([])
        try:
            fetched = self._fetch_spans(spans)
            with self._use_connection():
                topic_ids = self._fetch_topic_ids()
        except UnavailableError:
            self._validate_ranges(spans, self._describe_logs())
            raise
        by_partition: dict[str, list[Records]] = {span.partition: [] for span in spans}
        for span in spans:
            records, token = fetched[span], LogToken.parse(span.token)
            is_overwritten = 0 <= token.leader_epoch < records["leader_epoch"].max(initial=-1)
            if is_overwritten or token.is_recreated(topic_ids.get(span.partition, "")):
                self._validate_ranges(spans, self._describe_logs())
                raise UnavailableError(
                    f"{self.url}: partition {span.partition} changed during a fetch"
                )
            by_partition[span.partition].append(records)
        partitions = map(concatenate_records, by_partition.values())
        parts = [part[[value is not None for value in part["value"]]] for part in partitions]
        timestamps = np.concatenate([np.maximum.accumulate(part["timestamp"]) for part in parts])
        return concatenate_records(parts)[np.argsort(timestamps, kind="stable")]

    def fetch_retention(self) -> float | None:
        """Seconds for which records are kept, possibly infinite.

        None if the broker does not return the topic's settings, which needs `DescribeConfigs`.
        """
        with self._use_connection():
            resource = ConfigResource(ConfigResourceType.TOPIC, self.name)
            response = self._admin.describe_configs([resource], config_filter="all")
        # kafka-python ignores the resource's error code, and returns no settings.
        settings = {key: item["value"] for key, item in response["topic"][self.name].items()}
        if settings.get("retention.ms") is None:
            return None
        retention_ms = int(settings["retention.ms"])
        is_deleting = "delete" in settings.get("cleanup.policy", "delete")
        return retention_ms / 1000 if is_deleting and retention_ms >= 0 else math.inf

    def close(self) -> None:
        self._disconnect()

    def _disconnect(self) -> None:
        for client in filter(None, (self._consumer, self._admin)):
            client.close()
        self._admin = self._consumer = None

    @contextmanager
    def _use_connection(self) -> Iterator[None]:
        try:
            if not self._consumer:
                self._admin = connection.create_client(KafkaAdminClient, self.url)
                self._consumer = connection.create_client(
                    KafkaConsumer, self.url, **CONSUMER_SETTINGS
                )
                self._fetcher = SpanFetcher(self._consumer, self.name)
            with connection.translate_errors(self.url):
                yield
        except ClError:
            self._disconnect()
            raise

    def _fetch_spans(self, spans: Sequence[Span]) -> dict[Span, Records]:
        fetched: dict[Span, Records] = {}
        while pending := [span for span in spans if span not in fetched]:
            first_spans = list({span.partition: span for span in reversed(pending)}.values())
            if self._consumer and self._fetcher.is_stale(first_spans):
                self._disconnect()
            with self._use_connection():
                fetched.update(
                    zip(first_spans, self._fetcher.fetch_spans(first_spans), strict=True)
                )
        return fetched

    def _fetch_topic_ids(self) -> dict[str, str]:
        """`LogToken.topic_id` for each partition."""
        [metadata] = self._admin.describe_topics([self.name])
        error = kafka.for_code(metadata["error_code"])
        if error is kafka.UnknownTopicOrPartitionError:
            raise DataError(f"{self.url}: the broker has no topic named {self.name}")
        if error is not kafka.NoError:
            raise error(self.name)
        indexes = sorted(partition["partition_index"] for partition in metadata["partitions"])
        if set(indexes) != self._consumer.partitions_for_topic(self.name):
            self._consumer.topics()  # Refreshes the consumer's metadata.
        if metadata.get("topic_id"):
            return {str(index): str(metadata["topic_id"]) for index in indexes}
        timestamps = {TopicPartition(self.name, index): 0 for index in indexes}
        first_records = self._consumer.offsets_for_times(timestamps, connection.TIMEOUT * 1000)
        return {
            str(partition.partition): f"{record.offset}@{record.timestamp}" if record else ""
            for partition, record in first_records.items()
        }

    def _describe_logs(self) -> dict[str, PartitionLog]:
        with self._use_connection():
            topic_ids = self._fetch_topic_ids()
            names = {TopicPartition(self.name, int(name)): name for name in topic_ids}
            starts = list_offsets(self._consumer, names, OffsetSpec.EARLIEST, connection.TIMEOUT)
            ends = list_offsets(self._consumer, names, OffsetSpec.LATEST, connection.TIMEOUT)
        logs = {}
        for partition, name in names.items():
            token = LogToken(topic_ids[name], ends[partition].leader_epoch, len(names))
            logs[name] = PartitionLog(name, starts[partition].offset, ends[partition].offset, token)
        return logs

    def _validate_ranges(self, spans: Sequence[Span], logs: dict[str, PartitionLog]) -> None:
        """Raise `DataGapError` unless `logs` hold `spans`, unchanged since their tokens."""
        self._validate_topic_id(spans, logs)
        expired: dict[str, Span] = {}
        truncated: dict[str, Span] = {}
        causes = {}
        for span in reversed(spans):  # The earliest span of a partition is applied last.
            name = span.partition
            if not (log := logs.get(name)):
                if span.stop:
                    raise UnavailableError(f"{self.url}: the broker does not list partition {name}")
            elif (offset := self._find_truncation(span, log)) is not None:
                resume_offset = min(offset, span.start)
                truncated[name] = log.make_span(resume_offset, resume_offset)
                causes[name] = (
                    f"partition {name} was truncated to offset {offset:,}, as after an unclean "
                    f"leader election, and offsets {offset:,} to {span.stop - 1:,} are lost"
                )
            elif span.start < log.start_offset:
                expired[name] = log.make_span(span.start, log.start_offset)
                causes[name] = (
                    f"offsets {span.start:,} to {log.start_offset - 1:,} of partition {name} "
                    "expired before they were trained"
                )
        if gaps := truncated or expired:
            names = sorted(gaps, key=int)
            message = "; ".join(causes[name] for name in names[:_MAX_REPORTED_PARTITIONS])
            error_class = LogTruncationError if truncated else DataGapError
            raise error_class(f"{self.url}: {message}", [gaps[name] for name in names])

    def _validate_topic_id(self, spans: Sequence[Span], logs: dict[str, PartitionLog]) -> None:
        unlisted = {
            span.partition: PartitionLog(span.partition, 0, 0, LogToken(""))
            for span in spans
            if span.partition not in logs
        }
        all_logs = logs | unlisted
        for span in spans:
            token, log = LogToken.parse(span.token), all_logs[span.partition]
            is_shorter = not token.has_topic_id and log.end_offset < span.start
            if is_shorter or token.is_recreated(log.token.topic_id):
                raise DataGapError(
                    f"{self.url} was deleted and recreated, or is not the topic that was read "
                    "before; it would be read from its start",
                    [
                        log.make_span(log.start_offset, log.start_offset)
                        for log in all_logs.values()
                    ],
                )

    def _find_truncation(self, span: Span, log: PartitionLog) -> int | None:
        """The offset below `span.stop` at which the log was truncated, if any (KIP-320).

        New records may have filled the log again, so the end offset alone does not show it.
        """
        token = LogToken.parse(span.token)
        old_epoch, new_epoch = token.leader_epoch, log.token.leader_epoch
        intact_end = log.end_offset
        if old_epoch != new_epoch and min(old_epoch, new_epoch) >= 0:
            key, intact_end = self._epoch_end_offsets.get(log.partition, (None, 0))
            if key != (token, log.token):
                partition = TopicPartition(self.name, int(log.partition))
                with self._use_connection():
                    intact_end = fetch_epoch_end_offset(self._consumer, partition, old_epoch)
                self._epoch_end_offsets[log.partition] = (token, log.token), intact_end
        return intact_end if intact_end < span.stop else None


def _make_empty_span(partition: str, position: Position) -> Span:
    offset = position.offset
    return Span(partition=partition, start=offset, stop=offset, token=position.token)
