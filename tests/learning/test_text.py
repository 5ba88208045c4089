import json
import shutil

import numpy as np
import pytest

from cl_runtime.commands.export import export
from cl_runtime.errors import CorruptError
from cl_runtime.learning import pretrained
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.learning.models import output_cache as cache
from cl_runtime.learning.models.text import TextModel
from cl_runtime.serving.exported import Exported
from cl_runtime.testing import check_model
from tests.support.encoders import make_titles, write_encoder
from tests.support.inline import LoopDriver
from tests.support.plugins import make_training_plan, pack_records
from tests.support.publishing import make_config
from tests.support.replica import run_replica


@pytest.fixture
def base(tmp_path):
    return write_encoder(tmp_path / "base")


def make_text_config(directory, base, tune="lora", task="multiclass", numeric=(), **sections):
    features = {"text": ["title"], "numeric": numeric}
    model = {"encoder": {"name": base, "tune": tune}}
    return make_config(directory, task=task, features=features, model=model, **sections)


def train_snapshot(config, passes=1):
    learner = create_learner(config)
    learner.train(
        pack_records(make_titles(96), config), make_training_plan(fit=True, passes=passes)
    )
    return learner.snapshot()


@pytest.mark.parametrize("tune", ["lora", "full", "head"])
def test_text_model_conforms(tmp_path, base, tune):
    check_model(make_text_config(tmp_path, base, tune), make_titles(48))


def test_other_features_join_the_text_in_a_regression(tmp_path, base):
    config = make_text_config(tmp_path, base, task="regression", numeric=["x"])
    records = [row | {"y": 1000 + 500 * row["x"]} for row in make_titles(96)]
    check_model(config, records)
    learner, examples = create_learner(config), pack_records(records, config)
    learner.train(examples, make_training_plan(fit=True, passes=8))
    assert np.abs(learner.predict(examples) - examples.label).mean() < 60


def test_an_adapter_is_saved_alone_and_its_versions_share_the_base(tmp_path, base):
    config = make_text_config(tmp_path, base)
    snapshot = train_snapshot(config)
    saved = [name for name in snapshot.tensors if name.startswith("model/encoder.")]
    assert saved
    assert all(".lora_" in name for name in saved)
    one, other = (load_predictor(config, snapshot).model.encoder for _ in range(2))
    for (name, a), b in zip(one.named_parameters(), other.parameters(), strict=True):
        assert (a is b) == (".lora_" not in name)


def test_a_full_version_needs_no_base_and_an_adapter_refuses_a_changed_one(tmp_path, base):
    full, lora = (make_text_config(tmp_path, base, tune) for tune in ("full", "lora"))
    full_snapshot, adapter, examples = (
        train_snapshot(full),
        train_snapshot(lora),
        pack_records(make_titles(5), full),
    )
    expected = load_predictor(full, full_snapshot).predict(examples)
    write_encoder(base, seed=1)
    pretrained._load_shared_network.cache_clear()
    with pytest.raises(CorruptError, match="not those that this version was trained on"):
        load_predictor(lora, adapter)
    shutil.rmtree(base)
    np.testing.assert_array_equal(load_predictor(full, full_snapshot).predict(examples), expected)


def test_a_frozen_encoder_reads_each_text_once(tmp_path, base, monkeypatch):
    read, encode = [], TextModel._encode_frozen
    monkeypatch.setattr(TextModel, "_encode_frozen", lambda m, t: read.extend(t) or encode(m, t))
    config = make_text_config(tmp_path, base, "head")
    load_predictor(config, train_snapshot(config, passes=3)).predict(
        pack_records(make_titles(96), config)
    )
    assert sorted(read) == sorted({row["title"] for row in make_titles(96)})


def test_the_cache_evicts_the_least_recently_used():
    output_cache, computed = cache.OutputCache(3 * 310), []

    def encode(texts):
        computed.extend(texts)
        return np.float32([[ord(text)] for text in texts])

    for texts in ("abca", "ad", "b", "a"):
        assert output_cache.get("e", texts, encode)[:, 0].tolist() == list(map(ord, texts))
    assert computed == list("abcdb")


@pytest.mark.parametrize("tune", ["lora", "head"])
def test_text_model_learns_serves_and_exports(tmp_path, base, tune):
    (tmp_path / "stream").mkdir()
    for name, rows in (("history", make_titles(200)), ("stream/0", make_titles(80, 1))):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"history": str(tmp_path / "history.jsonl"), "stream": str(tmp_path / "stream")}
    config = make_text_config(tmp_path, base, tune, data=data, training={"learning_rate": 0.2})
    state = LoopDriver(config).run_until_idle()
    assert (state.latest_version.number, state.rows["stream"].trained) == (2, 80)
    rows = [*make_titles(30, 2), {"title": "wheat " * 5000, "y": "farm"}]
    with run_replica(config) as client:
        served = [answer["prediction"] for answer in client.get_predictions(rows)]
    assert np.mean([a == row["y"] for a, row in zip(served, rows, strict=True)]) > 0.8
    export(config, tmp_path / "out")
    shutil.rmtree(base)
    assert Exported(tmp_path / "out").predict(rows).tolist() == served
