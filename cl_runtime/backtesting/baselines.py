"""The baselines for stateful training: retraining from scratch, and older versions."""

import time
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from cl_runtime.backtesting.prediction_log import PredictionLog
from cl_runtime.backtesting.replay_history import POSITION, ReplayHistory, ReplaySource
from cl_runtime.backtesting.simulation import ComputeCost, ProgressCallback, Simulation
from cl_runtime.errors import ConfigError
from cl_runtime.features.round_data import prepare_round
from cl_runtime.ingestion.stream_monitors import exclude_refit_anomalies
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.policies.planning.round_planning import plan_history

DAY = 86_400
MAX_RETRAININGS = 2000


@dataclass(frozen=True)
class RetrainSchedule:
    """The retraining period and window: in seconds, or in rows if there is no event time."""

    every: float
    window: float

    @classmethod
    def from_history(
        cls, history: ReplayHistory, every: float | None, window: float | None
    ) -> Self:
        """The default is daily on 90 days. If days do not suit the history, 1% of it is a day."""
        test_duration = history.times[-1] - history.times[history.warmup_rows]
        if every is None:
            is_daily = history.has_event_time and 10 * DAY <= test_duration <= 1000 * DAY
            every = DAY if is_daily else max(round((history.times[-1] - history.times[0]) / 100), 1)
        window = 90 * every if window is None else window
        if not (every > 0 and window > 0):
            raise ConfigError(
                f"retrain_every and retrain_window must be positive, got {every:g} and {window:g}"
            )
        if test_duration / every > MAX_RETRAININGS:
            raise ConfigError(f"over {MAX_RETRAININGS:,} retrainings: raise --retrain-every")
        return cls(every, window)

    def list_model_ages(self, history: ReplayHistory) -> list[float]:
        """The ages of 0, 1, 7 and 30 periods that leave at least half the rows to test on."""
        max_age = (
            history.times[(history.warmup_rows + len(history.times)) // 2]
            - history.times[history.warmup_rows]
        )
        return [n * self.every for n in (0, 1, 7, 30) if n * self.every <= max_age]


def simulate_retraining(
    simulation: Simulation, schedule: RetrainSchedule, delay: float, report: ProgressCallback
) -> tuple[PredictionLog, ComputeCost]:
    """Fit a new model on the window's labels at each scheduled time, with no gate."""
    history, config, compute = simulation.history, simulation.history.config, ComputeCost()
    log = PredictionLog(history, simulation.first_predictor, delay)
    labels = pa.concat_tables(simulation.sources[name].labels for name in ("history", "stream"))
    label_times = np.concatenate(
        [history.label_times[history.fit_positions], simulation.stream_times]
    )
    times = np.arange(history.times[history.warmup_rows], history.times[-1], schedule.every)[1:]
    for number, now in enumerate(times, 1):
        window = labels.filter(
            (label_times < now) & (label_times >= now - schedule.window)
        ).sort_by(POSITION)
        source, learner = ReplaySource(history, "history", window), create_learner(config)
        rows_before = compute.rows
        for plan in plan_history(config, source.waiting({})) if len(window) else ():
            examples = exclude_refit_anomalies(
                prepare_round(source.read(plan.spans), config), config, plan
            ).examples
            started = time.process_time()
            compute.rows += learner.train(examples, plan).reused_rows + len(examples)
            compute.seconds += time.process_time() - started
        if compute.rows > rows_before:
            position = int(history.times.searchsorted(now))
            log.switch_version(
                number + 1, load_predictor(config, learner.snapshot()), now, position
            )
        report("Retraining from scratch", number / len(times))
    return log.finish(), compute


def format_duration(length: float, timed: bool) -> str:
    """Format `length`, which is in seconds if `timed` and else in rows.

    >>> format_duration(7 * DAY, True), format_duration(5400, True), format_duration(1, False)
    ('7 days', '1.5 hours', '1 row')
    """
    units = {"day": DAY, "hour": 3600, "minute": 60, "second": 1} if timed else {"row": 1}
    unit = next((name for name, size in units.items() if length >= size), [*units][-1])
    count = f"{length / units[unit]:,.1f}".removesuffix(".0")
    return f"{count} {unit}{'' if count == '1' else 's'}"
