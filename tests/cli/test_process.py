"""Run the command as a subprocess, with its own Ray instance."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from cl_runtime.commands.status import status
from tests.support.servers import find_free_port
from tests.support.streams import append_stream_file, make_table, write_project
from tests.support.waiting import wait_until

COMMAND = [sys.executable, "-m", "cl_runtime"]
ROW = {"a": 0.1, "b": 1.5, "shop": 3}


def run_cli(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


@contextlib.contextmanager
def start_server(directory):
    port = find_free_port()
    command = [*COMMAND, "run", directory / "model.yaml", "--port", str(port)]

    def predict():
        assert process.poll() is None, process.stderr.read()
        with contextlib.suppress(httpx.TransportError):
            url = f"http://127.0.0.1:{port}/v1/models/m/predict"
            response = httpx.post(url, json={"rows": [ROW]}, timeout=60)
            return response.is_success and response.json()["predictions"][0]

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(predict)
            yield process, predict
        finally:
            process.kill()


def stop_process(process, signal_number):
    """Send `signal_number`, and wait until the process and all its descendants have exited."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert any("raylet" in child.name() for child in descendants)
    process.send_signal(signal_number)
    process.wait(90)

    def has_exited(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_exited, descendants)))


def test_run_trains_serves_recovers_from_sigkill_and_exits_on_sigterm(tmp_path):
    config = write_project(tmp_path, mlflow=True)
    with start_server(tmp_path) as (process, predict):
        assert predict()["version"] == 1
        append_stream_file(tmp_path, "0", make_table(12_000, 1, angle=1.2))
        wait_until(lambda: predict()["version"] > 1 and status(config).rows.read == 12_000)
        stop_process(process, signal.SIGKILL)

    before = json.loads(run_cli("status", tmp_path / "model.yaml", "--json").stdout)
    assert before["rows"] == {"read": 12_000, "trained": 12_000, "held_out": 0, "rejected": 0}
    assert "promoted" in run_cli("lineage", tmp_path / "model.yaml").stdout
    assert run_cli("rollback", tmp_path / "model.yaml", before["champion"], "--pin").returncode == 0

    with start_server(tmp_path) as (process, predict):
        assert (result := predict())["version"] == before["champion"]
        stop_process(process, signal.SIGTERM)
        assert (process.returncode, "Traceback" in process.stderr.read()) == (0, False)
    assert status(config).rows.read == 12_000

    script = (
        "import mlflow, pandas\n"
        "model = mlflow.pyfunc.load_model('models:/m@champion')\n"
        f"print(list(model.predict(pandas.DataFrame([{ROW}])))[0])"
    )
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{config.store}/mlflow.db"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path)
    assert float(output.split()[-1]) == pytest.approx(result["prediction"])


@pytest.mark.parametrize(
    ("deleted_file", "arguments", "message"),
    [
        ("model.yaml", [], "No such file"),
        ("history.parquet", [], "history.parquet"),
        (None, ["--host", "0.0.0.0"], "CL_PREDICT_TOKEN"),
    ],
)
def test_invalid_run_prints_one_error_line(tmp_path, deleted_file, arguments, message):
    write_project(tmp_path)
    if deleted_file:
        (tmp_path / deleted_file).unlink()
    result = run_cli("run", tmp_path / "model.yaml", *arguments)
    assert result.returncode in (2, 3)
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "cl-store").exists()
