"""Exponentially decayed sums per key, with point-in-time lookup.

A *timestamp* is a complex number: a time, plus an imaginary part that breaks ties. NumPy sorts and
searches complex numbers in that order. An entry's *rank* is its 1-based position in timestamp
order; half-lives in rows decay by rank. Keys are 53-bit hashes, stored as floats.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import scipy  # It imports `scipy.linalg` on first use.
from numpy.typing import NDArray

from cl_runtime.config.sections.live import LiveConfig

Floats = NDArray[np.float64]
Timestamps = NDArray[np.complex128]

OVERALL_KEY = 0.0
"""The key of the aggregate over all entries."""
EXACT_LOOKBACK_ROWS = 4096
"""A lookup n rows in the past is exact up to this n, and then stale by at most 2n/4096 rows."""


class DecayRates(NamedTuple):
    """The decay rate of each half-life, in halvings per second and per row. One of them is 0."""

    per_second: Floats
    per_row: Floats

    @classmethod
    def from_config(cls, live: LiveConfig) -> Self:
        rates, is_duration = 1 / np.array(live.half_life_values), np.array(live.duration_mask)
        return cls(rates * is_duration, rates * ~is_duration)

    def compute_factors(self, seconds: Floats, rows: Floats) -> Floats:
        """The decay factor after `seconds` and `rows`, with a last axis for the half-lives."""
        halvings = seconds[..., None] * self.per_second + rows[..., None] * self.per_row
        return np.exp2(-np.minimum(np.maximum(halvings, 0), 200))


def solve_recurrence(factors: Floats, increments: Floats) -> Floats:
    """Solve out[i] = factors[i] * out[i - 1] + increments[i], for each column of `increments`.

    >>> solve_recurrence(np.array([0, 0.5, 0.5]), np.ones((3, 1))).ravel().tolist()
    [1.0, 1.5, 1.75]
    """
    band = np.zeros((len(factors), 2))
    band[:-1, 1] = -factors[1:]
    return scipy.linalg.lapack.dtbtrs(band.T, increments, uplo="L", diag="U")[0]


class RunningSums(NamedTuple):
    """Each key's decayed sums after each of its entries. Row 0 is a sentinel without a key.

    The field names are stored.
    """

    index: Timestamps  # type: ignore[assignment]
    """key + rank * 1j, sorted."""
    moments: Timestamps
    """The timestamp of each row."""
    sums: Floats
    """(rows, half-lives, increments)."""

    @classmethod
    def empty(cls, half_life_count: int, increment_count: int) -> Self:
        return cls(
            np.array([-1 + 0j]),
            np.array([-1e18 + 0j]),
            np.zeros((1, half_life_count, increment_count)),
        )

    @classmethod
    def from_entries(
        cls,
        timestamps: Timestamps,
        keys: Floats,
        increments: Floats,
        previous_rank: int,
        decay: DecayRates,
    ) -> Self:
        """Accumulate sorted entries, ranked after `previous_rank`. Each has one row of `keys`."""
        order = np.argsort(keys.T.ravel(), kind="stable")
        entry_indices = order % len(keys)
        index = np.append(-1, keys.T.ravel()[order] + 1j * (previous_rank + 1 + entry_indices))
        timestamps = np.append(-1e18, timestamps[entry_indices])
        steps = np.diff(index)
        factors = (
            decay.compute_factors(np.diff(timestamps.real), steps.imag) * (steps.real == 0)[:, None]
        )
        sums = np.zeros((len(index), *increments.shape[1:]))
        for life_index in range(sums.shape[1]):
            sums[1:, life_index] = solve_recurrence(
                factors[:, life_index], increments[entry_indices, life_index]
            )
        return cls(index, timestamps, sums)

    @property
    def latest_index(self) -> int:
        """The row of the latest entry. The rows up to it are those of `OVERALL_KEY`."""
        return int(self.index.searchsorted(OVERALL_KEY + 0.5)) - 1

    def find_ranks(self, timestamps: Timestamps, side: Literal["left", "right"] = "left") -> Floats:
        """The rank of the last entry before each timestamp (or at it, if `side` is right), or 0."""
        return self.index.imag[
            self.moments[1 : self.latest_index + 1].searchsorted(timestamps, side)
        ]

    def look_up(self, keys: Floats, times: Floats, ranks: Floats, decay: DecayRates) -> Floats:
        """Each key's sums over the entries up to a rank, decayed to that rank and a time."""
        positions = self.index.searchsorted(keys + 1j * ranks, "right") - 1
        found = self.index[positions]
        factors = decay.compute_factors(times - self.moments.real[positions], ranks - found.imag)
        factors *= (found.real == keys)[..., None]
        return self.sums.take(positions, axis=0) * factors[..., None]

    def take(self, indices: NDArray[Any]) -> "RunningSums":
        return RunningSums(*(array[indices] for array in self))

    def concatenate(self, later: "RunningSums", decay: DecayRates) -> "RunningSums":
        """Concatenate with `later`, whose entries all follow these, and carry the sums over."""
        index, timestamps, sums = later.take(np.arange(1, len(later.index)))
        sums += self.look_up(index.real, timestamps.real, index.imag, decay)
        pairs: Iterable[Any] = zip(self, (index, timestamps, sums), strict=True)
        joined = RunningSums(*map(np.concatenate, pairs))
        return joined.take(np.argsort(joined.index.real, kind="stable"))

    def downsample(self, max_keys: int) -> "RunningSums":
        """Keep the `max_keys` most recently updated keys, and downsample old rows."""
        keys, ranks = self.index.real, self.index.imag
        is_latest = np.append(keys[1:] != keys[:-1], True)
        step = np.exp2(
            np.floor(np.log2(np.maximum((ranks.max() - ranks) / EXACT_LOOKBACK_ROWS, 0.5))) + 1
        )
        keep = is_latest | (np.floor(ranks / step) != np.floor(np.roll(ranks, -1) / step))
        is_keyed = keys > OVERALL_KEY
        is_active = _select_newest(is_latest & is_keyed, ranks, max_keys)
        keep &= is_active[is_latest][np.cumsum(is_latest) - is_latest] | ~is_keyed
        keep_older = _select_newest(
            keep & is_keyed & ~is_latest, ranks, max(max_keys, 64 * EXACT_LOOKBACK_ROWS)
        )
        return self.take(np.flatnonzero(keep & (is_latest | keep_older | ~is_keyed)))


def _select_newest(selected: NDArray[np.bool_], ranks: Floats, limit: int) -> NDArray[np.bool_]:
    """Limit the mask `selected`, in place, to the `limit` rows of highest rank."""
    indices = np.flatnonzero(selected)
    if len(indices) > limit:
        selected[indices[np.argsort(ranks[indices], kind="stable")[:-limit]]] = False
    return selected
