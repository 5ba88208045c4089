import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from cl_runtime.data.spans import Span
from cl_runtime.errors import ConfigError, CorruptError, SupersededError
from cl_runtime.store.dead_letters import write_dead_letters
from cl_runtime.store.ingestion.row_log import BLOCK_ROWS
from cl_runtime.store.ingestion.sources import open_row_log
from cl_runtime.store.ledger.entries import PauseEntry
from cl_runtime.store.ledger.lineage import read_lineage
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.retention import checkpoint_retention, gc, pruning
from tests.support.ledgers import (
    commit_round,
    create_claimed_store,
    make_weights,
    record_calls,
    roll_back,
)

DAY = 86_400


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_retention, "RECENT_VERSIONS", 3)
    return create_claimed_store(tmp_path)


@pytest.fixture
def advance_clock(monkeypatch):
    def advance(seconds):
        now, now_ns = time.time, time.time_ns
        monkeypatch.setattr(time, "time", lambda: now() + seconds)
        monkeypatch.setattr(time, "time_ns", lambda: now_ns() + seconds * 10**9)

    return advance


def find_loadable_versions(store):
    versions = set()
    for number in range(1, store.ledger.state.latest_version.number + 1):
        try:
            snapshot = ModelStore(store.config).checkpoints.load(
                store.ledger.read_version(number).checkpoint
            )
        except CorruptError:
            continue
        assert snapshot.tensors["moments"].sum() == 8 * number
        versions.add(number)
    return versions


def test_champions_are_retained_until_max_age_and_other_versions_are_not(store, advance_clock):
    for number in range(1, 31):
        commit_round(store, promote=number in (7, 15))
        advance_clock(DAY)
    files = store.blobs.list_sizes("")
    planned = gc.collect_garbage(store, 20 * DAY, dry_run=True)
    assert store.blobs.list_sizes("") == files
    assert gc.collect_garbage(store, 20 * DAY).bytes == planned.bytes > 0
    assert sum(files.values()) - sum(store.blobs.list_sizes("").values()) == planned.bytes
    assert {7, 15, 28, 29, 30} <= find_loadable_versions(store)
    assert len(find_loadable_versions(store)) < 15
    assert gc.collect_garbage(store, 0).files > 0
    assert {15, 30} <= find_loadable_versions(store) and 7 not in find_loadable_versions(store)


def test_a_second_collection_does_not_read_old_champions_again(store, monkeypatch):
    monkeypatch.setattr("cl_runtime.store.ledger.ledger.SNAPSHOT_INTERVAL", 10)
    for _ in range(60):
        commit_round(store, promote=True)
    gc.collect_garbage(store, grace=0)
    reads = record_calls(store.blobs, "get")
    gc.collect_garbage(store, grace=0)
    assert len(reads) < 50
    assert len(find_loadable_versions(store)) == 60


def test_an_absent_store_is_not_created(store, tmp_path):
    absent = ModelStore(store.config.model_copy(update={"name": "other"}))
    assert gc.collect_garbage(absent).files == 0
    assert not (tmp_path / "other").exists()


def test_a_slow_save_survives_even_with_a_clock_that_is_behind(store, advance_clock):
    for _ in range(5):
        commit_round(store)
    worker = ModelStore(store.config).checkpoints
    advance_clock(-DAY)
    worker.load(store.ledger.state.checkpoint)
    checkpoint = worker.save(make_weights(6))
    advance_clock(9 * DAY)
    gc.collect_garbage(store, 0, grace=0)
    commit_round(store, checkpoint=checkpoint)
    assert 6 in find_loadable_versions(store)


def test_a_save_does_not_build_on_a_version_that_may_expire(store):
    for number in range(1, 9):
        commit_round(
            store, snapshot=make_weights(number) if number > 2 else make_weights(1000 * number)
        )
    worker = ModelStore(store.config).checkpoints
    old = worker.load(store.ledger.read_version(2).checkpoint)
    assert gc.collect_garbage(store, 0, grace=0).files
    assert ModelStore(store.config).checkpoints.load(worker.save(old)).meta == old.meta


def test_a_version_restored_during_a_collection_is_retained(store, monkeypatch):
    for _ in range(12):
        commit_round(store)
    read_chunk_ids = checkpoint_retention.CheckpointRetention._read_chunk_ids

    def restore_version_first(*arguments):
        monkeypatch.setattr(
            checkpoint_retention.CheckpointRetention, "_read_chunk_ids", read_chunk_ids
        )
        roll_back(store, 4)
        return read_chunk_ids(*arguments)

    monkeypatch.setattr(
        checkpoint_retention.CheckpointRetention, "_read_chunk_ids", restore_version_first
    )
    gc.collect_garbage(store, 0, grace=0)
    assert 4 in find_loadable_versions(store)


def test_collection_concurrent_with_commits_loses_nothing_and_bounds_the_store(store):
    def learn():
        for number in range(1, 81):
            checkpoint = commit_round(store, promote=number % 9 == 0).checkpoint
            assert ModelStore(store.config).checkpoints.load(checkpoint).meta["number"] == number

    with ThreadPoolExecutor() as pool:
        learning = pool.submit(learn)
        while not learning.done():
            gc.collect_garbage(store, 0, grace=0)
        learning.result()
    gc.collect_garbage(store, 0, grace=0)
    assert {72, 80} <= find_loadable_versions(store)
    assert len(store.blobs.list("checkpoints/")) < 30


def test_dead_letters_are_written_once_and_expire(store, advance_clock):
    rejected = pa.table({"partition": ["p"], "offset": [4], "id": [None], "error": ['x: "é"\n']})
    for _ in range(3):
        plan = commit_round(store).plans[0]
        write_dead_letters(store, plan, rejected)
        write_dead_letters(store, plan, rejected)
        advance_clock(10 * DAY)
    write_dead_letters(store, commit_round(store).plans[0], rejected[:0])
    gc.collect_garbage(store, 15 * DAY)
    (key,) = store.blobs.list("dead-letters/")
    assert store.blobs.get(key).decode() == (
        '{"round":3,"source":"stream","partition":"p","offset":4,"id":null,'
        '"reason":"x: \\"é\\"\\n"}\n'
    )


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr("cl_runtime.store.ledger.ledger.SNAPSHOT_INTERVAL", 10)


def test_a_year_of_rounds_has_a_bounded_footprint_and_keeps_lineage(
    store, advance_clock, frequent_snapshots
):
    commit_round(store)
    commit_round(store, versioned=False)
    commit_round(store, promote=True)
    before, files = read_lineage(store, 2), []
    for _ in range(12):
        for _ in range(10):
            commit_round(store)
        advance_clock(30 * DAY)
        planned = gc.collect_garbage(store, dry_run=True)
        assert gc.collect_garbage(store).files == planned.files
        files.append(len(store.blobs.list("")))
    assert max(files[6:]) <= max(files[:6]) + 5
    reopened = ModelStore(store.config)
    assert (
        reopened.ledger.state == store.ledger.state and reopened.ledger.read_pruned_through() > 150
    )
    assert read_lineage(reopened, 2) == before
    assert read_lineage(reopened, 122).ancestry == [(1, 121)]
    assert reopened.checkpoints.load(before.checkpoint).meta["number"] == 2
    assert reopened.ledger.state.account.compute_total().rows == 123 * 9
    with pytest.raises(ConfigError, match="expired"):
        reopened.ledger.read_version(30)


@pytest.mark.parametrize("during_transaction", [False, True])
def test_a_stale_writer_cannot_reuse_a_pruned_number(
    store, advance_clock, frequent_snapshots, during_transaction
):
    def take_over():
        successor = create_claimed_store(store.config.store)
        for _ in range(20):
            commit_round(successor)
        advance_clock(100 * DAY)
        gc.collect_garbage(successor)
        assert successor.ledger.read_pruned_through() > store.ledger.state.entry_count

    def make_entry(state):
        if during_transaction:
            take_over()
        return PauseEntry(reason="stale")

    commit_round(store)
    if not during_transaction:
        take_over()
    with pytest.raises(SupersededError, match="another controller has taken over"):
        store.ledger.transact(make_entry)
    assert store.ledger.find_entry(4) is None


def test_old_rows_expire_unless_they_may_be_read_again(tmp_path, advance_clock, monkeypatch):
    monkeypatch.setattr(pruning, "MIGRATION_ROWS", BLOCK_ROWS)
    store = create_claimed_store(tmp_path, segment={"by": "c"}, tune={"rows": 1000})
    row_log = open_row_log(store, store.config, "stream")
    for block in range(4):
        for key, data in row_log.encode_rows(
            pa.table({"id": ["a"] * BLOCK_ROWS}), block * BLOCK_ROWS, 1
        ).items():
            store.blobs.put(key, data)
        commit_round(
            store,
            span=Span(partition="intake", start=block * BLOCK_ROWS, stop=(block + 1) * BLOCK_ROWS),
        )
        advance_clock(10 * DAY)
    for age, expected_count in ((50, 4), (25, 2), (0, 1)):
        gc.collect_garbage(store, age * DAY)
        assert len(store.blobs.list("intake/segments/")) == expected_count
    assert (
        len(row_log.read([Span(partition="intake", start=3 * BLOCK_ROWS, stop=4 * BLOCK_ROWS)]))
        == BLOCK_ROWS
    )
