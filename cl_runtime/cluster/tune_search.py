"""The Ray Tune search of `tune`: trials within a budget, with early stopping."""

import io
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from typing import Any

from pydantic import BaseModel

from cl_runtime.config.sections.triggers import LogUniformRange, TuneConfig

Settings = dict[str, Any]
Objective = Callable[[Settings], Iterator[float]]
"""Yields the loss so far after each step."""

_NICENESS = 10


class TuneTrial(BaseModel):
    """The settings and the result of one trial."""

    settings: Settings
    """Its overrides of `training`. The first trial has none."""
    steps: int
    loss: float | None
    """The mean loss over `steps` steps."""
    error: str | None = None


def run_search(
    objective: Objective, steps: int, space: Mapping[str, Any], budget: TuneConfig, seed: int
) -> list[TuneTrial]:
    """Run the current settings and samples of `space`. Requires a Ray session."""
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler

    generator = random.Random(seed)
    indices = range(budget.trials - 1)
    samples = [{key: _sample_value(v, generator) for key, v in space.items()} for _ in indices]
    candidates = list({str(settings): settings for settings in [{}, *samples]}.values())
    # Even at verbose=0, Tune prints a banner.
    with tempfile.TemporaryDirectory() as storage_path, redirect_stdout(io.StringIO()):
        trainable = tune.with_parameters(_run_trial, objective=objective, candidates=candidates)
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": 1}),
            param_space={"index": tune.grid_search(list(range(len(candidates))))},
            tune_config=tune.TuneConfig(
                scheduler=ASHAScheduler(
                    metric="loss", mode="min", max_t=steps, grace_period=2, reduction_factor=2
                ),
                max_concurrent_trials=budget.concurrency,
                time_budget_s=budget.time,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=storage_path, verbose=0),
        ).fit()
        all_results: list[Any] = [results[i] for i in range(len(results))]
        started = sorted((r for r in all_results if r.config), key=lambda r: r.config["index"])
        return [
            TuneTrial(
                settings=candidates[result.config["index"]],
                steps=(result.metrics or {}).get("training_iteration", 0),
                loss=(result.metrics or {}).get("loss"),
                error=result.error and str(result.error).strip().rpartition("\n")[2],
            )
            for result in started
        ]


def _sample_value(values: Any, generator: random.Random) -> Any:
    if isinstance(values, LogUniformRange):
        return float(f"{values.low * (values.high / values.low) ** generator.random():.3g}")
    return generator.choice(values)


def _run_trial(params: dict[str, int], objective: Objective, candidates: list[Settings]) -> None:
    from ray import tune

    # Lower priority than the live loop.
    os.setpriority(os.PRIO_PROCESS, 0, max(os.getpriority(os.PRIO_PROCESS, 0), _NICENESS))
    for loss in objective(candidates[params["index"]]):
        tune.report({"loss": loss})
