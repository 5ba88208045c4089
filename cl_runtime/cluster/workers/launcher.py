"""The actor that runs `TorchTrainer.fit`, so the controller can kill it and needs no torch."""

import gc
import os
from importlib import import_module
from typing import Any

_TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "60",
    # The controller detects drains for all groups. Train would restart on the same nodes.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def import_without_gc(module: str) -> None:
    """Import `module` with the garbage collector off: it costs a quarter of PyTorch's import."""
    gc.disable()
    try:
        import_module(module)
    finally:
        gc.freeze()
        gc.enable()


class Launcher:
    """Runs each worker group's `fit` in a thread of its own."""

    def __init__(self) -> None:
        os.environ.update(_TRAIN_ENVIRONMENT)
        import_without_gc("cl_runtime.cluster.workers.torch_trainer")

    def fit(
        self, message_queue: Any, group_id: str, node_ids: list[str], bundle: dict[str, float]
    ) -> Any:
        from cl_runtime.cluster.workers.torch_trainer import run_torch_trainer

        return run_torch_trainer(message_queue, group_id, node_ids, bundle)
