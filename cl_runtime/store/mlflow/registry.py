"""One model in MLflow: an experiment, a run for its ledger, and a registered model."""

import os

# MLflow reads some of these on import. NullPool lets it detect a replaced database file.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
# Otherwise a uv.lock in the working directory replaces the model's requirements.
os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"

import fcntl
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import mlflow.pyfunc
from cachetools import LRUCache
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Run
from mlflow.entities.model_registry import RegisteredModel

from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.promotion.records import Decision
from cl_runtime.store.checkpoints.portable import write_portable
from cl_runtime.store.ledger.entries import Version
from cl_runtime.store.mlflow import model_loader, tracking
from cl_runtime.store.mlflow.packaging import build_source_archive, list_requirements
from cl_runtime.store.model_store import ModelStore

_LOADER_MODULE = "cl_runtime_mlflow_loader"
_CACHED_VERSION_COUNT = 1000


class MetricPoint(NamedTuple):
    """One value of an MLflow metric."""

    name: str
    value: float
    time: float
    step: int


class MlflowRegistry:
    """The MLflow operations that the mirror needs. Each can be retried safely."""

    def __init__(self, config: ModelConfig, store: ModelStore) -> None:
        self._config, self._store, self._name = config, store, config.name
        self._uri = tracking.get_tracking_uri(config) or ""
        self._ledger_id = f"{store.ledger.read_entry(1).time:.6f}"
        """Distinguishes this ledger from an earlier one with the same model name."""
        self._attached_ids: tuple[str, int] | None = None
        self.registered_versions = LRUCache[int, str](_CACHED_VERSION_COUNT)
        """The MLflow version of each recently registered ledger version."""

    def attach(self) -> int:
        """Create the missing MLflow objects, and return the number of entries already copied."""
        if self._config.mlflow is True:
            _create_database(tracking.get_database_path(self._config))
        self._client = MlflowClient(self._uri, self._uri)
        run, model = self._get_or_create_run(), self._get_or_create_model()
        self._run, self._champion = run.info, str(model.aliases.get("champion"))
        if self._attached_ids != (identity := (run.info.run_id, model.creation_timestamp)):
            newest = self._client.search_model_versions(
                self._make_filter(), _CACHED_VERSION_COUNT, order_by=["version_number DESC"]
            )
            self.registered_versions.clear()
            self.registered_versions.update(
                (int(v.tags["ledger_version"]), str(v.version)) for v in newest[::-1]
            )
            self._attached_ids = identity
        run_id, _, copied_count = model.tags.get("mirrored", "").partition(":")
        return int(copied_count) if run_id == run.info.run_id else 0

    def record_progress(self, entry_count: int) -> None:
        """The tag includes the run id, so that losing the run or the model restarts the copy."""
        progress = f"{self._run.run_id}:{entry_count}"
        self._client.set_registered_model_tag(self._name, "mirrored", progress)

    def log_metrics(self, points: list[MetricPoint]) -> None:
        """Idempotent: MLflow ignores a point that it already has."""
        metrics = [Metric(p.name, p.value, int(p.time * 1000), p.step) for p in points]
        self._client.log_batch(self._run.run_id, metrics, synchronous=True)

    def set_champion_alias(self, number: int | None) -> None:
        if number is not None and (version := self.register_version(number)) != self._champion:
            self._client.set_registered_model_alias(self._name, "champion", version)
            self._champion = version

    def register_version(self, number: int, decision: Decision | None = None) -> str:
        """Register version `number` unless it exists, and return its MLflow version."""
        tags = _make_decision_tags(decision) if decision else {}
        version = self.registered_versions.get(number) or self._find_version(number)
        if version is None:
            created = self._create_version(self._store.ledger.read_version(number), tags)
            version, tags = self._find_version(number) or created, {}
        self.registered_versions[number] = version
        for key, value in tags.items():
            self._client.set_model_version_tag(self._name, version, key, value)
        return version

    def _get_or_create_run(self) -> Run:
        client = self._client
        if (experiment := client.get_experiment_by_name(self._name)) is None:
            is_server = self._uri.startswith(("http", "arn:"))
            artifact_uri = (
                None if is_server else tracking.get_artifact_directory(self._config).as_uri()
            )
            experiment = client.get_experiment(client.create_experiment(self._name, artifact_uri))
        elif experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        runs = client.search_runs(
            [experiment.experiment_id],
            f"tags.ledger = '{self._ledger_id}'",
            order_by=["start_time"],
        )
        for duplicate in runs[1:]:
            client.delete_run(duplicate.info.run_id)
        if runs:
            return runs[0]
        tags = {"ledger": self._ledger_id, "store": self._store.blobs.location}
        return client.create_run(experiment.experiment_id, tags=tags, run_name=self._name)

    def _get_or_create_model(self) -> RegisteredModel:
        try:
            return self._client.get_registered_model(self._name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return self._client.create_registered_model(self._name)

    def _make_filter(self) -> str:
        return f"name = '{self._name}' AND tags.ledger = '{self._ledger_id}'"

    def _find_version(self, number: int) -> str | None:
        """Also deletes duplicates, which a delayed request or a second mirror can create."""
        query = f"{self._make_filter()} AND tags.ledger_version = '{number}'"
        versions = sorted(int(v.version) for v in self._client.search_model_versions(query))
        for duplicate in versions[1:]:
            self._client.delete_model_version(self._name, str(duplicate))
        return str(versions[0]) if versions else None

    def _create_version(self, version: Version, tags: dict[str, str]) -> str:
        path = f"versions/{version.number}"
        with tempfile.TemporaryDirectory() as directory:
            model = _save_model(self._store, version, Path(directory))
            self._client.log_artifacts(self._run.run_id, str(model), path)
        version_tags = {
            "ledger": self._ledger_id,
            "ledger_version": version.number,
            "parent": version.parent or "none",
            "checkpoint": version.checkpoint,
        }
        created = self._client.create_model_version(
            self._name,
            f"{self._run.artifact_uri}/{path}",
            self._run.run_id,
            {**version_tags, **tags},
            description=f"Version {version.number} in the ledger",
        )
        return str(created.version)


def _save_model(store: ModelStore, version: Version, directory: Path) -> Path:
    """Write `version` as a pyfunc model under `directory`, and return the model's path."""
    data, model = directory / "version", directory / "model"
    loader = shutil.copyfile(model_loader.__file__, directory / f"{_LOADER_MODULE}.py")
    requirements: list[str] = []
    if config := write_portable(store, version, data):
        # It has the name of the weights, so that garbage collection expires both.
        (data / f"{version.checkpoint}.zip").write_bytes(build_source_archive())
        reads_s3 = config.features.live and config.store.startswith("s3://")
        requirements = list_requirements(config, *(["boto3"] if reads_s3 else []))
    mlflow.pyfunc.save_model(
        model, _LOADER_MODULE, str(data), code_paths=[str(loader)], pip_requirements=requirements
    )
    return model


def _make_decision_tags(decision: Decision) -> dict[str, str]:
    evidence = decision.model_dump_json(exclude={"outcome"}, exclude_none=True)
    return {"verdict": decision.outcome, "evidence": evidence[:5000]}


def _create_database(path: Path) -> None:
    """Create it under a temporary name, because MLflow cannot resume an interrupted migration."""
    if path.exists() and path.stat().st_size:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(".mlflow.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists() and path.stat().st_size:
            return
        for leftover in path.parent.glob(".mlflow-*"):
            leftover.unlink()
        temporary = path.with_name(f".mlflow-{os.urandom(8).hex()}.db")
        MlflowClient(tracking.make_sqlite_uri(temporary)).search_experiments()
        temporary.replace(path)
