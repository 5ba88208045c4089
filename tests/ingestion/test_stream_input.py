import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cl_runtime.data import rows as columns
from cl_runtime.data.sources.base import DataGapError
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.spans import Span
from cl_runtime.errors import DataError
from cl_runtime.features.live.live_features import LiveFeatures, attach_history
from cl_runtime.ingestion import history as intake_history
from cl_runtime.ingestion import input_readers as intake_inputs
from cl_runtime.ingestion import live_feature_writer as intake_live
from cl_runtime.store.ingestion.ingestion_state import accept_quarantine
from cl_runtime.store.ingestion.sources import open_row_log
from cl_runtime.store.ledger.entries import SkipEntry
from tests.support.intake import LIVE, T0, IngestionHarness, make_config


def create_records(start, stop, inverted=False):
    ids, random = np.arange(start, stop), np.random.default_rng(start)
    x = random.normal(size=len(ids))
    y = (2 * x + random.normal(size=len(ids)) > 1) ^ inverted
    keys = [f"k{i % 3}" for i in ids]
    return pa.table({"id": ids, "t": T0 + ids, "lt": T0 + ids + 0.5, "y": y, "x": x, "k": keys})


def read_rows(location, config):
    source = open_source(str(location), config, growing=False)
    return source.read(source.waiting({}))


def get_live_values(rows):
    return np.array(rows[columns.LIVE].to_pylist())


def assert_overall_values(rows, config):
    """Compare the overall count and rate with their closed forms, for `create_records` rows."""
    rows = rows.filter(rows[columns.ERROR].is_null())
    times, labels = (rows[name].to_numpy() for name in (columns.EVENT_TIME, columns.LABEL))
    ages = times[:, None] - times - 0.5  # Labels arrive half a second after their events.
    decay = (ages > 0) * 0.5 ** (ages / (7 * 86_400))
    count, positives = decay.sum(1), decay @ labels
    rate = (positives + 2 * (positives + 0.5) / (count + 1)) / (count + 2)
    actual = dict(zip(LiveFeatures(config).names, get_live_values(rows).T, strict=True))
    np.testing.assert_allclose(actual["count@7d"], np.log1p(count), atol=1e-5)
    np.testing.assert_allclose(actual["rate@7d"], np.log(rate / (1 - rate)), atol=1e-5)


@pytest.fixture
def stream(tmp_path):
    (tmp_path / "stream").mkdir()
    return tmp_path / "stream"


def test_history_is_ordered_and_attached_once(tmp_path, monkeypatch):
    monkeypatch.setattr(intake_history, "READ_ROWS", 70)
    monkeypatch.setattr(intake_history, "STEP_ROWS", 110)
    path = tmp_path / "shuffled.parquet"
    pq.write_table(create_records(0, 500).take(np.random.default_rng(0).permutation(500)), path)
    with IngestionHarness(make_config(tmp_path, LIVE, {"history": str(path)})) as harness:
        expected = attach_history(LiveFeatures(harness.config), read_rows(path, harness.config))
        assert not harness.ingestor.history_ready and not harness.follower.refresh()
        harness.ingest_all()
        assert (
            harness.ingestor.history_ready
            and harness.follower.refresh()
            and harness.follower.is_ready
        )
        path.unlink()
        harness.restart()
        harness.ingest_all()
        rows = harness.read_released("history")
        assert rows[columns.ID].to_pylist() == [str(i) for i in range(500)]
        assert_overall_values(rows, harness.config)
        np.testing.assert_allclose(get_live_values(rows), get_live_values(expected), atol=1e-5)


def test_each_record_of_a_stream_gives_one_row_across_restarts(tmp_path, stream):
    with IngestionHarness(
        make_config(tmp_path, LIVE, {"stream": str(stream), "history": None})
    ) as harness:
        pq.write_table(create_records(0, 100), stream / "a.parquet")
        harness.ingest_all()
        harness.restart()
        (stream / "b.csv").write_text(f"id,t,lt,y,x,k\n100,{T0 + 100},,what,1,k1\n")
        harness.ingest_all()
        pq.write_table(create_records(101, 200), stream / "c.parquet")
        harness.ingest_all()
        rows = harness.read_released()
        expected = LiveFeatures(harness.config).attach_values(read_rows(stream, harness.config))[0]
        names = columns.build_schema(harness.config).names
        assert rows.select(names) == expected.select(names)
        assert rows[columns.ERROR].null_count == 199
        assert_overall_values(rows, harness.config)
        np.testing.assert_allclose(get_live_values(rows), get_live_values(expected), atol=1e-5)
        origin = open_row_log(harness.store, harness.config, "stream").read_origin(
            [Span(partition="intake", start=90, stop=105)]
        )
        assert [(s.start, s.stop) for s in origin] == [(90, 100), (0, 1), (0, 4)]
        with pytest.raises(DataError, match="not feedback"):
            harness.add_labels({"id": 1, "label": 1})


def test_a_gap_stops_ingestion_until_it_is_skipped(tmp_path, stream, monkeypatch):
    with IngestionHarness(make_config(tmp_path, LIVE, {"stream": str(stream)})) as harness:
        pq.write_table(create_records(0, 100), stream / "a.parquet")
        monkeypatch.setattr(intake_inputs, "STEP_ROWS", 60)
        while not harness.status.stream_rows:
            harness.ingestor.step(harness.now)
        assert harness.status.behind == 40
        (stream / "a.parquet").unlink()
        pq.write_table(create_records(150, 160), stream / "b.parquet")
        harness.restart()
        for _ in range(2):
            with pytest.raises(DataGapError, match=r"a\.parquet was deleted") as gap:
                harness.ingest_all()
        harness.store.ledger.transact(lambda _: SkipEntry(spans=list(gap.value.spans), by="test"))
        harness.ingest_all()
        ids = harness.read_released()[columns.ID].to_pylist()
        assert ids == [str(i) for i in (*range(60), *range(150, 160))]


@pytest.mark.parametrize("live", [None, LIVE])
def test_the_archive_outlives_the_stream_and_can_be_history(tmp_path, stream, live):
    archive = tmp_path / "archive"
    config = make_config(tmp_path, live, {"stream": str(stream)}, archive=str(archive))
    with IngestionHarness(config) as harness:
        for start in (0, 50, 100):
            pq.write_table(create_records(start, start + 50), stream / f"{start:03}.parquet")
            harness.ingest_all()
            harness.restart()
        trained = harness.read_released()
        assert harness.status.archived == 150
    names = [n for n in columns.build_schema(config).names if n not in ("partition", "offset")]
    assert read_rows(archive, config).select(names) == trained.select(names)
    shards = pq.read_table(archive)
    assert shards["cl_offset"] == trained[columns.OFFSET]
    if live:
        kept = [shards[f"live:{name}"] for name in LiveFeatures(config).names]
        np.testing.assert_array_equal(np.column_stack(kept), get_live_values(trained))


def test_quarantine_removes_suspect_labels_from_live_features_until_accepted(
    tmp_path, stream, monkeypatch
):
    monkeypatch.setattr(intake_live, "MAX_DELTAS", 3)
    config = make_config(tmp_path, LIVE, {"stream": str(stream), "history": None})

    def ingest_and_probe(start, stop, inverted=False):
        pq.write_table(create_records(start, stop, inverted), stream / f"{start:06}.parquet")
        harness.ingest_all()
        return get_live_values(harness.serve({"id": "probe", "t": T0 + 9000, "k": "k1"}))

    with IngestionHarness(config) as harness:
        trusted = [ingest_and_probe(start, start + 300) for start in range(0, 3000, 300)]
        for start in range(3000, 3600, 60):
            ingest_and_probe(start, start + 60, inverted=True)
        harness.restart()
        during_quarantine = ingest_and_probe(3600, 3700, inverted=True)
        assert harness.status.hold == "the labels look inverted"
        quarantined = np.array(harness.read_released()[columns.QUARANTINED])
        assert not quarantined[:3000].any() and quarantined[3500:].all()
        assert harness.status.quarantined == quarantined.sum()
        # The first value is the overall rate of labels.
        assert during_quarantine[0, 0] == pytest.approx(trusted[-1][0, 0], abs=0.05)

        assert accept_quarantine(harness.store)
        assert ingest_and_probe(3700, 4700, inverted=True)[0, 0] > during_quarantine[0, 0] + 0.2
        assert harness.status.hold is None and accept_quarantine(harness.store) is None
        assert (
            len(harness.store.blobs.list("intake/screen/")) <= intake_live.KEPT_DETECTOR_SNAPSHOTS
        )
