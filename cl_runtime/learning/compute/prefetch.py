"""Preprocessing in a background thread, ahead of the device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from cl_runtime.learning.compute.batch import map_tensors

_DEPTH = 3


def prefetch[T, R](load: Callable[[T], R], items: Sequence[T], device: str) -> Iterator[R]:
    """Yield the tensors of `load(item)` on the device, in order, without synchronising with it."""

    def load_pinned(item: T) -> R:
        with torch.cuda.device(device):
            return map_tensors(Tensor.pin_memory, load(item))

    def move(loaded: R) -> R:
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), loaded)

    if len(items) == 1:
        yield move(load(items[0]))
        return
    load_item = load if device == "cpu" else load_pinned
    with ThreadPoolExecutor(1, "prefetch") as thread:
        pending: deque[Future[R]] = deque()
        for index in range(len(items)):
            upcoming = items[index + len(pending) : index + _DEPTH]
            pending.extend(thread.submit(load_item, item) for item in upcoming)
            yield move(pending.popleft().result())
