"""A process-wide cache for polls of an S3 store, invalidated by change notifications.

A poller reads through `cache_reads`. Its result is reused until a writer reports a change, or until
it is `max_age` seconds old, which bounds the delay for writers that send no notification. A lost
notification may only delay work: a read on which correctness depends must not use the cache.
"""

import builtins
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cl_runtime.store.blobs.blob_store import BlobStore

COMMAND_MAX_AGE = 10.0
"""For a controller's view of the ledger, to which commands write from outside the cluster."""
REMOTE_MAX_AGE = 60.0
"""For what replicas and a controller exchange, since they can run in different clusters."""
BACKSTOP_MAX_AGE = 300.0
"""For what changes only with a notification, or together with something polled more often."""
UNCACHED_POLL_INTERVAL = 0.25
_CACHED_POLL_INTERVAL = 0.05

Topic = tuple[str, str]
"""A store location, and the first component of a key, or "" for all its keys."""


class _Result(NamedTuple):
    """A cached value, and the time at which its request was sent."""

    value: Any
    requested_at: float


class TopicQueue:
    """A thread-safe set of changed topics for one consumer. Repeated changes coalesce."""

    def __init__(self, include_received: bool) -> None:
        self.include_received = include_received
        """Whether it also gets the changes that other processes reported."""
        self._topics: set[Topic] = set()
        self._condition = threading.Condition()

    def add_topics(self, topics: Iterable[Topic]) -> None:
        with self._condition:
            self._topics.update(topics)
            self._condition.notify()

    def take_topics(self, timeout: float = 0) -> list[Topic]:
        with self._condition:
            self._condition.wait_for(lambda: self._topics, timeout)
            topics, self._topics = self._topics, set()
        return list(topics)


class ReadCache:
    """Thread-safe. Until it is enabled, every read goes to the store."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.enabled = False
        self.used = threading.Event()
        """Set once an S3 store was polled or written."""
        self._clock, self._connected = clock, False
        self._lock = threading.Lock()
        self._results: dict[str, dict[str, dict[Hashable, _Result]]] = {}
        self._expired_before: dict[str, float] = {}
        self._unnotified_at: dict[Topic, float] = {}
        self._queues: tuple[TopicQueue, ...] = ()

    @property
    def poll_interval(self) -> float:
        return _CACHED_POLL_INTERVAL if self.enabled else UNCACHED_POLL_INTERVAL

    def set_connected(self, connected: bool) -> None:
        """State whether notifications arrive. Without them, results last one poll interval."""
        with self._lock:
            if connected != self._connected:
                self._connected, self._results = connected, {}

    @contextmanager
    def subscribe(self, include_received: bool = False) -> Iterator[TopicQueue]:
        """Yield a queue of the topics that this process writes, or finds changed."""
        queue = TopicQueue(include_received)
        with self._lock:
            self._queues += (queue,)
        try:
            yield queue
        finally:
            with self._lock:
                self._queues = tuple(other for other in self._queues if other is not queue)

    def record_write(self, location: str, keys: Iterable[str]) -> None:
        self.used.set()
        self.invalidate_topics({_get_topic(location, key) for key in keys}, received=False)

    def invalidate_topics(self, topics: Iterable[Topic], received: bool = True) -> None:
        topics = list(topics)
        with self._lock:
            for location, name in topics:
                if name:
                    self._results.get(location, {}).pop(name, None)
                else:
                    self._results.pop(location, None)
        for queue in self._queues:
            if queue.include_received or not received:
                queue.add_topics(topics)

    def expire_results(self, location: str) -> None:
        """Have the next polls of `location` reuse no result older than an uncached poll's."""
        self._expired_before[location] = self._clock() - UNCACHED_POLL_INTERVAL

    def read_through[T](
        self, topic: Topic, request: Hashable, max_age: float, read: Callable[[], T]
    ) -> T:
        self.used.set()
        if not self.enabled:
            return read()
        (location, name), now = topic, self._clock()
        with self._lock:
            # An invalidation during `read` detaches this dict, so a stale result is never found.
            results = self._results.setdefault(location, {}).setdefault(name, {})
        cached = results.get(request)
        is_fresh = cached and now - cached.requested_at < self._limit_age(topic, max_age, now)
        if (
            cached
            and is_fresh
            and cached.requested_at > self._expired_before.get(location, -math.inf)
        ):
            value: T = cached.value
            return value
        value = read()
        results[request] = _Result(value, now)
        if cached and cached.value != value:
            # Otherwise, a frequent poll has probably just preceded the notification.
            if self._connected and not is_fresh:
                self._unnotified_at[topic] = now
            self.invalidate_topics([(location, "")], received=False)
        return value

    def _limit_age(self, topic: Topic, max_age: float, now: float) -> float:
        """After a change without a notification, polling backs off exponentially to `max_age`."""
        backoff = (now - self._unnotified_at.get(topic, -math.inf)) / 3 if self._connected else 0
        return min(max_age, max(backoff, UNCACHED_POLL_INTERVAL))


read_cache = ReadCache()


class CachedBlobStore:
    """A view of a `BlobStore` whose `get` and `list` go through a cache."""

    def __init__(self, blobs: BlobStore, max_age: float, cache: ReadCache = read_cache) -> None:
        self._blobs, self._max_age, self._cache = blobs, max_age, cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._blobs, name)

    def get(self, key: str) -> bytes | None:
        topic = _get_topic(self._blobs.location, key)
        return self._cache.read_through(topic, key, self._max_age, lambda: self._blobs.get(key))

    def list(self, prefix: str, after: str = "") -> builtins.list[str]:
        """`prefix` must include the first component of the keys."""
        topic, request = _get_topic(self._blobs.location, prefix), (prefix, after)
        keys = self._cache.read_through(
            topic, request, self._max_age, lambda: self._blobs.list(prefix, after)
        )
        return list(keys)


def cache_reads(blobs: BlobStore, max_age: float) -> BlobStore:
    """Return a view for polling. A local store is cheap to poll, and is returned as it is."""
    return (
        CachedBlobStore(blobs, max_age) if max_age and blobs.location.startswith("s3://") else blobs
    )


def _get_topic(location: str, key: str) -> Topic:
    return location, key.partition("/")[0]
