"""What the tests for a real NVIDIA GPU share."""

import contextlib
import functools
import importlib.util
import os
import threading

import numpy as np
import pytest
from ranks import run

DEADLINE = 200
# Every loop ends by the GPU's clock.
SOURCE = r"""
typedef unsigned long long u64;
typedef unsigned char u8;

__device__ u64 now() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

extern "C" __global__ void write_later(u8 *to, const u8 *from, u64 byte, u64 count, u64 delay) {
    for (u64 start = now(); now() - start < delay;) {}
    for (u64 at = threadIdx.x; at < count; at += blockDim.x) to[at] = from ? from[at] : (u8)byte;
}

extern "C" __global__ void spin_while_zero(volatile u8 *flag, u8 *seen, u64 limit) {
    for (u64 start = now(); *flag == 0 && now() - start < limit;) {}
    *seen = *flag;
}
"""


def needs(*libraries):
    missing = [name for name in libraries if importlib.util.find_spec(name) is None]
    missing += [] if os.path.exists("/dev/nvidiactl") else ["an NVIDIA GPU"]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def _rank(work, ep):
    # JAX would take three quarters of the GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    work(ep)
    ep.barrier()


def run_on_card(*works):
    """Runs one rank for each function, in an interpreter of its own."""
    run(*[functools.partial(_rank, work) for work in works], start="spawn", deadline=DEADLINE)


class Card:
    """Slow work on the GPU, through CuPy. Memory is given by its address."""

    def __init__(self):
        import cupy

        self.cupy, self.default = cupy, cupy.cuda.Stream.null
        self._module = cupy.RawModule(code=SOURCE)
        self._write = self._module.get_function("write_later")
        self._spin = self._module.get_function("spin_while_zero")
        self._seen = self.pinned(1)
        # A kernel's first launch waits for those that run.
        self.idle(self.default, 0)
        self.spin(self.default, self._seen.ctypes.data, 0)
        self.finish()

    def _launch(self, kernel, stream, threads, *arguments):
        with stream:
            kernel((1,), (threads,), tuple(np.uint64(int(value)) for value in arguments))

    def stream(self, blocking=False):
        return self.cupy.cuda.Stream(non_blocking=not blocking)

    def pinned(self, nbytes):
        array = np.frombuffer(self.cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)
        array.fill(0)
        return array

    def full(self, nbytes, byte):
        """A CuPy array with no work pending."""
        array = self.cupy.empty(nbytes, np.uint8)
        array.set(np.full(nbytes, byte, np.uint8))
        self.finish()
        return array

    def fill(self, stream, address, nbytes, byte, after=0.1):
        self._launch(self._write, stream, 1024, address, 0, byte, nbytes, after * 1e9)

    def copy(self, stream, to, source, nbytes, after=0.1):
        self._launch(self._write, stream, 1024, to, source, 0, nbytes, after * 1e9)

    def idle(self, stream, seconds):
        self._launch(self._write, stream, 1, 0, 0, 0, 0, seconds * 1e9)

    def spin(self, stream, address, seconds=10):
        """Queues a kernel that waits until a byte is not zero."""
        self._launch(self._spin, stream, 1, address, self._seen.ctypes.data, seconds * 1e9)

    def finish(self):
        """Waits for all work, and gives the byte that the last spin ended with."""
        self.cupy.cuda.Device().synchronize()
        return int(self._seen[0])

    @contextlib.contextmanager
    def capturing(self, blocking, elsewhere=False, mode="Global"):
        """Captures a graph during the block, on this thread or another, and then replays it."""
        stream, target, graphs = self.stream(blocking), self.full(8, 0), []
        begun, over = threading.Event(), threading.Event()

        def begin():
            stream.begin_capture(getattr(self.cupy.cuda.runtime, f"streamCaptureMode{mode}"))
            self.fill(stream, target.data.ptr, 4, 1, after=0)

        def end():
            self.fill(stream, target.data.ptr + 4, 4, 2, after=0)
            graphs.append(stream.end_capture())

        def hold():
            begin()
            begun.set()
            over.wait(DEADLINE)
            end()

        thread = threading.Thread(target=hold, daemon=True)
        if elsewhere:
            thread.start()
            assert begun.wait(DEADLINE)
        else:
            begin()
        yield stream
        over.set()
        thread.join() if elsewhere else end()
        assert graphs, "the capture was spoilt"
        graphs[0].launch(stream)
        self.finish()
        assert target.get().tolist() == [1] * 4 + [2] * 4


def expect(ep, nbytes, byte, what=None):
    """Receives rank 0's next message, of either kind, which must be one byte over and over."""
    if ep.probe(0).is_array:
        got = np.asarray(ep.recv_array(0, device="cpu"))
    else:
        assert ep.recv(got := np.zeros(nbytes, np.uint8), 0).nbytes == nbytes, what
    assert got.tobytes() == bytes([byte]) * nbytes, what
