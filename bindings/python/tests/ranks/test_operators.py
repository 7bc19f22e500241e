"""The mean, operators in CUDA source, and dense collectives in a graph."""

import driver
import numpy as np
import pytest
from conftest import Arrays, needed
from test_halos import rings
from test_libraries import filled_on

import selvedge as sv

COMPOSE = "struct Map { int a, b; };\n__device__ Map combine(Map f, Map g) { return {g.a * f.a, g.a * f.b + g.b}; }"
MAP = np.dtype([("a", "i4"), ("b", "i4")])


def maps(rank, shift=0):
    """Each row is a map x -> a x + b."""
    return np.array([[rank + 2, shift + k] for k in range(3)], "i4")


def composed(ranks, shift=0):
    """From the values of the composition at 0 and 1."""
    at = np.array([[0], [1]])
    for a, b in (maps(rank, shift).T for rank in range(ranks)):
        at = a * at + b
    return np.stack([at[1] - at[0], at[0]], axis=1)


@pytest.mark.parametrize(("name", "dtype"), [("mean", "f8"), ("avg", "f2"), ("MEAN", "c8")])
@pytest.mark.parametrize("library", ["numpy", "driver"])
def test_the_mean(ep, gpu, library, name, dtype):
    everyone = np.arange(4 * ep.size).reshape(-1, 4) * (1 - 2j if dtype == "c8" else 1)
    arrays = Arrays(library, "sliced")
    own = arrays(everyone[ep.rank].astype(dtype))
    ep.allreduce(own, op=name)
    arrays.check(own, everyone.mean(axis=0))


@pytest.mark.parametrize(("dtype", "named"), [("i8", "I64"), ("?", "bool"), (">f4", ">f4")])
def test_the_mean_needs_floats(ep, dtype, named):
    with pytest.raises(sv.InvalidError, match=f"the mean needs .*{named}"):
        ep.allreduce(np.ones(2, "f4" if ep.rank else dtype), op="mean")


def test_calls_that_merge_pairwise_take_neither(ep, gpu):
    for op in "mean", "avg", sv.Operator(COMPOSE, MAP):
        for name in "halo", "mesh":
            with pytest.raises(sv.InvalidError, match="only for reductions over ranks"):
                rings(ep)[name]().reverse(np.ones(4), op=op)


@pytest.mark.parametrize("library", ["numpy", "numba"])
def test_an_operator_on_records(ep, stand_in, library):
    """The endpoint has no stream yet."""
    send, recv = maps(ep.rank).view(MAP), np.zeros((3, 1), MAP)
    arrays = [
        it if library == "numpy" else filled_on(stand_in(library), it, driver.new_stream()) for it in (send, recv)
    ]
    ep.allreduce(*arrays, op=sv.Operator(COMPOSE, MAP))
    if library != "numpy":
        arrays[1].download()
    np.testing.assert_array_equal(recv.view("i4"), composed(ep.size))


def test_an_operator_on_the_last_axis(ep, device_arrays):
    own = device_arrays(maps(ep.rank), "transposed")
    ep.allreduce(own, op=sv.Operator(COMPOSE, ("i4", 2)))
    device_arrays.check(own, composed(ep.size))


def test_an_operator_on_a_type_of_pytorchs(ep, gpu):
    torch, own = needed("torch"), maps(ep.rank)
    ep.allreduce(torch.from_numpy(own.view("i8")), op=sv.Operator(COMPOSE, torch.int64))
    np.testing.assert_array_equal(own, composed(ep.size))


def test_an_operator_is_checked_against_the_arrays(ep, gpu):
    for dtype, good, bad, message in [
        (MAP, np.zeros(2, MAP), np.zeros(4, "i4"), "takes {'a': int32 at 0.*, but the array holds int32"),
        ("i8", np.zeros(2, "i8"), np.zeros(2, "f8"), "takes int64, but the array holds float64"),
        (("i4", 2), maps(0), maps(0).T, r"takes int32\[2\], but the array holds int32 in shape \[2, 3\]"),
    ]:
        with pytest.raises(sv.InvalidError, match=message):
            ep.allreduce(good if ep.rank else bad, op=sv.Operator(COMPOSE, dtype))
    if ep.size > 1:
        dtype = "i8" if ep.rank else "f8"
        with pytest.raises(sv.MismatchError, match="float64.*int64"):
            ep.allreduce(np.zeros(2, dtype), op=sv.Operator(COMPOSE, dtype))


def test_what_makes_no_operator(ep, gpu):
    # Compiling takes time, and is each process's own affair.
    if ep.rank > 0:
        return
    bad = "__device__ int combine(int a, int b) {\nreturn first +\nlast; }"
    for source, dtype, message in [
        (bad, "i4", r'(?s)operator.cu\(2\).*"last" is undefined.*2 errors detected'),
        (COMPOSE, "i4", "which has 4 bytes"),
        (COMPOSE, object, "Python objects"),
        (None, MAP, "cannot use the argument None"),
    ]:
        with pytest.raises(sv.InvalidError, match=message):
            sv.Operator(source, dtype)


@pytest.mark.parametrize(
    ("library", "whose"), [("torch", "the endpoint's"), ("cupy", "the arrays'"), ("numba", "the arrays'")]
)
def test_a_graph_replays_collectives(world, stand_in, library, whose):
    """`whose` says which stream is captured. Each first call is the captured one."""
    stream, kind = driver.new_stream(), stand_in(library)
    ep = world.endpoint(stream if whose == "the endpoint's" else driver.new_stream())
    own, mean, first, gathered, swapped = (
        filled_on(kind, np.zeros(shape), stream) for shape in (ep.size,) * 3 + ((ep.size, ep.size), ep.size)
    )
    chain = filled_on(kind, maps(0), stream)
    with driver.Graph(stream) as graph:
        ep.allreduce(own, mean, "mean")
        # Nothing but the graph keeps this operator.
        ep.allreduce(chain, op=sv.Operator(COMPOSE, ("i4", 2)))
        with pytest.raises(sv.InvalidError, match="cannot be captured"):
            ep.allreduce(own if ep.rank else np.zeros(ep.size))
        with pytest.raises(sv.Error, match="captur"):
            ep.sendrecv(own, ep.rank, own, ep.rank)
        ep.broadcast(first)
        ep.allgather(own, gathered)
        ep.alltoall(swapped, swapped)
    for step in 100, 200:
        everyone = step + np.arange(ep.size**2).reshape(ep.size, ep.size)
        own.base[:] = first.base[:] = swapped.base[:] = everyone[ep.rank]
        chain.base[:] = maps(ep.rank, step)
        for array in own, first, swapped, chain:
            array.stage()
            array.fill()
        graph.launch()
        for array, expected in [
            (mean, everyone.mean(axis=0)),
            (chain, composed(ep.size, step)),
            (first, everyone[0]),
            (gathered, everyone),
            (swapped, everyone[:, ep.rank]),
        ]:
            array.download()
            np.testing.assert_array_equal(array.base, expected)


def test_a_capture_that_only_the_second_array_is_in(world, stand_in):
    ep, stream = world.endpoint(driver.new_stream()), driver.new_stream()
    send = filled_on(stand_in("jax"), np.ones(2), driver.new_stream())
    recv = filled_on(stand_in("torch"), np.zeros(2), stream)
    with driver.Graph(stream) as graph:
        ep.allreduce(send, recv)
    graph.launch()
    recv.download()
    assert recv.base.tolist() == [ep.size] * 2
