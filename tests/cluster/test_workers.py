"""Worker groups on a real Ray."""

from contextlib import closing

import numpy as np
import pytest
import ray

from cl_runtime.cluster.workers.pool import RayWorkers
from cl_runtime.errors import ConfigError
from tests.support.clusters import find_ray_processes, kill_processes
from tests.support.inline import LoopDriver
from tests.support.streams import append_stream_file, make_table, write_project
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def pool(ray_cluster):
    with closing(RayWorkers()) as workers:
        yield workers


def wait_until_idle(driver):
    wait_until(lambda: driver.tick() or driver.loop.failure)
    return driver.state


def all_cpus_are_free():
    return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def create_driver(pool, directory, history=509, model=None, **workers):
    """Groups have a short idle timeout, so that they release their CPUs for the next test."""
    wait_until(all_cpus_are_free)
    settings = {"training": {"epochs": 1, "batch_size": 64, "replay": 0}, "model": model or {}}
    config = write_project(directory, history, workers={"idle_timeout": 3, **workers}, **settings)
    return LoopDriver(config, pool)


def test_rounds_on_one_two_and_three_workers_agree(pool, tmp_path):
    weights = {}
    for count in (1, 2, 3):
        driver = create_driver(pool, directory := tmp_path / str(count), count=count)
        append_stream_file(directory, "0", make_table(2, seed=1))
        state = wait_until_idle(driver)
        assert (state.metrics["workers"], state.round_count) == (count, 2)
        assert (state.rows["history"].trained, state.rows["stream"].trained) == (509, 2)
        weights[count] = driver.store.checkpoints.load(state.checkpoint, "model/").tensors
    assert weights[1]
    for name, expected in weights[1].items():
        for count in (2, 3):
            np.testing.assert_allclose(weights[count][name], expected, atol=1e-5, err_msg=name)


SLOW_EVALUATION_MODEL = """
import time

import torch

from cl_runtime.learning.model import Head, Model


class Net(Model):
    def __init__(self, config, numbers, log_path):
        super().__init__(config)
        self.head, self.log_path = Head(config, numbers), log_path

    def inputs(self, examples):
        return {"numbers": torch.tensor(examples.inputs["numbers"])}

    def forward(self, inputs):
        with open(self.log_path, "a", buffering=1) as log:
            log.write("train\\n" if self.training else "evaluate(")
            if not self.training:
                time.sleep(0.3)
                log.write(")\\n")
        return self.head(inputs["numbers"])
"""


def test_no_rank_starts_training_while_rank_0_evaluates(pool, tmp_path):
    """A rank that had started would wait in a collective, which has a timeout."""
    (tmp_path / "net.py").write_text(SLOW_EVALUATION_MODEL)
    log_path = tmp_path / "calls.log"
    model = {"custom": {"use": "net.py:Net", "options": {"log_path": str(log_path)}}}
    driver = create_driver(pool, tmp_path, count=2, model=model)
    wait_until_idle(driver)
    log_path.write_text("")
    append_stream_file(tmp_path, "0", make_table(101, seed=1))
    state = wait_until_idle(driver)
    assert (state.metrics["workers"], state.rows["stream"].trained) == (2, 101)
    calls = log_path.read_text().splitlines()
    assert (calls[0], set(calls)) == ("evaluate()", {"evaluate()", "train"})


def test_a_killed_train_controller_leaves_no_reservation(pool, tmp_path):
    driver = create_driver(pool, tmp_path)
    wait_until_idle(driver)
    kill_processes(wait_until(lambda: find_ray_processes("TrainController")))
    append_stream_file(tmp_path, "0", make_table(101, seed=1))
    assert wait_until_idle(driver).rows["stream"].trained == 101
    wait_until(all_cpus_are_free)


def test_cuda_without_a_gpu_is_refused(pool, tmp_path):
    if "GPU" in ray.cluster_resources():
        pytest.skip("this machine has a GPU")
    driver = create_driver(pool, tmp_path, device="cuda")
    wait_until_idle(driver)
    assert isinstance(driver.loop.failure, ConfigError)
    assert "no GPU" in str(driver.loop.failure)
