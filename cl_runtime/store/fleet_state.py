"""Stored inputs of admission: fleet freezes, and the time of a model's last request."""

import time

from cl_runtime.storage_format import Record, encode_record
from cl_runtime.store.blobs.blob_store import open_blob_store
from cl_runtime.store.blobs.numbered_log import NumberedLog
from cl_runtime.store.blobs.read_cache import cache_reads
from cl_runtime.store.model_store import ModelStore

_LAST_CALL_KEY = "called"


class Freeze(Record):
    """A record that freezes the fleet, or unfreezes it if `frozen` is False."""

    frozen: bool
    by: str
    reason: str
    time: float

    def __str__(self) -> str:
        action = f"{'frozen' if self.frozen else 'thawed'} by {self.by}"
        return f"{action}: {self.reason}" if self.reason else action


class FreezeLog:
    """The log of `freeze` and `thaw` commands, which apply to all models in a store."""

    def __init__(self, store: str, account: str | None = None) -> None:
        # No model's name starts with an underscore.
        self._log = NumberedLog(open_blob_store(f"{store.rstrip('/')}/_fleet", account), "freezes")
        self.records: list[Freeze] = []

    def read_active(self, max_age: float = 0) -> Freeze | None:
        """Return the active freeze, or None."""
        for _, data in self._log.read(len(self.records) + 1, max_age):
            self.records.append(Freeze.model_validate_json(data))
        return self.records[-1] if self.records and self.records[-1].frozen else None

    def append(self, frozen: bool, by: str, reason: str) -> Freeze:
        record = Freeze(frozen=frozen, by=by, reason=reason, time=time.time())
        while not self._log.append(len(self.records) + 1, encode_record(record)):
            self.read_active()
        return record


def write_last_call(store: ModelStore, now: float, first_only: bool = False) -> None:
    """Store `now` as the time of the last request; with `first_only`, only if none is stored."""
    (store.blobs.create if first_only else store.blobs.put)(_LAST_CALL_KEY, b"%d" % now)


def read_last_call(store: ModelStore, max_age: float = 0) -> float | None:
    data = cache_reads(store.blobs, max_age).get(_LAST_CALL_KEY)
    return float(data) if data and data.isdigit() else None
