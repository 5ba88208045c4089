"""Which nodes a worker group is placed on, and when a larger group replaces it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

ROLE = "cl-role"
"""A node label: head, serve or train. Once any node has it, workers take only `train` nodes."""
ZONE = "ray.io/availability-zone"
MARKET = "ray.io/market-type"
ACCELERATOR_TYPE = "ray.io/accelerator-type"
NODE_ID = "ray.io/node-id"

GROWTH_DELAY_SECONDS = 30.0
"""Growing restarts the group, so a partial increase waits this long for further nodes."""


class HasLabels(Protocol):
    """Any description of a node that includes its labels."""

    @property
    def labels(self) -> Mapping[str, str]: ...


@dataclass(frozen=True)
class Node:
    """A cluster node with its free capacity."""

    id: str
    slots: int
    """How many more workers fit."""
    labels: Mapping[str, str] = field(default_factory=dict)


def place_workers(nodes: Sequence[Node], count: int, avoid: Collection[str] = ()) -> list[Node]:
    """The node of each of up to `count` workers, in the one zone that holds the most.

    Ties prefer nodes that are not in `avoid`, then spot nodes, then fewer nodes.

    >>> [node.id for node in place_workers([Node("a", 1), Node("b", 2)], 4)]
    ['b', 'b', 'a']
    """

    def get_cost(node: Node) -> tuple[bool, bool, int]:
        return node.id in avoid, node.labels.get(MARKET) == "on-demand", -node.slots

    role = get_role_selector(nodes)
    zones: dict[str | None, list[Node]] = defaultdict(list)
    for node in sorted(nodes, key=get_cost):
        if node.labels.get(ROLE) == role.get(ROLE):
            zones[node.labels.get(ZONE)] += [node] * min(node.slots, count)

    def get_group_cost(group: list[Node]) -> tuple[object, ...]:
        avoided_count = sum(node.id in avoid for node in group)
        return -len(group), avoided_count, count_on_demand(group), sorted(map(get_cost, group))

    return min((workers[:count] for workers in zones.values()), key=get_group_cost, default=[])


def count_on_demand(nodes: Iterable[HasLabels]) -> int:
    return sum(node.labels.get(MARKET) == "on-demand" for node in nodes)


def should_grow(size: int, possible: int, count: int, possible_for: float) -> bool:
    """Whether to replace a group, given for how many seconds a larger one has been possible."""
    return possible > size and (possible == count or possible_for >= GROWTH_DELAY_SECONDS)


def select_shared_gpu_node(
    nodes: Sequence[Node], required_gpu_count: float
) -> dict[str, str] | None:
    """The label selector of the node whose GPU replicas must share with workers, if any.

    Each node's `slots` is its GPU count. Sharing applies when no roles separate training from
    serving, and the only GPU node has fewer than `required_gpu_count` GPUs.
    """
    gpu_nodes = [node for node in nodes if node.slots]
    if get_role_selector(nodes) or len(gpu_nodes) != 1 or gpu_nodes[0].slots >= required_gpu_count:
        return None
    # Unlike the node ID, the accelerator type also selects the node after it has restarted.
    accelerator_type = gpu_nodes[0].labels.get(ACCELERATOR_TYPE)
    return {ACCELERATOR_TYPE: accelerator_type} if accelerator_type else {NODE_ID: gpu_nodes[0].id}


def get_role_selector(nodes: Iterable[HasLabels]) -> dict[str, str]:
    """The label selector of the nodes that may train."""
    return {ROLE: "train"} if any(ROLE in node.labels for node in nodes) else {}
