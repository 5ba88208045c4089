"""A controller's heartbeat. It is informational: no control decision depends on it."""

from pydantic import BaseModel, ValidationError

from cl_runtime.store.model_store import ModelStore

INTERVAL = 20.0
"""The maximum number of seconds between two heartbeats."""
TIMEOUT = 45.0
"""The age in seconds at which a heartbeat no longer shows a running controller."""


class AdmissionStatus(BaseModel):
    """A model's state in admission control."""

    waiting: str | None = None
    """Why its next round or retrain has not started."""
    flags: list[str] = []
    queue_depth: int = 0
    """The number of queued rounds in the whole fleet."""
    p95_start_delay: float = 0
    """Seconds, over the fleet's last ten minutes."""


class Heartbeat(BaseModel):
    """What a controller was doing at `time`."""

    time: float
    running: bool
    lag: int
    """Rows that have arrived and are not committed."""
    activity: str
    standing: AdmissionStatus = AdmissionStatus()


def write_heartbeat(store: ModelStore, heartbeat: Heartbeat) -> None:
    store.blobs.put("pulse", heartbeat.model_dump_json().encode())


def read_heartbeat(store: ModelStore) -> Heartbeat | None:
    try:
        return Heartbeat.model_validate_json(store.blobs.get("pulse") or b"")
    except ValidationError:
        return None
