"""Load on two replicas through 200 swaps, a rollback, and the loss of one replica.

Every answer is checked against what the version that it names predicts. The run fails if any is
wrong, or if a request fails other than one that was in flight when the replica was killed.

    python -m benchmarks.swaps [--swaps 200] [--connections 16]
"""

import argparse
import asyncio
import os
import signal
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np

from cl_runtime.cluster.runtime import open_ray_session
from cl_runtime.policies.promotion.records import PromotionState
from tests.support.publishing import Publisher, make_config, make_rows, wait_for

ROWS = make_rows(64, seed=1)
DYING = 0.25
"""Seconds for which a killed process may still hold its connections open."""


@dataclass
class Load:
    url: str
    answers: list[tuple[int, int, float]] = field(default_factory=list)
    """The row, the version named, and the prediction."""
    failures: list[tuple[float, float, str]] = field(default_factory=list)
    """When the request began and ended, and why it failed."""
    stopped: bool = False

    async def run(self, connections: int) -> None:
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(self.ask(session, row) for row in range(connections)))

    async def ask(self, session: aiohttp.ClientSession, row: int) -> None:
        while not self.stopped:
            row, began = (row + 1) % len(ROWS), time.monotonic()
            try:
                async with session.post(self.url, json={"rows": [ROWS[row]]}) as response:
                    response.raise_for_status()
                    (answer,) = (await response.json())["predictions"]
                self.answers.append((row, answer["version"], answer["prediction"]))
            except aiohttp.ClientError as error:
                self.failures.append((began, time.monotonic(), repr(error)))

    def seconds_until(self, version: int) -> float:
        """Wait until this version has given the last 50 answers, and time its first."""
        began = time.monotonic()
        wait_for(lambda: any(answer[1] == version for answer in self.answers[-50:]))
        first = time.monotonic() - began
        wait_for(lambda: all(answer[1] == version for answer in self.answers[-50:]))
        return first


def replica_pids() -> list[int]:
    from ray.serve.context import _get_global_client

    (app,) = _get_global_client().get_serve_details()["applications"].values()
    return [r["pid"] for r in app["deployments"]["Replica"]["replicas"] if r["state"] == "RUNNING"]


def disturb(publisher: Publisher, load: Load, swaps: int) -> tuple[list[float], float]:
    """The delay of each swap, and when the replica was killed."""
    delays, killed_at, lost = [], 0.0, replica_pids()[0]
    for swap in range(swaps):
        delays.append(load.seconds_until(version := publisher.promote()))
        if swap == swaps // 3:
            publisher.decide(PromotionState(champion=version - 1))
            print(f"rollback answered after {load.seconds_until(version - 1) * 1e3:.0f} ms")
        if swap == swaps // 2:
            killed_at = time.monotonic()
            os.kill(lost, signal.SIGKILL)
    wait_for(lambda: time.sleep(0.5) or len(set(replica_pids()) - {lost}) == 2, timeout=120)
    print(f"two replicas again within {time.monotonic() - killed_at:.0f} s of the loss")
    time.sleep(3)
    return delays, killed_at


def judge(publisher: Publisher, load: Load, killed_at: float) -> bool:
    expected = np.array([publisher.expected(v, ROWS) for v in publisher.snapshots])
    rows, versions, predictions = map(np.array, zip(*load.answers, strict=True))
    wrong = int((np.abs(expected[versions - 1, rows] - predictions) > 1e-5).sum())
    distinct = (np.abs(np.diff(expected, axis=0)) > 2e-5).mean()
    failed = [f for f in load.failures if not (f[0] < killed_at + DYING and f[1] > killed_at)]
    print(
        f"{len(rows):,} answers from {len(set(versions))} versions; {wrong} are not their version's"
    )
    print(f"(the check tells neighbouring versions apart on {distinct:.1%} of rows)")
    lost = len(load.failures) - len(failed)
    print(f"{lost} requests lost with the replica; {len(failed)} others failed")
    for began, _, why in failed[:5]:
        print(f"  {began - killed_at:+.2f} s from the loss: {why}")
    return not wrong and not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=int, default=200)
    parser.add_argument("--connections", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, open_ray_session():
        from cl_runtime.serving.deployment.deploy import deploy_models

        config = make_config(Path(directory), task="regression", model={}, serving={"replicas": 2})
        publisher = Publisher(config)
        publisher.promote()
        load = Load(deploy_models([publisher.config], port=0) + "/v1/models/toy/predict")
        thread = threading.Thread(target=asyncio.run, args=(load.run(options.connections),))
        thread.start()
        try:
            delays, killed_at = disturb(publisher, load, options.swaps)
        finally:
            load.stopped = True
            thread.join()
    p50, p95 = np.percentile(delays, [50, 95]) * 1e3
    print(f"{len(delays)} swaps: commit to first answer {p50:.0f} ms at p50, {p95:.0f} ms at p95")
    raise SystemExit(0 if judge(publisher, load, killed_at) else 1)


if __name__ == "__main__":
    main()
