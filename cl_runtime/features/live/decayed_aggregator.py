"""Decayed sums of weighted entries that arrive out of order, with point-in-time lookup."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.live.running_sums import DecayRates, Floats, RunningSums, Timestamps

REORDER_BUFFER_ROWS = 1024
"""An entry that arrives up to this many positions late is still aggregated in timestamp order."""
MAX_BUFFERED_ROWS = 1 << 20
"""The capacity of the reorder buffer, which also holds entries with future timestamps."""

IncrementFunction = Callable[[Floats, Floats], tuple[Floats, Floats]]
"""Maps ordered observations and the state after earlier ones to increments and the new state."""


class EntryBatch(NamedTuple):
    """Timestamped, weighted observations. The field names are stored."""

    moments: Timestamps
    """Timestamps."""
    keys: Floats
    """(entries, key columns). The first column is `OVERALL_KEY`."""
    facts: Floats
    """Observations: a weight, then values."""

    @classmethod
    def empty(cls, key_count: int, observation_width: int) -> "EntryBatch":
        return cls(np.empty(0, complex), np.empty((0, key_count)), np.empty((0, observation_width)))

    def merge(self, later: "EntryBatch") -> "EntryBatch":
        """These entries and `later`, sorted by timestamp."""
        pairs: list[Any] = list(zip(self, later, strict=True))
        entries = EntryBatch(*map(np.concatenate, pairs))
        return entries.take(np.argsort(entries.moments, kind="stable"))

    def take(self, index: slice | NDArray[Any]) -> "EntryBatch":
        taken: list[Any] = [array[index] for array in self]
        return EntryBatch(*taken)


class DecayedAggregator:
    """Aggregates entries into decayed sums per key. Reads are safe while one thread adds.

    Old entries are *finalized* into running sums. The newest stay in a reorder buffer, whose sums
    are recomputed by every `add`.
    """

    def __init__(
        self,
        decay: DecayRates,
        compute_increments: IncrementFunction,
        empty_entries: EntryBatch,
        max_keys: int,
    ) -> None:
        self._decay, self._compute_increments, self._max_keys = decay, compute_increments, max_keys
        self._buffer, self._state, self._needs_compaction = empty_entries, np.empty(0), False
        increments, _ = compute_increments(np.ones((1, empty_entries.facts.shape[1])), self._state)
        self._levels = [RunningSums.empty(len(decay.per_row), increments.shape[1])]

    def look_up(self, timestamps: Timestamps, keys: Floats) -> Floats:
        """Sums of entries before each timestamp: (rows, key columns, half-lives, increments)."""
        finalized, *recent = self._levels
        ranks = finalized.find_ranks(timestamps)
        for level in recent:
            ranks = np.maximum(ranks, level.find_ranks(timestamps))
        query = (keys, timestamps.real[:, None], ranks[:, None], self._decay)
        return sum((level.look_up(*query) for level in recent), finalized.look_up(*query))

    def add(self, new_entries: EntryBatch, now: float) -> None:
        """Add entries. `now` is a watermark: few later entries will be older than it."""
        if not len(new_entries.moments):
            return
        finalized = self._discard_future_sums(self._levels[0], now)
        entries = self._buffer.merge(new_entries)
        count = int(entries.moments.real.searchsorted(now, "right")) - REORDER_BUFFER_ROWS
        count = max(count, len(entries.moments) - MAX_BUFFERED_ROWS)
        if count >= max(
            REORDER_BUFFER_ROWS, len(finalized.index) // (32 * new_entries.keys.shape[1])
        ):
            sums, self._state = self._accumulate(entries.take(slice(count)), finalized)
            finalized = finalized.concatenate(sums, self._decay)
            entries = entries.take(slice(count, None))
            self._needs_compaction = True
        self._set_levels(finalized, entries)

    def compact(self) -> None:
        """Bound memory by downsampling. Call it after the rows just added have been looked up."""
        if self._needs_compaction:
            self._levels = [self._levels[0].downsample(self._max_keys), *self._levels[1:]]
            self._needs_compaction = False

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        buffered = {f"open_{name}": array for name, array in self._buffer._asdict().items()}
        return {**self._levels[0]._asdict(), **buffered, "memo": self._state}

    def load_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._state = arrays["memo"]
        self._set_levels(
            RunningSums(*(arrays[name] for name in RunningSums._fields)),
            EntryBatch(*(arrays[f"open_{name}"] for name in EntryBatch._fields)),
        )

    def _set_levels(self, finalized: RunningSums, entries: EntryBatch) -> None:
        self._buffer = entries
        recent = [self._accumulate(entries, finalized)[0]] if len(entries.keys) else []
        self._levels = [finalized, *recent]

    def _accumulate(
        self, entries: EntryBatch, finalized: RunningSums
    ) -> tuple[RunningSums, Floats]:
        """An entry older than the finalized sums is appended to them, decayed by its age."""
        end = finalized.moments[finalized.latest_index]
        last_rank = finalized.index.imag[finalized.latest_index]
        increments, state = self._compute_increments(entries.facts, self._state)
        factors = self._decay.compute_factors(
            end.real - entries.moments.real,
            last_rank - finalized.find_ranks(entries.moments, "right"),
        )
        timestamps = np.maximum(entries.moments, end)
        increments = factors[:, :, None] * increments[:, None]
        sums = RunningSums.from_entries(
            timestamps, entries.keys, increments, int(last_rank), self._decay
        )
        return sums, state

    def _discard_future_sums(self, finalized: RunningSums, now: float) -> RunningSums:
        """Recover from clock skew: drop sums dated after `now` once many entries precede them."""
        end = finalized.moments[finalized.latest_index].real
        late_count = self._buffer.moments.real.searchsorted(end)
        if now >= end or late_count < REORDER_BUFFER_ROWS:
            return finalized
        return finalized.take(finalized.moments.real <= self._buffer.moments.real[late_count // 2])
