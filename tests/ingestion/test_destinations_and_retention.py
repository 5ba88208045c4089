"""Ingestion through Kafka topics and external directories, and deletion without retention."""

import json
import threading
import time
import uuid

import numpy as np
import pyarrow.parquet as pq
import pytest
from kafka import KafkaAdminClient, KafkaProducer

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.sources.kafka import connection
from cl_runtime.data.spans import Position
from cl_runtime.errors import UnavailableError
from cl_runtime.policies.planning.plans import UpdatePlan
from cl_runtime.store.dead_letters import write_dead_letters
from tests.support.intake import DAY, LIVE, T0, IngestionHarness, make_config
from tests.support.ledgers import commit_round
from tests.support.servers import find_free_port


def create_topic(broker):
    name = f"t-{uuid.uuid4().hex}"
    url = f"kafka://{broker}/{name}"
    admin = KafkaAdminClient(**connection.build_settings(url))
    admin.create_topics({name: {"num_partitions": 2, "replication_factor": 1}})
    admin.wait_for_topics([name])
    admin.close()
    return url


@pytest.mark.parametrize(
    ("live", "data"), [(LIVE, {}), (None, {"id": None, "event_time": None, "label_time": None})]
)
def test_served_rows_and_labels_can_go_through_kafka(tmp_path, kafka_broker, live, data):
    log, labels = create_topic(kafka_broker), create_topic(kafka_broker)
    with IngestionHarness(
        make_config(tmp_path, live, data, feedback={"log": log, "labels": labels})
    ) as harness:
        harness.now = time.time()
        harness.ingest_all()
        served = harness.serve(
            *({"id": i, "t": T0 + i / 4, "x": i / 3, "k": "k1"} for i in range(20))
        )
        assert not harness.store.blobs.list("inbox/")
        producer = KafkaProducer(**connection.build_settings(labels))
        values = [json.dumps({"id": i, "y": i % 2}).encode() for i in range(19)]
        for value in (*values, b"not JSON", b'{"id": 3, "label": "maybe"}'):
            producer.send(connection.get_topic_name(labels), value)
        producer.close()
        harness.add_labels({"id": 19, "label": 1})
        harness.ingest_all()
        harness.restart()
        harness.ingest_all()
        trained = harness.read_released().sort_by(columns.get_numeric_name("x"))
        assert trained[columns.LABEL].to_pylist() == [i % 2 for i in range(20)]
        compared_columns = [
            columns.ID,
            columns.VERSION,
            columns.get_numeric_name("x"),
            columns.get_category_name("k"),
        ]
        compared_columns += [columns.LIVE, columns.EVENT_TIME] if live else []
        assert trained.select(compared_columns) == served.select(compared_columns)
        assert harness.get_counts("labels") == {"received": 22, "joined": 20, "rejected": 2}


def test_labels_are_accepted_while_the_topic_of_served_rows_is_down(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT", 0.2)
    config = make_config(tmp_path, feedback={"log": f"kafka://127.0.0.1:{find_free_port()}/served"})
    threads = set(threading.enumerate())
    with IngestionHarness(config) as harness:
        with pytest.raises(UnavailableError, match=r"kafka://127\.0\.0\.1:\d+/served"):
            harness.serve({"id": "a", "t": T0})
        assert harness.add_labels({"id": "a", "label": 1}) == 1
        assert len(harness.store.blobs.list("inbox/")) == 1
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("logged", [False, True])
def test_with_a_stream_served_rows_are_logged_only_on_request(tmp_path, logged):
    feedback = {"log": str(tmp_path / "served")} if logged else {}
    with IngestionHarness(
        make_config(tmp_path, LIVE, {"stream": str(tmp_path)}, feedback=feedback)
    ) as harness:
        served = harness.serve({"id": "a", "t": T0, "x": 2, "k": "b"})
    assert not (tmp_path / "store").exists()
    assert (tmp_path / "served").exists() == logged
    if logged:
        [row] = pq.read_table(tmp_path / "served").to_pylist()
        assert (row["id"], row["x"], row["k"], row["cl_version"]) == ("a", 2, "b", 7)
        live = [value for name, value in row.items() if name.startswith("live:")]
        np.testing.assert_array_equal(live, served[columns.LIVE][0].as_py())


def read_store_bytes(directory):
    return b"".join(
        path.read_bytes() for path in (directory / "store").rglob("*") if path.is_file()
    )


def train_all(harness):
    commit_round(harness.store)
    counts = {"stream": harness.status.stream_rows, "history": harness.status.history_rows or 0}
    harness.ingestor.delete_trained_rows(
        {name: {"intake": Position(offset=n)} for name, n in counts.items()}
    )


@pytest.mark.parametrize("retention", ["keep", "none"])
def test_without_retention_a_row_is_gone_once_trained_and_closed(tmp_path, retention):
    config = make_config(tmp_path, LIVE, retention=retention)
    assert (config.training.replay == 0) == (retention == "none")
    assert ModelConfig.model_validate_json(config.model_dump_json()) == config
    with IngestionHarness(config) as harness:
        harness.ingest_all()
        harness.serve(*({"id": f"ID-{i}", "t": T0, "k": "EARLIER"} for i in range(3)))
        harness.add_labels({"id": "ID-0", "label": 1})
        harness.ingest_all()
        harness.now += 4 * DAY
        harness.serve(*({"id": i, "t": T0 + 4 * DAY, "k": "LATER"} for i in range(3)))
        harness.ingest_all()
        train_all(harness)
        assert all(
            marker in read_store_bytes(tmp_path) for marker in (b"EARLIER", b"ID-0", b"LATER")
        )
        harness.ingest_all(after=4 * DAY)
        train_all(harness)
        harness.ingest_all(after=10)
        found = [marker in read_store_bytes(tmp_path) for marker in (b"EARLIER", b"ID-0", b"h39")]
        assert found == [retention == "keep"] * 3
        harness.restart()
        harness.add_labels({"id": 1, "label": 1})
        harness.ingest_all()
        assert harness.status.served.labelled == 2


def test_without_retention_dead_letters_quote_nothing(tmp_path):
    (tmp_path / "stream").mkdir()
    lines = [
        json.dumps({"id": "SECRET", "t": T0, "y": "SECRET is SECRET"}),
        json.dumps({"id": 2, "t": T0, "x": ["SECRET"]}),
        '{"id": "SECRET has',
    ]
    (tmp_path / "stream" / "a.jsonl").write_text(
        "\n".join(['{"t": 1, "x": 1, "y": 1, "k": 1, "id": 0, "lt": 1}', *lines, ""])
    )
    config = make_config(tmp_path, LIVE, {"stream": str(tmp_path / "stream")}, retention="none")
    with IngestionHarness(config) as harness:
        harness.ingest_all()
        plan = UpdatePlan(number=1, source="stream", spans=(), seed=0, trigger="")
        write_dead_letters(harness.store, plan, harness.read_released().slice(1))
        assert b"SECRET" in read_store_bytes(tmp_path)
        train_all(harness)
    assert b"SECRET" not in read_store_bytes(tmp_path)
    letters = harness.store.blobs.get("dead-letters/000000000001.jsonl").splitlines()
    assert [(x["offset"], x["reason"][:14]) for x in map(json.loads, letters)] == [
        (1, "y: is not 1/0,"),
        (2, "x: is not a si"),
        (3, "record: is not"),
    ]
