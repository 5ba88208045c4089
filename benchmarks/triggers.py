"""Backtest each trigger against a plain timer that trains as often, on every config in a directory.

    python benchmarks/triggers.py DATA_DIRECTORY [--seeds 3] [--only NAME]

Either way each row is trained once, so the cost that differs is the number of trainings.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from cl_runtime.backtesting.replay_history import ReplayHistory
from cl_runtime.backtesting.run import backtest
from cl_runtime.config.load import load_config
from cl_runtime.config.sections.triggers import TriggersConfig
from cl_runtime.errors import ConfigError
from cl_runtime.learning.compute.context import limit_to_one_thread
from cl_runtime.policies.planning.plans import UpdatePlan

WARMUP = 0.2
TRIGGERS = {"volume": "5%", "performance": True, "drift": True}


def measure(history: ReplayHistory, seed: int, **triggers: Any) -> tuple[int, float]:
    """The number of trainings, and the loss of what was served."""
    config = history.config
    training = config.training.model_copy(update={"seed": seed})
    changes = {"triggers": TriggersConfig(**triggers), "training": training}
    replay = backtest(config.model_copy(update=changes), WARMUP)
    metrics = replay.summary.metrics
    # The last round only empties the stream.
    trainings = sum(
        p.completes_trigger if triggers else isinstance(p, UpdatePlan) for p in replay.plans[:-1]
    )
    return trainings, metrics.get("log_loss") or metrics["mae"]


def compare(history: ReplayHistory, seeds: int) -> None:
    name, length = history.config.name, history.times[-1] - history.times[history.warmup_rows]
    print(f"| {name} | continuous | {cells([measure(history, s) for s in range(seeds)])} | | |")
    for kind, value in TRIGGERS.items():
        own = [measure(history, seed, **{kind: value}) for seed in range(seeds)]
        timers = [
            measure(history, seed, schedule=float(length / (count + 1 if count else 0.5)))
            for seed, (count, _) in enumerate(own)
        ]
        print(f"| {name} | {kind} | {cells(own)} | {cells(timers)} |", flush=True)


def cells(runs: list[tuple[int, float]]) -> str:
    counts, losses = np.array(runs).T
    spread = f" ± {losses.std(ddof=1):.2g}" if len(runs) > 1 else ""
    return f"{counts.mean():.0f} | {losses.mean():.4g}{spread}"


@limit_to_one_thread()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="*", help="A config's name, without .yaml.")
    options = parser.parse_args()

    print("| Stream | Trigger | Trainings | Loss | Timer's trainings | Timer's loss |")
    print("|---|---|---|---|---|---|")
    for path in sorted(options.directory.glob(f"{options.only}.yaml")):
        try:
            config = load_config(path)
        except ConfigError:
            continue  # Not a model's config.
        compare(ReplayHistory(config, WARMUP), options.seeds)


if __name__ == "__main__":
    main()
