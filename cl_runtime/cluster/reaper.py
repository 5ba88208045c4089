"""Kills a local Ray's processes and removes its private HOME, however their parent exits.

Most exit with the parent. Ray's two agents would retry for a minute, and an HAProxy that is being
reloaded would never exit.
"""

import contextlib
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def reap_processes(home: str) -> Iterator[None]:
    """After the block, kill the processes that have this HOME, which was made for them alone."""
    command = [sys.executable, "-m", __name__, home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0):
        yield


def _find_processes(home: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("HOME") == home:
                yield process


def _main(home: str) -> None:
    sys.stdin.read()  # Returns when the parent closes the pipe or exits.
    while processes := list(_find_processes(home)):  # One may start another before it dies.
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1])
