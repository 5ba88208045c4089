import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from cl_runtime.cli.main import app
from cl_runtime.commands.export import export
from cl_runtime.errors import ConfigError
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.learning.factory import create_learner
from cl_runtime.serving.exported import Exported
from cl_runtime.store.mlflow.mirror import MlflowMirror
from tests.support.inline import LoopDriver
from tests.support.isolation import ISOLATED_PYTHON, build_isolated_environment
from tests.support.plugins import NET, make_training_plan, pack_records
from tests.support.replica import run_replica
from tests.support.streams import make_table, write_project

ROWS = [*make_table(9, 3).to_pylist(), {"shop": "new"}]
SCRIPT = """
import json, sys
sys.path.insert(0, "")
from cl_runtime.serving import exported
print(json.dumps([exported.__file__, *exported.Exported(".").predict(json.loads(sys.argv[1]))]))
"""


def get_served_predictions(config):
    with run_replica(config) as client:
        client.wait_until("m", ready=True)
        return [answer["prediction"] for answer in client.get_predictions(ROWS, "m")]


def test_export_with_live_features_matches_the_server_without_ray_or_the_store(tmp_path):
    features = {"numeric": ["a", "b"], "categorical": ["shop"]}
    config = write_project(
        tmp_path, features=features | {"live": {"by": ["shop"], "half_lives": [50]}}
    )
    driver = LoopDriver(config)
    intake = Ingestor(driver.store, config)
    while not intake.history_ready:
        intake.step(driver.now)
    intake.close()
    driver.run_until_idle()
    expected, out = get_served_predictions(config), tmp_path / "out"
    result = CliRunner().invoke(
        app, ["export", f"{tmp_path}/model.yaml", "--out", str(out), "--json"]
    )
    assert result.exit_code == 0, result.exception
    assert json.loads(result.stdout)["live_features"]
    shutil.rmtree(config.store)
    command = [*ISOLATED_PYTHON, "-c", SCRIPT, json.dumps(ROWS)]
    environment = build_isolated_environment(tmp_path / "site", out / "requirements.txt")
    assert not {"ray", "mlflow", "boto3"} & {path.name for path in (tmp_path / "site").iterdir()}
    code, *predicted = json.loads(subprocess.check_output(command, cwd=out, env=environment))
    assert code.startswith(str(out))
    np.testing.assert_allclose(predicted, expected, atol=1e-6)


def test_exported_program_runs_standalone_and_export_never_overwrites(tmp_path):
    config, out = write_project(tmp_path, model={"custom": NET}), tmp_path / "out"
    with pytest.raises(ConfigError, match="no champion"):
        export(config, out)
    LoopDriver(config).run_until_idle()
    export(config, out, 1)
    logits = torch.export.load(out / "model.pt2").module()(Exported(out).inputs(ROWS))
    np.testing.assert_allclose(
        logits.detach().sigmoid()[:, 0], get_served_predictions(config), atol=1e-6
    )
    with pytest.raises(ConfigError, match="not an empty directory"):
        export(config, out)


def test_a_model_starts_from_a_version_in_mlflow_with_its_classes(tmp_path):
    sections = {"label": {"column": "shop", "task": "multiclass"}, "mlflow": True}
    sections |= {"features": {"numeric": ["a", "b"]}, "store": str(tmp_path / "store")}
    config = write_project(tmp_path / "a", model={"custom": NET}, **sections)
    driver = LoopDriver(config)
    saved = driver.store.checkpoints.load(driver.run_until_idle().checkpoint)
    MlflowMirror(config).sync()
    model = {"custom": NET, "start_from": "models:/m@champion"}
    warm_started_config = write_project(tmp_path / "b", model=model, **sections)
    (learner := create_learner(warm_started_config)).train(
        pack_records(make_table(2).to_pylist(), warm_started_config), make_training_plan()
    )
    assert learner.snapshot().meta["classes"] == saved.meta["classes"]
    name = "model/body.0.weight"
    np.testing.assert_allclose(learner.snapshot().tensors[name], saved.tensors[name], atol=0.01)
