"""A logged model needs only its requirements, and answers through MLflow's scoring server."""

import base64
import io
import json
import subprocess
import sys

import mlflow.pyfunc.scoring_server
import numpy as np
import pandas as pd
import pytest
import requests
from PIL import Image

from cl_runtime.errors import DataError
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.store.checkpoints.portable import write_portable
from cl_runtime.store.mlflow import model_loader, registry
from tests.support.encoders import make_titles, write_encoder, write_resnet
from tests.support.isolation import ISOLATED_PYTHON, build_isolated_environment
from tests.support.ledgers import commit_round, create_claimed_store
from tests.support.plugins import EXAMPLES, make_training_plan, pack_records
from tests.support.servers import Server, find_free_port

FEATURES = {"numeric": ["x"], "categorical": ["c"], "vectors": {"v": 2}}
RECORDS = [{"x": i / 7, "c": "abc"[i % 3], "v": [i, -i], "y": i % 2} for i in range(40)]
ROWS = [{"x": 1.5, "c": "a", "v": [1, 2]}, {"x": None, "c": "b", "v": [30, -4]}]
COLUMNS = {"x": [1.5, None], "c": ["a", "b"], "v": [[1, 2], [30, -4]]}
PREDICT_SCRIPT = """
import importlib.metadata, json, sys, mlflow
assert not list(importlib.metadata.distributions(name="cl-runtime"))
models = json.loads(sys.argv[1])
print(json.dumps([mlflow.pyfunc.load_model(path).predict(rows).tolist() for path, rows in models]))
assert sys.modules["cl_runtime"].__file__.startswith(models[0][0])
"""


def save_trained_model(directory, records, rows, **sections):
    """Returns the store, the MLflow model's path, and the learner's own answers for `rows`."""
    store = create_claimed_store(directory / "store", **sections)
    learner = create_learner(store.config)
    learner.train(pack_records(records, store.config), make_training_plan(fit=True))
    version = commit_round(store, snapshot=learner.snapshot()).version
    expected = load_predictor(store.config, learner.snapshot()).compute_answers(
        pack_records(rows, store.config)
    )
    assert len(set(expected)) == len(rows)
    return store, registry._save_model(store, version, directory), expected


def read_requirement_names(model):
    return {line.partition("==")[0] for line in (model / "requirements.txt").read_text().split()}


@pytest.fixture(scope="module")
def tabular(tmp_path_factory):
    return save_trained_model(tmp_path_factory.mktemp("tabular"), RECORDS, ROWS, features=FEATURES)


@pytest.fixture(scope="module")
def invocations_url(tabular, tmp_path_factory):
    """The app that `mlflow models serve` starts, with only the model's requirements installed."""
    model, port = tabular[1], find_free_port()
    site = tmp_path_factory.mktemp("scoring") / "site"
    environment = build_isolated_environment(site, model / "requirements.txt")
    environment[mlflow.pyfunc.scoring_server._SERVER_MODEL_PATH] = str(model)
    app = ["-m", "uvicorn", "mlflow.pyfunc.scoring_server.app:app", "--host", "127.0.0.1"]
    with Server([*ISOLATED_PYTHON, *app, "--port", port], port, environment, "/ping") as server:
        yield f"http://{server.address}/invocations"


def encode_body(content_type, data):
    return {"headers": {"content-type": content_type}, "data": data}


REQUESTS = {
    "dataframe_records": {"json": {"dataframe_records": ROWS}},
    "dataframe_split": {
        "json": {
            "dataframe_split": {"columns": list(COLUMNS), "data": [[*r.values()] for r in ROWS]}
        }
    },
    "instances": {"json": {"instances": ROWS}},
    "inputs_as_records": {"json": {"inputs": ROWS}},
    "inputs_as_columns": {"json": {"inputs": COLUMNS}},
    "csv": encode_body("text/csv", pd.DataFrame(ROWS).to_csv(index=False)),
    "parquet": encode_body("application/vnd.apache.parquet", pd.DataFrame(ROWS).to_parquet()),
}


@pytest.mark.parametrize("form", REQUESTS)
def test_scoring_server_accepts_each_payload_form(form, tabular, invocations_url):
    response = requests.post(invocations_url, **REQUESTS[form])
    assert response.json() == {"predictions": pytest.approx(tabular[2], abs=1e-6)}


def test_scoring_server_accepts_one_record(tabular, invocations_url):
    for row, expected in zip(ROWS, tabular[2], strict=True):
        response = requests.post(invocations_url, json={"inputs": row})
        assert response.json() == {"predictions": [pytest.approx(expected, abs=1e-6)]}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": [1, "tall"]}, "row 1: x: 'tall' is not a number"),
        ({"x": [1, 2], "c": ["a"]}, "equal lengths, got {'x': 2, 'c': 1}"),
        ([[1, 2]], "row 0: record: is not an object"),
    ],
)
def test_scoring_server_returns_the_reason_for_invalid_input(inputs, message, invocations_url):
    response = requests.post(invocations_url, json={"inputs": inputs})
    assert response.status_code == 400 and message in response.json()["message"]


def test_text_and_image_models_load_with_only_their_requirements(tmp_path):
    images = []
    for shade in range(0, 256, 16):
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        images.append({"image": base64.b64encode(file.getvalue()).decode(), "y": shade > 100})
    texts = [row | {"y": row["y"] == "oil"} for row in make_titles(32)]
    options = {"base": write_resnet(tmp_path / "resnet"), "size": 8}
    _, text_model, text_expected = save_trained_model(
        tmp_path / "text",
        texts,
        texts[:2],
        features={"text": ["title"]},
        model={"encoder": {"name": write_encoder(tmp_path / "encoder")}},
    )
    _, image_model, image_expected = save_trained_model(
        tmp_path / "image",
        images,
        images[::15],
        features={"images": ["image"]},
        model={"custom": {"use": f"{EXAMPLES}/image_model.py:ImageClassifier", "options": options}},
    )
    extras = {"peft", "pillow", "transformers"}
    assert read_requirement_names(text_model) & extras == {"peft", "transformers"}
    assert read_requirement_names(image_model) & extras == {"pillow", "transformers"}
    files = text_model / "requirements.txt", image_model / "requirements.txt"
    models = [(str(text_model), texts[:2]), (str(image_model), images[::15])]
    output = subprocess.check_output(
        [*ISOLATED_PYTHON, "-c", PREDICT_SCRIPT, json.dumps(models)],
        env=build_isolated_environment(tmp_path / "site", *files),
    )
    np.testing.assert_allclose(json.loads(output), [text_expected, image_expected], atol=1e-5)


def test_model_is_a_few_small_files_with_pinned_requirements(tabular):
    files = [path for path in tabular[1].rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert len(files) == 8 and sum(path.stat().st_size for path in files) < 1 << 20
    requirements = (tabular[1] / "requirements.txt").read_text().split()
    assert f"numpy=={np.__version__}" in requirements
    assert not read_requirement_names(tabular[1]) & {"cl-runtime", "ray", "transformers", "boto3"}


def test_model_in_the_layout_of_release_0_1_loads(tabular, tmp_path):
    store, _, expected = tabular
    write_portable(store, store.ledger.read_version(1), data := tmp_path / "version")
    mlflow.pyfunc.save_model(
        tmp_path / "model", "cl_runtime.serving.pyfunc", str(data), pip_requirements=[]
    )
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    for rows in (ROWS, COLUMNS, pd.DataFrame(ROWS), dict(pd.DataFrame(ROWS).convert_dtypes())):
        assert model.predict(rows).tolist() == pytest.approx(expected)
    with pytest.raises(DataError, match="row 0: x: 'tall' is not a number"):
        model.predict({"x": "tall"})


def test_installed_package_is_not_shadowed(tabular):
    mlflow.pyfunc.load_model(str(tabular[1]))
    assert not [entry for entry in sys.path if entry.startswith(str(tabular[1] / "data"))]


def test_expired_model_reports_expiry_without_the_package(tmp_path):
    script = f"import runpy; runpy.run_path({model_loader.__file__!r})['_load_pyfunc']('.')"
    command = [*ISOLATED_PYTHON, "-E", "-c", script]
    assert b"have expired" in subprocess.run(command, cwd=tmp_path, capture_output=True).stderr
