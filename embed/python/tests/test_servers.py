"""Names, peer events, spaces, waits for several requests, and the examples."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ranks import (
    DEADLINE,
    LONG,
    STAGED,
    die,
    hear,
    in_loop,
    interrupted,
    job_name,
    pattern,
    run,
    same,
    tell,
)

import nearwire

FORK = multiprocessing.get_context("fork")
EXAMPLES = sorted((Path(__file__).parents[3] / "examples" / "python").glob("*.py"))


def test_a_name_is_one_live_endpoints():
    name = f"модель/1 \0 {job_name() * 9}"

    def serve():
        ep = nearwire.open(name=name)
        ep.send(b"%d" % os.getpid(), ep.probe().source)
        hear(ep, None)
        die()

    def client(ep):
        peers = set()
        for _ in range(2):
            (server := FORK.Process(target=serve, daemon=True)).start()
            peer = ep.connect(name)
            assert peer == asyncio.run(ep.connect_async(name))
            peers.add(peer)
            ep.send(b"", peer)
            assert int(ep.recv_bytes(peer)) == server.pid
            with pytest.raises(nearwire.NameTaken):
                nearwire.open(name=name)
            tell(ep, peer)
            server.join()
        assert len(peers) == 2
        with pytest.raises(ValueError, match="reads as an address"):
            nearwire.open(name=ep.address)
        with nearwire.open(join_timeout=0.01) as hasty, pytest.raises(TimeoutError):
            hasty.connect(name)

    run(client)


def test_peers_are_seen_to_join_and_leave():
    def visit(address):
        ep = nearwire.open()
        ep.connect(address)
        die()

    @in_loop
    async def server(ep):
        with pytest.raises(TimeoutError):
            ep.peer_event(timeout=0)
        cancelled = asyncio.create_task(ep.peer_event_async())
        await asyncio.sleep(0)
        client = FORK.Process(target=visit, args=(ep.address,))
        client.start()
        client.join()
        cancelled.cancel()
        assert await ep.peer_event_async() == ("joined", 1, "")
        kind, peer, reason = ep.peer_event()
        assert (kind, peer) == ("left", 1) and "exited" in reason

    run(server)


def test_clients_that_have_left_cost_a_server_that_is_away_nothing():
    def server(ep):
        before = len(os.listdir("/proc/self/fd"))
        for number in range(200):
            with nearwire.open() as client:
                client.send(bytes([number]), client.connect(ep.address))
        assert len(os.listdir("/proc/self/fd")) < before + 100
        assert sorted(ep.recv_bytes()[0] for _ in range(200)) == list(range(200))

    run(server, progress_thread=False)


def test_a_forked_worker_reads_an_array_from_alloc():
    def rank(ep):
        table = ep.alloc(1000, np.float64)
        table[:] = 3
        worker = FORK.Process(target=lambda: sys.exit(int(table.sum() != 3000)))
        worker.start()
        worker.join()
        assert worker.exitcode == 0

    run(rank)


def test_spaces_keep_messages_apart():
    last = 2**30 - 1

    def sender(ep):
        ep.send(b"a", 1, space=last)
        ep.isend(b"bb", 1, space=1).wait()
        ep.send(b"ccc", 1)

    @in_loop
    async def receiver(ep):
        assert ep.recv_bytes() == b"ccc"
        assert (ep.probe(space=1).nbytes, (await ep.probe_async(space=last)).nbytes) == (2, 1)
        assert ep.irecv(bytearray(2), space=1).cancel()
        assert ep.recv(bytearray(2), space=1).nbytes == 2
        assert await ep.recv_bytes_async(space=last) == b"a"
        for space in (-1, last + 1, 2**70):
            with pytest.raises(ValueError, match="spaces go from"):
                ep.send(b"", 1, space=space)

    run(sender, receiver)


@pytest.mark.parametrize("settings", [{}, STAGED])
def test_bytes_of_any_length(settings):
    messages = [pattern(nbytes).tobytes() for nbytes in (0, 1, 5000, LONG)]

    def sender(ep):
        for tag, message in enumerate(messages * 2):
            ep.send(message, 1, tag)
        ep.send_array(np.ones(1), 1)

    @in_loop
    async def receiver(ep):
        assert [ep.recv_bytes() for _ in messages] == messages
        for tag, message in enumerate(messages, len(messages)):
            got, status = await ep.recv_bytes_async(with_status=True)
            assert (type(got), got, status.tag) == (bytes, message, tag)
        counters = ep.counters()
        assert counters.received == sum(counters.received_by.values()) == 8
        assert counters.sent_by == {}
        with pytest.raises(TypeError, match="recv_array"):
            ep.recv_bytes()
        ep.recv_array()

    run(sender, receiver, **settings)


def test_waiting_for_any_and_for_all():
    def waiter(ep):
        requests = [ep.irecv(bytearray(1), 1, tag) for tag in range(3)]
        for wait in (nearwire.wait_any, nearwire.wait_all):
            with pytest.raises(TimeoutError, match="3 of the requests are still pending"):
                wait(requests, 0.01)
        tell(ep, 1)
        assert nearwire.wait_any(requests) == 2
        tell(ep, 1)
        with pytest.raises(nearwire.Truncated):
            nearwire.wait_all(requests)
        assert nearwire.wait_any(requests, 0) == 0
        assert [status.tag for status in nearwire.wait_all(requests[1:] * 2, 0)] == [1, 2, 1, 2]
        assert nearwire.wait_all([]) == []
        with pytest.raises(ValueError, match="no requests"):
            nearwire.wait_any([])
        with interrupted():
            nearwire.wait_any([ep.irecv(bytearray(), 0)])

    def sender(ep):
        hear(ep, 0)
        ep.send(b"2", 0, 2)
        hear(ep, 0)
        ep.send(b"too long", 0, 0)
        ep.send(b"1", 0, 1)

    run(waiter, sender, progress_thread=False)


@pytest.mark.parametrize("together", [False, True])
def test_waiting_for_arrays(together):
    def rank(ep):
        receive = ep.irecv_array(1 - ep.rank, space=1)
        with pytest.raises(TimeoutError):
            nearwire.wait_any([receive], 0.01)
        ep.barrier()
        send = ep.isend_array({"x": pattern(LONG)}, 1 - ep.rank, space=1)
        nearwire.wait_all([send, receive] if together else [send])
        assert nearwire.wait_any([ep.irecv_array(ep.rank), receive]) == 1
        same(receive.value["x"], pattern(LONG))

    run(rank, rank)


@pytest.mark.parametrize(
    ("variable", "keyword", "wanted"),
    [(None, None, True), ("off", None, False), ("off", True, True), (None, False, False)],
)
def test_the_progress_thread_is_on_unless_it_is_switched_off(variable, keyword, wanted):
    def count_threads(setting):
        before = set(os.listdir("/proc/self/task"))
        kept.append(nearwire.open(progress_thread=setting))
        return len(set(os.listdir("/proc/self/task")) - before)

    def rank(_):
        if variable:
            os.environ["NEARWIRE_PROGRESS_THREAD"] = variable
        assert count_threads(keyword) - count_threads(False) == wanted

    kept = []
    run(rank)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_examples(example):
    command = ["timeout", "-k5", str(DEADLINE), sys.executable, example]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("wait", [nearwire.wait_any, nearwire.wait_all])
def test_what_is_no_request_does_not_count_as_ended(ep, wait):
    request = ep.irecv(bytearray(1))
    with pytest.raises(TypeError, match=r"requests\[1\] is of type NoneType, not a Request"):
        wait([request, None], timeout=0)
    with pytest.raises(TimeoutError):
        wait({request}, timeout=0)


@pytest.mark.parametrize("call", ["recv_bytes", "recv_array", "recv_object"])
def test_a_receive_from_a_peer_that_left_is_named_as_one(ep, call):
    with nearwire.open() as other:
        other.connect(ep.address)
        peer = ep.peer_event(timeout=30).peer
    with pytest.raises(nearwire.PeerLost, match=f"^receive from rank {peer} "):
        getattr(ep, call)(peer, timeout=30)
