"""The capacity search, against a simulated autoscaler that launches the first matching type."""

from dataclasses import replace
from itertools import groupby

from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.policies.scheduling.capacity_search import (
    NODE_TYPE,
    AutoscalerStatus,
    advance_search,
    build_selectors,
    start_search,
)
from cl_runtime.policies.scheduling.placement import MARKET, ROLE, ZONE, Node

HEAD = Node("head", 0, {ROLE: "head"})
CYCLE_SECONDS = 5
ALL_TYPES = ("spot.a.1", "spot.a.2", "spot.b.1", "on-demand.a.1", "on-demand.b.1")


def matches_selector(node_type, selector):
    market, zone, _ = node_type.split(".")
    labels = {ROLE: "train", MARKET: market, ZONE: zone, NODE_TYPE: node_type}
    return all(
        (labels[key] in constraint.removeprefix("!").removeprefix("in(").rstrip(")").split(","))
        != constraint.startswith("!")
        for key, constraint in selector.items()
    )


def simulate_search(node_types, refused=(), pending=(), zone=None, on_demand_after=300, end=900):
    """Returns the (time, type) of each launch until one is granted, and the last search."""
    status, infeasible_selector, launches = AutoscalerStatus(), None, []
    search = start_search(status, 0)
    for now in range(0, end, CYCLE_SECONDS):
        search = advance_search(search, status, infeasible_selector, on_demand_after, now)
        (selector,) = build_selectors(search, [HEAD], zone, missing_count=1, group_size=1)
        node_type = next((name for name in node_types if matches_selector(name, selector)), None)
        infeasible_selector = None if node_type else selector
        launches += [(now, node_type)] if node_type else []
        if node_type in refused:
            status = replace(status, refusal_times={**status.refusal_times, node_type: now})
        elif node_type and node_type not in pending:
            break
    return launches, search


def list_types(launches):
    return [node_type for node_type, _ in groupby(node_type for _, node_type in launches)]


def test_types_in_the_groups_zone_come_before_other_zones():
    node_types = ("spot.b.1", "spot.a.1", "spot.a.2")
    launches, _ = simulate_search(node_types, refused={"spot.a.1", "spot.a.2"}, zone="a")
    assert list_types(launches) == ["spot.a.1", "spot.a.2", "spot.b.1"]


def test_spot_types_are_retried_with_backoff_until_on_demand_after():
    launches, _ = simulate_search(ALL_TYPES, refused=ALL_TYPES[:3])
    assert [now for now, name in launches if name == "spot.a.1"] == [0, 30, 60, 120, 240]
    assert launches[-1] == (300, "on-demand.a.1")


def test_a_launch_that_stays_pending_times_out_in_each_market():
    launches, _ = simulate_search(ALL_TYPES, pending=ALL_TYPES)
    assert list_types(launches) == ["spot.a.1", "on-demand.a.1", "spot.a.1"]


def test_a_spot_instance_that_is_being_installed_does_not_time_out():
    search = start_search(AutoscalerStatus(), 0)
    assert not advance_search(
        search, AutoscalerStatus(is_installing=True), None, 300, 600
    ).on_demand
    assert advance_search(search, AutoscalerStatus(), None, 300, 600).on_demand


def test_without_spot_types_on_demand_is_requested_at_once():
    assert simulate_search(["on-demand.a.1"])[0] == [(CYCLE_SECONDS, "on-demand.a.1")]


def test_no_matching_type_is_reported_only_if_no_market_has_one():
    assert simulate_search([], end=15)[1].has_no_matching_type
    for end in range(5, 400, 5):
        for fault in ("refused", "pending"):
            _, search = simulate_search(["spot.a.1"], end=end, **{fault: ["spot.a.1"]})
            assert not search.has_no_matching_type


def test_earlier_refusals_and_invalid_label_values_are_not_excluded():
    search = start_search(AutoscalerStatus({"earlier": 1, "again": 1}), 0)
    status = AutoscalerStatus({"earlier": 1, "again": 2, "not a label": 2})
    assert advance_search(search, status, None, 300, 5).refused_types == {"again"}


def test_another_zone_is_asked_for_the_whole_group_and_fixed_once_it_has_a_node():
    search = replace(start_search(AutoscalerStatus(), 0), exhausted_zones=frozenset("a"))
    selector = {ROLE: "train", MARKET: "!on-demand"}
    assert build_selectors(search, [HEAD], "a", 1, 3) == [selector | {ZONE: "!a"}] * 3
    node = Node("new", 1, {ROLE: "train", MARKET: "spot", ZONE: "c"})
    assert build_selectors(search, [HEAD, node], "a", 1, 3) == [selector | {ZONE: "c"}] * 3


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.permutations(ALL_TYPES),
    st.sets(st.sampled_from(ALL_TYPES)),
    st.sampled_from([None, "a", "b"]),
    st.sampled_from([None, 0, 10, 300]),
)
def test_the_cheapest_permitted_market_with_capacity_is_found(
    node_types, refused, zone, on_demand_after
):
    launches, _ = simulate_search(node_types, refused, (), zone, on_demand_after)
    markets = {None: ["spot"], 0: ["on-demand"]}.get(on_demand_after, ["spot", "on-demand"])
    offered = {name.split(".")[0] for name in {*node_types} - refused}
    assert {name.split(".")[0] for _, name in launches} <= {*markets}
    granted = None if launches[-1][1] in refused else launches[-1][1].split(".")[0]
    assert granted == next((market for market in markets if market in offered), None)
