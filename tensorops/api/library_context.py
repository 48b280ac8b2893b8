"""Where NumPy's or CuPy's own functions work on a caller's arrays, whichever library those belong to."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any, Self

import numpy as np

from tensorops.api.functions import permute
from tensorops.base.dtypes import DType, check_storable, is_bfloat16, native, parse_dtype
from tensorops.base.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError
from tensorops.base.forking import cached_property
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
from tensorops.runtime.recording import is_tensor


class ArrayView:
    """One of the caller's arrays."""

    shape: tuple[int, ...]

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name, self.is_ndarray = array, name, type(array) is np.ndarray
        if self.is_ndarray:  # Its layout and pointer are slow to get, and reading it needs neither.
            self.library: Library = NUMPY
            self.shape, self._dtype, self.device, self.is_followed = array.shape, array.dtype, HOST, False
            return
        library = library_of(array)
        if library is None:
            raise InvalidTypeError(f"{name} is a dataset in a file, which this function cannot write; pass an array")
        self.library, self.is_followed = library, library.follows(array)
        if self.is_followed:
            self.shape, self._dtype, self.device = (
                tuple(array.shape),
                parse_dtype(array.dtype, f"the dtype of {name}"),
                ANYWHERE,
            )
        else:
            self.shape, self._dtype, self.device = self.layout.shape, self.layout.dtype, self.layout.device

    @cached_property
    def _description(self) -> tuple[Layout, int]:
        fields, pointer = self.library.describe(self.array)
        return Layout(*fields), pointer

    @property
    def layout(self) -> Layout:
        return self._description[0]

    @property
    def pointer(self) -> int:
        return self._description[1]

    @property
    def dtype(self) -> DType:
        _check_dtype(self._dtype, self.name)
        return native(self._dtype)

    @property
    def is_on_host(self) -> bool:
        return self.device in (HOST, ANYWHERE)

    def overlaps(self, other: "ArrayView") -> bool:
        (low, high), (start, end) = (span(x.shape, x.layout.strides, x.dtype.itemsize) for x in (self, other))
        return self.pointer + low < other.pointer + end and other.pointer + start < self.pointer + high


@lru_cache(maxsize=256)
def _check_dtype(dtype: DType, name: str) -> None:
    parse_dtype(dtype, f"the dtype of {name}")


def input_view(value: Any, position: int) -> ArrayView:
    return ArrayView(as_operand(value, position), f"operand {position}")


def output_view(value: Any, name: str = "out") -> ArrayView:
    out = ArrayView(checked_out(value), name)
    check_writable(out.layout)
    return out


def transposed(array: Any, axes: Sequence[int]) -> Any:
    return array.permute(axes) if type(array) is not np.ndarray and is_tensor(array) else array.transpose(axes)


def library_context(
    data: Sequence[ArrayView], guests: Sequence[ArrayView], outs: Sequence[ArrayView], stream: Any
) -> "LibraryContext":
    """The device and the kind of result are those of `outs` and `data`. `guests` on the host are brought there."""
    leader, *rest = arrays = [*outs, *data, *guests]
    for array in arrays:
        if array.is_followed:
            return FrameworkContext(array, outs, stream)
    device, library = (HOST, NUMPY) if leader.device == ANYWHERE else (leader.device, leader.library)
    for position, array in enumerate(rest, 1):
        travels = array.is_on_host and position >= len(outs) + len(data)
        if array.device not in (device, ANYWHERE) and not travels:
            raise InvalidValueError(f"{array.name} is on {array.device}, but {leader.name} is on {device}")
    if device == HOST:
        if stream is not None:
            raise InvalidValueError("a stream was given, but the operands are on the CPU")
        return LibraryContext(device, library, outs)
    there = [array for array in arrays if not array.is_on_host]
    owners = [(array.library.storage(array.array), array.layout.nbytes) for array in there]
    on_stream = import_gpu_module("tensorops.runtime.cuda.cupy_views").on_stream
    ordering = on_stream(get_device(device), [array.library for array in there], stream, owners)
    return LibraryContext(device, library, outs, ordering)


class LibraryContext:
    """A block in which `xp` does not warn of floating-point errors, and on a GPU works on the call's stream."""

    is_followed = False
    as_integer: Any = int

    def __init__(
        self,
        device: str,
        library: Library,
        outs: Sequence[ArrayView],
        ordering: AbstractContextManager[None] | None = None,
    ) -> None:
        self.on_gpu = device != HOST
        self.xp: Any = import_gpu_module("cupy") if self.on_gpu else np
        self._device, self._library, self._outs, self._ordering = device, library, outs, ordering
        self._is_native = library is (gpu_library() if self.on_gpu else NUMPY)
        self._quiet = np.errstate(all="ignore")

    def __enter__(self) -> Self:
        if self._ordering:
            self._ordering.__enter__()
        self._quiet.__enter__()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._quiet.__exit__(kind, error, traceback)
        if self._ordering:
            self._ordering.__exit__(kind, error, traceback)
        if isinstance(error, MemoryError) and not isinstance(error, OutOfMemoryError):
            raise OutOfMemoryError(str(error)) from error

    def read(self, source: ArrayView, dtype: DType | None = None) -> Any:
        """Return an array of `xp` that no write to an `out` can change. It may be a view, so do not write to it."""
        dtype = dtype or source.dtype
        if self.on_gpu and source.is_on_host:
            return self.xp.asarray(np.array(LibraryContext(HOST, NUMPY, ()).read(source, dtype), order="C"))
        if source.is_ndarray or self._is_plain(source, dtype):
            view = source.array if source.is_ndarray else self._view(source)
            return view.astype(dtype, copy=any(map(source.overlaps, self._outs)) if self._outs else False)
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
            return tuple([self._as_new(result, dtype) for result, dtype in results.values()])
        for (name, (result, dtype)), out in zip(results.items(), self._outs, strict=True):
            if out.shape != result.shape:
                raise InvalidValueError(f"{out.name} has shape {out.shape}, but {name} has shape {result.shape}")
            check_storable(dtype, out.dtype)
        for (result, _), out in zip(results.values(), self._outs, strict=True):
            self._store(result, out)
        return tuple(out.array for out in self._outs)

    def _as_new(self, result: Any, dtype: DType) -> Any:
        if self._is_native and result.dtype == dtype and (result.flags.c_contiguous or not is_bfloat16(dtype)):
            return self.xp.asarray(result, order="C")
        array, _ = allocate(
            self._library, packed_layout(result.shape, self._library.result_dtype(dtype), self._device), "result"
        )
        self._store(result, ArrayView(array, "the result"))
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


class FrameworkContext(LibraryContext):
    """`xp` has the functions of the framework that transforms an array, so that it can follow the call."""

    is_followed = True

    def __init__(self, followed: ArrayView, outs: Sequence[ArrayView] = (), stream: Any = None) -> None:
        if outs or stream is not None:
            raise InvalidValueError(
                f"{followed.name} requires a gradient or is traced, which {followed.library.name} cannot follow "
                f"through {'out=' if outs else 'stream='}"
            )
        super().__init__(HOST, followed.library, ())
        self.xp = followed.library.functions(followed.array)

    def read(self, source: ArrayView, dtype: DType | None = None) -> Any:
        if source.library is not self._library and not isinstance(source.array, np.ndarray):
            raise InvalidTypeError(f"{source.name} is {source.library.name}'s, but another is {self._library.name}'s")
        return self.xp.converted(source.array, dtype or source.dtype)

    def as_integer(self, count: Any) -> int:
        try:
            return int(count)
        except (TypeError, RuntimeError) as error:
            raise InvalidTypeError(f"a shape depends on values that {self._library.name} does not know yet") from error

    def deliver(self, results: Mapping[str, tuple[Any, DType]]) -> tuple[Any, ...]:
        return tuple([self.xp.packed(self.xp.converted(result, dtype)) for result, dtype in results.values()])
