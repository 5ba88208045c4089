"""The cache for polls, and the decisions that must bypass it when notifications are lost."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from cl_runtime.commands.fleet import freeze
from cl_runtime.config.watcher import ConfigWatcher
from cl_runtime.controller.fleet.supervisor import FleetSupervisor
from cl_runtime.errors import SupersededError
from cl_runtime.policies.promotion.records import VersionHealth
from cl_runtime.store import heartbeat
from cl_runtime.store.blobs.blob_store import LocalBlobStore
from cl_runtime.store.blobs.read_cache import (
    COMMAND_MAX_AGE,
    CachedBlobStore,
    ReadCache,
    read_cache,
)
from cl_runtime.store.ingestion.ingestion_state import read_ingestion_status
from cl_runtime.store.ledger.entries import PauseEntry
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.replica_reports import ReplicaReport, read_health, write_report
from tests.support import intake, publishing, replica
from tests.support.inline import InlinePool, LoopDriver
from tests.support.ledgers import create_claimed_store
from tests.support.streams import append_stream_file, make_table, write_project
from tests.support.waiting import wait_until


@pytest.fixture
def view(tmp_path):
    """`polled` reads `blobs` through a connected cache, at the time `now`."""
    view = SimpleNamespace(now=0.0, blobs=LocalBlobStore(tmp_path))
    view.cache = ReadCache(lambda: view.now)
    view.cache.enabled = True
    view.cache.set_connected(True)
    view.polled = CachedBlobStore(view.blobs, 60, view.cache)
    return view


def test_a_notification_invalidates_only_its_topic(view):
    assert (view.polled.get("a/1"), view.polled.list("a/"), view.polled.list("b/")) == (
        None,
        [],
        [],
    )
    view.blobs.put("a/1", b"new")
    view.blobs.put("b/1", b"new")
    view.cache.record_write(view.blobs.location, ["a/1"])
    assert (view.polled.get("a/1"), view.polled.list("a/")) == (b"new", ["a/1"])
    assert view.polled.list("b/") == []


def test_a_write_during_a_read_is_not_hidden(view):
    def read_during_write():
        view.cache.record_write("store", ["a"])
        return "old"

    assert view.cache.read_through(("store", "a"), "a", 60, read_during_write) == "old"
    assert view.cache.read_through(("store", "a"), "a", 60, lambda: "new") == "new"


def test_an_unnotified_change_is_found_published_and_followed_closely(view):
    view.polled.get("a")
    view.blobs.put("a", b"1")
    view.now = 59
    assert view.polled.get("a") is None
    view.now = 60
    with view.cache.subscribe() as outgoing:
        assert view.polled.get("a") == view.polled.get("a") == b"1"
        assert outgoing.take_topics() == [(view.blobs.location, "")]
    view.blobs.put("a", b"2")
    view.now += 0.3
    assert view.polled.get("a") == b"2"


@pytest.mark.parametrize("cause", ["disconnected", "traffic"])
def test_frequent_polling_resumes(view, cause):
    if cause == "disconnected":
        view.cache.set_connected(False)
    view.polled.get("a")
    view.blobs.put("a", b"1")
    for view.now, expected in ((0.2, None), (0.3, b"1")):
        if cause == "traffic":
            view.cache.expire_results(view.blobs.location)
        assert view.polled.get("a") == expected
    view.cache.set_connected(True)
    view.polled.get("a")
    view.blobs.put("a", b"2")
    view.now += 30
    assert view.polled.get("a") == b"1"


@pytest.fixture
def lose_notifications(s3_bucket, monkeypatch):
    """Enables the process's cache. After the yielded call, no write invalidates it."""
    monkeypatch.setattr(read_cache, "enabled", True)
    monkeypatch.setattr(read_cache, "_clock", lambda: 0.0)
    read_cache.set_connected(True)
    yield lambda: monkeypatch.setattr(read_cache, "record_write", lambda *_: None)
    read_cache.set_connected(False)


def test_a_stale_controller_is_fenced(s3_bucket, lose_notifications, monkeypatch):
    first = create_claimed_store(s3_bucket)
    first.ledger.refresh(60)
    with monkeypatch.context() as patch:
        patch.setattr(read_cache, "record_write", lambda *_: None)
        ModelStore(first.config).ledger.claim(first.config)
    assert first.ledger.refresh(60) == []
    with pytest.raises(SupersededError, match="taken over"):
        first.ledger.transact(lambda _: PauseEntry(reason="stale"), 60)
    assert [entry.kind for _, entry in first.ledger.read()] == ["claimed", "claimed"]


def test_a_window_does_not_close_past_an_unnotified_label(s3_bucket, lose_notifications, tmp_path):
    with intake.IngestionHarness(
        intake.make_config(tmp_path, store=s3_bucket, feedback={"default": 0})
    ) as rig:
        rig.serve({"id": "a", "t": intake.T0, "x": 1, "k": "k0"})
        rig.ingest_all()
        rig.ingest_all()
        lose_notifications()
        rig.add_labels({"id": "a", "label": 1, "time": intake.T0 + 1})
        rig.ingest_all(after=2)
        assert rig.get_counts("labels") == {}
        rig.ingest_all(after=8 * intake.DAY)
        assert rig.list_labels() == [("a", 1)]


def test_a_rollout_does_not_skip_stages_on_unnotified_traffic(
    s3_bucket, lose_notifications, tmp_path
):
    config = publishing.make_config(tmp_path, store=s3_bucket)
    publisher = publishing.Publisher(config)
    champion = publisher.promote()
    challenger = publisher.challenge(stage="shadow")
    driver = LoopDriver(config)
    assert read_health(driver.store, driver.now, 60) == {}
    lose_notifications()
    health = {champion: VersionHealth(calls=100)}
    write_report(
        driver.store, ReplicaReport(replica="r", time=driver.now, health=health, counts={})
    )
    driver.loop._review_rollouts(driver.now)
    assert driver.state.promotion_state.champion == champion
    driver.loop._review_rollouts(driver.now + 3600)
    assert driver.state.promotion_state.champion == challenger


@contextmanager
def run_fleet(config):
    fleet = FleetSupervisor(ConfigWatcher([config]), until_idle=False, served=True)
    try:
        fleet.start(InlinePool())
        wait_until(lambda: fleet.runners[config.name].store.ledger.state.promotion_state.champion)
        yield fleet.runners[config.name]
    finally:
        fleet.close()


def test_a_new_round_does_not_pass_an_unnotified_freeze(s3_bucket, lose_notifications, tmp_path):
    config = write_project(tmp_path, history=300, store=s3_bucket)
    with run_fleet(config) as runner:
        lose_notifications()
        freeze(config, by="ann")
        append_stream_file(tmp_path, "1", make_table(100))
        wait_until(lambda: runner.loop.admission_status.waiting == "frozen by ann")
        assert runner.store.ledger.state.rows["stream"].trained == 0


def test_an_idle_model_sends_at_most_20_requests_a_minute(
    s3_proxy, s3_bucket, lose_notifications, tmp_path, monkeypatch
):
    """The cache's clock runs at a minute a second, after feedback has reached the live features."""
    config = intake.make_config(tmp_path, live=intake.LIVE, store=s3_bucket, mlflow=False)
    with run_fleet(config) as runner, replica.run_replica(config) as client:
        client.wait_until("m", ready=True)
        client.get_predictions([{"id": "a", "x": 1, "k": "k0"}], "m")
        client.post("/v1/models/m/feedback", json={"labels": [{"id": "a", "label": 1}]})
        wait_until(lambda: read_ingestion_status(runner.store).labels.joined)
        wait_until(lambda: not client.app.models["m"].metrics.has_changes)
        started_at, first_index = time.monotonic(), len(s3_proxy.requests)
        monkeypatch.setattr(read_cache, "_clock", lambda: 60 * (time.monotonic() - started_at))
        time.sleep(6)
        count, minutes = len(s3_proxy.requests) - first_index, time.monotonic() - started_at
    # The loop polls the ledger once a second: a sixth as often as it would in real time.
    unscaled_rate = 60 / heartbeat.INTERVAL + 60 / COMMAND_MAX_AGE
    assert count / minutes + unscaled_rate <= 20
