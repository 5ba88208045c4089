"""The reports in which replicas publish a model's health and request counters."""

import time
from collections import defaultdict

from pydantic import BaseModel, ValidationError

from cl_runtime.policies.promotion.records import HEALTH_WINDOW, VersionHealth
from cl_runtime.store.blobs.read_cache import cache_reads
from cl_runtime.store.model_store import ModelStore

_PREFIX = "replicas/"
_REPORT_TTL = 600.0
"""Seconds after which the report of an idle or lost replica is deleted."""


class ReplicaReport(BaseModel):
    """One replica's report on one model, read by the controller and the other replicas."""

    replica: str
    time: float
    health: dict[int, VersionHealth]
    """By version, over the window that ends at `time`."""
    counts: dict[str, dict[str, float]]
    """By metric and label, since the replica started."""


def write_report(store: ModelStore, report: ReplicaReport) -> None:
    store.blobs.put(_PREFIX + report.replica, report.model_dump_json().encode())


def read_reports(store: ModelStore, max_age: float = 0) -> list[ReplicaReport]:
    blobs, reports = cache_reads(store.blobs, max_age), []
    for key in blobs.list(_PREFIX):
        try:
            reports.append(ReplicaReport.model_validate_json(blobs.get(key) or b""))
        except ValidationError:
            continue  # Deleted since it was listed, or damaged: its replica rewrites it.
    return reports


def delete_old_reports(store: ModelStore, now: float) -> None:
    if expired := [_PREFIX + r.replica for r in read_reports(store) if r.time < now - _REPORT_TTL]:
        store.blobs.delete(expired)


def read_health(
    store: ModelStore, now: float | None = None, max_age: float = 0
) -> dict[int, VersionHealth]:
    """Sum each version's health over the recent reports. It is empty without traffic."""
    since = (time.time() if now is None else now) - HEALTH_WINDOW
    health: dict[int, VersionHealth] = defaultdict(VersionHealth)
    for report in read_reports(store, max_age):
        if report.time >= since:
            for version, reported in report.health.items():
                health[version] += reported
    return dict(health)
