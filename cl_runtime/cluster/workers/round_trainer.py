"""Executes rounds in one worker, which caches the learners and predictors of many models."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cachetools import LRUCache

from cl_runtime.cluster.rpc.messages import TrainRequest, TrainResult, WorkLostError
from cl_runtime.config.model import ModelConfig
from cl_runtime.features.round_data import RoundData
from cl_runtime.ingestion.stream_monitors import PREFIX, StreamMonitors
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.learning.inference.scoring import score_round
from cl_runtime.learning.interfaces import Learner, Predictor, TrainingProgress
from cl_runtime.policies.planning.plans import (
    FitPlan,
    RetrainPlan,
    RoundPlan,
    ScoreOnlyPlan,
    TrainingPlan,
    UpdatePlan,
)
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.store.ledger.entries import RowCounts
from cl_runtime.store.model_store import ModelStore

MAX_MODELS = 64
"""The capacity of the LRU cache. An evicted model is reloaded from its checkpoint."""


@dataclass
class _CachedModel:
    """One model's state in a worker between rounds."""

    store: ModelStore
    learner: Learner
    monitors: StreamMonitors
    attempt: str
    rounds: int
    predictors: dict[str, Predictor] = field(default_factory=dict)
    last_checkpoint: tuple[str, Snapshot] | None = None
    """The last checkpoint, which is about to be scored as a challenger."""


class RoundTrainer:
    """Executes rounds, for `run` and for `backtest`: monitor labels, score, train, checkpoint."""

    def __init__(
        self,
        context: DistributedContext,
        wait_for_ranks: Callable[[], None] = lambda: None,
        open_store: Callable[[ModelConfig], ModelStore] = ModelStore,
        reports_quality: bool = True,
    ) -> None:
        """`wait_for_ranks` is a barrier without a timeout, passed before a round's collectives.

        `reports_quality` adds `TrainResult.quality`, which is for display: no decision reads it.
        """
        self._open_store, self._reports_quality = open_store, reports_quality
        self._context, self._wait_for_ranks = context, wait_for_ranks
        self._models: LRUCache[tuple[str, str], _CachedModel] = LRUCache(MAX_MODELS)

    def train(self, request: TrainRequest, data: RoundData) -> TrainResult:
        started, plan = time.perf_counter(), request.plan
        model = self._resume_model(request)
        drift = model.monitors.observe_drift(data, plan) if self._context.rank == 0 else None
        data, scores = model.monitors.exclude_anomalies(data, plan), None
        if self._context.rank == 0 and plan.reads_new_rows and not isinstance(plan, FitPlan):
            scores = score_round(
                data, self._get_predictors(model, request), model.learner.reference
            )
        progress, quality = TrainingProgress(), {}
        if isinstance(plan, TrainingPlan):
            checkpoint = _get_teacher(plan)
            teacher = self._get_predictor(model, request, checkpoint) if checkpoint else None
            self._wait_for_ranks()
            progress = model.learner.train(data.examples, plan, teacher)
            is_reported = self._reports_quality and self._context.rank == 0 and not plan.partial
            if is_reported and progress.steps:
                quality = model.learner.compute_quality_metrics(data.examples)
        model.rounds = plan.number
        self._models[_get_model_key(request)] = model

        rows = RowCounts(reused=progress.reused_rows + len(data.examples))
        if isinstance(plan, ScoreOnlyPlan):
            rows = RowCounts()
        elif plan.consumes_rows:
            rows = RowCounts(
                trained=data.trained_count,
                held_out=data.held_out_count,
                rejected=len(data.rejected),
                reused=rows.reused - data.trained_count,
            )
        seconds = time.perf_counter() - started
        quarantine_reason = model.monitors.quarantine_reason
        trained_until = data.trained_until if isinstance(plan, TrainingPlan) else None
        return TrainResult(
            plan,
            rows,
            scores,
            trained_until,
            progress.loss,
            seconds,
            quarantine_reason,
            drift=drift,
            quality=quality,
            skipped_steps=progress.skipped_steps,
            quarantined=data.quarantined_count if rows.read else 0,
        )

    def snapshot(self, request: TrainRequest) -> Callable[[], str]:
        """Copy the learner now. The function returned writes the copy, from any thread."""
        model = self._models.get(_get_model_key(request))
        if not model or (model.attempt, model.rounds) != (request.attempt, request.plan.number):
            raise WorkLostError("the worker no longer holds the learner", crash=False)
        snapshot = model.learner.snapshot()
        snapshot.tensors.update(model.monitors.export_tensors())

        def write_checkpoint() -> str:
            checkpoint = model.store.checkpoints.save(snapshot)
            model.last_checkpoint = (checkpoint, snapshot)
            return checkpoint

        return write_checkpoint

    def _resume_model(self, request: TrainRequest) -> _CachedModel:
        """Remove the model from the cache, so a failed round leaves no half-trained learner."""
        model, plan = self._models.pop(_get_model_key(request), None), request.plan
        if model and (model.attempt, model.rounds) != (request.attempt, plan.number - 1):
            model = None
        from_scratch = isinstance(plan, RetrainPlan) and plan.from_scratch
        if model and not (plan.restart or from_scratch):
            return model
        if not model and request.committed_rounds != plan.number - 1:
            raise WorkLostError("the worker no longer holds the learner", crash=False)
        store = self._open_store(request.config)

        def load_snapshot(checkpoint: str | None, prefix: str = "") -> Snapshot:
            return store.checkpoints.load(checkpoint, prefix) if checkpoint else Snapshot({}, {})

        monitors = (
            model.monitors
            if model
            else StreamMonitors(request.config, load_snapshot(request.checkpoint, PREFIX))
        )
        start = plan.restart[1] if plan.restart else None if from_scratch else request.checkpoint
        learner = create_learner(request.config, load_snapshot(start), self._context)
        return _CachedModel(store, learner, monitors, request.attempt, plan.number - 1)

    def _get_predictors(self, model: _CachedModel, request: TrainRequest) -> dict[int, Predictor]:
        return {v: self._get_predictor(model, request, c) for v, c in request.versions.items()}

    def _get_predictor(
        self, model: _CachedModel, request: TrainRequest, checkpoint: str
    ) -> Predictor:
        if checkpoint not in model.predictors:
            needed = {*request.versions.values(), _get_teacher(request.plan)}
            model.predictors = {c: p for c, p in model.predictors.items() if c in needed}
            name, snapshot = model.last_checkpoint or (None, None)
            if snapshot is None or name != checkpoint:
                snapshot = model.store.checkpoints.load(checkpoint, prefix=MODEL_PREFIX)
            model.predictors[checkpoint] = load_predictor(
                request.config, snapshot, self._context.device
            )
        return model.predictors[checkpoint]


def _get_teacher(plan: RoundPlan) -> str | None:
    return plan.teacher if isinstance(plan, UpdatePlan) else None


def _get_model_key(request: TrainRequest) -> tuple[str, str]:
    return request.config.store, request.config.name
