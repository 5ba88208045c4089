import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
import yaml
from sklearn import metrics as sklearn
from typer.testing import CliRunner

from cl_runtime.backtesting import replay_ingestor
from cl_runtime.backtesting.replay_history import ReplayHistory
from cl_runtime.backtesting.report import render_html
from cl_runtime.backtesting.run import backtest
from cl_runtime.backtesting.simulation import Simulation
from cl_runtime.cli.backtest import backtest as command
from cl_runtime.config.load import load_config
from cl_runtime.errors import ConfigError, DataError

HOUR, START, COUNT = 3600, 1_700_000_000, 2500
TIMES = {"event_time": "t", "label_time": "lt"}


def generate_columns(count=COUNT):
    """A row every ten minutes, and a decision boundary that rotates."""
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, count))
    angle, t = np.linspace(0, 2.5, count), START + 600 * np.arange(count)
    score = 4 * (np.cos(angle) * a + np.sin(angle) * b) + random.logistic(size=count)
    lt = t + random.integers(6 * HOUR, size=count)
    return {
        "t": t,
        "lt": lt,
        "a": a,
        "b": b,
        "k": random.integers(4, size=count),
        "y": (score > 0) * 1,
    }


def write_project(directory, columns, times=TIMES, task="binary", **sections):
    pq.write_table(pa.table(columns), directory / "history.parquet")
    content = {
        "name": "m",
        "data": {"history": "history.parquet", **times},
        "label": {"column": "y", "task": task},
        "features": {"numeric": ["a", "b"], "live": {"by": ["k"], "half_lives": [50]}},
        "model": {"hidden": [16]},
        "training": {"epochs": 4, "learning_rate": 0.01},
        "triggers": {"min_rows": 64},
    }
    (directory / "model.yaml").write_text(yaml.safe_dump(content | sections))
    return directory / "model.yaml"


def get_column(result, name):
    return result.predictions[name].to_numpy()


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    path = write_project(tmp_path_factory.mktemp("backtest"), generate_columns())
    return backtest(path, compare=True, retrain_window=72 * HOUR)


def test_each_row_after_the_warm_up_is_predicted_and_scored(compared):
    assert get_column(compared, "row").tolist() == list(range(500, COUNT))
    label, predicted = generate_columns()["y"][500:], get_column(compared, "prediction")
    assert compared.summary.metrics == pytest.approx(
        {
            "auc": sklearn.roc_auc_score(label, predicted),
            "log_loss": sklearn.log_loss(label, predicted),
            "accuracy": sklearn.accuracy_score(label, predicted > 0.5),
        }
    )
    champions = {data.version for data in compared.decisions if data.outcome == "promoted"}
    assert set(get_column(compared, "version")) <= champions
    assert len(champions) > 2


def test_plans_cover_each_row_once_and_the_first_fit_only_arrived_labels(compared):
    data, rows = generate_columns(), compared.planned_rows
    assert rows["history"].tolist() == np.flatnonzero(data["lt"] < data["t"][500]).tolist()
    spans = [(plan.source, span) for plan in compared.plans for span in plan.spans]
    taken = np.concatenate([rows[source][span.start : span.stop] for source, span in spans])
    assert sorted(taken) == list(range(COUNT))


def test_fresher_models_win_under_drift(compared):
    stateful, _, retrained, frozen = compared.summary.approaches
    assert retrained.name == "retrained every 1 day on 3 days"
    assert max(a.metrics["log_loss"] for a in (stateful, retrained)) < frozen.metrics["log_loss"]
    assert frozen.rows_trained == 0 < stateful.rows_trained
    assert retrained.rows_trained == pytest.approx(13 * 3 * 144 * 4, rel=0.03)
    losses = [metrics["log_loss"] for metrics in compared.summary.freshness.values()]
    assert len(losses) > 1 and losses == sorted(losses)


def test_the_report_is_self_contained_and_escapes_text(compared):
    page = render_html(compared.summary.model_copy(update={"holds": ["<script>"]}))
    assert page.count('src="data:image/svg+xml') == page.count("src=") == 4
    assert "<script" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize(("times", "cut"), [(TIMES, 500), (TIMES, 1200), ({}, 1200)])
def test_a_later_label_never_changes_an_earlier_prediction(tmp_path, times, cut):
    data = generate_columns(1800)
    before = backtest(write_project(tmp_path, data, times), warmup=500 / 1800 + 1e-9)
    later = data["lt"] >= data["t"][cut] if times else np.arange(1800) >= cut
    after = backtest(
        write_project(tmp_path, data | {"y": data["y"] ^ later}, times), warmup=500 / 1800 + 1e-9
    )
    assert before.predictions[: cut - 499] == after.predictions[: cut - 499]
    assert before.predictions != after.predictions


def test_a_promotion_takes_the_stated_delay(tmp_path):
    path = write_project(tmp_path, generate_columns())
    prompt, late = (backtest(path, promotion_delay=delay) for delay in (0, 5 * HOUR))
    first = [np.argmax(get_column(result, "version") > 1) for result in (prompt, late)]
    assert first[1] - first[0] == 30


def test_unsorted_rows_keep_their_numbers_and_bad_ones_get_no_prediction(tmp_path):
    data = generate_columns(600)
    data["a"] = ["what" if i == 400 else str(a) for i, a in enumerate(data["a"])]
    data["y"] = [None if i == 401 else y for i, y in enumerate(data["y"])]
    expected = backtest(write_project(tmp_path, data))
    result = backtest(
        write_project(tmp_path, {name: values[::-1] for name, values in data.items()})
    )
    assert get_column(result, "row").tolist() == list(range(480))
    np.testing.assert_equal(
        get_column(result, "prediction")[::-1], get_column(expected, "prediction")
    )
    assert np.flatnonzero(np.isnan(get_column(expected, "prediction"))).tolist() == [400 - 120]
    counts = {"read": 600, "rejected": 1, "held": 0, "warmup": 120, "predicted": 479, "scored": 478}
    assert result.summary.rows == counts
    assert result.summary.first_rejection.startswith("a:")


def test_classes_are_named_and_values_scored(tmp_path):
    data = generate_columns(800)
    names = np.array(["low", "mid", "high"])[np.digitize(data["a"], [-0.5, 0.5])]
    names[700] = "new"
    result = backtest(
        write_project(tmp_path, data | {"y": names}, {}, "multiclass", training={"epochs": 10})
    )
    accuracy = np.mean(get_column(result, "prediction") == names[160:])
    assert result.summary.metrics["accuracy"] == pytest.approx(accuracy) and accuracy > 0.8
    weight = 1.0 + data["k"]
    result = backtest(
        write_project(tmp_path, data | {"y": data["a"], "w": weight}, {"weight": "w"}, "regression")
    )
    error = np.abs(get_column(result, "prediction") - data["a"][160:])
    assert result.summary.metrics == pytest.approx({"mae": np.average(error, weights=weight[160:])})


def test_a_frozen_champion_follows_a_level_that_it_never_saw(tmp_path):
    data = generate_columns(1500)
    y = data["a"] + 0.3 * data["b"] ** 2 + 50 * (np.arange(1500) >= 700)
    result = backtest(
        write_project(tmp_path, data | {"y": y}, task="regression", triggers={"min_rows": 5000})
    )
    assert set(get_column(result, "version")) == {1}
    assert np.abs(get_column(result, "prediction") - y[300:])[-300:].mean() < 1.5


def test_a_label_may_vary_little_beside_its_size(tmp_path):
    data = generate_columns(800)
    y = START + 10 * data["a"]
    path = write_project(
        tmp_path, data | {"y": y}, task="regression", features={"numeric": ["a", "b"]}
    )
    assert backtest(path).summary.metrics["mae"] < 1


def test_quarantine_removes_inverted_labels_from_live_features(tmp_path):
    data = generate_columns(5000)
    data["y"] = ((data["a"] > 1) ^ (np.arange(5000) >= 4000)) * 1
    config = load_config(write_project(tmp_path, data))
    history = ReplayHistory(config, 0.2)
    Simulation(history, str(tmp_path))
    rate = history.live_values[:, 0]
    assert rate[4000:4300].max() > -0.5 > rate[4500:].max()


@pytest.mark.parametrize("feedback", [{}, {"window": 3 * HOUR}, {"window": HOUR, "default": 0}])
@pytest.mark.parametrize("times", [TIMES, {}])
def test_ingestion_step_size_changes_no_prediction(tmp_path, monkeypatch, times, feedback):
    data = generate_columns(600)
    data["y"] = [None if i % 9 == 0 else y for i, y in enumerate(data["y"])]
    path = write_project(tmp_path, data, times, feedback=feedback)
    expected = backtest(path)
    monkeypatch.setattr(replay_ingestor, "STEP_EVENTS", (101,))
    result = backtest(path)
    assert result.plans == expected.plans
    np.testing.assert_allclose(
        get_column(result, "prediction"), get_column(expected, "prediction"), atol=1e-3
    )


def test_features_of_history_stay_on_disk(tmp_path):
    vectors = np.random.default_rng(0).random((4000, 256), np.float32)
    data = generate_columns(4000) | {"v": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 256)}
    path = write_project(
        tmp_path, data, features={"vectors": {"v": 256}}, triggers={"min_rows": 800}
    )
    baseline, allocated = pa.total_allocated_bytes(), []
    backtest(path, 0.05, report=lambda *_: allocated.append(pa.total_allocated_bytes()))
    assert len(allocated) > 5 and max(allocated) - baseline < vectors.nbytes / 4


def test_invalid_backtest_options_are_rejected(tmp_path):
    data = generate_columns(100)
    for options, message in (
        ({"warmup": 0}, "warmup"),
        ({"warmup": 1}, "warmup"),
        ({"compare": True, "retrain_every": 1}, "raise --retrain-every"),
    ):
        with pytest.raises(ConfigError, match=message):
            backtest(write_project(tmp_path, data), **options)
    with pytest.raises(DataError, match="no label of any weight"):
        backtest(write_project(tmp_path, data | {"lt": data["t"] + 1000 * HOUR}))


def test_the_command_writes_its_files(tmp_path):
    app, output_path = typer.Typer(), tmp_path / "out.parquet"
    app.command()(command)
    path = str(write_project(tmp_path, generate_columns(300)))
    invocation = CliRunner().invoke(app, [path, "--json", "--predictions", str(output_path)])
    assert (
        json.loads(invocation.stdout)["rows"]["predicted"] == len(pq.read_table(output_path)) == 240
    )
    assert "Log loss" in CliRunner().invoke(app, [path]).stdout
    for bad in (tmp_path / "history.parquet", tmp_path / "absent" / "out"):
        invocation = CliRunner().invoke(app, [path, "--predictions", str(bad)])
        assert isinstance(invocation.exception, ConfigError)


def test_ray_is_not_imported():
    code = "import sys, cl_runtime.backtesting.run; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
