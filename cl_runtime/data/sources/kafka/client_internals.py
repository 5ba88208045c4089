"""Every use of kafka-python's private API. The tests on the real broker cover each one."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from kafka import KafkaConsumer, TopicPartition
from kafka import errors as kafka
from kafka.consumer.fetcher import Fetcher
from kafka.protocol.consumer import OffsetForLeaderEpochRequest, OffsetSpec
from kafka.structs import OffsetAndTimestamp


class _PartitionRecords(Fetcher.PartitionRecords):
    """Accepts a control batch with no record, on which the base class raises `StopIteration`.

    The log cleaner removes an obsolete transaction marker, but keeps its batch header as the
    producer's last batch.
    """

    def _contains_abort_marker(self, batch: Any) -> bool:
        marker = next(iter(batch), None) if batch.is_control_batch else None
        return marker is not None and bool(marker.abort)


def construct_client(client_class: type, settings: dict[str, Any]) -> Any:
    """`client_class(**settings)`, with workarounds for kafka-python 3.0."""
    client: Any = object.__new__(client_class)
    try:
        client.__init__(**settings)
    except BaseException:
        with suppress(AttributeError):  # A failed constructor leaves the I/O thread running.
            client._manager.close()
            client._manager._net.close()
        raise
    if isinstance(client, KafkaConsumer):
        client._fetcher.PartitionRecords = _PartitionRecords
        # The constructor does not pass this setting on to the metadata requests.
        name = "allow_auto_create_topics"
        client._manager.cluster.config[name] = client.config[name]
    return client


def list_offsets(
    consumer: Any, partitions: Iterable[TopicPartition], spec: OffsetSpec, timeout: float
) -> dict[TopicPartition, OffsetAndTimestamp]:
    """Unlike `end_offsets`, this keeps the leader epoch that the broker returns with an offset."""
    offsets = consumer._fetcher.offsets_by_times(dict.fromkeys(partitions, spec), timeout * 1000)
    if missing := [partition for partition, offset in offsets.items() if offset is None]:
        raise kafka.LeaderNotAvailableError(f"no offset was returned for {missing[0]}")
    return dict(offsets)


def fetch_epoch_end_offset(consumer: Any, partition: TopicPartition, epoch: int) -> int:
    """The offset at which leader epoch `epoch` ends in the log of the partition's leader."""
    query = OffsetForLeaderEpochRequest.OffsetForLeaderTopic.OffsetForLeaderPartition(
        partition=partition.partition, current_leader_epoch=-1, leader_epoch=epoch
    )
    request = OffsetForLeaderEpochRequest(replica_id=-1, topics=[(partition.topic, [query])])
    manager = consumer._manager
    leader_id = manager.cluster.leader_for_partition(partition)
    [result] = manager.run(manager.send, request, leader_id).topics[0].partitions
    if result.error_code:
        raise kafka.for_code(result.error_code)(str(partition))
    if result.end_offset < 0:
        raise kafka.UnknownLeaderEpochError(f"{partition} has no leader epoch {epoch}")
    return int(result.end_offset)
