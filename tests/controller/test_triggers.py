import random

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from cl_runtime.backtesting.run import backtest
from cl_runtime.cluster.rpc.messages import WorkLostError
from cl_runtime.commands import control
from cl_runtime.commands.status import status
from cl_runtime.errors import ConfigError
from cl_runtime.policies.planning.plans import RetrainPlan
from tests.support.inline import InlineWorkers, LoopDriver
from tests.support.plan_replay import assert_replay_matches, list_committed_plans
from tests.support.streams import append_stream_file, make_table, write_project


def list_trigger_reasons(driver):
    return [plan.trigger for plan in list_committed_plans(driver) if plan.completes_trigger]


def make_shifted_rows(count, seed, shift=2.0):
    rows = make_table(count, seed)
    return rows.set_column(1, "b", pc.add(rows["b"], shift))


def test_volume_trigger_defers_training_and_counts_rows_once(tmp_path):
    config = write_project(tmp_path, triggers={"volume": "50%"})
    driver = LoopDriver(config)
    append_stream_file(tmp_path, "0", make_table(900, 1))
    state = driver.run_until_idle(flush=False)
    assert (state.latest_version.number, state.rows["stream"].read, state.cursors["stream"]) == (
        1,
        0,
        {},
    )
    driver.loop.write_heartbeat(driver.now)
    assert status(config).lag == 900
    append_stream_file(tmp_path, "1", make_table(200, 2))
    driver = LoopDriver(config)
    state = driver.run_until_idle(flush=False)
    assert (state.latest_version.number, state.rows["stream"].trained, state.scored_spans) == (
        2,
        1100,
        [],
    )
    assert control.lineage(config, 2).triggers == {"a volume of 1,100 rows": 1}
    append_stream_file(tmp_path, "2", make_table(7, 3))
    assert driver.run_until_idle(flush=True).rows["stream"].trained == 1107
    assert_replay_matches(driver)


def test_gate_scores_rows_while_training_is_deferred(tmp_path):
    config = write_project(tmp_path, triggers={"volume": 1000, "cooldown": "1h"})
    driver = LoopDriver(config)
    append_stream_file(tmp_path, "0", make_table(6000, 1, angle=1.2))
    state = driver.run_until_idle(flush=False)
    assert (state.latest_version.number, state.promotion_state.champion) == (2, 2)
    assert state.rows["stream"].trained < 2000
    assert "cool-down" in driver.loop.planner.reason


def test_a_schedule_and_a_daily_cap_survive_restarts(tmp_path):
    config = write_project(
        tmp_path, history=300, triggers={"schedule": "0 * * * *", "daily_cap": 2}
    )
    LoopDriver(config).run_until_idle()
    counts = []
    for number, hours in enumerate([0.1, 1, 1.1, 2, 3, 26]):
        append_stream_file(tmp_path, str(number), make_table(50, number))
        driver = LoopDriver(config)
        driver.now += hours * 3600
        driver.run_until_idle(flush=False)
        counts.append(len(list_trigger_reasons(driver)))
    assert counts == [0, 1, 1, 2, 2, 3]


def test_drift_trigger_fires_once_per_shift_and_names_the_column(tmp_path):
    config = write_project(tmp_path, history=5000, triggers={"drift": True})
    append_stream_file(tmp_path, "0", make_table(6300, 1))
    driver = LoopDriver(config)
    driver.run_until_idle(flush=False)
    assert list_trigger_reasons(driver) == []
    assert all(distance < limit for distance, limit in status(config).drift.values())
    for number in (1, 2):
        append_stream_file(tmp_path, str(number), make_shifted_rows(4000, number + 1))
        driver = LoopDriver(config)
        driver.run_until_idle(flush=False)
        assert list_trigger_reasons(driver) == ["drift in b"]
    append_stream_file(tmp_path, "3", make_table(2000, 9))
    driver.run_until_idle(flush=False)
    assert list_trigger_reasons(driver) == ["drift in b"] * 2


def test_drift_is_reported_in_continuous_mode(tmp_path):
    config = write_project(tmp_path, history=5000)
    append_stream_file(tmp_path, "0", make_shifted_rows(12_000, 1))
    LoopDriver(config).run_until_idle()
    drift = status(config).drift
    assert drift["b"][0] > drift["b"][1] > drift["a"][0]


def test_performance_fires_only_when_the_champion_gets_worse(tmp_path):
    when = {"any": ["schedule", {"all": ["performance", "volume"]}]}
    triggers = {"performance": {"worse_by": 0.3}, "volume": 100, "schedule": "7d", "when": when}
    driver = LoopDriver(write_project(tmp_path, triggers=triggers))
    append_stream_file(tmp_path, "0", make_table(4000, 1))
    driver.run_until_idle(flush=False)
    assert list_trigger_reasons(driver) == []
    append_stream_file(tmp_path, "1", make_table(1000, 2, angle=1.0))
    driver.run_until_idle(flush=False)
    (reason,) = list_trigger_reasons(driver)
    assert "the champion's log loss was" in reason


def test_custom_trigger_supplies_the_reason_and_its_exception_pauses_the_model(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def due(at, least):\n    return 1 / (at.rows - 300) and at.rows >= least and 'mine'"
    )
    triggers = {"custom": {"use": "mine.py:due", "options": {"least": 200}}}
    config = write_project(tmp_path, history=300, triggers=triggers)
    driver = LoopDriver(config)
    for number, count in enumerate([100, 100, 300]):
        append_stream_file(tmp_path, str(number), make_table(count, number))
        driver.run_until_idle(flush=False)
    assert list_trigger_reasons(driver) == ["mine"]
    assert "ZeroDivisionError" in status(config).paused


def test_admission_receives_the_trigger_kind_not_its_reason(tmp_path):
    (tmp_path / "mine.py").write_text("def due(at):\n    return 'behind the schedule'")
    triggers = {"custom": "mine.py:due", "schedule": "1h"}
    driver, causes = LoopDriver(write_project(tmp_path, history=300, triggers=triggers)), []
    driver.loop.planner.may_retrain = lambda cause: causes.append(cause) or True
    for name, expected in (("0", []), ("1", ["schedule"])):
        append_stream_file(tmp_path, name, make_table(100))
        driver.run_until_idle(flush=False)
        assert causes == expected
        driver.now += 3600
    assert list_trigger_reasons(driver) == [
        "behind the schedule",
        "the schedule; behind the schedule",
    ]


def test_deferred_inverted_labels_are_neither_evidence_nor_trained(tmp_path):
    config = write_project(tmp_path, history=4000, triggers={"volume": 10_000})
    append_stream_file(tmp_path, "0", make_table(3000, 1, angle=3.14))
    driver = LoopDriver(config)
    assert "inverted" in driver.run_until_idle(flush=False).quarantine_reason
    assert driver.run_until_idle().rows["stream"].held_out > 2000


@pytest.mark.parametrize("retrain", [None, {"window": 900}, {"window": 900, "schedule": "5s"}])
def test_faults_lose_and_repeat_nothing(tmp_path, retrain):
    triggers, rng = {"volume": 400, "max_rows": 250}, random.Random(0)
    config = write_project(
        tmp_path, 300, triggers=triggers, retrain=retrain, training={"epochs": 2}
    )

    def inject_fault(call):
        if rng.random() < 0.15:
            raise WorkLostError("node lost", crash=False)

    now = 1e9
    for number in range(8):
        append_stream_file(tmp_path, str(number), make_table(230, number + 1))
        driver = LoopDriver(config, InlineWorkers(inject_fault))
        driver.now = now
        for _ in range(rng.randrange(4, 20)):
            driver.tick(flush=False, seconds=0.3)
        now = driver.now
    assert driver.run_until_idle().rows["stream"].trained == 8 * 230
    assert any(isinstance(plan, RetrainPlan) for plan in list_committed_plans(driver)) == bool(
        retrain
    )
    assert_replay_matches(driver)


def test_a_backtest_follows_the_same_triggers(tmp_path):
    config = write_project(tmp_path, triggers={"drift": True}, retrain={"window": 1024})
    rows = pa.concat_tables([make_table(8000, 1), make_shifted_rows(4000, 2)])
    pq.write_table(rows, tmp_path / "history.parquet")
    result = backtest(config, warmup=0.4)
    drift, last = (plan for plan in result.plans if plan.completes_trigger)
    assert (drift.trigger, drift.from_scratch, drift.size) == ("drift in b", True, 1024)
    assert 8000 < 4800 + drift.spans[0].stop < 9600
    assert last.spans[0].stop == 7200


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"triggers": {"schedule": "daily"}}, "neither an interval"),
        ({"triggers": {"schedule": "0 0 31 2 *"}}, "neither an interval"),
        ({"triggers": {"volume": "-5%"}}, "neither a number"),
        ({"triggers": {"volume": 5, "when": {"all": ["volume", "drift"]}}}, "drift must be both"),
        ({"triggers": {"drift": {"windw": 64}}}, "did you mean window"),
        ({"retrain": {"window": 1000}}, "needs a schedule"),
        ({"tune": {"space": {"lr": [0.1]}}}, "training.lr cannot be"),
    ],
)
def test_invalid_settings_raise_config_error(tmp_path, sections, message):
    with pytest.raises(ConfigError, match=message):
        write_project(tmp_path, history=0, **sections)
