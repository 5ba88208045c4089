"""After any write failure or controller takeover, each row and label counts exactly once."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cl_runtime.data import rows as columns
from cl_runtime.errors import CorruptError, SupersededError, UnavailableError
from cl_runtime.ingestion import live_feature_writer as intake_live
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.store.ingestion import inbox, ingestion_log, join_log, row_log
from cl_runtime.store.model_store import ModelStore
from tests.support.intake import DAY, LIVE, T0, IngestionHarness, make_config


class Crash(BaseException):
    """Simulates the death of the process: no `except Exception` handles it."""


class FailingBlobs:
    """Blobs whose writes fail from the nth on. With `applies_write`, the nth still succeeds."""

    def __init__(self, blobs, nth, applies_write, error):
        self._blobs, self._remaining_writes, self._applies_write, self._error = (
            blobs,
            nth,
            applies_write,
            error,
        )
        self._lock, self.failed = threading.Lock(), False

    def recover(self):
        self._remaining_writes = float("inf")

    def __getattr__(self, name):
        method = getattr(self._blobs, name)
        if name not in ("put", "create", "delete"):
            return method

        def write(*arguments):
            with self._lock:
                self._remaining_writes -= 1
                if self._remaining_writes >= 0:
                    return method(*arguments)
                if self._applies_write and not self.failed:
                    method(*arguments)
                self.failed = True
                raise self._error("injected")

        return write


def run_scenario(harness, ingest_all):
    """Rows, early, repeated and corrected labels, and windows that close."""
    ingest_all(0)
    for batch in range(3):
        ids = range(4 * batch, 4 * batch + 4)
        harness.serve(*({"id": i, "t": T0 + i, "x": i, "k": f"k{i % 3}"} for i in ids))
        labelled_ids = (ids[0], ids[0] + 5, 0)
        harness.add_labels(
            *(
                {"id": i, "label": (i + batch) % 2, "label_time": T0 + 20 + batch}
                for i in labelled_ids
            )
        )
        ingest_all(1)
    ingest_all(8 * DAY)
    probe = harness.serve({"id": "probe", "t": T0 + 100, "k": "k1"})
    return (
        harness.read_released(),
        harness.read_released("history"),
        harness.get_counts("served"),
        harness.get_counts("labels"),
        probe,
    )


@pytest.fixture
def small_limits(monkeypatch):
    """Lower the limits, so that snapshots and pruning happen within a few steps."""
    monkeypatch.setattr(join_log, "MAX_DELTA_COUNT", 2)
    monkeypatch.setattr(intake_live, "MAX_DELTAS", 2)
    monkeypatch.setattr(ingestion_log, "RETAINED_RECORDS", 3)
    monkeypatch.setattr("cl_runtime.store.ingestion.ingestion_state.RECHECK_INTERVAL", 0)
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.mark.parametrize("error", [Crash, UnavailableError])
def test_a_failure_at_any_write_changes_nothing(tmp_path, small_limits, error):
    with IngestionHarness(make_config(tmp_path, LIVE)) as harness:
        expected = run_scenario(harness, harness.ingest_all)
    assert expected[2] == {"logged": 12, "labelled": 5, "unlabelled": 7}
    for nth in itertools.count():
        config = make_config(tmp_path, LIVE, store=str(tmp_path / str(nth)))
        store = ModelStore(config)
        blobs = store.blobs = FailingBlobs(store.blobs, nth, True, error)
        with IngestionHarness(config) as harness:
            harness.ingestor = Ingestor(store, config)

            def ingest_all(after, harness=harness, blobs=blobs):
                try:
                    harness.ingest_all(after)
                except error:
                    if error is Crash:
                        harness.ingestor = Ingestor(harness.store, harness.config)
                    else:
                        blobs.recover()
                    harness.ingest_all()

            assert run_scenario(harness, ingest_all) == expected, nth
        if not blobs.failed:
            break
    assert nth > 25


@pytest.mark.parametrize("steps_ahead", [0, 1, 8])
def test_a_superseded_controller_commits_nothing(tmp_path, small_limits, steps_ahead):
    """Also when it resumes so late that its next number has been pruned."""
    with IngestionHarness(make_config(tmp_path)) as harness:
        harness.ingest_all()
        stale, harness.ingestor = harness.ingestor, Ingestor(harness.store, harness.config)
        harness.ingest_all()
        for i in range(steps_ahead + 1):
            harness.ingest_all()
            harness.serve({"id": i, "t": T0})
            harness.add_labels({"id": i, "label": 1})
        for _ in range(2):
            with pytest.raises(SupersededError, match="another controller has taken over"):
                stale.step(harness.now)
        stale.close()
        harness.ingest_all()
        assert harness.list_labels() == [(str(i), 1) for i in range(steps_ahead + 1)]


def test_pruning_keeps_the_log_listing_short(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    log = ingestion_log.IngestionLog(
        blobs := ModelStore(make_config(tmp_path)).blobs, controller_epoch=0
    )
    log.claim()
    log.state.number = 997
    for jump in (0, 0, 0, 999, 999):
        log.state.number += jump
        log.commit(step := log.begin_step())
        log.delete_expired(step)
    assert blobs.list("intake/log/") == ["intake/log/entries/000000003/000"]
    assert len(list((tmp_path / "store/m/intake/log/entries").iterdir())) == 1


def test_an_earlier_controller_cannot_reclaim_ingestion(tmp_path):
    config = make_config(tmp_path)
    intakes = []
    for store in (ModelStore(config), ModelStore(config)):
        store.ledger.claim(config)
        intakes.append(Ingestor(store, config))
    assert intakes[1].step(0)
    with pytest.raises(SupersededError, match="another controller has taken over"):
        intakes[0].step(0)


def test_a_label_is_refused_when_it_cannot_be_made_durable_and_rows_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "BUFFER_BYTES", 1)
    with IngestionHarness(make_config(tmp_path)) as harness:
        store = ModelStore(harness.config)
        blobs = store.blobs = FailingBlobs(store.blobs, 0, False, UnavailableError)
        harness.inbox.close()
        harness.inbox = inbox.InboxWriter(store, harness.config)
        for id in ("kept", "dropped"):
            with pytest.raises(UnavailableError, match="injected"):
                harness.serve({"id": id, "t": T0})
        with pytest.raises(UnavailableError, match="injected"):
            harness.add_labels({"id": "kept", "label": 0})
        blobs.recover()
        harness.add_labels({"id": "kept", "label": 1})
        harness.ingest_all()
        assert harness.list_labels() == [("kept", 1)]
        assert harness.get_counts("served") == {"logged": 1, "labelled": 1, "dropped": 1}


def test_a_damaged_blob_is_named_and_can_be_deleted(tmp_path):
    with IngestionHarness(make_config(tmp_path)) as harness:
        harness.serve({"id": "a", "t": T0})
        harness.serve({"id": "b", "t": T0})
        key = harness.store.blobs.list("inbox/")[0]
        harness.store.blobs.put(key, harness.store.blobs.get(key).replace(b"a", b"c"))
        with pytest.raises(CorruptError, match=f"{key} fails its checksum"):
            harness.ingest_all()
        harness.store.blobs.delete([key])
        harness.ingest_all()
        assert harness.status.served.logged == 1


def test_many_writers_and_merged_segments_on_s3(tmp_path, s3_bucket, monkeypatch):
    monkeypatch.setattr(row_log, "BLOCK_ROWS", 16)
    monkeypatch.setattr("cl_runtime.ingestion.maintenance.BLOCK_ROWS", 16)
    with IngestionHarness(make_config(tmp_path, LIVE, store=s3_bucket)) as harness:
        harness.ingest_all()
        served = harness.serve(*({"id": i, "t": T0 + i, "k": "k1"} for i in range(60)))
        with ThreadPoolExecutor(8) as pool:
            for _ in pool.map(harness.add_labels, ({"id": i, "label": i % 2} for i in range(60))):
                harness.ingestor.step(harness.now)
        harness.ingest_all()
        harness.restart()
        assert len(harness.store.blobs.list("intake/segments/stream/0000000001/")) == 1
        trained = harness.read_released().sort_by(columns.EVENT_TIME)
        assert trained.select([columns.ID, columns.LIVE]) == served.select(
            [columns.ID, columns.LIVE]
        )
