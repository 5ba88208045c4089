"""The `cost` commands. They read ledgers, and need neither Ray nor a running controller."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import BaseModel, computed_field

from cl_runtime.commands.fleet import open_model_stores
from cl_runtime.config.fleet import FLEET_FILE, FleetConfig, Prices
from cl_runtime.config.load import ConfigLike, load_section, read_yaml
from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError
from cl_runtime.policies.scheduling import cost
from cl_runtime.policies.scheduling.usage import Usage, format_month
from cl_runtime.store.blobs.request_log import read_request_counts
from cl_runtime.store.model_store import ModelStore

_GROWTH_FACTORS = (1, 2, 5, 10)


class CostBreakdown(BaseModel):
    """Usage and cost for one month. Hours are worker-hours; `trained` includes `rejected`."""

    trained_hours: float = 0
    rejected_hours: float = 0
    lost_hours: float = 0
    idle_hours: float = 0
    unpriced_hours: float = 0
    """Hours on machine types without a price, which the costs exclude."""
    storage_gb: float = 0
    s3_requests: int = 0
    s3_reads: int = 0
    s3_writes: int = 0
    """PUT, POST and LIST. The rest of `s3_requests` are deletions, which are free."""
    trained_cost: float = 0
    rejected_cost: float = 0
    lost_cost: float = 0
    idle_cost: float = 0
    storage_cost: float = 0
    """For a whole month at the current size."""
    request_cost: float = 0
    interruptions: int = 0
    promotions: int = 0
    points: float = 0
    """The total loss reduction from promotions, in hundredths."""

    @computed_field
    def total(self) -> float:
        compute_cost = self.trained_cost + self.lost_cost + self.idle_cost
        return compute_cost + self.storage_cost + self.request_cost

    @computed_field
    def per_promotion(self) -> float | None:
        return self.total / self.promotions if self.promotions else None  # type: ignore[operator]

    @computed_field
    def per_point(self) -> float | None:
        return self.total / self.points if self.points > 0 else None  # type: ignore[operator]

    def __add__(self, other: "CostBreakdown") -> "CostBreakdown":
        return CostBreakdown(**{name: amount + getattr(other, name) for name, amount in self})


class CostReport(BaseModel):
    """One month's costs, grouped by model, owner and tier."""

    month: str
    models: dict[str, CostBreakdown]
    owners: dict[str, CostBreakdown]
    tiers: dict[str, CostBreakdown]
    total: CostBreakdown


class CapacityPlan(BaseModel):
    """The workers that a workload needs at each growth factor."""

    workload: cost.Workload
    sizes: list[cost.FleetSize]
    cpus_would_do: bool | None
    """Whether CPUs cost no more than GPUs. None unless both have a speed and a price."""


def build_cost_report(*configs: ConfigLike, of_month: str | None = None) -> CostReport:
    """Report the costs of `of_month`, such as 2027-01. The default is the current month."""
    try:
        report_month = time.strftime(
            "%Y-%m", time.strptime(of_month or format_month(time.time()), "%Y-%m")
        )
    except ValueError:
        raise ConfigError(f"{of_month!r} is not a month such as 2027-01") from None
    fleet, model_stores = open_model_stores(configs)
    breakdowns = [
        (store.config, _compute_breakdown(store, report_month, fleet.prices))
        for store in model_stores
    ]

    def group_by(key: Callable[[ModelConfig], str]) -> dict[str, CostBreakdown]:
        sums: dict[str, CostBreakdown] = defaultdict(CostBreakdown)
        for config, breakdown in breakdowns:
            sums[key(config)] += breakdown
        return dict(sorted(sums.items()))

    return CostReport(
        month=report_month,
        models=group_by(lambda config: config.name),
        owners=group_by(lambda config: config.budget.owner),
        tiers=group_by(lambda config: config.budget.tier),
        total=sum((breakdown for _, breakdown in breakdowns), CostBreakdown()),
    )


def compare_markets(file: str | Path) -> cost.CostComparison:
    """Compare spot and on-demand costs, for a case file or for a configured model's history."""
    if not _is_config(file):
        return cost.compare_markets(load_section(cost.CostScenario, file))
    fleet, (store, *_) = open_model_stores([file])
    account = store.ledger.state.account
    if not account.compute_total().trained:
        raise ConfigError(f"{store.name} has not trained yet, so it has no history to compare")
    if not (case := cost.build_scenario(account, fleet.prices, _get_storage_gb(store))):
        raise ConfigError(
            f"set prices.{account.machine_kind.split()[0]} in {FLEET_FILE}, beside {file}"
        )
    return cost.compare_markets(case)


def plan_capacity(*files: str | Path) -> CapacityPlan:
    """Estimate the capacity needed as load grows, from a workload file or models' ledgers."""
    if len(files) == 1 and not Path(files[0]).is_dir() and not _is_config(files[0]):
        workload, fleet_path = (
            load_section(cost.Workload, files[0]),
            Path(files[0]).with_name(FLEET_FILE),
        )
        fleet = load_section(FleetConfig, fleet_path) if fleet_path.exists() else FleetConfig()
    else:
        fleet, model_stores = open_model_stores(files)
        workload = _measure_workload(model_stores)
    sizes = [
        size
        for growth in _GROWTH_FACTORS
        for device in ("cpu", "gpu")
        if (
            size := cost.estimate_fleet_size(
                workload, device, growth, fleet.utilisation, fleet.prices
            )
        )
    ]
    if not sizes:
        raise ConfigError("give cpu_rows_per_second, gpu_rows_per_second or both")
    costs = {s.device: s.monthly_cost for s in sizes[::-1] if s.monthly_cost is not None}
    cpus_suffice = costs["cpu"] <= costs["gpu"] if len(costs) == 2 else None
    return CapacityPlan(workload=workload, sizes=sizes, cpus_would_do=cpus_suffice)


def _is_config(file: str | Path) -> bool:
    if "#" in Path(file).name and not Path(file).exists():
        return True
    content = read_yaml(Path(file))
    return isinstance(content, dict) and bool({"name", "data", "label"} & content.keys())


def _compute_breakdown(store: ModelStore, of_month: str, prices: Prices) -> CostBreakdown:
    size, requests = _get_storage_gb(store), read_request_counts(store.blobs, of_month)
    breakdown = CostBreakdown(
        storage_gb=size,
        storage_cost=size * prices.storage_per_gb_month,
        s3_requests=requests.total,
        s3_reads=requests.reads,
        s3_writes=requests.writes,
        request_cost=prices.get_request_cost(requests.reads, requests.writes),
    )
    for kind, usage in store.ledger.state.account.months.get(of_month, {}).items():
        rate = prices.get_hourly_rate(kind)
        hours = {
            category: getattr(usage, category) / 3600
            for category in ("trained", "rejected", "lost", "idle")
        }
        breakdown += CostBreakdown(
            **{f"{category}_hours": amount for category, amount in hours.items()},
            **{f"{category}_cost": amount * (rate or 0) for category, amount in hours.items()},
            unpriced_hours=sum(hours.values()) - hours["rejected"] if rate is None else 0,
            interruptions=usage.interruptions,
            promotions=usage.promotions,
            points=100 * usage.gain,
        )
    return breakdown


def _get_storage_gb(store: ModelStore) -> float:
    return sum(store.blobs.list_sizes("").values()) / 1e9


def _measure_workload(model_stores: Sequence[ModelStore]) -> cost.Workload:
    """Measure rows per day over at least an hour, excluding the first fit."""
    devices: dict[str, Usage] = defaultdict(Usage)
    rows_per_day = bytes_per_day = 0.0
    for store in (store for store in model_stores if store.ledger.state.committed_at):
        state = store.ledger.state
        for kinds in state.account.months.values():
            for kind, usage in kinds.items():
                devices[kind.split()[0]] += usage
        seconds = max((state.committed_at or 0) - store.ledger.read_entry(1).time, 3600)
        rows_per_day += (rows := state.rows["stream"].read * 86_400 / seconds)
        bytes_per_day += rows * _estimate_row_bytes(store.config)
    if not rows_per_day:
        raise ConfigError("no rows of a stream are committed yet: give a workload file instead")
    speeds = {f"{d}_rows_per_second": u.rows / u.trained for d, u in devices.items() if u.trained}
    return cost.Workload(
        models=len(model_stores),
        rows_per_day=rows_per_day / len(model_stores),
        row_bytes=bytes_per_day / rows_per_day,
        storage_gb=sum(map(_get_storage_gb, model_stores)) / len(model_stores),
        **{name: speed for name, speed in speeds.items() if speed},
    )


def _estimate_row_bytes(config: ModelConfig) -> int:
    """Assume eight bytes per value."""
    return 8 * (1 + len(config.features.columns) + sum(config.features.vectors.values()))
