"""Checks of the store, MLflow and topics."""

import math
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.model import ModelConfig
from cl_runtime.controller.fleet.regions import list_region_warnings
from cl_runtime.controller.preflight import run_preflight_checks
from cl_runtime.data.sources.kafka.topic import KafkaTopic
from cl_runtime.errors import ClError, ConfigError, UnavailableError
from cl_runtime.store.blobs.blob_store import open_blob_store
from cl_runtime.store.ledger.ledger import strip_credentials
from cl_runtime.store.mlflow.tracking import use_tracking_uri, validate_tracking_uri
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.status import read_status

CheckMessage = tuple[Literal["ok", "warning", "error"], str]


def check_store(config: ModelConfig) -> Iterator[CheckMessage]:
    yield from check_writable(config.store)
    if (status := read_status(ModelStore(config))).rounds:
        yield "ok", f"{config.name} resumes from round {status.rounds:,}"
    if reason := status.paused or status.hold:
        yield "warning", f"{config.name} needs manual action: {reason}"
    # `DryRun.check_source` checks the history.
    data = config.data.model_copy(update={"history": None})
    run_preflight_checks([config.model_copy(update={"data": data})])


def check_writable(location: str) -> Iterator[CheckMessage]:
    with ExitStack() as stack:
        probe = f"{location.rstrip('/')}/_check-{uuid.uuid4().hex}"
        if "://" not in location:
            probe = stack.enter_context(_create_temporary_directory(Path(location)))
        blobs = open_blob_store(probe)
        created = blobs.create("probe", b"1")
        stack.callback(blobs.delete, ["probe"])
        if not created or blobs.create("probe", b"2") or blobs.get("probe") != b"1":
            raise ConfigError(f"{location} does not support create-if-absent writes")
    yield "ok", f"{location} can be written"


def check_regions(config: ModelConfig, fleet: FleetConfig) -> Iterator[CheckMessage]:
    for warning in list_region_warnings(config, fleet):
        yield "warning", warning


def check_mlflow(config: ModelConfig) -> Iterator[CheckMessage]:
    """Only connect to a database URI, since MLflow's client would create its tables."""
    if not isinstance(uri := config.mlflow, str) or not uri:
        yield "ok", "a SQLite file that `run` makes" if uri else "off"
        return
    validate_tracking_uri(uri)
    scheme, display_uri = urlsplit(uri).scheme, strip_credentials(uri)
    allows_files = os.getenv("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1")
    if scheme in ("", "file") and not allows_files:
        raise ConfigError(
            f"MLflow refuses its file store, {display_uri}: use sqlite:///PATH/mlflow.db"
        )
    if scheme in ("", "file", "sqlite"):
        path = uri.rpartition("://")[2].removeprefix("/" * (scheme == "sqlite"))
        _create_temporary_directory(Path(path).resolve().parent).cleanup()
        yield "ok", f"{display_uri} can be written"
        return
    import sqlalchemy

    from cl_runtime.store.mlflow import mirror_process, registry

    try:
        if scheme.startswith(("postgres", "mysql", "mssql")):
            sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()
        else:
            with use_tracking_uri(uri):
                registry.MlflowClient(uri, uri).search_registered_models(max_results=1)
    except Exception as error:
        raise UnavailableError(
            f"{display_uri} does not answer: {mirror_process.describe_error(error)}"
        ) from None
    yield "ok", f"{display_uri} answers"


def check_stream_retention(config: ModelConfig) -> Iterator[CheckMessage]:
    """Check retention against trigger delays, unless ingestion copies rows out of the topic."""
    if not (url := config.data.stream or "").startswith("kafka://"):
        return
    with closing(KafkaTopic(url)) as topic:
        try:
            topic.waiting({})
        except ClError:
            return  # The stream's own check reports a topic that cannot be read.
        retention, triggers = topic.fetch_retention(), config.triggers
        if retention is None:
            yield _describe_unknown_retention(url)
            return
        duration = "ever" if retention == math.inf else format_duration(retention)
        yield "ok", f"{url} keeps records for {duration}"
        if retention == math.inf or config.uses_ingestion:
            return
        for key in "schedule", "cooldown":
            if isinstance(wait := getattr(triggers, key), float) and wait >= retention:
                duration = format_duration(wait)
                yield "error", f"triggers.{key} is {duration}: rows would expire untrained"
        if triggers.max_wait >= retention:
            wait = format_duration(triggers.max_wait)
            yield "warning", f"triggers.max_wait is {wait}: on a quiet day, rows would expire"
        if (
            config.retrain
            and (rate := _measure_record_rate(topic))
            and config.retrain.window / rate > retention
        ):
            span = f"about {format_duration(config.retrain.window / rate)} of this topic"
            yield "error", f"retrain.window is {span}: shorten it, or keep the rows with `archive`"


def check_feedback(url: str, config: ModelConfig) -> Iterator[CheckMessage]:
    if not url.startswith("kafka://"):
        yield from check_writable(url)
        return
    with closing(KafkaTopic(url)) as topic:
        topic.waiting({})
        retention, window = topic.fetch_retention(), config.feedback.window
    yield "ok", f"{url} answers"
    if config.data.stream:
        return
    if retention is None:
        yield _describe_unknown_retention(url)
    elif window > retention:
        lengths = f"feedback.window is {format_duration(window)}, "
        lengths += f"and {url} keeps only {format_duration(retention)}"
        yield "error", f"{lengths}: after an outage, records would expire before the join"


def _describe_unknown_retention(url: str) -> CheckMessage:
    return "warning", f"the retention of {url} is not checked: the Kafka user lacks DescribeConfigs"


def format_duration(seconds: float) -> str:
    """
    >>> format_duration(5400), format_duration(0.5)
    ('1.5h', '0.5s')
    """
    units = {"d": 86_400, "h": 3600, "m": 60}
    unit = next((unit for unit, size in units.items() if seconds >= size), "s")
    return f"{round(seconds / units.get(unit, 1), 1):g}{unit}"


def _measure_record_rate(topic: KafkaTopic) -> float | None:
    """Return the records per second between the topic's oldest and newest record."""
    spans = topic.waiting({})
    ends = [s.model_copy(update={"stop": min(s.start + 8, s.stop)}) for s in spans]
    times = topic.fetch_records(ends)["timestamp"].tolist()
    ends = [s.model_copy(update={"start": max(s.stop - 8, s.start)}) for s in spans]
    times += topic.fetch_records(ends)["timestamp"].tolist()
    seconds = (max(times, default=0) - min(times, default=0)) / 1000
    return sum(span.size for span in spans) / seconds if seconds else None


def _create_temporary_directory(directory: Path) -> "tempfile.TemporaryDirectory[str]":
    """Create a temporary directory in `directory`, or in its nearest existing ancestor."""
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        return tempfile.TemporaryDirectory(dir=nearest, prefix=".check-")
    except OSError as error:
        raise ConfigError(f"{directory} cannot be written: {error.strerror}") from None
