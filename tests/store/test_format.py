"""No stored name changes without a migration, and the migration to format 2 loses nothing."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Barrier

import numpy as np
import pytest
from pydantic import ValidationError

import cl_runtime as cl
from cl_runtime import storage_format
from cl_runtime.errors import ConfigError, CorruptError
from cl_runtime.features.live import serialization
from cl_runtime.learning.factory import create_learner
from cl_runtime.policies.planning.plans import FitPlan, ScoreOnlyPlan
from cl_runtime.policies.promotion.records import Challenger
from cl_runtime.storage_format import Record, encode_record, get_stored_keys
from cl_runtime.store.blobs.numbered_log import NumberedLog
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.store.ingestion.ingestion_log import IngestionLog
from cl_runtime.store.ingestion.ingestion_state import IngestionStateReader
from cl_runtime.store.ingestion.live_log import LiveFeatureFollower
from cl_runtime.store.ledger import ledger
from cl_runtime.store.ledger.entries import PauseEntry
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.model_store import ModelStore
from tests.support import fixture, stored_names
from tests.support.ledgers import create_claimed_store
from tests.support.released import FIXTURES, assert_contains, copy_fixture, read_expected

RELEASED = sorted(path.name for path in FIXTURES.glob("format-*"))
FORMAT_1_PAUSE = b'{"time":1.0,"latest_version":1,"previous_turn":3,"kind":"paused","reason":"old"}'


class Killed(BaseException):
    """Simulates process death: `except Exception` does not catch it."""


@pytest.fixture(params=["directory", "s3"])
def copy_store(request, tmp_path):
    """Returns a function that makes a new copy of a fixture's store, and returns its config."""
    root = tmp_path if request.param == "directory" else request.getfixturevalue("s3_bucket")
    copy_numbers = count()

    def copy(name):
        config = cl.load_config(FIXTURES / name / "model.yaml")
        source = ModelStore(config).blobs
        config = config.model_copy(update={"store": f"{root}/{next(copy_numbers)}"})
        target = ModelStore(config).blobs
        for key in source.list(""):
            target.put(key, source.get(key))
        return config

    return copy


def read_files(config):
    blobs = ModelStore(config).blobs
    return {key: blobs.get(key) for key in blobs.list("")}


def count_values(value):
    """How often each value that is not zero or empty occurs in some JSON, outside plans."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("plans", "open_plans")]
    if isinstance(value, list):
        return sum(map(count_values, value), Counter())
    return Counter([value] if value else [])


def test_every_stored_key_is_still_read():
    listed, _ = stored_names.read_listed_names()
    missing = {name for name in listed if name.startswith("key ")} - stored_names.list_keys(True)
    assert not missing, "add each renamed field to storage_format.STORED_KEYS"


def test_every_stored_path_array_and_column_is_still_written(tmp_path):
    listed, retired = stored_names.read_listed_names()
    listed = listed.union(*(stored_names.list_file_names(FIXTURES / name) for name in RELEASED))
    expected = {stored_names.upgrade_name(n) for n in listed - retired if not n.startswith("key ")}
    missing = expected - stored_names.write_stores(tmp_path)
    assert not missing, "keep each name, or add it to storage_format.RENAMED_ARRAYS"


@pytest.mark.parametrize("name", RELEASED)
def test_upgraded_records_keep_every_value(name):
    store = ModelStore(cl.load_config(FIXTURES / name / "model.yaml"))
    log, intake = NumberedLog(store.blobs, "ledger"), IngestionStateReader(store.blobs)
    pairs = [(log.get(number), store.ledger.read_entry(number)) for number in log.list_numbers()]
    if state_numbers := intake.log.list_numbers():
        pairs.append((intake.log.get(state_numbers[-1]), intake.read_latest()))
    for stored, record in pairs:
        encoded = encode_record(record)
        assert count_values(json.loads(stored)) <= count_values(json.loads(encoded))
        assert type(record).model_validate_json(encoded) == record


def test_format_1_flags_become_plan_types_with_the_same_meaning():
    kinds = set()
    for name in RELEASED:
        store = ModelStore(cl.load_config(FIXTURES / name / "model.yaml"))
        log = NumberedLog(store.blobs, "ledger")
        for number in log.list_numbers():
            for index, flags in enumerate(json.loads(log.get(number)).get("plans", ())):
                plan = store.ledger.read_entry(number).plans[index]
                derived = {
                    "fit": isinstance(plan, FitPlan),
                    "look": isinstance(plan, ScoreOnlyPlan),
                    "line": getattr(plan, "training_kind", "main"),
                    "fires": plan.completes_trigger,
                }
                assert {key: flags.pop(key) for key in derived} == derived
                if derived["look"]:
                    del flags["passes"], flags["teacher"]  # Format 1 never read them.
                assert count_values(flags) <= count_values(json.loads(encode_record(plan)))
                kinds.add(plan.kind)
    assert kinds == {"first_fit", "update", "score_only", "retrain", "migrate"}


def test_a_released_snapshot_equals_the_sum_of_its_entries():
    store = ModelStore(cl.load_config(FIXTURES / "format-1-plans/model.yaml"))
    assert NumberedLog(store.blobs, "ledger").list_snapshots()
    assert store.ledger.state == LedgerState().apply_entries(
        [entry for _, entry in store.ledger.read()]
    )


@pytest.mark.parametrize("name", RELEASED)
def test_a_learner_restores_every_tensor_of_a_released_checkpoint(name):
    store = ModelStore(cl.load_config(FIXTURES / name / "model.yaml"))
    stored = store.checkpoints.load(store.ledger.state.checkpoint)
    saved = create_learner(store.get_effective_config(), stored).snapshot()
    assert_contains(saved.meta, stored.meta)
    for tensor_name, array in stored.tensors.items():
        if not tensor_name.startswith("watch/"):  # The stream's monitors hold these.
            np.testing.assert_array_equal(saved.tensors[tensor_name], array, err_msg=tensor_name)


def test_reading_a_format_1_store_writes_nothing(copy_store):
    config = copy_store("format-1-rollout")
    before, expected = read_files(config), read_expected("format-1-rollout")["m"]
    assert_contains(fixture.get_reports(config), {k: expected[k] for k in ("status", "lineage")})
    assert ModelStore(config).ledger.transact(lambda _: None) is None
    assert read_files(config) == before


def test_a_migration_that_is_killed_at_any_write_loses_nothing(copy_store, monkeypatch):
    monkeypatch.setattr(ledger, "SNAPSHOT_INTERVAL", 1)
    expected = read_expected("format-1-quarantine")["m"]["status"]

    def start_controller(config, kill_at=None):
        """`kill_at` indexes the points before and after each write."""
        store, kill_points = ModelStore(config), count()

        def make_killable(write):
            def call(*arguments):
                if next(kill_points) == kill_at:
                    raise Killed
                result = write(*arguments)
                if next(kill_points) == kill_at:
                    raise Killed
                return result

            return call

        for method in ("put", "create", "delete"):
            setattr(store.blobs, method, make_killable(getattr(store.blobs, method)))
        store.ledger.claim(config)
        IngestionLog(store.blobs, store.ledger.state.epoch).claim()
        return next(kill_points)

    config = copy_store("format-1-quarantine")
    released, blobs = read_files(config), ModelStore(config).blobs
    kill_point_count = start_controller(config)
    assert kill_point_count >= 8
    for kill_at in range(kill_point_count):
        blobs.delete(set(blobs.list("")) - released.keys())
        blobs.put("format", released["format"])
        with pytest.raises(Killed, match=r"^$"):
            start_controller(config, kill_at)
        assert blobs.get("format") == b"2\n" or read_files(config) == released
        assert_contains(cl.status(config).model_dump(mode="json"), expected)
        start_controller(config)
        assert_contains(cl.status(config).model_dump(mode="json"), expected)
    assert (released | {"format": b"2\n"}).items() <= read_files(config).items()


def test_concurrent_writers_migrate_and_each_append_once(copy_store):
    config, writer_count = copy_store("format-1-custom"), 4
    entry_count, barrier = ModelStore(config).ledger.state.entry_count, Barrier(writer_count)

    def pause(index):
        store = ModelStore(config)
        store.ledger.refresh()
        barrier.wait()
        store.ledger.transact(lambda _: PauseEntry(reason=str(index)))

    with ThreadPoolExecutor(writer_count) as pool:
        list(pool.map(pause, range(writer_count)))
    store = ModelStore(config)
    assert sorted(entry.reason for _, entry in store.ledger.read(entry_count + 1)) == list("0123")
    assert store.blobs.get("format") == b"2\n"


def test_a_format_1_writer_counts_until_the_first_entry_that_it_cannot_parse(
    copy_store, monkeypatch
):
    monkeypatch.setattr(ledger, "SNAPSHOT_INTERVAL", 1)
    store = ModelStore(copy_store("format-1-stream-quarantine"))
    log, number = NumberedLog(store.blobs, "ledger"), store.ledger.state.entry_count + 1

    def append_after_a_format_1_writer(state):
        log.append(number, FORMAT_1_PAUSE)
        return PauseEntry(reason=f"after {state.paused and state.paused.reason}")

    assert store.ledger.transact(append_after_a_format_1_writer).reason == "after old"
    # Release 0.1.0 needs `kind` in an entry, and checks `format` if a snapshot has no `entries`.
    assert json.loads(log.get(number + 1)).keys() == {"format", "record"}
    assert json.loads(log.read_latest_snapshot()[1]).keys() == {"format", "record"}


def test_a_running_process_stops_at_a_later_format(tmp_path):
    store = create_claimed_store(tmp_path)
    store.blobs.put("format", b"3\n")
    NumberedLog(store.blobs, "ledger").append(2, b'{"format":3,"record":%s}' % FORMAT_1_PAUSE)
    with pytest.raises(ConfigError, match=r"format 3.*upgrade cl-runtime"):
        store.ledger.transact(lambda _: PauseEntry(reason="late"))


def test_an_unknown_key_is_an_error(tmp_path):
    store = ModelStore(copy_fixture("format-1-rollout", tmp_path))
    log, number = NumberedLog(store.blobs, "ledger"), store.ledger.state.entry_count
    entry = log.get(number).replace(b'"debt"', b'"deficit"')
    log.delete([number])
    log.append(number, entry)
    with pytest.raises(CorruptError, match=r"challengers 0 evidence deficit Extra inputs"):
        cl.status(store.config)
    with pytest.raises(ValidationError, match="stgae"):
        Challenger(version=1, stgae="canary")
    with pytest.raises(AttributeError, match="Challenger has no field 'stgae'"):
        Challenger(version=1).model_copy(update={"stgae": "canary"})


def test_only_the_follower_of_live_features_ignores_a_later_key_of_the_intake(tmp_path):
    store = ModelStore(copy_fixture("format-1", tmp_path))
    reader = IngestionStateReader(store.blobs)
    state = reader.read_latest()
    reader.log.append(state.number + 1, b'{"later":1,' + encode_record(state)[1:])
    assert LiveFeatureFollower(store, store.config).refresh()
    with pytest.raises(CorruptError, match="later Extra inputs"):
        cl.status(store.config)


def test_a_field_of_any_name_in_a_chain_reads_earlier_keys_and_writes_the_last(monkeypatch):
    monkeypatch.setitem(
        storage_format.STORED_KEYS, "example", {"first": "second", "second": "last"}
    )

    class Example(Record, alias_generator=get_stored_keys("example")):
        second: int = 0

    for key in ("first", "second", "last"):
        assert encode_record(Example.model_validate({key: 7})) == b'{"last":7}'
    assert Example(second=7).model_dump() == {"second": 7}


def test_renamed_arrays_are_loaded_and_saved_under_their_new_names(tmp_path, monkeypatch):
    store, table = create_claimed_store(tmp_path), np.arange(8000.0).reshape(-1, 4)
    built_in = store.checkpoints.save(Snapshot({"model/skip": table}, {}))
    custom_meta = {"model": {"custom": {"use": "net.py:Net"}}}
    custom = store.checkpoints.save(Snapshot({"model/skip": table}, custom_meta))
    renames = {r"^model/skip$": "model/residual", r"\.memo$": ".carry"}
    monkeypatch.setattr(storage_format, "RENAMED_ARRAYS", renames)

    assert list(store.checkpoints.load(custom, MODEL_PREFIX).tensors) == ["model/skip"]
    saved_again = store.checkpoints.save(store.checkpoints.load(built_in))
    tensors = ModelStore(store.config).checkpoints.load(saved_again).tensors
    np.testing.assert_equal(tensors, {"model/residual": table})
    assert list(
        serialization.decode_arrays(serialization.encode_arrays({"labels.memo": table}))
    ) == ["labels.carry"]
