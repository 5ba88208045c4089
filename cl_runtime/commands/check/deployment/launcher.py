"""Checks of a launcher file beyond Ray's schema."""

from collections.abc import Iterator
from pathlib import Path

from cl_runtime.commands.check.deployment.cluster_file import ClusterFile
from cl_runtime.commands.check.services import CheckMessage

_EXAMPLE_NETWORK = "192.0.2."
_CHECKOUT_ENTRIES = (".venv", ".tools", ".python-version", "Makefile")


def check_launcher_file(cluster: ClusterFile) -> Iterator[CheckMessage]:
    config, provider = cluster.document, cluster.document["provider"]
    yield "ok", f"{cluster.path} matches the schema of Ray's launcher"
    for source in config["file_mounts"].values():
        yield from _check_file_mount(source, cluster.path.parent)
    addresses = [provider.get("head_ip", ""), *provider.get("worker_ips", [])]
    if any(address.startswith(_EXAMPLE_NETWORK) for address in addresses):
        yield "error", "replace the example addresses in provider.head_ip and provider.worker_ips"
    head_commands = " ".join(config["head_start_ray_commands"])
    if len(cluster.node_types) > 1 and "--autoscaling-config" not in head_commands:
        yield (
            "error",
            "the head would launch no worker: add --autoscaling-config=~/ray_bootstrap_config.yaml "
            "to `ray start` in head_start_ray_commands",
        )
    if config.get("auth_mode") == "disabled":
        yield "warning", "anyone who reaches Ray's ports can run code: set `auth_mode: token`"
    has_watcher = "cl_runtime.cluster.spot" in " ".join(config["worker_start_ray_commands"])
    if cluster.provider == "aws" and not has_watcher and any(t.is_spot for t in cluster.node_types):
        yield (
            "warning",
            "spot nodes would be lost without a drain: start `python -m cl_runtime.cluster.spot` "
            "in worker_start_ray_commands, as the project's cluster.yaml does",
        )


def _check_file_mount(source: str, file_directory: Path) -> Iterator[CheckMessage]:
    """Ray resolves `source` from the directory of `ray up`, which is this one or the file's."""
    candidates = (directory / Path(source).expanduser() for directory in (file_directory, Path()))
    if not (paths := [path for path in candidates if path.exists()]):
        yield (
            "error",
            f"file_mounts: {source} does not exist: correct the path, or remove the mount",
        )
    elif any((path / name).exists() for path in paths for name in _CHECKOUT_ENTRIES):
        yield (
            "warning",
            f"file_mounts: Ray hashes every file under `{source}`, including .venv and .tools: "
            "mount only cl_runtime, pyproject.toml, constraints.txt and README.md",
        )
