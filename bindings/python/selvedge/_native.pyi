from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, final

# Anything with the buffer protocol, DLPack or `__cuda_array_interface__`.
_Array: TypeAlias = Any
# An integer handle, or a stream of CuPy, PyTorch or cuda.core.
_Stream: TypeAlias = Any
_Op: TypeAlias = Literal[
    "sum", "product", "min", "max", "logical_and", "logical_or", "logical_xor", "bit_and", "bit_or", "bit_xor"
]
_Reduction: TypeAlias = _Op | Literal["mean", "avg"] | Operator
_Order: TypeAlias = Literal["C", "F"]
_Wall: TypeAlias = Literal["untouched", "mirror", "negate"] | complex | None
_Source: TypeAlias = int | Literal["any"] | None
_Tag: TypeAlias = int | Literal["any"]
_Flags: TypeAlias = bool | Sequence[int]
_Region: TypeAlias = tuple[slice, ...]
_Started: TypeAlias = Request | Halo | MeshHalo | Plan

__version__: str
HAS_MPI: bool

class Error(Exception):
    """Any failure of a call to Selvedge. An error from another rank has the class of its cause."""

    index: int
    """Only from `wait_any`: the place of the call that has failed."""

class InvalidError(Error):
    """An argument that makes no sense."""

class SizeOverflowError(Error):
    """A size or an offset that does not fit in 64 bits."""

class LimitError(Error):
    """A job past one of the library's stated limits."""

class OutOfBoundsError(Error):
    """A layout that reaches outside its array."""

class OverlapError(Error):
    """A destination that names a byte twice."""

class TruncatedError(Error):
    """A message that is longer than the receive that met it."""

class UndeliveredError(Error):
    """Messages that were never received."""

class MismatchError(Error):
    """Ranks that were given different things where they need the same."""

class FailedError(Error):
    """A failure after which the world cannot go on."""

class WaitTimeoutError(Error):
    """A wait that passed SELVEDGE_TIMEOUT."""

class NoRouteError(Error):
    """Two ranks that no permitted route connects."""

class OutOfMemoryError(Error):
    """Memory that could not be had."""

class SettingError(Error):
    """An environment variable with a value that cannot be used."""

class NoDeviceError(Error):
    """A request for a GPU where there is none."""

class CudaError(Error):
    """A failed CUDA driver call."""

class MpiError(Error):
    """A failed MPI call."""

class PeerGoneError(Error):
    """A rank that the call needs has dropped its end or finalised MPI."""

class WaitInterruptedError(Error):
    """A wait that the program asked to end."""

class PanickedError(Error):
    """A panic in a thread that had an endpoint."""

class UnsupportedError(Error):
    """Something that this machine, its driver or its MPI cannot do."""

class InternalError(Error):
    """A bug in Selvedge, or a damaged packet."""

class SystemCallError(Error):
    """A failed system call."""

def balanced_dims(ranks: int, ndims: int) -> list[int]:
    """The most even grid of so many ranks on so many axes, longest side first."""

def wait_all(calls: Sequence[_Started]) -> list[Status | None]:
    """Waits for each request, and until `finish` of each halo and plan would not wait. Requests give a status."""

def wait_any(calls: Sequence[_Started]) -> tuple[int, Status | None] | None:
    """The index of a call that has ended. Ended requests, and halos and plans with no round, are left out."""

def close_all(waits: bool) -> None: ...
def forget_all() -> None: ...
def has_started_mpi() -> bool: ...

@final
class World:
    """The processes of an mpi4py communicator, or else those that a launcher started. Collective."""

    def __new__(cls, comm: Any = None) -> Self: ...
    @staticmethod
    def alone() -> World:
        """This process alone, even under a launcher. It never calls MPI."""
    @property
    def process(self) -> int: ...
    @property
    def processes(self) -> int: ...
    @property
    def device(self) -> int:
        """The GPU that this process should use. Asking makes no context."""
    def endpoint(self, stream: _Stream = None) -> Endpoint:
        """Collective. Without a stream, device work goes to the default stream of the first device array's GPU."""
    def endpoints(self, streams: Sequence[_Stream]) -> list[Endpoint]:
        """Collective. An endpoint with a rank of its own for each stream, or for each `None`."""
    def close(self) -> None:
        """Collective. Frees the world and all that was made in it, which otherwise happens at exit."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Layout:
    """Which bytes of an array, in which order. The constructors are MPI's."""

    @staticmethod
    def bytes(count: int) -> Layout: ...
    @staticmethod
    def of(dtype: Any) -> Layout: ...
    @staticmethod
    def from_mpi(datatype: Any) -> Layout:
        """The same type map as an mpi4py datatype, which may be freed afterwards."""
    @staticmethod
    def structure(parts: Sequence[tuple[int, int, Layout]]) -> Layout:
        """Each part is a count, a displacement in bytes and a layout."""
    def contiguous(self, count: int) -> Layout: ...
    def vector(self, count: int, block: int, stride: int) -> Layout: ...
    def hvector(self, count: int, block: int, stride: int) -> Layout: ...
    def indexed(self, lengths: Sequence[int], displacements: Sequence[int]) -> Layout: ...
    def hindexed(self, lengths: Sequence[int], displacements: Sequence[int]) -> Layout: ...
    def indexed_block(self, block: int, displacements: Sequence[int]) -> Layout: ...
    def subarray(
        self, sizes: Sequence[int], subsizes: Sequence[int], starts: Sequence[int], order: _Order = ...
    ) -> Layout: ...
    def view(self, shape: Sequence[int], strides: Sequence[int]) -> Layout:
        """An array with these strides in bytes, taken in C order."""
    def resized(self, lower_bound: int, extent: int) -> Layout: ...
    def shifted(self, nbytes: int) -> Layout: ...
    @property
    def size(self) -> int: ...
    @property
    def lower_bound(self) -> int: ...
    @property
    def extent(self) -> int: ...
    @property
    def true_lower_bound(self) -> int: ...
    @property
    def true_extent(self) -> int: ...
    def pack(
        self, array: _Array, count: int = ..., origin: int = ..., *, out: _Array = None, stream: _Stream = None
    ) -> _Array:
        """Gathers `count` copies, from `origin` bytes into the array, into `out` or into a new array of bytes."""
    def unpack(
        self,
        packed: _Array,
        array: _Array,
        count: int = ...,
        origin: int = ...,
        *,
        op: _Op | None = None,
        stream: _Stream = None,
    ) -> None:
        """The reverse of `pack`. With `op`, it merges into the array."""
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Operator:
    """An operator for `allreduce` that runs on the GPU, on arrays of a dtype of NumPy's or PyTorch's.

    `source` is CUDA C++ that defines an associative `__device__ E combine(E a, E b)`, for a type `E` that is laid out
    as `dtype` is. `a` comes from lower ranks than `b`. A dtype such as `("f4", 2)` takes an array's last axis whole.
    """

    def __new__(cls, source: str, dtype: Any) -> Self: ...

@final
class Status:
    """What a receive got."""

    @property
    def source(self) -> int | None: ...
    @property
    def tag(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def cancelled(self) -> bool: ...

@final
class Request:
    """A send or a receive that has been started. If it is dropped, a send goes on and a receive is cancelled."""

    def wait(self) -> Status: ...
    def test(self) -> Status | None: ...
    def cancel(self) -> None: ...

@final
class Endpoint:
    """A rank of a communicator. A peer of `None` is nobody, as beyond the edge of a grid."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def send(self, array: _Array, dest: int | None, tag: int = ..., *, layout: Layout | None = None) -> None: ...
    def recv(self, array: _Array, source: _Source = ..., tag: _Tag = ..., *, layout: Layout | None = None) -> Status:
        """By default it takes any source and any tag."""
    def sendrecv(self, send: _Array, dest: int | None, recv: _Array, source: _Source, tag: int = ...) -> Status:
        """With the same array twice, it replaces the values."""
    def isend(self, array: _Array, dest: int | None, tag: int = ..., *, layout: Layout | None = None) -> Request: ...
    def irecv(
        self, array: _Array, source: _Source = ..., tag: _Tag = ..., *, layout: Layout | None = None
    ) -> Request: ...
    def barrier(self) -> None: ...
    def allreduce(self, send: _Array, recv: _Array = None, op: _Reduction = ...) -> None:
        """By default it sums, and without `recv` it works in place."""
    def broadcast(self, array: _Array, root: int = ...) -> None: ...
    def allgather(self, send: _Array, recv: _Array) -> None:
        """`send` may be a part of `recv`."""
    def alltoall(self, send: _Array, recv: _Array) -> None:
        """With the same array twice, it works in place."""
    def split(self, color: int | None, key: int = ...) -> Endpoint | None: ...
    def cartesian(self, dims: Sequence[int], periodic: _Flags) -> Topology | Any:
        """Ranks beyond a smaller grid get `None`."""
    def graph(self, neighbors: Sequence[Sequence[int]]) -> Topology | Any:
        """Ranks beyond a smaller graph get `None`."""
    def dist_graph(self, sources: Sequence[int], destinations: Sequence[int]) -> Topology: ...

@final
class Topology:
    """An endpoint with neighbors. Counts and displacements are in elements."""

    @property
    def endpoint(self) -> Endpoint: ...
    @property
    def sources(self) -> list[int | None]: ...
    @property
    def destinations(self) -> list[int | None]: ...
    @property
    def dims(self) -> list[int]: ...
    @property
    def coordinates(self) -> list[int]: ...
    def shift(self, axis: int, displacement: int = ...) -> tuple[int | None, int | None]:
        """The source and the destination."""
    def sub_grid(self, keep: _Flags) -> Topology: ...
    def neighbor_allgather(self, send: _Array, recv: _Array) -> None: ...
    def neighbor_allgatherv(
        self, send: _Array, recv: _Array, counts: Sequence[int], displacements: Sequence[int]
    ) -> None: ...
    def neighbor_alltoall(self, send: _Array, recv: _Array) -> None: ...
    def neighbor_alltoallv(
        self,
        send: _Array,
        send_counts: Sequence[int],
        send_displacements: Sequence[int],
        recv: _Array,
        recv_counts: Sequence[int],
        recv_displacements: Sequence[int],
    ) -> None: ...
    def neighbor_alltoallw(
        self, send: _Array, send_layouts: Sequence[Layout], recv: _Array, recv_layouts: Sequence[Layout]
    ) -> None: ...
    def neighbor_alltoallw_init(self, send_layouts: Sequence[Layout], recv_layouts: Sequence[Layout]) -> Plan:
        """Collective."""

@final
class Plan:
    """A persistent neighbor collective, on contiguous arrays. Its first round with each type is collective."""

    def run(self, send: _Array, recv: _Array) -> None: ...
    def start(self, send: _Array) -> None: ...
    def test(self) -> bool: ...
    def finish(self, recv: _Array) -> None: ...
    def explain(self) -> str: ...

@final
class Halo:
    """The halo exchange on a grid of `shape` cells in all. Collective."""

    def __new__(
        cls,
        endpoint: Endpoint,
        shape: Sequence[int],
        ghosts: int | Sequence[int | tuple[int, int]],
        periodic: _Flags,
        dims: Sequence[int] | None = None,
        *,
        walls: _Wall | Sequence[_Wall | tuple[_Wall, _Wall]] = None,
        star: bool = ...,
        order: _Order = ...,
        components: int | None = None,
        staggered: _Flags = ...,
        owned: Sequence[slice | range] | None = None,
    ) -> Self: ...
    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this rank's arrays, ghosts included."""
    @property
    def dims(self) -> list[int] | None:
        """The ranks along each axis, unless `owned` was given."""
    @property
    def owned(self) -> _Region:
        """This rank's cells, in global indices."""
    @property
    def interior(self) -> _Region:
        """Where those cells lie in its arrays."""
    @property
    def core(self) -> _Region:
        """The part of the interior whose stencils reach no ghost."""
    @property
    def rim(self) -> list[_Region]:
        """The rest of the interior."""
    def exchange(self, *arrays: _Array) -> None:
        """Fills the ghosts of all the arrays, with one message a peer."""
    def reverse(self, *arrays: _Array, op: _Op = ...) -> None:
        """Merges each ghost into the cell that it stands for."""
    def start(self, *arrays: _Array) -> None:
        """Packs and starts the transfers. The arrays are free again on return. `finish` must come next."""
    def test(self) -> bool:
        """Whether `finish` would return without waiting for a neighbor. It makes progress, and never blocks."""
    def finish(self, *arrays: _Array) -> None:
        """Waits for the neighbors and writes the ghosts, of the same arrays in the same order or of fresh ones."""
    def explain(self) -> str:
        """What the last exchange did: the kernel, and the bytes and route for each peer."""

@final
class MeshHalo:
    """The halo exchange of arrays whose first axis holds the nodes with the ids `owned`, then `ghosts`. Collective."""

    def __new__(cls, endpoint: Endpoint, owned: Sequence[int], ghosts: Sequence[int]) -> Self: ...
    @staticmethod
    def from_lists(
        endpoint: Endpoint, sends: Mapping[int, Sequence[int]], receives: Mapping[int, Sequence[int]]
    ) -> MeshHalo:
        """For each rank, the indices of the nodes that go to it and of the ghosts that it fills."""
    @property
    def sends(self) -> dict[int, list[int]]: ...
    @property
    def receives(self) -> dict[int, list[int]]: ...
    def exchange(self, array: _Array) -> None: ...
    def reverse(self, array: _Array, op: _Op = ...) -> None: ...
    def start(self, array: _Array) -> None: ...
    def test(self) -> bool: ...
    def finish(self, array: _Array) -> None: ...
    def explain(self) -> str: ...
