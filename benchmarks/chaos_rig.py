"""What the chaos run breaks: Kafka, S3, MLflow, a three-node Ray, and a model that is fed rows."""

import json
import os
import random
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import yaml
from kafka import KafkaAdminClient, KafkaProducer

from benchmarks.chaos_relay import Relay
from cl_runtime.config.load import load_config
from cl_runtime.data import s3
from cl_runtime.data.sources.kafka import connection
from cl_runtime.errors import UnavailableError
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.model_store import ModelStore
from tests.support import servers
from tests.support.clusters import LocalCluster, start_controller

WORKERS = 2
MAX_ROWS = 1 << 18
"""The replay buffer holds this many, so it ends up as a record of every row that was trained."""
BATCHES = (0, 1, 1, 2, 3, 7, 13, 31, 61)
"""Sizes of the batches sent. 0 is a tombstone: an offset, and so a round, without a row."""


class Rig(ExitStack):
    def __init__(self, directory: Path, seed: int) -> None:
        super().__init__()
        self.directory, self._dice, self.port = (
            directory,
            random.Random(seed),
            servers.find_free_port(),
        )
        self.sent = 0
        self.sending = threading.Lock()
        """Held to keep the producer, which is not under test, out of a broker's outage."""
        self.controller: subprocess.Popen | None = None
        self._producer: KafkaProducer | None = None

    def start(self) -> None:
        self.kafka = self.enter_context(servers.create_kafka_server(self.directory / "kafka"))
        self.s3 = self.enter_context(servers.create_s3_server(self.directory / "s3"))
        mlflow = servers.create_mlflow_server(self.directory)
        self.s3_relay, self.mlflow_relay = Relay(self.s3.port), Relay(mlflow.port)
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            os.environ.pop(name, None)
        os.environ.update(servers.get_s3_environment(self.s3_relay))
        s3.create_boto_client().create_bucket(Bucket="chaos")
        self.topic = f"kafka://{self.kafka.address}/rows"
        with closing(connection.create_client(KafkaAdminClient, self.topic)) as admin:
            admin.create_topics({"rows": {"num_partitions": 3, "replication_factor": 1}})
        (self.directory / "chaos.yaml").write_text(yaml.safe_dump(self._settings()))
        self.config = load_config(self.directory / "chaos.yaml")
        self.store = ModelStore(self.config)
        self.cluster = self.enter_context(LocalCluster(WORKERS))
        self.callback(self.kill_controller)
        self.callback(self.drop_producer)
        self.send(257)
        self.submit()
        self.enter_context(mlflow)

    def submit(self) -> None:
        paths = self.directory / "chaos.yaml", self.directory / "controller.log"
        self.controller = start_controller(*paths, "--port", self.port)

    def kill_controller(self) -> None:
        if self.controller:
            self.controller.kill()
            self.controller.wait()

    def send(self, count: int | None = None) -> None:
        """Each row carries its serial number as a feature."""
        count = self._dice.choice(BATCHES) if count is None else count
        with self.sending:
            self._producer = self._producer or KafkaProducer(
                **connection.build_settings(self.topic)
            )
            values = [self._row(serial) for serial in range(self.sent, self.sent + count)]
            receipts = [
                self._producer.send("rows", value, b"key", partition=self._dice.randrange(3))
                for value in values or [None]
            ]
            for receipt in receipts:
                receipt.get(60)
            self.sent += count

    def drop_producer(self) -> None:
        if self._producer:
            self._producer.close()
            self._producer = None

    @property
    def state(self) -> LedgerState:
        with suppress(UnavailableError):
            self.store.ledger.refresh()
        return self.store.ledger.state

    def wait(self, what: str, condition: Callable[[], object], timeout: float = 240) -> None:
        """A controller that met an outage as it started is submitted again, like a job."""
        deadline = time.monotonic() + timeout
        while not condition():
            if (code := self.controller.poll()) == UnavailableError.exit_code:
                self.submit()
            elif code is not None:
                raise AssertionError(f"the controller exited with code {code}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{what}; paused: {self.state.paused}")
            time.sleep(0.1)

    def wait_for_commit(self, workers: int | None = None) -> None:
        """Until rows that are sent after this call are committed."""
        before = self.sent

        def committed() -> bool:
            state = self.state
            sized = workers in (None, state.metrics.get("workers"))
            return sized and state.rows["stream"].trained > before

        self.wait("no commit", committed)

    def predict(self, **more: int) -> dict | None:
        """An answer, or {} for a refusal by a replica, or None if there is no replica."""
        url = f"http://127.0.0.1:{self.port}/v1/models/chaos/predict"
        body = {"rows": [{"serial": 1, "x": 0.5, "shop": 1}], **more}
        with suppress(httpx.TransportError, ValueError):
            return httpx.post(url, json=body, trust_env=False).json().get("predictions", [{}])[0]
        return None

    def _row(self, serial: int) -> bytes:
        x = self._dice.gauss()
        label = int(x + self._dice.gauss() > 0)
        return json.dumps({"serial": serial, "x": x, "shop": serial % 11, "y": label}).encode()

    def _settings(self) -> dict:
        return {
            "name": "chaos",
            "store": "s3://chaos/store",
            "mlflow": f"http://{self.mlflow_relay.address}",
            "data": {"stream": self.topic},
            "label": {"column": "y"},
            "features": {"numeric": ["serial", "x"], "categorical": ["shop"]},
            "training": {"epochs": 2, "batch_size": 64, "replay_rows": MAX_ROWS},
            "triggers": {"min_rows": 1},
            "workers": {"count": WORKERS},
            # Either would rightly take rows out of the replay buffer's record.
            "gate": {"restart_after": 0},
            "guards": {"labels": False},
        }
