"""`ray job submit` from a checkout, to a real head and job server."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest
from ray._raylet import GcsClient

from cl_runtime.cluster.runtime import use_local_environment
from cl_runtime.commands.status import status
from cl_runtime.errors import SupersededError
from tests.support.clusters import find_ray_processes, kill_processes, list_process_tree
from tests.support.servers import Server, find_free_port, find_program
from tests.support.streams import append_stream_file, make_table, write_project
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
PORTS = ("dashboard-agent-listen-port", "ray-client-server-port")


@pytest.fixture
def head():
    """Its uploaded packages are deleted as soon as nothing refers to them."""
    # Ray's sockets need a shorter path than pytest's directories have.
    with use_local_environment() as home, TemporaryDirectory() as temp_directory:
        command = [
            find_program("ray"),
            "start",
            "--head",
            "--block",
            "--num-cpus=2",
            "--temp-dir",
            temp_directory,
        ]
        command += ["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--{name}={find_free_port()}" for name in PORTS]
        command += [f"--port={(gcs := find_free_port())}"]
        command += [f"--dashboard-port={(port := find_free_port())}", "--dashboard-host=127.0.0.1"]
        environment = {"HOME": home, "RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S": "15"}
        server = Server(command, port, environment).start()
        server.gcs = f"127.0.0.1:{gcs}"
        try:
            yield server
        finally:
            kill_processes(list_process_tree(server.process.pid))
            server.process.wait()


@pytest.mark.ray
def test_jobs_take_over_and_serving_outlives_them(head, tmp_path):
    checkout, port = tmp_path / "checkout", find_free_port()
    for directory in ("cl_runtime", "jobs"):
        shutil.copytree(ROOT / directory, checkout / directory, ignore=lambda *_: ["__pycache__"])
    write_project(checkout / "vanishing")
    config = write_project(tmp_path / "shared")
    token = {"authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    api = httpx.Client(base_url=f"http://{head.address}/api", headers=token, timeout=60)

    def submit_job(name, *arguments):
        command = [
            find_program("ray"),
            "job",
            "submit",
            "--address",
            f"http://{head.address}",
            "--no-wait",
        ]
        command += ["--submission-id", name, "--working-dir", ".", "--", sys.executable]
        subprocess.run([*command, "jobs/run.py", *map(str, arguments)], cwd=checkout, check=True)

    def get_job(name):
        return api.get(f"/jobs/{name}").json()

    def wait_for_exit(name):
        wait_until(lambda: get_job(name)["end_time"])
        return get_job(name)["driver_exit_code"], api.get(f"/jobs/{name}/logs").json()["logs"]

    def predict():
        with suppress(httpx.TransportError, ValueError):
            url = f"http://127.0.0.1:{port}/v1/models/m/predict"
            return httpx.post(url, json={"rows": [{"a": 1}]}).json().get("predictions")

    def is_stored(name):
        """Asking the job server would make it keep the package for longer."""
        package = get_job(name)["runtime_env"]["working_dir"].encode()
        return GcsClient(address=head.gcs).internal_kv_exists(package, None)

    wait_until(lambda: api.get("/version").is_success)
    submit_job("first", tmp_path / "shared/model.yaml", "--port", port)
    wait_until(predict)

    # Other code, so that its replicas need a package that the first job's Serve does not keep.
    (checkout / "edit").write_text("2")
    append_stream_file(tmp_path / "shared", "0", make_table(7, 1))
    submit_job("second", tmp_path / "shared/model.yaml", "--port", port, "--until-idle")
    (checkout / "edit").write_text("3")
    submit_job("refused", "vanishing/model.yaml")
    for name, expected in (("first", SupersededError.exit_code), ("second", 0), ("refused", 2)):
        code, log = wait_for_exit(name)
        assert code == expected, log
    assert "would vanish with the job" in log
    assert status(config).rows.trained == 7
    assert predict()

    wait_until(lambda: not is_stored("refused"))
    replicas = find_ray_processes("ServeReplica", head.process.pid)
    assert replicas
    kill_processes(replicas)
    wait_until(
        lambda: (
            set(find_ray_processes("ServeReplica", head.process.pid)) - set(replicas) and predict()
        )
    )
    assert is_stored("second")
