"""The token of a Kafka span or position: which log its offsets refer to."""

from typing import NamedTuple


class LogToken(NamedTuple):
    """Stored as `TOPIC_ID;LEADER_EPOCH;PARTITION_COUNT`. Store format 1 has only `TOPIC_ID`.

    >>> LogToken.parse("id;3;2"), LogToken.parse("id").leader_epoch
    (LogToken(topic_id='id', leader_epoch=3, partition_count=2), -1)
    """

    topic_id: str
    """From a broker that has no topic ids, `OFFSET@TIMESTAMP` of the partition's first record."""
    leader_epoch: int = -1
    """The partition's leader epoch when its end offset was listed, or -1 if unknown."""
    partition_count: int = 0
    """Of the topic at that time, or 0 if unknown."""

    @classmethod
    def parse(cls, text: str) -> "LogToken":
        topic_id, *numbers = text.split(";")
        return cls(topic_id, *map(int, numbers))

    def __str__(self) -> str:
        return ";".join(map(str, self))

    @property
    def has_topic_id(self) -> bool:
        return "@" not in self.topic_id

    def is_recreated(self, current_topic_id: str) -> bool:
        """Without topic ids: a partition's first record can only be replaced by a later one.

        >>> [LogToken("0@5").is_recreated(current) for current in ("3@9", "0@9", "id")]
        [False, True, False]
        """
        old, new = self.topic_id, current_topic_id
        if not old or not new or old == new or ("@" in old) != ("@" in new):
            return False
        return self.has_topic_id or int(new.split("@")[0]) <= int(old.split("@")[0])
