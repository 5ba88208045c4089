"""Worker killed -> next step, and node lost -> next step, on two workers on two nodes.

cl-runtime is timed until rows that arrive after the fault are committed, which takes more than a
step. Ray Train is timed until a new worker's first step, with retries on and all else default.

    python -m benchmarks.recovery
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil

from cl_runtime.store.model_store import ModelStore
from tests.support.clusters import (
    LocalCluster,
    find_ray_processes,
    kill_processes,
    start_controller,
)
from tests.support.streams import append_stream_file, make_table, write_project

WORKERS, ROWS = 2, 512
Times = dict[str, list[float]]


def wait(condition: Callable[[], object], process: subprocess.Popen) -> None:
    deadline = time.monotonic() + 240
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{process.args} has ended or is stuck")
        time.sleep(0.01)


def timed(fault: Callable[[], None], recovery: Callable[[], None]) -> float:
    time.sleep(1)
    began = time.monotonic()
    fault()
    recovery()
    return time.monotonic() - began


def ours(cluster: LocalCluster, directory: Path, standby: bool, kills: int) -> Times:
    config = write_project(directory, workers={"count": WORKERS, "standby": standby})
    ledger, sent = ModelStore(config).ledger, 0
    controller = start_controller(directory / "model.yaml", directory / "log")

    def commit() -> None:
        nonlocal sent
        append_stream_file(directory, f"{sent:09}", make_table(ROWS, sent))
        sent += ROWS
        wait(lambda: ledger.refresh() and ledger.state.rows["stream"].read == sent, controller)

    def training_worker() -> psutil.Process:
        """Once all are up and at rest: the one that works most for a round, so not a standby."""
        wait(
            lambda: len(find_ray_processes("RayTrainWorker")) == WORKERS * (1 + standby), controller
        )
        workers = find_ray_processes("RayTrainWorker")
        wait(lambda: all(worker.cpu_percent(0.25) < 10 for worker in workers), controller)
        before = {worker: sum(worker.cpu_times()[:2]) for worker in workers}
        for _ in range(5):
            commit()
        return max(workers, key=lambda worker: sum(worker.cpu_times()[:2]) - before[worker])

    try:
        commit()
        seconds = [timed(training_worker().kill, commit) for _ in range(kills)]
        worker = training_worker()
        node = next(node for node in cluster.nodes if worker in cluster.processes(node))
        lost = timed(lambda: kill_processes(cluster.processes(node)), commit)
        cluster.lose_node(node)
    finally:
        controller.terminate()
        controller.wait()
    return {"worker killed": seconds, "node lost": [lost]}


def stock(cluster: LocalCluster, directory: Path, elastic: bool, kills: int) -> Times:
    directory.mkdir()
    command = [sys.executable, "-m", "benchmarks.stock_recovery", directory, str(int(elastic))]
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def next_step() -> None:
        seen = set(os.listdir(directory))
        wait(lambda: any(name.startswith("step") for name in {*os.listdir(directory)} - seen), job)

    try:
        next_step()
        if elastic:
            assert len(find_ray_processes("RayTrainWorker")) == WORKERS
            processes = cluster.processes(cluster.nodes[0])
            return {"node lost": [timed(lambda: kill_processes(processes), next_step)]}
        seconds = [
            timed(find_ray_processes("RayTrainWorker")[0].kill, next_step) for _ in range(kills)
        ]
        return {"worker killed": seconds}
    finally:
        job.kill()
        job.wait()
        while find_ray_processes("RayTrainWorker"):  # So that the next job finds the nodes free.
            time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=3)
    sides = ["cl-runtime", "standby", "stock"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    options = parser.parse_args()
    found: dict[str, Times] = {}
    with tempfile.TemporaryDirectory() as scratch:
        with LocalCluster(0) as cluster:
            for side in (side for side in sides[:2] if side in options.sides):
                while len(cluster.nodes) < WORKERS * (1 + (standby := side == "standby")):
                    cluster.add_node()
                found[side] = ours(cluster, Path(scratch, side), standby, options.kills)
                print(side, found[side], file=sys.stderr, flush=True)
        if "stock" in options.sides:
            with LocalCluster(WORKERS, health_checks={}) as cluster:
                found["stock"] = stock(cluster, Path(scratch, "fixed"), False, options.kills)
                found["stock"] |= stock(cluster, Path(scratch, "elastic"), True, options.kills)
    for fault in ("worker killed", "node lost"):
        for side, times in found.items():
            seconds = times[fault]
            line = f"{fault:14}{side:11}{median(seconds):7.2f} s"
            line += f"  ({min(seconds):.2f} to {max(seconds):.2f}, n={len(seconds)})"
            if "stock" in found and side != "stock":
                line += f"  {median(found['stock'][fault]) / median(seconds):.1f} x"
            print(line)


if __name__ == "__main__":
    main()
