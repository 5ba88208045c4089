"""Write the stores that a release keeps in tests/fixtures, with what the release reported on them.

    python -m tests.support.fixture OUTPUT_DIRECTORY/format-N [SCENARIO...]

Each scenario goes to `format-N-SCENARIO`. The ledger records its absolute path.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.csv
import yaml

import cl_runtime as cl
from cl_runtime.commands import tune
from cl_runtime.config.watcher import ConfigWatcher
from cl_runtime.controller.fleet.supervisor import FleetSupervisor
from cl_runtime.errors import ClError
from cl_runtime.learning.training.tuning_objective import TuningObjective
from cl_runtime.policies.planning import round_planning
from cl_runtime.policies.promotion.records import VersionHealth
from cl_runtime.policies.scheduling.usage import Usage
from cl_runtime.store.checkpoints.portable import write_portable
from cl_runtime.store.ledger import ledger
from cl_runtime.store.ledger.entries import PauseEntry, UsageEntry
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.replica_reports import ReplicaReport, write_report
from cl_runtime.store.retention import gc
from cl_runtime.store.segment_index import expand_segments
from tests.support.inline import InlinePool, LoopDriver
from tests.support.intake import T0, IngestionHarness
from tests.support.plugins import EXAMPLES
from tests.support.publishing import wait_for
from tests.support.replica import run_replica
from tests.support.streams import make_table

BASE_CONFIG = {
    "name": "m",
    "mlflow": False,
    "data": {"history": "history.csv", "stream": "stream", "id": "id", "event_time": "t"},
    "label": {"column": "y"},
    "features": {"numeric": ["a", "b"], "categorical": ["shop"]},
    "model": {"hidden": [8]},
    "training": {"replay_rows": 64, "epochs": 4, "learning_rate": 0.02},
}
FEEDBACK_DATA = {"history": "history.csv", "id": "id", "event_time": "t"}
PROBE = [{"a": 0.5, "b": -1, "shop": 3, "t": T0 + 900}, {"a": -2, "shop": "new", "t": T0 + 900}]
CUSTOM_TRIGGER = """from cl_runtime.policies.firing import Situation


def is_due(at: Situation, min_rows):
    if at.rows >= min_rows and at.now > at.watch.since and len(at.watch.fired) < 9:
        return f"{at.rows} rows, and {len(at.watch.alarms) + len(at.drift.moved)} alarms"
"""


def make_rows(start, stop, angle=0.0, task="binary"):
    ids = np.arange(start, stop)
    rows = make_table(stop - start, start, angle)
    a, b, y = (rows[name].to_numpy() for name in "aby")
    label = {
        "binary": y,
        "regression": (a + b * y).round(3),
        "multiclass": np.where(y, "high", np.where(b > 0, "middle", "low")),
    }[task]
    market = np.resize(["us", "de", "us", "us"], len(ids))
    columns = {"a": a.round(3), "b": b.round(3), "shop": rows["shop"], "y": label}
    return pa.table(columns | {"id": ids, "t": T0 + ids, "market": market})


def append_rows(config, start, stop, angle=0.0):
    rows = make_rows(start, stop, angle, config.label.task)
    pyarrow.csv.write_csv(rows, f"{config.data.stream}/{start:05}.csv")


def write_config(directory, **sections):
    path = directory / "model.yaml"
    content = yaml.safe_load(path.read_text()) if path.exists() else BASE_CONFIG
    path.write_text(yaml.safe_dump(content | sections))
    return cl.load_config(path)


def create_project(directory, history_rows, **sections):
    directory.mkdir(parents=True)
    config = write_config(directory, **sections)
    if config.data.stream:
        Path(config.data.stream).mkdir()
    if history_rows:
        rows = make_rows(0, history_rows, task=config.label.task)
        pyarrow.csv.write_csv(rows, config.data.history)
    return config


def send_labels(rig, rows):
    rig.add_labels(
        *({"id": r["id"], "label": r["y"], "label_time": r["t"]} for r in rows.to_pylist())
    )


def drain_intake(rig):
    while rig.ingestor.step(rig.now) or not rig.ingestor.drained:
        rig.now += 0.1


def run_until_idle(config):
    fleet = FleetSupervisor(ConfigWatcher([config]), True, served=False)
    try:
        fleet.start(InlinePool())
        wait_for(lambda: not fleet.is_learning())
        assert not [runner.error for runner in fleet.runners.values() if runner.error]
    finally:
        fleet.close()


def get_answers(config, *fallbacks):
    """Each loaded version's predictions for PROBE. A segment's model needs its fallback."""
    status = cl.status(config)
    versions = [status.champion, *(challenger.version for challenger in status.challengers)]
    name = config.name
    with run_replica(*fallbacks, ModelStore(config).get_effective_config()) as client:
        wait_for(lambda: all(client.predict(PROBE, name, version=v).is_success for v in versions))
        found = {v: client.get_predictions(PROBE, name, version=v) for v in versions}
    return {str(v): [answer["prediction"] for answer in given] for v, given in found.items()}


def get_reports(config):
    """The JSON of `status`, and of `lineage` for each version that has not expired."""
    lineages = {}
    for number in range(1, ModelStore(config).ledger.state.latest_version.number + 1):
        try:
            lineages[str(number)] = cl.lineage(config, number).model_dump(mode="json")
        except ClError as error:
            assert "expired" in str(error)
    return {"status": cl.status(config).model_dump(mode="json"), "lineage": lineages}


def get_outputs(config):
    """The reports and answers of a model and of its segments, by name."""
    outputs = {}
    for model in expand_segments(config):
        fallbacks = [config] if model.fallback_name else []
        outputs[model.name] = get_reports(model) | {"answers": get_answers(model, *fallbacks)}
    return outputs


def write_plans(directory):
    """Every kind of plan and entry. It ends with scored rows that wait, and a retrain just done."""
    triggers = {"volume": 120, "max_rows": 80, "performance": {"window": 32}, "daily_cap": 9}
    config = create_project(
        directory,
        300,
        triggers=triggers | {"drift": {"window": 32, "warmup": 4}},
        retrain={"window": 500, "schedule": "1h"},
        training={"replay_rows": 64, "epochs": 2, "distill": 0.5},
    )
    with patch.object(round_planning, "FIT_ROUND_ROWS", 256):
        driver = LoopDriver(config)
        append_rows(config, 300, 460)
        driver.run_until_idle(flush=False)
        append_rows(config, 460, 500)
        driver.run_until_idle(flush=False)
        Path(config.data.stream, "00460.csv").unlink()
        driver = LoopDriver(config)
        driver.run_until_idle()
        cl.skip(config, by="release")

        store, state = ModelStore(config), driver.state
        champion = state.versions[state.promotion_state.champion]
        course = TuningObjective(
            config,
            store.checkpoints.load(champion.checkpoint),
            tune._read_tuning_data(store, config, 400),
        )
        tuned = tune.commit_tuned_version(
            config, course, {"learning_rate": 0.01}, champion.number, 400
        )
        cl.promote(config, tuned, reason="the tuned version", by="release")
        append_rows(config, 500, 580)
        driver.run_until_idle()

        store.ledger.transact(lambda _: PauseEntry(reason="a pause that waits for a person"))
        cl.accept(config, by="release")
        store.ledger.transact(lambda _: UsageEntry(usage=Usage(lost=2, idle=3, interruptions=1)))
        config = write_config(directory, model={"hidden": [8, 4]})
        driver = LoopDriver(config)
        driver.run_until_idle()
        append_rows(config, 580, 640)
        driver.run_until_idle(flush=False)
        driver.now += 7200
        state = driver.run_until_idle(flush=False)
    gc.collect_garbage(driver.store, older_than=0, grace=0)
    assert state.latest_version.parent is None
    return config


def write_retrain(directory):
    """A multiclass model with no history, stopped in the middle of a stateless retrain."""
    config = create_project(
        directory,
        0,
        data={"stream": "stream"},
        label={"column": "y", "task": "multiclass"},
        triggers={"volume": 100},
        retrain={"window": 400},
        guards={"labels": False},
        training={"replay_rows": 64, "epochs": 2},
    )
    append_rows(config, 0, 300)
    driver = LoopDriver(config)
    driver.run_until_idle()
    append_rows(config, 300, 420)
    with patch.object(round_planning, "FIT_ROUND_ROWS", 256):
        for _ in range(100):
            driver.tick(flush=False)
            if driver.state.round_count >= 5:
                break
    assert driver.state.open_plans
    gc.collect_garbage(driver.store, older_than=0, grace=0)
    return config


def write_rollout(directory):
    """A canary in progress, on a ledger whose first entries are pruned."""
    config = create_project(
        directory,
        300,
        guards={"slices": ["market"], "labels": False},
        rollout={"shadow": 0, "canary": [0.25], "step": "1h"},
        triggers={"min_rows": 200, "max_rows": 200},
    )
    driver, start = LoopDriver(config), 300
    driver.run_until_idle()
    while not any(c.stage == "canary" for c in driver.state.promotion_state.challengers):
        assert start < 5000
        append_rows(config, start, start := start + 200, angle=1.3)
        health = {version: VersionHealth(calls=100) for version in range(1, 20)}
        report = ReplicaReport(
            replica="0123456789ab", time=driver.now + 10, health=health, counts={}
        )
        write_report(driver.store, report)
        driver.run_until_idle()
    with patch.object(gc, "MIN_PRUNE_AGE", 0):
        gc.collect_garbage(driver.store, older_than=0, grace=0)
    assert driver.store.ledger.read_pruned_through()
    return config


def write_quarantine(directory):
    """Feedback whose labels are quarantined, served rows that wait, and an unread inbox."""
    features = {"numeric": ["a", "b"], "live": {"by": ["shop"], "half_lives": ["1h"]}}
    config = create_project(directory, 700, data=FEEDBACK_DATA, features=features)
    driver = LoopDriver(config)
    with IngestionHarness(config) as rig:
        rig.ingestor.step(rig.now)
        driver.run_until_idle()
        rig.serve(make_rows(700, 1100).drop_columns("y"))
        send_labels(rig, make_rows(700, 1050, angle=np.pi))
        send_labels(rig, make_rows(1110, 1120))
        drain_intake(rig)
        driver.run_until_idle()
        rig.serve(make_rows(1100, 1120).drop_columns("y"))
    assert cl.status(config).hold
    return config


def write_stream_quarantine(directory):
    """A stream with no intake, whose labels the worker has quarantined, and a rejected record."""
    config = create_project(directory, 700, triggers={"min_rows": 400, "max_rows": 400})
    append_rows(config, 700, 1100, angle=np.pi)
    Path(config.data.stream, "01100.csv").write_text(f"a,b,shop,y,id,t\nx,1,1,1,1100,{T0 + 1100}\n")
    assert LoopDriver(config).run_until_idle().quarantine_reason
    return config


def write_fleet(directory):
    """A regression model with live features and a segment's model, in a store that is frozen."""
    config = create_project(
        directory,
        240,
        label={"column": "y", "task": "regression"},
        features={"numeric": ["a"], "live": {"by": ["shop"], "half_lives": ["1h"], "sums": ["a"]}},
        segment={"by": "market", "min_rows": 150},
        archive="archive",
    )
    append_rows(config, 240, 300)
    run_until_idle(config)
    cl.freeze(config, reason="for the fixture", by="release")
    return config


def write_custom(directory):
    """A user's model and trigger, and a version as MLflow and `export` hold it."""
    config = create_project(directory, 300)
    shutil.copy(EXAMPLES / "own_model.py", directory)
    (directory / "own_trigger.py").write_text(CUSTOM_TRIGGER)
    config = write_config(
        directory,
        model={"custom": {"use": "own_model.py:Net", "options": {"width": 8}}},
        triggers={"custom": {"use": "own_trigger.py:is_due", "options": {"min_rows": 50}}},
    )
    append_rows(config, 300, 360)
    driver = LoopDriver(config)
    state = driver.run_until_idle(flush=False)
    write_portable(driver.store, state.latest_version, directory / "portable")
    return config


SCENARIOS = {
    "plans": write_plans,
    "retrain": write_retrain,
    "rollout": write_rollout,
    "quarantine": write_quarantine,
    "stream-quarantine": write_stream_quarantine,
    "fleet": write_fleet,
    "custom": write_custom,
}


def write_store(scenario, directory):
    with patch.object(ledger, "SNAPSHOT_INTERVAL", 8):
        return SCENARIOS[scenario](directory)


def write_fixture(scenario, directory):
    write_store(scenario, directory)
    with tempfile.TemporaryDirectory() as temporary:  # A replica writes to the store.
        copy = shutil.copytree(directory, Path(temporary, "copy"))
        expected = get_outputs(cl.load_config(copy / "model.yaml"))
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for scenario in sys.argv[2:] or SCENARIOS:
        write_fixture(scenario, Path(f"{sys.argv[1]}-{scenario}"))
