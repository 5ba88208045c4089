"""Lineage: a version's ancestry, its training data, and the decisions on it."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from pydantic import BaseModel

from cl_runtime.data.spans import SourceName, Span
from cl_runtime.errors import ConfigError, CorruptError, DataError
from cl_runtime.policies.planning.plans import ScoreOnlyPlan
from cl_runtime.policies.promotion.records import Decision
from cl_runtime.store.ledger.entries import (
    CommitEntry,
    DecisionEntry,
    LedgerEntry,
    RowCounts,
    Version,
)
from cl_runtime.store.ledger.ledger import Ledger
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)

_CHAMPION_CHANGES = ("promoted", "rolled_back")


class LoggedDecision(Decision):
    """A decision, with the number and time of the ledger entry that recorded it."""

    entry: int
    time: float


class Lineage(BaseModel):
    """A version's report. Rounds, spans, triggers and rows count from the previous version."""

    model: str
    version: int
    role: str
    """champion, previous, challenger or retired."""
    parent: int | None
    ancestry: list[tuple[int, int]]
    """Inclusive ranges of the versions that it descends from, oldest first."""
    line: str
    checkpoint: str
    entry: int
    committed_at: float
    trained_until: float | None
    metrics: dict[str, float]
    rounds: int = 0
    spans: dict[SourceName, list[Span]] = {}
    origin: list[Span] = []
    """The raw source's spans for the stream's rows, if they are still in the row log."""
    triggers: dict[str, int] = {}
    """The number of rounds by trigger reason."""
    rows: dict[SourceName, RowCounts] = {}
    decisions: list[LoggedDecision]
    """Decisions on this version, and those that replaced it as champion, oldest first."""


def read_lineage(store: ModelStore, version: int | None = None) -> Lineage:
    """Report on a version, by default the champion."""
    ledger = store.ledger
    ledger.refresh()
    promotion = ledger.state.promotion_state
    number = promotion.champion if version is None else version
    if number is None:
        raise ConfigError(f"{store.name} has no champion yet: start it with `cl-runtime run`")
    model_version = ledger.read_version(number)
    commit = ledger.read_entry(model_version.entry_number)
    assert isinstance(commit, CommitEntry)
    roles: dict[int | None, str] = {c.version: "challenger" for c in promotion.challengers}
    roles |= {promotion.previous: "previous", promotion.champion: "champion"}
    report = Lineage(
        **model_version.model_dump(include={"parent", "checkpoint", "trained_until"}),
        line=model_version.training_kind,
        entry=model_version.entry_number,
        model=store.name,
        version=number,
        role=roles.get(number, "retired"),
        ancestry=_read_ancestry(ledger, model_version),
        committed_at=commit.time,
        metrics=commit.metrics,
        decisions=_read_decisions(ledger, model_version),
    )
    _add_rounds(
        report,
        (e for _, e in _read_version_entries(ledger, model_version) if isinstance(e, CommitEntry)),
    )
    report.origin = _read_origin(store, report.spans.get("stream", []))
    return report


def _read_origin(store: ModelStore, spans: list[Span]) -> list[Span]:
    config = store.ledger.state.config
    if not (spans and config and config.uses_ingestion and config.retains_rows):
        return []
    from cl_runtime.store.ingestion.row_log import PARTITION
    from cl_runtime.store.ingestion.sources import open_row_log

    try:
        return open_row_log(store, config, "stream").read_origin(
            [s for s in spans if s.partition == PARTITION]
        )
    except (CorruptError, DataError) as error:
        logger.warning("%s: cannot read the origin of the stream's rows: %s", store.name, error)
        return []


def find_lineage_entries(ledger: Ledger, version: Version) -> set[int]:
    """Return the numbers of the entries that the lineage of `version` is read from."""
    decision_entries = {decision.entry for decision in _read_decisions(ledger, version)}
    return decision_entries | {number for number, _ in _read_version_entries(ledger, version)}


def _read_ancestry(ledger: Ledger, version: Version) -> list[tuple[int, int]]:
    """Return the ranges of ancestors, as far back as the ledger is not pruned."""
    ranges = (
        [(version.ancestry_root, version.number - 1)]
        if version.ancestry_root < version.number
        else []
    )
    with suppress(ConfigError):
        while (number := ledger.read_version(version.ancestry_root).parent) is not None:
            version = ledger.read_version(number)
            ranges.append((version.ancestry_root, number))
    return ranges[::-1]


def _read_version_entries(ledger: Ledger, version: Version) -> list[tuple[int, LedgerEntry]]:
    """Return the entries after the previous version's, up to that of `version`."""
    entries: list[tuple[int, LedgerEntry]] = []
    pruned_through = ledger.read_pruned_through()
    for number in range(version.entry_number, 0, -1):
        entry = ledger.read_entry(number) if number > pruned_through else ledger.find_entry(number)
        if entry is None or (isinstance(entry, CommitEntry) and entry.version and entries):
            break
        entries.append((number, entry))
    return entries[::-1]


def _add_rounds(report: Lineage, commits: Iterator[CommitEntry]) -> None:
    triggers: Counter[str] = Counter()
    spans: dict[tuple[SourceName, str], list[Span]] = {}
    for commit in commits:
        for source, counts in commit.rows.items():
            report.rows[source] = report.rows.get(source, RowCounts()) + counts
        for plan in (plan for plan in commit.plans if not isinstance(plan, ScoreOnlyPlan)):
            triggers[plan.trigger] += 1
            for source, span in plan.list_source_spans():
                merged = spans.setdefault((source, span.partition), [])
                start = (
                    merged.pop().start if merged and merged[-1].stop == span.start else span.start
                )
                merged.append(span.model_copy(update={"start": start}))
    for (source, _), merged in spans.items():
        report.spans.setdefault(source, []).extend(merged)
    report.rounds, report.triggers = triggers.total(), dict(triggers)


def _read_decisions(ledger: Ledger, version: Version) -> list[LoggedDecision]:
    """Reads only its periods as a challenger and the later champion entries."""
    by_entry: dict[int, list[LoggedDecision]] = {}

    def read_challenger_period(start: int) -> None:
        for number, entry in ledger.read(start):
            if isinstance(entry, CommitEntry | DecisionEntry):
                by_entry[number] = [
                    LoggedDecision(**decision.model_dump(), entry=number, time=entry.time)
                    for decision in entry.decisions
                    if version.number == decision.version
                    or (
                        version.number == decision.champion
                        and decision.outcome in _CHAMPION_CHANGES
                    )
                ]
                if all(c.version != version.number for c in entry.promotion_state.challengers):
                    return

    read_challenger_period(version.entry_number)
    for number, _ in ledger.iterate_champion_entries():
        if number <= version.entry_number:
            break
        if number not in by_entry:
            read_challenger_period(number)
    return [decision for number in sorted(by_entry) for decision in by_entry[number]]
