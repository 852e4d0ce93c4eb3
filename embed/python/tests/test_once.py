"""Timeouts and cancels deliver each message once, or tell its sender."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import traffic
from ranks import LONG, STAGED, hear, in_loop, job_name, pattern, run, run_processes, same, tell

import nearwire


async def under_timeout(start, seconds):
    async with asyncio.timeout(seconds):
        return await start()


async def under_wait_for(start, seconds):
    return await asyncio.wait_for(start(), seconds)


@pytest.mark.parametrize("arrays", [False, True])
@pytest.mark.parametrize("limit", [under_timeout, under_wait_for])
def test_a_retried_send_arrives_once(limit, arrays):
    count, message = 150, np.zeros(100_000, np.uint8)

    @in_loop
    async def sender(ep):
        send = ep.isend_array if arrays else ep.isend
        for tag in range(count):
            for tries in itertools.count(1):
                with contextlib.suppress(TimeoutError):
                    await limit(lambda tag=tag: send(message, 1, tag), tries / 1000)
                    break
        await send(message, 1, count)

    def receiver(ep):
        tags = []
        while count not in tags:
            time.sleep(random.random() * 0.003)
            with contextlib.suppress(nearwire.Withdrawn):
                status = ep.recv_array(0, with_status=True)[1] if arrays else ep.recv(message, 0)
                tags.append(status.tag)
        assert tags == list(range(count + 1))

    run(sender, receiver)


async def send_that_is_cancelled_too_late(ep, cancel):
    """The message is received after the task's cancel, but before the task has run again."""

    def meanwhile():
        cancel()
        ep.recv(bytearray(LONG))

    asyncio.get_running_loop().call_soon(meanwhile)
    assert (await ep.isend(bytes(LONG), 0)).nbytes == LONG


def test_a_late_cancel_takes_effect_at_the_next_await():
    @in_loop
    async def rank(ep):
        async def work():
            await send_that_is_cancelled_too_late(ep, lambda: task.cancel("why"))
            steps.append("sent")
            await asyncio.sleep(0)
            steps.append("went on")

        steps, task = [], asyncio.create_task(work())
        with pytest.raises(asyncio.CancelledError, match="why"):
            await task
        assert (steps, task.cancelling()) == (["sent"], 1)

    run(rank)


def test_a_late_timeout_ends_only_its_own_block():
    @in_loop
    async def rank(ep):
        async def send():
            loop = asyncio.get_running_loop()
            # Both run before the loop hears that the send has ended.
            timeout.reschedule(0)
            loop.call_soon(ep.recv, bytearray(LONG))
            sent.append(await ep.isend(bytes(LONG), 0))

        sent = []
        async with asyncio.timeout(None) as timeout:
            await send()
        assert timeout.expired()
        await asyncio.sleep(0.01)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await send()
                await asyncio.Event().wait()
        assert (len(sent), asyncio.current_task().cancelling()) == (2, 0)

    run(rank)


def test_a_task_group_ends_a_task_whose_send_was_delivered():
    @in_loop
    async def rank(ep):
        async def send_for_ever():
            while True:
                sent.append(await ep.isend(bytes(LONG), 0))

        async def fail():
            # After the group has cancelled the sender, and before that runs.
            asyncio.current_task().add_done_callback(lambda _: ep.recv(bytearray(LONG)))
            raise KeyError

        sent = []
        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(send_for_ever())
                group.create_task(fail())
        assert len(sent) == 1
        with pytest.raises(TimeoutError):
            ep.probe(timeout=0)

    run(rank)


def test_an_interrupted_send_says_whether_it_was_delivered():
    def rank(ep):
        def handler(*_):
            if receives:
                ep.recv(bytearray(LONG))
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, handler)
        for receives in (False, True):
            # Only the send lets the helper see a message.
            helper = threading.Thread(
                target=lambda: ep.probe() and signal.raise_signal(signal.SIGALRM)
            )
            helper.start()
            with pytest.raises(KeyboardInterrupt) as raised:
                ep.send(bytes(LONG), 0)
            assert raised.value.delivered is receives
            helper.join()

    run(rank)


def test_a_wait_that_runs_out_leaves_the_send_pending(ep):
    request = ep.isend(pattern(LONG), 0)
    with pytest.raises(TimeoutError, match="the send is still pending"):
        request.wait(0)
    assert len(ep.recv_bytes(timeout=0)) == request.wait(0).nbytes


def test_a_truncated_receive_cannot_be_cancelled():
    @in_loop
    async def rank(ep):
        ep.send(b"too long", 0)
        ep.probe()
        assert not (request := ep.irecv(bytearray(1))).cancel()
        with pytest.raises(nearwire.Truncated):
            request.wait()

        task = asyncio.ensure_future(ep.irecv(bytearray(1)))
        await asyncio.sleep(0)
        ep.send(b"too long", 0)
        tell(ep, 0)
        hear(ep, 0)
        task.cancel()
        with pytest.raises(nearwire.Truncated):
            await task
        with pytest.raises(TimeoutError):
            ep.probe(timeout=0)

    run(rank)


@pytest.mark.parametrize("settings", [{}, STAGED])
@pytest.mark.parametrize("how", ["recv", "recv_bytes", "irecv", "recv_bytes_async"])
def test_a_loop_of_short_timeouts_ends(how, settings):
    message = pattern(32 * LONG)

    @in_loop
    async def receiver(ep):
        out = ep.alloc(message.size)
        ep.probe(0)
        while True:
            with contextlib.suppress(TimeoutError):
                match how:
                    case "recv":
                        ep.recv(out, 0, timeout=1e-4)
                    case "irecv":
                        await under_timeout(lambda: ep.irecv(out, 0), 1e-4)
                    case "recv_bytes":
                        out.data[:] = ep.recv_bytes(0, timeout=1e-4)
                    case "recv_bytes_async":
                        out.data[:] = await under_timeout(ep.recv_bytes_async, 1e-4)
                break
        same(out, message)

    run(lambda ep: ep.send(message, 1), receiver, **settings)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONCE_SEEDS", "3"))))
def test_mixed_traffic_arrives_as_its_senders_were_told(seed, tmp_path):
    """`ONCE_SEEDS=200` runs more seeds. A seed fixes the calls, but not how they interleave."""
    ends, name = traffic.ENDS, job_name()
    ready = multiprocessing.get_context("fork").Event()
    settings = [{}, STAGED, {"progress_thread": False}][seed % 3]

    def client(number, end):
        ready.wait()
        asyncio.run(traffic.client(seed, number, end, name, tmp_path))

    server = (traffic.server, seed, len(ends), name, tmp_path, ready, settings)
    run_processes([*[(client, *it) for it in enumerate(ends)], server], killed=[ends.index("kill")])
    tags = [int(tag) for tag in (tmp_path / "server").read_text().split()]
    for number in range(len(ends)):
        arrived = [tag for tag in tags if tag // traffic.STRIDE == number]
        traffic.check_log((tmp_path / f"client-{number}").read_text(), arrived)
