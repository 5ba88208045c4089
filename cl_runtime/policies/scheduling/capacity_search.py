"""Which nodes the autoscaler is asked for: spot types, then other zones, then on-demand.

Ray's autoscaler publishes neither its node types nor their labels, and retries a refused type
indefinitely. It does publish refused launches and infeasible requests. So each request excludes
the types refused so far, and an infeasible request means that its zone or market has no type left.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cl_runtime.policies.scheduling.placement import (
    MARKET,
    ZONE,
    Node,
    get_role_selector,
    place_workers,
)

NODE_TYPE = "cl-node-type"
"""A node label whose value is the name of the node's type in the autoscaler's config."""

MIN_MARKET_SECONDS = 30.0
"""A market gets this long before it times out, which leaves the autoscaler time to report."""
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 30.0, 120.0
"""The interval between passes doubles within these bounds. The autoscaler keeps a record of every
refused launch for a day, and reads them all in each cycle."""

_LABEL_VALUE = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9_.-]{0,61}[a-zA-Z0-9])?")


@dataclass(frozen=True)
class AutoscalerStatus:
    """The autoscaler's latest report."""

    refusal_times: Mapping[str, float] = field(default_factory=dict)
    """For each node type, when a launch last failed, by the autoscaler's clock."""
    infeasible_requests: Sequence[tuple[Mapping[str, float], Mapping[str, str]]] = ()
    """The resources and label selector of each bundle that no node type can hold."""
    is_installing: bool = False
    """Whether an instance has been granted and is being set up."""


@dataclass(frozen=True)
class CapacitySearch:
    """Progress through the node types. A pass tries the spot market, then the on-demand market."""

    started_at: float
    market_started_at: float
    seen_refusal_times: Mapping[str, float]
    on_demand: bool = False
    refused_types: frozenset[str] = frozenset()
    """In this pass."""
    exhausted_zones: frozenset[str] = frozenset()
    """In this market."""
    is_exhausted: bool = False
    """Whether this market has no type left in any zone."""
    may_have_spot_type: bool = False
    """Whether the spot market was left although a type may match."""

    @property
    def has_no_matching_type(self) -> bool:
        """Whether each request was infeasible although it excluded no type and no zone."""
        may_match = self.refused_types or self.exhausted_zones or self.may_have_spot_type
        return self.is_exhausted and not may_match


def start_search(status: AutoscalerStatus, now: float) -> CapacitySearch:
    return CapacitySearch(now, now, status.refusal_times)


def advance_search(
    search: CapacitySearch,
    status: AutoscalerStatus,
    infeasible_selector: Mapping[str, str] | None,
    on_demand_after: float | None,
    now: float,
) -> CapacitySearch:
    """The search after this report.

    `infeasible_selector` is the outstanding request's selector if the report calls it infeasible.
    `on_demand_after` is 0 for on-demand nodes only, and None for spot nodes only.
    """
    search = _record_report(search, status, infeasible_selector)
    market_seconds = now - search.market_started_at
    # A launch can stay pending without being refused, as a Kubernetes pod does.
    timed_out = (
        on_demand_after is not None
        and market_seconds >= max(on_demand_after, MIN_MARKET_SECONDS)
        and not status.is_installing
    )
    if search.on_demand:
        if timed_out and on_demand_after:
            return _start_pass(search, now)
    elif on_demand_after is not None:
        if search.has_no_matching_type or not on_demand_after:
            return _start_market(search, now, on_demand=True)
        if timed_out or (search.is_exhausted and now - search.started_at >= on_demand_after):
            return _start_market(replace(search, may_have_spot_type=True), now, on_demand=True)
    retry_seconds = search.market_started_at - search.started_at
    retry_seconds = min(max(retry_seconds, MIN_RETRY_SECONDS), MAX_RETRY_SECONDS)
    if search.is_exhausted and market_seconds >= retry_seconds:
        return _start_pass(search, now, on_demand=on_demand_after == 0)
    return search


def build_selectors(
    search: CapacitySearch,
    nodes: Sequence[Node],
    group_zone: str | None,
    missing_count: int,
    group_size: int,
) -> list[dict[str, str]]:
    """One label selector for each worker to request.

    A group does not span zones: outside `group_zone`, all `group_size` workers are requested, in
    the zone that already has the most room for them.
    """
    selector = get_role_selector(nodes)
    selector[MARKET] = "on-demand" if search.on_demand else "!on-demand"
    if search.refused_types:
        selector[NODE_TYPE] = format_constraint(search.refused_types, negated=True)
    if group_zone not in search.exhausted_zones:
        return [selector | ({ZONE: group_zone} if group_zone else {})] * missing_count
    candidates = [
        node
        for node in nodes
        if node.labels.get(ZONE) not in {None, *search.exhausted_zones}
        and (node.labels.get(MARKET) == "on-demand") == search.on_demand
    ]
    other_zones = format_constraint(search.exhausted_zones, negated=True)
    workers = place_workers(candidates, group_size)
    return [selector | {ZONE: workers[0].labels[ZONE] if workers else other_zones}] * group_size


def format_constraint(values: Collection[str], negated: bool) -> str:
    """A label constraint in Ray's syntax, in one canonical form.

    >>> format_constraint({"a"}, False), format_constraint({"b", "a"}, True)
    ('a', '!in(a,b)')
    """
    joined = ",".join(sorted(values))
    return "!" * negated + (joined if len(values) == 1 else f"in({joined})")


def _record_report(
    search: CapacitySearch, status: AutoscalerStatus, infeasible_selector: Mapping[str, str] | None
) -> CapacitySearch:
    seen_times = search.seen_refusal_times
    search = replace(search, seen_refusal_times=status.refusal_times)
    if infeasible_selector is not None:  # It caused no launch, so new refusals are not its own.
        zone = infeasible_selector.get(ZONE)
        if zone is None or zone.startswith("!"):
            return replace(search, is_exhausted=True)
        return replace(search, exhausted_zones=search.exhausted_zones | {zone})
    refused_types = {
        name
        for name, refusal_time in status.refusal_times.items()
        if refusal_time != seen_times.get(name) and _LABEL_VALUE.fullmatch(name)
    }
    return replace(search, refused_types=search.refused_types | refused_types)


def _start_pass(search: CapacitySearch, now: float, on_demand: bool = False) -> CapacitySearch:
    return _start_market(replace(search, refused_types=frozenset()), now, on_demand)


def _start_market(search: CapacitySearch, now: float, on_demand: bool) -> CapacitySearch:
    return replace(
        search,
        market_started_at=now,
        on_demand=on_demand,
        exhausted_zones=frozenset(),
        is_exhausted=False,
    )
