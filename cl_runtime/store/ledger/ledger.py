"""A model's ledger: the authoritative log of what was planned, committed and decided."""

import logging
import re
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import Field, TypeAdapter

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError, CorruptError, SupersededError, UnavailableError
from cl_runtime.storage_format import FORMAT, Record, encode_record, translate_validation_errors
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.blobs.numbered_log import NumberedLog
from cl_runtime.store.blobs.read_cache import cache_reads
from cl_runtime.store.ledger.entries import (
    ClaimEntry,
    CommitEntry,
    DecisionEntry,
    LedgerEntry,
    Version,
)
from cl_runtime.store.ledger.state import LedgerState

logger = logging.getLogger(__name__)

SNAPSHOT_INTERVAL = 200
MIN_PRUNE_AGE = 86_400
"""The minimum age in seconds of a pruned entry."""
_MAX_UNCHECKED_AGE = 60.0
"""A state that was refreshed within this many seconds cannot be behind a pruned entry."""
_PRUNED_THROUGH_KEY = "ledger/floor"


class _Envelope(Record):
    """Tags a record with its format, so that an earlier release stops at the first later one."""

    format: int = Field(le=FORMAT)


class StoredEntry(_Envelope):
    """The content of an entry's blob."""

    record: LedgerEntry


class StoredSnapshot(_Envelope):
    """The content of a snapshot's blob."""

    record: LedgerState


class Ledger:
    """Appends and reads entries, and maintains the state that they produce. Thread-safe."""

    def __init__(self, blobs: BlobStore, clock: Callable[[], float] = time.time) -> None:
        """`clock` provides the timestamps of new entries."""
        self._clock = clock
        self._blobs, self._log = blobs, NumberedLog(blobs, "ledger")
        self._lock = threading.RLock()
        self._state: LedgerState | None = None
        self._epoch: int | None = None
        self._retained_log = NumberedLog(blobs, "ledger/kept")
        self._refreshed_at = 0.0
        self._is_migrated = False

    @property
    def state(self) -> LedgerState:
        """As of the first use, or the last refresh or write. It is replaced, never mutated."""
        if self._state is None:
            self.refresh()
        assert self._state is not None
        return self._state

    def refresh(self, max_age: float = 0) -> list[LedgerEntry]:
        """Apply and return the new entries. The first call starts from a snapshot.

        A poller passes `max_age`: the seconds for which it may miss entries without a notification.
        """
        with self._lock:
            is_first, started_at = self._state is None, self._clock()
            state = self._state or self._restore_snapshot()
            records = [
                d for _, d in self._log.read(state.entry_count + 1, 0 if is_first else max_age)
            ]
            if not is_first and self._is_pruned(state.entry_count + 1):
                is_first, state = True, self._restore_snapshot()
                records = [data for _, data in self._log.read(state.entry_count + 1)]
            if records and not state.entry_count:
                self._check_format()
            entries = [self._decode_entry(data) for data in records]
            state = state.apply_entries(entries)
            if is_first:
                self._check_end(state.entry_count)
            self._state, self._refreshed_at = state, started_at
            return entries

    def claim(self, config: ModelConfig) -> None:
        """Take over the model. An earlier controller's next write raises SupersededError."""
        config = _strip_secrets(config)
        with self._lock:
            self.transact(lambda state: ClaimEntry(epoch=state.epoch + 1, config=config))
            self._epoch = self.state.epoch

    def transact(
        self, make_entry: Callable[[LedgerState], LedgerEntry | None], max_age: float = 0
    ) -> LedgerEntry | None:
        """Append `make_entry(state)` unless it is None, and return the entry as it was written.

        `make_entry` is called again after each write conflict. After UnavailableError the entry may
        or may not be stored, and the next call's state shows which. `max_age` is that of `refresh`:
        an entry derived from a stale state fails its conditional write.
        """
        with self._lock:
            while True:
                self.refresh(max_age)
                state = self.state
                if self._epoch is not None and state.epoch > self._epoch:
                    raise SupersededError(
                        f"another controller has taken over {self._blobs.location}"
                    )
                if (new_entry := make_entry(state)) is None:
                    return None
                # Parsed and applied before it is written, so that a bad entry cannot block readers.
                data = _add_envelope(encode_record(stamp_entry(new_entry, state, self._clock())))
                entry = StoredEntry.model_validate_json(data).record
                next_state = state.apply_entries([entry])
                self._migrate()
                if not self._log.append(next_state.entry_count, data):
                    continue
                if self._is_pruned(
                    next_state.entry_count
                ):  # The number was free only due to pruning.
                    self._log.delete([next_state.entry_count])
                else:
                    self._state = next_state
                    self._snapshot_if_due(next_state)
                    return entry

    def read_entry(self, number: int) -> LedgerEntry:
        if (entry := self.find_entry(number)) is None:
            raise CorruptError(f"entry {number} of the ledger at {self._blobs.location} is missing")
        return entry

    def find_entry(self, number: int) -> LedgerEntry | None:
        data = self._log.get(number) or self._retained_log.get(number)
        return self._decode_entry(data) if data else None

    def read_pruned_through(self, max_age: float = 0) -> int:
        """The last pruned entry number. Up to it, only the entries that `prune` retained exist."""
        data = cache_reads(self._blobs, max_age).get(_PRUNED_THROUGH_KEY)
        return self._parse(TypeAdapter(int).validate_json, data or b"0")

    def get_prunable_through(self, through: int) -> int:
        """Limit `through` to the oldest snapshot, rounded down to SNAPSHOT_INTERVAL."""
        through = min(through, min(self._log.list_snapshots(), default=0))
        return through - through % SNAPSHOT_INTERVAL

    def prune(self, through: int, retained: set[int], dry_run: bool) -> dict[str, int]:
        """Delete entries, which must be older than MIN_PRUNE_AGE. Returns sizes by key."""
        sizes = self._log.list_sizes(through)
        if not dry_run:
            for number in retained:
                if data := self._log.get(number):
                    self._retained_log.append(number, data)
            self._blobs.put(_PRUNED_THROUGH_KEY, b"%d" % max(through, self.read_pruned_through()))
            self._blobs.delete(sizes)
            self._retained_log.delete(
                n for n in self._retained_log.list_numbers() if n <= through and n not in retained
            )
        return sizes

    def read(self, start: int = 1) -> Iterator[tuple[int, LedgerEntry]]:
        """Yield the entries from `start` to the current end, with their numbers."""
        self._check_format()
        if start <= (pruned_through := self.read_pruned_through()):
            yield from (
                (n, self.read_entry(n))
                for n in self._list_retained_numbers(pruned_through)
                if n >= start
            )
        for number, data in self._log.read(max(start, pruned_through + 1)):
            yield number, self._decode_entry(data)

    def iterate_champion_entries(self) -> Iterator[tuple[int, CommitEntry | DecisionEntry]]:
        """Yield the entries that decided on the champion or restored a version, newest first."""
        number = self.state.last_champion_entry
        while number:
            if (entry := self.find_entry(number)) is None:
                retained = (
                    (n, self.read_entry(n))
                    for n in self._retained_log.list_numbers()[::-1]
                    if n < number
                )
                yield from (
                    (n, e) for n, e in retained if isinstance(e, CommitEntry | DecisionEntry)
                )
                return
            assert isinstance(entry, CommitEntry | DecisionEntry)
            yield number, entry
            number = entry.previous_champion_entry

    def read_version(self, number: int) -> Version:
        """Find a version by binary search. Raises ConfigError if it is unknown or pruned."""
        if number not in self.state.versions:
            self.refresh()
        state = self.state
        if number in state.versions:
            return state.versions[number]
        if state.latest_version and number <= state.latest_version.number:
            numbers: Sequence[int] = range(
                (pruned_through := self.read_pruned_through()) + 1, state.entry_count + 1
            )
            if pruned_through and (retained := self._list_retained_numbers(pruned_through)):
                is_retained = not numbers or number <= self.read_entry(retained[-1]).latest_version
                numbers = retained if is_retained else numbers
            index = bisect_left(numbers, number, key=lambda n: self.read_entry(n).latest_version)
            entry = self.read_entry(numbers[min(index, len(numbers) - 1)])
            if isinstance(entry, CommitEntry) and entry.version and entry.version.number == number:
                return entry.version
            if pruned_through and number > 0:
                raise ConfigError(f"version {number} has expired from the ledger")
        hint = (
            f"the latest is {state.latest_version.number}"
            if state.latest_version
            else "there is none yet"
        )
        raise ConfigError(f"there is no version {number}: {hint}")

    def _list_retained_numbers(self, pruned_through: int) -> list[int]:
        return [number for number in self._retained_log.list_numbers() if number <= pruned_through]

    def _is_pruned(self, number: int) -> bool:
        return (
            abs(self._clock() - self._refreshed_at) > _MAX_UNCHECKED_AGE
            and number <= self.read_pruned_through()
        )

    def _restore_snapshot(self) -> LedgerState:
        self._check_format()
        if not (snapshot := self._log.read_latest_snapshot()):
            return LedgerState()
        return self._decode(StoredSnapshot, snapshot[1]).record

    def _snapshot_if_due(self, state: LedgerState) -> None:
        if state.entry_count % SNAPSHOT_INTERVAL == 0:
            try:
                self._log.save_snapshot(state.entry_count, _add_envelope(encode_record(state)))
            except UnavailableError as error:
                logger.warning("no snapshot of the ledger was saved: %s", error)

    def _check_end(self, last: int) -> None:
        """Raise CorruptError if entry `last + 1` is missing and a later entry exists."""
        if self._log.list_numbers(after=last):
            self.read_entry(last + 1)

    def _migrate(self) -> None:
        """Raise the store's format before the first write, so that no earlier release opens it."""
        if not self._is_migrated and self._check_format() < FORMAT:
            self._blobs.put("format", b"%d\n" % FORMAT)
        self._is_migrated = True

    def _check_format(self) -> int:
        """Returns the store's format, or 0 if it has none yet."""
        format_version = self._parse(
            TypeAdapter(int).validate_json, self._blobs.get("format") or b"0"
        )
        if format_version > FORMAT:
            raise ConfigError(
                f"the store at {self._blobs.location} has format {format_version}, and this "
                f"release reads up to format {FORMAT}: upgrade cl-runtime"
            )
        return format_version

    def _decode_entry(self, data: bytes) -> LedgerEntry:
        return self._decode(StoredEntry, data).record

    def _decode[T: _Envelope](self, envelope: type[T], data: bytes) -> T:
        if not data.startswith(b'{"format":'):
            data = _add_envelope(data, format_version=1)
        try:
            return self._parse(envelope.model_validate_json, data)
        except CorruptError:
            self._check_format()  # A later release may have migrated the store meanwhile.
            raise

    def _parse[T](self, parse: Callable[[bytes], T], data: bytes) -> T:
        with translate_validation_errors(f"the ledger at {self._blobs.location}"):
            return parse(data)


def _add_envelope(record: bytes, format_version: int = FORMAT) -> bytes:
    return b'{"format":%d,"record":%s}' % (format_version, record)


def stamp_entry(entry: LedgerEntry, state: LedgerState, now: float) -> LedgerEntry:
    """Return `entry` with the fields that the ledger sets."""
    latest = state.latest_version
    fields: dict[str, Any] = {"time": now, "previous_champion_entry": state.last_champion_entry}
    if isinstance(entry, CommitEntry) and (version := entry.version):
        if latest and version.number <= latest.number:
            raise ValueError(f"version {version.number} cannot follow version {latest.number}")
        root = version.number
        if latest and version.parent == latest.number == version.number - 1:
            root = latest.ancestry_root
        version_fields = {"entry_number": state.entry_count + 1, "ancestry_root": root}
        latest = fields["version"] = version.model_copy(update=version_fields)
    return entry.model_copy(update={**fields, "latest_version": latest.number if latest else 0})


def strip_credentials(uri: str) -> str:
    """Drop the parts of a tracking URI that can hold a password or token.

    >>> strip_credentials("postgresql://ann:p@ss/word@db:5432/mlflow?password=x")
    'postgresql://db:5432/mlflow'
    """
    return re.sub(r"://.*@", "://", uri).partition("?")[0]


def _strip_secrets(config: ModelConfig) -> ModelConfig:
    if isinstance(config.mlflow, str):
        config = config.model_copy(update={"mlflow": strip_credentials(config.mlflow)})
    return ModelConfig.model_validate_json(re.sub(rb'://[^/"]*@', b"://", encode_record(config)))
