"""One fixed-size `TorchTrainer` run."""

import tempfile
from functools import partial
from typing import Any

import ray
from ray.train.torch import TorchConfig
from ray.train.v2.api.callback import UserCallback
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

from cl_runtime.cluster.ray_internals import create_trainer, is_startup_timeout
from cl_runtime.cluster.rpc.messages import WorkLostError
from cl_runtime.cluster.workers.launcher import import_without_gc

COLLECTIVE_TIMEOUT = 120


def run_torch_trainer(
    message_queue: Any, group_id: str, node_ids: list[str], bundle: dict[str, float]
) -> WorkLostError | None:
    """Run one worker on each of `node_ids`. Returns the error if the run fails."""
    scaling = ScalingConfig(
        num_workers=len(node_ids),
        use_gpu="GPU" in bundle,
        resources_per_worker=bundle,
        label_selector=[{"ray.io/node-id": node_id} for node_id in node_ids],
    )
    with tempfile.TemporaryDirectory() as storage_path:
        run_config = RunConfig(
            name=f"cl-runtime-{group_id}",
            storage_path=storage_path,
            failure_config=FailureConfig(max_failures=-1, controller_failure_limit=0),
            callbacks=[_RestartApproval(message_queue, group_id)],
        )
        try:
            create_trainer(
                partial(_run_in_worker, message_queue, group_id),
                _import_worker,
                scaling_config=scaling,
                torch_config=TorchConfig(timeout_s=COLLECTIVE_TIMEOUT),
                run_config=run_config,
            ).fit()
        except Exception as error:
            cause = getattr(error, "controller_failure", error)
            return WorkLostError(str(cause), crash=not is_startup_timeout(cause))
    return None


class _RestartApproval(UserCallback):
    """Lets the controller approve Train's restart, which is fast but reuses the same nodes."""

    def __init__(self, message_queue: Any, group_id: str) -> None:
        self._message_queue, self._group_id = message_queue, group_id

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        cause = "\n".join(map(str, worker_exceptions.values()))
        ray.get(self._message_queue.put.remote([f"{self._group_id}/events"], ("failed", cause)))
        if not ray.get(self._message_queue.get.remote(f"{self._group_id}/restart")):
            raise RuntimeError(
                f"restart of worker group {self._group_id} was refused after: {cause}"
            )


def _import_worker() -> None:
    import_without_gc("cl_runtime.cluster.workers.worker")


def _run_in_worker(message_queue: Any, group_id: str) -> None:
    from cl_runtime.cluster.workers.worker import run_worker

    run_worker(message_queue, group_id)
