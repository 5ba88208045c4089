"""Every use of a private Ray API. tests/cluster/test_ray_internals.py checks their contracts.

Imports are inside the functions: Ray reads its settings on import, and Train imports PyTorch.
"""

import io
import logging
from collections.abc import Callable, Collection
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from cl_runtime.policies.scheduling.capacity_search import AutoscalerStatus, format_constraint

HEAD_NODE_RESOURCES = {"node:__internal_head__": 0.001}
"""The resource request that schedules an actor on the head."""

_KV_NAMESPACE = "cl-runtime"
_RPC_TIMEOUT_SECONDS = 10


def get_free_resources() -> dict[str, dict[str, float]]:
    """The unreserved resources of each node, by node ID."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def get_draining_nodes() -> Collection[str]:
    from ray._private.state import state

    return state.get_draining_nodes()


def drain_node(gcs_address: str, node_id: str, deadline: float) -> None:
    """Mark a node as preempted at `deadline`, in seconds since the epoch."""
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.core.generated import autoscaler_pb2

    reason = vars(autoscaler_pb2)["DRAIN_NODE_REASON_PREEMPTION"]
    client = GcsClient(address=gcs_address)
    client.drain_node(node_id, reason, "a spot notice", int(deadline * 1000))


def get_autoscaler_status() -> AutoscalerStatus | None:
    """The latest report of autoscaler v2, or None if it does not manage this cluster's nodes."""
    from ray._private.worker import global_worker
    from ray.core.generated import autoscaler_pb2

    client = global_worker.gcs_client  # type: ignore[attr-defined]
    reply = vars(autoscaler_pb2)["GetClusterStatusReply"].FromString(
        client.get_cluster_status(timeout_s=_RPC_TIMEOUT_SECONDS)
    )
    if not any(node.instance_id for node in reply.cluster_resource_state.node_states):
        return None
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if not is_autoscaler_v2(gcs_client=client):
        return None
    return parse_autoscaling_state(reply.autoscaling_state)


def parse_autoscaling_state(state: Any) -> AutoscalerStatus:
    """Convert an `AutoscalingState` message."""
    from ray.core.generated import common_pb2

    def parse_selector(request: Any) -> dict[str, str]:
        return {
            constraint.label_key: format_constraint(
                constraint.label_values,
                negated=constraint.operator == vars(common_pb2)["LABEL_OPERATOR_NOT_IN"],
            )
            for selector in request.label_selectors[:1]
            for constraint in selector.label_constraints
        }

    failures = sorted(state.failed_instance_requests, key=lambda failure: failure.failed_ts)
    return AutoscalerStatus(
        refusal_times={failure.ray_node_type_name: failure.failed_ts for failure in failures},
        infeasible_requests=[
            (dict(request.resources_bundle), parse_selector(request))
            for gang in state.infeasible_gang_resource_requests
            for bundles in gang.bundle_selectors[:1]
            for request in bundles.resource_requests
        ],
        # The message has no field for an instance's state, only the text of its last transition.
        is_installing=any(each.details == "installing ray" for each in state.pending_instances),
    )


def prepare_launcher_config(document: dict[str, Any]) -> dict[str, Any]:
    """Validate a launcher file's contents, and add the defaults that `ray up` would."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    logging.getLogger(prepare_config.__module__).setLevel(logging.WARNING)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # Ray prints advice.
        validate_config(config := prepare_config(document))
    return config


def derive_autoscaling_config(cluster_spec: dict[str, Any]) -> dict[str, Any]:
    """The config that KubeRay's autoscaler derives from a RayCluster's `spec`."""
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    metadata = {"name": "cluster", "namespace": "default"}
    return _derive_autoscaling_config_from_ray_cr({"metadata": metadata, "spec": cluster_spec})


def get_cluster_value(key: str) -> bytes | None:
    """Read from the cluster's key-value store, which outlives jobs."""
    from ray.experimental.internal_kv import _internal_kv_get

    return _internal_kv_get(key, namespace=_KV_NAMESPACE)


def put_cluster_value(key: str, value: str | bytes) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value, namespace=_KV_NAMESPACE)


def get_serve_address() -> tuple[str | None, int] | None:
    """The host and port that Ray Serve listens on, or None if it is not running."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return (client.http_config.host, client.http_config.port) if client else None


def set_deployment_version(deployment: Any, version: str) -> Any:
    """A copy of the Serve deployment whose replicas are replaced only when `version` changes."""
    return deployment.options(version=version, _internal=True)


def allow_blocking_calls(handle: Any) -> None:
    """Let any thread wait on a Serve handle's results, which Serve's speed flags rule out."""
    handle._init(_run_router_in_separate_loop=True)


def create_trainer(
    train_function: Callable[[], None], prepare_worker: Callable[[], None], **options: Any
) -> Any:
    """A `TorchTrainer` whose workers call `prepare_worker` before Train imports anything in them.

    It starts two processes fewer: it has no datasets, and its caller removes its placement group.
    """
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import (
        PlacementGroupCleanerCallback,
    )
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback

    class PrepareWorkers(WorkerGroupCallback):
        """Calls `prepare_worker` in each worker as soon as it exists."""

        def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
            for worker in workers:
                worker.execute_async(prepare_worker)
            return {}

    class MinimalTrainer(TorchTrainer):
        """Omits the callbacks that start actors of their own."""

        def _create_default_callbacks(self) -> list[Any]:
            unused = DatasetsCallback | PlacementGroupCleanerCallback
            defaults = super()._create_default_callbacks()  # type: ignore[misc]
            return [PrepareWorkers(), *(c for c in defaults if not isinstance(c, unused))]

    return MinimalTrainer(train_function, **options)


def is_startup_timeout(error: BaseException) -> bool:
    """Whether Train failed because its workers' resources were not granted in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)
