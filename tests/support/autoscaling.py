"""A Ray head with the real autoscaler and job server, whose nodes all run on this machine."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import ray
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
)

from cl_runtime.cluster.reaper import reap_processes
from cl_runtime.cluster.runtime import QUICK_HEALTH_CHECKS, use_local_environment
from cl_runtime.policies.scheduling.capacity_search import NODE_TYPE
from cl_runtime.policies.scheduling.placement import MARKET, ROLE, ZONE
from tests.support.clusters import kill_processes, list_process_tree
from tests.support.servers import Server, find_free_port, find_program
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
JOB_ID = "job"
_OBJECT_STORE_BYTES = 200 << 20
_EMPTY_LIST_KEYS = (
    "cluster_synced_files",
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
)
_PORT_OPTIONS = ("dashboard-agent-listen-port", "ray-client-server-port")


def define_node_type(market, zone="a", role="train", priority=0, gpu_count=0):
    """An entry of `available_node_types`. The autoscaler prefers a higher `priority`."""
    return {
        "resources": {"CPU": 1, "GPU": gpu_count, "object_store_memory": _OBJECT_STORE_BYTES},
        "labels": {ROLE: role, MARKET: market, ZONE: zone},
        "node_config": {},
        "max_workers": 4,
        "priority": priority,
    }


@contextmanager
def isolate_processes():
    """Yields a directory, which is kept after an error. Processes started in the block get a
    private HOME: it keeps Ray from requesting cloud metadata, and marks them to be killed.
    """
    directory = Path(tempfile.mkdtemp(prefix="cl-"))  # Ray's sockets need a short path.
    try:
        with (
            use_local_environment() as home,
            reap_processes(home),
            patch.dict(os.environ, HOME=home),
        ):
            yield directory
    except BaseException as error:
        error.add_note(f"logs are kept in {directory}")
        raise
    shutil.rmtree(directory)


class AutoscalingCluster(ExitStack):
    """Use it within `isolate_processes`. This process is connected to it as a driver."""

    def __init__(self, directory, node_types):
        super().__init__()
        self._directory, self._node_types = directory, node_types
        self._config_path = directory / "autoscaler.yaml"
        self._refused_types_path = directory / "refused-types.json"
        self._gcs_port = find_free_port()
        self.gcs_address = f"127.0.0.1:{self._gcs_port}"
        self.set_refused_types()
        self.set_idle_timeout(3600)

    def __enter__(self):
        port = find_free_port()
        command = [
            find_program("ray"),
            "start",
            "--head",
            "--block",
            "--num-cpus=0",
            "--num-gpus=0",
        ]
        command += ["--node-ip-address=127.0.0.1", f"--port={self._gcs_port}"]
        command += ["--dashboard-host=127.0.0.1", f"--dashboard-port={port}"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--{option}={find_free_port()}" for option in _PORT_OPTIONS]
        command += [f"--temp-dir={self._directory}", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
        command += [f"--labels={ROLE}=head", f"--autoscaling-config={self._config_path}"]
        environment = QUICK_HEALTH_CHECKS | {
            "RAY_enable_autoscaler_v2": "1",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "AUTOSCALER_METRIC_PORT": str(find_free_port()),
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(ROOT),
        }
        self._head = Server(command, port, environment, log_path=self._directory / "head.log")
        self._head.start()
        self.callback(self._head.process.wait)
        self.callback(lambda: kill_processes(list_process_tree(self._head.process.pid)))
        self.callback(ray.shutdown)
        # `ray start` writes this file last.
        wait_until(lambda: (self._directory / "ray_current_cluster").exists())
        ray.init(self.gcs_address, log_to_driver=False, logging_level="error")
        return self

    def set_refused_types(self, *node_types):
        _write_json(self._refused_types_path, node_types)

    def set_idle_timeout(self, seconds):
        """The autoscaler reads its config again in each cycle."""
        node_types = {
            name: node_type | {"labels": node_type["labels"] | {NODE_TYPE: name}}
            for name, node_type in self._node_types.items()
        }
        head_type = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
        config = {
            "cluster_name": "test",
            "max_workers": 16,
            "idle_timeout_minutes": seconds / 60,
            "head_node_type": FAKE_HEAD_NODE_TYPE,
            "available_node_types": node_types | {FAKE_HEAD_NODE_TYPE: head_type},
            "auth": {},
            "file_mounts": {},
            **{name: [] for name in _EMPTY_LIST_KEYS},
            "provider": {
                "type": "external",
                "module": "tests.support.spot_provider.SpotProvider",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
                "gcs_address": self.gcs_address,
                "refused_types_path": str(self._refused_types_path),
            },
        }
        _write_json(self._config_path, config)

    def get_node_types(self):
        """The type of each live node but the head, by node ID."""
        return {
            node["NodeID"]: node["Labels"][NODE_TYPE]
            for node in ray.nodes()
            if node["Alive"] and NODE_TYPE in node["Labels"]
        }

    def kill_node(self, node_id):
        """Kill the node's raylet and workers, if they are running."""
        for process in list_process_tree(self._head.process.pid):
            with suppress(psutil.NoSuchProcess):
                if process.name() == "raylet" and f"--node_id={node_id}" in process.cmdline():
                    kill_processes(list_process_tree(process.pid))

    def submit_job(self, working_directory, *arguments):
        """Run `python ARGUMENTS` through `ray job submit`. Returns the path of the job's log."""
        command = [
            find_program("ray"),
            "job",
            "submit",
            "--address",
            self.job_server_url,
            "--no-wait",
        ]
        command += ["--submission-id", JOB_ID, "--working-dir", ".", "--", sys.executable]
        command += map(str, arguments)
        subprocess.run(command, cwd=working_directory, check=True, stdout=subprocess.DEVNULL)
        return self._directory / f"session_latest/logs/job-driver-{JOB_ID}.log"

    @property
    def job_server_url(self):
        return f"http://{self._head.address}"


def _write_json(path, content):
    """Atomically, since the autoscaler may be reading it."""
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(content))
    temporary_path.replace(path)
