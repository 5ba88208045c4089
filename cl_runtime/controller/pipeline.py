"""Read, train and checkpoint a model's open plans, without blocking."""

import math
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from cl_runtime.cluster.rpc.messages import TrainRequest, TrainResult, Workers
from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.planning.checkpoint_interval import (
    NEGLIGIBLE_COST_SECONDS,
    compute_checkpoint_interval,
)
from cl_runtime.policies.planning.plans import FitPlan
from cl_runtime.store.ledger.state import LedgerState

READ_AHEAD = 2
"""The number of plans whose rows are prefetched."""


@dataclass(frozen=True)
class FinishedRounds:
    """Rounds whose checkpoint is durable, ready to commit."""

    results: list[TrainResult]
    checkpoint: str
    checkpoint_seconds: float


@dataclass(frozen=True)
class _PendingSave:
    """A checkpoint write in progress, which covers the first `round_count` results."""

    future: Future[str]
    round_count: int
    started_at: float


class RoundPipeline:
    """Overlaps the reading, training and checkpointing of consecutive rounds."""

    def __init__(
        self, config: ModelConfig, workers: Workers, on_progress: Callable[[], None], now: float
    ) -> None:
        self._config, self._workers, self._on_progress = config, workers, on_progress
        self._started_at = self._saved_at = now
        self._save_seconds = 0.0
        self._interruptions = 0
        self.reset()

    def reset(self, interrupted: bool = False) -> None:
        """Discard all uncommitted work, and restart from the first open plan."""
        if interrupted:
            # Commit the next round immediately, so that repeated failures still make progress.
            self._interruptions, self._saved_at = self._interruptions + 1, -math.inf
        self._attempt = uuid.uuid4().hex
        self._reads: dict[int, Future[Any]] = {}
        self._request: TrainRequest | None = None
        self._training: Future[TrainResult] | None = None
        self._results: list[TrainResult] = []
        self._pending_save: _PendingSave | None = None

    def count_untrained_plans(self, state: LedgerState) -> int:
        return len(state.open_plans) - len(self._results)

    def advance(self, state: LedgerState, now: float) -> FinishedRounds | None:
        """Start every step that is ready. Raises the error of a failed read, round or save."""
        if self._pending_save and self._pending_save.future.done():
            save, self._pending_save = self._pending_save, None
            self._saved_at, self._save_seconds = now, now - save.started_at
            done, self._results = (
                self._results[: save.round_count],
                self._results[save.round_count :],
            )
            return FinishedRounds(done, save.future.result(), self._save_seconds)
        if self._training and self._training.done():
            self._results.append(self._training.result())
            self._training = None

        next_plans = state.open_plans[len(self._results) + bool(self._training) :][:READ_AHEAD]
        for plan in next_plans:
            if plan.number not in self._reads:
                self._reads[plan.number] = self._notify_on_completion(
                    self._workers.read(self._config, plan)
                )
        if self._training:
            return None
        read = self._reads[next_plans[0].number] if next_plans else None
        read_failed = read is not None and read.done() and read.exception() is not None
        must_commit = read_failed or any(result.is_group_retiring for result in self._results)
        if (
            self._results
            and not self._pending_save
            and (not read or must_commit or self._is_checkpoint_due(now))
        ):
            assert self._request is not None
            future = self._notify_on_completion(self._workers.save(self._request))
            self._pending_save = _PendingSave(future, len(self._results), now)
        # Wait for a fast checkpoint, so that its version is scored on the next round.
        # A failed read is raised only once the rounds before it are committed.
        if self._pending_save and (must_commit or self._save_seconds < NEGLIGIBLE_COST_SECONDS):
            return None
        if read and read.done():
            versions = {n: version.checkpoint for n, version in state.versions.items()}
            self._request = TrainRequest(
                self._config,
                next_plans[0],
                self._attempt,
                state.round_count,
                state.checkpoint,
                versions,
            )
            data = self._reads.pop(next_plans[0].number).result()
            self._training = self._notify_on_completion(self._workers.train(self._request, data))
        return None

    def _is_checkpoint_due(self, now: float) -> bool:
        last = self._results[-1].plan
        interval = compute_checkpoint_interval(
            self._save_seconds, now - self._started_at, self._interruptions
        )
        return (isinstance(last, FitPlan) and not last.partial) or now - self._saved_at >= interval

    def _notify_on_completion[T](self, future: Future[T]) -> Future[T]:
        future.add_done_callback(lambda _: self._on_progress())
        return future
