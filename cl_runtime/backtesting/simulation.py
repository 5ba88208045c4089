"""The controller of `run`, given history's clock, a store in memory and inline workers."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from cl_runtime.backtesting.replay_history import ReplayHistory, ReplaySource
from cl_runtime.backtesting.replay_ingestor import ReplayIngestor
from cl_runtime.cluster.readers.round_reader import RoundReader
from cl_runtime.cluster.rpc.messages import TrainRequest, TrainResult
from cl_runtime.cluster.workers.inline_workers import InlineWorkers
from cl_runtime.cluster.workers.round_trainer import RoundTrainer
from cl_runtime.controller.loop import ModelLoop, RejectedRecordsError, UpstreamStatus
from cl_runtime.errors import DataError
from cl_runtime.learning.compute.context import DistributedContext, select_local_device
from cl_runtime.learning.factory import load_predictor
from cl_runtime.learning.interfaces import Predictor
from cl_runtime.policies.planning.plans import RoundPlan
from cl_runtime.policies.promotion.records import Decision
from cl_runtime.store.checkpoints.snapshot import Snapshot
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry
from cl_runtime.store.memory import MemoryStore

ProgressCallback = Callable[[str, float], None]
"""Receives the name of the current phase, and the fraction of it that is complete."""

_NO_LABELS_MESSAGE = "the warm-up ended with no label of any weight: raise --warmup"


@dataclass
class ComputeCost:
    """The cost of training."""

    rows: int = 0
    """The trained row count, including every pass and replay."""
    seconds: float = 0
    """CPU time."""


class VersionChange(NamedTuple):
    """A version was made, or became champion, at `time` and before the row at `position`."""

    version: int
    time: float
    position: int
    is_champion: bool


class _MeteredTrainer(RoundTrainer):
    """Sums the rounds' compute cost and quarantined label count."""

    def __init__(self, store: MemoryStore) -> None:
        place = DistributedContext(device=select_local_device(store.config))
        super().__init__(place, open_store=lambda _: store, reports_quality=False)
        self.compute, self.quarantined = ComputeCost(), 0

    def train(self, order: TrainRequest, data: Any) -> TrainResult:
        started, outcome = time.process_time(), super().train(order, data)
        self.compute.rows += outcome.rows.trained + outcome.rows.reused
        self.compute.seconds += time.process_time() - started
        self.quarantined += outcome.quarantined
        return outcome


class Simulation:
    """Creating it ingests the history and makes the first fit. `run` replays the rest."""

    def __init__(self, history: ReplayHistory, directory: str) -> None:
        """`directory` is a temporary one, for the ingestion state."""
        if not len(history.fit_positions):
            raise DataError(_NO_LABELS_MESSAGE)
        self.history, config = history, history.config
        self.plans: list[RoundPlan] = []
        self.decisions: list[tuple[int, Decision]] = []
        """Each with the position of the first row after it."""
        self.quarantine_reasons: list[str] = []
        self.pause_reason: str | None = None
        self._now, self._position = (
            float(history.label_times[history.fit_positions].max()),
            history.warmup_rows,
        )
        self._store = store = MemoryStore(config, directory, lambda: self._now)
        store.ledger.claim(config)
        self._ingest()
        self.trainer = _MeteredTrainer(store)
        workers = InlineWorkers(RoundReader(lambda _: store), self.trainer)
        self._loop = ModelLoop(store, config, workers, self._now, silent=True)
        if not [*self._run_until_idle()]:
            raise DataError(_NO_LABELS_MESSAGE)
        self.first_predictor = self.load_predictor(1)
        self.fit_compute, self.trainer.compute = self.trainer.compute, ComputeCost()

    def run(self, report: ProgressCallback) -> Iterator[VersionChange]:
        """Move the clock from each moment at which the planner may act to the next."""
        stream, planner = self.sources["stream"], self._loop.planner
        times, release_positions = self.stream_times, self._release_positions
        while stream.size < len(times) and not self.pause_reason:
            # The first row to wait starts the timer of `max_wait`.
            required_rows = max(planner.min_lag - planner.lag, 1) if planner.lag else 1
            last = min(stream.size + required_rows, len(times)) - 1
            deadline = planner.get_deadline(self._store.ledger.state, self._now)
            deadline = min(deadline, self._quarantine_changes[-1][0])
            self._now = max(self._now, min(deadline, float(times[last])))
            arrived = (
                times.searchsorted(self._now, "right"),
                release_positions.searchsorted(release_positions[last], "right"),
            )
            stream.size = int(min(arrived))
            if stream.size:
                self._position = max(self._position, int(release_positions[stream.size - 1]))
            yield from self._run_until_idle()
            report("Replaying", stream.size / len(times))

    def load_predictor(self, version: int) -> Predictor:
        checkpoint = self._store.ledger.state.versions[version].checkpoint
        return load_predictor(self.history.config, self._store.checkpoints.load(checkpoint))

    def load_snapshot(self) -> Snapshot:
        """The learner after the last round."""
        state = self._store.ledger.state
        assert state.checkpoint is not None
        return self._store.checkpoints.load(
            state.main_learner[1] if state.main_learner else state.checkpoint
        )

    def _ingest(self) -> None:
        history = self.history
        self._quarantine_reason: str | None = None
        self.sources: dict[str, Any] = self._store.sources
        labels = history.read_labels(history.fit_positions)
        self.sources["history"] = ReplaySource(history, "history", labels)
        self._quarantine_changes: list[tuple[float, str | None]] = [(math.inf, None)]
        """The quarantine changes that are still in the future, in reverse order."""
        if history.config.uses_ingestion:
            with closing(ReplayIngestor(self._store, history)) as ingestor:
                stream, self._release_positions, self.stream_times = ingestor.run()
            self._quarantine_changes += ingestor.quarantine_changes[::-1]
        else:
            stream = ReplaySource(history, "stream", history.read_labels(history.stream_positions))
            self._release_positions, self.stream_times = (
                history.label_positions[history.stream_positions],
                history.label_times[history.stream_positions],
            )
        self.sources["stream"], stream.size = stream, 0

    def _run_until_idle(self) -> Iterator[VersionChange]:
        """Tick the loop until all that has arrived is committed. Training takes no time."""
        while self._quarantine_changes[-1][0] <= self._now:
            self._record_quarantine(self._quarantine_changes.pop()[1])
        ledger, idle = self._store.ledger, False
        flush = self.sources["stream"].size == len(self.stream_times)
        while not (idle or self.pause_reason):
            champion = ledger.state.promotion_state.champion
            idle = self._loop.tick(
                self._now, UpstreamStatus(flush=flush, quarantine_reason=self._quarantine_reason)
            )
            for entry in ledger.refresh():
                if isinstance(entry, CommitEntry | DecisionEntry):
                    self.decisions += [(self._position, d) for d in entry.decisions]
                if isinstance(entry, CommitEntry):
                    self.plans += entry.plans
                    self._store.delete_unused_checkpoints()
                    if not self.history.config.uses_ingestion:
                        self._record_quarantine(entry.quarantine_reason)
                    if entry.version:
                        yield VersionChange(entry.version.number, self._now, self._position, False)
            if (current := ledger.state.promotion_state.champion) and current != champion:
                yield VersionChange(current, self._now, self._position, True)
            if isinstance(failure := self._loop.failure, RejectedRecordsError):
                self.pause_reason = failure.counts
            elif failure:
                raise failure

    def _record_quarantine(self, reason: str | None) -> None:
        if reason and not self._quarantine_reason:
            self.quarantine_reasons.append(reason)
        self._quarantine_reason = reason
