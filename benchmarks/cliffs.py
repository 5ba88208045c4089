"""`run --until-idle` on a backlog of odd shapes: python -m benchmarks.cliffs [CASE...]

For each: rows a second from the first fit to the last commit, the median checkpoint's time, the
store's growth for each commit, and the most memory that all processes held together.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median

import numpy as np
import orjson
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from kafka import KafkaProducer
from kafka.admin import KafkaAdminClient

from cl_runtime.config.load import load_config
from cl_runtime.store.ledger.entries import CommitEntry
from cl_runtime.store.model_store import ModelStore
from tests.support import servers

RANDOM = np.random.default_rng(0)
CASES = {
    "plain": {},
    "rows": {"rows": 10_000_000, "files": 40},
    "columns": {"columns": 500, "rows": 200_000},
    "ids": {"rows": 10_000_000, "files": 40, "columns": 4, "ids": True},
    "files": {"files": 10_000},
    "partition": {"rows": 200_000, "partitions": 1},
    "partitions": {"rows": 200_000, "partitions": 64},
}


def table(rows: int, columns: int) -> pa.Table:
    x = RANDOM.standard_normal((columns, rows), np.float32)
    label = (x[0] * x[1] + x[2] + RANDOM.normal(size=rows) > 0) * 1
    numbers = {f"x{i}": column for i, column in enumerate(x)}
    return pa.table(numbers | {"user": RANDOM.integers(1 << 60, size=rows), "y": label})


def publish(broker: str, rows: pa.Table, partitions: int) -> str:
    with closing(KafkaAdminClient(bootstrap_servers=broker)) as admin:
        admin.create_topics({"rows": {"num_partitions": partitions, "replication_factor": 1}})
    with closing(KafkaProducer(bootstrap_servers=broker, batch_size=1 << 16, linger_ms=50)) as out:
        for i, record in enumerate(rows.to_pylist()):
            out.send("rows", orjson.dumps(record), partition=i % partitions)
    return f"kafka://{broker}/rows"


def project(directory, stack, rows=1_000_000, columns=32, files=4, ids=False, partitions=0) -> Path:
    pq.write_table(table(32_768, columns), directory / "history.parquet")
    (stream := directory / "stream").mkdir()
    if partitions:
        broker = stack.enter_context(servers.create_kafka_server(directory / "kafka")).address
        stream = publish(broker, table(rows, columns), partitions)
    for number in range(0 if partitions else files):
        pq.write_table(table(rows // files, columns), stream / f"{number:05}.parquet")
    config = {
        "name": "m",
        "data": {"history": "history.parquet", "stream": str(stream)},
        "label": {"column": "y"},
        "features": {"numeric": [f"x{i}" for i in range(columns)], "categorical": ["user"] * ids},
    }
    (path := directory / "m.yaml").write_text(yaml.safe_dump(config))
    return path


def start(path: Path, *options: str) -> psutil.Popen:
    command = [sys.executable, "-m", "cl_runtime", "run", str(path), *options]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def gigabytes(process: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total / 1e9


def measure(path: Path) -> str:
    process, peak = start(path, "--until-idle"), 0.0
    while process.poll() is None:
        peak = max(peak, gigabytes(process))
        time.sleep(3)
    if process.returncode:
        raise SystemExit(f"`run {path}` failed")
    store = ModelStore(load_config(path))
    commits = [entry for _, entry in store.ledger.read() if isinstance(entry, CommitEntry)]
    rate = store.ledger.state.rows["stream"].read / (commits[-1].time - commits[0].time)
    saving = median(commit.metrics["checkpoint_seconds"] for commit in commits)
    written = sum(store.blobs.list_sizes("checkpoints/").values()) / len(commits)
    return f"{rate:10,.0f}{saving * 1e3:15.0f}{written / 1e6:12.1f}{peak:8.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    print(f"{'':12}{'rows/s':>10}{'checkpoint, ms':>15}{'MB a commit':>12}{'GB':>8}")
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            print(f"{case:12}{measure(project(Path(directory), stack, **CASES[case]))}", flush=True)


if __name__ == "__main__":
    main()
