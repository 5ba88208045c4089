"""Fetch exact ranges of offsets with one consumer."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
from kafka import TopicPartition
from kafka.errors import KafkaTimeoutError
from numpy.typing import NDArray

from cl_runtime.data.sources.kafka import connection
from cl_runtime.data.spans import Span

CONSUMER_SETTINGS = {
    "isolation_level": "read_committed",
    "enable_auto_commit": False,
    "allow_auto_create_topics": False,
    "auto_offset_reset": "none",
    "fetch_max_wait_ms": 10,
    # A response can exceed fetch_max_bytes: the first batch is always returned whole.
    "receive_message_max_bytes": 1 << 30,
    "metrics_enabled": False,
}
_MAX_POLL_RECORDS = 2048
_RECORD_DTYPE = np.dtype(
    [
        ("partition", "i4"),
        ("leader_epoch", "i4"),
        ("offset", "i8"),
        ("timestamp", "i8"),
        ("value", "O"),
    ]
)

Records = NDArray[np.void]
"""Of `_RECORD_DTYPE`. As `ConsumerRecord` objects, they would slow the garbage collector."""


def concatenate_records(parts: Sequence[Records]) -> Records:
    return np.concatenate([np.empty(0, _RECORD_DTYPE), *parts])


@dataclass
class _PrefetchBuffer:
    """All of a partition's records from offset `start` up to the consumer's position."""

    start: int
    token: str
    records: list[Records] = field(default_factory=list)


class SpanFetcher:
    """Buffers the records that a fetch returns beyond its span, for the span that follows."""

    def __init__(self, consumer: Any, topic: str) -> None:
        self._consumer, self._topic = consumer, topic
        self._buffers: dict[str, _PrefetchBuffer] = {}

    def is_stale(self, spans: Sequence[Span]) -> bool:
        """Whether records were prefetched under another token than a span's.

        They can be from a truncated or deleted log, and the consumer keeps its own prefetched
        records across a `seek` to its current position. The caller must replace the consumer.
        """
        buffers = (self._buffers.get(span.partition) for span in spans)
        return any(b and b.token != span.token for b, span in zip(buffers, spans, strict=True))

    def fetch_spans(self, spans: Sequence[Span]) -> list[Records]:
        """Each span's records. No two spans may share a partition."""
        consumer = self._consumer
        requested = {TopicPartition(self._topic, int(span.partition)): span for span in spans}
        if not requested.keys() <= consumer.assignment():
            consumer.assign(list(consumer.assignment() | requested.keys()))
        buffers = {}
        for partition, span in requested.items():
            # Removed first, so that a failure leaves no partly filled buffer.
            buffer = self._buffers.pop(span.partition, None)
            if not buffer or buffer.start != span.start:
                consumer.seek(partition, span.start)
                buffer = _PrefetchBuffer(span.start, span.token)
            buffers[partition] = buffer.records
        consumer.pause(*(consumer.assignment() - requested.keys()))
        consumer.resume(*requested)
        self._fill_buffers(requested, buffers)
        results = []
        for partition, span in requested.items():
            records = concatenate_records(buffers[partition])
            count = records["offset"].searchsorted(span.stop)
            results.append(records[:count])
            surplus = [records[count:].copy()]
            self._buffers[span.partition] = _PrefetchBuffer(span.stop, span.token, surplus)
        return results

    def _fill_buffers(self, spans: dict[Any, Span], buffers: dict[Any, list[Records]]) -> None:
        """A span ends by position: its last offsets can be transaction markers, or compacted."""
        consumer, remaining = self._consumer, {p: span.size for p, span in spans.items()}
        previous_total, deadline = -1, 0.0
        polled: dict[Any, list[Any]] = {}
        while True:
            for partition in remaining.keys() & (polled or remaining).keys():
                remaining[partition] = spans[partition].stop - consumer.position(partition, 1000)
            if complete := [p for p, count in remaining.items() if count <= 0]:
                consumer.pause(*complete)
                remaining = {p: count for p, count in remaining.items() if count > 0}
            if not (total := sum(remaining.values())):
                return
            if total != previous_total:
                previous_total, deadline = total, time.monotonic() + connection.TIMEOUT
            elif time.monotonic() > deadline:
                raise KafkaTimeoutError(f"no record was fetched in {connection.TIMEOUT:g} s")
            polled = consumer.poll(timeout_ms=20, max_records=_MAX_POLL_RECORDS)
            for partition, records in polled.items():
                fields = map(attrgetter(*_RECORD_DTYPE.names or ()), records)
                buffers[partition].append(np.fromiter(fields, _RECORD_DTYPE, len(records)))
