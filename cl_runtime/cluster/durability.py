"""On a cluster, the store and the replicas' code must persist after the job ends."""

import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cl_runtime.cluster.ray_internals import HEAD_NODE_RESOURCES
from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError

_SHARED_STORE_HINT = (
    "use an s3:// prefix, or the absolute path of a directory that every node mounts"
)
_HOLDER_NAMESPACE = "cl-runtime-code"


def check_store_is_persistent(config: ModelConfig) -> None:
    """Raise ConfigError for a store or archive in the job's working_dir, which Ray deletes."""
    for key, location in (("store", config.store), ("archive", config.archive)):
        if location and {"runtime_resources", "working_dir_files"} <= {*Path(location).parts}:
            raise ConfigError(
                f"the {key} of {config.name} is in the job's working directory, and would vanish "
                f"with the job: {_SHARED_STORE_HINT}"
            )


def check_stores_are_shared(configs: Sequence[ModelConfig]) -> None:
    """Raise ConfigError unless every live node sees a probe file in each local-path store."""
    import ray

    from cl_runtime.cluster.nodes import list_live_nodes

    local_node_id = ray.get_runtime_context().get_node_id()
    other_nodes = [
        node
        for node in list_live_nodes().values()
        if node.id != local_node_id and not node.is_draining
    ]
    path_exists: Any = ray.remote(num_cpus=0)(lambda path: os.path.exists(path))
    for store in {config.store for config in configs if other_nodes and "://" not in config.store}:
        Path(store).mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=store, prefix=".probe-") as probe:
            node_by_probe = {
                path_exists.options(label_selector={"ray.io/node-id": node.id}).remote(
                    probe.name
                ): node
                for node in other_nodes
            }
            for result in ray.wait(list(node_by_probe), num_returns=len(node_by_probe), timeout=60)[
                0
            ]:
                with suppress(ray.exceptions.RayError):  # The node has just died.
                    if not ray.get(result):
                        raise _make_unmounted_error(store, node_by_probe[result].address[0])


def check_store_is_mounted(config: ModelConfig) -> None:
    """A node that joins later may lack the mount, and would checkpoint to its own disk."""
    if "://" not in config.store and not Path(config.store, config.name, "format").exists():
        raise _make_unmounted_error(config.store, socket.gethostname())


def _make_unmounted_error(store: str, node: str) -> ConfigError:
    return ConfigError(f"the node {node} does not see the store at {store}: {_SHARED_STORE_HINT}")


@contextmanager
def retain_working_dir() -> Iterator[None]:
    """Retain this job's working_dir for replicas deployed in the block, then release older ones.

    Ray deletes the package once no job or detached actor uses it, as when a last replica dies.
    """
    import ray

    context = ray.get_runtime_context()
    name = context.runtime_env.get("working_dir")
    if name:
        ray.remote(type("WorkingDirHolder", (), {})).options(
            name=name,
            namespace=_HOLDER_NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=0,
            resources=HEAD_NODE_RESOURCES,
        ).remote()
    yield
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["namespace"] == _HOLDER_NAMESPACE and actor["name"] != name:
            with suppress(ValueError):
                ray.kill(ray.get_actor(**actor))
