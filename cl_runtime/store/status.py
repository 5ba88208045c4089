"""A model's status, read from its store. It needs no Ray and no running controller."""

import time

from pydantic import BaseModel

from cl_runtime.store import heartbeat
from cl_runtime.store.ingestion.ingestion_state import IngestionStatus, read_ingestion_status
from cl_runtime.store.ledger.entries import RowCounts
from cl_runtime.store.model_store import ModelStore


class CommittedRows(BaseModel):
    """Committed records. `read` is the sum of the others."""

    read: int
    trained: int
    held_out: int
    rejected: int

    @classmethod
    def from_counts(cls, counts: RowCounts) -> "CommittedRows":
        return cls(read=counts.read, **counts.model_dump())


class ChallengerStatus(BaseModel):
    """A challenger's progress towards promotion."""

    version: int
    stage: str
    traffic: float
    rows: int
    """The row count of its evidence."""
    waiting_for: str


class ModelStatus(BaseModel):
    """The result of the `status` command."""

    model: str
    running: bool
    activity: str
    paused: str | None
    hold: str | None
    """The reason for the label quarantine, if one is active."""
    champion: int | None
    previous: int | None
    """The old champion, while the new one is on probation."""
    pinned: bool
    challengers: list[ChallengerStatus]
    rounds: int
    rows: CommittedRows
    """Of the stream."""
    history: CommittedRows
    reused: int
    """Rows trained again: replay, further passes and corrections."""
    lag: int | None
    """Rows that had arrived and were not committed at the last heartbeat."""
    committed_at: float | None
    metrics: dict[str, float]
    """Of the last commit."""
    drift: dict[str, tuple[float, float]]
    """For each feature: its latest distance from its reference, and the limit for a shift."""
    intake: IngestionStatus | None
    admission: heartbeat.AdmissionStatus


def read_status(store: ModelStore) -> ModelStatus:
    config = store.config
    state, last_heartbeat = store.ledger.state, heartbeat.read_heartbeat(store)
    running = bool(
        last_heartbeat
        and last_heartbeat.running
        and time.time() - last_heartbeat.time < heartbeat.TIMEOUT
    )
    ingestion = read_ingestion_status(store) if config.uses_ingestion else None
    return ModelStatus(
        model=config.name,
        running=running,
        activity=last_heartbeat.activity
        if last_heartbeat and running
        else "no controller is running",
        paused=state.paused.reason if state.paused else None,
        hold=ingestion.hold if ingestion else state.quarantine_reason,
        champion=state.promotion_state.champion,
        previous=state.promotion_state.previous,
        pinned=state.promotion_state.pinned,
        challengers=[
            ChallengerStatus(rows=c.evidence.row_count, **c.model_dump())
            for c in state.promotion_state.challengers
        ],
        rounds=state.round_count,
        rows=CommittedRows.from_counts(state.rows["stream"]),
        history=CommittedRows.from_counts(state.rows["history"]),
        reused=sum(rows.reused for rows in state.rows.values()),
        lag=last_heartbeat.lag + (ingestion.behind if ingestion else 0) if last_heartbeat else None,
        committed_at=state.committed_at,
        metrics=state.metrics,
        drift=state.drift.distances,
        intake=ingestion,
        admission=last_heartbeat.standing
        if last_heartbeat and running
        else heartbeat.AdmissionStatus(),
    )
