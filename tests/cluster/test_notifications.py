"""Store change notifications on a real Ray."""

import ray

from cl_runtime.cluster.notifications import BROKER_NAME, BROKER_NAMESPACE, exchange_notifications
from cl_runtime.store.blobs.read_cache import ReadCache
from tests.support.waiting import wait_until

TOPIC = ("s3://bucket/model", "ledger")


def test_notifications_arrive_also_after_the_broker_is_killed(ray_cluster):
    # With a stopped clock, no result expires.
    writer, reader, stored = ReadCache(), ReadCache(lambda: 0.0), [0]

    def poll_value():
        return reader.read_through(TOPIC, "tail", 60, lambda: stored[0])

    def write_value(value):
        stored[0] = value
        writer.record_write(TOPIC[0], ["ledger/entries/1"])

    with exchange_notifications(cache=reader), reader.subscribe(include_received=True) as received:
        wait_until(lambda: poll_value() == 0 and reader._connected)
        with exchange_notifications(cache=writer):
            for value in (1, 2):
                assert poll_value() == value - 1
                write_value(value)
                wait_until(lambda: TOPIC in received.take_topics())
                assert poll_value() == value
            killed = ray.get_actor(BROKER_NAME, BROKER_NAMESPACE)
            ray.kill(killed)
            wait_until(lambda: not reader._connected)
            write_value(3)
            wait_until(lambda: reader._connected and poll_value() == 3)
            assert ray.get_actor(BROKER_NAME, BROKER_NAMESPACE) != killed
            write_value(4)
        wait_until(lambda: poll_value() == 4)
