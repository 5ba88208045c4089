"""Allocate worker groups. Each `workers` config section can have several, numbered from 0."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from cl_runtime.cluster.rpc.messages import WorkerAllocation, WorkerPool
from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.workers import WorkersConfig
from cl_runtime.policies.scheduling.scheduler import WorkerCapacity

logger = logging.getLogger(__name__)

GroupKey = tuple[WorkersConfig, int]
"""A `workers` section, and the index of one of its groups."""


def count_reserved_groups(
    configs: Iterable[ModelConfig], fleet: FleetConfig
) -> dict[WorkersConfig, int]:
    """Count, per `workers` section, the extra groups reserved for its critical models."""
    tiers: dict[WorkersConfig, set[bool]] = defaultdict(set)
    for config in configs:
        tiers[config.workers].add(config.budget.tier == "critical")
    reserved = {section: fleet.reserved_groups * (len(seen) - 1) for section, seen in tiers.items()}
    if fleet.max_workers is None:
        return reserved
    return {s: min(n, max(fleet.max_workers // s.count - 1, 0)) for s, n in reserved.items()}


class WorkerGroupAllocator:
    """Group 0 always accepts rounds and starts on demand; others do once their workers run."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._requested: set[GroupKey] = set()
        self.reserved_counts: Mapping[WorkersConfig, int] = {}
        self.allocations: Mapping[GroupKey, WorkerAllocation] = {}

    def list_available_groups(self, section: WorkersConfig) -> list[int]:
        return sorted({0, *(index for other, index in self.allocations if other == section)})

    def get_capacity(self, fleet: FleetConfig) -> WorkerCapacity:
        groups = {}
        for section, reserved in self.reserved_counts.items():
            count = len(self.list_available_groups(section))
            groups[section] = count, min(reserved, count - 1)
        workers = sum(section.count * count for section, (count, _) in groups.items())
        reserved = sum(section.count * count for section, (_, count) in groups.items())
        return WorkerCapacity(
            min(workers, fleet.max_workers or workers), reserved, dict(groups.items())
        )

    def get_allocation(self, group: GroupKey) -> WorkerAllocation | None:
        return self._pool.get_allocation(_get_group_section(group))

    def scale_groups(
        self,
        fleet: FleetConfig,
        overloaded_sections: Iterable[WorkersConfig],
        busy: Collection[GroupKey],
    ) -> None:
        """Keep reserved groups running and add one per overloaded section, within the limit."""
        base = {(s, n) for s, reserved in self.reserved_counts.items() for n in range(reserved + 1)}
        self.allocations = {
            group: allocation
            for group in base | self._requested
            if (allocation := self.get_allocation(group))
        }
        headroom = sum(section.count for section in self.reserved_counts)
        limit = fleet.max_workers or _count_workers(base) + headroom
        desired = {group for group in base if group[1]}
        for section in dict.fromkeys(overloaded_sections):
            indices = range(1, len(self.allocations) + 2)
            index = next(n for n in indices if (section, n) not in self.allocations)
            if _count_workers({*base, *self.allocations, *desired, (section, index)}) <= limit:
                desired.add((section, index))
        for group in desired:
            if group not in base | self._requested:
                logger.info("rounds wait too long: asking for %d more workers", group[0].count)
            self._pool.set_keep_alive(_get_group_section(group), True)
        self._requested |= desired
        idle = [group for group in self.allocations if group not in busy and group not in desired]
        if idle and _count_workers({*self.allocations, *busy}) > limit:
            last_group = max(idle, key=lambda group: group[1])
            self._pool.set_keep_alive(_get_group_section(last_group), False)


def _get_group_section(group: GroupKey) -> WorkersConfig:
    return group[0].model_copy(update={"lane": group[1]})


def _count_workers(groups: Iterable[GroupKey]) -> int:
    return sum(section.count for section, _ in groups)
