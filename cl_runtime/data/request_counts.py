"""Counts of the S3 requests that this process has sent, by model and price class."""

import threading
from collections import defaultdict

from cl_runtime.config.model import ModelConfig
from cl_runtime.storage_format import Record

_READ_OPERATIONS = ("GetObject", "HeadObject", "HeadBucket")
_FREE_OPERATIONS = ("DeleteObjects", "AbortMultipartUpload")


class RequestCounts(Record):
    """Requests by S3's price classes."""

    reads: int = 0
    """GET and HEAD."""
    writes: int = 0
    """PUT, POST and LIST."""
    deletes: int = 0

    def __add__(self, other: "RequestCounts") -> "RequestCounts":
        return RequestCounts(**{name: count + getattr(other, name) for name, count in self})

    @property
    def total(self) -> int:
        return self.reads + self.writes + self.deletes


class RequestCounter:
    """Thread-safe counts by account, which is the location of a model's store."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[str, RequestCounts] = defaultdict(RequestCounts)

    def add_request(self, account: str, operation: str) -> None:
        """`operation` is the name of an S3 API call."""
        is_read, is_free = operation in _READ_OPERATIONS, operation in _FREE_OPERATIONS
        counts = RequestCounts(reads=is_read, deletes=is_free, writes=not (is_read or is_free))
        with self._lock:
            self._counts[account] += counts

    def take_counts(self) -> dict[str, RequestCounts]:
        """Return the counts since the last call."""
        with self._lock:
            counts, self._counts = self._counts, defaultdict(RequestCounts)
        return counts


request_counter = RequestCounter()


def get_model_location(config: ModelConfig) -> str:
    """The model's part of its store, which is also the account for its requests."""
    return f"{config.store.rstrip('/')}/{config.name}"
