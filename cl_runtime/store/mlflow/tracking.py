"""The locations of a model's MLflow data. Importing this module does not import MLflow."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError
from cl_runtime.extras import make_missing_extra_error

_UNSUPPORTED_SERVICES = {
    **dict.fromkeys(
        ("databricks", "databricks-uc"),
        (
            "Databricks",
            "Unity Catalog requires three-level model names and a typed model signature, and the "
            "workspace registry has no aliases",
        ),
    ),
    "uc": ("Unity Catalog", "it is a registry with no tracking server"),
    "azureml": ("Azure ML", "its plugin, azureml-mlflow 1.62, requires MLflow 3.15 or earlier"),
}
"""By URI scheme: the service's name, and why the mirror cannot use it."""


def get_tracking_uri(config: ModelConfig) -> str | None:
    """None if the mirror is off. The user's own URI can hold credentials."""
    if isinstance(config.mlflow, str):
        return config.mlflow or None
    return make_sqlite_uri(get_database_path(config)) if config.mlflow else None


def validate_tracking_uri(uri: str) -> None:
    """Raise `ConfigError` if `uri` names an unsupported service, or one whose plugin is missing."""
    scheme = uri.partition(":")[0]
    if scheme in _UNSUPPORTED_SERVICES:
        service, reason = _UNSUPPORTED_SERVICES[scheme]
        raise ConfigError(
            f"{service} is not supported: {reason}. Set `mlflow` to true, or to the URI of an "
            "MLflow server, a database or a SageMaker tracking server"
        )
    if scheme == "arn" and not find_spec("sagemaker_mlflow"):
        raise make_missing_extra_error("a SageMaker tracking server", "sagemaker")


@contextmanager
def use_tracking_uri(uri: str) -> Iterator[None]:
    """Set MLflow's global tracking URI temporarily.

    `models:/` URIs and SageMaker's request signer read it, whatever URI a client is given.
    """
    import mlflow

    previous: Any = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(previous)


def make_sqlite_uri(path: Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def get_database_path(config: ModelConfig) -> Path:
    """The default SQLite file, which the models of a store share."""
    return _get_root_directory(config) / "mlflow.db"


def get_artifact_directory(config: ModelConfig) -> Path:
    """The directory for logged models when no tracking server stores them."""
    return _get_root_directory(config) / config.name / "mlflow"


def _get_root_directory(config: ModelConfig) -> Path:
    """SQLite cannot run on S3. A local directory suffices, because the ledger can rebuild it."""
    if not config.store.startswith("s3://"):
        return Path(config.store)
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    name = quote(config.store.removeprefix("s3://").strip("/"), safe="/").replace("/", "+")
    return state_directory / "cl-runtime" / f"s3+{name}"
