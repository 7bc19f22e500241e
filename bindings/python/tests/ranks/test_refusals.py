"""What one rank alone gets wrong in a collective call is an error on all, and the object stays usable."""

import numpy as np
import pytest
from conftest import needed
from test_halos import ROUNDS, on_ring, rings, whole_round

import selvedge as sv

ml_dtypes = needed("ml_dtypes")
ONE = sv.Layout.of("f8")


@pytest.fixture
def ep(ep):
    if not 2 <= ep.size <= 3:
        pytest.skip("it needs several ranks that are all neighbors")
    return ep


def ring(ep):
    return ep.cartesian([ep.size], True)


def pairs(dtype):
    return np.zeros(2, dtype), np.zeros(2, dtype)


def plan(ep, dtype):
    layouts = [sv.Layout.of(dtype), sv.Layout.of(dtype).shifted(np.dtype(dtype).itemsize)]
    return ring(ep).neighbor_alltoallw_init(layouts, layouts), layouts


def split_plan(ep, dtype):
    (made, _), (send, recv) = plan(ep, dtype), pairs(dtype)
    made.start(send)
    made.finish(recv)


def alltoallw(ep, dtype):
    (_, layouts), (send, recv) = plan(ep, dtype), pairs(dtype)
    ring(ep).neighbor_alltoallw(send, layouts, recv, layouts)


MOVES = {
    "broadcast": lambda ep, dtype: ep.broadcast(np.zeros(2, dtype)),
    "allgather": lambda ep, dtype: ep.allgather(np.zeros(1, dtype), np.zeros(ep.size, dtype)),
    "alltoall": lambda ep, dtype: ep.alltoall(np.zeros(ep.size, dtype), np.zeros(ep.size, dtype)),
    "neighbor_alltoall": lambda ep, dtype: ring(ep).neighbor_alltoall(*pairs(dtype)),
    "neighbor_alltoallw": alltoallw,
    "plan": lambda ep, dtype: plan(ep, dtype)[0].run(*pairs(dtype)),
    "split plan": split_plan,
    "halo": lambda ep, dtype: rings(ep)["halo"]().exchange(np.zeros(4, dtype)),
    "mesh": lambda ep, dtype: rings(ep)["mesh"]().exchange(np.zeros(4, dtype)),
}
MANY = [(f"field{index}", "u1") for index in range(900)]
# Two types of one size, and what an error must show of each.
UNLIKE = [
    (">f4", ">i4", ">f4", ">i4"),
    (">f4", "<f4", ">f4", "float32|F32"),
    ([("a", "f4"), ("b", "i4")], [("b", "i4"), ("a", "f4")], "'a': float32 at 0", "'a': float32 at 4"),
    ([("a", "f4", (2,))], [("a", "f8")], r"'a': float32\[2\]", "'a': float64"),
    ([*MANY, ("x", "u1")], [*MANY, ("y", "u1")], "'x': uint8 at 900", "'y': uint8 at 900"),
    ("M8[s]", "M8[ms]", r"datetime64\[s\]", r"datetime64\[ms\]"),
    ("U1", "S4", "U1", "S4"),
    ("?", "i1", "bool", "int8|I8"),
    (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, "float8_e4m3fn", "float8_e5m2"),
]


@pytest.mark.parametrize("types", UNLIKE, ids=[types[2] for types in UNLIKE])
@pytest.mark.parametrize("move", MOVES)
def test_ranks_compare_their_types_in_full(ep, move, types):
    with pytest.raises(sv.Error, match=types[2]) as caught:
        MOVES[move](ep, types[ep.rank > 0])
    caught.match(types[3])
    MOVES[move](ep, types[0])


def test_bools_are_not_reduced_with_bytes(ep):
    with pytest.raises(sv.Error, match="bool.*U8"):
        ep.allreduce(np.ones(2, "u1" if ep.rank else "?"), op="logical_or")


def test_renamed_fields_are_compared_by_their_new_names(ep):
    records = np.zeros(1, [("a", "f4")])
    ep.broadcast(records)
    records.dtype.names = ["b"]
    ep.broadcast(np.zeros(1, [("b", "f4")]) if ep.rank else records)
    with pytest.raises(sv.Error, match="'b'.*'a'"):
        ep.broadcast(np.zeros(1, [("a", "f4")]) if ep.rank else records)


@pytest.mark.parametrize("bytes_go", [True, False])
def test_layouts_move_any_type_to_and_from_plain_bytes(ep, bytes_go):
    (made, layouts), grid, values = plan(ep, ">f8"), ring(ep), np.array([1.5, 2.5], ">f8")
    for move in made.run, lambda send, recv: grid.neighbor_alltoallw(send, layouts, recv, layouts):
        received = np.zeros(2, ">f8")
        move(*((values.view("u1"), received) if bytes_go else (values, received.view("u1"))))
        assert received.tolist() == [2.5, 1.5]


def twice(call):
    """The second time, there is a plan."""
    return lambda ep, argument: call(ep, argument, is_first=False)


def reverse(name):
    def run(ep, op, is_first=True):
        exchanger = rings(ep)[name]()
        if not is_first:
            exchanger.reverse(np.ones(4), op="max")
        try:
            exchanger.reverse(np.ones(4), op=op)
        finally:
            exchanger.reverse(np.ones(4), op="max")

    return run


# A call with a place for one argument, a good value for it, and a bad one.
ARGUMENTS = {
    "allreduce": (lambda ep, op: ep.allreduce(np.ones(1), op=op), "max", "median"),
    "broadcast": (lambda ep, root: ep.broadcast(np.ones(1), root), 0, -7),
    "split": (lambda ep, color: ep.split(color), 0, "red"),
    "cartesian": (lambda ep, periodic: ep.cartesian([ep.size], periodic), True, "yes"),
    "graph": (lambda ep, edges: ep.graph([edges] * ep.size), [], [-7]),
    "dist_graph": (lambda ep, sources: ep.dist_graph(sources, []), [], [-7]),
    "sub_grid": (lambda ep, keep: ring(ep).sub_grid(keep), True, "yes"),
    "allgatherv": (lambda ep, at: ring(ep).neighbor_allgatherv(np.ones(1), np.ones(2), [1, 1], at), [0, 1], [0, -7]),
    "alltoallv": (
        lambda ep, counts: ring(ep).neighbor_alltoallv(np.ones(2), counts, [0, 1], np.ones(2), [1, 1], [0, 1]),
        [1, 1],
        [1, 0.5],
    ),
    "alltoallw": (
        lambda ep, layout: ring(ep).neighbor_alltoallw(np.ones(1), [ONE, layout], np.ones(2), [ONE, ONE.shifted(8)]),
        ONE,
        "f8",
    ),
    "plan": (lambda ep, layout: ring(ep).neighbor_alltoallw_init([ONE, layout], [ONE, ONE.shifted(8)]), ONE, "f8"),
    "ghosts": (lambda ep, ghosts: sv.Halo(ep, [9], ghosts, True), 1, -7),
    "walls": (lambda ep, walls: sv.Halo(ep, [9], 1, False, walls=walls), "mirror", "miror"),
    "a wall's value": (lambda ep, it: sv.Halo(ep, [ep.size], 1, False, walls=it).exchange(np.ones(3, int)), 1, 0.5),
    "mesh": (lambda ep, ghosts: sv.MeshHalo(ep, [ep.rank], ghosts), [0], [-7]),
    "lists": (lambda ep, sends: sv.MeshHalo.from_lists(ep, sends, {}), {}, {0: [-7]}),
    "halo reverse": (reverse("halo"), "max", "mean"),
    "halo reverse again": (twice(reverse("halo")), "max", "mean"),
    "mesh reverse": (reverse("mesh"), "max", "mean"),
    "mesh reverse again": (twice(reverse("mesh")), "max", "mean"),
}


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_refused_argument_reaches_the_other_ranks(ep, name, is_last):
    call, good, bad = ARGUMENTS[name]
    with pytest.raises(sv.Error, match="mean|median|-7|red|yes|0.5|f8|miror"):
        call(ep, bad if ep.rank == is_last * (ep.size - 1) else good)
    call(ep, good)


@pytest.mark.parametrize("streams", [[None, "default"], "default"])
def test_a_refused_stream_reaches_the_other_processes(world, ep, streams):
    with pytest.raises(sv.Error, match="cannot use the"):
        world.endpoints(streams if ep.rank else [None, None])
    world.endpoint().barrier()


@pytest.mark.parametrize("name", ["halo", "mesh", "plan"])
def test_a_second_start_on_one_rank_reaches_its_neighbors(ep, name):
    exchanger, u = rings(ep)[name](), on_ring(ep, 100)
    exchanger.start(u)
    with pytest.raises(sv.Error, match="before the finish"):
        if ep.rank > 0:
            exchanger.finish(u)
        exchanger.start(u)
        exchanger.finish(u)
    exchanger.start(u)
    exchanger.finish(u)
    np.testing.assert_array_equal(u, on_ring(ep, 100, True))


@pytest.mark.parametrize(("name", "second"), ROUNDS)
def test_a_round_that_one_rank_left_open_reaches_its_neighbors(ep, name, second):
    exchanger, u = rings(ep)[name](), on_ring(ep, 100)
    for _ in range(2):
        exchanger.start(u)
        if ep.rank > 0:
            exchanger.finish(u)
        with pytest.raises(sv.Error, match="before the finish"):
            second(exchanger, np.zeros(4))
        second(exchanger, np.zeros(4))
    whole_round(exchanger, u)
    np.testing.assert_array_equal(u, on_ring(ep, 100, True))


@pytest.mark.parametrize("name", ["halo", "mesh", "plan"])
def test_a_type_that_one_rank_changes_is_shown_with_the_old_one(ep, name):
    exchanger, u = rings(ep)[name](), on_ring(ep, 100)
    whole_round(exchanger, u)
    with pytest.raises(sv.Error, match="rank 0.*from 1 x float64 on the host to 1 x int64 on the host"):
        whole_round(exchanger, u if ep.rank else u.astype("i8"))
    whole_round(exchanger, u)
