import time

import numpy as np
import pytest
import torch

from cl_runtime.cluster.workers.gpu_utilization import measure_utilization
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.learning.factory import create_learner, load_predictor
from tests.support.encoders import make_titles, write_encoder
from tests.support.plugins import make_training_plan, pack_records
from tests.support.publishing import make_config, make_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CPU, GPU = DistributedContext(), DistributedContext(device="cuda:0")


def make_text_rounds(directory, tune, dropout, **training):
    base = write_encoder(directory / "base", dropout=dropout)
    config = make_config(
        directory,
        task="multiclass",
        features={"text": ["title"]},
        model={"encoder": {"name": base, "tune": tune}},
        training=training,
    )
    rounds = (
        [row for row in make_titles(100) if row["y"] != "oil"],
        make_titles(77, 1),
        make_titles(5, 2),
    )
    return config, [pack_records(rows, config) for rows in rounds]


def train_rounds(config, rounds, context, resume=False):
    learner = create_learner(config, context=context)
    for number, examples in enumerate(rounds, 1):
        learner.train(examples, make_training_plan(number))
        learner = create_learner(config, learner.snapshot(), context) if resume else learner
    return learner.snapshot()


def train_and_predict(config, rounds, context):
    return load_predictor(config, train_rounds(config, rounds, context), "cpu").predict(rounds[0])


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("tune", ["lora", "full"])
def test_a_text_model_trains_as_on_the_cpu(tmp_path, tune, accumulate):
    config, rounds = make_text_rounds(tmp_path, tune, 0, precision="float32", accumulate=accumulate)
    expected = train_and_predict(config, rounds, CPU)
    np.testing.assert_allclose(train_and_predict(config, rounds, GPU), expected, atol=1e-4)


@pytest.mark.parametrize("tune", ["lora", "full", "head"])
def test_a_resumed_text_model_has_the_same_weights(tmp_path, tune):
    config, rounds = make_text_rounds(tmp_path, tune, 0.1)
    straight, resumed = (train_rounds(config, rounds * 2, GPU, resume) for resume in (False, True))
    np.testing.assert_equal(straight.tensors, resumed.tensors)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_a_table_model_trains_as_on_the_cpu_and_resumes(tmp_path, task):
    config = make_config(tmp_path, task=task)
    records = ([row | {"y": int(row["x"] > 0)} for row in make_rows(600, i)] for i in range(3))
    rounds = [pack_records(rows, config) for rows in records]
    there, here = (train_and_predict(config, rounds, context) for context in (GPU, CPU))
    np.testing.assert_allclose(there, here, atol=1e-3)
    straight, resumed = (train_rounds(config, rounds, GPU, resume) for resume in (False, True))
    np.testing.assert_equal(straight.tensors, resumed.tensors)


def test_utilization_is_that_of_the_measured_block():
    matrix = torch.randn(4096, 4096, device="cuda")
    with measure_utilization("cuda:0") as busy:
        deadline = time.monotonic() + 2.5
        while time.monotonic() < deadline:
            (matrix @ matrix).sum().item()
    with measure_utilization("cuda:0") as idle:
        time.sleep(2.5)
    assert (busy["device_use"] > 0.8, idle["device_use"] < 0.1) == (True, True), (busy, idle)
