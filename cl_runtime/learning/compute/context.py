"""Where a model computes: its worker's rank, its device and its threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits

from cl_runtime.config.model import ModelConfig


@dataclass(frozen=True)
class DistributedContext:
    """This worker's rank, its group's size, and its device."""

    rank: int = 0
    world_size: int = 1
    device: str = "cpu"

    def set_seed(self, seed: int) -> None:
        """`torch.manual_seed` spends a millisecond on devices that are not in use."""
        (torch.default_generator if self.device == "cpu" else torch).manual_seed(seed)


def select_local_device(config: ModelConfig) -> str:
    """The device outside a worker group: a GPU for a large model, if there is one."""
    prefers_gpu = config.features.has_payloads and config.workers.device != "cpu"
    return "cuda" if prefers_gpu and torch.cuda.is_available() else "cpu"


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Compute on one thread, as a worker does: the same results, and faster on small matrices."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(thread_count)
