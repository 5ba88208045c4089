"""Reads the inputs of ingestion: a source from its cursor, and the inbox."""

from collections import deque
from dataclasses import dataclass, field

import pyarrow as pa

from cl_runtime.data.sources.base import DataGapError, Source, get_start_positions
from cl_runtime.data.spans import advance_cursor
from cl_runtime.errors import CorruptError
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.blobs.read_cache import REMOTE_MAX_AGE, cache_reads
from cl_runtime.store.ingestion import inbox
from cl_runtime.store.ingestion.inbox import InboxBlobKey
from cl_runtime.store.ingestion.ingestion_state import IngestionState
from cl_runtime.store.model_store import ModelStore

STEP_ROWS = 32_768
STEP_BLOBS = 256
LABEL_GRACE_SECONDS = 1.0
"""How long a label with a composite key waits for its row to arrive from another replica."""


@dataclass
class InputBatch:
    """The rows and labels that one ingestion step has read."""

    rows: list[pa.Table] = field(default_factory=list)
    labels: list[pa.Table] = field(default_factory=list)
    is_complete: bool = True
    """Whether no further input was waiting."""


def read_source(
    store: ModelStore, source: Source, name: str, state: IngestionState
) -> pa.Table | None:
    """Read the next rows, if any, and advance the cursor in `state`, also past a skipped gap."""
    cursor = state.cursors.setdefault(name, {})
    try:
        waiting = source.waiting(cursor)
        spans = source.take(waiting, STEP_ROWS) if waiting else []
        rows = source.read(spans) if spans else None
    except DataGapError as gap:
        ledger_cursor = store.ledger.state.cursors["stream"]
        accepted = {
            span.partition: position
            for span in gap.spans
            if (position := ledger_cursor.get(span.partition)) != state.skipped.get(span.partition)
            and position is not None
        }
        if not accepted:
            raise
        cursor |= accepted
        state.skipped, state.behind = state.skipped | accepted, state.behind + 1
        return None
    cursor |= get_start_positions(source, cursor)
    advance_cursor(cursor, spans)
    state.behind += sum(span.size for span in waiting) - sum(span.size for span in spans)
    return rows


class InboxReader:
    """Reads the blobs that replicas wrote to the inbox, and deletes them once committed."""

    def __init__(self, store: ModelStore, grace_seconds: float) -> None:
        self.has_deferred_labels = False
        """Whether the last listing had labels that are still within their grace period."""
        self._store, self._grace_seconds = store, grace_seconds
        self._listed: deque[InboxBlobKey] = deque()
        self._deleted: list[str] = []
        self._was_empty = False

    def delete_consumed(self, consumed: list[str]) -> None:
        """Delete blobs whose step is committed. It must succeed before the next `read`."""
        if consumed != self._deleted:
            self._store.blobs.delete(consumed)
            self._deleted, done = consumed, set(consumed)
            while self._listed and self._listed[0].key in done:
                self._listed.popleft()

    def read(self, state: IngestionState, now: float, allow_cached: bool = False) -> InputBatch:
        """Sets `state.consumed_keys` and counts drops. A long backlog is listed only once.

        With `allow_cached`, an inbox that was empty is assumed to stay empty until a notification.
        """
        if is_new_listing := not self._listed:
            max_age = REMOTE_MAX_AGE if allow_cached and self._was_empty else 0
            listing = cache_reads(self._store.blobs, max_age).list(inbox.PREFIX)
            blobs, self._was_empty = [InboxBlobKey.parse(key) for key in listing], not listing
            self._listed.extend(x for x in blobs if not self._is_recent(x, now))
            self.has_deferred_labels = len(self._listed) < len(blobs)
        keys: list[str] = []
        size = 0
        for blob in self._listed:
            if size >= STEP_ROWS or len(keys) >= STEP_BLOBS:
                break
            keys.append(blob.key)
            size += blob.row_count + blob.label_count
        batch = InputBatch(is_complete=is_new_listing and len(keys) == len(self._listed))
        for tables in self._load(keys):
            batch.rows += [tables[inbox.ROWS]] if inbox.ROWS in tables else []
            batch.labels += [tables[inbox.LABELS]] if inbox.LABELS in tables else []
            if inbox.DROPPED in tables:
                state.served.dropped += tables[inbox.DROPPED][0][0].as_py()
        state.consumed_keys = keys or state.consumed_keys
        return batch

    def _is_recent(self, blob: InboxBlobKey, now: float) -> bool:
        return bool(blob.label_count) and abs(now - blob.sent_at) < self._grace_seconds

    def _load(self, keys: list[str]) -> list[dict[str, pa.Table]]:
        try:
            return list(
                arrow_codec.load_concurrently(arrow_codec.load_tables, self._store.blobs, keys)
            )
        except CorruptError as error:
            self._listed.clear()
            raise CorruptError(f"{error}; delete it to go on without its rows and labels") from None
