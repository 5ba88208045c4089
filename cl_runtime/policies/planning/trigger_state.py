"""The state of the deferred triggers, which is stored in each commit."""

from cl_runtime.storage_format import Record, get_stored_keys


class TriggerState(Record, alias_generator=get_stored_keys("trigger_state")):
    """Firing times, alarms and the champion's loss. Custom triggers read it as `watch`."""

    since: float | None = None
    """When a trigger last fired, or else when the first version was made."""
    fired: list[float] = []
    """The most recent firing times, up to `triggers.daily_cap` of them."""
    retrained: float | None = None
    """When the last retrain was, or else when the first version was made."""
    fresh: bool = False
    """Whether rows have been trained since `retrained`."""
    alarms: dict[str, str] = {}
    """The reasons of the `performance` and `drift` alarms. The next training clears them."""
    window: tuple[float, float, float, float] = (0, 0, 0, 0)
    """The champion's open window: rows, weight, and the sums of losses and of their squares."""
    usual_loss: float = 0
    windows: int = 0
    """The count of windows in `usual_loss`, the moving average of the champion's loss."""
