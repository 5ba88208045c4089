"""The state of Ray's nodes, and resource requests to its autoscaler."""

import socket
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from cl_runtime.cluster.ray_internals import get_draining_nodes, get_free_resources
from cl_runtime.policies.scheduling.capacity_search import AutoscalerStatus
from cl_runtime.policies.scheduling.placement import Node

WorkerResources = Mapping[str, float]
"""The resources of one worker."""
ResourceUsage = Counter[tuple[str, str]]
"""Amounts by node and resource."""


@dataclass(frozen=True)
class NodeInfo:
    """A live node's address, labels and resources."""

    id: str
    address: tuple[str, int]
    labels: Mapping[str, str]
    total: WorkerResources
    free: WorkerResources
    is_draining: bool

    def to_placement_node(
        self, resources: WorkerResources, owned: ResourceUsage, retained: ResourceUsage
    ) -> Node:
        """Its slots for a new group, if all `owned` resources but the `retained` are released."""

        def get_available(name: str) -> float:
            available = min(self.total.get(name, 0), self.free.get(name, 0) + owned[self.id, name])
            return available - retained[self.id, name]

        slots = min(int(get_available(name) // amount) for name, amount in resources.items())
        return Node(self.id, 0 if self.is_draining else max(slots, 0), self.labels)


def list_live_nodes(excluded_ids: Iterable[str] = ()) -> dict[str, NodeInfo]:
    """The live nodes by ID, without `excluded_ids`."""
    free, draining, excluded = get_free_resources(), get_draining_nodes(), {*excluded_ids}
    return {
        node_id: NodeInfo(
            node_id,
            (node["NodeManagerAddress"], node["NodeManagerPort"]),
            node["Labels"],
            node["Resources"],
            free.get(node_id, {}),
            node_id in draining,
        )
        for node in ray.nodes()
        if node["Alive"] and (node_id := node["NodeID"]) not in excluded
    }


def sum_resources(nodes: Iterable[str], resources: WorkerResources) -> ResourceUsage:
    return Counter(
        (node, name)
        for node in nodes
        for name, amount in resources.items()
        for _ in range(int(amount))
    )


def find_unreachable_nodes(nodes: Iterable[NodeInfo]) -> set[str]:
    """The IDs of nodes whose raylet refuses connections. Ray detects that seconds later."""

    def is_unreachable(address: tuple[str, int]) -> bool:
        try:
            socket.create_connection(address, timeout=1).close()
        except OSError:
            return True
        return False

    addresses = {node.id: node.address for node in nodes}
    with ThreadPoolExecutor(32) as pool:
        results = zip(addresses, pool.map(is_unreachable, addresses.values()), strict=True)
        return {node_id for node_id, has_failed in results if has_failed}


class ResourceDemand:
    """A pending placement group for each missing worker, which the autoscaler adds nodes for.

    `request_resources` is unusable: a cluster has one such request, and Ray Train rewrites it.
    """

    def __init__(self) -> None:
        self._resources: WorkerResources = {}
        self.selectors: Sequence[dict[str, str]] = []
        self._placement_groups: list[Any] = []

    def request(self, resources: WorkerResources, selectors: Sequence[dict[str, str]]) -> None:
        if (resources, selectors) != (self._resources, self.selectors):
            while self._placement_groups:
                remove_placement_group(self._placement_groups.pop())
            self._resources, self.selectors = resources, selectors
            self._placement_groups = [
                placement_group([dict(resources)], bundle_label_selector=[selector])
                for selector in selectors
            ]

    def withdraw(self) -> None:
        self.request({}, [])

    def get_granted_resources(self) -> ResourceUsage:
        """The resources granted so far, which stay reserved until `withdraw`."""
        return sum_resources(self._list_granted_nodes(), self._resources)

    def get_infeasible_selector(self, status: AutoscalerStatus) -> dict[str, str] | None:
        """Its selector, if the autoscaler can add a node for none of its pending workers."""
        if not self.selectors:
            return None
        infeasible_count = status.infeasible_requests.count((self._resources, self.selectors[0]))
        pending_count = len(self._placement_groups) - len(self._list_granted_nodes())
        return self.selectors[0] if 0 < pending_count <= infeasible_count else None

    def _list_granted_nodes(self) -> list[str]:
        tables = map(placement_group_table, self._placement_groups)
        return [node for table in tables for node in table["bundles_to_node_id"].values() if node]
