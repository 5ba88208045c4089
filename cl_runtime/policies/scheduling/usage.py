"""A model's resource usage by month and machine kind. It is part of the ledger's state."""

import time
from collections.abc import Mapping, Sequence

from cl_runtime.policies.promotion.records import Decision
from cl_runtime.storage_format import Record, get_stored_keys

_MONTHS_KEPT = 36
_REJECTED_OUTCOMES = ("lost", "blocked", "expired")


class Usage(Record):
    """The usage of one month and machine kind. Times are in worker-seconds."""

    trained: float = 0
    rejected: float = 0
    """The part of `trained` that was spent on challengers which the gate rejected."""
    lost: float = 0
    """The time spent on rounds that had to be repeated."""
    idle: float = 0
    """This model's share of the idle time of warm workers."""
    interruptions: int = 0
    restarting: float = 0
    """Wall-clock seconds from an interruption until a round trained again."""
    rows: int = 0
    promotions: int = 0
    gain: float = 0
    """The sum of the promotions' loss reductions."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: amount + getattr(other, name) for name, amount in self})


class UsageAccount(Record, alias_generator=get_stored_keys("account")):
    """A model's monthly usage, and the training time of its undecided challengers."""

    months: dict[str, dict[str, Usage]] = {}
    challenger_seconds: dict[int, float] = {}
    """By version: the worker-seconds spent on it, and on the versions that it superseded."""
    machine_kind: str = "cpu on-demand"
    """The kind of the machines that trained the last round."""

    def get_budget_hours(self, now: float) -> float:
        """The worker-hours that count against this month's budget."""
        return (
            sum(u.trained + u.lost for u in self.months.get(format_month(now), {}).values()) / 3600
        )

    def compute_total(self) -> Usage:
        return sum((u for kinds in self.months.values() for u in kinds.values()), Usage())

    def add_usage(self, usage: Usage, kind: str, now: float) -> "UsageAccount":
        kinds = self.months.get(format_month(now), {})
        months = self.months | {format_month(now): kinds | {kind: kinds.get(kind, Usage()) + usage}}
        return self.model_copy(update={"months": dict(sorted(months.items())[-_MONTHS_KEPT:])})

    def record_commit(
        self, metrics: Mapping[str, float], rows: int, version: int | None, now: float
    ) -> "UsageAccount":
        kind = format_machine_kind(bool(metrics.get("gpu")), bool(metrics.get("spot")))
        seconds = metrics.get("train_seconds", 0) * metrics.get("workers", 1)
        seconds_by_version = dict(self.challenger_seconds)
        seconds_by_version[version or 0] = seconds_by_version.pop(0, 0) + seconds
        account = self.add_usage(Usage(trained=seconds, rows=rows), kind, now)
        return account.model_copy(
            update={"challenger_seconds": seconds_by_version, "machine_kind": kind}
        )

    def record_decisions(self, decisions: Sequence[Decision], now: float) -> "UsageAccount":
        if not decisions:
            return self
        seconds_by_version, usage = dict(self.challenger_seconds), Usage()
        for decision in decisions:
            if decision.outcome in _REJECTED_OUTCOMES:
                usage.rejected += seconds_by_version.pop(decision.version, 0)
            elif decision.outcome == "superseded":
                seconds = seconds_by_version.pop(decision.version, 0)
                newest = max(seconds_by_version, default=0)
                seconds_by_version[newest] = seconds_by_version.get(newest, 0) + seconds
            elif decision.outcome == "promoted":
                seconds_by_version.pop(decision.version, 0)
                usage.promotions += decision.champion is not None
                usage.gain += decision.effect or 0
        seconds_by_version = dict(sorted(seconds_by_version.items())[-32:])
        return self.add_usage(usage, self.machine_kind, now).model_copy(
            update={"challenger_seconds": seconds_by_version}
        )


def format_month(now: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(now))


def format_machine_kind(gpu: bool, spot: bool) -> str:
    return f"{'gpu' if gpu else 'cpu'} {'spot' if spot else 'on-demand'}"
