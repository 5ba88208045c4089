"""Copies the ledger to MLflow. Every step is idempotent, so any failure is retried."""

import re
from collections.abc import Iterable

from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.promotion.records import Decision
from cl_runtime.store.blobs.read_cache import BACKSTOP_MAX_AGE
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry, LedgerEntry
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.mlflow.registry import MetricPoint, MlflowRegistry
from cl_runtime.store.mlflow.tracking import (
    get_tracking_uri,
    use_tracking_uri,
    validate_tracking_uri,
)
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.retention.checkpoint_retention import RECENT_VERSIONS

_BATCH_ENTRIES = 1000
"""The number of entries between two progress records."""
_CHALLENGER_BURST, _CHALLENGER_INTERVAL = 100, 10.0
"""The rate limit for registering challengers: a burst size, then seconds per challenger."""
_FULL_RESOLUTION_ENTRIES = 1000
"""After this many entries, commit metrics are downsampled to one commit per second."""
_UNTAGGED_OUTCOMES = ("confirmed", "restart", "pinned", "unpinned")


class MlflowMirror:
    """Synchronizes one model's versions, decisions, metrics and champion alias."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, self._store = config, ModelStore(config)
        self._registry: MlflowRegistry | None = None
        self._synced_entry_count = 0
        self._reserved_until = 0.0

    def is_behind(self) -> bool:
        """Whether the ledger has grown since the last sync. It does not ask MLflow."""
        self._store.ledger.refresh(BACKSTOP_MAX_AGE)
        return self._store.ledger.state.entry_count > self._synced_entry_count

    def sync(self) -> None:
        """Copy all new entries. MLflow's exceptions propagate."""
        self._store.ledger.refresh(BACKSTOP_MAX_AGE)
        state = self._store.ledger.state
        if state.entry_count and (uri := get_tracking_uri(self.config)):
            validate_tracking_uri(uri)
            with use_tracking_uri(uri):
                self._copy_entries(state)

    def _copy_entries(self, state: LedgerState) -> None:
        ledger = self._store.ledger
        # A failure discards the registry, and with it all cached MLflow state.
        registry, self._registry = self._registry or MlflowRegistry(self.config, self._store), None
        copied_count = max(registry.attach(), ledger.read_pruned_through(BACKSTOP_MAX_AGE))
        if state.entry_count - copied_count > _BATCH_ENTRIES:
            registry.set_champion_alias(state.promotion_state.champion)
        for start in range(copied_count + 1, state.entry_count + 1, _BATCH_ENTRIES):
            numbers = range(start, min(start + _BATCH_ENTRIES, state.entry_count + 1))
            entries = {number: ledger.read_entry(number) for number in numbers}
            self._register_versions(registry, entries.values(), state)
            is_last = numbers[-1] == state.entry_count
            registry.log_metrics(
                [*_list_metric_points(entries), *(_list_row_totals(state) if is_last else ())]
            )
            registry.record_progress(numbers[-1])
        registry.set_champion_alias(state.promotion_state.champion)
        self._registry, self._synced_entry_count = registry, state.entry_count

    def _register_versions(
        self, registry: MlflowRegistry, entries: Iterable[LedgerEntry], state: LedgerState
    ) -> None:
        required: set[int] = set()
        decisions: dict[int, Decision] = {}
        recent = (state.latest_version.number if state.latest_version else 0) - RECENT_VERSIONS
        for entry in entries:
            if not isinstance(entry, CommitEntry | DecisionEntry):
                continue
            for decision in entry.decisions:
                if decision.outcome in ("promoted", "rolled_back", "advanced"):
                    required.add(decision.version)
                if decision.outcome == "rolled_back" and decision.champion:
                    decisions[decision.champion] = decision
                elif decision.outcome not in _UNTAGGED_OUTCOMES:
                    decisions[decision.version] = decision
            if entry.promotion_state.champion is not None:
                required.add(entry.promotion_state.champion)
            version = entry.version if isinstance(entry, CommitEntry) else None
            if version and version.number > recent and self._acquire_rate_token(entry.time):
                required.add(version.number)
        for number in sorted(required | (decisions.keys() & registry.registered_versions.keys())):
            registry.register_version(number, decisions.get(number))

    def _acquire_rate_token(self, time: float) -> bool:
        if self._reserved_until >= time + _CHALLENGER_BURST * _CHALLENGER_INTERVAL:
            return False
        self._reserved_until = max(self._reserved_until, time) + _CHALLENGER_INTERVAL
        return True


def _list_metric_points(entries: dict[int, LedgerEntry]) -> list[MetricPoint]:
    """A commit's metrics use the round as their step, and a decision's use the version."""
    points: list[MetricPoint] = []
    commits: dict[int, CommitEntry] = {}
    for number, entry in entries.items():
        if isinstance(entry, CommitEntry) and entry.plans:
            commits[number if number <= _FULL_RESOLUTION_ENTRIES else int(entry.time)] = entry
        for decision in entry.decisions if isinstance(entry, CommitEntry | DecisionEntry) else ():
            if decision.effect is not None and decision.outcome != "superseded":
                name = f"effect.{decision.outcome}"
                points.append(MetricPoint(name, decision.effect, entry.time, decision.version))
    for commit in commits.values():
        values = {re.sub(r"[^\w.-]", "_", name): value for name, value in commit.metrics.items()}
        values |= {
            "version": commit.latest_version,
            "champion": commit.promotion_state.champion or 0,
        }
        points += [
            MetricPoint(*item, commit.time, commit.plans[-1].number) for item in values.items()
        ]
    return points


def _list_row_totals(state: LedgerState) -> list[MetricPoint]:
    if state.committed_at is None:
        return []
    return [
        MetricPoint(f"rows.{source}.{kind}", count, state.committed_at, state.round_count)
        for source, counts in state.rows.items()
        for kind, count in counts
        if count
    ]
