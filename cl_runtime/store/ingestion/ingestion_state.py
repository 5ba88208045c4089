"""The committed state of ingestion. It imports no heavy library, because `status` reads it."""

import math
import time
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from cl_runtime.data.spans import Cursor
from cl_runtime.storage_format import Record, get_stored_keys, translate_validation_errors
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.blobs.numbered_log import NumberedLog
from cl_runtime.store.blobs.read_cache import cache_reads

if TYPE_CHECKING:
    from cl_runtime.store.model_store import ModelStore

LOG_NAME = "intake/log"
ACCEPT_KEY = "intake/accept"
RECHECK_INTERVAL = 5.0
"""Seconds after which a reader lists the log, in case its next record was pruned."""


class ServedCounts(Record):
    """Served rows by state. `logged` is the sum of the other counts except `dropped`."""

    logged: int = 0
    duplicate: int = 0
    """Its id was served before."""
    rejected: int = 0
    """A record of the served rows' topic that could not be read."""
    waiting: int = 0
    labelled: int = 0
    defaulted: int = 0
    censored: int = 0
    unlabelled: int = 0
    sampled_out: int = 0
    dropped: int = 0
    """Served but never logged, because a replica's buffer was full."""


class LabelCounts(Record):
    """Labels by state. `received` is the sum of the other counts except `early`."""

    received: int = 0
    rejected: int = 0
    """A record of the labels topic that could not be read."""
    waiting: int = 0
    joined: int = 0
    duplicate: int = 0
    """It repeats the row's label, or is older than that."""
    corrected: int = 0
    late: int = 0
    unmatched: int = 0
    early: int = 0
    """It arrived before its row."""


class IngestionStatus(Record):
    """The part of the ingestion state that `status` reports."""

    served: ServedCounts = ServedCounts()
    labels: LabelCounts = LabelCounts()
    history_rows: int | None = None
    """Rows of history with their live values. None until they are all written."""
    stream_rows: int = 0
    """The number of rows in the stream's row log."""
    cursors: dict[str, Cursor] = {}
    """How far `stream`, or the topics `log` and `labels`, have been read."""
    behind: int = 0
    """The lag: offsets of those sources that were unread after the last step."""
    archived: int = 0
    """Rows of the stream that are in the archive."""
    clock: float | None = None
    """The watermark: the time up to which label windows are closed."""
    hold: str | None = None
    """The reason for the label quarantine, if one is active."""
    quarantined: int = 0
    problem: str | None = None
    """The current error of archiving or of row log compaction."""


class SnapshotChain(Record):
    """A snapshot numbered `base`, and the deltas up to `last`, all written in one epoch."""

    epoch: int
    base: int
    last: int

    @classmethod
    def start_after(cls, chain: "SnapshotChain | None", epoch: int) -> "SnapshotChain":
        """Return the chain of a new snapshot, numbered after the end of `chain`."""
        number = chain.last + 1 if chain else 0
        return cls(epoch=epoch, base=number, last=number)

    def add_delta(self) -> "SnapshotChain":
        return self.model_copy(update={"last": self.last + 1})

    def get_name(self, number: int) -> str:
        return f"{self.epoch:08}-{number:012}"

    def get_key(self, directory: str, number: int) -> str:
        return f"intake/{directory}/{self.get_name(number)}"

    def get_snapshot_key(self, directory: str) -> str:
        return f"{self.get_key(directory, self.base)}.snapshot"

    def list_delta_keys(self, directory: str) -> list[str]:
        return [self.get_key(directory, number) for number in range(self.base + 1, self.last + 1)]

    def get_end_key(self, directory: str) -> str:
        """No key of the chain sorts after it."""
        return f"{self.get_key(directory, self.last)}.snapshot"


class RestorePoint(Record):
    """The state of the live features after `labels` labels."""

    labels: int
    live: SnapshotChain


class IngestionState(IngestionStatus, alias_generator=get_stored_keys("intake_state")):
    """One record of the ingestion log. Each record holds the full state."""

    number: int = 0
    epoch: int = 0
    created_at_microseconds: int = Field(default_factory=lambda: time.time_ns() // 1000)
    """Distinguishes this store's shards from an earlier store's in the same archive."""
    controller: int = 0
    """The writer's epoch in the ledger."""
    live: SnapshotChain | None = None
    restore_points: list[RestorePoint] = []
    label_monitor_key: str | None = None
    quarantine_count: int = 0
    join: SnapshotChain | None = None
    consumed_keys: list[str] = []
    """Inbox blobs that were ingested, and may not have been deleted yet."""
    recent_times: list[float] = []
    arrived_at: float = 0
    """The arrival time of the last row or label."""
    skipped: Cursor = {}
    """The positions after gaps that `skip` accepted, copied from the ledger."""
    compacted_block_count: int = 0
    archiving: int = 0
    """The end row, exclusive, of the archive's next shard."""


class IngestionStateReader:
    """Reads the latest record of the ingestion log."""

    def __init__(
        self,
        blobs: BlobStore,
        max_age: float = 0,
        unknown_keys: Literal["forbid", "ignore"] = "forbid",
    ) -> None:
        """A poller passes `max_age`; see `read_cache`. No writer may ignore `unknown_keys`."""
        self._location, self._unknown_keys = blobs.location, unknown_keys
        self.log = NumberedLog(cache_reads(blobs, max_age), LOG_NAME)
        self._state, self._listed_at = IngestionState(), -math.inf

    def read_latest(self) -> IngestionState:
        """Return the latest state. This costs one small read if it is unchanged.

        Only the highest number is valid, because a stale writer may reuse a pruned one.
        """
        last_number, now = self._state.number, time.monotonic()
        if now - self._listed_at < RECHECK_INTERVAL and self.log.get(last_number + 1) is None:
            return self._state
        while numbers := self.log.list_numbers(after=last_number):
            if (data := self.log.get(numbers[-1])) is not None:
                with translate_validation_errors(f"the ingestion state at {self._location}"):
                    self._state = IngestionState.model_validate_json(data, extra=self._unknown_keys)
                break
        self._listed_at = now
        return self._state


def accept_quarantine(store: "ModelStore") -> str | None:
    """Ask ingestion to end the label quarantine. Returns its reason, or None if there is none."""
    state = IngestionStateReader(store.blobs).read_latest()
    if state.hold:
        store.blobs.put(ACCEPT_KEY, b"%d" % state.quarantine_count)
    return state.hold


def read_ingestion_status(store: "ModelStore", max_age: float = 0) -> IngestionStatus:
    state = IngestionStateReader(store.blobs, max_age).read_latest()
    return IngestionStatus(**{name: getattr(state, name) for name in IngestionStatus.model_fields})
