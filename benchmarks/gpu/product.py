"""Times `cl-runtime run` on a backlog: from the first fit's commit to the last commit."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import yaml

from cl_runtime.config.load import load_config
from cl_runtime.config.model import ModelConfig
from cl_runtime.store.model_store import ModelStore


@dataclass(frozen=True)
class BacklogResult:
    """Reading, scoring for the gate, checkpoints and commits are all included."""

    rows_per_second: float
    gpu_utilization: float
    """The share of the time in which a kernel ran, sampled from NVML by this process."""
    config: ModelConfig
    commits: list

    def print_summary(self, name: str, peer_name: str, peer_rate: float | None) -> None:
        line = f"{name}: {self.rows_per_second:,.0f} rows/s, GPU busy {self.gpu_utilization:.0%}"
        if peer_rate:
            line += f"; {peer_name} {peer_rate:,.0f} rows/s"
            line += f"; {self.rows_per_second / peer_rate:.2f}x"
        totals = (
            f"{key} {sum(commit.metrics.get(key, 0) for commit in self.commits):.1f}"
            for key in ("train_seconds", "loader_wait_seconds", "checkpoint_seconds")
        )
        print(f"{line}\n  {len(self.commits)} commits: {', '.join(totals)}", flush=True)


def write_config(directory: Path, sections: dict) -> Path:
    """Replay is off, since no peer has it."""
    defaults = {"name": "model", "store": "store", "mlflow": False}
    defaults["data"] = {"history": "history", "stream": "stream"}
    training = {"replay": 0, "epochs": 1} | sections.get("training", {})
    for name in ("history", "stream"):
        (directory / name).mkdir(exist_ok=True)
    path = directory / "model.yaml"
    path.write_text(yaml.safe_dump(defaults | sections | {"training": training}))
    return path


def run_backlog(config_path: Path) -> BacklogResult:
    command = [sys.executable, "-m", "cl_runtime", "run", config_path, "--until-idle"]
    samples = []
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            percent = torch.cuda.utilization(0) if torch.cuda.is_available() else 0
            samples.append((time.time(), percent / 100))
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"cl-runtime run exited with code {process.returncode}")
    config = load_config(config_path)
    entries = [entry for _, entry in ModelStore(config).ledger.read() if entry.kind == "committed"]
    start = max(entry.time for entry in entries if "history" in entry.rows)
    commits = [entry for entry in entries if entry.time > start]
    end = commits[-1].time
    row_count = sum(commit.rows["stream"].trained for commit in commits)
    utilization = np.mean([value for sampled_at, value in samples if start <= sampled_at <= end])
    return BacklogResult(row_count / (end - start), utilization, config, commits)


def read_clock() -> float:
    """The time at which the GPU has finished all queued work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
