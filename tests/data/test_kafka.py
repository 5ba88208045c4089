"""Reading topics of the Apache Kafka broker."""

import threading
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka import TopicPartition
from kafka.protocol.consumer import FetchRequest
from kafka.record import MemoryRecords

from cl_runtime.data.sources.kafka import connection
from cl_runtime.data.sources.kafka.topic import KafkaTopic
from cl_runtime.data.spans import Span
from cl_runtime.errors import UnavailableError
from cl_runtime.testing import check_source
from tests.support.kafka_topics import encode_row
from tests.support.servers import find_free_port
from tests.support.waiting import wait_until

COMPACT_EAGERLY = {
    "cleanup.policy": "compact",
    "segment.ms": "1",
    "min.cleanable.dirty.ratio": "0",
    "delete.retention.ms": "0",
}


def fetch_batches(topic):
    """The record batches of partition 0, as the broker stores them."""
    query = FetchRequest.FetchTopic.FetchPartition(
        partition=0, fetch_offset=0, partition_max_bytes=1 << 20
    )
    request = FetchRequest(topics=[(topic.name, [query])], max_wait_ms=0, max_version=12)
    manager = topic.admin._manager
    records = MemoryRecords(manager.run(manager.send, request).responses[0].partitions[0].records)
    return list(iter(records.next_batch, None))


def test_partitions_advance_together_and_merge_by_timestamp(create_topic):
    topic = create_topic(3)
    assert topic.read_next_ids() == []
    topic.send_values(range(0, 200, 2), 0)
    topic.send_values(range(1, 200, 2), 2)
    spans = topic.planner.waiting({})
    assert [i for _ in range(10) for i in topic.read_next_ids(20)] == list(range(200))
    table = topic.reader.read(spans)
    assert table.equals(topic.reader.read(spans[::-1]))
    assert (table["partition"][3].as_py(), table["offset"][3].as_py()) == ("2", 1)
    topic.admin.create_partitions({topic.name: 4})
    topic.send_values([200], 3)
    assert wait_until(topic.read_next_ids) == [200]
    check_source(topic.url, topic.config)


def test_codecs_tombstones_and_invalid_records(create_topic):
    topic = create_topic()
    for index, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        topic.send_values(range(20 * index, 20 * index + 20), compression_type=codec)
    topic.send_values([None, b"{", b"", b"\0\0\0\0\1x", b'{\n "id": 80}', None])
    table = topic.read_next_rows()
    assert table.filter(table["error"].is_null())["id"].to_pylist() == list(map(str, range(81)))
    assert table.filter(table["error"].is_valid())["offset"].to_pylist() == [81, 82, 83]
    assert "data.schema_registry" in table["error"][82].as_py()
    assert topic.planner.waiting(topic.cursor) == []


def test_only_committed_transactions_are_read(create_topic):
    topic = create_topic()
    with closing(topic.create_producer(transactional_id=topic.name)) as producer:
        producer.init_transactions()
        commit, abort = producer.commit_transaction, producer.abort_transaction
        for row_ids, end_transaction in (([0, 1], commit), ([8, 9], abort), ([2], commit)):
            producer.begin_transaction()
            topic.send_values(row_ids, producer=producer)
            end_transaction()
        producer.begin_transaction()
        topic.send_values([3], producer=producer)
        wait_until(lambda: topic.planner.waiting({})[0].stop == 8)
        assert [i for _ in range(9) for i in topic.read_next_ids(1)] == [0, 1, 2]
        for start in range(3, 7):  # Within and after the aborted transaction.
            table = topic.planner.read([Span(partition="0", start=start, stop=8)])
            assert table["id"].to_pylist() == ["2"]
        commit()
    assert wait_until(topic.read_next_ids) == [3]
    assert topic.planner.waiting(topic.cursor) == []


def test_a_compacted_topic_with_an_emptied_control_batch_is_read(create_topic):
    topic = create_topic(1, COMPACT_EAGERLY)
    with closing(topic.create_producer(transactional_id=topic.name)) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        topic.send_values([encode_row(0)], producer=producer, key=b"first")
        # Fencing aborts with a new producer epoch, so the marker is the producer's last batch.
        with closing(topic.create_producer(transactional_id=topic.name)) as successor:
            successor.init_transactions()
    with closing(topic.create_producer()) as producer:
        topic.send_values([encode_row(1)], producer=producer, key=b"first")
        expected_ids = [1]

        def append_and_find_empty_control_batch():
            """Each record rolls a segment, which lets the log cleaner make another pass."""
            expected_ids.append(row_id := len(expected_ids) + 1)
            topic.send_values([encode_row(row_id)], producer=producer, key=b"%d" % row_id)
            return any(b.is_control_batch and not list(b) for b in fetch_batches(topic))

        wait_until(append_and_find_empty_control_batch)
    assert topic.read_next_ids(1) + topic.read_next_ids() == expected_ids
    assert topic.planner.waiting(topic.cursor) == []


def test_the_cursor_is_mirrored_to_a_consumer_group(create_topic):
    topic = create_topic()
    topic.send_values(range(5))
    topic.read_next_rows(3)
    topic.planner.committed(topic.cursor)
    topic.planner.close()
    [offsets] = topic.admin.list_group_offsets({f"cl-runtime.{topic.name}": None}).values()
    assert offsets[TopicPartition(topic.name, 0)].offset == 3


def test_a_failed_connection_leaves_no_thread(monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT", 0.2)
    initial_threads = set(threading.enumerate())
    with pytest.raises(UnavailableError, match="Unable to bootstrap"):
        KafkaTopic(f"kafka://127.0.0.1:{find_free_port()}/t").waiting({})
    assert wait_until(lambda: set(threading.enumerate()) <= initial_threads)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 1000), max_size=8), st.integers(0, 3000))
def test_take_is_exact_and_proportional(sizes, limit):
    waiting = [Span(partition=str(i), start=5, stop=5 + size) for i, size in enumerate(sizes)]
    taken = KafkaTopic("kafka://127.0.0.1:1/t").take(waiting, limit)
    assert sum(span.size for span in taken) == min(limit, sum(sizes))
    for span in taken:
        assert abs(span.size - sizes[int(span.partition)] * min(limit / sum(sizes), 1)) < 1
