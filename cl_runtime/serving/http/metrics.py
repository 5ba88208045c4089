"""The `/metrics` route. Each replica returns the series of all replicas, read from the store."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from cl_runtime.errors import ClError
from cl_runtime.serving.http.api import ModelsByName
from cl_runtime.serving.http.messages import HttpRequest, HttpResponse
from cl_runtime.serving.models.replica_metrics import LATENCY_BUCKETS
from cl_runtime.serving.models.served_model import ServedModel
from cl_runtime.store import heartbeat
from cl_runtime.store.replica_reports import ReplicaReport, read_reports

_COUNTERS = {
    "requests": ("Requests to predict or to give feedback.", ["route", "code"]),
    "rows": ("Rows answered: by the champion, by a canary, or by a version asked for.", ["by"]),
    "calls": ("Batches given to any version, shadows included.", ["outcome"]),
    "labels": ("Labels made durable.", ["outcome"]),
}
_STORE_TIMEOUT = 3.0
_executor = ThreadPoolExecutor(8, "metrics")


async def get_metrics(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """Prometheus metrics of all replicas."""
    reports = await asyncio.gather(*map(_read_model_reports, models.values()))
    model_reports = list(zip(models.values(), reports, strict=True))
    text = generate_latest(
        _ReportCollector(model_reports, await _read_with_timeout(_read_admission_status, models))
    )
    return HttpResponse(text, content_type=CONTENT_TYPE_LATEST.encode())


async def _read_model_reports(model: ServedModel) -> list[ReplicaReport] | None:
    """The reports of all replicas for `model`, or None if the store fails or times out."""

    def read() -> list[ReplicaReport]:
        # Flush first, so that a later scrape of another replica never sees a counter decrease.
        model.poller.flush_metrics()
        return read_reports(model.store)

    return await _read_with_timeout(read)


def _read_admission_status(models: ModelsByName) -> heartbeat.AdmissionStatus | None:
    """The admission status in the first recent heartbeat; each one covers the whole queue."""
    cutoff_time = time.time() - heartbeat.TIMEOUT
    heartbeats = (heartbeat.read_heartbeat(model.store) for model in models.values())
    return next((p.standing for p in heartbeats if p and p.running and p.time > cutoff_time), None)


async def _read_with_timeout[T](read: Callable[..., T], *arguments: object) -> T | None:
    """Call `read` in a thread. Return None on a ClError or after `_STORE_TIMEOUT` seconds."""
    try:
        future = asyncio.wrap_future(_executor.submit(read, *arguments))
        return await asyncio.wait_for(future, _STORE_TIMEOUT)
    except (ClError, TimeoutError):
        return None


@dataclass
class _ReportCollector:
    """Converts replica reports and the admission status to Prometheus metric families."""

    model_reports: list[tuple[ServedModel, list[ReplicaReport] | None]]
    admission: heartbeat.AdmissionStatus | None

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_gauges()
        labeled_counts = [
            ([model.config.name, report.replica], report.counts)
            for model, reports in self.model_reports
            for report in ([model.metrics.build_report()] if reports is None else reports)
        ]
        for name, (description, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(
                f"cl_{name}", description, labels=["model", "replica", *labels]
            )
            for label_values, counts in labeled_counts:
                for key, count in counts.get(name, {}).items():
                    counter.add_metric([*label_values, *key.split()], count)
            yield counter
        histogram = HistogramMetricFamily(
            "cl_request_seconds", "Time in the replica.", labels=["model", "replica", "route"]
        )
        for label_values, counts in labeled_counts:
            for route, seconds in counts.get("seconds", {}).items():
                totals = itertools.accumulate(
                    counts["buckets"].get(f"{route} {b}", 0) for b in LATENCY_BUCKETS
                )
                histogram.add_metric(
                    [*label_values, route], list(zip(LATENCY_BUCKETS, totals, strict=True)), seconds
                )
        yield histogram

    def _collect_gauges(self) -> Iterator[Metric]:
        champion = GaugeMetricFamily(
            "cl_champion_version", "0 if none is loaded.", labels=["model"]
        )
        canary = GaugeMetricFamily("cl_canary_share", "Of traffic.", labels=["model"])
        store = GaugeMetricFamily("cl_store_up", "Whether the store answers.", labels=["model"])
        for model, reports in self.model_reports:
            loaded, labels = model.poller.loaded_versions, [model.config.name]
            champion.add_metric(labels, loaded.champion.number if loaded.champion else 0)
            canary.add_metric(labels, sum(c.traffic for c in loaded.challengers))
            store.add_metric(labels, reports is not None)
        yield from (champion, canary, store)
        if self.admission:
            yield GaugeMetricFamily(
                "cl_queue_depth", "Rounds that wait.", self.admission.queue_depth
            )
            delay = self.admission.p95_start_delay
            yield GaugeMetricFamily("cl_start_delay_p95_seconds", "Over ten minutes.", delay)
