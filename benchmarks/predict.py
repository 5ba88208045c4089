"""Requests a second and latency of predict, beside stock model composition and an empty handler.

All three run behind the same Ray Serve, with its speed flags. The model has live features and one
challenger in shadow, and logs every served row to its store. Load comes from `wrk`.

    python -m benchmarks.predict [--seconds 10] [--repeats 3]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cl_runtime.cluster.runtime import open_ray_session
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.serving.http.tensors import encode_tensor
from cl_runtime.store.ingestion.sources import open_training_source
from cl_runtime.store.model_store import ModelStore
from tests.support.publishing import Publisher, make_config

NUMERIC = ["distance", "hour"]
CATEGORIES = {"carrier": 16, "origin": 3, "dest": 100, "weekday": 7}
SCRIPT = """
wrk.method, wrk.body = "POST", io.open("body", "rb"):read("*a")
function done(summary, latency)
  local e = summary.errors
  print(summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3,
        latency:percentile(99) / 1e3, e.status + e.connect + e.read + e.write + e.timeout)
end
"""


@dataclass
class Work:
    name: str
    connections: int
    body: bytes
    route: str = "predict"
    header: str = "Content-Type: application/json"


def make_table(count: int, seed: int) -> pa.Table:
    random = np.random.default_rng(seed)
    numbers = {name: random.uniform(0, 2000, count).round() for name in NUMERIC}
    codes = {
        name: [f"K{i}" for i in random.integers(n, size=count)] for name, n in CATEGORIES.items()
    }
    return pa.table(numbers | codes)


def make_model(directory: Path, replicas: int = 1):
    """A store with live features, a champion and a challenger in shadow."""
    count = 50_000
    history = make_table(count, 0).append_column(
        "time", [time.time() - np.arange(count)[::-1] * 60.0]
    )
    late = history["distance"].to_numpy() > np.random.default_rng(1).uniform(0, 4000, count)
    pq.write_table(history.append_column("y", [late]), directory / "history.parquet")
    live = {"by": ["origin", "carrier", "dest"], "half_lives": ["1h", "6h", "7d"]}
    config = make_config(
        directory,
        data={"history": str(directory / "history.parquet"), "event_time": "time"},
        features={"numeric": NUMERIC, "categorical": [*CATEGORIES, "hour"], "live": live},
        model={},
        serving={"replicas": replicas},
    )
    store = ModelStore(config)
    store.ledger.claim(config)
    intake = Ingestor(store, config)
    while intake.step(time.time()):
        pass
    intake.close()
    source = open_training_source(store, config, "history")
    publisher = Publisher(config, source.read(source.take(source.waiting({}), 4096)))
    publisher.promote()
    publisher.challenge(stage="shadow")
    return config


def make_works() -> list[Work]:
    table = make_table(1000, 2)
    datatypes = dict.fromkeys(NUMERIC, "FP32") | dict.fromkeys(CATEGORIES, "BYTES")
    data = {name: encode_tensor(table[name].to_pylist(), kind) for name, kind in datatypes.items()}
    inputs = [
        {
            "name": n,
            "shape": [1000],
            "datatype": kind,
            "parameters": {"binary_data_size": len(data[n])},
        }
        for n, kind in datatypes.items()
    ]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    length = f"Inference-Header-Content-Length: {len(header)}"
    return [
        Work("1 row, JSON", 64, json.dumps({"rows": table[:1].to_pylist()}).encode()),
        Work("1,000 rows, JSON", 8, json.dumps({"rows": table.to_pylist()}).encode()),
        Work("1,000 rows, binary", 8, header + b"".join(data.values()), "infer", length),
    ]


def measure(url: str, work: Work, seconds: int, directory: Path) -> list[float]:
    """Requests a second, and the median and 99th percentile in milliseconds."""
    (directory / "body").write_bytes(work.body)
    (directory / "post.lua").write_text(SCRIPT)
    command = ["wrk", "-t1", f"-c{work.connections}", f"-d{seconds}s", "--timeout", "30s"]
    command += ["-s", "post.lua", "-H", work.header, url]
    output = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, check=True
    ).stdout
    *figures, failed = map(float, output.splitlines()[-1].split())
    if failed:
        raise SystemExit(f"{failed:.0f} requests to {url} failed")
    httpx.get(httpx.URL(url, path="/stock/settle"), timeout=120, trust_env=False).raise_for_status()
    return figures


def compare(base: str, work: Work, options: argparse.Namespace, directory: Path) -> None:
    prefix = "v1" if work.route == "predict" else "v2"
    paths = {
        "cl-runtime": f"{prefix}/models/toy/{work.route}",
        "composition": f"stock/{work.route}",
    }
    urls = {name: f"{base}/{path}" for name, path in (paths | {"empty handler": "empty"}).items()}
    for url in urls.values():
        headers = dict([work.header.split(": ")])
        httpx.post(
            url, content=work.body, headers=headers, timeout=120, trust_env=False
        ).raise_for_status()
    runs = [
        [measure(url, work, seconds, directory) for url in urls.values()]
        for seconds in (1, *[options.seconds] * options.repeats)
    ][1:]
    print(f"{work.name}, {work.connections} connections")
    medians, rates = np.median(runs, axis=0), np.array(runs)[:, :, 0].T
    for name, (rate, p50, p99), spread in zip(urls, medians, rates, strict=True):
        figures = f"{rate:7,.0f}/s ({spread.min():,.0f} to {spread.max():,.0f})"
        print(f"  {name:14}{figures:30} p50 {p50:6.1f} ms   p99 {p99:6.1f} ms")
    ours, stock, empty = medians
    print(
        f"  {ours[0] / stock[0]:.1f}x the requests of composition at {ours[2] / stock[2]:.2f}x "
        f"its p99; {ours[0] / empty[0]:.0%} of an empty handler",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--replicas", type=int, default=1, help="of cl-runtime")
    options = parser.parse_args()
    # The peer's handles take their settings from the process that builds them.
    os.environ.update(RAY_SERVE_THROUGHPUT_OPTIMIZED="1", RAY_SERVE_ENABLE_HA_PROXY="1")
    with tempfile.TemporaryDirectory() as name, open_ray_session():
        from ray import serve

        from benchmarks import stock_serving
        from cl_runtime.serving.deployment.deploy import deploy_models

        config = make_model(directory := Path(name), options.replicas)
        base = deploy_models([config], port=0)
        serve.run(stock_serving.Empty.bind(), name="empty", route_prefix="/empty")
        serve.run(stock_serving.composition(config), name="stock", route_prefix="/stock")
        time.sleep(3)  # HAProxy reloads.
        for work in make_works():
            compare(base, work, options, directory)


if __name__ == "__main__":
    main()
