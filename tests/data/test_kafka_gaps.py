"""Records that the broker has lost or replaced stop the model, and `skip` resumes it."""

import os

import pytest

from cl_runtime.commands import control
from cl_runtime.config.model import ModelConfig
from cl_runtime.data.sources.base import DataGapError, LogTruncationError
from cl_runtime.data.sources.kafka import connection
from cl_runtime.data.sources.kafka.log_token import LogToken
from cl_runtime.data.spans import Position, advance_cursor
from cl_runtime.errors import DataError, UnavailableError
from tests.support.inline import LoopDriver
from tests.support.intake import LIVE, IngestionHarness, make_config
from tests.support.kafka_topics import retry_while_unavailable
from tests.support.servers import create_kafka_server
from tests.support.waiting import wait_until


def start_driver(topic, directory, **overrides):
    settings = topic.config.model_dump(exclude_unset=True) | {"store": str(directory)}
    return LoopDriver(ModelConfig.model_validate(settings | overrides))


def test_expired_offsets_are_a_gap(create_topic):
    topic = create_topic()
    topic.send_values(range(10))
    assert topic.read_next_ids(2) == [0, 1]
    planned_spans = topic.planner.waiting(topic.cursor)
    topic.delete_records(6)
    with pytest.raises(DataGapError, match="offsets 2 to 5 of partition 0 expired"):
        topic.planner.read(planned_spans)
    with pytest.raises(DataGapError, match="cl-runtime skip") as caught:
        topic.read_next_rows()
    advance_cursor(topic.cursor, caught.value.spans)
    assert topic.read_next_ids() == [6, 7, 8, 9]


def test_expiry_before_the_first_round_is_a_gap(create_topic, tmp_path):
    topic = create_topic(2)
    topic.send_values(range(10), partition=0)
    topic.delete_records(10, partition=0)  # Before the model's start, so not a gap.
    driver = start_driver(topic, tmp_path)
    assert driver.run_until_idle().paused is None
    driver.loop.planner.stream.close()
    topic.send_values(range(500), partition=1)
    topic.delete_records(400, partition=1)
    driver = start_driver(topic, tmp_path)
    assert "offsets 0 to 399 of partition 1 expired" in driver.run_until_idle().paused.reason
    assert [span.size for span in control.skip(driver.config)] == [400]
    assert driver.run_until_idle().rows["stream"].trained == 100
    driver.loop.planner.stream.close()


def test_expiry_before_the_first_ingested_record_is_a_gap(create_topic, tmp_path):
    topic = create_topic()
    config = make_config(tmp_path, LIVE, {"stream": topic.url})
    with IngestionHarness(config) as harness:
        harness.ingest_all()
    topic.send_values(range(5))
    topic.delete_records(4)
    with (
        IngestionHarness(config) as harness,
        pytest.raises(DataGapError, match="offsets 0 to 3 of partition 0 expired"),
    ):
        harness.ingest_all()


def test_expiry_on_a_partition_added_during_downtime_is_a_gap(create_topic):
    topic = create_topic()
    topic.read_next_rows()
    topic.admin.create_partitions({topic.name: 2})
    topic.send_values(range(5), partition=1)
    topic.delete_records(4, partition=1)
    with pytest.raises(DataGapError, match="offsets 0 to 3 of partition 1 expired") as caught:
        topic.read_next_rows()
    advance_cursor(topic.cursor, caught.value.spans)
    assert topic.read_next_ids() == [4]


def test_a_format_1_cursor_is_resumed(create_topic):
    topic = create_topic(2)
    topic.send_values(range(3), partition=0)
    topic.send_values(range(3, 6), partition=1)
    topic.delete_records(2, partition=1)
    topic_id = LogToken.parse(topic.planner.waiting({})[0].token).topic_id
    topic.cursor = {"0": Position(offset=2, token=topic_id)}
    assert topic.read_next_ids() == [2, 5]


def test_a_recreated_topic_is_a_gap(create_topic):
    topic = create_topic(2)
    topic.send_values(range(3))
    topic.send_values([3], partition=1)
    planned_spans = topic.planner.waiting({})
    topic.read_next_rows()
    topic.admin.delete_topics([topic.name])
    wait_until(lambda: topic.name not in topic.admin.list_topics())
    topic.reader._consumer.poll(300)  # An idle consumer must not auto-create the topic.
    with pytest.raises(DataError, match="no topic named"):
        topic.read_next_rows()
    topic.create_topic(1)
    topic.send_values(range(10, 20))
    with pytest.raises(DataGapError, match="recreated"):
        topic.reader.read(planned_spans[:1])
    with pytest.raises(DataGapError, match="recreated") as caught:
        topic.read_next_rows()
    advance_cursor(topic.cursor, caught.value.spans)
    assert topic.read_next_ids() == list(range(10, 20))


def test_a_broker_restart_is_a_gap_only_where_the_log_was_truncated(
    create_topic, tmp_path, monkeypatch
):
    """A leader that restarts with a shorter log is what an unclean election leaves."""
    with create_kafka_server(tmp_path / "kafka") as server:
        intact, truncated, scored = (create_topic(address=server.address) for _ in range(3))
        intact.send_values(range(10))
        assert intact.read_next_ids(4) == [0, 1, 2, 3]

        # This model trains the first 300 rows, and only scores later ones until a trigger fires.
        scored.send_values(range(300))
        driver = start_driver(scored, tmp_path / "store", triggers={"schedule": "30d"})
        assert driver.run_until_idle().rows["stream"].trained == 300
        scored.send_values(range(300, 600))
        truncated.send_values(range(5))
        segment_paths = [
            server.data_directory / f"{topic.name}-0/{0:020}.log" for topic in (truncated, scored)
        ]
        segment_sizes = {path: path.stat().st_size for path in segment_paths}
        scored.send_values(range(600, 900))
        wait_until(
            lambda: [span.stop for span in driver.run_until_idle(flush=False).scored_spans] == [900]
        )
        truncated.send_values(range(5, 10))
        planned_spans = truncated.planner.waiting({})
        assert truncated.read_next_ids(8) == list(range(8))

        server.stop()
        with monkeypatch.context() as patch:
            patch.setattr(connection, "TIMEOUT", 0.3)
            with pytest.raises(UnavailableError, match=intact.name):
                intact.read_next_rows()
        for path, size in segment_sizes.items():
            os.truncate(path, size)
            for pattern in ("*index", "*.snapshot"):
                for derived_path in path.parent.glob(pattern):
                    derived_path.unlink()
        server.start()

        assert retry_while_unavailable(intact.read_next_ids) == [4, 5, 6, 7, 8, 9]

        truncated.send_values(range(100, 110))  # The end offset is now beyond the cursor again.
        with pytest.raises(LogTruncationError, match="offsets 5 to 9 are lost"):
            retry_while_unavailable(lambda: truncated.planner.read(planned_spans))
        with pytest.raises(LogTruncationError, match="offsets 5 to 7 are lost") as caught:
            retry_while_unavailable(truncated.read_next_rows)
        advance_cursor(truncated.cursor, caught.value.spans)
        assert retry_while_unavailable(truncated.read_next_ids) == list(range(100, 110))

        scored.send_values(range(1000, 1400))
        assert (
            "truncated to offset 600"
            in wait_until(lambda: driver.run_until_idle(flush=False).paused).reason
        )
        control.skip(driver.config)
        wait_until(lambda: driver.run_until_idle().cursors["stream"]["0"].offset == 1000)
        assert driver.state.rows["stream"].trained == 1000
        driver.loop.planner.stream.close()
