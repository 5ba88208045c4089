"""The S3 requests of idle models, and their freshness, measured at a proxy in front of MinIO.

One `run` serves two models from an S3 store, with MLflow on: `plain` learns from a local stream,
and `live` from feedback, with live features.

    python -m benchmarks.idle_requests
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from cl_runtime.commands.cost import build_cost_report
from cl_runtime.config.load import load_config
from cl_runtime.data import s3
from cl_runtime.store.model_store import ModelStore
from tests.support.s3_proxy import S3Proxy
from tests.support.servers import create_s3_server, find_free_port, get_s3_environment

MODELS = ("plain", "live")
ROUND_ROWS = 256
ROW = {"x": 0.5, "shop": "s0"}


def write_rows(path: Path, count: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    x, shops = random.normal(size=count), random.choice(["s0", "s1", "s2"], count)
    table = pa.table({"x": x, "shop": shops, "y": (x + random.normal(size=count) > 0) * 1})
    pq.write_table(table, draft := path.with_suffix(".tmp"))
    draft.rename(path)


def wait_until(condition: Callable[[], object], timeout: float = 400) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition was not met within {timeout} s")
        time.sleep(0.01)


@dataclass
class Deployment:
    """A running `cl-runtime run`. This process's own requests bypass the proxy."""

    directory: Path
    proxy: S3Proxy
    client: httpx.Client

    def predict(self, model: str, **fields: object) -> dict | None:
        try:
            response = self.client.post(f"/{model}/predict", json={"rows": [ROW], **fields})
        except httpx.TransportError:
            return None
        return response.json()["predictions"][0] if response.is_success else None

    def count_requests(self, model: str, since: float) -> Counter[str]:
        """By method and first key component. Fleet-wide requests count for every model."""
        counts: Counter[str] = Counter()
        for request in (request for request in self.proxy.requests[:] if request.time >= since):
            owner, _, key = unquote(request.path).partition("cl/")[2].partition("/")
            if owner == model or owner not in MODELS:
                method = "LIST" if "list-type" in request.path else request.method
                counts[f"{method} {key.partition('/')[0]}"] += 1
        return counts

    def measure_commit_to_answer(self, seed: int) -> float:
        """Seconds from a commit's timestamp until its version answers."""
        ledger = ModelStore(load_config(self.directory / "plain.yaml")).ledger
        version = ledger.state.latest_version.number + 1
        write_rows(self.directory / "stream" / f"{seed:05}.parquet", ROUND_ROWS, seed)
        wait_until(lambda: ledger.refresh() and ledger.state.latest_version.number >= version)
        committed_at = ledger.state.committed_at
        wait_until(lambda: self.predict("plain", version=version))
        return time.time() - committed_at

    def measure_label_to_answer(self, label: int) -> float:
        """Seconds from a label's acknowledgement until live features change the prediction."""
        before = self.predict("live")
        labels = [{"id": before["id"], "label": label}]
        self.client.post("/live/feedback", json={"labels": labels}).raise_for_status()
        acknowledged_at = time.time()
        wait_until(lambda: self.predict("live")["prediction"] != before["prediction"])
        return time.time() - acknowledged_at


@contextmanager
def deploy_models(directory: Path, bucket_url: str, server_address: str) -> Iterator[Deployment]:
    write_rows(directory / "history.parquet", 2000, 0)
    (directory / "stream").mkdir()
    features = {"numeric": ["x"], "categorical": ["shop"]}
    sections = {
        "plain": {"data": {"history": "history.parquet", "stream": "stream"}, "features": features},
        "live": {
            "data": {"history": "history.parquet"},
            "features": features | {"live": {"by": ["shop"], "half_lives": [10, 200]}},
        },
    }
    for name in MODELS:
        config = {"name": name, "store": f"{bucket_url}/cl", "label": {"column": "y"}}
        config["triggers"] = {"min_rows": ROUND_ROWS, "max_wait": "1h"}
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(config | sections[name]))
    port = find_free_port()
    command = [sys.executable, "-m", "cl_runtime", "run", directory, "--port", str(port)]
    url = f"http://127.0.0.1:{port}/v1/models"
    with S3Proxy(server_address) as proxy, httpx.Client(base_url=url, timeout=60) as client:
        settings = {"AWS_ENDPOINT_URL_S3": f"http://{proxy.address}", "XDG_STATE_HOME": directory}
        environment = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | settings
        with subprocess.Popen(command, env=environment) as process:
            try:
                deployment = Deployment(directory, proxy, client)
                wait_until(lambda: time.sleep(0.5) or all(map(deployment.predict, MODELS)))
                yield deployment
            finally:
                process.terminate()


def print_latencies(name: str, measure: Callable[[int], float], rounds: int) -> None:
    random, seconds = np.random.default_rng(0), []
    for index in range(1, rounds + 1):
        time.sleep(random.uniform(0.5, 1))  # Avoids a fixed phase against the polls.
        seconds.append(measure(index))
    p50, p95 = np.percentile(seconds, [50, 95])
    print(f"{name}: p50 {p50:.3f} s, p95 {p95:.3f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    # Garbage is collected once more, up to 120 s after the last commit.
    parser.add_argument("--settle-seconds", type=float, default=130)
    parser.add_argument("--idle-seconds", type=float, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, create_s3_server(Path(root, "s3")) as server:
        os.environ.update(get_s3_environment(server))
        s3.create_boto_client().create_bucket(Bucket="bench")
        (directory := Path(root, "models")).mkdir()
        with deploy_models(directory, "s3://bench", server.address) as deployment:
            if rounds := options.rounds:
                print_latencies("commit to answer", deployment.measure_commit_to_answer, rounds)
                print_latencies(
                    "label to answer", lambda i: deployment.measure_label_to_answer(i % 2), rounds
                )
            time.sleep(options.settle_seconds)
            idle_since = time.time()
            time.sleep(options.idle_seconds)
            for model in MODELS:
                counts = deployment.count_requests(model, idle_since)
                rate = counts.total() * 60 / options.idle_seconds
                print(f"{model}: {rate:.1f} requests a minute; in all {dict(counts)}", flush=True)
        counted = build_cost_report(directory).total.s3_requests
        print(f"`cost report` counted {counted} of {len(deployment.proxy.requests)} requests")


if __name__ == "__main__":
    main()
