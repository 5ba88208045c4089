"""Priority scheduling with backfill: which waiting rounds start now, and why the others wait."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cl_runtime.config.sections.budget import Tier

_TIER_PRIORITY_SECONDS: dict[Tier, float] = {"critical": 6 * 3600, "standard": 1800, "batch": 0}
"""Seconds added to a job's waiting time, by tier. The longest total has the highest priority."""


@dataclass(frozen=True, slots=True)
class RoundJob:
    """A model's next round."""

    model: str
    tier: Tier
    worker_count: int
    estimated_seconds: float
    """The expected duration."""
    since: float
    """When the job was submitted or, once it runs, when it started."""
    shape: Hashable = None
    """Jobs with equal shapes can use one another's worker groups."""


@dataclass(frozen=True)
class WorkerCapacity:
    """The workers and worker groups that jobs can be scheduled on."""

    worker_count: int
    reserved_count: int = 0
    """How many of the workers only the critical tier may use."""
    group_limits: Mapping[Hashable, tuple[int, int]] = field(default_factory=dict)
    """For each shape with limited groups: the group count, and the reserved group count."""

    @property
    def shared_count(self) -> int:
        """The workers that non-critical tiers may use: at least half of all workers."""
        return self.worker_count - min(self.reserved_count, self.worker_count // 2)


class ScheduleResult(NamedTuple):
    """The jobs to start, and the reason that each other model waits."""

    started_jobs: list[RoundJob]
    """Each job's worker count is capped at the most that its tier can get."""
    wait_reasons: dict[str, str]


def schedule_jobs(
    waiting: Iterable[RoundJob], running: Collection[RoundJob], capacity: WorkerCapacity, now: float
) -> ScheduleResult:
    """Start jobs in order of tier and waiting time.

    The first job that does not fit reserves the time at which it will. A later job starts only if
    it is expected to end by then, or uses workers that the reservation does not need.
    """
    allocator, result = _Allocator(running, capacity, now), ScheduleResult([], {})
    for job in sorted(waiting, key=lambda job: job.since - _TIER_PRIORITY_SECONDS[job.tier]):
        max_workers = capacity.worker_count if job.tier == "critical" else capacity.shared_count
        workers = min(job.worker_count, max(max_workers, 1))
        if reason := allocator.get_wait_reason(job, workers):
            result.wait_reasons[job.model] = reason
        else:
            result.started_jobs.append(
                RoundJob(job.model, job.tier, workers, job.estimated_seconds, now, job.shape)
            )
            allocator.allocate(result.started_jobs[-1])
    return result


@dataclass
class _Reservation:
    """The time at which a blocked job can start, and the workers that are spare then."""

    job: RoundJob
    start_time: float
    spare_count: int
    reason: str


class _Allocator:
    """Tracks used workers and the reservation during one scheduling pass."""

    def __init__(self, running: Iterable[RoundJob], capacity: WorkerCapacity, now: float) -> None:
        self._capacity, self._now = capacity, now
        self._jobs: list[RoundJob] = []
        self._used_count = self._used_noncritical = 0
        self._group_counts: Counter[tuple[Hashable, bool]] = Counter()
        self._reservation: _Reservation | None = None
        for job in running:
            self.allocate(job)

    def allocate(self, job: RoundJob) -> None:
        is_critical = job.tier == "critical"
        self._jobs.append(job)
        self._used_count += job.worker_count
        self._used_noncritical += 0 if is_critical else job.worker_count
        if self._capacity.group_limits:
            self._group_counts[job.shape, is_critical] += 1
        if self._reservation and self._now + job.estimated_seconds > self._reservation.start_time:
            self._reservation.spare_count -= job.worker_count

    def get_wait_reason(self, job: RoundJob, workers: int) -> str | None:
        is_critical, reservation = job.tier == "critical", self._reservation
        if job.shape in self._capacity.group_limits:
            groups, reserved = self._capacity.group_limits[job.shape]
            noncritical_count = self._group_counts[job.shape, False]
            if noncritical_count + self._group_counts[job.shape, True] >= groups:
                return "its worker groups are busy"
            if not is_critical and noncritical_count >= groups - reserved:
                return "the free workers are reserved for the critical tier"
        if workers > self._count_free(is_critical, self._used_count, self._used_noncritical):
            if not reservation or (is_critical and reservation.job.tier != "critical"):
                self._reservation = self._reserve(job, workers)
            if workers <= self._capacity.worker_count - self._used_count:
                return "the free workers are reserved for the critical tier"
            return "too few workers are free"
        if not reservation or (is_critical and reservation.job.tier != "critical"):
            return None
        fits = (
            self._now + job.estimated_seconds <= reservation.start_time
            or workers <= reservation.spare_count
        )
        return None if fits else reservation.reason

    def _count_free(self, is_critical: bool, used: int, used_noncritical: int) -> int:
        free = self._capacity.worker_count - used
        return free if is_critical else min(free, self._capacity.shared_count - used_noncritical)

    def _reserve(self, job: RoundJob, workers: int) -> _Reservation:
        reason = f"the free workers are kept for {job.model}, which needs {workers}"
        used, used_noncritical = self._used_count, self._used_noncritical
        for running_job in sorted(
            self._jobs, key=lambda other: other.since + other.estimated_seconds
        ):
            used -= running_job.worker_count
            used_noncritical -= 0 if running_job.tier == "critical" else running_job.worker_count
            if (
                spare := self._count_free(job.tier == "critical", used, used_noncritical) - workers
            ) >= 0:
                return _Reservation(
                    job, running_job.since + running_job.estimated_seconds, spare, reason
                )
        return _Reservation(job, -math.inf, 0, reason)
