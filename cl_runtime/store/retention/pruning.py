"""Which ledger entries and ingested rows have expired."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress

from cl_runtime.errors import ConfigError
from cl_runtime.policies.planning.retrain_planning import MIGRATION_ROWS
from cl_runtime.store.ingestion.ingestion_state import IngestionStateReader
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry
from cl_runtime.store.ledger.ledger import Ledger
from cl_runtime.store.ledger.lineage import find_lineage_entries
from cl_runtime.store.model_store import ModelStore

_PARTITION = "intake"


def find_last_entry(ledger: Ledger, before: float) -> int:
    """The number of the last entry written before `before`, or of the last pruned entry."""
    numbers = range(
        (pruned_through := ledger.read_pruned_through()) + 1, ledger.state.entry_count + 1
    )
    return pruned_through + bisect_left(
        numbers, before, key=lambda number: ledger.read_entry(number).time
    )


def iterate_commits_backward(ledger: Ledger, start: int) -> Iterator[CommitEntry]:
    for number in range(start, ledger.read_pruned_through(), -1):
        if isinstance(entry := ledger.read_entry(number), CommitEntry) and entry.plans:
            yield entry


def find_retained_entries(ledger: Ledger, through: int) -> set[int]:
    """The entries up to `through` that later entries or retained versions refer to."""
    state = ledger.state
    versions = {*state.versions, *state.promotion_state.past_champions, state.learner_version or 0}
    retained = {1}
    for number, champion_entry in ledger.iterate_champion_entries():
        versions.update(champion_entry.promotion_state.versions)
        if number <= through:
            retained.add(number)
            break
    for number in range(through, ledger.read_pruned_through(), -1):
        if isinstance(entry := ledger.read_entry(number), CommitEntry | DecisionEntry):
            versions.update(entry.promotion_state.versions, [entry.latest_version])
            break
    newest = ledger.read_entry(through).latest_version
    for old in (version for version in versions if 0 < version <= newest):
        with suppress(ConfigError):
            retained.update(find_lineage_entries(ledger, ledger.read_version(old)))
    return {number for number in retained if number <= through}


def count_expired_rows(store: ModelStore, ledger: Ledger, before: float) -> int:
    """Count the leading rows of the row log that were trained before `before` and can expire.

    Enough rows remain for a retrain, a migration and `tune`, as do all unarchived rows.
    """
    state = ledger.state
    config, position = state.config, state.cursors["stream"].get(_PARTITION)
    if not (config and position and config.uses_ingestion and config.retains_rows):
        return 0
    reread_count = max(
        MIGRATION_ROWS, config.tune.rows, config.retrain.window if config.retrain else 0
    )
    if position.offset <= reread_count:
        return 0
    trained_stops = (
        span.stop
        for commit in iterate_commits_backward(ledger, find_last_entry(ledger, before))
        for plan in commit.plans[::-1]
        for span in plan.spans
        if plan.source == "stream" and plan.consumes_rows
    )
    planned_starts = (
        s.start for plan in state.open_plans if plan.source == "stream" for s in plan.spans
    )
    archived = [IngestionStateReader(store.blobs).read_latest().archived] if config.archive else []
    return min([position.offset - reread_count, next(trained_stops, 0), *planned_starts, *archived])
