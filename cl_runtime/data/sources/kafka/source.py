"""The Kafka source."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows
from cl_runtime.data.clean import locate, reject_rows
from cl_runtime.data.formats.jsonl import JsonDecoder
from cl_runtime.data.sources.kafka.avro import SchemaRegistry
from cl_runtime.data.sources.kafka.group import GroupMirror
from cl_runtime.data.sources.kafka.topic import KafkaTopic
from cl_runtime.data.spans import Cursor, Span

_BATCH_SIZE = 4096
"""Records parsed together. With an invalid one, the batch is parsed record by record."""
_WIRE_FORMAT_ERROR = "record: is not JSON; if it is Avro, set data.schema_registry"


class KafkaSource(KafkaTopic):
    """A topic's records as cleaned rows."""

    def __init__(self, url: str, config: ModelConfig) -> None:
        super().__init__(url)
        self._config, self._decoder = config, JsonDecoder(config)
        self._registry = (
            SchemaRegistry(config.data.schema_registry) if config.data.schema_registry else None
        )
        self._mirror = GroupMirror(url, config.data.group or f"cl-runtime.{config.name}")
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "json")

    def read(self, spans: Sequence[Span]) -> pa.Table:
        records = self.fetch_records(spans)
        values = records["value"].tolist()
        batches = [values[i : i + _BATCH_SIZE] for i in range(0, len(values) or 1, _BATCH_SIZE)]
        map_batches = self._pool.map if len(batches) > 1 and not self._registry else map
        partitions = pa.array(records["partition"]).cast(pa.string())
        table = pa.concat_tables(map_batches(self._decode_batch, batches))
        return locate(table, partitions, records["offset"], self._config)

    def committed(self, cursor: Cursor) -> None:
        self._mirror.update_cursor(cursor)

    def close(self) -> None:
        self._pool.shutdown()
        self._mirror.close()
        super().close()

    def _decode_batch(self, values: list[bytes]) -> pa.Table:
        if self._registry:
            return self._decoder.clean_objects(*self._registry.decode_records(values))
        table = self._decoder.decode(values)
        if table[rows.ERROR].null_count == len(table):
            return table
        return reject_rows(
            table, {i: _WIRE_FORMAT_ERROR for i, value in enumerate(values) if value[:1] == b"\0"}
        )
