"""Served rows with large or binary values, logged to a topic."""

import random

import pytest

from cl_runtime.data import rows as columns
from tests.support.intake import T0, IngestionHarness, make_config


def make_binary_config(directory, topic, **data):
    features = {"numeric": ["x"], "binary": ["blob"], "max_bytes": 4 << 20}
    config = make_config(directory, data=data, feedback={"log": topic.url})
    return config.model_copy(update={"features": type(config.features)(**features)})


def make_rows(blob_sizes):
    return [
        {"id": index, "t": T0, "x": index, "blob": random.Random(index).randbytes(size)}
        for index, size in enumerate(blob_sizes)
    ]


@pytest.mark.parametrize(
    ("max_message_bytes", "expected_record_count"), [(2000, 2), (1 << 20, 3), (4 << 20, 4)]
)
def test_binary_rows_are_trained_once_whatever_the_message_limit(
    create_topic, tmp_path, max_message_bytes, expected_record_count
):
    topic = create_topic(1, {"max.message.bytes": str(max_message_bytes)})
    rows = make_rows([10, 3000, 2 << 20, 10])
    with IngestionHarness(make_binary_config(tmp_path, topic)) as harness:
        harness.ingest_all()
        harness.serve(*rows)
        harness.add_labels(*({"id": row["id"], "label": 1} for row in rows))
        harness.ingest_all()
        trained = harness.read_released().sort_by(columns.get_numeric_name("x"))
        assert trained["binary:blob"].to_pylist() == [row["blob"] for row in rows]
        assert harness.get_counts("served")["logged"] == len(rows)
    assert topic.planner.waiting({})[0].size == expected_record_count


def test_an_oversized_row_does_not_block_a_log_that_is_not_trained_on(
    create_topic, tmp_path, caplog
):
    topic = create_topic()
    with IngestionHarness(make_binary_config(tmp_path, topic, stream=str(tmp_path))) as harness:
        for _ in range(2):
            harness.serve(*make_rows([10, 2 << 20, 10]))
    assert topic.read_next_ids() == [0, 2, 0, 2]
    assert caplog.text.count("1 served rows exceed the topic's max.message.bytes") == 1
