"""Throughput, latency, memory and restart time of the label join, on synthetic rows.

python benchmarks/intake.py [--rows 2000000] [--store s3://BUCKET/PREFIX]
"""

import argparse
import json
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_table
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.store.ingestion.inbox import InboxWriter
from cl_runtime.store.ingestion.ingestion_state import read_ingestion_status
from cl_runtime.store.ingestion.live_log import LiveFeatureFollower
from cl_runtime.store.model_store import ModelStore

BATCH = 20_000
START = 1.6e9


class Bench:
    def __init__(self, directory: str, store: str | None, live: bool) -> None:
        Path(directory, "h.csv").write_text(f"id,t,y,x,z,a,b,c\n0,{START},1,1,1,a,b,c\n")
        aggregates = {"by": ["a", "b", "c"], "half_lives": ["1h", "6h", "7d"]} if live else None
        self.config = ModelConfig.model_validate(
            {
                "name": f"bench-{uuid.uuid4().hex[:8]}",
                "store": store or directory,
                "data": {"history": f"{directory}/h.csv", "id": "id", "event_time": "t"},
                "label": {"column": "y"},
                "features": {"numeric": ["x", "z"], "categorical": list("abc"), "live": aggregates},
            }
        )
        self.store, self.random, self.served = ModelStore(self.config), np.random.default_rng(0), 0
        self.inbox, self.intake = (
            InboxWriter(self.store, self.config),
            Ingestor(self.store, self.config),
        )
        self.follower = LiveFeatureFollower(self.store, self.config)
        self.drain()
        self.follower.refresh()

    def serve(self, count: int) -> None:
        ids = np.arange(self.served, self.served + count)
        raw = {"id": ids, "t": START + ids / 100} | {c: self.random.random(count) for c in "xz"}
        raw |= {c: self.random.integers(100, size=count) for c in "abc"}
        rows = clean_table(pa.table(raw), self.config).append_column(
            columns.VERSION, pa.repeat(1, count)
        )
        if self.config.features.live:
            values = self.follower.get_values(rows)
            live = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            rows = rows.append_column(columns.LIVE, live)
        self.inbox.log_rows(rows)
        self.served += count

    def label(self, ids: range) -> None:
        answers = self.random.integers(2, size=len(ids)).tolist()
        labels = [{"id": i, "label": y} for i, y in zip(ids, answers, strict=True)]
        self.inbox.add_labels(labels)

    def drain(self) -> None:
        while self.intake.step(time.time()):
            pass

    def throughput(self, rows: int) -> dict[str, float]:
        """Every row gets a label, five batches later. No window closes, so all of them wait."""
        spent, most = np.zeros(2), 0
        for start in range(0, rows, BATCH):
            self.serve(BATCH)
            self.inbox.flush()
            self.label(range(max(start - 5 * BATCH, 0), max(start - 4 * BATCH, 0)))
            spent += timed(self.drain)
            most = max(most, anonymous_memory())
        self.intake.close()
        self.intake = Ingestor(self.store, self.config)
        assert read_ingestion_status(self.store).labels.joined == rows - 5 * BATCH
        return {
            "rows_per_second": round(rows / spent[0]),
            "rows_per_cpu_second": round(rows / spent[1]),
            "most_memory_mb": most >> 10,
            "restart_seconds": round(timed(self.drain)[0], 2),
        }

    def latency(self) -> dict[str, float]:
        """From a label's acknowledgement to a follower having it. Both sides poll."""
        done, delays = threading.Event(), []

        def run() -> None:
            while not done.is_set():
                if not self.intake.step(time.time()):
                    done.wait(self.intake.poll_interval)

        self.follower.refresh()
        thread = threading.Thread(target=run)
        thread.start()
        for id in range(self.served - 100, self.served):
            time.sleep(self.random.uniform(0, 0.05))
            self.label(range(id, id + 1))
            began = time.perf_counter()
            while not self.follower.refresh():
                time.sleep(self.follower.poll_interval)
            delays.append(time.perf_counter() - began)
        idle = timed(lambda: time.sleep(3))
        done.set()
        thread.join()
        median, high = np.round(1000 * np.percentile(delays, [50, 95]), 1)
        return {"median_ms": median, "p95_ms": high, "idle_cpu": round(idle[1] / idle[0], 3)}


def timed(work: Callable[[], None]) -> np.ndarray:
    began = time.perf_counter(), time.process_time()
    work()
    return np.subtract((time.perf_counter(), time.process_time()), began)


def anonymous_memory() -> int:
    """Kilobytes, without the mapped files that the system can drop. Linux only."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--store")
    arguments = parser.parse_args()
    for live in (False, True):
        with tempfile.TemporaryDirectory() as directory:
            bench = Bench(directory, arguments.store, live)
            result = bench.throughput(arguments.rows // BATCH * BATCH)
            print(json.dumps({"live": live} | result | (bench.latency() if live else {})))
            bench.inbox.close()
            bench.intake.close()


if __name__ == "__main__":
    main()
