"""Requests nodes from the autoscaler, as `policies/scheduling/capacity_search.py` decides."""

import logging
import time
from collections.abc import Sequence

from cl_runtime.cluster.nodes import ResourceDemand, WorkerResources, list_live_nodes
from cl_runtime.cluster.ray_internals import get_autoscaler_status
from cl_runtime.policies.scheduling.capacity_search import (
    AutoscalerStatus,
    CapacitySearch,
    advance_search,
    build_selectors,
    start_search,
)
from cl_runtime.policies.scheduling.placement import ROLE, Node

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class WorkerProvisioner:
    """Updates one `ResourceDemand` as a capacity search advances."""

    def __init__(self) -> None:
        self.demand = ResourceDemand()
        self.search: CapacitySearch | None = None
        self._search_key: tuple[WorkerResources, float | None] | None = None

    def request_workers(
        self,
        resources: WorkerResources,
        nodes: Sequence[Node],
        status: AutoscalerStatus,
        *,
        group_zone: str | None,
        missing_count: int,
        group_size: int,
        on_demand_after: float | None,
    ) -> None:
        """Call it repeatedly. A change of `resources` or `on_demand_after` restarts the search."""
        now = time.monotonic()
        if not self.search or self._search_key != (resources, on_demand_after):
            self.demand.withdraw()
            self.search, self._search_key = start_search(status, now), (resources, on_demand_after)
        previous, infeasible_selector = self.search, self.demand.get_infeasible_selector(status)
        self.search = advance_search(previous, status, infeasible_selector, on_demand_after, now)
        for node_type in sorted(self.search.refused_types - previous.refused_types):
            logger.info("node type %s was refused: requesting other types", node_type)
        if self.search.on_demand and not previous.on_demand:
            logger.info("requesting on-demand nodes for workers with %s", resources)
        selectors = build_selectors(self.search, nodes, group_zone, missing_count, group_size)
        self.demand.request(resources, selectors)

    def cancel_request(self) -> None:
        self.demand.withdraw()
        self.search = None


def wait_for_serving_node() -> bool:
    """Wait until a `serve` node is alive. Returns False as soon as the cluster cannot add one."""
    demand = ResourceDemand()
    try:
        while "serve" not in (
            roles := {node.labels.get(ROLE) for node in list_live_nodes().values()}
        ):
            status = None if roles == {None} else get_autoscaler_status()
            if status is None or demand.get_infeasible_selector(status):
                return False
            if not demand.selectors:
                logger.info("waiting for the autoscaler to add a node with %s: serve", ROLE)
            demand.request({"CPU": 1}, [{ROLE: "serve"}])
            time.sleep(_POLL_SECONDS)
        return True
    finally:
        demand.withdraw()
