"""Running out of memory and non-finite gradients, on the CPU and on a GPU if there is one."""

from pathlib import Path

import numpy as np
import pytest
import torch

from cl_runtime.errors import ClError
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.learning.factory import create_learner, load_predictor
from tests.support.plugins import make_training_plan, pack_records
from tests.support.publishing import make_config

MODEL = f"{Path(__file__).parents[1]}/support/faulty_model.py:FaultyModel"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])


def train_round(directory, device, overflowing_rows=0, **options):
    """Twenty steps of 32 rows."""
    config = make_config(
        directory,
        features={"numeric": ["x"], "text": ["note"]},
        model={"custom": {"use": MODEL, "options": options}},
    )
    values = [1000] * overflowing_rows + np.linspace(-1, 1, 640 - overflowing_rows).tolist()
    examples = pack_records(
        [{"x": x, "note": "a" * int(x * 9), "y": x > 0} for x in values], config
    )
    learner = create_learner(config, context=DistributedContext(device=device))
    progress = learner.train(examples, make_training_plan())
    snapshot = learner.snapshot()
    return progress, snapshot, load_predictor(config, snapshot, device).predict(examples[-200:])


@on_each_device
def test_out_of_memory_lowers_the_micro_batch_size_and_keeps_the_result(tmp_path, device):
    expected = train_round(tmp_path, device)[2]
    np.testing.assert_allclose(train_round(tmp_path, device, max_rows=5)[2], expected, atol=1e-6)
    assert np.all(np.diff(expected) > 0)


@needs_gpu
def test_real_allocation_failure_lowers_the_micro_batch_size(tmp_path):
    bytes_per_row = torch.cuda.mem_get_info()[1] // 12
    expected = train_round(tmp_path, "cuda:0")[2]
    actual = train_round(tmp_path, "cuda:0", bytes_per_row=bytes_per_row)[2]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_out_of_memory_on_one_row_is_raised(tmp_path):
    with pytest.raises(torch.OutOfMemoryError, match="1 rows do not fit"):
        train_round(tmp_path, "cpu", max_rows=0)


@on_each_device
def test_non_finite_step_is_skipped_and_counted(tmp_path, device):
    progress, snapshot, predictions = train_round(tmp_path, device, overflowing_rows=1)
    assert (progress.steps, progress.skipped_steps) == (20, 1)
    assert snapshot.tensors["optimizer/0/0/step"] == 19
    assert progress.loss < np.log(2)
    assert np.all(np.diff(predictions) > 0)


@on_each_device
@pytest.mark.parametrize(
    "fault", [{"overflowing_rows": 40}, {"overflowing_rows": 1, "batch_norm": True}]
)
def test_round_fails_if_most_steps_or_any_buffer_is_non_finite(tmp_path, device, fault):
    with pytest.raises(ClError, match="the loss of round 1 is not finite"):
        train_round(tmp_path, device, **fault)
