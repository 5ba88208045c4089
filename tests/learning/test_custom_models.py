import base64
import io
import json
import random
import runpy
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cl_runtime.commands import control
from cl_runtime.config.load import load_config
from cl_runtime.controller.preflight import run_preflight_checks
from cl_runtime.data.clean import clean_records, clean_table
from cl_runtime.data.sources.factory import open_source
from cl_runtime.errors import ConfigError
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.learning.training import ragged
from cl_runtime.policies.planning.round_planning import plan_history
from cl_runtime.serving.deployment.remote_predictor import PredictorHost, RemotePredictor
from cl_runtime.tasks import get_task
from cl_runtime.testing import check_model, check_source
from tests.support.encoders import write_resnet
from tests.support.inline import LoopDriver
from tests.support.plugins import EXAMPLES, NET, ROOT, make_training_plan, pack_records
from tests.support.publishing import make_config
from tests.support.replica import run_replica
from tests.support.streams import append_stream_file, make_table, write_project

SOURCE = (EXAMPLES / "own_model.py").read_text()
SHARDS = runpy.run_path(str(EXAMPLES / "make_shards.py"))


def make_records(task="binary", count=96):
    label = {"binary": lambda x: x > 0, "regression": lambda x: 1e4 * x, "multiclass": round}[task]
    return [{"x": x, "user": "u", "y": label(x)} for x in np.linspace(-1.4, 1.4, count).tolist()]


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
@pytest.mark.parametrize("model", [{}, {"custom": NET}])
def test_the_built_in_model_and_the_example_conform(tmp_path, task, model):
    check_model(make_config(tmp_path, task=task, model=model), make_records(task))


@pytest.mark.parametrize(
    ("flaw", "requirement"),
    [
        ("self.calls = getattr(self, 'calls', 0) + 1; numbers += self.calls", "straight through"),
        ("numbers -= numbers.mean()", "depend on its batch"),
        ("numbers = torch.tensor(examples.inputs['numbers'])", "missing values"),
    ],
)
def test_the_check_finds_flaws(tmp_path, flaw, requirement):
    (tmp_path / "net.py").write_text(SOURCE.replace("return {", f"{flaw}; return {{"))
    with pytest.raises(AssertionError, match=requirement):
        check_model(
            make_config(tmp_path, model={"custom": f"{tmp_path}/net.py:Net"}), make_records()
        )


def test_a_rollback_runs_the_old_code_after_the_file_has_changed_and_gone(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    config = write_project(tmp_path, model={"custom": "net.py:Net"})
    LoopDriver(config).run_until_idle()
    rows = make_table(4).to_pylist()
    with run_replica(config) as client:
        first = client.get_predictions(rows, "m")
    (tmp_path / "net.py").write_text(SOURCE.replace("asinh()", "neg()").replace("GELU", "Tanh"))
    changed = load_config(tmp_path / "model.yaml")
    assert LoopDriver(changed).run_until_idle().latest_version.number == 2
    control.promote(changed, 2)
    (tmp_path / "net.py").unlink()
    deleted = load_config(tmp_path / "model.yaml")
    with pytest.raises(ConfigError, match=r"cannot find net\.py"):
        run_preflight_checks([deleted])
    control.rollback(deleted)
    with run_replica(deleted) as client:
        after_rollback = client.get_predictions(rows, "m")
    assert [(a["version"], a["prediction"]) for a in after_rollback] == [
        (1, a["prediction"]) for a in first
    ]
    hosted = RemotePredictor(
        PredictorHost(deleted, "cpu").predict,
        control.lineage(deleted).checkpoint,
        get_task(deleted),
    )
    assert hosted.compute_answers(pack_records(rows, deleted)) == [a["prediction"] for a in first]


def test_a_module_is_found_by_import_path(tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "small.py").write_text(SOURCE)
    config = write_project(tmp_path, model={"custom": "nets.small:Net"})
    assert config.model.custom.code == SOURCE
    check_model(config)
    with pytest.raises(ConfigError, match="unexpected keyword argument 'depth'"):
        check_model(
            make_config(tmp_path, model={"custom": NET | {"options": {"depth": 1}}}), make_records()
        )


def test_a_custom_source_conforms_and_trains(tmp_path):
    with closing(sqlite3.connect(tmp_path / "e.db")) as database:
        make_table(300).to_pandas().to_sql("events", database, index=False)
    sources = {"sqlite": f"{EXAMPLES}/sqlite_source.py:SqliteSource"}
    config = write_project(
        tmp_path, data={"stream": f"sqlite://{tmp_path}/e.db", "sources": sources}
    )
    check_source(config.data.stream, config)
    state = LoopDriver(config).run_until_idle()
    assert (state.promotion_state.champion, state.rows["stream"].trained) == (1, 300)


def make_image_config(directory, **features):
    options = {"base": write_resnet(directory / "base"), "size": 16}
    custom = {"use": f"{EXAMPLES}/image_model.py:ImageClassifier", "options": options}
    (directory / "stream").mkdir()
    return make_config(
        directory,
        data={"history": str(directory / "shards"), "stream": str(directory / "stream")},
        label={"column": "cls", "task": "multiclass"},
        features={"images": ["jpg"], **features},
        model={"custom": custom},
        training={"epochs": 1},
    )


def test_an_image_model_learns_from_shards_in_bounded_rounds_and_takes_base64(tmp_path):
    SHARDS["write_shards"](tmp_path / "shards", 2, 24)
    config = make_image_config(tmp_path, max_bytes=64 << 20)
    check_model(config)
    with closing(open_source(config.data.history, config, growing=False)) as source:
        assert [each.size for each in plan_history(config, source.waiting({}))] == [32, 16]
    driver = LoopDriver(config)
    assert driver.run_until_idle().rows["history"].trained == 48
    picture = SHARDS["picture"]("disc", random.Random(0))
    expected = load_predictor(config, driver.store.checkpoints.load(driver.state.checkpoint))
    tensor = {"name": "jpg", "shape": [1], "datatype": "BYTES"}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(picture) + 4}}]})
    with run_replica(config) as client:
        [answer] = client.get_predictions([{"jpg": base64.b64encode(picture).decode()}])
        truncated = client.predict([{"jpg": base64.b64encode(picture[:-200]).decode()}])
        raw = client.post(
            "/v2/models/toy/infer",
            content=head.encode() + len(picture).to_bytes(4, "little") + picture,
            headers={"Inference-Header-Content-Length": str(len(head))},
        )
    assert [answer["prediction"]] == expected.compute_answers(
        pack_records([{"jpg": picture}], config)
    )
    assert raw.json()["outputs"][0]["data"] == [answer["prediction"]]
    assert truncated.status_code == 400
    assert "is not a valid" in truncated.text


def test_bad_payloads_are_rejected_and_bytes_stay_bytes(tmp_path):
    features = {"text": ["t"], "images": ["i"], "binary": ["b"], "max_bytes": 999}
    config = make_config(
        tmp_path, features=features | {"max_text_length": 3}, model={"custom": NET}
    )
    Image.new("L", (1, 1)).save(postscript := io.BytesIO(), "EPS")
    bad = [{"b": "a?"}, {"b": 5}, {"b": bytes(1000)}, {"i": postscript.getvalue()}, {"t": [1]}]
    assert clean_records(bad, config)["error"].null_count == 0
    rows = clean_table(pa.table({"t": [" née x", None], "b": [b"abcd", None]}), config)
    assert (rows["text:t"][0].as_py(), rows["binary:b"][0].as_py()) == ("née", b"abcd")
    (tmp_path / "rows.csv").write_text("t,i,b,y\nx,,YWJjZA==,1\n")
    with closing(open_source(str(tmp_path / "rows.csv"), config, growing=False)) as source:
        assert source.read(source.waiting({}))["binary:b"].to_pylist() == [b"abcd"]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.text(max_size=4), st.binary(max_size=4), st.sampled_from([1, 9000]))))
def test_texts_and_bytes_become_plain_tensors_and_round_trip(rows):
    arrays = {
        "text": np.array([text * n for text, _, n in rows], object).reshape(-1, 1),
        "binary": np.array([data * n for _, data, n in rows], object).reshape(-1, 1),
    }
    flat = ragged.flatten(arrays)
    assert all(array.dtype != object for array in flat.values())
    assert {k: v.tolist() for k, v in ragged.unflatten(flat).items()} == {
        k: v.tolist() for k, v in arrays.items()
    }


def test_a_model_starts_from_a_safetensors_file(tmp_path):
    weight, file = torch.full((8, 1), 7.0), tmp_path / "w.safetensors"
    safetensors.torch.save_file({"0.weight": weight, "other": torch.ones(2)}, file)
    config = make_config(tmp_path, model={"custom": NET, "start_from": str(file)})
    (learner := create_learner(config)).train(
        pack_records(make_records(), config), make_training_plan()
    )
    np.testing.assert_allclose(learner.snapshot().tensors["model/body.0.weight"], weight, atol=0.1)
    safetensors.torch.save_file({"other": torch.ones(2)}, file)
    with pytest.raises(ConfigError, match="no tensor that fits"):
        create_learner(config).train(pack_records(make_records(), config), make_training_plan())


def train_weights(directory, **training):
    config = make_config(directory, training=training)
    (learner := create_learner(config)).train(
        pack_records(make_records(), config), make_training_plan(passes=1)
    )
    return learner.snapshot().tensors


def test_accumulation_changes_nothing_while_clipping_and_precision_do(tmp_path):
    baseline, name = train_weights(tmp_path), "model/skip"
    np.testing.assert_allclose(
        train_weights(tmp_path, accumulate=5)[name], baseline[name], atol=1e-6
    )
    assert (
        np.abs(train_weights(tmp_path, clip=1e-12)[name]).max() < np.abs(baseline[name]).max() / 100
    )
    mixed = train_weights(tmp_path, precision="bfloat16")[name]
    assert not np.array_equal(mixed, baseline[name])
    np.testing.assert_allclose(mixed[:, 0], baseline[name][:, 0], rtol=0.05)


def test_distillation_reduces_forgetting_and_each_version_reports_it(tmp_path):
    losses = []
    for distill in (0, 3):
        directory = tmp_path / str(distill)
        config = write_project(
            directory,
            training={"epochs": 5, "replay": 0, "distill": distill},
            guards={"labels": False},
        )
        driver = LoopDriver(config)
        driver.run_until_idle()
        control.promote(config, 1, pin=True)
        append_stream_file(directory, "0", make_table(4000, 1, angle=1.5))
        metrics = control.lineage(config, driver.run_until_idle().latest_version.number).metrics
        losses.append((metrics["old_log_loss"], metrics["new_log_loss"]))
    (old, new), (distilled_old, distilled_new) = losses
    assert distilled_old < old
    assert distilled_new > new


def test_a_teacher_may_lack_a_class(tmp_path):
    config = make_config(tmp_path, task="multiclass", training={"distill": 1, "replay": 0})
    learner, examples = create_learner(config), pack_records(make_records("multiclass"), config)
    learner.train(examples[:60], make_training_plan())
    teacher = load_predictor(config, learner.snapshot())
    learner.train(examples, make_training_plan(2, passes=30), teacher)
    assert len(teacher.classes) == 2
    assert load_predictor(config, learner.snapshot()).compute_answers(examples[-1:]) == ["1"]


@pytest.mark.parametrize("name", ["own-model", "start-from", "images", "own-source"])
def test_the_shipped_configs_find_their_code(name):
    config = load_config(ROOT / "configs" / f"{name}.yaml")
    [plugin] = filter(None, (config.model.custom, *config.data.sources.values()))
    assert isinstance(plugin.load(), type)
