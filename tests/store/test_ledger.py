import math
import subprocess
import sys

import pytest

from cl_runtime.commands import control
from cl_runtime.data.spans import Span
from cl_runtime.errors import ConfigError, CorruptError, SupersededError
from cl_runtime.policies.planning.plans import UpdatePlan
from cl_runtime.policies.promotion.records import PromotionState
from cl_runtime.store.ledger import ledger
from cl_runtime.store.ledger.entries import DecisionEntry, PauseEntry, PlanEntry
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.model_store import ModelStore
from tests.support.ledgers import commit_round, create_claimed_store, make_config, record_calls


def make_pause_entry(_):
    return PauseEntry(reason="test")


def test_reading_an_absent_store_creates_nothing(tmp_path):
    store = ModelStore(make_config(tmp_path / "absent"))
    assert (store.ledger.state, store.ledger.refresh()) == (LedgerState(), [])
    assert store.ledger.transact(lambda _: None) is None
    assert not list(tmp_path.iterdir())


def test_a_later_epoch_fences_the_controller_but_not_commands(tmp_path):
    old = create_claimed_store(tmp_path)
    command = ModelStore(old.config)
    command.ledger.transact(make_pause_entry)
    old.ledger.transact(make_pause_entry)
    assert create_claimed_store(tmp_path).ledger.state.epoch == 2
    with pytest.raises(SupersededError, match="another controller has taken over"):
        old.ledger.transact(make_pause_entry)
    command.ledger.transact(make_pause_entry)
    assert command.ledger.state.entry_count == 5


def test_a_claim_during_a_transaction_fences_the_writer(tmp_path):
    old = create_claimed_store(tmp_path)
    with pytest.raises(SupersededError, match="another controller has taken over"):
        old.ledger.transact(lambda _: make_pause_entry(create_claimed_store(tmp_path)))
    assert [entry.kind for _, entry in old.ledger.read()] == ["claimed", "claimed"]


def test_startup_and_version_lookups_need_few_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "SNAPSHOT_INTERVAL", 16)
    store = create_claimed_store(tmp_path)
    versions = [
        commit_round(store, checkpoint=f"c{i}", versioned=i % 3 > 0).version for i in range(150)
    ]
    other = ModelStore(store.config)
    reads = record_calls(other.blobs, "get")
    assert other.ledger.state == store.ledger.state
    assert len(reads) < 20
    reads.clear()
    assert (other.ledger.refresh(), len(reads)) == ([], 1)
    for version in filter(None, versions):
        reads.clear()
        assert other.ledger.read_version(version.number) == version
        assert len(reads) <= 12
    for absent in (0, -1, 101):
        with pytest.raises(ConfigError, match="the latest is 100"):
            other.ledger.read_version(absent)


def test_a_state_is_immutable(tmp_path):
    store = create_claimed_store(tmp_path)
    commit_round(store)
    original, copy = store.ledger.state, store.ledger.state.model_copy(deep=True)
    commit_round(store, promote=True)
    assert original == copy != store.ledger.state


def test_non_finite_numbers_survive_entries_and_snapshots(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "SNAPSHOT_INTERVAL", 1)
    store = create_claimed_store(tmp_path)
    update = {"version": None, "plans": [], "metrics": {"a": math.nan, "b": -math.inf}}
    entry = commit_round(store).model_copy(update=update)
    store.ledger.transact(lambda _: entry)
    assert str(ModelStore(store.config).ledger.state.metrics) == "{'a': nan, 'b': -inf}"


def test_an_entry_that_cannot_be_applied_is_not_written(tmp_path):
    store = create_claimed_store(tmp_path)
    with pytest.raises(KeyError, match=r"^9$"):
        store.ledger.transact(
            lambda _: DecisionEntry(promotion_state=PromotionState(champion=9), decisions=[])
        )
    assert ModelStore(store.config).ledger.state.entry_count == 1


@pytest.mark.parametrize(("restart", "accept"), [((1, "c1"), False), (None, True)])
def test_skip_keeps_the_restart_or_accept_of_a_plan_that_it_drops(tmp_path, restart, accept):
    store, span = create_claimed_store(tmp_path), Span(partition="p", start=0, stop=9)
    plan = UpdatePlan(number=1, spans=(span,), seed=0, trigger="", restart=restart, accept=accept)
    store.ledger.transact(lambda _: PlanEntry(plans=[plan]))
    store.ledger.transact(lambda _: PauseEntry(reason="a gap", missing_spans=[span]))
    control.skip(store.config, by="test")
    state = ModelStore(store.config).ledger.state
    assert (state.open_plans, state.is_restart_pending, state.is_accept_pending) == (
        [],
        bool(restart),
        accept,
    )


def test_corrupt_and_missing_entries_are_detected(tmp_path):
    store = create_claimed_store(tmp_path)
    commit_round(store)
    path = tmp_path / "m/ledger/entries/000000000/002"
    path.write_bytes(path.read_bytes().replace(b'"stop":10', b'"stop":11'))
    with pytest.raises(CorruptError, match="checksum"):
        ModelStore(store.config).ledger.refresh()
    path.unlink()
    with pytest.raises(CorruptError, match="entry 2 "):
        create_claimed_store(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    store = create_claimed_store(tmp_path)
    (tmp_path / "m/format").write_text("3\n")
    with pytest.raises(ConfigError, match=r"format 3.*upgrade"):
        ModelStore(store.config).ledger.refresh()


@pytest.mark.parametrize(
    "uri", ["https://ann:hunter2@host/", "postgresql://a:x/hunter2@@host", "mysql://host?p=hunter2"]
)
def test_no_credential_reaches_the_store(tmp_path, uri):
    store = create_claimed_store(tmp_path, mlflow=uri)
    assert "://host" in store.ledger.state.config.mlflow
    assert not any(b"hunter2" in store.blobs.get(key) for key in store.blobs.list(""))


def test_commands_that_only_read_import_nothing_heavy():
    code = (
        "import sys, cl_runtime.store.retention.gc, cl_runtime.store.ledger.lineage, "
        "cl_runtime.store.mlflow.mirror_process; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "mlflow", "pyarrow", "boto3"} & set(loaded)
