"""The steps of `check --cluster`, in the order that they must run."""

import os
from collections.abc import Iterable, Iterator

from cl_runtime.commands.check.deployment import aws, capacity, locations, software
from cl_runtime.commands.check.deployment.cluster_file import load_cluster_file
from cl_runtime.commands.check.deployment.kuberay import check_kuberay_manifest
from cl_runtime.commands.check.deployment.launcher import check_launcher_file
from cl_runtime.commands.check.services import CheckMessage
from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError


def list_cluster_steps(
    config: ModelConfig, path: str | os.PathLike[str]
) -> Iterator[tuple[str, Iterable[CheckMessage]]]:
    """Yield subjects with their notes. Consume each step's notes before taking the next step."""
    try:
        cluster = load_cluster_file(path)
    except ConfigError as error:
        yield "cluster", [("error", str(error))]
        return
    is_kubernetes = cluster.provider == "kuberay"
    yield "cluster", (check_kuberay_manifest if is_kubernetes else check_launcher_file)(cluster)
    if cluster.provider == "aws":
        yield "aws", aws.check_node_configs(cluster)
        yield "aws", aws.check_account(config, cluster)  # Later steps need its resource counts.
    yield "image", software.check_images(cluster)
    yield "install", software.check_installation(config, cluster)
    yield "labels", capacity.check_labels(cluster)
    yield "workers", capacity.check_training_capacity(config, cluster)
    yield "serving", capacity.check_serving_capacity(config, cluster)
    yield "storage", locations.check_directories(config, cluster)
    yield "network", locations.check_addresses(config, cluster)
