"""Decompositions of a tensor that is seen as a batch of matrices, on LAPACK or cuSOLVER.

Integers become float64, and half types are decomposed in float32 and rounded back. Every function waits for the
stream, to check for failures.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from numbers import Real
from operator import itemgetter
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from tensorops.api.library_context import (
    ArrayView,
    LibraryContext,
    input_view,
    library_context,
    output_view,
    transposed,
)
from tensorops.api.signatures import Array, Operand, Result, Stream
from tensorops.base import dtypes, limits
from tensorops.base.choices import NamedChoice
from tensorops.base.dtypes import FLOAT16, FLOAT64, DType
from tensorops.base.errors import DecompositionError, InvalidTypeError, InvalidValueError, concerning
from tensorops.base.forking import delaying_forks
from tensorops.ir.notation import Explicit, Term, split_explicit
from tensorops.runtime.device import import_gpu_module
from tensorops.runtime.recording import Recorder, is_dynamo_tracing

__all__ = ["eigh", "inv", "qr", "svd"]

_NOT_FINITE = "holds a NaN or an infinity"
_HALF_OVERFLOW = 65520
"""Results are computed in float32, and from here on they round to infinity in float16."""
_HEADROOM = 2**16
"""Elements this far below the root of the largest number have squares whose sum does not overflow."""
_FORMS_KEPT = 1024


class _Triangle(NamedChoice):
    LOWER = "lower"
    UPPER = "upper"


def svd(
    *arguments: Operand[Array],
    max_extent: int | None = None,
    cutoff: float | None = None,
    out: Sequence[Result] | None = None,
    stream: Stream = None,
) -> tuple[Result, Result, Result]:
    """Decompose by singular values: `u, s, v = svd("ijk->ikx,xj", a)`, so that `a = einsum("ikx,x,xj", u, s, v)`.

    In a batch, every matrix keeps as many singular values as the one that needs most. A matrix whose decomposition
    overflows gets NaN in every element of its results.

    Parameters
    ----------
    *arguments
        An expression with `->`, and the array `a`. The interleaved form works too, and ends with each result's labels.
        The two results share one new label, here `x`. Their other modes are the rows and the columns of the matrix,
        each joined in the operand's order. A mode in both results is a batch, as in `"bij->bix,bxj"`.
    max_extent
        Keep at most this many singular values, 1 or more.
    cutoff
        Keep only the singular values above this fraction of the largest, but at least one. It is from 0 to 1.
    out
        A tuple of three arrays to write. By default new ones are made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

    Returns
    -------
    u : array
        The left singular vectors, with the modes of the first result.
    s : array
        The singular values in descending order, with the batch modes and then the new mode.
    v : array
        The right singular vectors, conjugated, with the modes of the second result.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a matrix holds a NaN or an infinity, or does not converge. The message names the batch element.
    ValueError
        If the expression does not match the array, or `max_extent` or `cutoff` is out of range.

    Examples
    --------
    >>> u, s, v = to.linalg.svd("ij->ix,xj", np.diag([1.0, 3.0, 2.0]), max_extent=2)
    >>> s.tolist(), u.shape, v.shape
    ([3.0, 2.0], (3, 2), (2, 3))
    """
    if is_dynamo_tracing():
        return Recorder.whole_call(
            "linalg.svd", *arguments, max_extent=max_extent, cutoff=cutoff, out=out, stream=stream
        )

    def decompose(matrices: _Matrices) -> tuple[Any, ...]:
        _check_truncation(max_extent, cutoff)
        if matrices.finite is not True:
            matrices.fail(int(matrices.finite.argmin()), _NOT_FINITE)
        scale = matrices.scale_down()
        u, s, v = matrices.apply(matrices.xp.linalg.svd, "did not converge", full_matrices=False)
        u, s, v = matrices.nan_unless(True, u, s if scale is None else s * scale, v)
        kept = s.shape[-1]
        if cutoff is not None and 0 not in s.shape:
            kept = max(1, matrices.context.as_integer(_count_above(s, float(cutoff), matrices.xp)))
        kept = kept if max_extent is None else min(kept, int(max_extent))
        if kept < s.shape[-1]:
            u, s, v = u[..., :kept], s[..., :kept], v[..., :kept, :]
        return matrices.deliver(kept, u, s, v)

    return _run(decompose, arguments, _singular_triplets, 2, out, stream)


def qr(*arguments: Operand[Array], out: Sequence[Result] | None = None, stream: Stream = None) -> tuple[Result, Result]:
    """Decompose as `q, r = qr("ijk->ikx,xj", a)`, so that `a = einsum("ikx,xj", q, r)`.

    A matrix that holds a NaN or an infinity, or whose decomposition overflows, gets NaN in every element of its
    results. The rest of its batch is not affected.

    Parameters
    ----------
    *arguments
        An expression with `->`, and the array `a`. The interleaved form works too, and ends with each result's labels.
        The two results share one new label, here `x`. Their other modes are the rows and the columns of the matrix,
        each joined in the operand's order. A mode in both results is a batch, as in `"bij->bix,bxj"`.
    out
        A tuple of two arrays to write. By default new ones are made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

    Returns
    -------
    q : array
        An isometry, with the modes of the first result.
    r : array
        An upper triangular matrix, with the modes of the second result.

    Raises
    ------
    numpy.linalg.LinAlgError
        If LAPACK or cuSOLVER reports a failure. The message names the batch element.
    ValueError
        If the expression does not match the array.

    Examples
    --------
    >>> a = np.arange(6.0).reshape(3, 2)
    >>> q, r = to.linalg.qr("ij->ix,xj", a)
    >>> np.allclose(q @ r, a)
    True
    """
    if is_dynamo_tracing():
        return Recorder.whole_call("linalg.qr", *arguments, out=out, stream=stream)

    def decompose(matrices: _Matrices) -> tuple[Any, ...]:
        matrices.clear_non_finite()
        q, r = matrices.nan_unless(matrices.finite, *matrices.apply(matrices.xp.linalg.qr, "has no QR decomposition"))
        return matrices.deliver(q.shape[-1], q, r)

    return _run(decompose, arguments, _q_and_r, 2, out, stream)


def eigh(
    *arguments: Operand[Array],
    part: Literal["lower", "upper"] = "lower",
    out: Sequence[Result] | None = None,
    stream: Stream = None,
) -> tuple[Result, Result]:
    """Diagonalise a Hermitian matrix: `w, v = eigh("ij->x,ix", a)`, so that `a @ v = v * w`.

    A matrix that holds a NaN or an infinity, or whose decomposition overflows, gets NaN in every element of its
    results. The rest of its batch is not affected. Only the triangle that is read counts.

    Parameters
    ----------
    *arguments
        An expression with `->`, and the array `a`. The interleaved form works too, and ends with each result's labels.
        The two results share one new label, here `x`. The rows of the matrix are the modes that only the vectors have,
        and its columns are those that the results lack. A mode in both results is a batch, as in `"...ij->...x,...ix"`.
    part
        The triangle of the matrix that is read.
    out
        A tuple of two arrays to write. By default new ones are made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

    Returns
    -------
    w : array
        The eigenvalues, in ascending order.
    v : array
        The eigenvectors, one for each index of the new mode.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a matrix does not converge. The message names the batch element.
    ValueError
        If the expression does not match the array, or the matrix is not square.

    Examples
    --------
    >>> w, v = to.linalg.eigh("ij->x,ix", np.array([[2.0, 1.0], [1.0, 2.0]]))
    >>> w.round(6).tolist()
    [1.0, 3.0]
    """
    if is_dynamo_tracing():
        return Recorder.whole_call("linalg.eigh", *arguments, part=part, out=out, stream=stream)

    def decompose(matrices: _Matrices) -> tuple[Any, ...]:
        xp, lower = matrices.xp, _Triangle.parse(part, "part") is _Triangle.LOWER
        matrices.check_square()
        if matrices.context.is_followed:  # The frameworks' derivatives take the whole matrix to be Hermitian.
            outer = xp.tril(matrices.stack, -1) if lower else xp.triu(matrices.stack, 1)
            matrices.take(outer + outer.conj().mT + xp.tril(xp.triu(matrices.stack)).real)
        elif matrices.finite is not True:
            matrices.take(xp.tril(matrices.stack) if lower else xp.triu(matrices.stack))
            matrices.clear_non_finite()
        scale = matrices.scale_down(xp.tril if lower else xp.triu)
        w, v = matrices.apply(lambda stack: xp.linalg.eigh(stack, "L" if lower else "U"), "did not converge")
        w, v = matrices.nan_unless(matrices.finite, w if scale is None else w * scale, v)
        return matrices.deliver(w.shape[-1], w, v)

    return _run(decompose, arguments, _eigenpairs, 2, out, stream)


def inv(*arguments: Operand[Array], out: Result | None = None, stream: Stream = None) -> Result:
    """Invert a matrix: `inv("ij->ji", a)` gives what `numpy.linalg.inv(a)` does.

    A matrix that holds a NaN or an infinity, or whose decomposition overflows, gets NaN in every element of its
    results. The rest of its batch is not affected.

    Parameters
    ----------
    *arguments
        An expression with `->`, and the array `a`. The interleaved form works too, and ends with each result's labels.
        The rows and the columns trade places, and batch modes stay in theirs, as in `"bij->bji"` or `"ijkl->klij"`.
    out
        The array to write, which may overlap an input. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a matrix is singular, which means a pivot of exactly zero. The message names the batch element.
    ValueError
        If the expression does not match the array, or the matrix is not square.

    Examples
    --------
    >>> to.linalg.inv("ij->ji", np.diag([2.0, 4.0])).tolist()
    [[0.5, 0.0], [0.0, 0.25]]
    """
    if is_dynamo_tracing():
        return Recorder.whole_call("linalg.inv", *arguments, out=out, stream=stream)

    def decompose(matrices: _Matrices) -> tuple[Any, ...]:
        matrices.check_square()
        matrices.clear_non_finite()
        inverse, valid = matrices.apply(matrices.xp.linalg.inv, "is singular"), matrices.finite
        if not matrices.context.is_followed and (matrices.on_gpu or np.count_nonzero(inverse) < inverse.size):
            # Dividing by a pivot that has overflowed leaves a row or a column of zeros, which no inverse has.
            valid = (inverse.any(axis=-1) & inverse.any(axis=-2)).all(axis=-1) & valid
        return matrices.deliver(0, *matrices.nan_unless(valid, inverse))

    return _run(decompose, arguments, _inverse, 1, None if out is None else (out,), stream)[0]


def _checked(xp: Any) -> Any:
    """CuPy reads cuSOLVER's verdict only on request. NumPy always checks, but its LAPACK's threads can hang a fork."""
    return delaying_forks() if xp is np else import_gpu_module("cupyx").errstate(linalg="raise")


def _count_above(values: Any, fraction: float, xp: Any) -> Any:
    """The most singular values that one matrix has above this fraction of its largest."""
    if values.ndim == 1:
        return xp.count_nonzero(values > fraction * values[0])
    return (values > fraction * values[:, :1]).sum(axis=-1).max()


def _check_truncation(max_extent: Any, cutoff: Any) -> None:
    if max_extent is not None and not (dtypes.is_integer(max_extent) and int(max_extent) >= 1):
        raise InvalidValueError(f"max_extent={max_extent!r} is not an integer, 1 or more")
    if cutoff is not None and not (isinstance(cutoff, Real) and 0 <= float(cutoff) <= 1):
        raise InvalidValueError(f"cutoff={cutoff!r} is not a fraction of the largest singular value, from 0 to 1")


class _Modes(NamedTuple):
    batch: Term
    rows: Term
    columns: Term
    new: Term = ()


_Sorted = tuple[_Modes, dict[str, tuple[tuple[Term, ...], Term]]]
"""The operand's modes. For each result, the modes in each of its axes after the batch, and those it should have."""
_SortModes = Callable[[Term, Sequence[Term]], _Sorted]


def _split(term: Term, outputs: Sequence[Term]) -> _Modes:
    """The rows are in the first result alone, the columns are not in it, and a batch is in both."""
    first, second = outputs
    new = tuple(label for label in dict.fromkeys(first + second) if label not in term)
    if len(new) != 1 or new[0] not in first or new[0] not in second:
        raise InvalidValueError(f"the two results must share one new label, but the new ones are {list(new)}")
    batch = tuple(label for label in term if label in first and label in second)
    rows = tuple(label for label in term if label in first and label not in second)
    return _Modes(batch, rows, tuple(label for label in term if label not in first), new)


def _two_factors(term: Term, outputs: Sequence[Term]) -> _Modes:
    modes = _split(term, outputs)
    for label in modes.columns:
        if label not in outputs[1]:
            raise InvalidValueError(f"mode {label!r} is in neither result")
    return modes


def _singular_triplets(term: Term, outputs: Sequence[Term]) -> _Sorted:
    batch, rows, columns, new = modes = _two_factors(term, outputs)
    return modes, {"u": ((rows, new), outputs[0]), "s": ((new,), batch + new), "v": ((new, columns), outputs[1])}


def _q_and_r(term: Term, outputs: Sequence[Term]) -> _Sorted:
    _, rows, columns, new = modes = _two_factors(term, outputs)
    return modes, {"q": ((rows, new), outputs[0]), "r": ((new, columns), outputs[1])}


def _eigenpairs(term: Term, outputs: Sequence[Term]) -> _Sorted:
    modes = _split(term, outputs[::-1])
    for label in modes.columns:
        if label in outputs[0]:
            raise InvalidValueError(f"mode {label!r} of the eigenvalues is not in the vectors; write 'bij->bx,bix'")
    return modes, {"w": ((modes.new,), outputs[0]), "v": ((modes.rows, modes.new), outputs[1])}


def _inverse(term: Term, outputs: Sequence[Term]) -> _Sorted:
    (output,) = outputs
    batch = tuple(label for label, other in zip(term, output, strict=False) if label == other)
    before, after = (tuple(label for label in labels if label not in batch) for labels in (term, output))
    for count in range(1, len(before)):
        if after == before[count:] + before[:count]:
            rows, columns = before[:count], before[count:]
            return _Modes(batch, rows, columns), {"result": ((columns, rows), output)}
    raise InvalidValueError(
        "in the result, the rows and the columns must trade places while batch modes stay in theirs, as in 'bij->bji'"
    )


class _Unfolding(NamedTuple):
    """How a result that the library returns becomes the tensor that the expression names."""

    name: str
    shape_from: Callable[[tuple[int, ...]], Any] | None
    """Picks the shape, if that changes, from the extents of the transposed operand and then of the new mode."""
    axes: list[int] | None
    """The transposition that follows, if any."""


class _Form(NamedTuple):
    """All that an expression says about an operand of one rank, whatever its extents."""

    modes: _Modes
    axes: list[int] | None
    """The transposition, if any, that puts the operand's modes in the order of batch, rows and columns."""
    is_folded: bool
    """Whether the operand must then be reshaped."""
    results: list[_Unfolding]


_forms: dict[Hashable, _Form] = {}


def _form_of(call: Explicit, shape: tuple[int, ...], sort_modes: _SortModes) -> _Form:
    """The key has the text as well as the labels, since 1 and 1.0 are equal labels that messages show differently."""
    if form := _forms.get(key := (call[:3], len(shape), sort_modes)):
        limits.ELEMENTS.check(math.prod(filter(None, shape)), "operand 0")
        return form
    (term,), outputs, _ = call.labelled([shape])
    modes, results = sort_modes(term, outputs)
    ordered, unfoldings = modes.batch + modes.rows + modes.columns, []
    for name, (groups, wanted) in results.items():
        labels = sum(groups, modes.batch)
        shape_from = itemgetter(*map((ordered + modes.new).index, labels)) if _is_folded(modes.batch, *groups) else None
        unfoldings.append(_Unfolding(name, shape_from, _transposition(labels, wanted)))
    if len(_forms) >= _FORMS_KEPT:
        _forms.clear()
    form = _forms[key] = _Form(modes, _transposition(term, ordered), _is_folded(*modes[:3]), unfoldings)
    return form


def _is_folded(batch: Term, *groups: Term) -> bool:
    return bool(batch) or any(len(group) != 1 for group in groups)


def _transposition(labels: Term, wanted: Term) -> list[int] | None:
    return None if labels == wanted else [labels.index(label) for label in wanted]


def _run(
    decompose: Callable[[_Matrices], tuple[Any, ...]],
    arguments: tuple[Any, ...],
    sort_modes: _SortModes,
    term_count: int,
    out: Any,
    stream: Any,
) -> tuple[Any, ...]:
    call = split_explicit(arguments, 1, term_count)
    with concerning(call.text):
        data = input_view(call.operands[0], 0)
        form, outs = _form_of(call, data.shape, sort_modes), []
        if out is not None:
            count = len(form.results)
            if not (isinstance(out, tuple | list) and len(out) == count):
                raise InvalidTypeError(f"out must be a tuple of {count} arrays")
            outs = [output_view(one, f"out[{n}]" if count > 1 else "out") for n, one in enumerate(out)]
        with library_context([data], [], outs, stream) as context:
            return decompose((_FollowedMatrices if context.is_followed else _Matrices)(context, data, form))


@lru_cache(maxsize=64)
def _types_for(operand: DType) -> tuple[DType, DType, DType]:
    """The dtype of the results, that of the real ones among them, and the dtype in which they are computed."""
    dtype = operand if dtypes.is_inexact(operand) else FLOAT64
    if (working := dtypes.arithmetic(dtype)) not in dtypes.BLAS_TYPES:
        raise InvalidTypeError(f"there are no decompositions in {working}")
    return dtype, dtypes.real_part(dtype), working


def _all_finite(*arrays: np.ndarray) -> bool:
    """Test whole arrays on the host. For small ones, a search of the bytes is several times quicker than `all`."""
    for array in arrays:  # noqa: SIM110 - a generator would cost as much as the test.
        if 0 in np.isfinite(array).tobytes("A"):
            return False
    return True


class _Matrices:
    """An operand as one matrix or a stack of them."""

    finite: Any
    """True if all the matrices are finite, and otherwise an array with a truth value for each."""

    def __init__(self, context: LibraryContext, data: ArrayView, form: _Form) -> None:
        self.context, self._form, self.xp, self.on_gpu = context, form, context.xp, context.on_gpu
        self._dtype, self._real_dtype, working = _types_for(data.dtype)
        tensor = context.read(data, working)
        if form.axes:
            tensor = transposed(tensor, form.axes) if context.is_followed else tensor.transpose(form.axes)
        self._shape = shape = tensor.shape
        if form.is_folded:
            rows_from = len(form.modes.batch)
            columns_from = rows_from + len(form.modes.rows)
            count = math.prod(shape[:rows_from])
            sides = math.prod(shape[rows_from:columns_from]), math.prod(shape[columns_from:])
            # For a single matrix, cuSOLVER has faster methods than its batched ones.
            tensor = tensor.reshape(sides if count == 1 else (count, *sides))
        self.take(tensor)

    def take(self, stack: Any) -> None:
        """Make `stack` the matrices to decompose, and note which of them are finite."""
        self.stack, self.finite = stack, True
        if self.on_gpu or not _all_finite(stack):
            finite = self.xp.isfinite(stack).all(axis=(-2, -1))
            self.finite = True if finite.all() else finite

    def clear_non_finite(self) -> None:
        """On a GPU, put an identity in place of a matrix that is not finite, so that it cannot fail the batch."""
        if self.on_gpu and self.finite is not True:
            self.stack = self.xp.where(
                self.finite[..., None, None], self.stack, self.xp.eye(*self.stack.shape[-2:], dtype=self.stack.dtype)
            )

    def scale_down(self, part_read: Callable[[Any], Any] = lambda stack: stack) -> Any:
        """Shrink the huge matrices of a batch on a GPU, and return the factor that restores their spectra, or None.

        Batches go to Jacobi methods, whose test for convergence needs a finite sum of squares. LAPACK scales by itself.
        """
        if not (self.on_gpu and self.stack.ndim > 2 and self.stack.size):
            return None
        limit = math.sqrt(np.finfo(self.stack.dtype).max) / _HEADROOM
        scale = self.xp.maximum(part_read(abs(self.stack)).max(axis=(-2, -1)) / limit, 1)
        self.stack = self.stack * (1 / scale)[:, None, None]
        return scale[:, None]

    def nan_unless(self, valid: Any, *results: Any) -> Sequence[Any]:
        """Fill all the results of a matrix with NaN, unless it is `valid` and they are all finite.

        Beside a NaN or an overflow, the libraries return numbers that look right and are not. `valid` is True, or has
        a truth value for each matrix.
        """
        is_half = self._dtype == FLOAT16
        if valid is True and not (self.on_gpu or is_half) and _all_finite(*results):
            return results
        for result in results:
            is_finite = self.xp.isfinite(result) & (not is_half or abs(result) < _HALF_OVERFLOW)
            valid = is_finite.all(axis=tuple(range(self.stack.ndim - 2, result.ndim))) & valid
        return results if valid.all() else [self._where(valid, result, math.nan) for result in results]

    def _where(self, kept: Any, stack: Any, other: float) -> Any:
        """`kept` has one truth value for each matrix."""
        return self.xp.where(kept.reshape(kept.shape + (1,) * (stack.ndim - kept.ndim)), stack, stack.dtype.type(other))

    def check_square(self) -> None:
        rows, columns = self.stack.shape[-2:]
        if rows != columns:
            raise InvalidValueError(
                f"the matrix must be square, but its rows {list(self._form.modes.rows)} number {rows} "
                f"and its columns {list(self._form.modes.columns)} {columns}"
            )

    def apply(self, function: Callable[..., Any], complaint: str, **keywords: Any) -> Any:
        """The libraries do not say which matrix failed, so that is found by halving."""
        try:
            with _checked(self.xp):
                return function(self.stack, **keywords)
        except np.linalg.LinAlgError:
            low, high = 0, math.prod(self.stack.shape[:-2])
        while (middle := (low + high) // 2) > low:
            try:
                with _checked(self.xp):
                    function(self.stack[low:middle], **keywords)
                low = middle
            except np.linalg.LinAlgError:
                high = middle
        self.fail(low, complaint if self.finite is True or self.finite.reshape(-1)[low] else _NOT_FINITE)

    def fail(self, number: int, complaint: str) -> NoReturn:
        batch = self._shape[: len(self._form.modes.batch)]
        at = tuple(map(int, np.unravel_index(number, batch))) if batch else ()
        raise DecompositionError(f"the matrix {f'at batch element {at} ' if batch else ''}{complaint}")

    def deliver(self, new_extent: int, *results: Any) -> tuple[Any, ...]:
        """Give each result the modes that it should have, and return the caller's kind of array."""
        extents, unfolded = (*self._shape, new_extent), {}
        for position, (name, shape_from, axes) in enumerate(self._form.results):
            tensor = results[position].reshape(shape_from(extents)) if shape_from else results[position]
            dtype = self._dtype if self._dtype is self._real_dtype or self.xp.iscomplexobj(tensor) else self._real_dtype
            unfolded[name] = (transposed(tensor, axes) if axes else tensor, dtype)
        return self.context.deliver(unfolded)


class _FollowedMatrices(_Matrices):
    """Their values may not be known yet, so the framework's own rules hold for those that are not finite."""

    def take(self, stack: Any) -> None:
        self.stack, self.finite = stack, True

    def nan_unless(self, valid: Any, *results: Any) -> Sequence[Any]:
        return results

    def apply(self, function: Callable[..., Any], complaint: str, **keywords: Any) -> Any:
        try:
            return function(self.stack, **keywords)
        except getattr(self.xp.linalg, "LinAlgError", ()) as error:
            raise DecompositionError(f"a matrix {complaint}, or {_NOT_FINITE}") from error
