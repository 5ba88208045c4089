"""The Ray Serve application: the shared deployment, and any dedicated deployments."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from cl_runtime.cluster.ray_internals import get_serve_address, set_deployment_version
from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.serving import ServingConfig
from cl_runtime.errors import ConfigError
from cl_runtime.policies.scheduling.placement import ROLE
from cl_runtime.serving.deployment.config_broadcast import normalize_configs, subscribe_to_configs
from cl_runtime.serving.deployment.dedicated_replica import (
    build_dedicated_deployment,
    build_remote_call,
)
from cl_runtime.serving.deployment.store_client import StoreClientReplica
from cl_runtime.serving.http.access import AccessPolicy
from cl_runtime.serving.http.messages import MAX_REQUESTS

_NON_TRAINING_NODES = {"label_selector": {ROLE: "!train"}}
"""Training nodes can be preempted or scaled down."""
_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "max_constructor_retry_count": 3,
    "graceful_shutdown_wait_loop_s": 0.1,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}


@serve.ingress()
class Replica(StoreClientReplica):
    """The shared ingress deployment, which runs a `ServingApp` for all models."""

    def __init__(
        self, configs: list[ModelConfig], access: AccessPolicy, handles: dict[str, Any]
    ) -> None:
        # `serve run` chooses the host after the application is built, so only a replica knows it.
        address = get_serve_address()
        access.check_exposure(address[0] if address else None)
        self._configs, self._access, self._handles = configs, access, handles

    def __serve_build_asgi_app__(self) -> ASGIApp:
        # Imported here, since Serve's controller and the deploying process do not need torch.
        import torch

        from cl_runtime.serving.http.app import ServingApp

        torch.set_num_threads(1)
        self.start_store_threads()
        app = ServingApp(
            self._configs, self._access, {n: build_remote_call(h) for n, h in self._handles.items()}
        )
        subscribe_to_configs(self._configs, app.model_cache.update)
        return app


def build_application(
    configs: Sequence[ModelConfig],
    shared_gpu_node: dict[str, str] | None = None,
    **actor_options: Any,
) -> serve.Application:
    """One deployment for all `configs`, and a dedicated one for each model that needs it.

    Tokens are read from this process's environment.
    """
    if repeated := [name for name, count in Counter(c.name for c in configs).items() if count > 1]:
        raise ConfigError(f"two configs have the name {repeated[0]}")
    access, sections = AccessPolicy.from_environment(), [config.serving for config in configs]
    normalized = normalize_configs(configs)
    serving_by_name, handles = {config.name: config.serving for config in configs}, {}
    for config in (config for config in normalized if config.has_dedicated_deployment):
        serving = serving_by_name[config.name]
        # A shared replica sends a model one batch at a time, so one call saturates a replica.
        scaling = _get_scaling([serving.model_copy(update={"target_requests": 1})])
        options = scaling | _DEPLOYMENT_OPTIONS
        unversioned = build_dedicated_deployment(
            serving, config.name, _NON_TRAINING_NODES | actor_options, shared_gpu_node, **options
        )
        handles[config.name] = _set_version(unversioned, [config], serving).bind(config, serving)
    deployment = serve.deployment(
        Replica,
        # Above the application's own limit, whose error message is more specific.
        max_ongoing_requests=3 * MAX_REQUESTS,
        max_queued_requests=3 * MAX_REQUESTS,
        max_surge_percent=100,
        ray_actor_options={
            "num_cpus": max(serving.cpus for serving in sections),
            **_NON_TRAINING_NODES,
            **actor_options,
        },
        **_get_scaling(sections),
        **_DEPLOYMENT_OPTIONS,
    )
    return _set_version(deployment, normalized, access).bind(normalized, access, handles)


def get_deployment_settings(configs: Sequence[ModelConfig]) -> object:
    """The settings that cannot change without a redeployment."""
    sections = [config.serving for config in configs]
    return (
        _get_scaling(sections),
        max(s.cpus for s in sections),
        [c for c in configs if c.has_dedicated_deployment],
    )


def _get_scaling(sections: Sequence[ServingConfig]) -> dict[str, Any]:
    min_replicas = max(serving.replicas for serving in sections)
    max_replicas = max(serving.max_replicas or serving.replicas for serving in sections)
    if max_replicas == min_replicas:
        return {"num_replicas": min_replicas}
    target = min(serving.target_requests for serving in sections)
    limits = {"min_replicas": min_replicas, "max_replicas": max_replicas}
    return {"autoscaling_config": {**limits, "target_ongoing_requests": target}}


def _set_version(deployment: Any, configs: Sequence[ModelConfig], extra_content: object) -> Any:
    """Version `deployment` by a hash of its content, or each deploy replaces every replica."""
    content = repr((version("cl-runtime"), [c.model_dump_json() for c in configs], extra_content))
    fingerprint = hashlib.sha256(content.encode()).hexdigest()[:16]
    return set_deployment_version(deployment, fingerprint)
