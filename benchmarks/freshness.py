"""8,192 rows appended to the source -> a committed version trained on them answers in Serve.

Times cl-runtime, through its command line and HTTP with default settings, and then the pipeline
that Ray's documentation leads to: `fit()` for each round, register in MLflow, `serve.run`.

    python -m benchmarks.freshness
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks.stock_rounds import FEATURES, StockPipeline
from cl_runtime.cluster.runtime import open_ray_session
from cl_runtime.config.load import load_config
from cl_runtime.store.model_store import ModelStore
from tests.support.servers import find_free_port

ROWS = 8192
ROW = {"rows": [dict.fromkeys(FEATURES, 0.5)]}


def write_rows(path: Path, count: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    x = random.normal(size=(len(FEATURES), count)).astype(np.float32)
    label = x[0] * x[1] + x[2] + random.normal(size=count) > 0
    pq.write_table(pa.table({**dict(zip(FEATURES, x, strict=True)), "y": label * 1}), path)


def wait(condition: Callable[[], object], timeout: float = 180) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)


def time_rounds(directory: Path, rounds: int, served: Callable[[int, Path], None]) -> np.ndarray:
    """Seconds from each file's arrival until `served` returns. The first round is a warm-up."""
    (directory / "stream").mkdir(exist_ok=True)
    seconds = []
    for number in range(1, rounds + 2):
        write_rows(directory / "next", ROWS, number)
        time.sleep(0.5)
        began = time.perf_counter()
        served(number, (directory / "next").rename(directory / "stream" / f"{number:05}.parquet"))
        seconds.append(time.perf_counter() - began)
    return np.array(seconds[1:])


def project(directory: Path) -> Path:
    write_rows(directory / "history.parquet", 4 * ROWS, 0)
    (directory / "stream").mkdir()
    config = {
        "name": "bench",
        "data": {"history": "history.parquet", "stream": "stream"},
        "label": {"column": "y"},
        "features": {"numeric": FEATURES},
    }
    (path := directory / "bench.yaml").write_text(yaml.safe_dump(config))
    return path


def ours(directory: Path, rounds: int) -> np.ndarray:
    path = project(directory)
    ledger, port = ModelStore(load_config(path)).ledger, find_free_port()
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}/v1/models/bench")

    def answers(version: int) -> bool:
        try:
            return client.post("/predict", json={**ROW, "version": version}).is_success
        except httpx.TransportError:
            return False

    def served(number: int, _: Path) -> None:
        wait(lambda: ledger.refresh() and ledger.state.rows["stream"].trained == number * ROWS)
        wait(lambda: answers(ledger.state.latest_version.number))

    command = [sys.executable, "-m", "cl_runtime", "run", path, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait(lambda: answers(1))
            return time_rounds(directory, rounds, served)
        finally:
            process.terminate()


def stock(directory: Path, rounds: int) -> np.ndarray:
    with open_ray_session():
        pipeline = StockPipeline(directory, port := find_free_port())

        def served(number: int, path: Path) -> None:
            pipeline.round(path)
            url = f"http://127.0.0.1:{port}"
            wait(lambda: httpx.post(url, json=ROW).json()["version"] == number)

        return time_rounds(directory, rounds, served)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--stock-rounds", type=int, default=5)
    options = parser.parse_args()
    found = {}
    for name, run, rounds in (
        ("cl-runtime", ours, options.rounds),
        ("stock Ray", stock, options.stock_rounds),
    ):
        if rounds:
            with tempfile.TemporaryDirectory() as directory:
                found[name] = p50, p95 = np.percentile(run(Path(directory), rounds), [50, 95])
            print(f"{name:12} p50 {p50:7.3f} s   p95 {p95:7.3f} s   {rounds} rounds", flush=True)
    if len(found) == 2:
        p50, p95 = found["stock Ray"] / found["cl-runtime"]
        print(f"{'ratio':12} p50 {p50:7.0f} x   p95 {p95:7.0f} x")


if __name__ == "__main__":
    main()
