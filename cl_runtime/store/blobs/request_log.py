"""The S3 requests made for a model: one record for each month and process, in the model's store."""

import logging
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from cl_runtime.data.request_counts import RequestCounts, request_counter
from cl_runtime.errors import ClError, CorruptError
from cl_runtime.policies.scheduling.usage import format_month
from cl_runtime.storage_format import encode_record
from cl_runtime.store.blobs.blob_store import BlobStore, open_blob_store

logger = logging.getLogger(__name__)

_PREFIX = "requests/"
_CHECK_INTERVAL = 10.0
_FLUSH_REQUESTS, _FLUSH_INTERVAL = 100, 3600.0
"""Counts are stored once they reach this many requests, or after this many seconds."""


class RequestRecorder:
    """Moves this process's counts to the models' stores. One thread uses it."""

    def __init__(self) -> None:
        self._writer = uuid.uuid4().hex
        self._pending: dict[str, RequestCounts] = defaultdict(RequestCounts)
        self._pending_since: dict[str, float] = {}
        self._stored: dict[tuple[str, str], RequestCounts] = defaultdict(RequestCounts)
        request_counter.take_counts()

    def flush_counts(self, now: float, force: bool = False) -> None:
        for account, counts in request_counter.take_counts().items():
            self._pending[account] += counts
        for account, counts in list(self._pending.items()):
            age = now - self._pending_since.setdefault(account, now)
            if force or counts.total >= _FLUSH_REQUESTS or age >= _FLUSH_INTERVAL:
                try:
                    self._write_record(account, counts, now)
                except ClError as error:
                    logger.debug("request counts of %s were not stored: %s", account, error)
                else:
                    del self._pending[account], self._pending_since[account]

    def _write_record(self, account: str, counts: RequestCounts, now: float) -> None:
        """The record is cumulative, so that a repeated write counts nothing twice."""
        blobs, key = (
            open_blob_store(account, account),
            f"{_PREFIX}{format_month(now)}/{self._writer}",
        )
        if blobs.get("format") is not None:  # A reader must not create a store.
            total = self._stored[account, key] + counts
            blobs.put(key, encode_record(total))
            self._stored[account, key] = total


@contextmanager
def record_requests() -> Iterator[None]:
    """Store the counts of the requests that this process sends during the block."""
    recorder, stopping = RequestRecorder(), threading.Event()

    def flush_periodically() -> None:
        while not stopping.wait(_CHECK_INTERVAL):
            recorder.flush_counts(time.time())
        recorder.flush_counts(time.time(), force=True)

    thread = threading.Thread(target=flush_periodically, name="request-recorder", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(_CHECK_INTERVAL)


def read_request_counts(blobs: BlobStore, of_month: str) -> RequestCounts:
    """Sum the records of a month such as 2027-01."""
    total = RequestCounts()
    for key in blobs.list(f"{_PREFIX}{of_month}/"):
        try:
            total += RequestCounts.model_validate_json(blobs.get(key) or b"{}")
        except ValidationError:
            raise CorruptError(
                f"{blobs.location}/{key} is not a request count: delete it"
            ) from None
    return total
