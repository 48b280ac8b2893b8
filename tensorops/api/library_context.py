"""Where NumPy's or CuPy's own functions work on a caller's arrays, whichever library those belong to."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from tensorops.api.functions import permute
from tensorops.api.spec_builder import read_dtype
from tensorops.base.dtypes import DType, check_storable, is_bfloat16
from tensorops.base.errors import InvalidValueError, OutOfMemoryError
from tensorops.base.layout import ANYWHERE, HOST, Layout, check_writable, packed_layout, span
from tensorops.runtime.arrays import (
    NUMPY,
    Library,
    allocate,
    as_operand,
    checked_out,
    gpu_library,
    host_view,
    library_of,
    still_writable,
)
from tensorops.runtime.device import get_device, import_gpu_module


class ArrayView(NamedTuple):
    """One of the caller's arrays."""

    name: str
    array: Any
    library: Library
    layout: Layout
    pointer: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return read_dtype(self.layout.dtype, f"the dtype of {self.name}")

    @property
    def is_on_host(self) -> bool:
        return self.layout.device in (HOST, ANYWHERE)

    def overlaps(self, other: "ArrayView") -> bool:
        (low, high), (start, end) = (span(x.shape, x.layout.strides, x.dtype.itemsize) for x in (self, other))
        return self.pointer + low < other.pointer + end and other.pointer + start < self.pointer + high


def input_view(value: Any, position: int) -> ArrayView:
    return _described(as_operand(value, position), f"operand {position}")


def output_view(value: Any, name: str = "out") -> ArrayView:
    out = _described(checked_out(value), name)
    check_writable(out.layout)
    return out


def _described(array: Any, name: str) -> ArrayView:
    library = library_of(array)
    assert library is not None
    fields, pointer = library.describe(array)
    return ArrayView(name, array, library, Layout(*fields), pointer)


@contextmanager
def library_context(
    data: Sequence[ArrayView], guests: Sequence[ArrayView], outs: Sequence[ArrayView], stream: Any
) -> Iterator["LibraryContext"]:
    """The device and the kind of result are those of `outs` and `data`. `guests` on the host are brought there."""
    leader, *rest = arrays = [*outs, *data, *guests]
    device = HOST if leader.is_on_host else leader.layout.device
    for position, array in enumerate(rest, start=1):
        travels = array.is_on_host and position >= len(outs) + len(data)
        if array.layout.device not in (device, ANYWHERE) and not travels:
            raise InvalidValueError(f"{array.name} is on {array.layout.device}, but {leader.name} is on {device}")
    if device == HOST and stream is not None:
        raise InvalidValueError("a stream was given, but the operands are on the CPU")
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        if device != HOST:
            there = [array for array in arrays if not array.is_on_host]
            owners = [(array.library.storage(array.array), array.layout.nbytes) for array in there]
            on_stream = import_gpu_module("tensorops.runtime.cuda.cupy_views").on_stream
            stack.enter_context(on_stream(get_device(device), [array.library for array in there], stream, owners))
        try:
            yield LibraryContext(device, NUMPY if leader.layout.device == ANYWHERE else leader.library, outs)
        except OutOfMemoryError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(str(error)) from error


class LibraryContext:
    def __init__(self, device: str, library: Library, outs: Sequence[ArrayView]) -> None:
        self.on_gpu = device != HOST
        self.xp: Any = import_gpu_module("cupy") if self.on_gpu else np
        self._device, self._library, self._outs = device, library, outs

    def read(self, source: ArrayView, dtype: DType | None = None) -> Any:
        """Return an array of `xp` that no write to an `out` can change. It may be a view, so do not write to it."""
        dtype = dtype or source.dtype
        if self.on_gpu and source.is_on_host:
            return self.xp.asarray(np.array(LibraryContext(HOST, NUMPY, ()).read(source, dtype), order="C"))
        if self._is_plain(source, dtype):
            return self._view(source).astype(dtype, copy=any(map(source.overlaps, self._outs)))
        return permute("...", source.array, out=self.xp.empty(source.shape, dtype))

    @contextmanager
    def editing(self, out: ArrayView, dtype: DType) -> Iterator[Any]:
        """`out` itself where that is possible, and otherwise a copy in `dtype` that is stored afterwards."""
        if out.layout.dtype == dtype and self._is_plain(out, dtype):
            yield self._view(out)
        else:
            copy = self.read(out, dtype)
            yield copy
            self._store(copy, out)

    def deliver(self, results: Mapping[str, tuple[Any, DType]]) -> tuple[Any, ...]:
        """Store each (array, dtype) in its `out`. Without outs, return packed arrays of the caller's kind."""
        if not self._outs:
            return tuple(self._as_new(*result) for result in results.values())
        for (name, (result, dtype)), out in zip(results.items(), self._outs, strict=True):
            if out.shape != result.shape:
                raise InvalidValueError(f"{out.name} has shape {out.shape}, but {name} has shape {result.shape}")
            check_storable(dtype, out.dtype)
        for (result, _), out in zip(results.values(), self._outs, strict=True):
            self._store(result, out)
        return tuple(out.array for out in self._outs)

    def _as_new(self, result: Any, dtype: DType) -> Any:
        is_native = self._library is (gpu_library() if self.on_gpu else NUMPY)
        if is_native and result.dtype == dtype and (result.flags.c_contiguous or not is_bfloat16(dtype)):
            return self.xp.asarray(result, order="C")
        array, _ = allocate(self._library, packed_layout(result.shape, dtype, self._device), "result")
        self._store(result, _described(array, "the result"))
        return array

    def _store(self, result: Any, out: ArrayView) -> None:
        if self._is_plain(out, result.dtype) and not (self.on_gpu and is_bfloat16(out.dtype)):
            self.xp.copyto(self._view(out), result, casting="unsafe")
        else:
            permute("...", result, out=still_writable(out.array))

    def _is_plain(self, array: ArrayView, other: DType) -> bool:
        """Whether `xp` can address the array, and convert between its type and the `other`."""
        layout = array.layout
        aligned = math.gcd(array.pointer, *layout.strides) % layout.dtype.itemsize == 0
        converts = layout.dtype == other or not (is_bfloat16(layout.dtype) or is_bfloat16(other))
        return not layout.pending and (not self.on_gpu or (aligned and converts))

    def _view(self, array: ArrayView) -> Any:
        layout = array.layout
        if 0 in layout.shape:
            return self.xp.empty(layout.shape, layout.dtype)
        if not self.on_gpu:
            return host_view(array.pointer, layout.shape, layout.strides, layout.dtype)
        view = import_gpu_module("tensorops.runtime.cuda.cupy_views").view
        return view(get_device(self._device), array.pointer, layout, array.array)
