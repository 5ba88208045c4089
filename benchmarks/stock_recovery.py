"""The peer of `recovery`: a Ray Train job that resumes from its checkpoint, fixed or elastic.

python -m benchmarks.stock_recovery DIRECTORY 0|1
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from torch import nn


def train(config: dict) -> None:
    model = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 1))
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            model.load_state_dict(torch.load(Path(directory, "model.pt")))
    shared, first = (
        ray.train.torch.prepare_model(model),
        not ray.train.get_context().get_world_rank(),
    )
    optimizer = torch.optim.Adam(shared.parameters())
    for step in itertools.count():
        optimizer.zero_grad()
        shared(torch.randn(256, 32)).square().mean().backward()
        optimizer.step()
        if step == 0:
            if first:
                Path(config["directory"], f"step-{os.getpid()}").touch()
            with tempfile.TemporaryDirectory() as directory:
                torch.save(model.state_dict(), Path(directory, "model.pt"))
                ray.train.report(
                    {}, ray.train.Checkpoint.from_directory(directory) if first else None
                )
        time.sleep(0.05)  # Leaves the cores to the recovery.


if __name__ == "__main__":
    directory, elastic = sys.argv[1], int(sys.argv[2])
    ray.init()
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"directory": directory},
        scaling_config=ray.train.ScalingConfig(num_workers=(1, 2) if elastic else 2),
        run_config=ray.train.RunConfig(
            storage_path=directory, failure_config=ray.train.FailureConfig(max_failures=-1)
        ),
    ).fit()
