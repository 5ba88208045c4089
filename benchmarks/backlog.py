"""Catch up on a backlog: read, score, train and commit.

Times cl-runtime's command line, from its first plan of the stream to its last commit; the same
rounds scored and trained from memory; and Ray Data with Ray Train, which only trains.

    python -m benchmarks.backlog
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from benchmarks.freshness import project, write_rows
from benchmarks.stock_rounds import FEATURES, network
from cl_runtime.cluster.readers.round_reader import RoundReader
from cl_runtime.cluster.runtime import open_ray_session
from cl_runtime.config.load import load_config
from cl_runtime.learning.compute.context import limit_to_one_thread
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.learning.inference.scoring import score_round
from cl_runtime.store.ledger.entries import CommitEntry
from cl_runtime.store.model_store import ModelStore

FILE_ROWS = 262_144


def ours(path: Path) -> tuple[float, list[CommitEntry]]:
    command = [sys.executable, "-m", "cl_runtime", "run", path, "--until-idle"]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    entries = ModelStore(load_config(path)).ledger.read()
    commits = [entry for _, entry in entries if isinstance(entry, CommitEntry)]
    return commits[-1].time - commits[0].time, commits


@limit_to_one_thread()
def in_memory(path: Path, commits: list[CommitEntry]) -> float:

    config, reader = load_config(path), RoundReader()
    snapshot = ModelStore(config).checkpoints.load(commits[0].checkpoint)
    learner, frozen, seconds = (
        create_learner(config, snapshot),
        load_predictor(config, snapshot),
        0.0,
    )
    for before, commit in pairwise(commits):
        for plan in commit.plans:
            data, began = reader.read(config, plan), time.perf_counter()
            score_round(data, dict.fromkeys(before.promotion_state.versions, frozen))
            learner.train(data.examples, plan)
            seconds += time.perf_counter() - began
    return seconds


def train(config: dict) -> None:
    import ray.train

    model, loss_of = network(), torch.nn.BCEWithLogitsLoss()
    optimizer, began = torch.optim.Adam(model.parameters()), None
    shard = ray.train.get_dataset_shard("train")
    for batch in shard.iter_torch_batches(batch_size=512, local_shuffle_buffer_size=32_768):
        began = began or time.perf_counter()
        optimizer.zero_grad()
        x = torch.stack([batch[name] for name in FEATURES], 1)
        loss_of(model(x)[:, 0], batch["y"].float()).backward()
        optimizer.step()
    Path(config["result"]).write_text(str(time.perf_counter() - began))


def stock(directory: Path) -> float:
    with open_ray_session():
        import ray.data
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        TorchTrainer(
            train,
            train_loop_config={"result": str(directory / "seconds")},
            datasets={"train": ray.data.read_parquet(str(directory / "stream"))},
            scaling_config=ScalingConfig(num_workers=1),
            run_config=RunConfig(storage_path=str(directory)),
        ).fit()
    return float((directory / "seconds").read_text())


def measure(files: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        path = project(directory := Path(name))
        for number in range(files):
            write_rows(directory / "stream" / f"{number}.parquet", FILE_ROWS, number + 1)
        seconds, commits = ours(path)
        return {
            "cl-runtime": seconds,
            "in memory": in_memory(path, commits),
            "stock": stock(directory),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=16, help=f"of {FILE_ROWS:,} rows each")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    runs = [measure(options.files) for _ in range(options.repeats)]
    rates = {name: [options.files * FILE_ROWS / run[name] for run in runs] for name in runs[0]}
    for name, found in rates.items():
        print(
            f"{name:12}{median(found):10,.0f} rows/s ({min(found):,.0f} to {max(found):,.0f});"
            f" we are {median(rates['cl-runtime']) / median(found):.2f}x"
        )


if __name__ == "__main__":
    main()
