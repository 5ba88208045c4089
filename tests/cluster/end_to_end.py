"""`make cluster-test`: Ray's autoscaler, Apache Kafka, MinIO and MLflow on one machine.

The file name keeps it out of `make test`.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime, timedelta
from itertools import islice

import httpx
import pytest
import ray
import yaml
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from ray.job_submission import JobSubmissionClient

from cl_runtime.cluster.nodes import list_live_nodes
from cl_runtime.cluster.provisioner import wait_for_serving_node
from cl_runtime.cluster.ray_internals import get_autoscaler_status
from cl_runtime.cluster.workers.worker_group_manager import WorkerGroupManager
from cl_runtime.config.load import load_config
from cl_runtime.config.sections.workers import WorkersConfig
from cl_runtime.data import s3
from cl_runtime.demo.flights import FEATURES, load_flights
from cl_runtime.store.model_store import ModelStore
from tests.support import servers
from tests.support.autoscaling import (
    JOB_ID,
    ROOT,
    AutoscalingCluster,
    define_node_type,
    isolate_processes,
)
from tests.support.metadata import serve_metadata
from tests.support.waiting import wait_until

NAME = "flights"
PARTITION_COUNT = 3
BATCH_ROW_COUNT = 200
MAX_ROW_COUNT = 1 << 18
"""The replay buffer holds this many rows, so it ends as a record of every row that was trained."""
STEP_TIMEOUT = 240
NODE_TYPES = {
    "spot-a-scarce": define_node_type("spot", "a", priority=2),
    "spot-a": define_node_type("spot", "a", priority=1),
    "spot-b": define_node_type("spot", "b"),
    "on-demand-a": define_node_type("on-demand", "a"),
}


class Deployment(ExitStack):
    """The servers, the cluster, and a job that learns from the flights sent to a topic."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self._started_at = directory, time.monotonic()
        self.http_port, self.sent_count = servers.find_free_port(), 0
        flights = load_flights().dropna(subset="late")[["id", *FEATURES, "late"]]
        self._flights = iter(flights[:MAX_ROW_COUNT].to_dict("records"))

    def start(self):
        assert servers.find_program("minio"), "MinIO is not installed: run scripts/install_minio.sh"
        self.kafka = self.enter_context(servers.create_kafka_server(self.directory / "kafka"))
        minio = self.enter_context(servers.create_s3_server(self.directory / "minio"))
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            os.environ.pop(name, None)
        os.environ.update(servers.get_s3_environment(minio))
        s3.create_boto_client().create_bucket(Bucket=NAME)
        self.mlflow = self.enter_context(servers.create_mlflow_server(self.directory))
        with closing(KafkaAdminClient(bootstrap_servers=self.kafka.address)) as admin:
            topic = {"num_partitions": PARTITION_COUNT, "replication_factor": 1}
            admin.create_topics({NAME: topic})
        self._producer = KafkaProducer(bootstrap_servers=self.kafka.address)
        self.callback(self._producer.close, timeout=5)
        self.cluster = self.enter_context(AutoscalingCluster(self.directory, NODE_TYPES))
        self.log_step("Kafka, MinIO, MLflow and the head are running")

    def submit_job(self):
        checkout = self.directory / "checkout"
        for name in ("cl_runtime", "jobs"):
            shutil.copytree(ROOT / name, checkout / name, ignore=lambda *_: ["__pycache__"])
        (checkout / "flights.yaml").write_text(yaml.safe_dump(self._build_config()))
        self.store = ModelStore(load_config(checkout / "flights.yaml"))
        self.send_flights()
        arguments = ("jobs/run.py", "flights.yaml", "--port", self.http_port)
        self.job_log_path = self.cluster.submit_job(checkout, *arguments)
        self._jobs = JobSubmissionClient(self.cluster.job_server_url)

    def send_flights(self):
        receipts = [
            self._producer.send(NAME, json.dumps(row).encode(), key=row["dest"].encode())
            for row in islice(self._flights, BATCH_ROW_COUNT)
        ]
        for receipt in receipts:
            receipt.get(STEP_TIMEOUT)
        self.sent_count += len(receipts)

    def read_state(self):
        self.store.ledger.refresh()
        return self.store.ledger.state

    def read_job_log(self):
        return self.job_log_path.read_text() if self.job_log_path.exists() else ""

    def get_worker_nodes(self):
        """The nodes that worker groups have reserved. Only their bundles request memory."""
        return [
            node_id
            for group in ray.util.placement_group_table().values()
            if group["state"] == "CREATED" and "memory" in group["bundles"][0]
            for node_id in group["bundles_to_node_id"].values()
        ]

    def wait_until(self, description, condition, send=True):
        """Poll, and meanwhile send flights. It fails at once if the job or its learning ends."""
        deadline = time.monotonic() + STEP_TIMEOUT
        while not condition():
            job_status, ledger_state = self._jobs.get_job_status(JOB_ID), self.read_state()
            has_crashed = "training crashed" in str(ledger_state.paused)
            if job_status.is_terminal() or has_crashed or time.monotonic() > deadline:
                state = f"job: {job_status}, nodes: {self.cluster.get_node_types()}"
                pytest.fail(f"expected: {description}\n{state}\n{self.read_job_log()}")
            if send:
                self.send_flights()
            time.sleep(1)
        self.log_step(description)

    def wait_for_training(self, *expected_types, without=None):
        """Until workers on these node types, none on the node `without`, have committed."""

        def is_placed():
            node_ids, node_types = self.get_worker_nodes(), self.cluster.get_node_types()
            found_types = Counter(map(node_types.get, node_ids))
            return without not in node_ids and found_types == Counter(expected_types)

        self.wait_until(f"workers are on {' and '.join(expected_types)}", is_placed)
        self.wait_for_commit(len(expected_types))

    def wait_for_commit(self, worker_count):
        earlier_count = self.sent_count

        def is_committed():
            state = self.read_state()
            is_new = state.rows["stream"].trained > earlier_count
            return is_new and state.metrics["workers"] == worker_count

        self.wait_until(f"{worker_count} workers have committed new flights", is_committed)

    def interrupt_node(self, node_id):
        """Run the node's spot watcher, which exits once it has drained the node."""
        deadline = datetime.now(UTC) + timedelta(seconds=STEP_TIMEOUT)
        notice = json.dumps({"action": "terminate", "time": f"{deadline:%Y-%m-%dT%H:%M:%SZ}"})
        with serve_metadata() as metadata:
            metadata.replies += [(404, ""), (200, notice)]
            command = [sys.executable, "-m", "cl_runtime.cluster.spot", "--node", node_id]
            command += ["--metadata", metadata.address, "--ray", self.cluster.gcs_address]
            subprocess.run(command, check=True, timeout=STEP_TIMEOUT)

    def predict(self):
        url = f"http://127.0.0.1:{self.http_port}/v1/models/{NAME}/predict"
        row = {"carrier": "UA", "origin": "EWR", "dest": "SFO", "hour": 18, "distance": 2565}
        with suppress(httpx.HTTPError):
            response = httpx.post(url, json={"rows": [row]}, trust_env=False)
            return response.raise_for_status().json()["predictions"][0]
        return {}

    def get_mlflow_champion(self):
        url = f"http://{self.mlflow.address}/api/2.0/mlflow/registered-models/alias"
        with suppress(httpx.HTTPError):
            response = httpx.get(url, params={"name": NAME, "alias": "champion"}, trust_env=False)
            tags = response.raise_for_status().json()["model_version"]["tags"]
            return next(int(tag["value"]) for tag in tags if tag["key"] == "ledger_version")
        return None

    def read_topic_ids(self):
        """With a plain consumer, not the product's reader."""
        partitions = [TopicPartition(NAME, index) for index in range(PARTITION_COUNT)]
        with closing(KafkaConsumer(bootstrap_servers=self.kafka.address)) as consumer:
            consumer.assign(partitions)
            consumer.seek_to_beginning()
            end_offsets, ids = consumer.end_offsets(partitions), []
            while any(consumer.position(each) < end_offsets[each] for each in partitions):
                for records in consumer.poll(timeout_ms=1000).values():
                    ids += [json.loads(record.value)["id"] for record in records]
        return ids

    def log_step(self, description):
        print(f"{time.monotonic() - self._started_at:4.0f} s  {description}", flush=True)

    def _build_config(self):
        return {
            "name": NAME,
            "store": f"s3://{NAME}/store",
            "mlflow": f"http://{self.mlflow.address}",
            "data": {"stream": f"kafka://{self.kafka.address}/{NAME}"},
            "label": {"column": "late", "task": "binary"},
            "features": {
                "numeric": ["id", "distance", "hour"],  # With `id`, replay rows can be identified.
                "categorical": ["carrier", "origin", "dest", "hour", "weekday"],
            },
            "training": {"replay_rows": MAX_ROW_COUNT},
            "triggers": {"min_rows": 1},
            "workers": {"count": 2, "on_demand_after": 10, "idle_timeout": 30},
            # Either would rightly keep rows out of the replay buffer.
            "gate": {"restart_after": 0},
            "guards": {"labels": False},
        }


def test_flights_are_trained_exactly_once_through_node_and_broker_failures():
    with isolate_processes() as directory, Deployment(directory) as deployment:
        deployment.start()
        cluster, wait_until = deployment.cluster, deployment.wait_until
        assert not cluster.get_node_types()
        cluster.set_refused_types("spot-a-scarce")
        deployment.submit_job()
        deployment.wait_for_training("spot-a", "spot-a")
        assert "node type spot-a-scarce was refused" in deployment.read_job_log()

        deployment.log_step("sending an interruption notice")
        interrupted_node = deployment.get_worker_nodes()[0]
        deployment.interrupt_node(interrupted_node)
        deployment.wait_for_training("spot-a", "spot-a", without=interrupted_node)
        cluster.kill_node(interrupted_node)
        assert "a node is draining" in deployment.read_job_log()

        deployment.log_step("refusing all spot types, and killing a node")
        cluster.set_refused_types("spot-a-scarce", "spot-a", "spot-b")
        surviving_node = deployment.get_worker_nodes()[0]
        for node_id in cluster.get_node_types().keys() - {surviving_node}:  # Any spare node too.
            cluster.kill_node(node_id)
        deployment.wait_for_training("spot-a", "on-demand-a")

        deployment.log_step("restarting the broker")
        deployment.kafka.stop()
        deployment.kafka.start()
        deployment.wait_for_commit(2)

        deployment.log_step("offering spot nodes in another zone")
        cluster.set_refused_types("spot-a-scarce", "spot-a")
        deployment.wait_for_training("spot-b", "spot-b")

        def get_champion():
            return deployment.read_state().promotion_state.champion

        wait_until("a challenger has been promoted", lambda: get_champion() > 1)
        topic_ids = deployment.read_topic_ids()
        assert len(topic_ids) == deployment.sent_count
        wait_until(
            f"all {len(topic_ids):,} records are committed",
            lambda: deployment.read_state().rows["stream"].read >= len(topic_ids),
            send=False,
        )
        cluster.set_idle_timeout(2)
        wait_until("all nodes are released", lambda: not cluster.get_node_types(), send=False)

        state = deployment.read_state()
        assert state.rows["stream"].read == state.rows["stream"].trained == len(topic_ids)
        replay_rows = deployment.store.checkpoints.load(state.checkpoint).tensors["replay/numbers"]
        assert sorted(replay_rows[:, 0].tolist()) == sorted(topic_ids)
        deployment.log_step("each record of the topic was trained exactly once")

        def is_champion_published():
            served_version = deployment.predict().get("version")
            return served_version == deployment.get_mlflow_champion() == get_champion() > 1

        wait_until("the champion is served and in MLflow", is_champion_published, send=False)
        assert 0 < deployment.predict()["prediction"] < 1


def test_gpu_and_serving_nodes_are_added_from_zero():
    """The GPU is only a logical resource, so no worker is started on it."""
    node_types = {
        "cpu": define_node_type("spot"),
        "gpu": define_node_type("spot", gpu_count=1),
        "serve": define_node_type("on-demand", role="serve"),
    }
    with isolate_processes() as directory, AutoscalingCluster(directory, node_types) as cluster:
        manager = WorkerGroupManager(WorkersConfig(device="auto"), lambda: None)

        def list_nodes(resources, _):
            return [
                node.to_placement_node(resources, Counter(), Counter())
                for node in list_live_nodes().values()
            ]

        assert manager.select_group_nodes(list_nodes, False, get_autoscaler_status) == []
        manager.request_nodes(list_nodes(manager.resources, []), get_autoscaler_status)
        assert wait_for_serving_node()
        wait_until(manager.provisioner.demand.get_granted_resources)
        assert sorted(cluster.get_node_types().values()) == ["gpu", "serve"]
