"""Request counters, latency histograms and version health of one model in one replica."""

import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict

from cl_runtime.policies.promotion.records import HEALTH_WINDOW, VersionHealth
from cl_runtime.store.replica_reports import ReplicaReport

LATENCY_BUCKETS = (
    "0.001",
    "0.0025",
    "0.005",
    "0.01",
    "0.025",
    "0.05",
    "0.1",
    "0.25",
    "1.0",
    "5.0",
    "+Inf",
)
"""Upper bounds, in seconds, of the request latency histogram."""
_BUCKET_BOUNDS = tuple(map(float, LATENCY_BUCKETS))


class ReplicaMetrics:
    """Thread-safe counters, which `LedgerPoller` writes to the store as a report."""

    def __init__(self, replica_id: str) -> None:
        self.replica_id = replica_id
        self.has_changes = False
        """Whether a counter has changed since the last report."""
        self._lock = threading.Lock()
        self._counts: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._calls: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
        """The fields of Health, by second and version."""

    def record_request(self, route: str, status: int, seconds: float) -> None:
        with self._lock:
            self._counts["requests"][f"{route} {status}"] += 1
            self._counts["buckets"][
                f"{route} {LATENCY_BUCKETS[bisect_left(_BUCKET_BOUNDS, seconds)]}"
            ] += 1
            self._counts["seconds"][route] += seconds
            self.has_changes = True

    def increment(self, metric: str, label: str, count: int) -> None:
        with self._lock:
            self._counts[metric][label] += count
            self.has_changes = True

    def record_call(self, version: int, *, error: bool = False, slow: bool = False) -> None:
        with self._lock:
            self._calls[int(time.monotonic()), version].update(calls=1, errors=error, slow=slow)
            self._counts["calls"]["error" if error else "slow" if slow else "ok"] += 1
            self.has_changes = True

    def build_report(self) -> ReplicaReport:
        cutoff_time = time.monotonic() - HEALTH_WINDOW
        health: dict[int, VersionHealth] = defaultdict(VersionHealth)
        with self._lock:
            for (second, version), counts in list(self._calls.items()):
                if second < cutoff_time:
                    del self._calls[second, version]
                else:
                    health[version] += VersionHealth(**counts)
            self.has_changes = False
            return ReplicaReport(
                replica=self.replica_id, time=time.time(), health=health, counts=self._counts
            )
