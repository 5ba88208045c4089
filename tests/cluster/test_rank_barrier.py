"""Ranks wait for rank 0 outside the collectives, whose timeout its own work could exceed."""

import asyncio

from cl_runtime.cluster.rpc.message_queue import MessageQueue


def test_barrier_releases_only_when_all_ranks_arrive_and_is_reusable():
    async def run_rounds():
        message_queue = MessageQueue()
        for _ in range(2):
            waiting = [
                asyncio.create_task(message_queue.wait_for_all("channel", 3)) for _ in range(2)
            ]
            done, _ = await asyncio.wait(waiting, timeout=0.01)
            assert not done
            assert (
                await asyncio.gather(message_queue.wait_for_all("channel", 3), *waiting)
                == [True] * 3
            )

    asyncio.run(run_rounds())


def test_dropping_the_channel_releases_waiting_and_late_ranks():
    async def drop_channel():
        message_queue = MessageQueue()
        waiting = asyncio.create_task(message_queue.wait_for_all("channel", 3))
        await asyncio.sleep(0)
        await message_queue.drop_channel("channel")
        assert (await waiting, await message_queue.wait_for_all("channel", 3)) == (False, False)

    asyncio.run(drop_channel())
