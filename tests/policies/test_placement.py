from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.policies.scheduling.placement import (
    ACCELERATOR_TYPE,
    MARKET,
    NODE_ID,
    ROLE,
    ZONE,
    Node,
    place_workers,
    select_shared_gpu_node,
    should_grow,
)

HEAD = Node("head", 8, {ROLE: "head"})


def list_ids(nodes):
    return [node.id for node in nodes]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 4), st.sampled_from("ab"), st.sampled_from(["train", "serve"]))
    ),
    st.integers(1, 9),
)
def test_a_group_is_the_largest_that_one_zones_training_nodes_hold(kinds, count):
    nodes = [Node(str(i), n, {ZONE: zone, ROLE: role}) for i, (n, zone, role) in enumerate(kinds)]
    group = place_workers([HEAD, *nodes], count)
    room = [sum(n for n, z, role in kinds if (z, role) == (zone, "train")) for zone in "ab"]
    assert len(group) == min(count, max(room))
    assert len({node.labels[ZONE] for node in group}) <= 1
    assert all(node.labels[ROLE] == "train" for node in group)
    assert all(n <= nodes[int(name)].slots for name, n in Counter(list_ids(group)).items())


def test_spot_nodes_are_preferred_and_a_standby_uses_other_nodes():
    nodes = [Node("dear", 4, {MARKET: "on-demand"}), Node("cheap", 2, {MARKET: "spot"})]
    assert list_ids(place_workers(nodes, 2)) == ["cheap", "cheap"]
    assert list_ids(place_workers(nodes, 2, avoid=["cheap"])) == ["dear", "dear"]


def test_a_group_grows_at_once_only_to_its_full_size():
    assert should_grow(size=1, possible=4, count=4, possible_for=0)
    assert not should_grow(size=1, possible=2, count=4, possible_for=5)
    assert should_grow(size=1, possible=2, count=4, possible_for=60)
    assert not should_grow(size=2, possible=2, count=4, possible_for=60)


def test_replicas_share_a_gpu_only_on_a_single_gpu_node_with_too_few():
    cpu_node, gpu_node = Node("cpu", 0), Node("gpu", 1, {ACCELERATOR_TYPE: "L4"})
    assert select_shared_gpu_node([cpu_node, gpu_node], 1.5) == {ACCELERATOR_TYPE: "L4"}
    assert select_shared_gpu_node([Node("gpu", 2)], 3) == {NODE_ID: "gpu"}
    assert select_shared_gpu_node([Node("gpu", 2)], 1.5) is None
    assert select_shared_gpu_node([gpu_node, Node("other", 1)], 3) is None
    assert select_shared_gpu_node([cpu_node], 1.5) is None
    assert select_shared_gpu_node([Node("gpu", 1, {ROLE: "train"})], 1.5) is None


def test_the_zone_with_fewer_on_demand_workers_wins():
    nodes = [
        Node("spot", 1, {ZONE: "a", MARKET: "spot"}),
        Node("on-demand", 4, {ZONE: "a", MARKET: "on-demand"}),
        *(Node(name, 1, {ZONE: "b", MARKET: "spot"}) for name in "xy"),
    ]
    assert list_ids(place_workers(nodes, 2)) == ["x", "y"]
