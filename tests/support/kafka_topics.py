"""A Kafka topic with a planning source, a reading source and a cursor, as the runtime has them."""

import json
import uuid
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.sources.base import get_start_positions
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.spans import advance_cursor
from cl_runtime.errors import UnavailableError
from tests.support.waiting import wait_until


def encode_row(row_id):
    return json.dumps({"id": row_id, "x": row_id % 7, "y": row_id % 2}).encode()


def retry_while_unavailable(action):
    def attempt():
        try:
            return [action()]
        except UnavailableError:
            return None

    return wait_until(attempt)[0]


class TopicHarness:
    def __init__(self, address, partition_count=1, topic_config=None, **data):
        self.name = f"t-{uuid.uuid4().hex}"
        self.url = f"kafka://{address}/{self.name}"
        self.admin = KafkaAdminClient(bootstrap_servers=address)
        self.config = ModelConfig(
            name=self.name,
            data={"stream": self.url, "id": "id", **data},
            label={"column": "y"},
            features={"numeric": ["x"]},
        )
        self.planner = open_source(self.url, self.config, growing=True)
        self.reader = open_source(self.url, self.config, growing=True)
        self.cursor, self._address = {}, address
        self.create_topic(partition_count, topic_config)

    def create_topic(self, partition_count, topic_config=None):
        configs = {"retention.ms": "-1", **(topic_config or {})}
        spec = {"num_partitions": partition_count, "replication_factor": 1, "configs": configs}
        self.admin.create_topics({self.name: spec})
        self.admin.wait_for_topics([self.name])

    def create_producer(self, **options):
        return KafkaProducer(bootstrap_servers=self._address, **options)

    def send_values(self, values, partition=0, producer=None, key=b"k", **options):
        """An integer stands for a row with that id, and a timestamp that increases with it."""
        if not producer:
            with closing(self.create_producer(**options)) as producer:
                return self.send_values(values, partition, producer, key)
        futures = []
        for value in values:
            timestamp_ms = 10**12 + value if isinstance(value, int) else None
            value = encode_row(value) if isinstance(value, int) else value
            futures.append(producer.send(self.name, value, key, None, partition, timestamp_ms))
        for future in futures:
            future.get(60)

    def delete_records(self, stop, partition=0):
        self.admin.delete_records({TopicPartition(self.name, partition): stop})

    def read_next_rows(self, limit=10**6):
        spans = self.planner.take(self.planner.waiting(self.cursor), limit)
        table = self.reader.read(spans)
        self.cursor |= get_start_positions(self.planner, self.cursor)
        advance_cursor(self.cursor, spans)
        return table

    def read_next_ids(self, limit=10**6):
        return [int(row_id) for row_id in self.read_next_rows(limit)["id"].to_pylist()]

    def close(self):
        for client in (self.planner, self.reader, self.admin):
            client.close()


@pytest.fixture
def create_topic(kafka_broker):
    topics = []

    def create(*arguments, address=kafka_broker, **options):
        topics.append(TopicHarness(address, *arguments, **options))
        return topics[-1]

    yield create
    for topic in topics:
        topic.close()
