"""A several-node Ray on this machine, and `cl-runtime run` as a job on it.

Use the cluster in a process that has not imported Ray: it changes the environment for good.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil

from cl_runtime.cluster.runtime import QUICK_HEALTH_CHECKS, use_local_environment
from cl_runtime.policies.scheduling.placement import MARKET, ROLE


def list_process_tree(pid):
    """The process `pid` and its descendants."""
    with suppress(psutil.NoSuchProcess):
        return [parent := psutil.Process(pid), *parent.children(recursive=True)]
    return []


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def find_ray_processes(title, pid=None):
    """Ray's processes of one kind, among those started by this process or by `pid`."""
    processes = []
    for process in list_process_tree(pid or os.getpid()):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()[:1]).startswith(f"ray::{title}"):
                processes.append(process)
    return processes


class LocalCluster(ExitStack):
    """A head without CPUs, and training nodes of one CPU each."""

    def __init__(self, size, health_checks=QUICK_HEALTH_CHECKS):
        super().__init__()
        self._size, self._health_checks, self._cluster = size, health_checks, None

    def __enter__(self):
        self.callback(os.environ.update, HOME=os.environ["HOME"])
        os.environ.update(HOME=self.enter_context(use_local_environment()), OMP_NUM_THREADS="1")
        self.callback(self.stop)
        self.start()
        return self

    def start(self):
        from ray.cluster_utils import Cluster

        settings = {k.removeprefix("RAY_"): int(v) for k, v in self._health_checks.items()}
        self._cluster = Cluster()
        self._add(0, {ROLE: "head"}, include_dashboard=False, _system_config=settings)
        self.address = os.environ["RAY_ADDRESS"] = self._cluster.address
        self.nodes = []
        for _ in range(self._size):
            self.add_node()

    def stop(self):
        if self._cluster:
            for node in self._cluster.list_all_nodes():
                kill_processes(self.processes(node))
            self._cluster.shutdown()
            self._cluster = None

    def add_node(self):
        self.nodes.append(self._add(1, {ROLE: "train", MARKET: "spot"}))

    def lose_node(self, node):
        """Kill all that runs on it, without notice."""
        kill_processes(self.processes(node))
        self._cluster.remove_node(node, allow_graceful=False)
        self.nodes.remove(node)

    def processes(self, node):
        return [
            p
            for info in node.all_processes.get("raylet", [])
            for p in list_process_tree(info.process.pid)
        ]

    def _add(self, cpus, labels, **options):
        node = self._cluster.add_node(
            num_cpus=cpus, labels=labels, node_ip_address="127.0.0.1", **options
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own skips our clean-up.
        return node


def start_controller(config, log, *arguments):
    command = [sys.executable, "-m", "cl_runtime", "run", config, *map(str, arguments)]
    with open(log, "a") as file:
        return subprocess.Popen(command, stdout=file, stderr=file)
