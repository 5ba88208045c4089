"""Detects low worker utilization, and names its largest cause."""

from dataclasses import dataclass, replace

MIN_UTILIZATION = 0.6
WINDOW_SECONDS = 600.0
MAX_VIOLATIONS = 3
"""The count of consecutive low-utilization windows after which a job on GPUs is paused."""

_ADVICE = {
    "loader": "it waits for data: shard it, or move it to the workers' region",
    "checkpoint": "it waits for checkpoints: move the store closer, or raise triggers.max_rows",
    "host": "the GPU waits for the CPU: raise training.batch_size, or set workers.device to cpu",
}


@dataclass(frozen=True)
class UtilizationWindow:
    """The seconds spent in each phase, over consecutive rounds that had a backlog."""

    device: float = 0
    host: float = 0
    loader: float = 0
    checkpoint: float = 0
    warning: str | None = None
    """The diagnosis of the last full window, if its utilization was low."""
    violation_count: int = 0


def record_round(
    window: UtilizationWindow,
    seconds: float,
    device_use: float,
    loader: float,
    checkpoint: float | None,
) -> UtilizationWindow:
    """Add a round. `checkpoint` is None if the model had no backlog before it.

    That resets the window, since waiting for a slow stream is not low utilization.
    """
    if checkpoint is None:
        window = UtilizationWindow()
    window = replace(
        window,
        device=window.device + seconds * device_use,
        host=window.host + seconds * (1 - device_use),
        loader=window.loader + loader,
        checkpoint=window.checkpoint + (checkpoint or 0),
    )
    waits = {name: getattr(window, name) for name in _ADVICE}
    if (total := window.device + sum(waits.values())) < WINDOW_SECONDS:
        return window
    if (utilization := window.device / total) >= MIN_UTILIZATION:
        return UtilizationWindow()
    advice = _ADVICE[max(waits, key=waits.__getitem__)]
    warning = f"its workers were {utilization:.0%} busy for {total / 60:.0f} minutes; {advice}"
    return UtilizationWindow(warning=warning, violation_count=window.violation_count + 1)
