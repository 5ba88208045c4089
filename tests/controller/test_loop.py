import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.cluster.readers.round_reader import RoundReader
from cl_runtime.cluster.rpc.messages import WorkLostError
from cl_runtime.commands import control
from cl_runtime.commands.status import status
from cl_runtime.errors import ConfigError, SupersededError, UnavailableError
from cl_runtime.learning.factory import create_learner
from cl_runtime.policies.planning import round_planning
from cl_runtime.store.ledger.entries import CommitEntry
from tests.support.inline import InlineWorkers, LoopDriver
from tests.support.streams import append_stream_file, make_table, write_project


def commits(driver):
    return [entry for _, entry in driver.store.ledger.read() if isinstance(entry, CommitEntry)]


def assert_equals_undisturbed_replay(driver, config):
    learner, reader = create_learner(config), RoundReader()
    for plan in (plan for commit in commits(driver) for plan in commit.plans):
        learner.train(reader.read(config, plan).examples, plan)
    saved = driver.store.checkpoints.load(driver.state.checkpoint).tensors
    for name, tensor in learner.snapshot().tensors.items():
        np.testing.assert_array_equal(saved[name], tensor, err_msg=name)


def test_history_gives_the_first_champion(tmp_path):
    state = LoopDriver(write_project(tmp_path)).run_until_idle()
    assert state.promotion_state.champion == 1
    assert (state.rows["history"].trained, state.rows["stream"].read) == (2000, 0)


def test_stream_gives_the_first_champion_without_history(tmp_path):
    driver = LoopDriver(write_project(tmp_path, history=0))
    append_stream_file(tmp_path, "0", make_table(100))
    assert driver.run_until_idle(flush=False).promotion_state.champion is None
    append_stream_file(tmp_path, "1", make_table(300))
    assert driver.run_until_idle(flush=False).promotion_state.champion == 1


def test_challenger_that_adapts_to_drift_is_promoted_with_evidence(tmp_path):
    config = write_project(tmp_path)
    append_stream_file(tmp_path, "0", make_table(12_000, 1, angle=1.2))
    assert LoopDriver(config).run_until_idle().promotion_state.champion > 1
    report = control.lineage(config)
    promotion = next(d for d in report.decisions if d.outcome == "promoted")
    assert 0 < promotion.lower <= promotion.effect <= promotion.upper
    assert promotion.rows > 0
    assert report.parent == report.version - 1
    assert report.spans["stream"][0].partition == "0.parquet"


def test_each_record_is_counted_once_and_no_labels_give_no_verdict(tmp_path):
    config = write_project(tmp_path)
    rows = make_table(600, 1).to_pydict()
    rows["y"] = [None] * 590 + ["maybe"] * 3 + ["1"] * 7
    append_stream_file(tmp_path, "0", pa.table(rows))
    LoopDriver(config).run_until_idle()
    model_status = status(config)
    assert model_status.rows.model_dump() == {
        "read": 600,
        "trained": 7,
        "held_out": 590,
        "rejected": 3,
    }
    assert model_status.champion == 1


def test_restart_resumes_from_the_cursor_and_fences_the_old_controller(tmp_path):
    config = write_project(tmp_path)
    append_stream_file(tmp_path, "0", make_table(1500, 1))
    old = LoopDriver(config)
    champion = old.run_until_idle().promotion_state.champion
    new = LoopDriver(config)
    assert new.run_until_idle().promotion_state.champion == champion
    append_stream_file(tmp_path, "1", make_table(701, 2))
    with pytest.raises(SupersededError, match="another controller has taken over"):
        old.run_until_idle()
    assert new.run_until_idle().rows["stream"].trained == 2201
    assert_equals_undisturbed_replay(new, config)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 1500), min_size=1, max_size=4), st.integers(0, 1000))
def test_faults_lose_and_repeat_nothing(tmp_path_factory, sizes, seed):
    directory, rng = tmp_path_factory.mktemp("faults"), random.Random(seed)
    config = write_project(directory, history=300, training={"epochs": 2})

    def inject_fault(call):
        if rng.random() < 0.15:
            raise rng.choice(
                [WorkLostError("node lost", crash=False), UnavailableError("no answer")]
            )

    driver = LoopDriver(config, InlineWorkers(inject_fault))
    for number, size in enumerate(sizes):
        append_stream_file(directory, str(number), make_table(size, number + 1))
        for _ in range(rng.randrange(8)):
            driver.tick(flush=False, seconds=0.3)
        if rng.random() < 0.5:
            driver = LoopDriver(config, InlineWorkers(inject_fault))
    while not driver.tick(seconds=0.3):
        pass
    assert driver.state.rows["stream"].trained == sum(sizes)
    assert_equals_undisturbed_replay(driver, config)


def test_a_long_first_fit_resumes_mid_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(round_planning, "FIT_ROUND_ROWS", 700)
    config = write_project(tmp_path, training={"epochs": 2})
    first = LoopDriver(config)
    while first.state.round_count < 4:
        first.tick()
    assert first.state.promotion_state.champion is None
    second = LoopDriver(config)
    rows = second.run_until_idle().rows["history"]
    assert (second.state.promotion_state.champion, rows.trained, rows.reused) == (1, 2000, 2000)
    assert_equals_undisturbed_replay(second, config)


def test_a_crash_loop_pauses_with_its_cause_until_accepted(tmp_path):
    config, workers = write_project(tmp_path), InlineWorkers()

    def crash(call):
        if call == "train":
            raise WorkLostError("out of memory")

    workers.fault = crash
    driver = LoopDriver(config, workers)
    driver.run_until_idle()
    assert "out of memory" in status(config).paused
    workers.fault = lambda call: None
    control.accept(config)
    assert driver.run_until_idle().promotion_state.champion == 1


def test_many_rejected_records_pause_the_model(tmp_path):
    config = write_project(tmp_path)
    driver = LoopDriver(config)
    append_stream_file(tmp_path, "0", make_table(400).set_column(0, "a", [["oops"] * 400]))
    driver.run_until_idle()
    append_stream_file(tmp_path, "1", make_table(400))
    driver.tick(seconds=100)
    assert "400 of the last 400" in status(config).paused
    assert not driver.state.open_plans
    control.accept(config)
    assert driver.run_until_idle().rows["stream"].model_dump(include={"trained", "rejected"}) == {
        "trained": 400,
        "rejected": 400,
    }


def test_a_changed_file_stops_the_model_until_it_is_skipped(tmp_path):
    config = write_project(tmp_path)
    driver = LoopDriver(config)
    append_stream_file(tmp_path, "0", make_table(400, 1))
    driver.run_until_idle()
    with pytest.raises(ConfigError, match="nothing to skip"):
        control.skip(config)
    append_stream_file(tmp_path, "0", make_table(500, 2))
    append_stream_file(tmp_path, "1", make_table(300, 3))
    driver.run_until_idle()
    assert "cl-runtime skip" in status(config).paused
    control.skip(config)
    assert driver.run_until_idle().rows["stream"].trained == 700


def test_rollback_restores_a_retired_version_and_records_user_and_reason(tmp_path):
    config = write_project(tmp_path)
    append_stream_file(tmp_path, "0", make_table(12_000, 1, angle=1.2))
    driver = LoopDriver(config)
    trained = driver.run_until_idle().rows["stream"].trained
    (decision, *_) = control.rollback(config, 1, reason="checking", pin=True, by="ops")
    assert (decision.version, decision.by) == (1, "ops")
    append_stream_file(tmp_path, "1", make_table(12_000, 2, angle=1.2))
    state = driver.run_until_idle()
    assert (state.promotion_state.champion, state.rows["stream"].trained) == (1, trained + 12_000)


def test_inverted_labels_are_quarantined_until_accepted(tmp_path):
    config = write_project(tmp_path, history=4000)
    driver = LoopDriver(config)
    append_stream_file(tmp_path, "0", make_table(3000, 1, angle=np.pi))
    state = driver.run_until_idle()
    assert "inverted" in status(config).hold
    assert state.rows["stream"].held_out > 2000
    assert state.promotion_state.champion == 1
    control.accept(config)
    append_stream_file(tmp_path, "1", make_table(20_000, 2, angle=np.pi))
    after = driver.run_until_idle()
    assert (after.quarantine_reason, after.rows["stream"].held_out) == (
        None,
        state.rows["stream"].held_out,
    )
    assert after.promotion_state.champion > 1


def test_unterminated_last_line_is_not_read_until_complete(tmp_path):
    data = {"history": "history.parquet", "stream": "stream", "settle": 3600}
    driver = LoopDriver(write_project(tmp_path, data=data))
    driver.run_until_idle()
    (tmp_path / "stream" / "0.csv").write_text("a,b,shop,y\n1,2,3,1\n1,2,3,0")
    assert not any(driver.tick() for _ in range(20))
    with (tmp_path / "stream" / "0.csv").open("a") as file:
        file.write("\n")
    assert driver.run_until_idle().rows["stream"].trained == 2
