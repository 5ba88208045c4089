"""The control loop without Ray: the real reader and trainer, called in the test's thread."""

import threading

from cl_runtime.cluster.readers.round_reader import RoundReader
from cl_runtime.cluster.rpc.messages import WorkerAllocation
from cl_runtime.cluster.workers import inline_workers
from cl_runtime.cluster.workers.round_trainer import RoundTrainer
from cl_runtime.controller.loop import ModelLoop, UpstreamStatus
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.store.model_store import ModelStore


class InlineWorkers(inline_workers.InlineWorkers):
    """Inline workers with fault injection."""

    def __init__(self, fault=lambda call: None):
        """`fault` is called with the name of each successful call, and can raise."""
        super().__init__(RoundReader(), RoundTrainer(DistributedContext()))
        self.fault = fault

    def _call(self, name, action):
        def run_action():
            result = action()
            self.fault(name)
            return result

        return super()._call(name, run_action)


class LoopDriver:
    """Runs a `ModelLoop` on a simulated clock."""

    def __init__(self, config, workers=None):
        self.config = config = ModelStore(config).get_effective_config()
        self.store, self.now = ModelStore(config), 1e9
        self.store.ledger.claim(config)
        self.loop = ModelLoop(self.store, config, workers or InlineWorkers(), self.now)

    @property
    def state(self):
        return self.store.ledger.state

    def tick(self, flush=True, seconds=0.01):
        self.now += seconds
        return self.loop.tick(self.now, UpstreamStatus(flush=flush))

    def run_until_idle(self, flush=True):
        """Tick until the loop is idle or has failed."""
        self.now += 10
        for _ in range(2000):
            if self.tick(flush) or (self.loop.failure and self.loop._retry_at > self.now):
                return self.state
        raise AssertionError("the loop is not idle after 2,000 ticks")


class InlinePool(InlineWorkers):
    """A `WorkerPool` that runs one call at a time. A requested group is ready at once."""

    def __init__(self, *args):
        super().__init__(*args)
        self.active_sections, self._lock = set(), threading.Lock()

    def warm_up(self, config):
        self.active_sections.add(config.workers)

    def set_keep_alive(self, section, keep_alive):
        (self.active_sections.add if keep_alive else self.active_sections.discard)(section)

    def get_allocation(self, section):
        return WorkerAllocation(section.count) if section in self.active_sections else None

    def _call(self, name, action):
        with self._lock:
            return super()._call(name, action)
