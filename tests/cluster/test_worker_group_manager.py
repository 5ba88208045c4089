"""Request routing and group replacement in `WorkerGroupManager`, with fake groups and nodes."""

import time
from types import SimpleNamespace

import pytest

from cl_runtime.cluster.nodes import NodeInfo, ResourceDemand, sum_resources
from cl_runtime.cluster.rpc.messages import WorkLostError
from cl_runtime.cluster.workers.worker_group_manager import WorkerGroupManager
from cl_runtime.config.sections.workers import WorkersConfig
from cl_runtime.policies.scheduling.capacity_search import AutoscalerStatus
from cl_runtime.policies.scheduling.placement import MARKET, ROLE

CPU = {"CPU": 1}


class FakeGroup:
    def __init__(self, nodes):
        self.nodes, self.node_ids = nodes, [node.id for node in nodes]
        self.is_open, self.is_ready, self.is_retiring, self.has_ended = True, False, False, False
        self.changed_at, self.lost_nodes, self.start_failure = time.monotonic(), set(), None
        self.unsaved_rounds, self.requests, self.idle_seconds = {}, [], 1
        self.thread = SimpleNamespace(is_alive=lambda: self.is_open)

    def submit_request(self, future, request, data):
        if self.is_ready:
            self.requests.append(future)
        return self.is_ready

    def get_idle_seconds(self):
        return self.idle_seconds if all(future.done() for future in self.requests) else 0

    def close(self, cause=None):
        self.is_open, self.is_ready, self.has_ended = False, False, True

    abort = close


class RecordedDemand(ResourceDemand):
    """Creates no placement groups, and is never granted a node."""

    def request(self, resources, selectors):
        self._resources, self.selectors, self._placement_groups = resources, selectors, selectors

    def _list_granted_nodes(self):
        return []


class FakeCluster:
    def __init__(self, nodes, **config):
        self.manager, self.live_nodes = (
            WorkerGroupManager(WorkersConfig(**config), lambda: None),
            {},
        )
        self.manager.provisioner.demand, self.status = RecordedDemand(), None
        for name in nodes:
            self.set_node(name)

    @property
    def selectors(self):
        return self.manager.provisioner.demand.selectors

    def set_node(self, name, is_draining=False, market="spot"):
        labels = {ROLE: "train", MARKET: market}
        self.live_nodes[name] = NodeInfo(name, ("", 0), labels, CPU, CPU, is_draining)

    def get_capacity(self, resources, without):
        retained = [
            node for g in self.manager.active_groups if g not in without for node in g.node_ids
        ]
        return [
            m.to_placement_node(resources, sum_resources([], CPU), sum_resources(retained, CPU))
            for m in self.live_nodes.values()
        ]

    def reconcile(self, is_ready=True):
        """Reconcile once. Returns the group that was started, if any."""
        self.manager.reconcile_groups(self.live_nodes)
        group = None
        if nodes := self.manager.select_group_nodes(self.get_capacity, False, lambda: self.status):
            self.manager.groups.append(
                group := FakeGroup([self.live_nodes[node.id] for node in nodes])
            )
            group.is_ready = is_ready
        self.manager.request_nodes(self.get_capacity(CPU, []), lambda: self.status)
        return group

    def submit_request(self, number, data="rows"):
        config, plan = SimpleNamespace(store="s", name="m"), SimpleNamespace(number=number)
        return self.manager.submit_request(
            SimpleNamespace(config=config, plan=plan, attempt="a"), data
        )


def test_a_drained_group_keeps_its_model_until_it_is_saved():
    cluster = FakeCluster("ab", count=2)
    old = cluster.reconcile()
    cluster.submit_request(1).set_result(None)
    cluster.set_node("a", is_draining=True)
    new = cluster.reconcile()
    assert (old.is_retiring, old.is_open, new.node_ids, len(cluster.selectors)) == (
        True,
        True,
        ["b"],
        1,
    )
    cluster.submit_request(2).set_result(None)
    saving = cluster.submit_request(2, None)
    cluster.reconcile()
    assert (len(old.requests), old.is_open) == (3, True)
    saving.set_result("checkpoint")
    cluster.reconcile()
    assert (cluster.submit_request(3), old.is_open) == (*new.requests, False)


def test_group_shrinks_after_node_loss_and_grows_back():
    cluster = FakeCluster("abc", count=3)
    full = cluster.reconcile()
    del cluster.live_nodes["a"], cluster.live_nodes["b"]
    small = cluster.reconcile()
    assert (full.is_open, small.node_ids, len(cluster.selectors)) == (False, ["c"], 2)
    cluster.set_node("d")
    assert not cluster.reconcile()
    cluster.set_node("e")
    assert (cluster.reconcile().node_ids, small.is_retiring, cluster.selectors) == (
        ["c", "d", "e"],
        True,
        [],
    )


def test_rounds_wait_while_nodes_are_requested_from_zero():
    cluster = FakeCluster("", count=2, on_demand_after=0)
    pending = cluster.submit_request(1)
    assert (cluster.reconcile(), cluster.selectors) == (None, [{MARKET: "on-demand"}] * 2)
    cluster.set_node("a")
    group = cluster.reconcile()
    cluster.reconcile()
    assert group.requests == [pending]


def test_a_group_on_on_demand_nodes_returns_to_spot_nodes():
    cluster = FakeCluster("a", count=2)
    cluster.set_node("b", market="on-demand")
    mixed_group = cluster.reconcile()
    assert (cluster.reconcile(), cluster.selectors) == (
        None,
        [{ROLE: "train", MARKET: "!on-demand"}],
    )
    cluster.set_node("c")
    assert (cluster.reconcile().node_ids, mixed_group.is_retiring, cluster.selectors) == (
        ["a", "c"],
        True,
        [],
    )


def test_a_standby_group_returns_to_spot_nodes():
    cluster = FakeCluster("a", standby=True)
    cluster.set_node("b", market="on-demand")
    first_group, standby_group = cluster.reconcile(), cluster.reconcile()
    cluster.set_node("c")
    assert cluster.reconcile().node_ids == ["c"]
    assert (first_group.is_retiring, standby_group.is_retiring) == (False, True)


def test_the_on_demand_market_never_moves_to_spot_nodes():
    cluster = FakeCluster("a", market="on-demand")
    cluster.set_node("b", market="on-demand")
    assert (cluster.reconcile().node_ids, cluster.reconcile(), cluster.selectors) == (
        ["b"],
        None,
        [],
    )


def test_auto_device_takes_cpus_only_once_no_gpu_type_is_feasible():
    cluster = FakeCluster("a")
    cluster.status = AutoscalerStatus()
    assert (cluster.reconcile(), cluster.reconcile(), cluster.manager.resources) == (
        None,
        None,
        {"CPU": 1, "GPU": 1},
    )
    for market in ("!on-demand", "on-demand"):
        assert cluster.selectors == [{ROLE: "train", MARKET: market}]
        cluster.status = AutoscalerStatus(
            infeasible_requests=[(cluster.manager.resources, *cluster.selectors)]
        )
        assert cluster.reconcile() is None
    assert (cluster.reconcile().node_ids, cluster.manager.resources) == (["a"], CPU)


def test_the_standby_takes_over_at_once():
    cluster = FakeCluster("ab", standby=True)
    first, standby = cluster.reconcile(), cluster.reconcile()
    assert (first.node_ids, standby.node_ids, cluster.reconcile()) == (["a"], ["b"], None)
    assert [cluster.submit_request(1)] == first.requests
    first.is_ready = False
    assert [cluster.submit_request(1)] == standby.requests


def test_start_failure_is_reported_and_retried_only_on_a_new_request():
    cluster = FakeCluster("a")
    group, pending = cluster.reconcile(is_ready=False), cluster.submit_request(1)
    group.close()
    group.start_failure = WorkLostError("no module named torch")
    assert not cluster.reconcile()
    with pytest.raises(WorkLostError, match="no module"):
        pending.result(0)
    cluster.submit_request(1)
    assert cluster.reconcile()
