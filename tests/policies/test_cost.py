import pytest

from cl_runtime.config.fleet import Prices
from cl_runtime.policies.promotion.records import Decision
from cl_runtime.policies.scheduling.cost import (
    CostScenario,
    Workload,
    choose_market,
    compare_markets,
    estimate_fleet_size,
)
from cl_runtime.policies.scheduling.usage import Usage, UsageAccount

PRICES = Prices(gpu={"on_demand": 4, "spot": 2}, cpu={"on_demand": 0.1})
CASE = CostScenario(
    compute_hours=50,
    on_demand_per_hour=4,
    spot_per_hour=1,
    interruptions=2,
    lost_hours_per_interruption=3,
    restart_hours_per_interruption=1,
    wait_hours=2,
    engineer_per_hour=20,
    storage_gb=100,
    storage_per_gb_month=0.1,
    egress_gb=10,
    egress_per_gb=0.5,
)


def test_the_totals_meet_at_the_break_even_rate():
    result = compare_markets(CASE)
    assert (result.on_demand.total, result.spot.total, result.cheaper) == (215, 153, "spot")
    even = compare_markets(
        CASE.model_copy(update={"interruptions": 50 * result.break_even_per_hour})
    )
    assert even.spot.total == pytest.approx(even.on_demand.total)


@pytest.mark.parametrize(("lost", "market"), [(1, "spot"), (15, "on-demand")])
def test_market_choice_depends_on_lost_spot_time(lost, market):
    usage = Usage(trained=36_000, lost=3600 * lost, interruptions=5)
    assert (
        choose_market(UsageAccount(machine_kind="gpu spot").add_usage(usage, "gpu spot", 0), PRICES)
        == market
    )
    assert choose_market(UsageAccount(), PRICES) == "spot"


def test_a_superseded_challenger_passes_its_cost_on():
    def record_decisions(account, **outcomes):
        decisions = [
            Decision(outcome=k, version=v, champion=1, reason="") for k, v in outcomes.items()
        ]
        return account.record_decisions(decisions, 0)

    account = UsageAccount()
    for version in (2, None, 3, 4):
        account = account.record_commit({"train_seconds": 5, "workers": 2}, 0, version, 0)
        account = record_decisions(account, superseded=2) if version == 3 else account
    total = record_decisions(account, lost=3, promoted=4).compute_total()
    assert (total.trained, total.rejected, total.promotions) == (40, 30, 1)


def test_fleet_size_includes_growth_and_utilization():
    load = Workload(models=100, rows_per_day=8.64e6, row_bytes=40_000, gpu_rows_per_second=1000)
    result = estimate_fleet_size(load, "gpu", growth=3, utilization=0.75, prices=PRICES)
    assert (result.workers, result.read_mb_per_second, result.monthly_cost) == (40, 1600, 116_800)
    assert estimate_fleet_size(load, "cpu", 1, 0.75, PRICES) is None
