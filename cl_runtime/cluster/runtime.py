"""Join the Ray cluster that a job was submitted to, or start a private local one."""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cl_runtime.cluster.reaper import reap_processes
from cl_runtime.errors import UnavailableError

_BOOTSTRAP_FILE_NAME = "ray_bootstrap_config.yaml"

_COMMON_ENVIRONMENT = {
    # Ray Data otherwise holds each block back for up to 100 ms.
    "RAY_DATA_METADATA_PREFETCH_ON_THREAD": "0",
    # A late call from a background thread would otherwise start a Ray with default settings.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}

QUICK_HEALTH_CHECKS = {
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
}
"""For the head: a node is dead after 1.5 s of refused connections, or 10 s of timeouts."""

_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # Despite its name, this is what keeps Ray from swapping 127.0.0.1 for a routable address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    # Ray's default of 15 would give training and serving lower priority than the MLflow mirror.
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def is_on_cluster() -> bool:
    """Whether this process was pointed at a running cluster, as `ray job submit` does."""
    return os.environ.get("RAY_ADDRESS", "local") != "local"


@contextmanager
def open_ray_session(cpus: int = 4) -> Iterator[None]:
    """Connect to Ray for the length of the block. An existing connection is used as it is.

    A local Ray offers at least `cpus` logical CPUs, and dies with the thread that started it.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_override_environment(_COMMON_ENVIRONMENT))
        home = None if is_on_cluster() else stack.enter_context(use_local_environment())
        import ray  # Ray reads some of its settings on import.

        if home:
            stack.enter_context(reap_processes(home))
        stack.callback(ray.shutdown)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if home is None:
            try:
                ray.init(**options)
            except ConnectionError as error:
                raise UnavailableError(f"cannot reach the Ray cluster: {error}") from error
        else:
            with _override_environment({"HOME": home}):
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    _node_ip_address="127.0.0.1",
                    **options,
                )
        if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # Ray has replaced it.
        yield


@contextmanager
def use_local_environment() -> Iterator[str]:
    """Set the variables that confine Ray to loopback, and yield a HOME for its head.

    A head queries cloud metadata addresses unless a launcher file in its HOME names the provider.
    That HOME links to each entry of the user's, so that workers still find `~/.aws` and caches.
    """
    token = os.environ.get("RAY_AUTH_TOKEN") or _AUTH_TOKEN
    with (
        tempfile.TemporaryDirectory(prefix="cl-runtime-") as home,
        _override_environment(_LOCAL_ENVIRONMENT | {"RAY_AUTH_TOKEN": token}),
    ):
        for entry in Path.home().glob("*"):
            if entry.name != _BOOTSTRAP_FILE_NAME:
                Path(home, entry.name).symlink_to(entry)
        Path(home, _BOOTSTRAP_FILE_NAME).write_text("provider: {type: local}\n")
        yield home


_AUTH_TOKEN = secrets.token_hex(32)
"""One for the life of the process, since Ray caches the first that it reads."""


@contextmanager
def _override_environment(values: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
