"""The total cost of spot and of on-demand machines, and the size of a fleet."""

import math

from pydantic import BaseModel, NonNegativeFloat, PositiveFloat

from cl_runtime.config.base import ConfigSection
from cl_runtime.config.fleet import Prices
from cl_runtime.policies.scheduling.usage import Usage, UsageAccount

MONTH_HOURS = 730
_MIN_OBSERVED_HOURS = 1.0


class CostScenario(ConfigSection):
    """The hours, prices and interruptions of one workload."""

    compute_hours: PositiveFloat
    on_demand_per_hour: NonNegativeFloat
    spot_per_hour: NonNegativeFloat
    interruptions: NonNegativeFloat = 0
    lost_hours_per_interruption: NonNegativeFloat = 0
    restart_hours_per_interruption: NonNegativeFloat = 0
    """Billed as machine time and as an engineer's time."""
    wait_hours: NonNegativeFloat = 0
    """The time that an engineer waits for spot capacity."""
    engineer_per_hour: NonNegativeFloat = 0
    storage_gb: NonNegativeFloat = 0
    storage_per_gb_month: NonNegativeFloat = 0
    egress_gb: NonNegativeFloat = 0
    egress_per_gb: NonNegativeFloat = 0


class MarketCost(BaseModel):
    """The cost of a scenario in one market, by item."""

    compute: float
    interruptions: float = 0
    """The cost of machine time that is lost, or spent restarting."""
    engineer: float = 0
    storage: float
    egress: float
    total: float

    @classmethod
    def from_items(cls, **items: float) -> "MarketCost":
        items["total"] = sum(items.values())
        return cls(**{name: round(amount, 2) for name, amount in items.items()})


class CostComparison(BaseModel):
    """A scenario's cost in both markets."""

    on_demand: MarketCost
    spot: MarketCost
    cheaper: str
    interruptions_per_hour: float
    break_even_per_hour: float | None
    """The interruptions per compute hour up to which spot is cheaper. None if they cost nothing."""
    break_even_without_wait: float | None
    """The same rate with `wait_hours` of 0."""


def compare_markets(scenario: CostScenario) -> CostComparison:
    restart_hours, hours = scenario.restart_hours_per_interruption, scenario.compute_hours
    machine_cost = (scenario.lost_hours_per_interruption + restart_hours) * scenario.spot_per_hour
    interruption_cost = machine_cost + restart_hours * scenario.engineer_per_hour
    wait_cost = scenario.wait_hours * scenario.engineer_per_hour
    saving = hours * (scenario.on_demand_per_hour - scenario.spot_per_hour)
    common_costs = {
        "storage": scenario.storage_gb * scenario.storage_per_gb_month,
        "egress": scenario.egress_gb * scenario.egress_per_gb,
    }
    return CostComparison(
        on_demand=MarketCost.from_items(
            compute=hours * scenario.on_demand_per_hour, **common_costs
        ),
        spot=MarketCost.from_items(
            compute=hours * scenario.spot_per_hour,
            interruptions=scenario.interruptions * machine_cost,
            engineer=scenario.interruptions * restart_hours * scenario.engineer_per_hour
            + wait_cost,
            **common_costs,
        ),
        cheaper="spot"
        if scenario.interruptions * interruption_cost + wait_cost < saving
        else "on-demand",
        interruptions_per_hour=scenario.interruptions / hours,
        break_even_per_hour=max(saving - wait_cost, 0) / interruption_cost / hours
        if interruption_cost
        else None,
        break_even_without_wait=max(saving, 0) / interruption_cost / hours
        if interruption_cost
        else None,
    )


def build_scenario(
    account: UsageAccount, prices: Prices, storage_gb: float = 0
) -> CostScenario | None:
    """The scenario of a model's recorded usage, at the interruption rate of its spot nodes."""
    total, device = account.compute_total(), account.machine_kind.split()[0]
    rates = [prices.get_hourly_rate(f"{device} {market}") for market in ("on-demand", "spot")]
    if rates[0] is None or rates[1] is None or not total.trained:
        return None
    spot = sum((kinds.get(f"{device} spot", Usage()) for kinds in account.months.values()), Usage())
    observed = spot if spot.trained else total
    interruption_count = max(observed.interruptions, 1)
    return CostScenario(
        compute_hours=(total.trained + total.idle) / 3600,
        on_demand_per_hour=rates[0],
        spot_per_hour=rates[1],
        interruptions=observed.interruptions * total.trained / observed.trained,
        lost_hours_per_interruption=observed.lost / interruption_count / 3600,
        restart_hours_per_interruption=observed.restarting / interruption_count / 3600,
        engineer_per_hour=prices.engineer_per_hour,
        storage_gb=storage_gb,
        storage_per_gb_month=prices.storage_per_gb_month,
    )


def choose_market(account: UsageAccount, prices: Prices) -> str:
    """The cheaper market, or spot until prices and `_MIN_OBSERVED_HOURS` of usage are known."""
    scenario = build_scenario(account, prices)
    return (
        compare_markets(scenario).cheaper
        if scenario and scenario.compute_hours >= _MIN_OBSERVED_HOURS
        else "spot"
    )


class Workload(ConfigSection):
    """A typical model's data volume, and the throughput of one worker and of one read."""

    models: PositiveFloat
    rows_per_day: PositiveFloat
    row_bytes: PositiveFloat
    cpu_rows_per_second: PositiveFloat | None = None
    gpu_rows_per_second: PositiveFloat | None = None
    read_mb_per_second: PositiveFloat = 80
    storage_gb: NonNegativeFloat = 0


class FleetSize(BaseModel):
    """The workers, read bandwidth and monthly cost that a workload needs."""

    models: int
    device: str
    workers: int
    read_mb_per_second: float
    """With every worker busy."""
    parallel_reads: int
    monthly_cost: float | None


def estimate_fleet_size(
    workload: Workload, device: str, growth: float, utilization: float, prices: Prices
) -> FleetSize | None:
    """Size a fleet of on-demand `device` workers for `growth` times the workload's models."""
    rows_per_second = (
        workload.gpu_rows_per_second if device == "gpu" else workload.cpu_rows_per_second
    )
    if rows_per_second is None:
        return None
    models = math.ceil(workload.models * growth)
    workers = math.ceil(models * workload.rows_per_day / 86_400 / rows_per_second / utilization)
    bandwidth = workers * rows_per_second * workload.row_bytes / 1e6
    rate = prices.get_hourly_rate(f"{device} on-demand")
    storage = models * workload.storage_gb * prices.storage_per_gb_month
    return FleetSize(
        models=models,
        device=device,
        workers=workers,
        read_mb_per_second=round(bandwidth, 2),
        parallel_reads=max(math.ceil(bandwidth / workload.read_mb_per_second), workers),
        monthly_cost=None if rate is None else round(workers * MONTH_HOURS * rate + storage, 2),
    )
