"""Seeded faults on a several-node Ray, with Kafka, S3 and MLflow; then check that none shows.

Rows arrive throughout. A kill waits until the one before it has been survived; outages do not
wait, so they also strike during recoveries. The seed fixes the faults and rows, not their timing.

    python -m benchmarks.chaos --faults 100
"""

import argparse
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks import chaos_checks as checks
from benchmarks.chaos_rig import WORKERS, Rig
from cl_runtime.cluster.spot import request_drain
from cl_runtime.errors import SupersededError
from tests.support.clusters import find_ray_processes, kill_processes

CHECKPOINT, COMMIT = rb"^PUT \S*/checkpoints/", rb'"kind":"committed"'
OUTAGES = ("kafka_outage", "s3_outage", "mlflow_outage")
CHEAP = {"kafka_outage": 5, "s3_outage": 3, "mlflow_outage": 5, "commit_reply_lost": 4, "reader": 1}
"""What fills a run once each kind has come twice, with weights."""


class Faults:
    """Each public method is a kind of fault."""

    def __init__(self, rig: Rig, dice: random.Random) -> None:
        self._rig, self._dice, self._written = rig, dice, False

    def worker(self) -> None:
        self._kill("RayTrainWorker", one=True)

    def worker_mid_checkpoint(self) -> None:
        self._rig.s3_relay.intercept(
            CHECKPOINT, lambda: kill_processes(find_ray_processes("RayTrainWorker")), False
        )

    def reader(self) -> None:
        self._kill("ReadRounds")

    def mailbox(self) -> None:
        self._kill("MessageQueue")

    def train_controller(self) -> None:
        self._kill("TrainController")

    def replica(self) -> None:
        self._rig.wait("not served", self._rig.predict)
        self._kill("ServeReplica")

    def node(self) -> None:
        self._rig.wait_for_commit(WORKERS)
        self._rig.cluster.lose_node(self._dice.choice(self._rig.cluster.nodes))
        self._rig.wait_for_commit(WORKERS - 1)
        self._rig.cluster.add_node()

    def spot_notice(self) -> None:
        """The node stays up meanwhile, so only the drain can have moved its worker."""
        self._rig.wait_for_commit(WORKERS)
        cluster = self._rig.cluster
        node = self._dice.choice(cluster.nodes)
        request_drain(cluster.address, time.time() + 600, node.node_id)
        self._rig.wait_for_commit(WORKERS - 1)
        cluster.lose_node(node)
        cluster.add_node()

    def controller(self) -> None:
        self._rig.kill_controller()
        self._rig.submit()

    def controller_mid_commit(self) -> None:
        """The first time, the entry has been written; the next time it has not."""
        self._written = not self._written
        self._rig.s3_relay.intercept(COMMIT, self._rig.kill_controller, self._written)
        self._rig.submit()

    def second_controller(self) -> None:
        first = self._rig.controller
        self._rig.submit()
        try:
            self._rig.wait("two controllers run", lambda: first.poll() is not None)
        finally:
            first.kill()
        assert first.returncode == SupersededError.exit_code, first.returncode

    def head(self) -> None:
        self._rig.kill_controller()
        self._rig.cluster.stop()
        self._rig.cluster.start()
        self._rig.submit()

    def commit_reply_lost(self) -> None:
        self._rig.s3_relay.intercept(COMMIT, lambda: None, True)

    def kafka_outage(self) -> None:
        with self._rig.sending:
            self._rig.drop_producer()
            self._rig.kafka.stop()
            self._pause()
            self._rig.kafka.start()

    def s3_outage(self) -> None:
        self._rig.s3.process.send_signal(signal.SIGKILL)
        self._rig.s3.stop()
        self._pause()
        self._rig.s3.start()

    def mlflow_outage(self) -> None:
        """It lasts until the next one, which is brief, or the end of the run."""
        relay = self._rig.mlflow_relay
        was_down, relay.down = relay.down, True
        self._pause()
        relay.down = not was_down

    def _kill(self, title: str, one: bool = False) -> None:
        self._rig.wait(f"no {title}", lambda: find_ray_processes(title))
        found = find_ray_processes(title)
        kill_processes([self._dice.choice(found)] if one else found)

    def _pause(self) -> None:
        time.sleep(self._dice.uniform(0.1, 0.9))


KINDS = [name for name in vars(Faults) if not name.startswith("_")]


def schedule(count: int, dice: random.Random) -> list[str]:
    kinds = dice.sample(KINDS, len(KINDS)) * 2 + dice.choices([*CHEAP], [*CHEAP.values()], k=count)
    return dice.sample(kinds[:count], count)


def run(rig: Rig, kinds: list[str], dice: random.Random) -> None:
    began, stop = time.monotonic(), threading.Event()

    def feed() -> None:
        while not stop.wait(0.4):
            rig.send()

    rig.wait("no first fit", lambda: rig.state.round_count)
    for size in (0, 1, 7):
        rounds = rig.state.round_count
        rig.send(size)
        rig.wait("no round", lambda rounds=rounds: rig.state.round_count > rounds)
    faults, feeder = Faults(rig, dice), threading.Thread(target=feed, daemon=True)
    feeder.start()
    try:
        for number, kind in enumerate(kinds, 1):
            if kind not in OUTAGES:
                rig.wait_for_commit()
            print(f"{time.monotonic() - began:5.0f} s  fault {number}: {kind}", flush=True)
            getattr(faults, kind)()
        rig.mlflow_relay.down = False
        rig.wait_for_commit(WORKERS)
    finally:
        stop.set()
        feeder.join()
    rig.send(2)
    rig.wait("rows are left", lambda: rig.state.rows["stream"].read >= rig.sent)
    rig.wait("rounds are left", lambda: not rig.state.open_plans)


def report(rig: Rig, kinds: list[str]) -> None:
    commits = checks.commits(rig.store)
    sizes = Counter(commit.rows["stream"].read for commit in commits)
    fewer = sum(commit.metrics["workers"] < WORKERS for commit in commits)
    assert sizes[0] and sizes[1]
    print(f"{len(kinds)} faults: " + ", ".join(f"{n} {k}" for k, n in Counter(kinds).most_common()))
    print(f"{rig.sent:,} rows in {len(commits):,} commits: {sizes[0]} of no row, ", end="")
    print(f"{sizes[1]} of one row, {fewer} on fewer workers")
    for check in (
        checks.check_each_row_once,
        checks.check_equal_to_replay,
        checks.check_champion_is_served_and_mirrored,
        checks.check_corruption_is_caught,
    ):
        check(rig)
        print("ok:", check.__name__.removeprefix("check_").replace("_", " "), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=KINDS, help="these faults, in this order")
    options = parser.parse_args()
    dice, began = random.Random(options.seed), time.monotonic()
    kinds = options.only or schedule(options.faults, dice)
    directory = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"if it fails, see {directory}/controller.log", flush=True)
    with Rig(directory, options.seed) as rig:
        rig.start()
        run(rig, kinds, dice)
        report(rig, kinds)
    shutil.rmtree(directory)
    print(f"survived, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
