"""Carry store change notifications between the processes of a cluster, through a Ray actor.

The broker is a named actor that the first process to need it creates, and that ends with that
process. Another then creates it again. Meanwhile `read_cache` falls back to frequent polling.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from cl_runtime.cluster.ray_internals import HEAD_NODE_RESOURCES
from cl_runtime.store.blobs.read_cache import ReadCache, Topic, TopicQueue, read_cache

logger = logging.getLogger(__name__)

BROKER_NAME, BROKER_NAMESPACE = "store-notifications-v1", "cl-runtime"
_LONG_POLL_TIMEOUT = 3.0
_RESPONSE_TIMEOUT = 2 * _LONG_POLL_TIMEOUT
_STOP_CHECK_INTERVAL = 0.5
_FLUSH_TIMEOUT = 2.0


class NotificationBroker:
    """Numbers each topic's latest change, so a slow subscriber misses none and queues nothing."""

    def __init__(self) -> None:
        self._sequence = 0
        self._topics: dict[Topic, int] = {}
        """In the order of their sequence numbers."""
        self._changed = asyncio.Event()

    async def publish_topics(self, topics: list[Topic]) -> None:
        self._sequence += 1
        for topic in topics:
            self._topics.pop(topic, None)
            self._topics[topic] = self._sequence
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait_for_topics(self, after: int | None) -> tuple[int, list[Topic]]:
        """Return the latest sequence number, and the topics changed since `after`, if given."""
        if after is None:
            return self._sequence, []
        if after == self._sequence:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LONG_POLL_TIMEOUT)
        changed = takewhile(lambda topic: self._topics[topic] > after, reversed(self._topics))
        return self._sequence, list(changed)


class NotificationClient:
    """One thread publishes this process's changes, and another applies everyone's to the cache."""

    def __init__(self, cache: ReadCache, outgoing: TopicQueue) -> None:
        self._cache, self._outgoing = cache, outgoing
        self._broker: Any = None
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=target, name="notifications", daemon=True)
            for target in (self._run_publisher, self._run_subscriber)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Publish the last changes if the broker responds, and stop."""
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        if self._broker is not None and (topics := self._outgoing.take_topics()):
            with suppress(RayError):
                ray.get(self._broker.publish_topics.remote(topics), timeout=_FLUSH_TIMEOUT)
        self._cache.set_connected(False)

    def _run_publisher(self) -> None:
        while not self._stopping.is_set():
            if (broker := self._broker) is None:
                self._stopping.wait(_STOP_CHECK_INTERVAL)
            elif topics := self._outgoing.take_topics(_STOP_CHECK_INTERVAL):
                try:
                    self._wait_for_response(broker.publish_topics.remote(topics))
                except Exception:
                    logger.debug("notifications were not published; retrying", exc_info=True)
                    self._outgoing.add_topics(topics)
                    self._stopping.wait(_STOP_CHECK_INTERVAL)

    def _run_subscriber(self) -> None:
        while not self._stopping.wait(_STOP_CHECK_INTERVAL):
            try:
                if self._cache.used.is_set():  # Local stores need no broker.
                    self._receive_topics()
            except Exception:
                logger.debug("the notification broker was lost; reconnecting", exc_info=True)
                self._cache.set_connected(False)

    def _receive_topics(self) -> None:
        self._broker, sequence = _get_broker(), None
        while not self._stopping.is_set():
            sequence, topics = self._wait_for_response(
                self._broker.wait_for_topics.remote(sequence)
            )
            self._cache.invalidate_topics(topics)
            self._cache.set_connected(True)

    def _wait_for_response(self, response: Any) -> Any:
        """Raises GetTimeoutError only when the client is closing."""
        deadline = time.monotonic() + _RESPONSE_TIMEOUT
        while True:
            try:
                return ray.get(response, timeout=_STOP_CHECK_INTERVAL)
            except GetTimeoutError:
                if self._stopping.is_set():
                    raise
                if time.monotonic() > deadline:
                    self._cache.set_connected(False)


def _get_broker() -> Any:
    actor_class: Any = ray.remote(NotificationBroker)
    return actor_class.options(
        name=BROKER_NAME,
        namespace=BROKER_NAMESPACE,
        get_if_exists=True,
        num_cpus=0,
        resources=HEAD_NODE_RESOURCES,
        max_concurrency=100_000,  # Each subscriber holds one call open.
        enable_task_events=False,
    ).remote()


@contextmanager
def exchange_notifications(
    enable_cache: bool = True, cache: ReadCache = read_cache
) -> Iterator[None]:
    """Publish this process's writes to S3 stores, and with `enable_cache`, cache its polls."""
    with cache.subscribe() as outgoing:
        cache.used.clear()
        client, cache.enabled = NotificationClient(cache, outgoing), enable_cache
        try:
            yield
        finally:
            cache.enabled = False
            client.close()
