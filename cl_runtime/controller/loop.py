"""One model's control loop. Each `tick` performs the work that is due, without blocking."""

import logging
import math
import threading
from dataclasses import dataclass

from cl_runtime.cluster.rpc.messages import Workers, WorkLostError
from cl_runtime.config.model import ModelConfig
from cl_runtime.controller.commit import build_commit_entry, build_decision_entry
from cl_runtime.controller.pipeline import READ_AHEAD, FinishedRounds, RoundPipeline
from cl_runtime.controller.planner import RoundPlanner
from cl_runtime.data.sources.base import (
    DataGapError,
    LogTruncationError,
    get_start_positions,
    has_incomplete_files,
)
from cl_runtime.errors import ClError, DataError, SupersededError, UnavailableError
from cl_runtime.policies.promotion.records import VersionHealth
from cl_runtime.store.blobs.read_cache import COMMAND_MAX_AGE, REMOTE_MAX_AGE
from cl_runtime.store.heartbeat import INTERVAL as HEARTBEAT_INTERVAL
from cl_runtime.store.heartbeat import AdmissionStatus, Heartbeat, write_heartbeat
from cl_runtime.store.ledger.entries import (
    CommitEntry,
    DecisionEntry,
    LedgerEntry,
    PauseEntry,
    PlanEntry,
    RowCounts,
    SubscriptionEntry,
)
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.replica_reports import read_health

logger = logging.getLogger(__name__)

MAX_CRASHES = 5
"""The number of consecutive crashes, with no commit between them, that pauses a model."""
MAX_REJECTED_ROWS = 100
"""Pause after this many rejected rows in consecutive commits that each reject at least half."""
_RETRY_SECONDS = 5.0
_REVIEW_SECONDS = 1.0


@dataclass(frozen=True)
class UpstreamStatus:
    """The state of the ingestion that writes the model's training sources."""

    ready: bool = True
    """Whether history is completely ingested, so that rounds can be planned."""
    flush: bool = False
    """Whether no more rows are expected, so that a final partial batch is trained too."""
    error: ClError | None = None
    quarantine_reason: str | None = None
    """Why ingestion is quarantining labels."""


class RejectedRecordsError(DataError):
    """Most of the latest records were rejected. Its arguments are `counts` and a location."""

    @property
    def counts(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return (
            f"{self.counts}; the reasons are in {self.args[1]}/dead-letters. "
            "To go on, run `cl-runtime accept CONFIG`"
        )


class ModelLoop:
    """Plans, executes and commits rounds, with an injected store, workers and time."""

    def __init__(
        self,
        store: ModelStore,
        config: ModelConfig,
        workers: Workers,
        now: float,
        silent: bool = False,
    ) -> None:
        """A `silent` loop writes no log messages and no heartbeat."""
        self.store, self.config, self._silent = store, config, silent
        self._rejected_streak = RowCounts()
        self.wake_event = threading.Event()
        """Set when `tick` has new work."""
        self.planner = RoundPlanner(store, config)
        self.failure: ClError | None = None
        """The error that has stopped training, until it recovers."""
        self.admission_status = AdmissionStatus()
        self._pipeline = RoundPipeline(config, workers, self.wake_event.set, now)
        self._health: dict[int, VersionHealth] = {}
        self._health_expires_at = 0.0
        self._crash_count = 0
        self._retry_at = self._next_review_at = -math.inf
        self._heartbeat = Heartbeat(time=0, running=True, lag=0, activity="")

    def tick(self, now: float, upstream: UpstreamStatus) -> bool:
        """Advance the loop. Returns whether it is idle: all available rows are committed.

        Raises SupersededError; every other ClError is retried or pauses the model.
        """
        try:
            if now >= self._next_review_at:
                self._review_rollouts(now)
            paused = self.store.ledger.state.paused
            if now < self._retry_at or (paused and not paused.retry):
                return False
            idle = self._advance_rounds(now, upstream)
            if idle:
                self._clear_failure()
            return idle
        except WorkLostError as lost:
            self._handle_lost_work(lost, now)
        except SupersededError:
            raise
        except ClError as error:
            self.handle_error(error, now)
        return False

    def handle_error(self, error: ClError, now: float, retry: bool = True) -> None:
        """Pause training until a retry or, without `retry`, `accept`. Serving continues."""
        self._pipeline.reset()
        is_transient = isinstance(error, UnavailableError)
        self._retry_at = now + (_RETRY_SECONDS / 10 if is_transient else _RETRY_SECONDS)
        if str(error) != str(self.failure) and not self._silent:
            logger.warning(
                "%s: %s%s", self.config.name, error, "; retrying" if is_transient else ""
            )
        self.failure = error
        if is_transient:
            return
        gap = list(error.spans) if isinstance(error, DataGapError) else []
        try:
            if isinstance(error, LogTruncationError) and not self.config.uses_ingestion:
                gap = error.rewind_spans(self.store.ledger.state.cursors["stream"])
            entry = PauseEntry(reason=str(error), retry=retry, missing_spans=gap)
            self.store.ledger.transact(
                lambda state: None if state.paused and state.paused.reason == str(error) else entry
            )
        except UnavailableError:
            logger.debug("the pause is not recorded yet", exc_info=True)

    def write_heartbeat(self, now: float, running: bool = True) -> None:
        """Write the heartbeat that `status` reads, if it has changed or is due."""
        state = self.store.ledger.state
        activity = self.planner.reason
        if self.failure:
            activity = str(self.failure)
        elif state.open_plans and self.admission_status.waiting:
            activity = f"round {state.open_plans[0].number} is waiting"
        elif state.open_plans:
            activity = f"training round {state.open_plans[0].number}"
        stream_plans = [p for p in state.open_plans if p.source == "stream" and p.reads_new_rows]
        lag = (
            self.planner.lag
            + sum(p.size for p in stream_plans)
            + sum(s.size for s in state.scored_spans)
        )
        heartbeat = Heartbeat(
            time=self._heartbeat.time, running=running, lag=lag, activity=activity
        )
        heartbeat.standing = self.admission_status
        if heartbeat != self._heartbeat or now - heartbeat.time >= HEARTBEAT_INTERVAL:
            self._heartbeat = heartbeat.model_copy(update={"time": now})
            write_heartbeat(self.store, self._heartbeat)

    def _advance_rounds(self, now: float, upstream: UpstreamStatus) -> bool:
        ledger = self.store.ledger
        while finished := self._pipeline.advance(ledger.state, now):
            self._commit(finished, now)
            if self.failure:
                return False
        if self._pipeline.count_untrained_plans(ledger.state) >= READ_AHEAD:
            return False
        before = ledger.state
        try:
            plans = []
            if upstream.ready:
                plans = self.planner.plan_rounds(
                    before, now, upstream.flush, upstream.quarantine_reason
                )
            if upstream.error and not plans:
                raise upstream.error
        except ClError:
            if before.open_plans:
                return False  # It is raised again once these are committed.
            raise
        if plans:
            ledger.transact(
                lambda state: (
                    PlanEntry(plans=plans) if state.entry_count == before.entry_count else None
                )
            )
            self.wake_event.set()
        if positions := get_start_positions(self.planner.stream, before.cursors["stream"]):
            ledger.transact(lambda _: SubscriptionEntry(positions=positions))
        has_pending_work = (
            plans or ledger.state.open_plans or has_incomplete_files(self.planner.stream)
        )
        return upstream.ready and not has_pending_work

    def _commit(self, finished: FinishedRounds, now: float) -> None:
        health = self._read_current_health(now)
        entry = self.store.ledger.transact(
            lambda state: build_commit_entry(state, finished, self.config, now, health)
        )
        if not isinstance(entry, CommitEntry):
            self._pipeline.reset()
            return
        self._crash_count = 0
        self._clear_failure()
        self._log_decisions(entry)
        self.planner.stream.committed(self.store.ledger.state.cursors["stream"])
        rows = entry.rows.get("stream")
        if rows and rows.read:
            self._rejected_streak = (
                self._rejected_streak + rows if rows.rejected >= rows.read / 2 else RowCounts()
            )
        if (streak := self._rejected_streak).rejected >= MAX_REJECTED_ROWS:
            self._rejected_streak = RowCounts()
            counts = f"{streak.rejected:,} of the last {streak.read:,} records were rejected"
            self.handle_error(
                RejectedRecordsError(counts, self.store.blobs.location), now, retry=False
            )

    def _review_rollouts(self, now: float) -> None:
        """Apply manual commands and replicas' health reports, and advance rollouts."""
        self._next_review_at = now + _REVIEW_SECONDS
        ledger = self.store.ledger
        polled_health = read_health(self.store, now, REMOTE_MAX_AGE)

        def make_entry(state: LedgerState) -> LedgerEntry | None:
            if build_decision_entry(state, self.config, now, polled_health) is None:
                return None
            return build_decision_entry(state, self.config, now, self._read_current_health(now))

        self._log_decisions(ledger.transact(make_entry, COMMAND_MAX_AGE))
        if (
            self.failure
            and not isinstance(self.failure, UnavailableError)
            and not ledger.state.paused
        ):
            self.failure, self._crash_count, self._retry_at = None, 0, 0
        if not self._silent:
            self.write_heartbeat(now)

    def _read_current_health(self, now: float) -> dict[int, VersionHealth]:
        """Bypass the read cache: without reports of traffic, a rollout skips its stages."""
        if now >= self._health_expires_at:
            self._health = read_health(self.store, now)
            self._health_expires_at = now + _REVIEW_SECONDS
        return self._health

    def _handle_lost_work(self, lost: WorkLostError, now: float) -> None:
        self._pipeline.reset(interrupted=True)
        self._crash_count += lost.crash
        cause = lost.cause.strip().rpartition("\n")[2]
        logger.info("%s: resuming from the last commit (%s)", self.config.name, cause)
        self.wake_event.set()
        if self._crash_count >= MAX_CRASHES:
            message = (
                f"training crashed {MAX_CRASHES} times in a row. To try again, run "
                f"`cl-runtime accept CONFIG`. The cause:\n{lost.cause.strip()}"
            )
            self.handle_error(ClError(message), now, retry=False)

    def _clear_failure(self) -> None:
        if self.failure:
            logger.info("%s: training resumed", self.config.name)
            self.store.ledger.transact(
                lambda state: PauseEntry(reason=None) if state.paused else None
            )
            self.failure = None

    def _log_decisions(self, entry: LedgerEntry | None) -> None:
        if isinstance(entry, CommitEntry | DecisionEntry) and not self._silent:
            for decision in entry.decisions:
                routine = decision.outcome in (
                    "superseded",
                    "expired",
                    "lost",
                    "advanced",
                    "confirmed",
                )
                level = logging.DEBUG if routine else logging.INFO
                logger.log(
                    level, "%s: %s: %s", self.config.name, decision.headline, decision.reason
                )
