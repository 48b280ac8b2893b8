"""Generic decisions on the CPU. Each step is one NumPy call on views that a reshape and a transposition make."""

import contextvars
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from operator import methodcaller
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np
from numpy import einsum  # Bound now, because programs replace numpy.einsum with ours.

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.forking import delaying_forks
from tensorops.engines.cpu_costs import LONGEST_PLAIN_SUM, SMALLEST_THREADED_GEMM, element_seconds, gemm_seconds
from tensorops.engines.decision import DeclinedError, Request
from tensorops.engines.generic.offers import Binder, Offer
from tensorops.problem.generic import GenericProblem, GenericTensor, MatrixRuns, Sizes, as_matrices
from tensorops.runtime.arrays import host_view
from tensorops.runtime.executable import Launch, Scalars, scalar_array

_MOST_AXES = 30
"""NumPy's iterators take no more."""
_EINSUM_SLOWDOWN, _PART_SECONDS = 1.6, 12e-6
_LONGEST_VECTOR_SUM = 2**15
_SHORTEST_PART, _CACHED_ELEMENTS = 256, 2**15
_FEWEST_COPIED_WITH_CARE, _WIDEST_ELEMENT, _LONGEST_PEELED = 2048, 256, 8

with np.errstate(all="ignore"):
    _WITHOUT_WARNINGS = contextvars.copy_context()
"""NumPy keeps its error state in a context variable. Entering a copy of this costs a tenth of entering `errstate`."""


class CpuEngine:
    call_seconds = 2e-6

    def __init__(self, request: Request) -> None:
        self._host: Any = request.device

    def working_dtype(self, dtype: DType) -> DType:
        return dtypes.arithmetic(dtype)

    def withdraw_unready(self, offers: Sequence[Offer], awaited: list[Future[bytes]]) -> bool:
        return False

    def offers(self, problem: GenericProblem, sizes: Sizes) -> list[Offer]:
        (kept, summed), factors, dtype = problem.runs(), problem.factors, dtypes.arithmetic(problem.dtype)
        if len(kept) + len(summed) > _MOST_AXES:
            return []
        if len(factors) == 1 and not summed:
            return [self._loop("copy", problem, kept, summed, sizes)]
        for tensor in (*factors, problem.output):
            if tensor.dtype != dtype or tensor.conjugated or problem.addend:
                return []
        if not summed or len(factors) == 1:
            return [self._loop("sum" if summed else "multiply", problem, kept, summed, sizes)]
        offers = []
        if dtype in dtypes.BLAS_TYPES and factors[0].is_nested and factors[1].is_nested:
            matrices = as_matrices(problem, kept, summed, sizes)
            if not matrices.outer and sizes[_plain_sum(problem, matrices)] <= LONGEST_PLAIN_SUM:
                m, n, k = sizes[matrices.rows], sizes[matrices.columns], sizes[matrices.inner]
                rate = self._host.rates.matrix_flops[dtype]
                seconds = gemm_seconds(
                    m, n, k, dtype, rate / (1 if m * n * k >= SMALLEST_THREADED_GEMM else self._host.threads)
                )
                # BLAS takes a vector of any stride, but then uses only a part of each cache line.
                for factor, side in zip(factors, matrices, strict=False):
                    if not (side or factor.order.endswith(matrices.inner)):
                        seconds += k * 3e-9
                seconds *= sizes[problem.output.modes] / (m * n)
                offers.append(Offer(problem, "matmul", matrices, seconds, self.call_seconds))
                if not matrices.batch:
                    return offers
        return [*offers, self._loop("einsum", problem, kept, summed, sizes)]

    def _loop(self, family: str, problem: GenericProblem, kept: list[str], summed: list[str], sizes: Sizes) -> Offer:
        """NumPy runs along the fastest mode of the output if it can, and otherwise along that of its first input."""
        tensors, inner = problem.tensors, kept[-1] if kept else ""
        if summed:
            inner = next((run for run in summed if any(x.modes.endswith(run) for x in tensors)), inner or summed[-1])
        strided = any([inner in tensor.modes and not tensor.order.endswith(inner) for tensor in tensors])  # noqa: C419
        points = sizes[problem.output.modes] * sizes["".join(summed)]
        seconds = points * element_seconds(sizes[inner], problem.output.dtype.itemsize, strided)
        if family == "einsum":
            parts = sizes["".join(summed)] // LONGEST_PLAIN_SUM * (problem.output.dtype.kind in "fc")
            seconds = _EINSUM_SLOWDOWN * seconds + parts * _PART_SECONDS
            return Offer(problem, family, (kept, summed), seconds, 2 * self.call_seconds)
        traffic = sum([sizes[tensor.modes] * tensor.dtype.itemsize for tensor in tensors])
        seconds += traffic / self._host.rates.bytes_per_second / 2
        return Offer(problem, family, (kept, summed), seconds, self.call_seconds)

    def link(
        self,
        offers: Sequence[Offer],
        arguments: Sequence[GenericTensor],
        terms: Sequence[str],
        slots: Mapping[int, int],
    ) -> Binder:
        count = len(arguments)
        places = {number: count + slot for number, slot in slots.items()}
        reorderings = [
            (x.number, view) for x, term in zip(arguments, terms, strict=True) if (view := _sorter(x.modes, term))
        ]
        calls, spare = [_call_for(offer, places) for offer in offers], [None] * (1 + max(slots.values(), default=-1))
        return partial(NumpyProgram, _ProgramForm(calls, reorderings, spare, self._host.threads > 1))


def one_einsum(arguments: Sequence[GenericTensor], terms: Sequence[str]) -> Binder:
    """Run a whole product as one `numpy.einsum` on the arguments as they are. Its modes must be letters."""
    function = partial(_einsum, f"{','.join(terms[:-1])}->{terms[-1]}")
    summed = "".join([mode for mode in dict.fromkeys(terms[0] + terms[1]) if mode not in terms[-1]])
    views = [
        _Reshaping(x.number, term if len(term) == len(x.modes) else [mode * (mode in x.modes) for mode in term])
        for x, term in zip(arguments, terms, strict=True)
    ]
    return partial(
        NumpyProgram, _ProgramForm([_NumpyCall(function, views, partial(_then_scaled, function), None, summed)])
    )


def one_matmul(arguments: Sequence[GenericTensor], terms: Sequence[str]) -> Binder | None:
    """Run a product as `numpy.tensordot` would, or return None if its result is not one matrix of packed factors."""
    first, second, output = arguments
    if output.modes[:1] not in first.modes:
        first, second = second, first
    inner = "".join([mode for mode in first.modes if mode in second.modes])
    rows, columns = output.modes[: len(first.modes) - len(inner)], output.modes[len(first.modes) - len(inner) :]
    if (sorted(rows + inner), sorted(inner + columns)) != (sorted(first.modes), sorted(second.modes)):
        return None
    if not inner or output.dtype not in dtypes.BLAS_TYPES or any([x.order != x.modes for x in arguments]):  # noqa: C419
        return None
    views, reorderings = [], []
    for tensor, runs in (first, (rows, inner)), (second, (inner, columns)), (output, (rows, columns)):
        views.append(_Reshaping(tensor.number, runs))
        if reorder := _sorter(
            "".join(runs), terms[tensor.number]
        ):  # Where the order is not memory's, `reshape` copies.
            reorderings.append((tensor.number, reorder))
    function = _matmul_for(rows, columns, output.dtype)
    call = _NumpyCall(function, views, partial(_then_scaled, function), None)
    return partial(NumpyProgram, _ProgramForm([call], reorderings, may_use_threads=True))


def _matmul_for(rows: str, columns: str, dtype: DType) -> Callable[..., object]:
    return np.matmul if (rows and columns) or dtypes.real_part(dtype) != dtypes.FLOAT32 else _matmul_by_halves


def _plain_sum(problem: GenericProblem, matrices: MatrixRuns) -> str:
    """BLAS adds the terms of a strided dot product one by one. Return its modes, if this is one."""
    is_strided = not all(factor.order.endswith(matrices.inner) for factor in problem.factors)
    return matrices.inner if is_strided and not (matrices.rows or matrices.columns) else ""


# From an offer to a NumPy call


class _Reshaping(NamedTuple):
    """How to see a tensor whose axes are in the order of memory: reshape it to the `runs`, and transpose it."""

    place: int
    runs: Sequence[str]
    axes: Sequence[int] | None = None


class _NumpyCall(NamedTuple):
    function: Callable[..., object]
    """It takes the views, of which it writes the last."""
    views: Sequence[_Reshaping]
    scaled: Callable[..., object] | None
    """What runs in its place, with the scalars before the views, if the step takes scalars other than an alpha of 1."""
    temporary: DType | None
    """The dtype of the output, if that is to be allocated."""
    plain_sum: str = ""
    """The modes of a sum that is accurate only if it is short."""


class _ProgramForm(NamedTuple):
    """What the programs of one plan share."""

    calls: Sequence[_NumpyCall]
    reorderings: Sequence[tuple[int, Callable[[np.ndarray], np.ndarray]]] = ()
    spare: Sequence[None] = ()
    """A place for each slot of temporary memory."""
    may_use_threads: bool = False


def _call_for(offer: Offer, places: Mapping[int, int]) -> _NumpyCall:
    problem, tensors, plain_sum = offer.problem, offer.problem.tensors, ""
    dtype = dtypes.arithmetic(problem.dtype)
    function: Callable[..., object]
    if offer.family == "matmul":
        rows, columns, inner, batch, _ = offer.configuration
        wanted = [(*batch, rows, inner), (*batch, inner, columns), (*batch, rows, columns)]
        function, plain_sum = _matmul_for(rows, columns, dtype), _plain_sum(problem, offer.configuration)
    else:
        kept, summed = offer.configuration
        wanted = [[*kept, *summed]] * (len(tensors) - 1) + [kept]
        function = _copy if offer.family == "copy" else _multiply
        if summed:
            labels = ascii_letters[: len(kept) + len(summed)]
            subscripts = f"{','.join([labels] * len(problem.factors))}->{labels[: len(kept)]}"
            if dtype.kind not in "fc":
                function = partial(_einsum, subscripts)
            else:
                function = partial(_sum if offer.family == "sum" else _einsum_by_halves, subscripts)
    takes_scalars, conjugates = problem.takes_scalars, problem.factors[0].conjugated
    scaled = None
    if takes_scalars:
        scaled = partial(_scaled_copy, dtype, conjugates) if offer.family == "copy" else partial(_then_scaled, function)
    if conjugates:
        function = np.conjugate
    views = [_view(places.get(x.number, x.number), x.modes, runs) for x, runs in zip(tensors, wanted, strict=True)]
    temporary = problem.output.dtype if problem.output.number in places else None
    return _NumpyCall(function, views, scaled, temporary, plain_sum)


def _view(place: int, modes: str, wanted: Sequence[str]) -> _Reshaping:
    """A view with an axis for each wanted run. Those that the tensor lacks have extent 1."""
    runs = [run if run in modes else "" for run in wanted]
    starts = [modes.index(run) for run in runs if run]
    if starts == sorted(starts):
        return _Reshaping(place, runs)
    in_memory = sorted(range(len(runs)), key=lambda axis: modes.index(runs[axis]))
    return _Reshaping(place, [runs[axis] for axis in in_memory], [in_memory.index(axis) for axis in range(len(runs))])


def _sorter(modes: str, term: str) -> Callable[[np.ndarray], np.ndarray] | None:
    """What takes an argument's diagonals and puts its axes in the order of `modes`, or None if it is ready."""
    if modes in (term, "".join([mode for mode in term if mode in modes])):
        return None
    axes = [[axis for axis, own in enumerate(term) if own == mode] for mode in modes]
    if any(len(repeats) > 1 for repeats in axes):
        return partial(_diagonal, axes)
    unit_axes = [axis for axis, mode in enumerate(term) if mode not in modes]
    return methodcaller("transpose", [axis for (axis,) in axes] + unit_axes)


# The NumPy calls


def _diagonal(axes: Sequence[Sequence[int]], x: np.ndarray) -> np.ndarray:
    strides = [sum([x.strides[axis] for axis in repeats]) for repeats in axes]
    return host_view(x.ctypes.data, [x.shape[repeats[0]] for repeats in axes], strides, x.dtype)


def _copy(x: np.ndarray, out: np.ndarray, passes: int = _LONGEST_PEELED) -> None:
    """NumPy is slow if the last axis is short. So that becomes one wide element, or is looped over here."""
    if out.size < _FEWEST_COPIED_WITH_CARE or out.ndim < 2 or x.shape != out.shape:
        out[...] = x
        return
    extent, size = out.shape[-1], out.itemsize
    if x.dtype == out.dtype and x.strides[-1] == out.strides[-1] == size and extent * size <= _WIDEST_ELEMENT:
        wide = np.dtype(np.complex128 if extent * size == 16 else (np.void, extent * size))
        _copy(x.view(wide)[..., 0], out.view(wide)[..., 0], passes)
    elif extent <= min(passes, _LONGEST_PEELED // 2):
        for index in range(extent):
            _copy(x[..., index], out[..., index], passes // extent)
    else:
        out[...] = x


def _multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """NumPy is slow if the last axis is short, so the longest takes its place, in parts that stay in the cache."""
    if out.size < _FEWEST_COPIED_WITH_CARE or out.shape[-1] >= _LONGEST_PEELED:
        np.multiply(a, b, out)
        return
    longest = out.shape.index(extent := max(out.shape))
    length = max(_SHORTEST_PART, _CACHED_ELEMENTS * extent // out.size)
    arrays = [x.swapaxes(longest, -1) for x in (a, b, out)]
    for start in range(0, extent, length):
        np.multiply(*[x[..., start : start + length] if x.shape[-1] > 1 else x for x in arrays], order="C")


def _einsum(subscripts: str, *arrays: np.ndarray) -> None:
    einsum(subscripts, *arrays[:-1], out=arrays[-1])


def _einsum_by_halves(subscripts: str, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """`einsum` adds its terms one by one, so a long sum is halved until that is accurate. Summed axes come last."""
    summed = a.shape[out.ndim :]
    if math.prod(summed) <= LONGEST_PLAIN_SUM:
        einsum(subscripts, a, b, out=out)
        return
    axis = next(axis for axis, extent in enumerate(summed) if extent > 1)
    before, middle, rest = (slice(None),) * (out.ndim + axis), summed[axis] // 2, np.empty_like(out)
    for half, total in (((*before, slice(middle)), out), ((*before, slice(middle, None)), rest)):
        _einsum_by_halves(subscripts, a[half], b[half], total)
    out += rest


def _matmul_by_halves(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """With a vector, BLAS keeps only a few running totals, so single precision loses digits on a very long sum."""
    if a.shape[-1] <= _LONGEST_VECTOR_SUM:
        np.matmul(a, b, out)
        return
    middle, rest = a.shape[-1] // 2, np.empty_like(out)
    _matmul_by_halves(a[..., :middle], b[..., :middle, :], out)
    _matmul_by_halves(a[..., middle:], b[..., middle:, :], rest)
    out += rest


def _sum(subscripts: str, x: np.ndarray, out: np.ndarray) -> None:
    """NumPy adds pairwise only along the fastest axis. A long sum along others needs a wider total."""
    if x.size <= LONGEST_PLAIN_SUM * out.size:
        einsum(subscripts, x, out=out)
        return
    axes = tuple(range(out.ndim, x.ndim))
    in_turn = math.prod([x.shape[axis] for axis in axes if x.strides[axis] != x.itemsize])
    wide = dtypes.promote([x.dtype, dtypes.FLOAT64]) if in_turn > LONGEST_PLAIN_SUM else x.dtype
    out[...] = np.add.reduce(x, axes, wide)


def _then_scaled(function: Callable[..., object], scalars: Scalars, *arrays: np.ndarray) -> None:
    function(*arrays)
    np.multiply(arrays[-1], scalar_array(scalars, arrays[-1].dtype)[0], arrays[-1])


def _scaled_copy(dtype: DType, conjugates: bool, scalars: Scalars, x: Any, *others: np.ndarray) -> None:
    """out = alpha * x + beta * c. The `others` are `out`, or c and `out`, which may be the same."""

    def scaled(term: Any, position: int) -> Any:
        term = term.astype(dtype, copy=False)
        return term if scalars[position] == 1 else term * scalar_array(scalars, dtype)[position]

    x, out = x.conj() if conjugates else x, others[-1]
    if len(others) > 1:
        np.add(scaled(x, 0), scaled(others[0], 1), out, casting="unsafe")
    else:
        out[...] = scaled(x, 0)


class NumpyProgram:
    """A generic plan's calls at one call's extents. NumPy allocates the temporary arrays."""

    __slots__ = ("_calls", "_form", "_layouts")
    workspace_bytes = 0

    def __init__(self, form: _ProgramForm, sizes: Sizes, slot_bytes: Sequence[int]) -> None:
        self._form, self._layouts, self._calls, size_of = form, sizes.layouts, [], sizes.__getitem__
        for function, views, scaled, temporary, plain_sum in form.calls:
            if size_of(plain_sum) > LONGEST_PLAIN_SUM:
                raise DeclinedError("the sum is too long for NumPy's own loops")
            shaped = [(place, tuple(map(size_of, runs)), axes) for place, runs, axes in views]
            self._calls.append((function, shaped, scaled, temporary))

    def run(self, arrays: list[Any], scalars: Scalars) -> None:
        """Compute on plain NumPy arrays, which is quicker than to go through their addresses. The list is used up."""
        if self._form.may_use_threads:
            with delaying_forks():  # OpenBLAS hangs if the process forks while its threads are at work.
                _WITHOUT_WARNINGS.copy().run(self._run, arrays, scalars)
        else:
            _WITHOUT_WARNINGS.copy().run(self._run, arrays, scalars)

    def _run(self, memory: list[Any], scalars: Scalars) -> None:
        for place, reorder in self._form.reorderings:
            memory[place] = reorder(memory[place])
        memory += self._form.spare
        for function, views, scaled, temporary in self._calls:
            if temporary is not None:
                place, shape, _ = views[-1]
                memory[place] = np.empty(shape, temporary)
            arguments = []
            for place, shape, axes in views:
                view = memory[place].reshape(shape)
                arguments.append(view if axes is None else view.transpose(axes))
            if scaled is None or scalars == (1,):
                function(*arguments)
            else:
                scaled(scalars, *arguments)

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        views = [host_view(pointer, *layout[:3]) for pointer, layout in zip(pointers, self._layouts, strict=True)]
        return lambda: self.run(views.copy(), scalars)
