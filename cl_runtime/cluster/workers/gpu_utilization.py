"""A worker's GPU utilization, measured with NVML."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import pynvml
import torch

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
"""The driver keeps its last samples only, which cover over ten seconds."""


@contextmanager
def measure_utilization(device: str) -> Iterator[dict[str, float]]:
    """Yields metrics, which gain `device_use` (0 to 1) once the block ends.

    Each of the driver's samples averages the window since the one before, of up to a second. Only
    windows that lie wholly inside the block count, so a shorter block gives no figure.
    """
    metrics: dict[str, float] = {}
    if device == "cpu":
        yield metrics
        return
    ended, started_microseconds = threading.Event(), time.time_ns() // 1000

    def collect_samples() -> None:
        percent_by_time: dict[int, int] = {}
        is_last = False
        while not is_last:
            is_last = ended.wait(_POLL_SECONDS)
            percent_by_time |= _read_samples(device, started_microseconds)
        if sample_times := sorted(percent_by_time)[1:]:
            metrics["device_use"] = (
                fmean(percent_by_time[timestamp] for timestamp in sample_times) / 100
            )

    sampler = threading.Thread(target=collect_samples, name="nvml", daemon=True)
    sampler.start()
    try:
        yield metrics
    finally:
        ended.set()
        sampler.join()


def _read_samples(device: str, since_microseconds: int) -> dict[int, int]:
    """Utilisation in percent, by the time at which its window ended."""
    try:
        pynvml.nvmlInit()
        uuid = torch.cuda.get_device_properties(device).uuid
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
        _, samples = pynvml.nvmlDeviceGetSamples(handle, kind, since_microseconds)
    except pynvml.NVMLError as error:  # There is no new sample, or the device is a MIG slice.
        logger.debug("NVML has no utilisation samples for %s: %s", device, error)
        return {}
    return {s.timeStamp: s.sampleValue.uiVal for s in samples if s.timeStamp > since_microseconds}
