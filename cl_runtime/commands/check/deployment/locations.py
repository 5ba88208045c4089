"""Checks that the cluster's nodes can reach the store, the data, the topics and MLflow."""

import os
from collections.abc import Iterator
from pathlib import PurePath
from urllib.parse import urlsplit

from cl_runtime.commands.check.deployment.cluster_file import ClusterFile, NodeType
from cl_runtime.commands.check.services import CheckMessage
from cl_runtime.config.model import ModelConfig
from cl_runtime.serving.http.access import is_loopback


def list_written_locations(config: ModelConfig) -> dict[str, str]:
    """Locations by config key."""
    locations = {
        "store": config.store,
        "archive": config.archive,
        "feedback.log": config.feedback.log,
        "feedback.labels": config.feedback.labels,
    }
    return {key: location for key, location in locations.items() if location}


def list_read_locations(config: ModelConfig) -> dict[str, str]:
    """Locations by config key."""
    locations = {"data.history": config.data.history, "data.stream": config.data.stream}
    return {key: location for key, location in locations.items() if location}


def check_directories(config: ModelConfig, cluster: ClusterFile) -> Iterator[CheckMessage]:
    fix = "use an s3:// prefix, or a directory that every node mounts"
    for key, location in list_written_locations(config).items():
        if "://" in location or all(_is_mounted(location, t) for t in cluster.node_types):
            continue
        # The machines of an on-premises cluster can have mounts that its file does not show.
        if cluster.provider == "local" and (key != "store" or "store" in config.model_fields_set):
            yield "warning", f"{key} is the directory {location}: mount it on every machine"
        else:
            yield "error", f"{key} is the directory {location}, which the nodes do not share: {fix}"
    for key, location in list_read_locations(config).items():
        if "://" in location or _is_mounted(location, cluster.head) or cluster.provider == "local":
            continue
        # `ray job submit --working-dir` uploads a copy, which is enough for a history.
        if key == "data.stream" or cluster.provider == "kuberay":
            yield "warning", f"{key} is {location}, which the head does not mount: {fix}"


def _is_mounted(location: str, node_type: NodeType) -> bool:
    return any(PurePath(location).is_relative_to(path) for path in node_type.mount_paths)


def check_addresses(config: ModelConfig, cluster: ClusterFile) -> Iterator[CheckMessage]:
    servers = {"data.schema_registry": config.data.schema_registry, "mlflow": config.mlflow}
    locations = list_written_locations(config) | list_read_locations(config) | servers
    urls = {key: url for key, url in locations.items() if isinstance(url, str) and "://" in url}
    for key, url in urls.items():
        addresses = url.split("/")[2].rpartition("@")[2].split(",")
        hosts = [urlsplit(f"//{address}").hostname for address in addresses]
        if not url.startswith("s3://") and all(is_loopback(host) for host in hosts):
            yield (
                "warning" if cluster.provider == "local" else "error",
                f"{key} is at {hosts[0]}, which on a node is the node itself: "
                "use an address that the cluster can reach",
            )
    variables = sorted(name for name in os.environ if name.startswith("CL_KAFKA_"))
    if variables and any(url.startswith("kafka://") for url in urls.values()):
        target = "the pods' Secret" if cluster.provider == "kuberay" else "the job's `env_vars`"
        yield (
            "warning",
            f"the topics were reached with {', '.join(variables)}: add them to {target}",
        )
