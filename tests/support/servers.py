"""Real servers on loopback. Import the fixtures you use, with the ones they depend on."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from cl_runtime.data import s3

KEY, SECRET = "testing", "testing-secret"
KAFKA_LIBRARY_DIRECTORY = Path(__file__).parents[2] / ".tools/kafka/libs"
_MINIO_DIRECTORY = Path(__file__).parents[2] / ".tools/minio/bin"
_KAFKA_JVM_OPTIONS = ("-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
_KAFKA_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "num.network.threads": 1,
    "num.io.threads": 2,
    "log.cleaner.dedupe.buffer.size": 2 << 20,
    "log.cleaner.backoff.ms": 200,
    "log.index.size.max.bytes": 1 << 20,
    # A broker that was killed cannot register again until its session has expired.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 6000,
}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_program(program):
    directories = [str(Path(sys.executable).parent), os.environ["PATH"], str(_MINIO_DIRECTORY)]
    return shutil.which(program, path=os.pathsep.join(directories))


class Server:
    """A process that can be stopped, and started again on the same port and data."""

    def __init__(self, command, port, environment=None, health=None, log_path=os.devnull):
        self.command, self.port, self.health = [str(part) for part in command], port, health
        self.environment = {**os.environ, **(environment or {})}
        self.address, self.log_path = f"127.0.0.1:{port}", Path(log_path)

    def start(self):
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, env=self.environment, start_new_session=True, stdout=log, stderr=log
            )
        try:
            self._wait_until(ready=True)
        except BaseException:
            self._send_signal(signal.SIGKILL)
            raise
        return self

    def stop(self, signal_number=signal.SIGTERM):
        self._send_signal(signal_number)
        self._wait_until(ready=False)

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    def _send_signal(self, signal_number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)
        self.process.wait()

    def _is_ready(self):
        try:
            socket.create_connection(("127.0.0.1", self.port), 1).close()
            if self.health:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                opener.open(f"http://{self.address}{self.health}", timeout=5).close()
        except OSError:
            return False
        return True

    def _wait_until(self, ready):
        deadline = time.monotonic() + 180
        while self._is_ready() != ready:
            if time.monotonic() > deadline or (ready and self.process.poll() is not None):
                action, log = "start" if ready else "stop", self.log_path.read_text()[-4000:]
                raise RuntimeError(f"{self.command[0]} did not {action}\n{log}")
            time.sleep(0.05)


class KafkaServer(Server):
    """An Apache Kafka broker that is its own KRaft controller.

    `listeners` maps the names of further listeners to their security protocols, and `addresses`
    has the HOST:PORT of each. `properties` and `jvm_options` add to the broker's settings.
    """

    def __init__(self, directory, listeners=None, properties=None, jvm_options=()):
        java = find_program("java")
        if not java or not KAFKA_LIBRARY_DIRECTORY.is_dir():
            raise RuntimeError("Apache Kafka is not installed: run scripts/install_kafka.sh")
        directory = Path(directory).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        ports = {name: find_free_port() for name in protocols}
        self.addresses = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        self.data_directory = directory / "data"
        settings = _KAFKA_PROPERTIES | {
            "log.dirs": self.data_directory,
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "listeners": ",".join(f"{name}://{self.addresses[name]}" for name in protocols),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            **(properties or {}),
        }
        properties_path = directory / "server.properties"
        properties_path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        jvm = [java, *_KAFKA_JVM_OPTIONS, *jvm_options, "-cp", f"{KAFKA_LIBRARY_DIRECTORY}/*"]
        jvm += [f"-Djava.io.tmpdir={directory}", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
        cluster_id = f"c{uuid.uuid4().hex[:20]}A"
        options = ["--config", properties_path, "--cluster-id", cluster_id]
        subprocess.run(
            [*jvm, "kafka.tools.StorageTool", "format", *options],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        command = [*jvm, "kafka.Kafka", properties_path]
        super().__init__(command, ports["PLAINTEXT"], log_path=directory / "broker.log")

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)


def create_kafka_server(directory):
    return KafkaServer(directory)


def create_s3_server(directory):
    """MinIO, or moto's server where that is not installed."""
    port = find_free_port()
    if not (minio := find_program("minio")):
        return Server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port)
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    return Server(
        [minio, "server", directory, "--address", f"127.0.0.1:{port}"],
        port,
        {f"MINIO_{name}": value for name, value in settings.items()},
        health="/minio/health/cluster",
    )


def create_mlflow_server(directory):
    port = find_free_port()
    command = ["nice", sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1"]
    command += ["--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{directory}/mlflow.db"]
    command += ["--artifacts-destination", directory / "artifacts"]
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return Server(command, port, settings, health="/health", log_path=directory / "mlflow.log")


def get_s3_environment(server):
    return {
        "AWS_ENDPOINT_URL": f"http://{server.address}",
        "AWS_ENDPOINT_URL_S3": f"http://{server.address}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


@pytest.fixture(scope="session")
def kafka_broker(tmp_path_factory):
    """HOST:PORT. CL_TEST_KAFKA names another broker to test against."""
    if other := os.environ.get("CL_TEST_KAFKA"):
        yield other
        return
    with create_kafka_server(tmp_path_factory.mktemp("kafka")) as server:
        yield server.address


@pytest.fixture(scope="session")
def s3_service(tmp_path_factory):
    with create_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_bucket(s3_service, monkeypatch):
    """The URL of a new bucket, with the environment set to reach it."""
    for name, value in get_s3_environment(s3_service).items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    s3.create_boto_client().create_bucket(Bucket=bucket)
    return f"s3://{bucket}"
