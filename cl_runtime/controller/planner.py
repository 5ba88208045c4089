"""Poll a model's sources, and plan its next rounds."""

import math
from collections.abc import Callable
from contextlib import closing

from cl_runtime.config.model import ModelConfig
from cl_runtime.controller.retrain_window import find_newest_spans
from cl_runtime.data.sources.base import Source
from cl_runtime.data.spans import Cursor, advance_cursor
from cl_runtime.errors import DataError
from cl_runtime.policies import firing
from cl_runtime.policies.planning import retrain_planning
from cl_runtime.policies.planning.backlog_trigger import (
    Backlog,
    TriggerResult,
    evaluate_backlog,
    get_min_rows,
)
from cl_runtime.policies.planning.plans import (
    FitPlan,
    MigratePlan,
    RetrainPlan,
    RoundPlan,
    UpdatePlan,
)
from cl_runtime.policies.planning.round_planning import (
    plan_history,
    plan_scoring,
    plan_stream,
    plan_stream_fit,
)
from cl_runtime.policies.scheduling.admission_queue import RetrainCause
from cl_runtime.store.ingestion.sources import open_training_source
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.model_store import ModelStore


class RoundPlanner:
    """Builds round plans from the available rows, the ledger state and the time."""

    def __init__(self, store: ModelStore, config: ModelConfig) -> None:
        self._store, self._config = store, config
        stream = open_training_source(store, config, "stream")
        assert stream is not None
        self.stream: Source = stream
        self._cached_cursor: tuple[int, Cursor] = (-1, {})
        self._deadline = math.inf
        """When the oldest unplanned row will have waited for `triggers.max_wait`."""
        self._custom_trigger = firing.load_custom_trigger(config)
        self.may_retrain: Callable[[RetrainCause], bool] = lambda cause: True
        """Called before a retrain is planned. Updates continue while it returns False."""
        self._retrain_permitted = False
        self.lag = 0
        """The number of stream offsets that are in no plan yet."""
        self.min_lag = 1
        """The lag that starts the next round."""
        self.reason = "starting"

    def get_deadline(self, state: LedgerState, now: float) -> float:
        """The next time at which `plan` may return a plan although no row has arrived."""
        deadlines = [self._deadline, *firing.list_deadlines(self._config, state.trigger_state)]
        return min((time for time in deadlines if time > now), default=math.inf)

    def plan_rounds(
        self, state: LedgerState, now: float, flush: bool, quarantine_reason: str | None
    ) -> list[RoundPlan]:
        """Return the plans to record next. With `flush`, partial batches are planned too.

        `quarantine_reason` is ingestion's. No retrain is scheduled during any label quarantine.
        """
        config, open_plans = self._config, state.open_plans
        if config.data.history and not state.round_count:
            return [] if open_plans else self._plan_history()
        score_only = bool(
            state.latest_version and (state.scored_spans or not config.triggers.continuous)
        )
        quarantine_reason = quarantine_reason or state.quarantine_reason
        retrain_due = not quarantine_reason and firing.is_retrain_due(
            config, state.trigger_state, state.promotion_state, now
        )
        self._retrain_permitted = retrain_due and (
            self._retrain_permitted or flush or self.may_retrain("schedule")
        )
        refit = state.needs_migration or self._retrain_permitted
        if open_plans and (
            not state.latest_version or isinstance(open_plans[-1], FitPlan) or score_only or refit
        ):
            return []
        plans = (
            self._plan_refit(state) if refit else self._plan_stream(state, now, flush, score_only)
        )
        if not plans:
            return []
        if config.training.distill and state.promotion_state.champion:
            teacher = {"teacher": state.versions[state.promotion_state.champion].checkpoint}
            plans = [
                p.model_copy(update=teacher) if isinstance(p, UpdatePlan) else p for p in plans
            ]
        first_plan_fields = {
            "accept": state.is_accept_pending,
            "restart": _get_restart_point(state, plans[0]),
        }
        return [plans[0].model_copy(update=first_plan_fields), *plans[1:]]

    def _plan_stream(
        self, state: LedgerState, now: float, flush: bool, score_only: bool
    ) -> list[RoundPlan]:
        """With `score_only`, new rows are scored now, and trained when a trigger fires."""
        available_spans = self.stream.waiting(self._get_planned_cursor(state))
        self.lag = sum(span.size for span in available_spans)
        max_wait = self._config.triggers.max_wait
        self._deadline = min(self._deadline, now + max_wait) if self.lag else math.inf
        trained_rows = sum(rows.trained for rows in state.rows.values())
        scored_rows = sum(span.size for span in state.scored_spans)
        self.min_lag, waited_seconds = (
            get_min_rows(self._config, trained_rows + scored_rows),
            now - self._deadline + max_wait,
        )
        decision = evaluate_backlog(
            self._config, Backlog(self.lag, waited_seconds, trained_rows + scored_rows, flush)
        )
        self.reason = decision.reason
        if scored_rows:
            situation = firing.Situation(
                now,
                scored_rows,
                trained_rows,
                state.trigger_state,
                state.drift,
                flush and not self.lag,
            )
            verdict = firing.evaluate_triggers(self._config, situation, self._custom_trigger)
            self.reason = verdict.reason
            if verdict.rows and self._may_fire(verdict):
                return self._plan_triggered_rounds(state, verdict.reason)
        if not decision.rows:
            return []
        self._deadline = math.inf
        number = state.round_count + len(state.open_plans) + 1
        spans = self.stream.take(available_spans, decision.rows)
        make_plan = (
            plan_scoring if score_only else plan_stream if state.latest_version else plan_stream_fit
        )
        plan = make_plan(self._config, number, spans, decision.reason)
        self.lag -= plan.size
        return [plan]

    def _may_fire(self, verdict: TriggerResult) -> bool:
        if verdict.causes & {"drift", "performance"}:
            return self.may_retrain("drift")
        return "schedule" not in verdict.causes or self.may_retrain("schedule")

    def _plan_triggered_rounds(self, state: LedgerState, reason: str) -> list[RoundPlan]:
        config, window = self._config, None
        if config.retrain and config.stateless:
            cursor = self._get_planned_cursor(state)
            window = find_newest_spans(self._store, config, cursor, config.retrain.window)
        take = self.stream.take
        return retrain_planning.plan_deferred_training(
            config, state.round_count + 1, state.scored_spans, take, reason, window
        )

    def _plan_refit(self, state: LedgerState) -> list[RoundPlan]:
        config = self._config
        rows = (
            config.retrain.window
            if config.retrain
            else config.features.limit_round_rows(retrain_planning.MIGRATION_ROWS)
        )
        window = find_newest_spans(self._store, config, state.cursors["stream"], rows)
        number = state.round_count + 1
        if state.needs_migration:
            return retrain_planning.plan_refit(
                MigratePlan, config, number, window, "a changed model"
            )
        return retrain_planning.plan_refit(RetrainPlan, config, number, window, "retrain.schedule")

    def _plan_history(self) -> list[RoundPlan]:
        history = open_training_source(self._store, self._config, "history")
        assert history is not None
        with closing(history):
            spans = history.waiting({})
        if not any(span.size for span in spans):
            raise DataError(f"{self._config.data.history} holds no rows")
        return [*plan_history(self._config, spans)]

    def _get_planned_cursor(self, state: LedgerState) -> Cursor:
        if self._cached_cursor[0] != state.entry_count:
            cursor = dict(state.cursors["stream"])
            advance_cursor(cursor, state.scored_spans)
            stream_plans = (
                p for p in state.open_plans if p.source == "stream" and p.reads_new_rows
            )
            advance_cursor(cursor, (span for plan in stream_plans for span in plan.spans))
            self._cached_cursor = (state.entry_count, cursor)
        return self._cached_cursor[1]


def _get_restart_point(state: LedgerState, plan: RoundPlan) -> tuple[int, str] | None:
    """Return the version and checkpoint to resume from, or None for the last round's."""
    if not isinstance(plan, UpdatePlan | MigratePlan):
        return None
    if state.is_restart_pending and state.promotion_state.champion:
        champion = state.versions[state.promotion_state.champion]
        return champion.number, champion.checkpoint
    return None if any(earlier.restart for earlier in state.open_plans) else state.main_learner
