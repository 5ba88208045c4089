"""Which checkpoints and chunks garbage collection must retain."""

import logging
from collections.abc import Iterator

from cl_runtime.errors import ConfigError, CorruptError
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.checkpoints import chunks
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry
from cl_runtime.store.ledger.ledger import Ledger

logger = logging.getLogger(__name__)

RECENT_VERSIONS = 100
"""The number of newest versions whose weights are retained even if never promoted."""


class CheckpointRetention:
    """Finds the checkpoints to retain. It caches entries and manifests, which are immutable."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._champion_entries: dict[int, tuple[float, str, int]] = {}
        self._chunks: dict[str, set[str]] = {}

    def find_retained(
        self, ledger: Ledger, champion_cutoff: float, in_use_cutoff: float
    ) -> dict[str, set[str]]:
        """Return the chunks of each checkpoint to retain.

        These are the champions since `champion_cutoff`, and all in use since `in_use_cutoff`.
        """
        retained: dict[str, set[str]] = {}
        while True:
            for name in {
                *self._list_champion_checkpoints(ledger, champion_cutoff),
                *_iterate_used_checkpoints(ledger, champion_cutoff, in_use_cutoff),
            }:
                retained[name] = self._chunks.get(name) or self._read_chunk_ids(
                    name, ledger.state.checkpoint
                )
            self._chunks = retained
            # Repeat if a concurrent command has restored a retired version.
            if not any(
                isinstance(entry, DecisionEntry) and entry.restored_versions
                for entry in ledger.refresh()
            ):
                return retained

    def _list_champion_checkpoints(self, ledger: Ledger, cutoff: float) -> list[str]:
        """Includes the last entry before `cutoff`, which names the champion at that time."""
        entries, number = {}, ledger.state.last_champion_entry
        while number in self._champion_entries or (number and ledger.find_entry(number)):
            entries[number] = self._champion_entries.get(number) or _read_champion_entry(
                ledger, number
            )
            time, _, previous = entries[number]
            number = previous if time >= cutoff else 0
        self._champion_entries = entries
        return [checkpoint for _, checkpoint, _ in entries.values() if checkpoint]

    def _read_chunk_ids(self, checkpoint: str, learner_checkpoint: str | None) -> set[str]:
        """A corrupt manifest raises only if it is that of `learner_checkpoint`."""
        try:
            return chunks.parse_manifest(checkpoint, chunks.read(self._blobs, checkpoint)).chunks
        except CorruptError as error:
            if checkpoint == learner_checkpoint:
                raise
            logger.debug("%s", error)
            return set()


def _read_champion_entry(ledger: Ledger, number: int) -> tuple[float, str, int]:
    """Return the entry's time, its champion's checkpoint, and the previous champion entry."""
    entry = ledger.read_entry(number)
    assert isinstance(entry, CommitEntry | DecisionEntry)
    champion = entry.promotion_state.champion
    return entry.time, _find_checkpoint(ledger, champion), entry.previous_champion_entry


def _find_checkpoint(ledger: Ledger, version: int | None) -> str:
    try:
        return ledger.read_version(version).checkpoint if version else ""
    except ConfigError:  # It has expired.
        return ""


def _iterate_used_checkpoints(ledger: Ledger, cutoff: float, in_use_cutoff: float) -> Iterator[str]:
    """Yield the checkpoints of the learner, the promotion state and the newest versions."""
    state = ledger.state
    yield from (plan.restart[1] for plan in state.open_plans if plan.restart)
    yield from state.main_learner[1:] if state.main_learner else ()
    versions = {*state.versions, *state.promotion_state.past_champions}
    oldest = (state.latest_version.number if state.latest_version else 0) - RECENT_VERSIONS
    is_in_use = True
    for number in range(state.entry_count, ledger.read_pruned_through(), -1):
        entry = ledger.read_entry(number)
        if not is_in_use and (entry.time < cutoff or entry.latest_version <= oldest):
            break
        if isinstance(entry, CommitEntry) and entry.version:
            yield entry.version.checkpoint
        if isinstance(entry, CommitEntry | DecisionEntry) and is_in_use:
            versions.update(entry.promotion_state.versions)
        if isinstance(entry, CommitEntry) and is_in_use:
            yield entry.checkpoint
            is_in_use = entry.time >= in_use_cutoff
    yield from (ledger.read_version(number).checkpoint for number in versions)
