from concurrent.futures import Future

import pytest

from cl_runtime.cluster.rpc.messages import (
    TrainRequest,
    TrainResult,
    WorkerAllocation,
    WorkLostError,
)
from cl_runtime.config.fleet import FleetConfig
from cl_runtime.controller.fleet.admission import Admission
from cl_runtime.data.spans import Span
from cl_runtime.errors import UnavailableError
from cl_runtime.policies.planning.plans import UpdatePlan
from cl_runtime.store.ledger.entries import RowCounts
from tests.support.inline import InlinePool
from tests.support.ledgers import make_config


class AdmissionHarness(InlinePool):
    """`Admission` over fake workers, whose rounds finish on `finish_round`."""

    def __init__(self, tiers, **fleet):
        super().__init__()
        self.now, self.running, self.reads, self.rounds = 1e9, {}, [], 0
        self.admission = Admission(self, FleetConfig(**fleet), lambda: self.now)
        self.configs = {n: make_config("/store", name=n, budget={"tier": tiers[n]}) for n in tiers}
        for config in self.configs.values():
            self.warm_up(config)
            self.admission.add_model(config, 0)
        self.advance_clock(0, 0)

    def get_allocation(self, section):
        return WorkerAllocation(1, gpu=True) if section in self.active_sections else None

    def read(self, config, plan):
        self.reads.append((config.workers.lane, future := Future()))
        return future

    def train(self, order, data):
        self.running[order.config.name] = order, (future := Future())
        return future

    def advance_clock(self, *steps):
        for seconds in steps:
            self.now += seconds
            self.admission.rebalance()

    def submit_round(self, name):
        self.rounds += 1
        spans = (Span(partition="p", start=0, stop=10),)
        plan = UpdatePlan(number=self.rounds, source="stream", spans=spans, seed=0, trigger="")
        return self.admission.train(
            TrainRequest(self.configs[name], plan, "a", 0, None, {}), "rows"
        )

    def finish_round(self, name, seconds=1, **machine):
        self.now += seconds
        order, future = self.running.pop(name)
        future.set_result(
            TrainResult(
                order.plan, RowCounts(), None, None, 0.1, seconds, None, worker_metrics=machine
            )
        )

    def get_group_indices(self):
        return {name: order.config.workers.lane for name, (order, _) in self.running.items()}


def test_critical_tier_has_a_reserved_worker_group():
    harness = AdmissionHarness({"a": "standard", "b": "batch", "c": "critical"})
    for name in "abc":
        harness.submit_round(name)
    assert harness.get_group_indices() == {"a": 0, "c": 1}
    harness.finish_round("c")
    assert "reserved for the critical tier" in harness.admission.get_status("b").waiting


def test_critical_tier_runs_next_without_a_reserved_group():
    harness = AdmissionHarness(
        {"a": "standard", "b": "standard", "c": "critical"}, reserved_groups=0
    )
    for name in "abc":
        harness.submit_round(name)
    assert harness.admission.get_status("c").queue_depth == 2
    harness.finish_round("a")
    assert harness.get_group_indices() == {"c": 0}


def test_hung_round_adds_worker_groups_up_to_the_limit():
    harness = AdmissionHarness(dict.fromkeys("abc", "standard"))
    for name in "abc":
        harness.submit_round(name)
    harness.advance_clock(30, 0)
    assert harness.get_group_indices() == {"a": 0}
    harness.advance_clock(31, 0, 600, 0)
    assert harness.get_group_indices() == {"a": 0, "b": 1}
    assert harness.admission.get_status("c").p95_start_delay == 661


def test_freeze_commits_trained_rounds_and_exempts_the_critical_tier():
    harness = AdmissionHarness({"a": "standard", "c": "critical"})
    result = harness.submit_round("a")
    for name in "ac":
        harness.admission.set_suspension(name, "frozen by ann", None)
    harness.finish_round("a")
    assert result.result().is_group_retiring
    for name in "ac":
        harness.submit_round(name)
    assert (
        list(harness.running) == ["c"]
        and harness.admission.get_status("a").waiting == "frozen by ann"
    )


def test_lost_work_and_idle_time_are_counted():
    harness = AdmissionHarness({"a": "standard"})
    harness.advance_clock(7)
    harness.submit_round("a")
    harness.finish_round("a", 10)
    result = harness.submit_round("a")
    harness.now += 5
    harness.running["a"][1].set_exception(WorkLostError("a node was lost", crash=False))
    with pytest.raises(WorkLostError, match="a node was lost"):
        result.result()
    harness.now += 20
    harness.submit_round("a")
    harness.finish_round("a")
    usage = harness.admission.pop_unrecorded_usage("a", 3600)
    assert (usage.lost, usage.interruptions, usage.restarting, usage.idle) == (15, 1, 20, 7)


def test_repeated_low_gpu_utilization_is_a_violation():
    harness = AdmissionHarness({"a": "standard"})
    harness.submit_round("a")
    for _ in range(3):
        assert not harness.admission.pop_utilization_violation("a")
        plan = harness.running["a"][0].plan.model_copy(update={"number": harness.rounds + 1})
        harness.admission.read(harness.configs["a"], plan)
        harness.finish_round("a", 600, device_use=0.3)
        assert "30% busy" in harness.admission.get_status("a").flags[0]
        harness.submit_round("a")
    assert "3 times in a row" in harness.admission.pop_utilization_violation("a")


def test_model_uses_an_isolated_reader_after_a_failed_read():
    harness = AdmissionHarness({"a": "standard"})
    harness.submit_round("a")
    order = harness.running["a"][0]
    harness.admission.read(order.config, order.plan)
    harness.reads[0][1].set_exception(UnavailableError("the broker is down"))
    harness.admission.read(order.config, order.plan)
    assert harness.reads[0][0] != harness.reads[1][0]
