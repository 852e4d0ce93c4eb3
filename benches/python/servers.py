"""One launch of one contestant: servers.py loader|echo NAME SIZE...

`loader` prints the microseconds that a trainer waits for each batch, and `echo` the microseconds of
CPU time that a server, with all its threads, uses for each request.
"""

import collections
import importlib
import multiprocessing
import random
import sys
import time
from collections.abc import Callable
from typing import Any

numpy: Any = importlib.import_module("numpy")
nearwire: Any = importlib.import_module("nearwire")
FORK = multiprocessing.get_context("fork")

# The loader keeps up on average, but one batch in eight takes it as long as three steps.
BATCHES, AHEAD, STEP, QUICK, SLOW = 200, 8, 0.010, 0.002, 0.030
RATE, REQUESTS, WARM_UP = 400, 1200, 100


def load(put: Callable[[Any], object], size: int) -> None:
    delays = random.Random(0)
    for number in range(BATCHES):
        time.sleep(SLOW if delays.random() < 1 / 8 else QUICK)
        put({"images": numpy.full(size, number % 256, numpy.uint8), "label": number})


def train(get: Callable[[], Any]) -> float:
    waits = []
    for number in range(BATCHES):
        start = time.perf_counter()
        batch = get()
        waits.append(time.perf_counter() - start)
        if batch["label"] != number or (batch["images"][::4096] != number % 256).any():
            sys.exit("wrong data")
        # As while a GPU computes.
        time.sleep(STEP)
    return sum(waits[AHEAD:]) / (BATCHES - AHEAD)


def load_for(address: str, size: int) -> None:
    def put(batch: Any) -> None:
        if len(pending) == AHEAD:
            pending.popleft().wait()
        pending.append(ep.isend_array(batch, trainer))

    with nearwire.open() as ep:
        trainer = ep.connect(address)
        pending: collections.deque[Any] = collections.deque()
        load(put, size)


def loader(name: str, size: int) -> float:
    if name == "queue":
        queue: Any = FORK.Queue(AHEAD)
        FORK.Process(target=load, args=(queue.put, size), daemon=True).start()
        return train(queue.get)
    with nearwire.open() as ep:
        FORK.Process(target=load_for, args=(ep.address, size), daemon=True).start()
        return train(ep.recv_array)


def ask(send: Callable[[bytes], object], receive: Callable[[], bytes], size: int) -> None:
    start = time.perf_counter()
    for number in range(WARM_UP + REQUESTS):
        time.sleep(max(start + number / RATE - time.perf_counter(), 0))
        send(request := number.to_bytes(size))
        if receive() != request:
            sys.exit("wrong data")


def ask_at(address: str, size: int) -> None:
    with nearwire.open() as ep:
        server = ep.connect(address)
        ask(lambda request: ep.send(request, server), ep.recv_bytes, size)


def serve(answer: Callable[[], object], client: Any) -> float:
    client.start()
    for _ in range(WARM_UP):
        answer()
    start = time.process_time()
    for _ in range(REQUESTS):
        answer()
    used = time.process_time() - start
    client.join()
    return used / REQUESTS if client.exitcode == 0 else sys.exit("the client failed")


def echo(name: str, size: int) -> float:
    if name == "pipe":
        ours, theirs = FORK.Pipe()
        client = FORK.Process(target=ask, args=(theirs.send_bytes, theirs.recv_bytes, size))
        return serve(lambda: ours.send_bytes(ours.recv_bytes()), client)

    def answer() -> None:
        request, status = ep.recv_bytes(with_status=True)
        ep.send(request, status.source)

    with nearwire.open() as ep:
        return serve(answer, FORK.Process(target=ask_at, args=(ep.address, size)))


if __name__ == "__main__":
    for size in map(int, sys.argv[3:]):
        seconds = {"loader": loader, "echo": echo}[sys.argv[1]](sys.argv[2], size)
        print(f"time {size} {seconds * 1e6}", flush=True)
