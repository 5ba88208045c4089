"""The event-time watermark that closes join windows, so that a replay works at any speed."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

SAMPLE_SIZE = 63
SAMPLES_PER_BATCH = 24
"""Less than half of `SAMPLE_SIZE`, so that no single batch can move the watermark."""


@dataclass
class WindowClock:
    """Estimates the current event time from the latest event and label times."""

    recent_times: list[float] = field(default_factory=list)
    arrived_at: float = 0
    """The wall-clock time at which data last arrived."""

    def observe(self, times: NDArray[np.float64], now: float) -> None:
        if len(times):
            self.recent_times = [*self.recent_times, *times[-SAMPLES_PER_BATCH:].tolist()][
                -SAMPLE_SIZE:
            ]
            self.arrived_at = now

    @property
    def watermark(self) -> float:
        """The median of the latest times. It decreases again if outliers have raised it."""
        return (
            sorted(self.recent_times)[(len(self.recent_times) - 1) // 2]
            if self.recent_times
            else -math.inf
        )

    def get_time(self, now: float, is_idle: bool) -> float:
        """The watermark plus, if `is_idle`, the wall-clock time since data last arrived."""
        return min(self.watermark + (now - self.arrived_at if is_idle else 0), now)
