"""A model's metrics and decisions over time, read from a bounded number of ledger entries."""

import math
from collections import deque
from contextlib import suppress
from itertools import groupby, islice, takewhile
from typing import Any, NamedTuple

from cl_runtime.errors import ConfigError, CorruptError
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry, Version
from cl_runtime.store.ledger.ledger import Ledger

_RECENT_ENTRY_COUNT, _SAMPLED_ENTRY_COUNT = 100, 500
"""An update reads all of the most recent entries, and a uniform sample of the older ones."""
_MAX_COMMITS, _MAX_POINTS = 2000, 120
_MAX_CHAMPION_CHANGES, _MAX_DECISIONS, _MAX_BRANCHES = 300, 30, 12
_METRIC_PREFIX = "champion_"


class _CommitMetrics(NamedTuple):
    """The metrics of one commit, or their row-weighted means over consecutive commits."""

    entry_number: int
    clock: float
    row_count: int
    values: dict[str, float]


class ModelHistory:
    """An incrementally updated summary of one model's ledger."""

    def __init__(self) -> None:
        self._read_until = 0
        self._commits: list[_CommitMetrics] = []
        self._versions: dict[int, Version] = {}
        self.champion_changes: dict[tuple[int, int], dict[str, Any]] = {}
        """The last changes of champion, oldest first."""
        self.other_decisions: deque[dict[str, Any]] = deque(maxlen=_MAX_DECISIONS)
        """Other recent decisions."""

    def update(self, ledger: Ledger) -> None:
        last_entry, champion_changes = ledger.state.entry_count, dict(self.champion_changes)
        with suppress(CorruptError):  # Old entries expire.
            unread = takewhile(
                lambda item: item[0] > self._read_until, ledger.iterate_champion_entries()
            )
            for number, change_entry in islice(unread, _MAX_CHAMPION_CHANGES):
                changes = _select_decisions(change_entry, "promoted", "rolled_back")
                champion_changes |= {(number, i): change for i, change in enumerate(changes)}
        self.champion_changes = dict(sorted(champion_changes.items())[-_MAX_CHAMPION_CHANGES:])
        sampled_until = max(last_entry - _RECENT_ENTRY_COUNT, self._read_until)
        # An odd step, since plans and commits alternate.
        step = (sampled_until - self._read_until) // _SAMPLED_ENTRY_COUNT + 1 | 1
        for number in (
            *range(self._read_until + 1, sampled_until + 1, step),
            *range(sampled_until + 1, last_entry + 1),
        ):
            with suppress(CorruptError):
                entry = ledger.read_entry(number)
                if isinstance(entry, CommitEntry):
                    self._add_commit(number, entry)
                if isinstance(entry, CommitEntry | DecisionEntry) and number > sampled_until:
                    outcomes = "lost", "blocked", "expired", "restart", "pinned", "unpinned"
                    self.other_decisions += _select_decisions(entry, *outcomes)
            self._read_until = number
        if len(self._commits) > _MAX_COMMITS:
            self._commits = self._downsample(_MAX_COMMITS // 2)

    def get_metric_points(self) -> list[dict[str, float]]:
        """Row-weighted metric means over equal ranges of ledger entries."""
        return [
            {"clock": commit.clock, **commit.values} for commit in self._downsample(_MAX_POINTS)
        ]

    def read_branches(self, ledger: Ledger) -> list[dict[str, Any]]:
        """The latest chains of consecutive parent and child versions, oldest first."""
        branches: list[dict[str, Any]] = []
        cached_versions, self._versions, last = self._versions, {}, ledger.state.latest_version

        def get_version(number: int) -> Version:
            self._versions[number] = cached_versions.get(number) or ledger.read_version(number)
            return self._versions[number]

        with suppress(ConfigError, CorruptError):
            while last and len(branches) < _MAX_BRANCHES:
                branches.append(
                    {"first": last.ancestry_root, "last": last.number, "line": last.training_kind}
                )
                root = get_version(last.ancestry_root)
                branches[-1] |= {"parent": root.parent, "line": root.training_kind}
                last = get_version(last.ancestry_root - 1) if last.ancestry_root > 1 else None
        return branches[::-1]

    def _add_commit(self, number: int, entry: CommitEntry) -> None:
        metrics, clock = entry.metrics, entry.promotion_state.evaluation_blocks.watermark
        values = {
            name.removeprefix(_METRIC_PREFIX): value
            for name, value in metrics.items()
            if name.startswith(_METRIC_PREFIX)
        }
        if train_seconds := metrics.get("train_seconds"):
            wait_seconds = metrics.get("loader_wait_seconds", math.nan)
            values["loader_wait"] = wait_seconds / (wait_seconds + train_seconds)
        if clock is not None:
            row_count = max(sum(plan.size for plan in entry.plans), 1)
            finite = {name: value for name, value in values.items() if math.isfinite(value)}
            self._commits.append(_CommitMetrics(number, clock, row_count, finite))

    def _downsample(self, max_count: int) -> list[_CommitMetrics]:
        # A power of two, so that bucket boundaries are stable between refreshes.
        bucket_width, merged = 1 << (self._read_until // max_count).bit_length(), []
        for _, group in groupby(self._commits, lambda commit: commit.entry_number // bucket_width):
            commits, values = list(group), {}
            for name in {name for commit in commits for name in commit.values}:
                pairs = [(c.values[name], c.row_count) for c in commits if name in c.values]
                values[name] = sum(v * n for v, n in pairs) / sum(n for _, n in pairs)
            merged.append(
                commits[-1]._replace(row_count=sum(c.row_count for c in commits), values=values)
            )
        return merged


def _select_decisions(entry: CommitEntry | DecisionEntry, *outcomes: str) -> list[dict[str, Any]]:
    timestamps = {"time": entry.time, "clock": entry.promotion_state.evaluation_blocks.watermark}
    return [d.model_dump() | timestamps for d in entry.decisions if d.outcome in outcomes]
