"""The dedicated Ray Serve deployment of a large or user-defined model."""

import asyncio
import os
import threading
from typing import TYPE_CHECKING, Any

from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.handle import DeploymentHandle

from cl_runtime.cluster.ray_internals import allow_blocking_calls
from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.serving import ServingConfig
from cl_runtime.errors import UnavailableError
from cl_runtime.serving.deployment.store_client import StoreClientReplica

if TYPE_CHECKING:
    from cl_runtime.features.examples import Examples
    from cl_runtime.serving.deployment.remote_predictor import RemoteCall, RemoteResult

_CALL_TIMEOUT = 60.0


class DedicatedReplica(StoreClientReplica):
    """Exposes a `PredictorHost` to the shared replicas through a deployment handle."""

    def __init__(self, config: ModelConfig, serving: ServingConfig) -> None:
        import torch

        from cl_runtime.serving.deployment.remote_predictor import PredictorHost

        torch.set_num_threads(int(serving.cpus) or min(4, max((os.cpu_count() or 1) // 2, 1)))
        self.start_store_threads()
        self._host = PredictorHost(config, "cuda" if serving.gpus else "cpu")
        self._host.refresh()
        threading.Thread(target=self._host.poll_forever, name="poll", daemon=True).start()

    async def __call__(self, checkpoint: str, examples: "Examples") -> "RemoteResult":
        return await asyncio.to_thread(self._host.predict, checkpoint, examples)


def build_dedicated_deployment(
    serving: ServingConfig,
    name: str,
    actor_options: dict[str, Any],
    shared_gpu_node: dict[str, str] | None,
    **options: Any,
) -> Any:
    """The deployment, to be bound to a config and `serving`.

    On the node that `shared_gpu_node` selects, a replica uses the first GPU without reserving it:
    Ray hides no GPU from an actor that reserves none.
    """
    resources = {"num_cpus": serving.cpus, "num_gpus": 0 if shared_gpu_node else serving.gpus}
    if serving.gpus:  # GPU replicas are not pinned to the head.
        actor_options = {"label_selector": shared_gpu_node or actor_options["label_selector"]}
    return serve.deployment(
        DedicatedReplica,
        name=f"model-{name}",
        max_ongoing_requests=64,
        ray_actor_options=actor_options | resources,
        **options,
    )


def build_remote_call(handle: DeploymentHandle[Any]) -> "RemoteCall":
    allow_blocking_calls(handle)  # Each version calls from a thread of its own.

    def call(checkpoint: str, examples: "Examples") -> "RemoteResult":
        response: Any = handle.remote(checkpoint, examples)
        try:
            result: RemoteResult = response.result(timeout_s=_CALL_TIMEOUT)
        except RayTaskError as error:
            raise error.cause from None
        except TimeoutError:
            response.cancel()
            raise UnavailableError(
                f"{handle.deployment_name} did not respond within {_CALL_TIMEOUT:g} s"
            ) from None
        return result

    return call
