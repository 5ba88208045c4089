"""Keep one runner for each configured model, and for each of its segments."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from cl_runtime.cluster.rpc.messages import WorkerPool
from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.model import ModelConfig
from cl_runtime.config.watcher import ConfigWatcher
from cl_runtime.controller.fleet.admission import Admission
from cl_runtime.controller.fleet.regions import list_region_warnings
from cl_runtime.controller.preflight import run_preflight_checks
from cl_runtime.controller.runner import ModelRunner
from cl_runtime.errors import ClError, SupersededError
from cl_runtime.policies.scheduling.cost import choose_market
from cl_runtime.store.fleet_state import write_last_call
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.retention import gc
from cl_runtime.store.segment_index import expand_segments

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 30.0
_GC_INTERVAL_SECONDS = 120.0
_DAY_SECONDS = 86_400.0


def prepare_config(config: ModelConfig, fleet: FleetConfig) -> ModelConfig:
    """Run the preflight checks, and return `config` with its worker count and market resolved."""
    (config,) = run_preflight_checks([config])
    count = min(config.workers.count, fleet.max_workers or config.workers.count)
    workers = config.workers.model_copy(
        update={"count": count, "market": _resolve_market(config, fleet)}
    )
    for warning in list_region_warnings(config, fleet):
        logger.warning("%s: %s", config.name, warning)
    return config.model_copy(update={"workers": workers})


def _resolve_market(config: ModelConfig, fleet: FleetConfig) -> str:
    if config.workers.market != "auto":
        return config.workers.market
    return choose_market(ModelStore(config).ledger.state.account, fleet.prices)


class FleetSupervisor:
    """Starts and stops runners as configs change. One model's failure affects no other."""

    def __init__(self, config_watcher: ConfigWatcher, until_idle: bool, served: bool) -> None:
        """Validate the configs. Nothing runs until `start`."""
        self.config_watcher, self._until_idle, self._served = config_watcher, until_idle, served
        self.runners: dict[str, ModelRunner] = {}
        """Replaced rather than mutated, so that other threads can iterate over it."""
        self.errors: dict[str, Exception] = {}
        """Why models could not start."""
        self._prepared: dict[str, tuple[ModelConfig, ModelConfig]] = {}
        """Each config as written, and as returned by `prepare_config`."""
        self._retries: dict[str, tuple[ModelConfig, float]] = {}
        self._segments: dict[str, tuple[ModelConfig, list[ModelConfig]]] = {}
        self._gc_fingerprints: dict[str, tuple[int, list[int], float]] = {}
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._threads: list[threading.Thread] = []
        if len({config.name for config in config_watcher.explicit_configs}) < len(
            config_watcher.explicit_configs
        ):
            run_preflight_checks(config_watcher.explicit_configs)
        self._prepared = {
            c.name: (c, prepare_config(c, config_watcher.fleet))
            for c in config_watcher.explicit_configs
        }
        self._prepare_changed_configs()
        if not self._prepared:
            raise next(iter(self.errors.values()))

    @property
    def configs(self) -> list[ModelConfig]:
        """The configs that should be running, each fallback model followed by its segments."""
        ready = [config for _, config in list(self._prepared.values())]
        return [each for config in ready for each in (config, *self._list_segment_configs(config))]

    def start(self, pool: WorkerPool) -> None:
        self.admission, self._pool = Admission(pool, self.config_watcher.fleet), pool
        for config in self.config_watcher.explicit_configs:
            self._start_runner(self._prepared[config.name][1])
        self.sync_runners()
        self.run_periodically(_TICK_SECONDS, self.admission.rebalance)
        self.run_periodically(_TICK_SECONDS, self.sync_runners)
        self.run_periodically(_GC_INTERVAL_SECONDS, self._collect_garbage)
        self.run_periodically(_DAY_SECONDS, self._review_markets)

    def run_periodically(self, interval_seconds: float, job: Callable[[], None]) -> None:
        def repeat() -> None:
            last_error = None
            while not self._closing.wait(interval_seconds):
                try:
                    job()
                except Exception as error:
                    if last_error != (last_error := str(error)):
                        logger.warning("%s; trying again", error)

        self._threads.append(threading.Thread(target=repeat, name="fleet", daemon=True))
        self._threads[-1].start()

    def watch_configs(
        self, on_change: Callable[[list[ModelConfig]], None], last_configs: Sequence[ModelConfig]
    ) -> None:
        """Call `on_change` whenever `configs` differs from `last_configs`."""

        def notify_if_changed() -> None:
            nonlocal last_configs
            if (configs := self.configs) != last_configs:
                on_change(configs)
                last_configs = configs

        self.run_periodically(_TICK_SECONDS, notify_if_changed)

    def is_learning(self) -> bool:
        """Return whether any model is training, or may still start."""
        runners = self.runners.values()
        if not all(runner.done.is_set() for runner in runners):
            return True
        if self.config_watcher.directories and not self._until_idle:
            return not (runners and all(isinstance(r.error, SupersededError) for r in runners))
        self.sync_runners()  # A segment may just have been found.
        return not all(runner.done.is_set() for runner in self.runners.values())

    def sync_runners(self) -> None:
        with self._lock:
            if not self._until_idle:
                fleet = self.config_watcher.fleet
                self.config_watcher.refresh()
                if fleet != self.config_watcher.fleet:
                    self.admission.configure(self.config_watcher.fleet)
                self._prepare_changed_configs()
            desired = {config.name: config for config in self.configs}
            stale = {n for n, r in self.runners.items() if desired.get(n) != r.config}
            stale |= {n for n, r in self.runners.items() if r.config.fallback_name in stale}
            self._stop_runners(stale)
            for config in desired.values():
                fallback_is_running = (
                    config.fallback_name is None or config.fallback_name in self.runners
                )
                if (
                    fallback_is_running
                    and config.name not in self.runners
                    and not self._closing.is_set()
                ):
                    self._run_with_backoff(config, partial(self._start_runner, config))

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join(30)
        self._close_runners(list(self.runners.values()))

    def _list_segment_configs(self, config: ModelConfig) -> list[ModelConfig]:
        if not config.is_segment_fallback:
            return []
        cached_config, segments = self._segments.get(config.name, (None, []))
        runner = self.runners.get(config.name)
        index = runner.partitioner.index if runner and runner.partitioner else None
        if cached_config is not config or (index and len(index.parts) > len(segments)):
            segments = index.make_configs(config) if index else expand_segments(config)[1:]
            self._segments[config.name] = config, segments
        return segments

    def _prepare_changed_configs(self) -> None:
        current = {config.name: config for config in self.config_watcher.configs}
        for name in self._prepared.keys() - current.keys():
            del self._prepared[name]
            logger.info("%s: its config file was removed", name)
        for name, config in current.items():
            if name not in self._prepared or self._prepared[name][0] is not config:
                self._run_with_backoff(config, partial(self._prepare, config))

    def _prepare(self, config: ModelConfig) -> None:
        self._prepared[config.name] = config, prepare_config(config, self.config_watcher.fleet)

    def _run_with_backoff(self, config: ModelConfig, action: Callable[[], None]) -> None:
        failed_config, retry_at = self._retries.get(config.name, (None, 0))
        if failed_config == config and time.monotonic() < retry_at:
            return
        try:
            action()
            self.errors.pop(config.name, None)
        except Exception as error:
            if str(error) != str(self.errors.get(config.name)):
                logger.warning("%s: %s", config.name, error)
            self.errors[config.name] = error
            self._retries[config.name] = config, time.monotonic() + _RETRY_SECONDS

    def _start_runner(self, config: ModelConfig) -> None:
        partitioner = (
            self.runners[config.fallback_name].partitioner if config.fallback_name else None
        )
        if self._served:
            write_last_call(ModelStore(config), time.time(), first_only=True)
        self._pool.warm_up(config)
        runner = ModelRunner(config, self.admission, self._until_idle, partitioner)
        runner.start()
        self.runners = self.runners | {config.name: runner}

    def _stop_runners(self, names: set[str]) -> None:
        if stopping := [self.runners[name] for name in names]:
            self.runners = {name: r for name, r in self.runners.items() if name not in names}
            self._close_runners(stopping)

    def _close_runners(self, runners: list[ModelRunner]) -> None:
        for runner in runners:
            runner.stop()
        for runner in runners:
            try:
                runner.close()
            except ClError as error:
                logger.warning("%s: %s", runner.config.name, error)

    def _collect_garbage(self) -> None:
        """Collect garbage when a model's rounds or versions have changed, and once a day."""
        for name, runner in self.runners.items():
            state = runner.store.ledger.state
            fingerprint = state.round_count, list(state.versions), time.time() // _DAY_SECONDS
            try:
                if self._gc_fingerprints.get(name) != fingerprint and not self._closing.is_set():
                    gc.collect_garbage(runner.store, self.config_watcher.fleet.keep)
                    self._gc_fingerprints[name] = fingerprint
            except ClError as error:
                logger.warning("%s: garbage collection failed: %s", name, error)

    def _review_markets(self) -> None:
        with self._lock:
            for config, _ in list(self._prepared.values()):
                if config.workers.market == "auto":
                    self._run_with_backoff(config, partial(self._prepare, config))
