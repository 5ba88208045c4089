"""`run` and `running`: train, serve and promote models."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cl_runtime.cluster.durability import check_stores_are_shared, retain_working_dir
from cl_runtime.cluster.runtime import is_on_cluster, open_ray_session
from cl_runtime.config.load import ConfigLike
from cl_runtime.config.model import ModelConfig
from cl_runtime.config.watcher import ConfigWatcher
from cl_runtime.controller.fleet.supervisor import FleetSupervisor
from cl_runtime.controller.fleet.worker_group_allocator import count_reserved_groups
from cl_runtime.controller.runner import ModelRunner
from cl_runtime.serving.http.access import check_exposure, check_port
from cl_runtime.store.blobs.request_log import record_requests
from cl_runtime.store.mlflow.mirror_process import run_mirror

if TYPE_CHECKING:
    from cl_runtime.cluster.workers.pool import RayWorkers

logger = logging.getLogger(__name__)

DEFAULT_PORT = 8000
_PROGRESS_SECONDS = 10.0


@dataclass
class Runtime:
    """A handle to models that are training in the background."""

    url: str | None
    """The base URL of the HTTP server, or None if nothing is served."""
    fleet: FleetSupervisor
    workers: "RayWorkers"

    @property
    def runners(self) -> list[ModelRunner]:
        return list(self.fleet.runners.values())

    def check(self) -> bool:
        """Return whether any model is still training. If none is, raise the first error."""
        if self.fleet.is_learning():
            return True
        errors = [runner.error for runner in self.runners if runner.error]
        if errors := [
            *errors,
            *self.fleet.errors.values(),
            *self.fleet.config_watcher.errors.values(),
        ]:
            raise errors[0]
        return False

    def wait(self) -> None:
        logged_lines: dict[str, str] = {}
        next_log_at = time.monotonic() + _PROGRESS_SECONDS
        try:
            while self.check():
                if time.monotonic() >= next_log_at:
                    next_log_at = time.monotonic() + _PROGRESS_SECONDS
                    self._log_progress(logged_lines)
                time.sleep(0.1)
        finally:
            self._log_progress(logged_lines, last=True)

    def _log_progress(self, logged_lines: dict[str, str], last: bool = False) -> None:
        for runner in self.runners:
            state = runner.store.ledger.state
            rows = state.rows["history"] + state.rows["stream"]
            line = f"round {state.round_count}, {rows.trained:,} rows trained"
            line += f", {rows.held_out:,} held out" if rows.held_out else ""
            line += f", {rows.rejected:,} rejected" if rows.rejected else ""
            line += f", champion {state.promotion_state.champion or 'none yet'}"
            if runner.error and not last:
                line = f"has stopped learning: {runner.error}"
            if logged_lines.get(runner.config.name) != line:
                logged_lines[runner.config.name] = line
                logger.info("%s: %s", runner.config.name, line)


@contextmanager
def running(
    *configs: ConfigLike, host: str = "127.0.0.1", port: int | None = None, until_idle: bool = False
) -> Iterator[Runtime]:
    """Run models in the background until the block exits. Port 0 selects a free port.

    A directory is watched for config files that are added, changed or removed. With `until_idle`,
    each model stops once all available rows are trained, and nothing is served unless `port` is
    given.
    """
    config_watcher = ConfigWatcher(configs)
    port = DEFAULT_PORT if port is None and not until_idle else port
    check_exposure(host)
    if port and not is_on_cluster():
        check_port(host, port)
    with ExitStack() as stack:
        stack.enter_context(record_requests())
        fleet = FleetSupervisor(config_watcher, until_idle, served=port is not None)
        models = fleet.configs
        logger.info("starting Ray")
        mirror = stack.enter_context(run_mirror(models))
        groups = count_reserved_groups(models, config_watcher.fleet).items()
        cpus = 2 + sum(g.count * (1 + g.standby) * (1 + reserved) for g, reserved in groups)
        stack.enter_context(open_ray_session(cpus=cpus))
        check_stores_are_shared(models)
        from cl_runtime.cluster.notifications import exchange_notifications
        from cl_runtime.cluster.workers.pool import RayWorkers

        # `until_idle` ends when a poll finds nothing, so its polls must not be cached.
        stack.enter_context(exchange_notifications(enable_cache=not until_idle))
        runtime = Runtime(None, fleet, RayWorkers())
        stack.callback(runtime.workers.close)
        stack.callback(lambda: mirror(fleet.configs))
        stack.callback(fleet.close)
        fleet.start(runtime.workers)
        fleet.watch_configs(mirror, models)
        if port is not None:
            runtime.url = _start_serving(fleet, models, host, port)
            logger.info("serving on %s", runtime.url)
        yield runtime


def _start_serving(
    fleet: FleetSupervisor, deployed: list[ModelConfig], host: str, port: int
) -> str:
    from cl_runtime.serving.deployment.config_broadcast import broadcast_configs
    from cl_runtime.serving.deployment.deploy import deploy_models
    from cl_runtime.serving.deployment.replica import get_deployment_settings

    def update_deployment(configs: list[ModelConfig]) -> None:
        nonlocal deployed
        if configs and get_deployment_settings(configs) != get_deployment_settings(deployed):
            deploy_models(configs, host, 0)
            deployed = configs
        else:
            broadcast_configs(deployed, configs)

    with retain_working_dir():
        url = deploy_models(deployed, host, port)
    fleet.watch_configs(update_deployment, deployed)
    return url


def run(
    *configs: ConfigLike, host: str = "127.0.0.1", port: int | None = None, until_idle: bool = False
) -> None:
    """Run models until interrupted or, with `until_idle`, until all available rows are trained."""
    with running(*configs, host=host, port=port, until_idle=until_idle) as runtime:
        runtime.wait()
