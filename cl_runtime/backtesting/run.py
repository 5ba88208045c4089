"""Replay history with its true label delays, to see what `run` would have served."""

import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from cl_runtime.backtesting.baselines import RetrainSchedule, format_duration, simulate_retraining
from cl_runtime.backtesting.prediction_log import PredictionLog
from cl_runtime.backtesting.replay_history import Positions, ReplayHistory
from cl_runtime.backtesting.simulation import ComputeCost, ProgressCallback, Simulation
from cl_runtime.config.load import ConfigLike, load_config
from cl_runtime.errors import ConfigError
from cl_runtime.learning.compute.context import limit_to_one_thread
from cl_runtime.policies.planning.plans import RoundPlan
from cl_runtime.policies.promotion.records import Decision
from cl_runtime.store.checkpoints.snapshot import Snapshot

PROMOTION_DELAY = 10.0
"""Seconds from the label that decides a promotion to the new champion's first answer."""
PROMOTION_DELAY_ROWS = 2
"""The delay without event times: the old champion serves one more row."""

Metrics = dict[str, float]


class ApproachResult(BaseModel):
    """One way of updating the model, and what it served."""

    name: str
    metrics: Metrics
    over_time: list[Metrics]
    """For each of `BacktestSummary.periods`."""
    rows_trained: int
    """After the first fit, which all approaches share. Every pass and replay counts."""
    cpu_seconds: float
    """The CPU time of that training, including the scoring for the gate."""


class BacktestSummary(BaseModel):
    """What `backtest --json` prints."""

    name: str
    task: str
    timed: bool
    rows: dict[str, int]
    first_rejection: str | None
    holds: list[str]
    """The reason for each label quarantine."""
    paused: str | None
    """Why learning stopped before the end, as `run` would have until `accept`."""
    promotion_delay: str
    metrics: Metrics
    """The metrics of the predictions served after the warm-up."""
    periods: list[float]
    """When each period starts: seconds since 1970, or a position if there is no event time."""
    approaches: list[ApproachResult]
    """Stateful training behind the gate, then those it is compared with."""
    freshness: dict[str, Metrics]
    """By the age of the weights, all on the same rows."""
    rounds: int
    decisions: dict[str, int]
    promotions: list[float]
    """When the champion changed."""
    first_fit_rows_trained: int
    seconds: float


@dataclass(frozen=True)
class Backtest:
    """The result of `backtest`."""

    summary: BacktestSummary
    predictions: pa.Table
    """`row`, `prediction` and `version`, for each row after the warm-up."""
    decisions: list[Decision]
    plans: list[RoundPlan]
    planned_rows: dict[str, Positions]
    """For `history` and `stream`: the input row at each position that the plans' spans count."""
    snapshot: Snapshot
    """The learner after the last round."""


def backtest(
    config: ConfigLike,
    warmup: float = 0.2,
    compare: bool = False,
    *,
    promotion_delay: float | None = None,
    retrain_every: float | None = None,
    retrain_window: float | None = None,
    report: ProgressCallback = lambda task, fraction: None,
) -> Backtest:
    """Fit on the first `warmup` of the rows, then predict each later one at its event time.

    Lengths of time are in seconds, or in rows when the config has no event time.
    """
    started, config = time.perf_counter(), load_config(config)
    if not 0 < warmup < 1:
        raise ConfigError(f"warmup must be a fraction of the rows in (0, 1), got {warmup:g}")
    delay = PROMOTION_DELAY if config.data.event_time else PROMOTION_DELAY_ROWS
    delay = delay if promotion_delay is None else promotion_delay
    if not delay >= 0:
        raise ConfigError(f"promotion_delay must be at least 0, got {delay:g}")
    report("Reading history", 0)
    history = ReplayHistory(config, warmup)
    schedule = (
        RetrainSchedule.from_history(history, retrain_every, retrain_window) if compare else None
    )

    with limit_to_one_thread(), tempfile.TemporaryDirectory() as directory:
        report("Fitting on the warm-up", 0)
        simulation = Simulation(history, directory)
        logs, freshness = _run_approaches(simulation, delay, schedule, report)
    summary = _build_summary(simulation, logs, freshness, delay, time.perf_counter() - started)
    return Backtest(
        summary=summary,
        predictions=logs["stateful"][0].to_table(),
        decisions=[decision for _, decision in simulation.decisions],
        plans=simulation.plans,
        planned_rows={
            name: history.input_indices[s.positions] for name, s in simulation.sources.items()
        },
        snapshot=simulation.load_snapshot(),
    )


def _run_approaches(
    simulation: Simulation, delay: float, schedule: RetrainSchedule | None, report: ProgressCallback
) -> tuple[dict[str, tuple[PredictionLog, ComputeCost]], dict[str, Metrics]]:
    history, warmup_rows = simulation.history, simulation.history.warmup_rows
    ages = schedule.list_model_ages(history) if schedule else []
    gated, *aged = (
        PredictionLog(history, simulation.first_predictor, delay + age) for age in (0, *ages)
    )
    for change in simulation.run(report):
        if switching := [gated] if change.is_champion else aged:
            predictor = simulation.load_predictor(change.version)
            for log in switching:
                log.switch_version(change.version, predictor, change.time, change.position)
    logs = {"stateful": (gated.finish(), simulation.trainer.compute)}
    if not schedule:
        return logs, {}
    every, window = (
        format_duration(n, history.has_event_time) for n in (schedule.every, schedule.window)
    )
    logs["stateful, no gate"] = aged[0].finish(), simulation.trainer.compute
    logs[f"retrained every {every} on {window}"] = simulate_retraining(
        simulation, schedule, delay, report
    )
    logs["frozen"] = (
        PredictionLog(history, simulation.first_predictor, delay).finish(),
        ComputeCost(),
    )
    start = max(warmup_rows, int(history.times.searchsorted(history.times[warmup_rows] + ages[-1])))
    return logs, {
        format_duration(age, history.has_event_time)
        if age
        else "newest": log.finish().compute_metrics(start)
        for age, log in zip(ages, aged, strict=True)
    }


def _build_summary(
    simulation: Simulation,
    logs: dict[str, tuple[PredictionLog, ComputeCost]],
    freshness: dict[str, Metrics],
    delay: float,
    seconds: float,
) -> BacktestSummary:
    history, warmup_rows, count = (
        simulation.history,
        simulation.history.warmup_rows,
        len(simulation.history),
    )
    edges = np.linspace(
        warmup_rows, count, min(max((count - warmup_rows) // 200, 1), 40) + 1
    ).astype(int)
    approaches = [
        ApproachResult(
            name=name,
            metrics=log.compute_metrics(),
            over_time=[log.compute_metrics(start, stop) for start, stop in pairwise(edges)],
            rows_trained=compute.rows,
            cpu_seconds=compute.seconds,
        )
        for name, (log, compute) in logs.items()
    ]
    changes = [
        position
        for position, d in simulation.decisions[1:]
        if d.outcome in ("promoted", "rolled_back")
    ]
    return BacktestSummary(
        name=history.config.name,
        task=history.config.label.task,
        timed=history.has_event_time,
        rows=_count_rows(history, simulation.trainer.quarantined),
        first_rejection=history.first_rejection,
        holds=simulation.quarantine_reasons,
        paused=simulation.pause_reason,
        promotion_delay=format_duration(delay, history.has_event_time),
        metrics=approaches[0].metrics,
        periods=history.times[edges[:-1]].tolist(),
        approaches=approaches,
        freshness=freshness,
        rounds=len(simulation.plans),
        decisions=Counter(decision.outcome for _, decision in simulation.decisions),
        promotions=[history.times[position] for position in changes if position < count],
        first_fit_rows_trained=simulation.fit_compute.rows,
        seconds=seconds,
    )


def _count_rows(history: ReplayHistory, quarantined: int) -> dict[str, int]:
    is_valid, warmup_rows = history.is_valid, history.warmup_rows
    return {
        "read": len(is_valid),
        "rejected": int(np.sum(~is_valid)),
        "held": quarantined,
        "warmup": warmup_rows,
        "predicted": int(np.sum(is_valid[warmup_rows:])),
        "scored": int(np.sum(history.is_labelled[warmup_rows:])),
    }
