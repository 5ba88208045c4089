"""Mirror a cursor to a consumer group, for lag monitoring tools. It is never read back."""

import logging
import threading
import time
from typing import Any

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition
from kafka import errors as kafka

from cl_runtime.data.sources.kafka import connection
from cl_runtime.data.spans import Cursor
from cl_runtime.errors import ClError

logger = logging.getLogger(__name__)

_COORDINATOR_ERRORS = (
    kafka.CoordinatorNotAvailableError,
    kafka.CoordinatorLoadInProgressError,
    kafka.NotCoordinatorError,
)
"""Returned while the broker creates or loads the offsets topic."""


class GroupMirror:
    """Commits the latest cursor from a background thread, at most once a second."""

    def __init__(self, url: str, group: str) -> None:
        self._url, self._group, self._topic = url, group, connection.get_topic_name(url)
        self._latest_offsets: dict[TopicPartition, OffsetAndMetadata] = {}
        self._committed_offsets = self._latest_offsets
        self._admin: Any = None
        self._is_failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name="kafka-group", daemon=True)

    def update_cursor(self, cursor: Cursor) -> None:
        self._latest_offsets = {
            TopicPartition(self._topic, int(partition)): OffsetAndMetadata(position.offset, "", -1)
            for partition, position in cursor.items()
        }
        if not self._thread.ident:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.ident:
            self._thread.join(0 if self._is_failing else connection.TIMEOUT)

    def _run_loop(self) -> None:
        is_closing = False
        while not is_closing:
            is_closing = self._closing.wait(1)
            if (offsets := self._latest_offsets) != self._committed_offsets:
                try:
                    self._commit_offsets(offsets)
                    self._committed_offsets, self._is_failing = offsets, False
                except ClError as error:
                    if not self._is_failing:
                        logger.warning("Cannot commit to consumer group %s: %s", self._group, error)
                    self._is_failing = True
            if self._admin and (is_closing or self._is_failing):
                self._admin.close()
                self._admin = None

    def _commit_offsets(self, offsets: dict[TopicPartition, OffsetAndMetadata]) -> None:
        self._admin = self._admin or connection.create_client(KafkaAdminClient, self._url)
        deadline = time.monotonic() + connection.TIMEOUT
        with connection.translate_errors(self._url):
            while True:
                try:
                    for error in self._admin.alter_group_offsets(self._group, offsets).values():
                        if error is not kafka.NoError:
                            raise error()
                    return
                except _COORDINATOR_ERRORS:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
