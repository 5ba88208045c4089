"""Build the ledger entries for finished rounds and for time-based promotion decisions."""

from collections.abc import Mapping

from cl_runtime.config.model import ModelConfig
from cl_runtime.controller.pipeline import FinishedRounds
from cl_runtime.data.spans import SourceName
from cl_runtime.policies import firing
from cl_runtime.policies.planning.plans import RetrainPlan, ScoreOnlyPlan
from cl_runtime.policies.promotion import transitions
from cl_runtime.policies.promotion.records import Decision, VersionHealth
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry, RowCounts, Version
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.tasks import get_task


def build_commit_entry(
    state: LedgerState,
    finished: FinishedRounds,
    config: ModelConfig,
    now: float,
    health: Mapping[int, VersionHealth],
) -> CommitEntry | None:
    """Return None unless these are the next open plans, as after a write of unknown outcome."""
    plans = [result.plan for result in finished.results]
    if state.open_plans[: len(plans)] != plans:
        return None
    promotion_state, trigger_state, drift = state.promotion_state, state.trigger_state, None
    rows: dict[SourceName, RowCounts] = {}
    for result in finished.results:
        rows[result.plan.source] = rows.get(result.plan.source, RowCounts()) + result.rows
        if result.scores:
            promotion_state = transitions.observe_scores(promotion_state, result.scores, config)
            trigger_state = firing.update_loss_monitor(
                trigger_state, result.scores, promotion_state.champion, config
            )
        trigger_state, drift = (
            firing.update_drift_alarm(trigger_state, result.drift, config),
            result.drift or drift,
        )
        trigger_state = firing.update_trigger_state(trigger_state, result.plan, config, now)
    # Only this commit's rounds count: one outlier timestamp must not exclude all later evidence.
    times = [o.trained_until for o in finished.results if o.trained_until is not None]
    trained_until = max(times, default=state.trained_until)

    entry_decisions: list[Decision] = []
    if version := _build_version(state, finished, trained_until):
        last = plans[-1]
        candidate_kind = (
            version.training_kind
            if isinstance(last, RetrainPlan) and last.keep_main_learner
            else None
        )
        promotion_state, entry_decisions = transitions.admit_version(
            promotion_state, version.number, trained_until, config, now, candidate_kind
        )
    promotion_state, gate_decisions = transitions.apply_gate(promotion_state, config, now, health)
    return CommitEntry(
        plans=plans,
        checkpoint=finished.checkpoint,
        rows=rows,
        version=version,
        trained_until=trained_until,
        quarantine_reason=finished.results[-1].quarantine_reason,
        trigger_state=trigger_state,
        drift=drift,
        metrics=_collect_metrics(state, finished, config),
        promotion_state=promotion_state,
        decisions=entry_decisions + gate_decisions,
    )


def build_decision_entry(
    state: LedgerState, config: ModelConfig, now: float, health: Mapping[int, VersionHealth]
) -> DecisionEntry | None:
    promotion_state, decisions = transitions.apply_gate(state.promotion_state, config, now, health)
    return (
        DecisionEntry(promotion_state=promotion_state, decisions=decisions)
        if promotion_state != state.promotion_state
        else None
    )


def _build_version(
    state: LedgerState, finished: FinishedRounds, trained_until: float | None
) -> Version | None:
    last = finished.results[-1].plan
    restarts = [result.plan.restart[0] for result in finished.results if result.plan.restart]
    trained = any(result.loss is not None for result in finished.results)
    if (
        isinstance(last, ScoreOnlyPlan)
        or last.partial
        or not (trained or restarts or state.has_unversioned_rows)
    ):
        return None
    latest = state.latest_version.number if state.latest_version else None
    return Version(
        number=(latest or 0) + 1,
        parent=None
        if isinstance(last, RetrainPlan)
        else restarts[-1]
        if restarts
        else state.learner_version,
        checkpoint=finished.checkpoint,
        training_kind=last.training_kind,
        trained_until=trained_until,
    )


def _collect_metrics(
    state: LedgerState, finished: FinishedRounds, config: ModelConfig
) -> dict[str, float]:
    last = finished.results[-1]
    metrics = {
        "train_seconds": sum(result.seconds for result in finished.results),
        "checkpoint_seconds": finished.checkpoint_seconds,
        "workers": last.worker_count,
    }
    for result in finished.results:
        metrics |= result.quality | result.worker_metrics
    if waits := [
        o.worker_metrics["loader_wait_seconds"]
        for o in finished.results
        if "gpu" in o.worker_metrics
    ]:
        metrics["loader_wait_seconds"] = sum(waits)
    if skipped_steps := sum(result.skipped_steps for result in finished.results):
        metrics["skipped_steps"] = skipped_steps
    if last.loss is not None:
        metrics["train_loss"] = last.loss
    if (scores := last.scores) and state.promotion_state.champion in scores.predictions:
        predictions = scores.predictions[state.promotion_state.champion]
        quality = get_task(config).compute_metrics(predictions, scores.label, scores.weight)
        metrics |= {f"champion_{name}": value for name, value in quality.items()}
    return metrics
