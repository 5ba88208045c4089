"""Online regression on labels that arrive out of order, with point-in-time predictions."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.live import decayed_aggregator
from cl_runtime.features.live.decayed_aggregator import EntryBatch
from cl_runtime.features.live.online_regression import (
    OnlineRegression,
    RegressionState,
    create_zero_fit,
    predict_from_fits,
)
from cl_runtime.features.live.running_sums import Floats, Timestamps

REORDER_BUFFER_ROWS = 64
"""A label that arrives up to this many positions late is still learned in timestamp order."""
_EXACT_LOOKBACK_ROWS, _STALENESS_DIVISOR = 4096, 32
"""A lookup n labels in the past is exact up to this n, and then stale by at most 2n/32 labels."""


class _FitHistory(NamedTuple):
    """The regression's fit after each block of labels. The field names are stored."""

    moments: Timestamps
    """The timestamp from which each fit applies. The first is a sentinel that predicts zero."""
    ranks: Floats
    """The number of labels that each fit has learned."""
    fits: Floats

    def take(self, indices: NDArray[Any]) -> "_FitHistory":
        return _FitHistory(*(array[indices] for array in self))


class Forecaster:
    """Finalizes old labels, and relearns those in its reorder buffer on every `add`."""

    def __init__(self, regression: OnlineRegression, input_count: int) -> None:
        self._regression, self._state = regression, RegressionState.empty(input_count)
        self._buffer, self._late_count = EntryBatch.empty(0, input_count + 4), 0
        self._fits = _FitHistory(
            np.array([-1e18 + 0j]), np.zeros(1), create_zero_fit(input_count)[None]
        )

    def predict(self, timestamps: Timestamps, inputs: Floats) -> Floats:
        """Predict each row of `inputs` with the last fit before its timestamp."""
        fits = self._fits
        indices = fits.moments.searchsorted(timestamps) - 1
        indices = indices[:1] if (indices == indices[0]).all() else indices
        return predict_from_fits(fits.fits[indices, :3], inputs)

    def add(self, new_entries: EntryBatch, now: float, until: float) -> None:
        """Learn labels up to shortly after the time `until`, and buffer the rest.

        `now` is a watermark: few later labels will be older than it. An entry's observations are
        its event time, and then the columns that `OnlineRegression.fit_block` takes.
        """
        entries, state = self._buffer.merge(new_entries), self._state
        finalized = self._get_finalized_fits(entries, now)
        finalized_count = int(entries.moments.real.searchsorted(now, "right")) - REORDER_BUFFER_ROWS
        finalized_count = max(
            finalized_count, len(entries.moments) - decayed_aggregator.MAX_BUFFERED_ROWS
        )
        # A stream's labels postdate its rows, and replicas are already serving later requests.
        due_count = (
            int(entries.moments.real.searchsorted(until, "right"))
            + decayed_aggregator.REORDER_BUFFER_ROWS
        )
        due_count = max(min(due_count, len(entries.moments)), finalized_count)
        start, consumed_count, end = 0, 0, finalized.moments[-1]
        timestamps, ranks, fits = map(list, finalized)
        while (stop := start + state.block_size) <= due_count:
            observations, timestamp = entries.facts[start:stop], entries.moments[stop - 1]
            median_event_time = np.sort(observations[:, 0])[len(observations) // 2]
            event_time_fit = fits[bisect_right(timestamps, median_event_time, key=np.real) - 1]
            state, fit = self._regression.fit_block(state, observations[:, 1:], event_time_fit)
            timestamps.append(max(timestamp, end))
            ranks.append(state.usual[0])
            fits.append(fit)
            if stop <= finalized_count:
                self._state, consumed_count = state, stop
                self._late_count = self._late_count + stop - start if timestamp < end else 0
            start = stop
        self._buffer = entries.take(np.arange(consumed_count, len(entries.moments)))
        self._fits = _FitHistory(*map(np.array, (timestamps, ranks, fits)))

    def compact(self) -> None:
        """Downsample old fits."""
        ranks = self._fits.ranks
        age = np.maximum(self._state.usual[0] - ranks, 1)
        step = np.exp2(np.floor(np.log2(age / _STALENESS_DIVISOR)))
        is_first = np.floor(ranks / step) != np.floor(np.roll(ranks, 1) / step)
        is_first[0] = True
        self._fits = self._fits.take(is_first | (age <= _EXACT_LOOKBACK_ROWS))

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        buffered = {f"open_{name}": array for name, array in self._buffer._asdict().items()}
        late = {"late": np.array(self._late_count)}
        return self._state._asdict() | self._fits._asdict() | buffered | late

    def load_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._state = RegressionState(*(arrays[name] for name in RegressionState._fields))
        self._fits = _FitHistory(*(arrays[name] for name in _FitHistory._fields))
        self._buffer = EntryBatch(*(arrays[f"open_{name}"] for name in EntryBatch._fields))
        self._late_count = int(arrays["late"])

    def _get_finalized_fits(self, entries: EntryBatch, now: float) -> _FitHistory:
        """The finalized fits. After many late labels (clock skew), only those up to `now`."""
        keep = self._fits.ranks <= self._state.usual[0]
        if self._late_count >= decayed_aggregator.REORDER_BUFFER_ROWS:
            keep &= self._fits.moments.real <= now
            self._late_count = 0
        return self._fits.take(keep)
