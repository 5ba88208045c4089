"""Limits on training that apply even when workers are free: budgets, caps and staggering."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.sections.budget import BudgetConfig

BUDGET_WARNING_FRACTION = 0.8
DAY = 86_400


@dataclass(frozen=True, slots=True)
class BudgetUsage:
    """This month's GPU-hours of a model or an owner."""

    subject: str
    used_hours: float
    limit_hours: float
    reserved_hours: float = 0
    """The most GPU-hours that its running rounds are expected to add."""

    def __str__(self) -> str:
        used, limit = self.used_hours, self.limit_hours
        return f"{self.subject} has used {used:.3g} of {limit:g} GPU-hours this month"


def check_budgets(usages: Sequence[BudgetUsage]) -> str | None:
    """Why a budget blocks a round. Near a limit rounds run serially, so only one can exceed it."""
    for usage in usages:
        if usage.used_hours >= usage.limit_hours:
            return f"over budget: {usage}"
        if usage.used_hours + usage.reserved_hours >= usage.limit_hours:
            return f"{usage}, and running rounds may take the rest"
    return None


def list_budget_warnings(usages: Sequence[BudgetUsage]) -> list[str]:
    warnings = []
    for usage in usages:
        used, limit = usage.used_hours, usage.limit_hours
        if used >= BUDGET_WARNING_FRACTION * limit:
            tenths = min(int(10 * used / limit), 10) if limit else 10
            warnings.append(
                f"{usage.subject} has used {tenths}0% of {limit:g} GPU-hours this month"
            )
    return warnings


def check_drift_retrain_limit(started_this_hour: int, fleet: FleetConfig) -> str | None:
    """Why `fleet.retrains_per_hour` blocks a retrain. The per-model cap is `triggers.daily_cap`."""
    if started_this_hour < fleet.retrains_per_hour:
        return None
    return f"the fleet has had its {fleet.retrains_per_hour} automatic retrains of this hour"


def check_retrain_deferral(
    model: str, load: float, waited: float, fleet: FleetConfig
) -> str | None:
    """Why a retrain is deferred. `load` is the fraction of workers in use or requested.

    If the load stays high, retrains are released over the second half of `fleet.window`.
    """
    max_wait = fleet.window * (1 + zlib.crc32(model.encode()) / 2**32) / 2
    if load < fleet.utilisation or waited >= max_wait:
        return None
    return f"it is put off while the fleet is over {fleet.utilisation:.0%} busy"


def check_inactivity(budget: BudgetConfig, called_at: float | None, now: float) -> str | None:
    """Why `budget.pause_uncalled` pauses a model. `called_at` is None if it was never served."""
    limit = budget.pause_uncalled
    if called_at is None or limit is None or now - called_at < limit:
        return None
    return f"nobody has called it for {(now - called_at) / DAY:.0f} days; a call resumes training"
