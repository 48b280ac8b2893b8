"""The NumPy calls that compute one tile of a problem, written once and replayed for every tile."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorops.base.dtypes import INT64, DType, Number, number_as
from tensorops.base.layout import packed_strides, slowest_first
from tensorops.base.sizes import round_up
from tensorops.engines.cpu_costs import SMALLEST_THREADED_GEMM, element_seconds
from tensorops.problem.problem import Problem, fusable_runs
from tensorops.scalar.formula import Position

# A view's slot says which memory it lies in. Slots from 0 upwards are the call's pointers. PRIVATE is one thread's
# scratch, and SHARED that of all threads. In ABSOLUTE, the offset is an address. Scalar n has slot FIRST_SCALAR - n.
PRIVATE, SHARED, ABSOLUTE, FIRST_SCALAR = -1, -2, -3, -4

_CACHE_LINE = 64
_SHORT_LOOP = 8
_WIDEST_ELEMENT = 256

# Sizes of a BLAS call, in multiply-adds.
_UNTHREADED_VECTOR, _UNTHREADED_GEMM = 2**13, 2**17
"""Up to these sizes, BLAS always runs on one thread."""
_LONG_GEMM = 2**29
"""From this size on, BLAS's threads are a gain even on a busy machine."""

_CALL_SECONDS = 3e-6


class View(NamedTuple):
    """Part of a tensor or buffer. It has an axis for every mode, of extent 1 for those that it lacks."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    offset: int = 0

    @property
    def modes(self) -> list[int]:
        """The modes that the view spans, from slowest to fastest."""
        return [mode for mode in slowest_first(self.strides) if self.shape[mode] > 1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def live_strides(self) -> tuple[int, ...]:
        """The strides, with 0 along the axes of extent 1."""
        return tuple(stride if extent > 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True))

    def grouped(self, groups: Iterable[Sequence[int]]) -> "View":
        """Return a view with one axis for each group of modes. The modes of a group must be fusable in this view."""
        long = [[mode for mode in group if self.shape[mode] > 1] for group in groups]
        shape = tuple(math.prod(self.shape[mode] for mode in group) for group in long)
        return self._replace(shape=shape, strides=tuple(self.strides[group[-1]] if group else 0 for group in long))


class Instruction(NamedTuple):
    function: Callable[..., object]
    views: tuple[View, ...]


class Gemms(NamedTuple):
    """The BLAS calls of one tile, which are all alike."""

    calls: int = 0
    multiply_adds: int = 0
    """The real multiply-adds of one call."""
    is_vector: bool = False
    seconds: float = 0.0

    @property
    def are_worth_threads(self) -> bool:
        return self.multiply_adds >= SMALLEST_THREADED_GEMM

    @property
    def may_use_threads(self) -> bool:
        return self.multiply_adds > (_UNTHREADED_VECTOR if self.is_vector else _UNTHREADED_GEMM)


class Script:
    """Collects instructions and lays out their buffers.

    Work on a tensor that is the same for all tiles is shared: it is done once, before the first tile.
    """

    def __init__(self, problem: Problem, block: Sequence[int], tiled: frozenset[int]) -> None:
        self.problem, self.block = problem, tuple(block)
        self.instructions: dict[int, list[Instruction]] = {PRIVATE: [], SHARED: []}
        self.nbytes = {PRIVATE: 0, SHARED: 0}
        self.seconds = {PRIVATE: 0.0, SHARED: 0.0}
        self.gemms = Gemms()
        self._tiled = tiled
        self._constants: list[np.ndarray] = []
        self.nbytes[PRIVATE] += round_up(len(problem.positions) * INT64.itemsize, _CACHE_LINE)

    @property
    def repeats_short_gemms(self) -> bool:
        """Whether the tiles make several BLAS calls that are better off without BLAS's threads."""
        several = self.gemms.calls > 1 or bool(self._tiled)
        return several and self.gemms.may_use_threads and self.gemms.multiply_adds < _LONG_GEMM

    @property
    def uses_blas_threads(self) -> bool:
        """Whether BLAS's own threads will speed up the calls of this script."""
        return self.gemms.are_worth_threads and not self.repeats_short_gemms

    def tensor(self, index: int) -> View:
        access = self.problem.tensors[index]
        shape = tuple(extent if stride else 1 for extent, stride in zip(self.block, access.strides, strict=True))
        return View(index, shape, access.strides, access.dtype)

    def scalar(self, index: int) -> View:
        return self._element(FIRST_SCALAR - index, self.problem.scalar_dtype)

    def constant(self, value: Number, dtype: DType) -> View:
        self._constants.append(number_as(value, dtype))
        return self._element(ABSOLUTE, dtype, self._constants[-1].ctypes.data)

    def origin(self, position: Position) -> View:
        """Return a position's value at the tile's first point. Such values lie at the start of the private scratch."""
        return self._element(PRIVATE, INT64, self.problem.positions.index(position) * INT64.itemsize)

    def _element(self, slot: int, dtype: DType, offset: int = 0) -> View:
        return View(slot, (1,) * len(self.block), (0,) * len(self.block), dtype, offset)

    def spread(self, view: View, modes: Sequence[int]) -> View:
        """Broadcast to the whole tile along `modes`."""
        shape = tuple(self.block[mode] if mode in modes else extent for mode, extent in enumerate(view.shape))
        return view._replace(shape=shape, strides=view.live_strides)

    def buffer(self, modes: Sequence[int], dtype: DType, source: View | None = None) -> View:
        """Reserve a packed buffer over `modes`, slowest first. It is shared if all tiles have the same `source`."""
        shared = source is not None and self._is_fixed(source) and bool(self._tiled)
        slot = SHARED if shared else PRIVATE
        shape = tuple(extent if mode in modes else 1 for mode, extent in enumerate(self.block))
        view = View(slot, shape, packed_strides(shape, dtype.itemsize, modes), dtype, self.nbytes[slot])
        self.nbytes[slot] += round_up(view.size * dtype.itemsize, _CACHE_LINE)
        return view

    def _is_fixed(self, view: View) -> bool:
        return view.slot != PRIVATE and not any(view.strides[mode] for mode in self._tiled)

    def emit(self, function: Callable[..., object], views: Sequence[View], seconds: float) -> None:
        """Add `function(*views)`, whose last view is the one written."""
        phase = SHARED if views[-1].slot == SHARED else PRIVATE
        self.instructions[phase].append(Instruction(function, tuple(views)))
        self.seconds[phase] += _CALL_SECONDS + seconds

    def apply(self, function: Callable[..., object], arguments: Sequence[View], out: View) -> None:
        """Add an elementwise function. NumPy is slow on a short inner loop, so a longer axis is moved innermost."""
        views = [*arguments, out]
        runs = fusable_runs(out.modes, out.shape, [view.live_strides for view in views])
        views = [view.grouped(runs) for view in views]
        shape = views[-1].shape
        if isinstance(function, np.ufunc):
            if shape and shape[-1] < _SHORT_LOOP:
                longest = max(range(len(shape)), key=lambda axis: (min(shape[axis], 8 * _SHORT_LOOP), axis))
                order = [[axis] for axis in range(len(shape)) if axis != longest] + [[longest]]
                views = [view.grouped(order) for view in views]
            function = partial(_call_in_order, function)
        self.emit(function, views, loop_seconds(views, len(shape) - 1))

    def copy(self, source: View, target: View) -> None:
        if source == target:
            return
        if source.dtype.kind == "c" and target.dtype.kind not in "cb":
            source = source._replace(dtype=np.empty(0, source.dtype).real.dtype)
        runs = fusable_runs(target.modes, target.shape, [source.live_strides, target.strides])
        source, target = source.grouped(runs), target.grouped(runs)
        size = source.dtype.itemsize
        contiguous = source.dtype == target.dtype and len(runs) > 1 and source.strides[-1] == target.strides[-1] == size
        if contiguous and (width := size * target.shape[-1]) <= _WIDEST_ELEMENT:
            # A short run that is contiguous in both is copied as one wide element, which saves NumPy a loop.
            wide = np.dtype(np.complex128 if width == 16 else (np.void, width))
            source, target = (View(v.slot, v.shape[:-1], v.strides[:-1], wide, v.offset) for v in (source, target))
        if len(target.shape) > 1 and target.shape[-1] <= _SHORT_LOOP // 2 and target.size > 512:
            for position in range(target.shape[-1]):
                self.copy(_peeled(source, position), _peeled(target, position))
        else:
            self.emit(_copy, [source, target], loop_seconds([source, target], len(target.shape) - 1))


def _peeled(view: View, position: int) -> View:
    return View(view.slot, view.shape[:-1], view.strides[:-1], view.dtype, view.offset + position * view.strides[-1])


def _call_in_order(function: np.ufunc, *arrays: np.ndarray) -> None:
    function(*arrays[:-1], out=arrays[-1], order="C")


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    np.copyto(target, source, casting="unsafe")


def loop_seconds(views: Sequence[View], inner: int) -> float:
    """Estimate a NumPy loop over `views`, with axis `inner` innermost."""
    shape: list[int] = [max(extents) for extents in zip(*(view.shape for view in views), strict=True)]
    if not shape:
        return 0.0
    strided = any(view.shape[inner] > 1 and view.strides[inner] not in (0, view.dtype.itemsize) for view in views)
    return math.prod(shape) * element_seconds(shape[inner], max(view.dtype.itemsize for view in views), strided)
