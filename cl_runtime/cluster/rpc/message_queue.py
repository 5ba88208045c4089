"""Queues between the controller and long-running Ray tasks, which cannot be called directly."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import ray


class MessageQueue:
    """An actor whose addresses are `CHANNEL/QUEUE`.

    A dropped channel rejects messages and returns only None. Calls made before the actor has
    started arrive in any order.
    """

    def __init__(self) -> None:
        self._channels: dict[str, dict[str, asyncio.Queue[Any]]] = {}
        self._barriers: dict[str, asyncio.Barrier] = {}
        self._claimed: set[str] = set()
        self._dropped: deque[str] = deque(maxlen=4096)

    async def drop_channel(self, channel: str) -> None:
        self._dropped.append(channel)
        self._claimed.discard(channel)
        for queue in self._channels.pop(channel, {}).values():
            queue.put_nowait(None)
        if barrier := self._barriers.pop(channel, None):
            await barrier.abort()

    async def claim_channel(self, channel: str) -> bool:
        """True for the first caller only."""
        is_first = channel not in self._claimed
        self._claimed.add(channel)
        return is_first

    async def put(self, addresses: Iterable[str], message: Any) -> bool:
        queues = [self._get_queue(address) for address in addresses]
        for queue in filter(None, queues):
            queue.put_nowait(message)
        return all(queues)

    async def get(self, address: str) -> Any:
        queue = self._get_queue(address)
        return await queue.get() if queue else None

    async def wait_for_all(self, channel: str, caller_count: int) -> bool:
        """A reusable barrier for `caller_count` callers. False if `channel` is dropped."""
        if channel in self._dropped:
            return False
        try:
            await self._barriers.setdefault(channel, asyncio.Barrier(caller_count)).wait()
        except asyncio.BrokenBarrierError:
            return False
        return True

    async def wait_forever(self) -> None:
        """Never returns, so the call fails exactly when the actor dies."""
        await asyncio.Event().wait()

    def _get_queue(self, address: str) -> asyncio.Queue[Any] | None:
        channel, _, name = address.partition("/")
        if channel not in self._channels and channel not in self._dropped:
            self._channels[channel] = defaultdict(asyncio.Queue)
        return self._channels[channel][name] if channel in self._channels else None


def get_local_node_selector() -> dict[str, str]:
    """A label selector for the caller's node, which keeps a task off preemptible nodes."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def start_local_actor(actor_class: type, **options: Any) -> Any:
    remote: Any = ray.remote(actor_class)
    local_options = {
        "num_cpus": 0,
        "label_selector": get_local_node_selector(),
        "enable_task_events": False,
    }
    return remote.options(**local_options, **options).remote()
