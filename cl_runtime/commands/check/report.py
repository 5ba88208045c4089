"""Validate a config against its data and services, without Ray and without lasting writes."""

import logging
import os
from collections.abc import Iterable
from itertools import chain
from typing import Literal

from pydantic import BaseModel

from cl_runtime.commands.check import services
from cl_runtime.commands.check.deployment.steps import list_cluster_steps
from cl_runtime.commands.check.dry_run import DryRun
from cl_runtime.commands.check.services import CheckMessage
from cl_runtime.config.load import ConfigLike, load_config
from cl_runtime.config.watcher import ConfigWatcher
from cl_runtime.errors import ClError

logger = logging.getLogger(__name__)


class Finding(BaseModel):
    """One message of `check` about `subject`, such as the store or the stream."""

    level: Literal["ok", "warning", "error"]
    subject: str
    message: str


class CheckReport(BaseModel):
    """The result of `check`."""

    ok: bool
    """Whether no finding is an error."""
    findings: list[Finding]
    loader_rows_per_second: float | None
    model_rows_per_second: float | None


def check(config: ConfigLike, cluster: str | os.PathLike[str] | None = None) -> CheckReport:
    """Test each source, the store and MLflow, train a few steps, and report the findings.

    `cluster` is a Ray launcher file or a KubeRay manifest, which is checked against the config.
    """
    config, fleet = load_config(config), ConfigWatcher([config]).fleet
    dry_run, topics = DryRun(config), {"log": config.feedback.log, "labels": config.feedback.labels}
    steps = {
        "store": services.check_store(config),
        "history": config.data.history and dry_run.check_source(config.data.history, growing=False),
        "stream": config.data.stream and dry_run.check_source(config.data.stream, growing=True),
        "retention": services.check_stream_retention(config),
        **{
            f"feedback.{k}": url and services.check_feedback(url, config)
            for k, url in topics.items()
        },
        "archive": config.archive and services.check_writable(config.archive),
        "region": services.check_regions(config, fleet),
        "mlflow": services.check_mlflow(config),
        "model": dry_run.check_training(),
    }
    cluster_steps = () if cluster is None else list_cluster_steps(config, cluster)
    findings: list[Finding] = []
    for subject, messages in chain(steps.items(), cluster_steps):
        for level, message in _catch_errors(messages or ()):
            if level == "ok" or all(message != finding.message for finding in findings):
                findings.append(Finding(level=level, subject=subject, message=message))
    return CheckReport(
        ok=all(finding.level != "error" for finding in findings),
        findings=findings,
        loader_rows_per_second=dry_run.loader_rows_per_second,
        model_rows_per_second=dry_run.model_rows_per_second,
    )


def _catch_errors(messages: Iterable[CheckMessage]) -> Iterable[CheckMessage]:
    """Report a step's exception as an error finding, so that the other steps still run."""
    try:
        yield from messages
    except Exception as error:
        logger.debug("a check failed", exc_info=True)
        yield "error", str(error) if isinstance(error, ClError) else repr(error)
