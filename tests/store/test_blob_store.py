"""The contract that the local and S3 blob stores must both meet."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ConnectionClosedError

from cl_runtime.errors import ConfigError, CorruptError, UnavailableError
from cl_runtime.store.blobs.blob_store import LocalBlobStore, open_blob_store
from cl_runtime.store.blobs.numbered_log import NumberedLog
from cl_runtime.store.ledger.entries import PauseEntry
from cl_runtime.store.ledger.ledger import Ledger
from cl_runtime.store.model_store import ModelStore
from tests.support.ledgers import commit_round, create_claimed_store


@pytest.fixture(params=["directory", "s3"])
def location(request, tmp_path):
    root = tmp_path if request.param == "directory" else request.getfixturevalue("s3_bucket")
    return f"{root}/a store"


@pytest.fixture
def blobs(location):
    return open_blob_store(location)


def test_put_get_and_delete(blobs):
    assert (blobs.get("a/b"), blobs.list("")) == (None, [])
    blobs.put("a/b", b"old")
    blobs.put("a/b", b"new")
    blobs.put("a/empty", b"")
    assert (blobs.get("a/b"), blobs.get("a/empty")) == (b"new", b"")
    assert blobs.list_sizes("a/") == {"a/b": 3, "a/empty": 0}
    blobs.delete(["a/b", "absent"])
    assert blobs.list("") == ["a/empty"]


def test_list_takes_any_prefix_and_starting_key(blobs, location):
    keys = sorted(["a/1/x", "a/1/y", "a/10/x", "a/2/x", "a/z", "ab/x", "b é+"])
    for key in keys:
        blobs.put(key, b"")
    open_blob_store(location + "2").put("a/3", b"")
    for prefix in ("", "a", "a/", "a/1", "a/1/", "c/"):
        for after in ("", "a/1/x", "a/1/z", "a/2/", "b"):
            expected = [key for key in keys if key.startswith(prefix) and key > after]
            assert blobs.list(prefix, after) == expected


def test_create_is_atomic_and_succeeds_for_one_writer(blobs):
    def create_and_get(key, writer):
        return blobs.create(key, bytes([writer]) * 100_000), blobs.get(key)

    for key in "abcde":
        with ThreadPoolExecutor(6) as pool:
            created, contents = zip(*pool.map(create_and_get, key * 6, range(6)), strict=True)
        assert sum(created) == 1
        assert set(contents) == {bytes([created.index(True)]) * 100_000}


def test_racing_writers_each_append_once(blobs, location):
    shared = Ledger(blobs)

    def write(writer):
        ledger = shared if writer < 2 else Ledger(open_blob_store(location))
        for _ in range(5):
            ledger.transact(lambda state: PauseEntry(reason=f"{writer} {state.entry_count + 1}"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    written = [(number, entry.reason.split()) for number, entry in shared.read()]
    assert all(number == int(expected) for number, (_, expected) in written)
    assert sorted(writer for _, (writer, _) in written) == sorted("0123" * 5)


@pytest.mark.parametrize("outcome", ["applied", "lost", "conflicting"])
def test_a_write_of_unknown_outcome_is_read_back(blobs, location, outcome):
    log, create = NumberedLog(blobs, "log"), blobs.create

    def fail(key, data):
        blobs.create = create
        if outcome == "applied":
            create(key, data)
        if outcome == "conflicting":
            NumberedLog(open_blob_store(location), "log").append(1, b"same")
        raise UnavailableError("no reply")

    blobs.create = fail
    assert log.append(1, b"same") == (outcome != "conflicting")
    assert list(log.read(1)) == [(1, b"same")]


def test_a_reply_lost_inside_boto3_does_not_repeat_an_entry(s3_bucket):
    store = create_claimed_store(s3_bucket)
    s3, statuses = store.blobs._client._client._endpoint.http_session, []
    send = s3.send

    def lose_first_reply(request):
        reply = send(request)
        if request.method == "PUT":
            statuses.append(reply.status_code)
            if len(statuses) == 1:
                raise ConnectionClosedError(endpoint_url=request.url)
        return reply

    s3.send = lose_first_reply
    store.ledger.transact(lambda _: PauseEntry(reason="once"))
    assert statuses == [200, 412]
    assert [entry.kind for _, entry in store.ledger.read()] == ["claimed", "paused"]


def test_log_snapshots_and_pruning(blobs):
    log = NumberedLog(blobs, "log")
    for number in (998, 999, 1000, 1001):
        log.append(number, b"line\n%d" % number)
        log.save_snapshot(number, b"sum")
    log.prune(998)
    assert (log.list_numbers(), log.list_numbers(999)) == ([999, 1000, 1001], [1000, 1001])
    blobs.put("log/snapshots/000000001001", b"damaged")
    assert (log.list_snapshots(), log.read_latest_snapshot()) == ([1000, 1001], (1000, b"sum"))
    blobs.put("log/entries/000000001/001", blobs.get("log/entries/000000001/000"))
    with pytest.raises(CorruptError, match="checksum"):
        log.get(1001)


def test_another_process_reads_committed_state(location):
    store = create_claimed_store(location)
    for _ in range(3):
        commit_round(store)
    other = ModelStore(store.config)
    assert other.ledger.state == store.ledger.state
    assert other.checkpoints.load(other.ledger.read_version(2).checkpoint).meta == {"number": 2}


def test_removing_empty_directories_does_not_fail_a_writer(tmp_path):
    blobs = LocalBlobStore(tmp_path)

    def create_and_delete(name):
        for _ in range(50):
            assert blobs.create(f"a/{name}", b"")
            blobs.delete([f"a/{name}"])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(create_and_delete, "xyz"))
    assert not (tmp_path / "a").exists()


def test_a_full_disk_leaves_no_temporary_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    blobs = LocalBlobStore(tmp_path)
    blobs.put("a", b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UnavailableError, match="No space"):
        blobs.put("a", b"new")
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [b"old"]


def test_invalid_locations_raise_config_errors(s3_bucket):
    with pytest.raises(ConfigError, match="NoSuchBucket"):
        open_blob_store(f"{s3_bucket}-absent/x").get("a")
    with pytest.raises(ConfigError, match="not gs://"):
        open_blob_store("gs://bucket")
