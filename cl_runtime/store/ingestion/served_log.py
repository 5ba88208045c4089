"""Served rows and labels outside the store: at `feedback.log` and `feedback.labels`."""

import base64
import logging
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from kafka import KafkaProducer
from kafka.errors import MessageSizeTooLargeError, RecordListTooLargeError

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.formats.jsonl import parse_records
from cl_runtime.data.request_counts import get_model_location
from cl_runtime.data.sources.kafka import connection
from cl_runtime.data.sources.kafka.source import KafkaSource
from cl_runtime.data.spans import Span
from cl_runtime.features.examples import to_float_array
from cl_runtime.features.join.label_reader import LabelReader
from cl_runtime.features.join.label_updates import set_columns
from cl_runtime.store.blobs.blob_store import open_blob_store
from cl_runtime.store.ingestion.archive import encode_parquet, list_live_columns, to_archive_columns

logger = logging.getLogger(__name__)

_MAX_RECORD_BYTES = 64 << 20
"""Below a broker's default request limit. Up to this, the topic's `max.message.bytes` decides."""


class ServedLog:
    """Writes JSON records to a topic, or Parquet files to a directory. A retry may repeat rows."""

    def __init__(self, location: str, config: ModelConfig) -> None:
        self._location, self._config = location, config
        is_topic = location.startswith("kafka://")
        self._blobs = None if is_topic else open_blob_store(location, get_model_location(config))
        self._producer: Any = None
        self._has_warned = False
        self.batch_seconds = 0.25 if is_topic else 10.0
        """How long rows are batched before a write."""

    def write_rows(self, rows: pa.Table) -> pa.Table:
        """Returns the rows that exceed the topic's size limit, which no retry would write."""
        records = to_archive_columns(rows, self._config)
        if self._blobs:
            name = f"{self._config.name}-{time.time_ns()}-{uuid.uuid4().hex[:8]}.parquet"
            self._blobs.put(name, encode_parquet(records))
            return rows.slice(0, 0)
        values = (orjson.dumps(record, default=_encode_base64) for record in records.to_pylist())
        try:
            oversized_indexes = self._produce_values(values)
        except BaseException:
            self.close()
            raise
        if oversized_indexes and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: %d served rows exceed the topic's max.message.bytes; such rows are %s",
                self._location,
                len(oversized_indexes),
                "not logged" if self._config.data.stream else "written to the store instead",
            )
        return rows.take(pa.array(oversized_indexes, pa.int64()))

    def close(self) -> None:
        if self._producer:
            self._producer.close(0)
        self._producer = None

    def _produce_values(self, values: Iterable[bytes]) -> list[int]:
        """Wait until each value is acknowledged. Returns the indexes of the oversized ones."""
        topic = connection.get_topic_name(self._location)
        self._producer = self._producer or connection.create_client(
            KafkaProducer,
            self._location,
            acks="all",
            max_block_ms=int(connection.TIMEOUT * 1000),
            max_request_size=_MAX_RECORD_BYTES,
            # After one oversized record, kafka-python's idempotent producer fails all later ones.
            enable_idempotence=False,
            max_in_flight_requests_per_connection=1,  # Keeps the order across retries.
            batch_size=256 << 10,
        )
        futures, oversized_indexes = {}, []
        with connection.translate_errors(self._location):
            for index, value in enumerate(values):
                try:
                    futures[index] = self._producer.send(topic, value)
                except MessageSizeTooLargeError:
                    oversized_indexes.append(index)
            for index, future in futures.items():
                try:
                    future.get(connection.TIMEOUT)
                except (MessageSizeTooLargeError, RecordListTooLargeError):
                    oversized_indexes.append(index)
        return sorted(oversized_indexes)


def _encode_base64(value: bytes) -> str:
    """JSON's form of a binary or image column, as in a predict request."""
    return base64.b64encode(value).decode()


class ServedTopic(KafkaSource):
    """Reads what `ServedLog` wrote, with the live values and version as they were served."""

    def __init__(self, url: str, config: ModelConfig) -> None:
        self._live_columns, data = list_live_columns(config), config.data
        data_overrides = {
            "id": data.id or "cl_id",
            "event_time": data.event_time or "cl_event_time",
            "time_format": "seconds" if data.time_format == "seconds" else None,
            "missing": (),
            "schema_registry": None,
        }
        numeric = (*config.features.numeric, *self._live_columns, "cl_version")
        features = config.features.model_copy(update={"numeric": numeric})
        changes = {"data": data.model_copy(update=data_overrides), "features": features}
        super().__init__(url, config.model_copy(update=changes))

    def read(self, spans: Sequence[Span]) -> pa.Table:
        rows = super().read(spans)
        version = rows[columns.get_numeric_name("cl_version")].cast(pa.int64(), safe=False)
        rows = set_columns(rows, {columns.VERSION: version})
        if not self._live_columns:
            return rows
        values = np.column_stack(
            [to_float_array(rows[columns.get_numeric_name(name)]) for name in self._live_columns]
        )
        live = pa.FixedSizeListArray.from_arrays(
            values.astype(np.float32).ravel(), len(self._live_columns)
        )
        return set_columns(rows, {columns.LIVE: live})


class LabelTopic(KafkaSource):
    """Reads labels in the feedback route's format. `label_time` defaults to the record's."""

    def __init__(self, url: str, config: ModelConfig) -> None:
        super().__init__(url, config)
        self._reader = LabelReader(config)

    def read(self, spans: Sequence[Span]) -> pa.Table:
        records = self.fetch_records(spans)
        labels, _ = parse_records(records["value"].tolist())
        return self._reader.read(labels, records["timestamp"] / 1000)
