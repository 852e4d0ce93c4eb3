"""Threads, signals, closing, forks and exits."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ranks import (
    DEADLINE,
    LONG,
    STAGED,
    hear,
    interrupted,
    job_name,
    pattern,
    run,
    run_processes,
    same,
    tell,
)

import nearwire


def waits_of(ep):
    """Calls that wait until something ends them."""
    return [
        lambda: ep.recv(bytearray(1), tag=1),
        lambda: ep.irecv(bytearray(1), tag=1).wait(),
        lambda: ep.send(pattern(LONG), 1, tag=1),
        lambda: ep.send_array(pattern(LONG), 1, tag=1),
        lambda: ep.recv_array(tag=1),
        lambda: ep.probe(tag=1),
        ep.barrier,
    ]


def test_threads_share_an_endpoint():
    def rank(ep):
        def talk(tag):
            for step, nbytes in enumerate([8, 5000, LONG // 4] * 10):
                out = np.zeros(nbytes, np.uint8)
                request = ep.irecv(out, tag=tag)
                ep.send(pattern(nbytes, tag + step), 1 - ep.rank, tag)
                request.wait()
                same(out, pattern(nbytes, tag + step))

        with ThreadPoolExecutor(4) as pool:
            [*pool.map(talk, range(0, 400, 100))]

    run(rank, rank)


def test_every_wait_releases_the_gil_and_answers_ctrl_c():
    def waiter(ep):
        # The signal comes from another thread, which needs the GIL to send it.
        for wait in waits_of(ep):
            with interrupted():
                wait()
        with interrupted():
            nearwire.join(job_name(), 0, 2)
        tell(ep, 1)
        out = bytearray(5)
        assert (ep.recv(out).tag, out) == (1, b"after")
        ep.barrier()

    def other(ep):
        hear(ep, 0)
        with pytest.raises(TimeoutError):
            ep.probe(timeout=0)
        ep.send(b"after", 0, tag=1)
        ep.barrier()

    run(waiter, other)


@pytest.mark.parametrize("nbytes", [8, LONG])
@pytest.mark.parametrize("arrays", [False, True])
def test_a_message_that_comes_just_after_ctrl_c_is_kept(arrays, nbytes):
    def receiver(ep):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        out = np.zeros(nbytes, np.uint8)
        with pytest.raises(KeyboardInterrupt):
            ep.send(np.array(os.getpid()), 1)
            ep.recv_array() if arrays else ep.recv(out)
        out[:] = 0
        got = ep.recv_array() if arrays else ep.recv(out) and out
        same(got, pattern(nbytes))

    def sender(ep):
        pid, message = np.array(0), pattern(nbytes)
        ep.recv(pid)
        time.sleep(0.02)
        os.kill(int(pid), signal.SIGINT)
        time.sleep(0.002)
        (ep.send_array if arrays else ep.send)(message, 0)

    run(receiver, sender)


def test_closing_ends_the_waits_of_other_threads():
    def closer(ep):
        array = pattern(LONG)
        alive = weakref.ref(array)
        ep.isend(array, 1, tag=1)
        del array
        with ThreadPoolExecutor(8) as pool:
            waits = [pool.submit(wait) for wait in waits_of(ep)]
            time.sleep(0.2)
            with pytest.raises(nearwire.Error, match="not delivered"):
                ep.close()
            for wait in waits:
                with pytest.raises(nearwire.Error, match="closed"):
                    wait.result()
        assert ep.closed and alive() is None
        with pytest.raises(nearwire.Error, match="closed"):
            ep.send(b"", 1)

    def other(ep):
        with pytest.raises(nearwire.PeerLost):
            hear(ep, 0)

    run(closer, other, linger=0)


def test_a_signal_handler_may_close():
    def rank(ep):
        signal.signal(signal.SIGALRM, lambda *_: ep.close())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(nearwire.Error, match="closed"):
            ep.recv(bytearray(1))

    run(rank)


def test_one_thread_cancels_what_another_waits_for(ep):
    request = ep.irecv(bytearray(1))
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(request.wait, DEADLINE)
        time.sleep(0.05)
        assert request.cancel()
        assert isinstance(wait.exception(), nearwire.Cancelled)


def test_an_endpoint_closes_with_its_last_reference(ep):
    other = nearwire.open()
    peer = ep.connect(other.address)
    request = other.irecv(bytearray(1))
    del other
    ep.send(b"x", peer)
    assert request.wait(DEADLINE).nbytes == 1
    del request
    with pytest.raises(nearwire.PeerLost):
        ep.recv(bytearray(1), peer, timeout=DEADLINE)


def test_a_forked_child_is_refused_and_opens_its_own():
    def rank(ep):
        out = bytearray(5)
        request = ep.irecv(out, tag=1)
        waiter = threading.Thread(target=request.wait)
        waiter.start()

        def child():
            for call in (request.wait, ep.peers, lambda: ep.send(b"", 0), ep.recv_array):
                with pytest.raises(nearwire.Error, match="before a fork"):
                    call()
            ep.close()
            with nearwire.open() as own:
                own.send(b"child", own.connect(ep.address), tag=1)

        run_processes([(child,)])
        waiter.join()
        assert out == b"child"

    run(rank)


def test_the_progress_thread_sends_while_the_caller_is_away():
    received = multiprocessing.get_context("fork").Event()

    def sender(ep):
        request = ep.isend(pattern(8 * LONG), 1)
        received.wait()
        assert request.wait().rung == "staged"

    def receiver(ep):
        out = np.zeros(8 * LONG, np.uint8)
        ep.recv(out)
        received.set()
        same(out, pattern(8 * LONG))

    run(sender, receiver, **STAGED)


EXITS = """
import asyncio, sys, threading, time, nearwire
ep = nearwire.open(progress_thread=sys.argv[2], linger=0.1)
peer = ep.connect(sys.argv[1])
requests = [ep.irecv(bytearray(9)), ep.isend(bytes(1 << 20), peer, 1)]
async def wait():
    await ep.irecv(bytearray(1))
for work in (lambda: ep.recv(bytearray(1)), ep.recv_array, lambda: asyncio.run(wait())):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
for at in range(500):
    ep.send(at.to_bytes(2), peer)
"""


@pytest.mark.parametrize("progress_thread", ["off", "on"])
def test_an_exit_with_work_pending_warns_and_loses_no_completed_send(ep, progress_thread):
    command = [sys.executable, "-c", EXITS, ep.address, progress_thread]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        try:
            with pytest.raises(nearwire.PeerLost):
                ep.probe(ep.probe(tag=0, timeout=DEADLINE).source, tag=2, timeout=DEADLINE)
            errors = child.communicate(timeout=DEADLINE)[1]
            assert b"RuntimeWarning: nearwire: a send was not delivered" in errors
            assert (b"Traceback" in errors, child.returncode) == (False, 0)
        finally:
            child.kill()
    for at in range(500):
        out = bytearray(2)
        ep.recv(out, tag=0, timeout=0)
        assert int.from_bytes(out) == at


def test_a_request_that_only_its_own_array_holds_is_collected(ep):
    class Array(np.ndarray):
        pass

    array = np.zeros(8, np.uint8).view(Array)
    array.request, alive = ep.irecv(array), weakref.ref(array)
    gc.collect()
    assert array.request.test() is None
    del array
    gc.collect()
    assert alive() is None
    ep.send(b"next", 0)
    assert ep.recv(bytearray(4), timeout=DEADLINE).nbytes == 4


def test_a_failed_receive_of_arrays_does_not_keep_its_callers_frame(ep):
    def fail():
        out = np.zeros(2)
        request = ep.irecv_array(out=out)
        with contextlib.suppress(ValueError):
            request.wait(30)
        return weakref.ref(out)

    ep.send_array(np.zeros(3), 0)
    out = fail()
    gc.collect()
    assert out() is None
