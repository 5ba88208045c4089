"""The admission queue. Its caller, live or simulated, supplies the time and starts the rounds."""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Literal

from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.sections.budget import BudgetConfig
from cl_runtime.policies.scheduling import limits
from cl_runtime.policies.scheduling.limits import BudgetUsage
from cl_runtime.policies.scheduling.scheduler import RoundJob, WorkerCapacity, schedule_jobs
from cl_runtime.policies.scheduling.usage import format_month

RetrainCause = Literal["schedule", "drift"]

_DELAY_WINDOW = 600.0
_DURATION_MARGIN = 2.0
"""Budgets assume that a running round takes up to this multiple of its estimated duration."""
_PLANNING_SECONDS = 30.0
"""How long a permitted retrain counts as load before its first round is submitted."""


@dataclass
class QueueMember:
    """A model's budget, worker demand and blocking state in the queue."""

    budget: BudgetConfig
    workers: int
    shape: Hashable = None
    used_hours: float = 0
    """Worker-hours used this month."""
    frozen: str | None = None
    paused: str | None = None
    retrain_requested_at: dict[RetrainCause, float] = field(default_factory=dict)
    """When each deferred retrain was first requested."""


class AdmissionQueue:
    """Holds at most one round per model. It is not thread-safe."""

    def __init__(self, fleet: FleetConfig, now: float) -> None:
        self.fleet, self.capacity = fleet, WorkerCapacity(0)
        self.members: dict[str, QueueMember] = {}
        self.waiting: dict[str, RoundJob] = {}
        """Jobs that wait for workers."""
        self.blocked: dict[str, RoundJob] = {}
        """Jobs that a freeze, a budget or a pause blocks, until `refresh_blocked_jobs`."""
        self.running: dict[str, RoundJob] = {}
        self._wait_reasons: dict[str, str] = {}
        self._month = format_month(now)
        self._owner_hours: dict[str, float] = defaultdict(float)
        self._owner_reservations: dict[str, dict[str, float]] = defaultdict(dict)
        self._delays: deque[tuple[float, float]] = deque(maxlen=10_000)
        self._drift_retrain_times: deque[float] = deque()
        self._permitted_at: dict[str, float] = {}
        self._load: int | None = None

    def register_model(self, model: str, member: QueueMember) -> None:
        """Add or replace a member. None is ever removed, so its owner stays charged for it."""
        if old := self.members.get(model):
            self._owner_hours[old.budget.owner] -= old.used_hours
        self.members[model] = member
        self._owner_hours[member.budget.owner] += member.used_hours

    def submit(self, model: str, seconds: float, now: float) -> None:
        member = self.members[model]
        self.withdraw(model)
        job = RoundJob(model, member.budget.tier, member.workers, seconds, now, member.shape)
        (self.blocked if self.get_block_reason(model) else self.waiting)[model] = job

    def withdraw(self, model: str) -> None:
        for jobs in (self.waiting, self.blocked, self._permitted_at):
            jobs.pop(model, None)
        self._load = None

    def start_jobs(self, now: float) -> list[RoundJob]:
        """The rounds to start now. Call `finish` as each ends."""
        started: list[RoundJob] = []
        should_repeat = True
        while should_repeat and self.waiting:
            # A model's abandoned round must finish before its next one starts.
            ready = (job for job in self.waiting.values() if job.model not in self.running)
            result = schedule_jobs(ready, self.running.values(), self.capacity, now)
            self._wait_reasons, self._load, should_repeat = result.wait_reasons, None, False
            for job in result.started_jobs:
                submitted = self.waiting.pop(job.model)
                if self.get_block_reason(job.model):
                    self.blocked[job.model], should_repeat = submitted, True
                    continue
                self.running[job.model] = job
                reservations = self._owner_reservations[self.members[job.model].budget.owner]
                reservations[job.model] = (
                    _DURATION_MARGIN * job.estimated_seconds * job.worker_count / 3600
                )
                self._delays.append((now, now - submitted.since))
                started.append(job)
        return started

    def finish(self, model: str, worker_seconds: float) -> None:
        member = self.members[model]
        del self.running[model]
        self._load = None
        for reservations in self._owner_reservations.values():
            reservations.pop(model, None)
        member.used_hours += worker_seconds / 3600
        self._owner_hours[member.budget.owner] += worker_seconds / 3600

    def refresh_blocked_jobs(self, now: float) -> None:
        """Reset usage in a new month, and block or unblock jobs. Blocked time is not start
        delay."""
        if format_month(now) != self._month:
            self._month = format_month(now)
            self._owner_hours.clear()
            for member in self.members.values():
                member.used_hours = 0
        for model in [model for model in self.waiting if self.get_block_reason(model)]:
            self.blocked[model] = self.waiting.pop(model)
        for model in [model for model in self.blocked if not self.get_block_reason(model)]:
            self.waiting[model] = replace(self.blocked.pop(model), since=now)
        self._permitted_at = {
            m: t for m, t in self._permitted_at.items() if now < t + _PLANNING_SECONDS
        }
        self._load = None

    def request_retrain(self, model: str, cause: RetrainCause, now: float) -> str | None:
        """Why a retrain may not be planned yet. A result of None counts it as started."""
        member = self.members[model]
        reason = self.get_block_reason(model)
        if member.budget.tier == "critical" or len(self.members) == 1:
            return reason
        if not reason and cause == "drift":
            reason = limits.check_drift_retrain_limit(
                _count_since(self._drift_retrain_times, now - 3600), self.fleet
            )
        if not reason:
            waited = now - member.retrain_requested_at.setdefault(cause, now)
            reason = limits.check_retrain_deferral(model, self.compute_load(), waited, self.fleet)
        if reason:
            return reason
        member.retrain_requested_at.clear()
        self._permitted_at[model] = now
        if self._load is not None:
            self._load += member.workers
        if cause == "drift":
            self._drift_retrain_times.append(now)
        return None

    def get_block_reason(self, model: str) -> str | None:
        """The freeze, pause or budget that blocks `model`, if any."""
        member = self.members[model]
        frozen = member.frozen if member.budget.tier != "critical" else None
        return frozen or member.paused or limits.check_budgets(self.list_budget_usage(model))

    def get_wait_reason(self, model: str) -> str | None:
        """Why the round of `model` is waiting, or None if it is not."""
        if model in self.blocked:
            return self.get_block_reason(model)
        return self._wait_reasons.get(model) if model in self.waiting else None

    def list_budget_usage(self, model: str) -> list[BudgetUsage]:
        member, usages = self.members[model], []
        if member.budget.gpu_hours is not None:
            usages.append(BudgetUsage(model, member.used_hours, member.budget.gpu_hours))
        if (limit := self.fleet.gpu_hours.get(owner := member.budget.owner)) is not None:
            reserved_hours = sum(self._owner_reservations[owner].values())
            usages.append(
                BudgetUsage(f"the owner {owner}", self._owner_hours[owner], limit, reserved_hours)
            )
        return usages

    def compute_load(self) -> float:
        """The fraction of workers that is in use, requested, or about to be requested."""
        if self._load is None:
            jobs = (*self.running.values(), *self.waiting.values())
            self._load = sum(job.worker_count for job in jobs)
            self._load += sum(self.members[model].workers for model in self._permitted_at)
        return self._load / max(self.capacity.worker_count, 1)

    def compute_start_delay(self, now: float) -> float:
        """The 95th percentile, over recent starts and the rounds that still wait for workers."""
        while self._delays and self._delays[0][0] < now - _DELAY_WINDOW:
            self._delays.popleft()
        waits = [now - job.since for job in self.waiting.values()]
        delays = sorted([delay for _, delay in self._delays] + waits)
        return delays[int(0.95 * len(delays))] if delays else 0

    def list_unmet_demand(self, now: float) -> list[RoundJob]:
        """The jobs to request from the autoscaler, oldest first, once `start_delay` is exceeded."""
        if self.compute_start_delay(now) <= self.fleet.start_delay:
            return []
        return sorted(self.waiting.values(), key=lambda job: job.since)


def _count_since(times: deque[float], start: float) -> int:
    """Remove the `times` up to `start`, and count the rest."""
    while times and times[0] <= start:
        times.popleft()
    return len(times)
