import numpy as np
import pytest
from mpi4py import MPI

import selvedge as sv

DOUBLE = sv.Layout.of("f8")
TYPES = {
    "vector": (lambda: MPI.DOUBLE.Create_vector(3, 2, -4), DOUBLE.vector(3, 2, -4)),
    "hvector": (lambda: MPI.DOUBLE.Create_hvector(2, 1, 24), DOUBLE.hvector(2, 1, 24)),
    "indexed": (lambda: MPI.DOUBLE.Create_indexed([2, 1], [5, 0]), DOUBLE.indexed([2, 1], [5, 0])),
    "hindexed": (lambda: MPI.DOUBLE.Create_hindexed([2, 1], [40, 8]), DOUBLE.hindexed([2, 1], [40, 8])),
    "block": (lambda: MPI.DOUBLE.Create_indexed_block(2, [6, 1]), DOUBLE.indexed_block(2, [6, 1])),
    "resized": (lambda: MPI.DOUBLE.Create_resized(-8, 32), DOUBLE.resized(-8, 32)),
    "subarray": (
        lambda: MPI.DOUBLE.Create_subarray([4, 5], [2, 3], [1, 2], MPI.ORDER_FORTRAN),
        DOUBLE.subarray([4, 5], [2, 3], [1, 2], "F"),
    ),
    "struct": (
        lambda: MPI.Datatype.Create_struct([2, 1], [0, 24], [MPI.DOUBLE, MPI.INT8_T]),
        sv.Layout.structure([(2, 0, DOUBLE), (1, 24, sv.Layout.of(np.int8))]),
    ),
}


@pytest.mark.parametrize("name", TYPES)
def test_layouts_pack_as_mpi_does(name):
    make, built = TYPES[name]
    datatype, array, origin = make().Commit(), np.arange(100.0) + 0.5, 160
    expected = np.empty(2 * datatype.size, np.uint8)
    MPI.COMM_SELF.Sendrecv([array[origin // 8 :], 2, datatype], 0, 0, [expected, MPI.BYTE], 0)
    restored = np.zeros(100)
    MPI.COMM_SELF.Sendrecv([expected, MPI.BYTE], 0, 0, [restored[origin // 8 :], 2, datatype], 0)
    for layout in (sv.Layout.from_mpi(datatype), built):
        assert (layout.size, layout.lower_bound, layout.extent) == (datatype.size, datatype.lb, datatype.extent)
        packed, target = layout.pack(array, count=2, origin=origin), np.zeros(100)
        assert bytes(packed) == bytes(expected)
        layout.unpack(bytes(packed), target, count=2, origin=origin)
        np.testing.assert_array_equal(target, restored)
    datatype.Free()


def test_packed_data_may_be_any_view(arrays):
    column, matrix = DOUBLE.vector(4, 1, 3), np.arange(12.0).reshape(4, 3)
    source, packed, target = arrays(matrix, "plain"), arrays(np.zeros((2, 2))), arrays(np.ones((4, 3)), "plain")
    assert column.pack(source, origin=8, out=packed) is packed
    column.unpack(packed, target, origin=16, op="sum")
    arrays.check(packed, [[1, 4], [7, 10]])
    arrays.check(target, 1 + np.outer(matrix[:, 1], [0, 0, 1]))


def test_a_contiguous_layout_counts_the_elements_of_a_view(plain):
    view = plain(np.arange(6.0), "sliced")
    np.testing.assert_array_equal(DOUBLE.pack(view, count=3, origin=8, out=np.empty(3)), [1, 2, 3])
    DOUBLE.unpack(np.array([8.0, 9.0]), view, count=2, origin=32)
    plain.check(view, [0, 1, 2, 3, 8, 9])


def read_only(array):
    array.flags.writeable = False
    return array


SHARED = np.zeros(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DOUBLE.pack(np.zeros(2), count=3), "16 bytes"),
        (lambda: DOUBLE.pack(np.zeros(2), origin=-8), "-8"),
        (lambda: DOUBLE.pack(np.zeros(2), count=-1), "argument -1"),
        (lambda: DOUBLE.pack(np.zeros(2), count=2**59), "bytes"),
        (lambda: DOUBLE.pack([1.0]), "list.*neither"),
        (lambda: DOUBLE.pack(np.array([None])), "Python objects"),
        (lambda: DOUBLE.pack(SHARED, out=SHARED), "share memory"),
        (lambda: DOUBLE.vector(2, 1, 2).pack(np.zeros(9)[::2]), "contiguous array"),
        (lambda: DOUBLE.unpack(bytes(8), read_only(np.zeros(1))), "read-only"),
        (lambda: DOUBLE.unpack(bytes(8), bytes(8)), "read-only"),
        (lambda: DOUBLE.unpack(bytes(7), np.zeros(1)), "7 bytes"),
        (lambda: DOUBLE.unpack(bytes(8), np.zeros(1), op="median"), "none of 'sum'"),
        (lambda: DOUBLE.unpack(bytes(8), np.zeros(1), op="mean"), "only for reductions over ranks"),
        (lambda: DOUBLE.unpack(bytes(8), np.zeros(1, ">f8"), op="sum"), "native byte order"),
        (lambda: sv.Layout.from_mpi(MPI.COMM_WORLD), "MPI.Datatype"),
        (lambda: sv.Layout.from_mpi(MPI.DATATYPE_NULL), "(?i)null"),
        (lambda: sv.World(MPI.COMM_NULL), "null"),
        (lambda: sv.World("world"), "MPI.Comm"),
        (lambda: sv.balanced_dims(-4, 2), "argument -4"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(sv.Error, match=message):
        call()
