import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from cl_runtime.commands import control
from cl_runtime.commands.tune import tune
from cl_runtime.config.load import load_config
from cl_runtime.controller.preflight import run_preflight_checks
from cl_runtime.data.clean import clean_table
from cl_runtime.errors import ConfigError
from cl_runtime.features.examples import pack_examples
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.learning.initialization.weight_transfer import transfer_weights
from cl_runtime.policies.planning import round_planning
from cl_runtime.serving.raw_row_model import RawRowModel
from cl_runtime.store.checkpoints.portable import write_portable
from cl_runtime.store.retention import gc
from tests.support.inline import LoopDriver
from tests.support.plan_replay import assert_replay_matches, list_commits, list_committed_plans
from tests.support.replica import run_replica
from tests.support.streams import append_stream_file, make_table, write_project


def change_config(directory, **sections):
    path = directory / "model.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | sections))
    return run_preflight_checks([load_config(path)])[0]


def load_checkpoint(driver, version):
    return driver.store.checkpoints.load(driver.store.ledger.read_version(version).checkpoint)


def predict(config, snapshot, rows):
    return load_predictor(config, snapshot).predict(
        pack_examples(clean_table(rows, config), config)
    )


def run_until_retrain(directory, angle):
    """Run until a retrained version is a challenger, beside a learner with a low learning rate."""
    training = {"epochs": 10, "learning_rate": 0.002, "replay": 4}
    config = write_project(directory, retrain={"window": 1200, "schedule": "1h"}, training=training)
    append_stream_file(directory, "0", make_table(1000, 1, angle))
    driver = LoopDriver(config)
    driver.run_until_idle()
    driver.now += 3600
    return driver, driver.run_until_idle()


def test_retrain_counts_as_reuse_and_the_main_learner_continues(tmp_path):
    driver, state = run_until_retrain(tmp_path, angle=0)
    report = control.lineage(driver.config, 3)
    assert (report.line, report.parent, report.rows["stream"].read) == ("retrain", None, 0)
    assert [(s.start, s.stop) for s in report.spans["history"]] == [(1800, 2000)]
    assert report.rows["stream"].reused == 12_000
    assert state.cursors["stream"]["0.parquet"].offset == state.rows["stream"].trained == 1000
    gc.collect_garbage(driver.store, older_than=0, grace=0)
    for number in range(1, 4):
        append_stream_file(tmp_path, str(number), make_table(40, number + 1))
        driver = LoopDriver(driver.config)
        state = driver.run_until_idle()
    assert control.lineage(driver.config, 4).ancestry == [(1, 2)]
    assert [c.version for c in state.promotion_state.challengers if c.candidate_kind] == [3]


def test_learner_resumes_from_a_promoted_retrain(tmp_path):
    driver, _ = run_until_retrain(tmp_path, angle=1.3)
    append_stream_file(tmp_path, "1", make_table(6000, 2, 1.3))
    state = driver.run_until_idle()
    assert any(d.outcome == "promoted" for d in control.lineage(driver.config, 3).decisions)
    assert control.lineage(driver.config, state.latest_version.number).ancestry[0] == (3, 3)
    assert_replay_matches(driver)


def test_long_retrain_resumes_and_skips_deleted_files(tmp_path, monkeypatch):
    config = write_project(
        tmp_path, 300, retrain={"window": 900, "schedule": 60}, training={"epochs": 2}
    )
    for number in range(3):
        append_stream_file(tmp_path, str(number), make_table(300, number + 1))
    driver = LoopDriver(config)
    rounds = driver.run_until_idle().round_count
    monkeypatch.setattr(round_planning, "FIT_ROUND_ROWS", 400)
    driver.tick(seconds=100)
    assert len(driver.state.open_plans) == 6
    (tmp_path / "stream" / "1.parquet").unlink()
    while driver.state.round_count == rounds:
        driver.tick()
    state = LoopDriver(config).run_until_idle()
    assert (state.paused, state.latest_version.training_kind, state.rows["stream"].read) == (
        None,
        "retrain",
        900,
    )


def test_weight_transfer_preserves_predictions(tmp_path):
    config = write_project(tmp_path, features={"numeric": ["a", "b"], "categorical": ["shop"]})
    driver = LoopDriver(config)
    driver.run_until_idle()
    old, rows = load_checkpoint(driver, 1), make_table(50, 5).append_column("c", [np.arange(50.0)])
    new = change_config(
        tmp_path, features={"numeric": ["c", "b", "a"], "categorical": ["c", "shop"]}
    )
    np.testing.assert_allclose(
        predict(new, transfer_weights(new, old), rows), predict(config, old, rows), atol=1e-6
    )
    narrow = transfer_weights(
        change_config(tmp_path, model={"hidden": [config.model.hidden[0], 5]}), old
    )
    for name in ("embeddings.weight", "layers.0.bias", "head.bias"):
        np.testing.assert_array_equal(narrow.tensors[f"model/{name}"], old.tensors[f"model/{name}"])
    assert len(narrow.tensors["model/layers.1.weight"]) == 5


def test_migrated_model_is_promoted_while_the_old_version_serves(tmp_path):
    config = write_project(tmp_path, features={"numeric": ["b"], "categorical": ["shop"]})
    append_stream_file(tmp_path, "0", make_table(500, 1))
    driver = LoopDriver(config)
    old = driver.run_until_idle().promotion_state.champion
    rows = make_table(20, 7)
    before = predict(config, load_checkpoint(driver, old), rows)

    config = change_config(tmp_path, features={"numeric": ["a"]}, model={"hidden": [16]})
    driver = LoopDriver(config)
    state = driver.run_until_idle()
    assert (state.promotion_state.champion, state.latest_version.training_kind) == (old, "changed")
    assert (
        list_committed_plans(driver)[-1].size + list_committed_plans(driver)[-1].history[0].size
        == 2500
    )
    assert state.rows["stream"].trained == 500
    np.testing.assert_array_equal(predict(config, load_checkpoint(driver, old), rows), before)

    append_stream_file(tmp_path, "1", make_table(4000, 2).set_column(1, "b", [["garbage"] * 4000]))
    migration, state = state.latest_version.number, LoopDriver(config).run_until_idle()
    assert state.promotion_state.champion >= migration
    assert (state.rows["stream"].rejected, state.needs_migration) == (0, False)

    control.rollback(config, old)
    write_portable(driver.store, driver.store.ledger.read_version(old), tmp_path / "portable")
    loaded = RawRowModel(tmp_path / "portable").predict(rows.to_pylist())
    np.testing.assert_allclose(loaded, before, atol=1e-6)
    with run_replica(config) as client:
        client.wait_until("m", champion=old)
        served = [answer["prediction"] for answer in client.get_predictions(rows.to_pylist(), "m")]
    np.testing.assert_allclose(served, before, atol=1e-6)


def test_migration_keeps_the_live_feature_layout_and_trains_new_columns(tmp_path):
    def ingest_and_train(config):
        driver = LoopDriver(config)
        intake = Ingestor(driver.store, config)
        while intake.step(driver.now):
            pass
        intake.close()
        driver.run_until_idle()
        return driver

    live = {"by": ["shop"], "half_lives": [50]}
    config = write_project(tmp_path, features={"numeric": ["b"], "live": live})
    append_stream_file(tmp_path, "0", make_table(300, 1))
    ingest_and_train(config)
    config = change_config(tmp_path, features={"numeric": ["a"], "live": live})
    migration = list_commits(ingest_and_train(config))[-1]
    assert migration.version.training_kind == "changed"
    assert migration.metrics["train_loss"] < 0.5
    append_stream_file(tmp_path, "1", make_table(4000, 2))
    state = ingest_and_train(config).state
    assert state.promotion_state.champion >= migration.version.number
    with pytest.raises(ConfigError, match=r"`features\.live` differs"):
        change_config(tmp_path, features={"numeric": ["a"], "live": {"half_lives": [50]}})


def test_migration_proceeds_when_no_old_rows_are_readable(tmp_path):
    LoopDriver(write_project(tmp_path, history=300)).run_until_idle()
    (tmp_path / "history.parquet").unlink()
    driver = LoopDriver(change_config(tmp_path, features={"numeric": ["a"]}))
    state = driver.run_until_idle()
    assert (state.needs_migration, state.paused, state.latest_version.number) == (False, None, 1)
    append_stream_file(tmp_path, "0", make_table(300, 1))
    assert (
        load_checkpoint(driver, driver.run_until_idle().latest_version.number).meta["numbers"] == 1
    )


def test_a_changed_label_is_refused(tmp_path):
    LoopDriver(write_project(tmp_path, history=300)).run_until_idle()
    with pytest.raises(ConfigError, match="`label` differs"):
        change_config(tmp_path, label={"column": "y", "task": "regression"})


def test_new_class_is_learned_and_survives_weight_transfer(tmp_path):
    def make_class_rows(count, seed, names):
        rows = make_table(count, seed)
        score = rows["a"].to_numpy() + np.random.default_rng(seed + 9).normal(0, 0.6, count)
        label = np.array(names)[np.digitize(score, [-0.5, 0.5])]
        return rows.set_column(3, "y", pa.array(label))

    config = write_project(
        tmp_path,
        label={"column": "y", "task": "multiclass"},
        training={"batch_size": 32, "epochs": 2},
    )
    pq.write_table(make_class_rows(2000, 0, ["low", "mid", "mid"]), tmp_path / "history.parquet")
    append_stream_file(tmp_path, "0", make_class_rows(8000, 1, ["low", "mid", "high"]))
    driver = LoopDriver(config)
    champion = load_checkpoint(driver, driver.run_until_idle().promotion_state.champion)
    high = pa.table({"a": [2.0], "b": [0.0], "shop": [1]})
    for variant in (config, change_config(tmp_path, features={"numeric": ["a"]})):
        predictor = load_predictor(variant, transfer_weights(variant, champion))
        assert predictor.compute_answers(pack_examples(clean_table(high, variant), variant)) == [
            "high"
        ]


def test_tune_adds_a_challenger_while_a_controller_runs(tmp_path, ray_cluster):
    training = {"epochs": 10, "learning_rate": 0.002}
    search = {"trials": 4, "rows": 2000, "space": {"learning_rate": [1e-6, 0.03]}}
    config = write_project(tmp_path, training=training, tune=search, triggers={"volume": 100_000})
    with pytest.raises(ConfigError, match="no champion yet"):
        tune(config)
    append_stream_file(tmp_path, "0", make_table(2000, 1, angle=1.2))
    driver = LoopDriver(config)
    driver.run_until_idle(flush=False)

    result = tune(config)
    assert (result.settings, result.rows, result.unseen) == ({"learning_rate": 0.03}, 2000, True)
    assert min(trial.steps for trial in result.trials) < 8
    (entered,) = driver.run_until_idle(flush=False).promotion_state.challengers
    assert (entered.version, entered.candidate_kind, entered.evidence.row_count) == (2, "tuned", 0)

    append_stream_file(tmp_path, "1", make_table(3000, 2, angle=1.2))
    state = driver.run_until_idle()
    assert (state.promotion_state.champion, state.latest_version.parent) == (2, 2)
    assert state.rows["stream"].trained == 5000
    learner = load_checkpoint(driver, state.latest_version.number)
    assert learner.meta["tuned"]["settings"] == result.settings
    edited = change_config(tmp_path, training={"epochs": 3})
    assert "tuned" not in create_learner(edited, learner).snapshot().meta
