"""The state that results from applying a ledger's entries in order."""

from collections.abc import Sequence
from typing import Any

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.spans import (
    Cursor,
    SourceName,
    Span,
    advance_cursor,
    merge_spans,
    subtract_spans,
)
from cl_runtime.features.drift_report import Drift
from cl_runtime.policies.planning.plans import (
    FirstFitPlan,
    MigratePlan,
    RetrainPlan,
    RoundPlan,
    ScoreOnlyPlan,
    TrainingPlan,
    UpdatePlan,
)
from cl_runtime.policies.planning.trigger_state import TriggerState
from cl_runtime.policies.promotion.records import PromotionState
from cl_runtime.policies.scheduling.usage import UsageAccount
from cl_runtime.storage_format import Record, get_stored_keys
from cl_runtime.store.ledger.entries import (
    AcceptEntry,
    ClaimEntry,
    CommitEntry,
    DecisionEntry,
    LedgerEntry,
    PauseEntry,
    PlanEntry,
    RowCounts,
    SkipEntry,
    SubscriptionEntry,
    UsageEntry,
    Version,
)


class LedgerState(Record, alias_generator=get_stored_keys("state")):
    """A model's state after `entry_count` entries. Its size is independent of that count."""

    entry_count: int = 0
    """Also the number of the last applied entry."""
    epoch: int = 0
    config: ModelConfig | None = None
    open_plans: list[RoundPlan] = []
    """Planned and not yet committed, oldest first."""
    round_count: int = 0
    """Committed rounds."""
    cursors: dict[SourceName, Cursor] = {"history": {}, "stream": {}}
    """Committed positions."""
    scored_spans: list[Span] = []
    """Spans after the stream's cursor that were scored, and wait for a trigger."""
    trigger_state: TriggerState = TriggerState()
    drift: Drift = Drift()
    rows: dict[SourceName, RowCounts] = {"history": RowCounts(), "stream": RowCounts()}
    checkpoint: str | None = None
    """The checkpoint from which the learner resumes."""
    trained_until: float | None = None
    """The arrival time of the last label that the learner was trained on."""
    committed_at: float | None = None
    metrics: dict[str, float] = {}
    latest_version: Version | None = None
    learner_version: int | None = None
    """The main learner's last version. `latest_version` may come from a retrain or `tune`."""
    main_learner: tuple[int, str] | None = None
    """The main learner's version and checkpoint, while `checkpoint` is a retrain's."""
    has_unversioned_rows: bool = False
    """Rows were trained that are in no version yet."""
    needs_migration: bool = False
    """The features or the network have changed, and the learner has not been migrated yet."""
    versions: dict[int, Version] = {}
    """The versions that `promotion_state` refers to."""
    promotion_state: PromotionState = PromotionState()
    last_champion_entry: int = 0
    """The last entry that decided on the champion or restored a version."""
    is_restart_pending: bool = False
    """The learner must restart from the champion, and this is not planned yet."""
    quarantine_reason: str | None = None
    is_accept_pending: bool = False
    """The quarantined labels were accepted, and this is not planned yet."""
    paused: PauseEntry | None = None
    account: UsageAccount = UsageAccount()

    def apply_entries(self, entries: Sequence[LedgerEntry]) -> "LedgerState":
        """Return the state after `entries`, without modifying this one."""
        if not entries:
            return self
        state = self.model_copy(update={name: _copy_shallow(value) for name, value in self})
        state.cursors = {source: dict(cursor) for source, cursor in self.cursors.items()}
        for entry in entries:
            state.apply(entry)
        return state

    def apply(self, entry: LedgerEntry) -> None:
        self.entry_count += 1
        match entry:
            case ClaimEntry():
                if self.config and self.latest_version:
                    old, new = ((c.features, c.model) for c in (self.config, entry.config))
                    self.needs_migration |= old != new
                self.epoch, self.config, self.paused = entry.epoch, entry.config, None
            case PlanEntry():
                self.open_plans += entry.plans
                self.is_accept_pending &= not entry.plans[0].accept
                self.is_restart_pending &= not entry.plans[0].restart
            case CommitEntry():
                self._apply_commit(entry)
            case DecisionEntry():
                self.versions |= {version.number: version for version in entry.restored_versions}
            case UsageEntry():
                self.account = self.account.add_usage(
                    entry.usage, self.account.machine_kind, entry.time
                )
            case PauseEntry():
                self.paused = entry if entry.reason else None
            case AcceptEntry():
                self.paused, self.is_accept_pending = None, self.quarantine_reason is not None
            case SubscriptionEntry():
                self.cursors["stream"] = entry.positions | self.cursors["stream"]
            case SkipEntry():
                self.open_plans, self.paused = [], None
                self.is_restart_pending |= entry.drops_restart
                self.is_accept_pending |= entry.drops_accept
                advance_cursor(self.cursors["stream"], entry.spans)
                skipped_partitions = {span.partition for span in entry.spans}
                self.scored_spans = [
                    span for span in self.scored_spans if span.partition not in skipped_partitions
                ]
        if isinstance(entry, CommitEntry | DecisionEntry):
            restores_version = isinstance(entry, DecisionEntry) and entry.restored_versions
            concerns_champion = any(
                d.version == entry.promotion_state.champion for d in entry.decisions
            )
            if (
                restores_version
                or concerns_champion
                or entry.promotion_state.champion != self.promotion_state.champion
            ):
                self.last_champion_entry = self.entry_count
            self.is_restart_pending |= any(
                decision.outcome == "restart" for decision in entry.decisions
            )
            self.account = self.account.record_decisions(entry.decisions, entry.time)
            self.promotion_state = entry.promotion_state
            self.versions = {n: self.versions[n] for n in entry.promotion_state.versions}

    def _apply_commit(self, entry: CommitEntry) -> None:
        del self.open_plans[: len(entry.plans)]
        self.round_count += len(entry.plans)
        for plan in entry.plans:
            self._apply_plan(plan)
        self.trigger_state, self.drift = entry.trigger_state, entry.drift or self.drift
        for source, counts in entry.rows.items():
            self.rows[source] += counts
        self.checkpoint, self.metrics = entry.checkpoint, entry.metrics
        row_count = sum(counts.trained for counts in entry.rows.values())
        version = entry.version.number if entry.version else None
        self.account = self.account.record_commit(entry.metrics, row_count, version, entry.time)
        self.quarantine_reason = entry.quarantine_reason
        last_plan = entry.plans[-1] if entry.plans else None
        if last_plan:
            has_trained = any(counts.trained or counts.reused for counts in entry.rows.values())
            is_partial = isinstance(last_plan, TrainingPlan) and last_plan.partial
            self.has_unversioned_rows = is_partial and (self.has_unversioned_rows or has_trained)
        self.committed_at, self.trained_until = entry.time, entry.trained_until
        if entry.version:
            self.latest_version = self.versions[entry.version.number] = entry.version
            if entry.version.training_kind != "tuned" and not (
                isinstance(last_plan, RetrainPlan) and last_plan.keep_main_learner
            ):
                self.learner_version = entry.version.number

    def _apply_plan(self, plan: RoundPlan) -> None:
        match plan:
            case ScoreOnlyPlan():
                self.scored_spans = merge_spans([*self.scored_spans, *plan.spans])
            case FirstFitPlan() | UpdatePlan():
                advance_cursor(self.cursors[plan.source], plan.spans)
                self.scored_spans = subtract_spans(self.scored_spans, plan.spans)
            case RetrainPlan(keep_main_learner=True) if self.learner_version and self.checkpoint:
                self.main_learner = self.main_learner or (self.learner_version, self.checkpoint)
            case MigratePlan(partial=False):
                self.needs_migration = False
        if plan.restart:
            self.main_learner = None


def _copy_shallow(value: Any) -> Any:
    return value.copy() if isinstance(value, dict | list) else value
