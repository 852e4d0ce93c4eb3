"""Awaiting."""

import asyncio
import os
import random
import time

import numpy as np
import pytest
from ranks import LONG, STAGED, die, hear, in_loop, pattern, run, same, tell

import nearwire


@pytest.mark.parametrize("settings", [{}, STAGED])
def test_many_tasks_exchange_at_once(settings):
    @in_loop
    async def rank(ep):
        async def exchange(tag):
            nbytes, peer = [8, 5000, LONG // 4][tag % 3], 1 - ep.rank
            out = np.zeros(nbytes, np.uint8)
            await asyncio.gather(
                ep.irecv(out, peer, tag), ep.isend(pattern(nbytes, tag), peer, tag)
            )
            same(out, pattern(nbytes, tag))
            array = asyncio.create_task(ep.recv_array_async(tag=tag, with_status=True))
            await ep.isend_array({"a": out}, peer, tag)
            value, status = await array
            assert (status.source, status.nbytes) == (peer, nbytes)
            same(value["a"], out)

        await asyncio.gather(*map(exchange, range(60)))
        assert await ep.barrier_async() is None

    run(rank, rank, **settings)


def test_connecting_and_probing(ep):
    async def talk():
        with nearwire.open() as other:
            probe = asyncio.create_task(ep.probe_async())
            await asyncio.sleep(0.01)
            await other.isend(b"hello", await other.connect_async(ep.address), 4)
            status = await probe
            assert (status.tag, status.nbytes) == (4, 5)
            assert (await ep.irecv(out := bytearray(5), status.source)).tag == 4
            assert out == b"hello"

    descriptors = []
    for _ in range(3):
        asyncio.run(asyncio.wait_for(talk(), 60))
        ep.peers()
        descriptors.append(sum("eventfd" in link for link in open_files()))
    assert descriptors[2] <= descriptors[0] + 1


def open_files():
    return [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]


@pytest.mark.parametrize("arrays", [False, True])
def test_cancelling_at_any_moment_loses_no_message(arrays):
    sizes = [8, 30_000, 200_000] * 25

    def sender(ep):
        for seed, nbytes in enumerate(sizes):
            (ep.send_array if arrays else ep.send)(pattern(nbytes, seed), 1)
            time.sleep(random.random() / 2000)

    @in_loop
    async def receiver(ep):
        async def receive():
            if arrays:
                return await ep.recv_array_async(0)
            out = np.zeros(max(sizes), np.uint8)
            return out[: (await ep.irecv(out, 0)).nbytes]

        for seed, nbytes in enumerate(sizes):
            for _ in range(2):
                task = asyncio.create_task(receive())
                await asyncio.sleep(0)
                # The loop stands still, so a message may land that the task has not seen.
                time.sleep(random.random() / 1000)
                if not task.cancel():
                    break
                await asyncio.wait([task])
                assert task.cancelled()
            got = await receive() if task.cancelled() else task.result()
            same(got, pattern(nbytes, seed))

    run(sender, receiver)


def test_a_waiting_loop_sleeps():
    @in_loop
    async def waiter(ep):
        tasks = [asyncio.ensure_future(it) for it in (ep.irecv(bytearray(), 1), ep.probe_async(1))]
        await asyncio.sleep(0.1)
        before = time.process_time()
        await asyncio.sleep(0.5)
        assert time.process_time() - before < 0.05
        assert not any(task.done() for task in tasks)
        tell(ep, 1)

    run(waiter, lambda ep: hear(ep, 0))


@pytest.mark.parametrize("ending", ["death", "close"])
def test_waiters_hear_of_the_end(ending):
    @in_loop
    async def waiter(ep):
        waits = [ep.barrier_async(), ep.isend(pattern(LONG), 1), ep.isend_array(pattern(LONG), 1)]
        for source in (1, None):
            waits += [ep.irecv(bytearray(), source), ep.recv_array_async(source)]
            waits += [ep.probe_async(source)]
        ended = asyncio.gather(*waits, return_exceptions=True)
        await asyncio.sleep(0.05)
        tell(ep, 1) if ending == "death" else ep.abort()
        wanted = nearwire.PeerLost if ending == "death" else nearwire.Error
        assert [type(error) for error in await ended] == [wanted] * len(waits)

    def victim(ep):
        try:
            hear(ep, 0)
        finally:
            die()

    run(waiter, victim, killed=[1])


def test_an_awaited_request_hears_of_other_calls(ep):
    async def wait():
        request = ep.irecv(bytearray(1))
        tasks = [asyncio.ensure_future(request) for _ in range(2)]
        await asyncio.sleep(0.01)
        request.cancel()
        ended = await asyncio.gather(*tasks, return_exceptions=True)
        assert [*map(type, ended)] == [nearwire.Cancelled] * 2

    asyncio.run(asyncio.wait_for(wait(), 60))
