"""Closing delivers what was sent, or says that it has not."""

import asyncio
import multiprocessing
import os
import select
import subprocess
import sys
import threading

import pytest
from ranks import DEADLINE, LONG, die, hear, in_loop, interrupted, pattern, run, tell

import nearwire

FORK = multiprocessing.get_context("fork")
# No test may depend on a linger that runs out, unless it sets a short one.
PATIENT = {"linger": 10 * DEADLINE}


def test_sends_whose_requests_were_dropped_all_arrive():
    count = 3000

    def sender(ep):
        for number in range(count):
            ep.isend(number.to_bytes(8), 1)
        ep.barrier()

    def receiver(ep):
        ep.barrier()
        for number in range(count):
            assert ep.recv_bytes(0) == number.to_bytes(8)

    run(sender, receiver, unexpected_limit="64k")


@pytest.mark.parametrize("nbytes", [1, 100_000])
def test_closing_delivers_what_was_sent(nbytes):
    closing = FORK.Event()

    def sender(ep):
        held = ep.isend(pattern(LONG), 1, 1)
        for _ in range(1000):
            ep.isend(bytes(nbytes), 1)
        closing.set()
        ep.close()
        assert held.wait().nbytes == LONG

    def receiver(ep):
        closing.wait()
        with pytest.raises(nearwire.PeerLost):
            ep.send(pattern(LONG), 0)
        for _ in range(1000):
            assert ep.recv_bytes(0, 0) == bytes(nbytes)
        ep.recv_bytes(0, 1)

    run(sender, receiver, progress_thread=False)


def test_two_ranks_that_close_do_not_wait_for_each_other():
    def rank(ep):
        ep.isend(pattern(LONG), 1 - ep.rank)
        ep.barrier()
        with pytest.raises(nearwire.Error, match="not delivered"):
            ep.close()

    run(rank, rank, **PATIENT)


def test_the_first_send_to_a_dead_peer_fails_and_close_counts_those_dropped():
    def server(ep):
        worker = os.pidfd_open(int(ep.recv_bytes(1)))
        tell(ep, 1)
        select.select([worker], [], [])
        with pytest.raises(nearwire.PeerLost):
            ep.send(b"job", 1)
        for _ in range(3):
            ep.isend(b"job", 1)
        with pytest.raises(nearwire.PeerLost, match="3 dropped requests were not") as raised:
            ep.close()
        assert raised.value.peer == 1

    def worker(ep):
        ep.send(b"%d" % os.getpid(), 0)
        hear(ep, 0)
        die()

    run(server, worker, killed=[1], progress_thread=False)


def test_a_failure_that_was_seen_or_a_cancel_is_not_reported_again():
    def rank(ep):
        with nearwire.open() as other:
            peer = ep.connect(other.address)
            assert ep.isend(pattern(LONG), peer).cancel()
        with pytest.raises(nearwire.PeerLost):
            ep.isend(b"", peer).wait()

    run(rank)


def with_stuck_send(ep, **settings):
    client = nearwire.open(**PATIENT | settings)
    client.isend(pattern(LONG), client.connect(ep.address))
    return client


def test_the_ways_to_give_up_on_a_send():
    def rank(ep):
        def warns():
            return pytest.warns(RuntimeWarning, match="not delivered")

        with pytest.raises(nearwire.Error, match="not delivered"), with_stuck_send(ep, linger=0.01):
            pass
        with warns(), pytest.raises(KeyError), with_stuck_send(ep):
            raise KeyError
        with warns():
            with_stuck_send(ep, linger=0.01)
        with warns(), pytest.raises(ZeroDivisionError):
            print(with_stuck_send(ep, linger=0.01), 1 / 0)
        client = with_stuck_send(ep)
        with warns(), interrupted():
            client.close()
        assert client.closed
        with_stuck_send(ep).abort()
        with pytest.raises(TimeoutError):
            ep.probe(timeout=0)

    run(rank)


def test_async_with_lingers_while_the_loop_runs():
    @in_loop
    async def rank(ep):
        async def leave(client):
            async with client as entered:
                assert entered is client

        leaving = asyncio.create_task(leave(with_stuck_send(ep)))
        await asyncio.sleep(0.05)
        assert len(await ep.recv_bytes_async()) == LONG
        await leaving

        with pytest.raises(nearwire.Error, match="not delivered"):
            await leave(with_stuck_send(ep, linger=0.01))

        leaving = asyncio.create_task(leave(client := with_stuck_send(ep)))
        await asyncio.sleep(0)
        leaving.cancel()
        await asyncio.wait([leaving])
        assert leaving.cancelled() and client.closed

    run(rank)


AT_EXIT = """
import atexit, sys
atexit.register(lambda: ep.isend(bytes(1 << 20), peer))
import nearwire
ep = nearwire.open()
peer = ep.connect(sys.argv[1])
"""


def test_an_exit_handler_from_before_the_import_can_send(ep):
    command = [sys.executable, "-c", AT_EXIT, ep.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        try:
            assert ep.recv_bytes(timeout=DEADLINE) == bytes(LONG)
            assert (child.communicate(timeout=DEADLINE)[1], child.returncode) == (b"", 0)
        finally:
            child.kill()


KEPT = []


def send_and_never_close(address):
    def send_later():
        threading.main_thread().join()
        ep.isend(bytes(LONG), peer)

    KEPT.append(ep := nearwire.open())
    ep.isend(bytes(LONG), peer := ep.connect(address))
    threading.Thread(target=send_later).start()


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
def test_a_child_that_never_closes_loses_no_send(ep, start):
    context = multiprocessing.get_context(start)
    child = context.Process(target=send_and_never_close, args=(ep.address,))
    child.start()
    try:
        ep.probe(timeout=DEADLINE)
        child.join(0.2)
        for _ in range(2):
            assert ep.recv_bytes(timeout=DEADLINE) == bytes(LONG)
        child.join(DEADLINE)
        assert child.exitcode == 0
    finally:
        child.kill()
