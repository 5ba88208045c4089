"""Garbage collection. It is safe to run concurrently with a controller and its workers."""

import time
from collections.abc import Iterable
from pathlib import PurePosixPath
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from cl_runtime.store import dead_letters
from cl_runtime.store.blobs.blob_store import BlobStore, LocalBlobStore
from cl_runtime.store.checkpoints import chunks
from cl_runtime.store.ledger.ledger import MIN_PRUNE_AGE, Ledger
from cl_runtime.store.mlflow.tracking import get_artifact_directory
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.retention import pruning
from cl_runtime.store.retention.checkpoint_retention import CheckpointRetention

DEFAULT_MAX_AGE = 90 * 86_400.0
_GRACE_SECONDS = 60.0
"""The default grace period, in seconds, for readers with a stale view of the ledger."""
_TEMPORARY_FILE_AGE = 86_400
_RETENTION_BY_STORE: WeakKeyDictionary[ModelStore, CheckpointRetention] = WeakKeyDictionary()


class CollectionReport(BaseModel):
    """The result of one garbage collection."""

    dry_run: bool
    files: int = 0
    bytes: int = 0
    """The size of the files that were deleted, or would be in a dry run."""
    kept_bytes: int = 0


def collect_garbage(
    store: ModelStore,
    older_than: float = DEFAULT_MAX_AGE,
    dry_run: bool = False,
    grace: float = _GRACE_SECONDS,
) -> CollectionReport:
    """Expire checkpoints, their MLflow copies, dead letters, rows and entries. Ages are seconds."""
    report, ledger, now = CollectionReport(dry_run=dry_run), Ledger(store.blobs), time.time()
    if not (committed := ledger.state.checkpoint):
        return report
    # A save in progress has a later timestamp than the committed checkpoint, and no older base.
    horizon = min(chunks.get_timestamp(committed), int((now - grace) * 1e6))
    stored = store.blobs.list_sizes(chunks.PREFIX)
    retention = _RETENTION_BY_STORE.setdefault(store, CheckpointRetention(store.blobs))
    retained = retention.find_retained(ledger, now - max(older_than, grace), now - grace)

    def delete_expired(blobs: BlobStore, sizes: dict[str, int], expired: list[str]) -> None:
        size = sum(sizes[key] for key in expired)
        report.files += len(expired)
        report.bytes += size
        report.kept_bytes += sum(sizes.values()) - size
        if not dry_run:
            blobs.delete(expired)

    copies = LocalBlobStore(get_artifact_directory(store.config))
    retained_chunks = set(retained).union(*retained.values())
    delete_expired(store.blobs, stored, _find_expired_chunks(stored, horizon, retained_chunks))
    weights = _find_expired_chunks(sizes := copies.list_sizes(""), horizon, set(retained))
    archives = {str(PurePosixPath(key).with_suffix(".zip")) for key in weights} & sizes.keys()
    delete_expired(copies, sizes, [*archives, *weights])
    last_expired_entry = pruning.find_last_entry(ledger, now - older_than)
    if commit := next(pruning.iterate_commits_backward(ledger, last_expired_entry), None):
        last_key = dead_letters.get_key(commit.plans[-1].number)
        sizes = store.blobs.list_sizes(dead_letters.PREFIX)
        delete_expired(store.blobs, sizes, [key for key in sizes if key <= last_key])
    records = _expire_records(store, ledger, now, older_than, dry_run)
    report.files += len(records)
    report.bytes += sum(records.values())
    if isinstance(store.blobs, LocalBlobStore) and not dry_run:
        store.blobs.delete_temporary_files(_TEMPORARY_FILE_AGE)
    return report


def _find_expired_chunks(keys: Iterable[str], horizon: int, retained: set[str]) -> list[str]:
    names = {key: PurePosixPath(key).stem for key in keys if chunks.is_chunk_key(key)}
    return [
        k
        for k, name in names.items()
        if chunks.get_timestamp(name) < horizon and name not in retained
    ]


def _expire_records(
    store: ModelStore, ledger: Ledger, now: float, age: float, dry_run: bool
) -> dict[str, int]:
    """Delete old ingested rows, then the ledger entries that date them. Returns sizes by key."""
    config, sizes = ledger.state.config, dict[str, int]()
    if config and config.uses_ingestion:
        age = max(age, 0 if config.data.stream else config.feedback.window)
        if rows := pruning.count_expired_rows(store, ledger, now - age):
            from cl_runtime.store.ingestion.sources import open_row_log

            sizes |= open_row_log(store, config, "stream").expire_blocks(rows, dry_run)
    through = ledger.get_prunable_through(
        pruning.find_last_entry(ledger, now - max(age, MIN_PRUNE_AGE))
    )
    if through > ledger.read_pruned_through():
        sizes |= ledger.prune(through, pruning.find_retained_entries(ledger, through), dry_run)
    return sizes
