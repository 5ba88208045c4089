"""The writer of the ingestion log, in which one record commits one step."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from cl_runtime.errors import SupersededError
from cl_runtime.storage_format import encode_record
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.blobs.numbered_log import NumberedLog
from cl_runtime.store.ingestion.ingestion_state import (
    LOG_NAME,
    IngestionState,
    IngestionStateReader,
)

RETAINED_RECORDS = 1000


@dataclass
class IngestionStep:
    """The next state, and the blobs that it refers to. Committing a step is idempotent."""

    state: IngestionState
    writes: dict[str, bytes | Callable[[], bytes]] = field(default_factory=dict)
    expiry_filters: dict[str, Callable[[str], bool]] = field(default_factory=dict)
    """By key prefix: a predicate for the keys to delete once the step is committed."""


class IngestionLog:
    """Commits steps with conditional writes, which fence earlier controllers."""

    def __init__(self, blobs: BlobStore, controller_epoch: int) -> None:
        self.state = IngestionState()
        self._blobs, self._log, self._controller_epoch = (
            blobs,
            NumberedLog(blobs, LOG_NAME),
            controller_epoch,
        )
        self._is_claimed = False
        self._executor = ThreadPoolExecutor(4, "ingestion-write")

    def claim(self) -> None:
        """Start a new epoch, which invalidates the uncommitted writes of earlier epochs."""
        reader = IngestionStateReader(self._blobs)
        while True:
            state = reader.read_latest()
            is_superseded = self._is_claimed and state.epoch > self.state.epoch
            if is_superseded or state.controller > self._controller_epoch:
                raise self._make_superseded_error()
            numbers = {"number": state.number + 1, "epoch": state.epoch + 1}
            claimed = state.model_copy(update={**numbers, "controller": self._controller_epoch})
            self._is_claimed = False  # A retry supersedes a write with an unknown outcome.
            if self._log.append(claimed.number, encode_record(claimed)) and self._is_last(claimed):
                self.state, self._is_claimed = claimed, True
                return
            reader = IngestionStateReader(self._blobs)

    def begin_step(self) -> IngestionStep:
        state = self.state
        return IngestionStep(
            state.model_copy(
                update={
                    "number": state.number + 1,
                    "served": state.served.model_copy(),
                    "labels": state.labels.model_copy(),
                    "cursors": {name: dict(cursor) for name, cursor in state.cursors.items()},
                }
            )
        )

    def is_changed(self, step: IngestionStep) -> bool:
        is_same = step.state.model_copy(update={"number": self.state.number}) == self.state
        return bool(step.writes) or not is_same

    def write_blobs(self, step: IngestionStep) -> None:
        """Write the blobs of `step` before its commit."""

        def put(key: str) -> None:
            data = step.writes[key]
            self._blobs.put(key, data if isinstance(data, bytes) else data())
            del step.writes[key]

        futures = [self._executor.submit(put, key) for key in list(step.writes)]
        for error in [future.exception() for future in futures]:
            if error:
                raise error

    def commit(self, step: IngestionStep) -> None:
        self.write_blobs(step)
        number, data = step.state.number, encode_record(step.state)
        is_written = self._log.append(number, data) or self._log.get(number) == data
        if not is_written or not self._is_last(step.state):
            raise self._make_superseded_error()
        self.state = step.state

    def check_ownership(self) -> None:
        """Raise SupersededError if another controller has written since."""
        if self._is_claimed and not self._is_last(self.state):
            raise self._make_superseded_error()

    def delete_expired(self, step: IngestionStep) -> None:
        for prefix, is_expired in step.expiry_filters.items():
            self._blobs.delete(filter(is_expired, self._blobs.list(prefix)))
        if step.state.number % RETAINED_RECORDS == 0:
            self._log.prune(step.state.number - RETAINED_RECORDS)

    def close(self) -> None:
        self._executor.shutdown()

    def _is_last(self, state: IngestionState) -> bool:
        """Whether no later record exists. One does if the number was free because of pruning."""
        return not self._log.list_numbers(after=state.number)

    def _make_superseded_error(self) -> SupersededError:
        return SupersededError(f"another controller has taken over {self._blobs.location}")
