import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import cl_runtime
from cl_runtime.errors import ConfigError
from cl_runtime.tasks import base, list_task_names
from cl_runtime.tasks.binary import Binary, LogisticApproximation, RateAggregation
from cl_runtime.tasks.multiclass import Multiclass, MulticlassMonitoring
from cl_runtime.tasks.regression import Regression
from cl_runtime.testing import check_task

LABEL_GENERATORS = {
    "binary": lambda x, random: np.where(x + random.normal(size=len(x)) > 0, "yes", "no"),
    "multiclass": lambda x, random: np.array(["low", "mid", "high"])[np.digitize(x, [-0.5, 0.5])],
    "regression": lambda x, random: 100 + 20 * x + random.normal(size=len(x)),
    "poisson": lambda x, random: random.poisson(np.exp(1 + x / 2)),
}


def write_config(directory, task, row_count=96, **sections):
    random = np.random.default_rng(0)
    x = random.normal(size=row_count)
    table = pa.table({"x": x, "y": LABEL_GENERATORS[task](x, random)})
    pyarrow.csv.write_csv(table, directory / "rows.csv")
    return {
        "name": "m",
        "store": str(directory / "store"),
        "data": {"history": str(directory / "rows.csv")},
        "label": {"column": "y", "task": task},
        "features": {"numeric": ["x"], "live": {"half_lives": [10, 100]}},
        "model": {"hidden": [8]},
    } | sections


@pytest.fixture
def poisson_task():
    runpy.run_path(str(Path(__file__).parents[1] / "support" / "poisson_task.py"))
    yield
    del base.TASK_CLASSES["poisson"]


@pytest.mark.parametrize("task", list_task_names())
def test_builtin_task_conforms(tmp_path, task):
    check_task(write_config(tmp_path, task))


def test_squared_regression_conforms(tmp_path):
    check_task(write_config(tmp_path, "regression", gate={"regression_loss": "squared"}))


@pytest.mark.parametrize(
    ("task", "owner", "attribute", "replacement", "message"),
    [
        ("binary", Binary, "to_predictions", lambda _, o: o[:, 0], "prediction_range"),
        ("binary", Binary, "to_predictions", lambda _, o: (-o[:, 0]).sigmoid(), "gradient step"),
        ("binary", Binary, "compute_residuals", lambda _, p, y, c: y - p, "from -1 to 1"),
        (
            "binary",
            RateAggregation,
            "compute_increments",
            lambda _, f, m: (f.cumsum(0), m),
            "batched",
        ),
        (
            "binary",
            LogisticApproximation,
            "compute_newton_step",
            lambda _, o, t, e: (np.ones_like(o), 0.5 - t),
            "compute_newton_step",
        ),
        ("multiclass", Multiclass, "to_answers", lambda _, p, c: p.argmax(1), "answer_type"),
        ("multiclass", Multiclass, "reindex_labels", lambda _, y, a, b: y, "reindexing"),
        ("multiclass", MulticlassMonitoring, "encode_labels", lambda _, y, c: y, "consistently"),
        ("regression", Regression, "compute_loss", lambda _, p, y: abs(p - y), "NaN prediction"),
        (
            "regression",
            Regression,
            "reduce_metrics",
            lambda _, rows, y, w: {"mae": rows["mae"].mean()},
            "weight n",
        ),
        ("regression", Regression, "create_approximation", lambda _: None, "supports_forecast"),
    ],
)
def test_faulty_task_is_reported(
    tmp_path, monkeypatch, task, owner, attribute, replacement, message
):
    monkeypatch.setattr(owner, attribute, replacement)
    with pytest.raises(AssertionError, match=message):
        check_task(write_config(tmp_path, task))


def test_task_defined_in_one_file_conforms(tmp_path, poisson_task):
    check_task(write_config(tmp_path, "poisson"))
    assert "poisson" in cl_runtime.schema()["$defs"]["LabelConfig"]["properties"]["task"]["enum"]


def test_task_defined_in_one_file_trains_scores_and_predicts(tmp_path, poisson_task):
    config = write_config(tmp_path, "poisson", row_count=3000)
    result = cl_runtime.backtest(config)
    predictions = result.predictions
    x = pyarrow.csv.read_csv(tmp_path / "rows.csv")["x"].take(predictions["row"]).to_numpy()
    assert np.median(abs(np.log(predictions["prediction"].to_numpy()) - (1 + x / 2))) < 0.15
    # The deviance of the true rate is about 1.1, and that of a constant about 1.9.
    assert result.summary.metrics == {"loss": pytest.approx(1.15, abs=0.15)}


@pytest.mark.parametrize(
    ("task", "sections", "message"),
    [
        ("poisson", {}, "label.task must be one of binary, multiclass.*got 'poisson'"),
        ("binary", {"feedback": {"default": 2}}, "must be 0 or 1"),
        ("regression", {"feedback": {"default": "none"}}, "must be a number for regression"),
        ("multiclass", {"feedback": {"keep_negatives": 0.5}}, "is for a binary task"),
        ("multiclass", {"guards": {"metrics": [{"kind": "flag_rate"}]}}, "does not apply"),
        ("binary", {"label": {"column": "y", "task": "regression", "positive": "a"}}, "positive"),
    ],
)
def test_setting_that_does_not_fit_the_task_is_rejected(tmp_path, task, sections, message):
    with pytest.raises(ConfigError, match=message):
        cl_runtime.load_config(write_config(tmp_path, task, **sections))


def test_loading_tasks_imports_neither_torch_nor_scipy_submodules():
    program = (
        "import sys; from cl_runtime.tasks import list_task_names; list_task_names();"
        "print(sorted({'torch', 'scipy.special', 'scipy.linalg'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
