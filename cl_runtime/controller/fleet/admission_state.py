"""The state that `Admission` keeps per model: its pending round, usage and wait times."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from cl_runtime.cluster.rpc.messages import TrainRequest, TrainResult, WorkLostError
from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.planning.plans import RoundPlan, TrainingPlan
from cl_runtime.policies.scheduling import utilization
from cl_runtime.policies.scheduling.usage import Usage

_DEFAULT_ESTIMATE_SECONDS = 600.0


@dataclass
class PendingRound:
    """A round that is queued for admission, with its data and the future of its result."""

    train_request: TrainRequest
    data: Any
    future: Future[TrainResult]
    queued_at: float
    sent_at: float = 0


@dataclass
class ModelAdmissionState:
    """One model's worker group, suspension reasons and worker-time accounting."""

    config: ModelConfig
    group_index: int = 0
    """The index of the worker group, within its `workers` section, that it last trained on."""
    pending_round: PendingRound | None = None
    """The round that waits to be admitted."""
    frozen: str | None = None
    paused: str | None = None
    retrain_deferral_reason: str | None = None
    """Why a retrain is deferred."""
    last_read_failed: bool = False
    gpu: bool = False
    streak: utilization.UtilizationWindow = field(default_factory=utilization.UtilizationWindow)
    unrecorded_usage: Usage = field(default_factory=Usage)
    """Lost, idle and restart time, which commits do not record in the ledger."""
    unsaved_seconds: dict[int, float] = field(default_factory=dict)
    """The worker-seconds of each trained round that is not yet checkpointed."""
    read_times: dict[int, list[float]] = field(default_factory=dict)
    """The start and end time of each round's read."""
    _attempt: str = ""
    _seconds_per_row: float | None = None
    _ended_at: float | None = None
    _interrupted_at: float | None = None

    def get_group_config(self, group_index: int) -> ModelConfig:
        workers = self.config.workers.model_copy(update={"lane": group_index})
        return self.config.model_copy(update={"workers": workers}) if group_index else self.config

    def estimate_seconds(self, plan: RoundPlan) -> float:
        return (
            _DEFAULT_ESTIMATE_SECONDS
            if self._seconds_per_row is None
            else self._seconds_per_row * _count_processed_rows(plan)
        )

    def set_pending_round(self, pending: PendingRound) -> None:
        if pending.train_request.attempt != self._attempt:
            self.drop_unsaved()
        self._attempt, self.pending_round = pending.train_request.attempt, pending

    def record_training(self, pending: PendingRound, result: TrainResult, now: float) -> float:
        """Record a trained round. Returns the seconds that it waited for its data."""
        previous_end, plan = self._ended_at, result.plan
        read_start, read_end = self.read_times.pop(plan.number, None) or (now, now)
        loader_wait = max(read_end - max(read_start, previous_end or read_start), 0)
        # A read starts before the previous round has ended only if there is a backlog.
        has_backlog = previous_end is not None and read_start <= previous_end
        checkpoint_wait = (
            max(pending.queued_at - (previous_end or 0) - loader_wait, 0) if has_backlog else None
        )
        device_use = result.worker_metrics.get("device_use", 1)
        self.streak = utilization.record_round(
            self.streak, result.seconds, device_use, loader_wait, checkpoint_wait
        )
        self.unsaved_seconds[plan.number] = result.seconds * result.worker_count
        self._seconds_per_row, self._ended_at = result.seconds / _count_processed_rows(plan), now
        if self._interrupted_at is not None:
            self.unrecorded_usage.restarting += max(now - result.seconds - self._interrupted_at, 0)
            self._interrupted_at = None
        return loader_wait

    def record_checkpoint(self, round_number: int) -> None:
        self.unsaved_seconds = {
            n: seconds for n, seconds in self.unsaved_seconds.items() if n > round_number
        }

    def record_failure(self, error: BaseException, worker_seconds: float, now: float) -> None:
        self.unrecorded_usage.lost += worker_seconds
        self.drop_unsaved()
        if isinstance(error, WorkLostError) and not error.crash and self._interrupted_at is None:
            self.unrecorded_usage.interruptions += 1
            self._interrupted_at = now

    def drop_unsaved(self) -> None:
        self.unrecorded_usage.lost += sum(self.unsaved_seconds.values())
        self.unsaved_seconds, self._ended_at = {}, None


def _count_processed_rows(plan: RoundPlan) -> int:
    passes = plan.passes if isinstance(plan, TrainingPlan) else 1
    return max(sum(span.size for _, span in plan.list_source_spans()) * passes, 1)
