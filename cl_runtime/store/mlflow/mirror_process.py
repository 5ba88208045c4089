"""Runs the MLflow mirror in a supervised subprocess, so that it cannot delay learning.

The subprocess reads standard input, which hides the configs' credentials from `ps`. Each line
replaces the configs, relays store change notifications, or requests a final sync and exit.
The subprocess exits as soon as its parent does.
"""

import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from pydantic import TypeAdapter

from cl_runtime.config.model import ModelConfig
from cl_runtime.store.blobs.read_cache import Topic, read_cache
from cl_runtime.store.blobs.request_log import record_requests
from cl_runtime.store.ledger.ledger import strip_credentials

logger = logging.getLogger(__name__)

_CONFIGS = TypeAdapter(list[ModelConfig])
_TOPICS = TypeAdapter(list[Topic])
_CHANGED = b"changed "
_POLL_INTERVAL, _RELAY_INTERVAL = 2.0, 0.5
_RECHECK_INTERVAL = 30.0
"""Seconds between syncs while the ledger is unchanged, in case MLflow's data was deleted."""


@contextmanager
def run_mirror(
    configs: Iterable[ModelConfig], timeout: float = 30
) -> Iterator[Callable[[Iterable[ModelConfig]], None]]:
    """Mirror `configs` during the block, then wait up to `timeout` seconds for a final sync.

    Yields a function that replaces the configs. Ctrl-C also gets a final sync. An exception stops
    the subprocess at once, and the next run catches up.
    """
    started: list[_Supervisor] = []

    def set_configs(configs: Iterable[ModelConfig]) -> None:
        mirrored = [config for config in configs if config.mlflow]
        if started:
            started[0].set_configs(_CONFIGS.dump_json(mirrored))
        elif mirrored:
            started.append(_Supervisor(_CONFIGS.dump_json(mirrored)))

    set_configs(configs)
    failed = False
    try:
        yield set_configs
    except Exception:
        failed = True
        raise
    finally:
        for supervisor in started:
            try:
                if not failed:
                    supervisor.finish(timeout)
            finally:
                supervisor.stop()


class _Supervisor:
    """Starts the subprocess, relays notifications to it, and restarts it with backoff."""

    def __init__(self, configs: bytes) -> None:
        self._configs, self._stopping = configs, threading.Event()
        self._start()
        self._thread = threading.Thread(target=self._supervise, name="mirror", daemon=True)
        self._thread.start()

    def set_configs(self, configs: bytes) -> None:
        self._configs = configs
        self._send(configs)

    def finish(self, timeout: float) -> None:
        self._stop_supervising()
        if self._process.poll() is not None:
            self._start()
        self._send(b"finish")
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            logger.warning("MLflow is still behind the ledger; the next run will catch it up")

    def stop(self) -> None:
        self._stop_supervising()
        self._process.kill()
        self._process.communicate()

    def _start(self) -> None:
        # Its own process group keeps the terminal's SIGINT from reaching it.
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            process_group=0,
        )
        self._send(self._configs)

    def _send(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError, ValueError):  # A restart resends the configs.
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()

    def _supervise(self) -> None:
        restart_delay = 1.0
        with read_cache.subscribe(include_received=True) as changes:
            while not self._stopping.wait(_RELAY_INTERVAL):
                if (code := self._process.poll()) is None:
                    if read_cache.enabled:
                        self._send(_CHANGED + _TOPICS.dump_json(changes.take_topics()))
                elif not self._stopping.wait(restart_delay):
                    logger.warning("the MLflow mirror ended with code %d; restarting it", code)
                    self._process.communicate()
                    self._start()
                    restart_delay = min(2 * restart_delay, 60)

    def _stop_supervising(self) -> None:
        self._stopping.set()
        self._thread.join()


def _read_commands(finish: threading.Event, lines: deque[bytes]) -> None:
    for line in open(0, "rb", closefd=False):  # noqa: SIM115
        if line == b"finish\n":
            read_cache.enabled = False  # The last sync must see every entry.
            finish.set()
        elif line.startswith(_CHANGED):
            read_cache.invalidate_topics(_TOPICS.validate_json(line.removeprefix(_CHANGED)))
            read_cache.set_connected(True)
            read_cache.enabled = True
        else:
            lines.append(line)
    os._exit(0)


def _main() -> None:
    os.nice(10)
    finish, lines = threading.Event(), deque[bytes](maxlen=1)
    threading.Thread(target=_read_commands, args=(finish, lines), daemon=True).start()
    from cl_runtime.store.mlflow.mirror import MlflowMirror

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    mirrors: dict[str, MlflowMirror] = {}
    synced_at: dict[str, float] = {}
    failing: set[str] = set()
    while True:
        is_last = finish.is_set()
        if lines:
            old, mirrors = mirrors, {}
            for config in _CONFIGS.validate_json(lines.pop()):
                is_same = config.name in old and old[config.name].config == config
                mirrors[config.name] = old[config.name] if is_same else MlflowMirror(config)
        recheck_interval = max(_RECHECK_INTERVAL, 10 * len(mirrors))
        for name, mirror in mirrors.items():
            try:
                if (
                    mirror.is_behind()
                    or time.monotonic() > synced_at.get(name, 0) + recheck_interval
                ):
                    mirror.sync()
                    synced_at[name] = time.monotonic()
                    failing.discard(name)
            except Exception as error:
                if name not in failing:
                    logger.warning(
                        "%s: MLflow will catch up later: %s", name, describe_error(error)
                    )
                failing.add(name)
        if is_last:
            return
        finish.wait(_POLL_INTERVAL)


def describe_error(error: Exception) -> str:
    first_line = str(error).partition("\n")[0] or type(error).__name__
    return re.sub(r"\S+://\S+", lambda uri: strip_credentials(uri[0]), first_line)[:300]


if __name__ == "__main__":
    with record_requests():
        _main()
