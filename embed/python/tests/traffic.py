"""Seeded clients that send in every way, and a server that keeps giving up on its receives."""

import asyncio
import contextlib
import gc
import os
import random
import threading
import time
import tracemalloc
import types
import warnings

import numpy as np
from ranks import die, pattern, same

import nearwire

SENDS = 40
LONGEST = 3 << 20
ENDS = ("close", "close", "hasty close", "abort", "kill")
# A tag is the client's number times this, plus the number of the send.
STRIDE = 1000


def message(seed, tag):
    """The suffix of the calls that carry it, and its value."""
    rng = random.Random(f"{seed} {tag}")
    data = pattern(rng.choice([0, 1, 300, 5000, 60_000, 70_000, 500_000, LONGEST]), tag)
    match rng.randrange(3):
        case 0:
            return "", data
        case 1:
            return "_array", {"tag": tag, "parts": [data, data[: data.size // 3].copy()]}
        case _:
            return "_object", types.SimpleNamespace(tag=tag, parts=[data])


def check_content(seed, tag, got):
    kind, wanted = message(seed, tag)
    if kind == "":
        got, wanted = {"tag": tag, "parts": [got]}, {"tag": tag, "parts": [wanted]}
    elif kind == "_object":
        got, wanted = vars(got), vars(wanted)
    assert got["tag"] == tag
    for pair in zip(got["parts"], wanted["parts"], strict=True):
        same(*pair)


def moment(rng):
    return rng.choice([0, 1e-4, 1e-3, 4e-3, 0.02]) * rng.random()


async def client(seed, number, end, name, folder):
    """Logs each send as "begun", and then what it is told: "delivered" or "failed"."""
    rng = random.Random(f"{seed} client {number}")
    log = os.open(folder / f"client-{number}", os.O_WRONLY | os.O_CREAT)

    def note(what, tag=-1):
        os.write(log, f"{what} {tag}\n".encode())

    @contextlib.contextmanager
    def verdict(tag):
        try:
            yield
        except (TimeoutError, nearwire.Error):
            note("failed", tag)
        else:
            note("delivered", tag)

    warnings.simplefilter("ignore", RuntimeWarning)
    linger = {"linger": 0.002} if end == "hasty close" else {}
    ep = nearwire.open(progress_thread=rng.random() < 0.7, **linger)
    server, kept = ep.connect(name), {}
    last = rng.randrange(SENDS)
    for at in range(SENDS):
        if end == "kill" and at == last:
            threading.Timer(moment(rng), die).start()
        tag = number * STRIDE + at
        kind, value = message(seed, tag)
        send, isend = getattr(ep, f"send{kind}"), getattr(ep, f"isend{kind}")
        note("begun", tag)
        match rng.choice(["block", "timeout", "cancel", "await", "drop", "keep"]):
            case "block":
                send(value, server, tag)
                note("delivered", tag)
            case "timeout":
                with verdict(tag):
                    send(value, server, tag, timeout=moment(rng))
            case "cancel":
                request = isend(value, server, tag)
                with contextlib.suppress(TimeoutError):
                    nearwire.wait_any([request], timeout=moment(rng))
                if request.cancel():
                    note("failed", tag)
                else:
                    with verdict(tag):
                        request.wait(0)
            case "await":
                with verdict(tag):
                    async with asyncio.timeout(moment(rng)):
                        await isend(value, server, tag)
            case "drop":
                isend(value, server, tag)
            case "keep":
                kept[tag] = isend(value, server, tag)
    if end == "kill":
        die()
    elif end == "abort":
        ep.abort()
    else:
        with contextlib.suppress(*[nearwire.Error] * (end == "hasty close")):
            ep.close()
            note("closed")
    for tag, request in kept.items():
        with verdict(tag):
            request.wait(0)


async def settle(request, rng):
    """The status of a receive, or `TimeoutError` once it has been given up."""
    match rng.choice(["await", "wait", "cancel"]):
        case "await":
            async with asyncio.timeout(moment(rng)):
                return await request
        case "wait":
            with contextlib.suppress(TimeoutError):
                return request.wait(moment(rng))
        case "cancel":
            time.sleep(moment(rng) / 10)
    if request.cancel():
        raise TimeoutError
    return request.wait(0)


async def receive(ep, seed, rng):
    """Tries once for a message, and gives its value and status."""
    found = ep.probe(timeout=moment(rng))
    wanted = rng.choice([(), (found.source,)])
    kind = "array" if found.is_array else "object" if found.is_object else "bytes"
    match rng.choice(["block", "await", "request"]), kind:
        case "request", "bytes":
            buffer = np.empty(LONGEST, np.uint8)
            status = await settle(ep.irecv(buffer, *wanted), rng)
            return buffer[: status.nbytes], status
        case "request", "array":
            out = None
            if rng.random() < 0.5:
                parts = message(seed, found.tag)[1]["parts"]
                out = {"tag": 0, "parts": [np.zeros_like(part) for part in parts]}
                wanted = (found.source, found.tag)
            request = ep.irecv_array(*wanted, out=out)
            status = await settle(request, rng)
            return request.value, status
        case "await", _:
            async with asyncio.timeout(moment(rng)):
                value, status = await getattr(ep, f"recv_{kind}_async")(*wanted, with_status=True)
        case _:
            call = getattr(ep, f"recv_{kind}")
            value, status = call(*wanted, timeout=moment(rng), with_status=True)
    return np.frombuffer(value, np.uint8) if kind == "bytes" else value, status


async def serve(ep, seed, clients):
    """The tags that arrive, in order, until every client has left and nothing waits."""
    rng, tags = random.Random(f"{seed} server"), []
    while True:
        with contextlib.suppress(TimeoutError):
            while True:
                clients -= ep.peer_event(timeout=0).kind == "left"
        if not clients:
            try:
                ep.probe(timeout=0)
            except TimeoutError:
                return tags
        try:
            value, status = await receive(ep, seed, rng)
        except (TimeoutError, nearwire.Withdrawn, nearwire.PeerLost):
            continue
        except TypeError as error:
            # The message that was probed has gone, and the next is of another kind.
            assert "recv" in str(error), error
            continue
        check_content(seed, status.tag, value)
        tags.append(status.tag)


def holdings():
    """This process's descriptors, the bytes of its NumPy arrays, and its objects of nearwire's."""
    gc.collect()
    traces = tracemalloc.take_snapshot().traces
    modules = (str(type(it).__module__) for it in gc.get_objects())
    return (
        len(os.listdir("/proc/self/fd")),
        sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain),
        sum(module.startswith("nearwire") for module in modules),
    )


def server(seed, clients, name, folder, ready, settings):
    # NumPy imports its generators at their first use, and they keep arrays.
    pattern(0)
    gc.freeze()
    tracemalloc.start()
    with nearwire.open(name=name, **settings) as ep:
        before = holdings()
        ready.set()
        tags = asyncio.run(serve(ep, seed, clients))
        (folder / "server").write_text(" ".join(map(str, tags)))
        # What a departed peer held is let go in the course of later calls.
        end = time.monotonic() + 10
        while (after := holdings()) != before:
            assert time.monotonic() < end, f"the server held {before}, and now holds {after}"
            with contextlib.suppress(TimeoutError):
                raise AssertionError(f"{ep.recv_bytes(timeout=0.01)!r} was still waiting")
        assert ep.peers() == []
        with nearwire.open() as newcomer:
            assert newcomer.isend(b"x", newcomer.connect(name)).test()
            assert ep.recv_bytes() == b"x"


def check_log(log, arrived):
    """Compares what one client was told with the tags that arrived from it."""
    told = {int(tag): what for what, tag in map(str.split, log.splitlines())}
    has_closed = told.pop(-1, None)
    assert arrived == sorted(set(arrived)), "a message came twice, or out of order"
    assert set(arrived) <= set(told)
    for tag, what in told.items():
        if what == "failed":
            assert tag not in arrived, f"the send of {tag} raised, but it arrived"
        elif what == "delivered" or has_closed:
            assert tag in arrived, f"{tag} was lost; its sender's last word of it was {what!r}"
