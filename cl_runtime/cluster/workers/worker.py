"""The function that each Ray Train worker runs: execute requests until it receives None."""

import sys
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
from torch import cuda, distributed

from cl_runtime.cluster.durability import check_store_is_mounted
from cl_runtime.cluster.readers.blocks import load_block
from cl_runtime.cluster.rpc.messages import TrainRequest, TrainResult, WorkLostError
from cl_runtime.cluster.workers.gpu_utilization import measure_utilization
from cl_runtime.cluster.workers.round_trainer import RoundTrainer
from cl_runtime.errors import ClError
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.store.blobs.request_log import record_requests

_IMPORT_AFTER_SECONDS, _RELEASE_AFTER_SECONDS = 3.0, 30.0


def run_worker(queue: Any, group_id: str) -> None:
    train_context = ray.train.get_context()
    device = str(ray.train.torch.get_device())
    context = DistributedContext(
        train_context.get_world_rank(), train_context.get_world_size(), device
    )

    def wait_for_ranks() -> None:
        """Rank 0 alone scores, monitors and snapshots, which can outlast a collective's timeout."""
        if context.world_size > 1 and not ray.get(
            queue.wait_for_all.remote(generation, context.world_size)
        ):
            raise WorkLostError("the worker group has ended", crash=False)

    def send_event(*event: object) -> Any:
        return queue.put.remote([f"{group_id}/events"], event)

    def handle_train(request_id: int, request: TrainRequest, block: Any) -> None:
        result = _capture_error(partial(_train_round, trainer, request, block, device))
        # If the learner is missing, it is missing on all ranks, and none has begun training.
        failed_on_all_ranks = isinstance(result, WorkLostError) and not result.crash
        if isinstance(result, Exception) and context.world_size > 1 and not failed_on_all_ranks:
            # The others may be waiting in a collective. Only a restart frees them.
            ray.get(send_event("down", request_id, result))
            raise RuntimeError(f"worker {context.rank} failed: {result}")
        if context.rank == 0:
            send_event("reply", request_id, result)

    def handle_save(request_id: int, write: Any) -> None:
        result = write if isinstance(write, Exception) else _capture_error(write)
        ray.get(send_event("reply", request_id, result))

    generation = _start_generation(queue, send_event, context)
    trainer = RoundTrainer(context, wait_for_ranks)
    with record_requests(), ThreadPoolExecutor(1) as saver:
        while message := _wait_for_request(
            queue.get.remote(f"{generation}/{context.rank}"), device
        ):
            request_id, request, block = message
            if block is not None:
                handle_train(request_id, request, block)
            elif context.rank == 0:
                write = _capture_error(partial(trainer.snapshot, request))
                saver.submit(handle_save, request_id, write)


def _wait_for_request(request: Any, device: str) -> Any:
    """While idle, import PyTorch's compiler for its optimizers, then release cached GPU memory."""

    def is_idle_for(seconds: float) -> bool:
        return not ray.wait([request], timeout=seconds)[0]

    if "torch._dynamo" not in sys.modules and is_idle_for(_IMPORT_AFTER_SECONDS):
        import torch._dynamo  # noqa: F401
    if device != "cpu" and is_idle_for(_RELEASE_AFTER_SECONDS):
        cuda.empty_cache()
    return ray.get(request)


def _start_generation(
    queue: Any, send_event: Callable[..., Any], context: DistributedContext
) -> str:
    """Once all ranks have started, agree on a new channel, free of requests to earlier workers."""
    generation = [uuid.uuid4().hex]
    if context.world_size > 1:
        distributed.barrier()
    if context.rank == 0 and not ray.get(send_event("ready", generation[0])):
        ray.get(queue.drop_channel.remote(generation[0]))
    if context.world_size > 1:
        distributed.broadcast_object_list(generation)
    return generation[0]


def _train_round(
    trainer: RoundTrainer, request: TrainRequest, block: Any, device: str
) -> TrainResult:
    check_store_is_mounted(request.config)
    with measure_utilization(device) as worker_metrics:
        result = trainer.train(request, load_block(block))
    return replace(result, worker_metrics=worker_metrics)


def _capture_error(action: Callable[[], object]) -> object:
    """Return the result of `action`, or its exception."""
    try:
        return action()
    except (ClError, WorkLostError) as error:
        return error
    except Exception:
        return WorkLostError(traceback.format_exc())
