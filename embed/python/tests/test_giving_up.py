"""Receives that give up, while their senders stop or die and other threads take over."""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ranks import KERNEL_COPY, LONG, STAGED, die, hear, pattern, run, same, tell

import nearwire


@pytest.mark.parametrize("settings", [STAGED, KERNEL_COPY])
def test_giving_up_on_an_array_needs_nothing_of_its_sender(settings):
    def sender(ep):
        request = ep.isend_array(pattern(LONG), 1)
        ep.send(np.array(os.getpid()), 1, 1)
        os.kill(os.getpid(), signal.SIGSTOP)
        request.wait()

    def receiver(ep):
        pid = np.array(0)
        ep.recv(pid, 0, 1)
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            while os.pread(stat.fileno(), 200, 0).rpartition(b")")[2].split()[0] != b"T":
                os.sched_yield()
        for _ in range(3):
            with pytest.raises((TimeoutError, ValueError)):
                ep.recv_array(device="tpu", timeout=0)
        os.kill(int(pid), signal.SIGCONT)
        same(ep.recv_array(), pattern(LONG))

    run(sender, receiver, **settings)


@pytest.mark.parametrize("source", [0, None])
def test_what_was_given_back_outlives_its_sender(source):
    def sender(ep):
        ep.send(pattern(8), 1)
        ep.send_array(pattern(8, 1), 1)
        hear(ep, 1)
        die()

    def receiver(ep):
        ep.probe(0)
        request = ep.irecv(bytearray(8), source)
        with pytest.raises(ValueError, match="tpu"):
            ep.recv_array(source, device="tpu")
        tell(ep, 0)
        with pytest.raises(nearwire.PeerLost):
            hear(ep, 0)
        assert request.cancel()
        ep.recv(got := np.zeros(8, np.uint8), source)
        same(got, pattern(8))
        same(ep.recv_array(source), pattern(8, 1))
        with pytest.raises(nearwire.PeerLost):
            ep.recv_array(source)

    run(sender, receiver, killed=[0])


@pytest.mark.parametrize("source", [0, None])
def test_a_begun_array_whose_sender_dies_fails_one_receive(source):
    begun = multiprocessing.get_context("fork").Event()

    def sender(ep):
        request = ep.isend_array(pattern(LONG), 1)
        begun.wait()
        assert request
        die()

    def receiver(ep):
        ep.probe(0)
        with pytest.raises(TimeoutError):
            ep.recv_array(source, timeout=0.05)
        begun.set()
        with pytest.raises(nearwire.PeerLost):
            hear(ep, 0)
        with pytest.raises(nearwire.PeerLost, match=r"rank 0"):
            ep.recv_array(source)
        tell(ep, 2)
        same(ep.recv_array(), pattern(8))

    def other(ep):
        hear(ep, 1)
        ep.send_array(pattern(8), 1)

    run(sender, receiver, other, killed=[0], progress_thread=False, **STAGED)


@pytest.mark.parametrize("settings", [STAGED, KERNEL_COPY])
def test_threads_that_keep_giving_up_get_each_message_once(settings):
    count, sizes = 300, [1, 4000, 40_000]

    def sender(ep):
        for number in range(count):
            send = ep.send_array if number % 2 else ep.send
            send(np.full(sizes[number % 3], number), 1)
        hear(ep, 1)

    def receiver(ep):
        seen, done = [], threading.Event()

        def receive():
            out, timeout = np.zeros(max(sizes), int), random.choice([0, 1e-4, 1e-3])
            match random.randrange(4):
                case 0:
                    return ep.recv_array(0, timeout=timeout)
                case 1:
                    return ep.recv_array(0, device="tpu", timeout=timeout)
                case 2:
                    return out[: ep.recv(out, 0, timeout=timeout).nbytes // 8]
            request = ep.irecv(out, 0)
            os.sched_yield()
            assert request.cancel()
            raise TimeoutError

        def work(_):
            try:
                while len(seen) < count and not done.is_set():
                    with contextlib.suppress(TimeoutError, TypeError, ValueError):
                        got = receive()
                        same(got, np.full(sizes[got[0] % 3], got[0]))
                        seen.append(got[0])
            finally:
                done.set()

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3)))
        assert sorted(seen) == list(range(count))
        with pytest.raises(TimeoutError):
            ep.probe(timeout=0)
        tell(ep, 0)

    run(sender, receiver, **settings)
