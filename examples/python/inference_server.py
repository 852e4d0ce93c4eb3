"""An asyncio inference server whose workers die and return: python inference_server.py

Workers find the server by its name. Each request is answered once, since a job whose worker dies
goes back in the queue.
"""

import asyncio
import importlib
import multiprocessing
import os
import signal
from typing import Any

import nearwire

np: Any = importlib.import_module("numpy")

WORKERS, REQUESTS, JOBS_BEFORE_A_CRASH = 2, 20, 6
Job = tuple[dict[str, Any], asyncio.Future[Any]]


def work(name: str) -> None:
    with nearwire.open() as ep:
        server = ep.connect(name)
        try:
            for _ in range(JOBS_BEFORE_A_CRASH):
                request = ep.recv_array(server)
                ep.send_array({"id": request["id"], "y": request["x"] ** 2}, server)
            ep.recv_array(server)
        except nearwire.PeerLost:
            return
        os.kill(os.getpid(), signal.SIGKILL)


def start_worker(name: str) -> None:
    multiprocessing.get_context("spawn").Process(target=work, args=(name,), daemon=True).start()


async def feed(ep: nearwire.Endpoint, worker: int, jobs: asyncio.Queue[Job]) -> None:
    """Gives one worker its jobs, for as long as it lives."""
    while True:
        request, answer = job = await jobs.get()
        try:
            await ep.isend_array(request, worker)
            answer.set_result(await ep.recv_array_async(worker))
        except nearwire.PeerLost:
            return jobs.put_nowait(job)


async def supervise(ep: nearwire.Endpoint, name: str, jobs: asyncio.Queue[Job]) -> None:
    for _ in range(WORKERS):
        start_worker(name)
    async with asyncio.TaskGroup() as feeders:
        while True:
            match await ep.peer_event_async():
                case ("joined", int(worker), _):
                    feeders.create_task(feed(ep, worker, jobs))
                case ("left", worker, reason):
                    print(f"replacing worker {worker}: {reason}")
                    start_worker(name)


async def main() -> None:
    name = f"inference-{os.getpid()}"
    jobs: asyncio.Queue[Job] = asyncio.Queue()

    async def infer(number: int) -> None:
        answer = asyncio.get_running_loop().create_future()
        jobs.put_nowait(({"id": f"req-{number}", "x": np.full(1000, number)}, answer))
        reply = await answer
        assert reply["id"] == f"req-{number}" and (reply["y"] == number**2).all()

    async with nearwire.open(name=name) as ep, asyncio.TaskGroup() as tasks:
        supervisor = tasks.create_task(supervise(ep, name, jobs))
        await asyncio.gather(*map(infer, range(REQUESTS)))
        supervisor.cancel()
    print(f"answered {REQUESTS} requests")


if __name__ == "__main__":
    asyncio.run(main())
