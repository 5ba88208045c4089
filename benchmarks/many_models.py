"""Many small models learn and serve together on one machine, from one directory of configs.

It measures the memory of all processes, and their CPU once idle. Along the way it adds a file and
removes one, while another model is being called.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from cl_runtime.commands.status import status
from cl_runtime.config.load import load_config

HISTORY, STREAM = 1000, 500
ROW = {"a": 1.0, "b": -1.0, "shop": 3}


def write_rows(path, count, model, seed):
    random = np.random.default_rng([model, seed])
    a, b = random.normal(size=(2, count))
    score = 4 * (np.cos(model) * a + np.sin(model) * b) + random.logistic(size=count)
    rows = {"a": a, "b": b, "shop": random.integers(7, size=count), "y": (score > 0) * 1}
    pq.write_table(pa.table(rows), draft := path.parent.parent / "draft")
    draft.rename(path)


def add_model(directory, number):
    (data := directory / "data" / str(number) / "stream").mkdir(parents=True)
    write_rows(data.parent / "history.parquet", HISTORY, number, 0)
    config = {
        "name": f"m{number}",
        "data": {"history": str(data.parent / "history.parquet"), "stream": str(data)},
        "label": {"column": "y"},
        "features": {"numeric": ["a", "b"], "categorical": ["shop"]},
    }
    (path := directory / f"m{number}.yaml").write_text(yaml.safe_dump(config))
    return load_config(path)


class Run:
    def __init__(self, directory):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [sys.executable, "-m", "cl_runtime", "run", str(directory), "--port", str(port)]
        self.process, self.began = subprocess.Popen(command), time.monotonic()
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)
        self.peak, self.sampling = 0, True
        threading.Thread(target=self._sample, daemon=True).start()

    def each(self, measure):
        found = []
        with suppress(psutil.Error):
            parent = psutil.Process(self.process.pid)
            for process in (parent, *parent.children(recursive=True)):
                with suppress(psutil.Error):
                    found.append(measure(process))
        return found

    def cpu_seconds(self):
        return sum(self.each(lambda process: sum(process.cpu_times()[:2])))

    def call(self, name):
        try:
            return self.client.post(f"/v1/models/{name}/predict", json={"rows": [ROW]}).status_code
        except httpx.TransportError:
            return None

    def until(self, condition, items):
        """Returns the seconds since the start."""
        for item in items:
            while not condition(item):
                if self.process.poll() is not None:
                    raise SystemExit("the run has ended")
                time.sleep(0.25)
        return round(time.monotonic() - self.began)

    def _sample(self):
        while self.sampling:
            self.peak = max(self.peak, sum(self.each(lambda p: p.memory_full_info().pss)))
            time.sleep(3)


def measure(run, directory, configs):
    names = [config.name for config in configs]
    result = {"all_answer_after_seconds": run.until(lambda name: run.call(name) == 200, names)}
    for number, config in enumerate(configs):
        write_rows(Path(config.data.stream, "1.parquet"), STREAM, number, 1)
    result["all_updated_after_seconds"] = run.until(
        lambda config: run.call(config.name) and status(config).rows.read == STREAM, configs
    )
    result["cpu_seconds_so_far"] = round(run.cpu_seconds())

    bystander = []
    added = add_model(directory, len(configs))
    (directory / f"{names[-1]}.yaml").unlink()
    before = time.monotonic() - run.began
    changed = run.until(
        lambda want: bystander.append(run.call(names[0])) or run.call(want[0]) == want[1],
        [(added.name, 200), (names[-1], 404)],
    )
    result["file_added_and_removed_in_seconds"] = round(changed - before)
    result["failed_calls_meanwhile"] = sum(code != 200 for code in bystander)

    time.sleep(20)
    run.sampling, cpu = False, run.cpu_seconds()
    time.sleep(10)
    result["cores_when_idle"] = round((run.cpu_seconds() - cpu) / 10, 2)
    return result | {"peak_pss_gb": round(run.peak / 1e9, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=50)
    count = parser.parse_args().models
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        configs = [add_model(directory, number) for number in range(count)]
        run = Run(directory)
        try:
            print(json.dumps({"models": count} | measure(run, directory, configs), indent=2))
        finally:
            run.process.terminate()
            run.process.wait()


if __name__ == "__main__":
    main()
