"""Element types: the names by which ranks compare them, and values of them."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy

from ._interop import library_of


def name_of(dtype: numpy.dtype[Any]) -> str:
    """Two types have the same name if their bytes mean the same."""
    if dtype.fields is not None:
        fields = ((name, *dtype.fields[name][:2]) for name in dtype.names or ())
        listed = ", ".join(f"{name!r}: {name_of(kind)} at {offset}" for name, kind, offset in fields)
        return f"{{{listed}}} in {dtype.itemsize} bytes"
    if dtype.subdtype is not None:
        return name_of(dtype.subdtype[0]) + str(list(dtype.subdtype[1]))
    return str(dtype)


def describe(dtype: numpy.dtype[Any]) -> tuple[str, int, bool]:
    """Its name, its size, and whether it has bytes that no field covers."""
    if dtype.hasobject:
        raise TypeError(f"its elements, of {dtype}, point to Python objects, which cannot be moved as bytes")
    fields = (dtype.fields[name][0] for name in dtype.names or () if dtype.fields)
    return name_of(dtype), dtype.itemsize, bool(dtype.names) and sum(it.itemsize for it in fields) < dtype.itemsize


def describe_operand(dtype: Any) -> tuple[tuple[str, int], tuple[str, int], tuple[int, ...]]:
    """The name and size of an operator's type, those of its arrays' elements, and the shape of these in one operand."""
    if library_of(dtype, "torch", "dtype"):
        facts = str(dtype).removeprefix("torch."), dtype.itemsize
        return facts, facts, ()
    dtype = numpy.dtype(dtype)
    # An array takes the axes of its dtype for its own.
    sample = numpy.empty(0, dtype)
    return describe(dtype)[:2], describe(sample.dtype)[:2], sample.shape[1:]


def dtype_of_buffer(exporter: Any) -> numpy.dtype[Any]:
    """NumPy reads the formats of the buffer protocol."""
    view = memoryview(exporter)
    is_whole = isinstance(view.obj, numpy.ndarray) and view.format == memoryview(view.obj).format
    return numpy.asarray(view.obj if is_whole else view).dtype


def _records_within(dtype: numpy.dtype[Any]) -> Iterator[numpy.dtype[Any]]:
    if dtype.base.fields is not None:
        yield dtype.base
        for field in dtype.base.fields.values():
            yield from _records_within(field[0])


def check_gaps(exporter: Any, dtype: numpy.dtype[Any]) -> None:
    """Raises unless the gaps in the records are padding. NumPy's view of some fields passes the others off as that."""
    view: Any = exporter.obj if isinstance(exporter, memoryview) else exporter
    owner = view
    while isinstance(owner, numpy.ndarray) and isinstance(owner.base, numpy.ndarray):
        owner = owner.base
    if not isinstance(owner, numpy.ndarray) or (owner is view and owner.base is None):
        return
    known = list(_records_within(owner.dtype))
    if dtype in known:
        return
    names = dtype.names or ()
    for whole in known:
        if whole.itemsize == dtype.itemsize and set(names) < set(whole.names or ()):
            others = [name for name in whole.names or () if name not in names]
            raise ValueError(f"the view would overwrite its array's other fields, {others}")
    if dtype != numpy.dtype([(name, dtype[name]) for name in names], align=True):
        raise ValueError(f"the view would overwrite the bytes between its fields, {name_of(dtype)}")


def size_and_alignment(dtype: Any) -> tuple[int, int]:
    if library_of(dtype, "torch", "dtype"):
        return dtype.itemsize, dtype.to_real().itemsize
    dtype = numpy.dtype(dtype)
    return dtype.itemsize, dtype.alignment


def encode(value: complex, name: str) -> bytes:
    """One element of the type with this name."""
    try:
        dtype = numpy.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        torch = sys.modules.get("torch")
        if not torch or not isinstance(kind := getattr(torch, name, None), torch.dtype):
            raise TypeError("the elements are not numbers") from None
        return bytes(torch.tensor([value], dtype=kind, device="cpu").view(torch.uint8).tolist())
    if issubclass(dtype.type, numpy.flexible):
        raise TypeError("the elements are not numbers")
    encoded = numpy.array(value, dtype)
    if dtype.kind in "biu" and encoded != value:
        raise ValueError(f"{value} is not a whole number of that type")
    if dtype.char in "gG" and dtype.isnative and numpy.finfo(dtype).nmant == 63:
        # Ranks compare their walls, so the unused bytes of x86's long double must not be left to chance.
        encoded.reshape(1).view(numpy.uint8).reshape(-1, 16)[:, 10:] = 0
    return bytes(encoded.tobytes())
