from collections.abc import Coroutine, Generator, Iterable, Sequence
from os import PathLike
from typing import Any, Literal, NoReturn, Self, SupportsIndex, TypeAlias, final, overload

from typing_extensions import disjoint_base

from ._news import Counters, PeerEvent

__all__ = [
    "Channel",
    "CollectiveRequest",
    "Endpoint",
    "Group",
    "Messenger",
    "Request",
    "Status",
    "_LoopWaker",
    "__version__",
    "_close_all",
    "_refuse_objects",
    "_run_errands",
    "join",
    "open",
]

__version__: str

# An object with the buffer protocol, DLPack or `__cuda_array_interface__`, and any strides. Before
# Python 3.12 no type can name the first of those.
_Buffer: TypeAlias = object
# A handle, a stream of PyTorch, CuPy or Numba, or an object with `__cuda_stream__`.
_Stream: TypeAlias = object
_ChannelRung: TypeAlias = Literal["device-slots", "host-slots", "blocking"]
_Counts: TypeAlias = Iterable[SupportsIndex] | None
# None sums.
_Op: TypeAlias = (
    Literal["sum", "product", "min", "max", "average", "min-location", "max-location"]
    | Literal["and", "or", "xor", "logical-and", "logical-or", "logical-xor"]
    | None
)
_Setting: TypeAlias = str | int | float | bool | PathLike[str] | None

def join(
    job: str | None = None, rank: int | None = None, size: int | None = None, **settings: _Setting
) -> Endpoint:
    """Joins the ranks that this process's launcher started on this machine, or those that give the
    same `job`, and returns once all are connected. Other keywords are settings."""

def open(name: str | None = None, **settings: _Setting) -> Endpoint:
    """Opens an endpoint that is in no job, to connect by address or by `name`. Other keywords are
    settings."""

@disjoint_base
class Messenger:
    """An endpoint or a group, which sends and receives by its own ranks."""

    def send(
        self,
        buffer: _Buffer,
        dest: int,
        tag: int = 0,
        *,
        space: int = 0,
        timeout: float | None = None,
        ready: bool = False,
        stream: _Stream = None,
    ) -> Status: ...
    def recv(
        self,
        buffer: _Buffer,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        timeout: float | None = None,
        ready: bool = False,
        stream: _Stream = None,
    ) -> Status: ...
    def isend(
        self,
        buffer: _Buffer,
        dest: int,
        tag: int = 0,
        *,
        space: int = 0,
        ready: bool = False,
        stream: _Stream = None,
    ) -> Request: ...
    def irecv(
        self,
        buffer: _Buffer,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        ready: bool = False,
        stream: _Stream = None,
    ) -> Request: ...
    def send_array(
        self,
        value: object,
        dest: int,
        tag: int = 0,
        *,
        space: int = 0,
        timeout: float | None = None,
        ready: bool = False,
        stream: _Stream = None,
    ) -> Status: ...
    def isend_array(
        self,
        value: object,
        dest: int,
        tag: int = 0,
        *,
        space: int = 0,
        ready: bool = False,
        stream: _Stream = None,
    ) -> Request: ...
    @overload
    def recv_array(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        device: object = None,
        out: object = None,
        timeout: float | None = None,
        with_status: Literal[True],
    ) -> tuple[Any, Status]: ...
    @overload
    def recv_array(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        device: object = None,
        out: object = None,
        timeout: float | None = None,
        with_status: bool = False,
    ) -> Any: ...
    def irecv_array(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        device: object = None,
        out: object = None,
    ) -> Request: ...
    @overload
    def recv_array_async(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        device: object = None,
        out: object = None,
        with_status: Literal[True],
    ) -> Coroutine[Any, Any, tuple[Any, Status]]: ...
    @overload
    def recv_array_async(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        device: object = None,
        out: object = None,
        with_status: bool = False,
    ) -> Coroutine[Any, Any, Any]: ...
    def send_object(
        self,
        value: object,
        dest: int,
        tag: int = 0,
        *,
        space: int = 0,
        timeout: float | None = None,
    ) -> Status: ...
    def isend_object(
        self, value: object, dest: int, tag: int = 0, *, space: int = 0
    ) -> Request: ...
    @overload
    def recv_object(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        timeout: float | None = None,
        with_status: Literal[True],
    ) -> tuple[Any, Status]: ...
    @overload
    def recv_object(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        timeout: float | None = None,
        with_status: bool = False,
    ) -> Any: ...
    @overload
    def recv_object_async(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        with_status: Literal[True],
    ) -> Coroutine[Any, Any, tuple[Any, Status]]: ...
    @overload
    def recv_object_async(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        with_status: bool = False,
    ) -> Coroutine[Any, Any, Any]: ...
    @overload
    def recv_bytes(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        timeout: float | None = None,
        with_status: Literal[True],
    ) -> tuple[bytes, Status]: ...
    @overload
    def recv_bytes(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        timeout: float | None = None,
        with_status: Literal[False] = False,
    ) -> bytes: ...
    @overload
    def recv_bytes_async(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        with_status: Literal[True],
    ) -> Coroutine[Any, Any, tuple[bytes, Status]]: ...
    @overload
    def recv_bytes_async(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        with_status: Literal[False] = False,
    ) -> Coroutine[Any, Any, bytes]: ...
    def probe(
        self,
        source: int | None = None,
        tag: int | None = None,
        *,
        space: int = 0,
        timeout: float | None = None,
    ) -> Status: ...
    def probe_async(
        self, source: int | None = None, tag: int | None = None, *, space: int = 0
    ) -> Coroutine[Any, Any, Status]: ...

@final
class Endpoint(Messenger):
    """Sends and receives messages. `join` and `open` make one, and any thread may use it."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def address(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    def group(
        self, peers: Iterable[int] | None = None, *, timeout: float | None = None
    ) -> Group: ...
    def barrier(self, *, timeout: float | None = None) -> None: ...
    def barrier_async(self) -> Coroutine[Any, Any, None]: ...
    def connect(self, address: str) -> int: ...
    def connect_async(self, address: str) -> Coroutine[Any, Any, int]: ...
    def disconnect(self, peer: int) -> None: ...
    def peers(self) -> list[int]: ...
    def peer_event(self, *, timeout: float | None = None) -> PeerEvent: ...
    def peer_event_async(self) -> Coroutine[Any, Any, PeerEvent]: ...
    def counters(self) -> Counters: ...
    def alloc(self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: Any = None) -> Any: ...
    def make_pool_exportable(self, gpu: int) -> None: ...
    def release_device(self, buffer: _Buffer | int | None = None) -> None: ...
    def close(self) -> None: ...
    def abort(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def __aenter__(self) -> Coroutine[Any, Any, Self]: ...
    def __aexit__(self, *exception: object) -> Coroutine[Any, Any, None]: ...

@final
class Group(Messenger):
    """An ordered set of endpoints, with collectives, and messages that no other receive matches."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def members(self) -> list[int]: ...
    def channel(
        self,
        peers: Iterable[int | None] | None = None,
        *,
        gpu: int | None = None,
        memory: int | None = None,
        highest: _ChannelRung | None = None,
        call_timeout: float | None = None,
        timeout: float | None = None,
    ) -> Channel: ...
    def abort(self) -> None: ...
    def barrier(
        self, *, timeout: float | None = None, ready: bool | None = None, stream: _Stream = None
    ) -> None: ...
    def broadcast(
        self,
        buffer: _Buffer,
        root: int,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def gather(
        self,
        buffer: _Buffer,
        root: int,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def scatter(
        self,
        buffer: _Buffer,
        root: int,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def allgather(
        self,
        buffer: _Buffer,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def alltoall(
        self,
        buffer: _Buffer,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        out_counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def reduce(
        self,
        buffer: _Buffer,
        root: int,
        op: _Op = None,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def allreduce(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def reduce_scatter(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def scan(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def exclusive_scan(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> None: ...
    def ibarrier(
        self, *, timeout: float | None = None, ready: bool | None = None, stream: _Stream = None
    ) -> CollectiveRequest: ...
    def ibroadcast(
        self,
        buffer: _Buffer,
        root: int,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def igather(
        self,
        buffer: _Buffer,
        root: int,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def iscatter(
        self,
        buffer: _Buffer,
        root: int,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def iallgather(
        self,
        buffer: _Buffer,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def ialltoall(
        self,
        buffer: _Buffer,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        out_counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def ireduce(
        self,
        buffer: _Buffer,
        root: int,
        op: _Op = None,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def iallreduce(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def ireduce_scatter(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def iscan(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...
    def iexclusive_scan(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        timeout: float | None = None,
        ready: bool | None = None,
        stream: _Stream = None,
    ) -> CollectiveRequest: ...

@final
class Channel:
    """Messages and collectives that take their place in a GPU's stream, and can be captured."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def peers(self) -> list[int]: ...
    @property
    def gpu(self) -> int: ...
    @property
    def rung(self) -> _ChannelRung: ...
    @property
    def passed_over(self) -> dict[_ChannelRung, str]: ...
    @property
    def takes_turns(self) -> bool: ...
    def send(self, buffer: _Buffer, peer: int | None, *, stream: _Stream = None) -> None: ...
    def recv(self, buffer: _Buffer, peer: int | None, *, stream: _Stream = None) -> None: ...
    def exchange(
        self,
        sends: Iterable[tuple[_Buffer, int | None]] | None = None,
        recvs: Iterable[tuple[_Buffer, int | None]] | None = None,
        *,
        stream: _Stream = None,
    ) -> None: ...
    def barrier(self, *, stream: _Stream = None) -> None: ...
    def broadcast(
        self, buffer: _Buffer, root: int, *, out: _Buffer = None, stream: _Stream = None
    ) -> None: ...
    def gather(
        self,
        buffer: _Buffer,
        root: int,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        stream: _Stream = None,
    ) -> None: ...
    def scatter(
        self,
        buffer: _Buffer,
        root: int,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        stream: _Stream = None,
    ) -> None: ...
    def allgather(
        self,
        buffer: _Buffer,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        stream: _Stream = None,
    ) -> None: ...
    def alltoall(
        self,
        buffer: _Buffer,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        out_counts: _Counts = None,
        stream: _Stream = None,
    ) -> None: ...
    def reduce(
        self,
        buffer: _Buffer,
        root: int,
        op: _Op = None,
        *,
        out: _Buffer = None,
        stream: _Stream = None,
    ) -> None: ...
    def allreduce(
        self, buffer: _Buffer, op: _Op = None, *, out: _Buffer = None, stream: _Stream = None
    ) -> None: ...
    def reduce_scatter(
        self,
        buffer: _Buffer,
        op: _Op = None,
        *,
        out: _Buffer = None,
        counts: _Counts = None,
        stream: _Stream = None,
    ) -> None: ...
    def scan(
        self, buffer: _Buffer, op: _Op = None, *, out: _Buffer = None, stream: _Stream = None
    ) -> None: ...
    def exclusive_scan(
        self, buffer: _Buffer, op: _Op = None, *, out: _Buffer = None, stream: _Stream = None
    ) -> None: ...
    def check(self) -> None: ...
    def synchronize(self, timeout: float | None = None, *, stream: _Stream = None) -> None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Request:
    """A send or a receive in progress, which keeps its buffer alive. It can be awaited."""

    def wait(self, timeout: float | None = None) -> Status: ...
    def test(self) -> Status | None: ...
    def cancel(self) -> bool: ...
    @property
    def value(self) -> Any: ...
    def __await__(self) -> Generator[Any, None, Status]: ...
    def _poll(self, waker: _LoopWaker, key: int) -> Status | None: ...

@final
class CollectiveRequest:
    """A collective in progress, which keeps its arrays alive. It can be awaited."""

    def wait(self, timeout: float | None = None) -> None: ...
    def test(self) -> bool: ...
    def cancel(self) -> bool: ...
    def __await__(self) -> Generator[Any]: ...
    def _poll(self, waker: _LoopWaker, key: int) -> bool | None: ...

@final
class Status:
    """A message that was sent, received or found."""

    @property
    def source(self) -> int: ...
    @property
    def peer(self) -> int: ...
    @property
    def tag(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def rung(self) -> str: ...
    @property
    def passed_over(self) -> dict[str, str]: ...
    @property
    def is_array(self) -> bool: ...
    @property
    def is_object(self) -> bool: ...

@final
class _LoopWaker:
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

def _close_all() -> None: ...
def _run_errands() -> bool: ...
def _refuse_objects() -> NoReturn: ...
