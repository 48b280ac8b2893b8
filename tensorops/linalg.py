"""Decompositions of a tensor that is seen as a batch of matrices, on LAPACK or cuSOLVER.

Integers become float64, and half types are decomposed in float32 and rounded back. Every function waits for the
stream, to check for failures.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Real
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from tensorops.api.library_context import ArrayView, LibraryContext, input_view, library_context, output_view
from tensorops.api.signatures import Array, Operand, Result, Stream
from tensorops.base import dtypes
from tensorops.base.choices import NamedChoice
from tensorops.base.dtypes import FLOAT16, FLOAT64, DType
from tensorops.base.errors import DecompositionError, InvalidTypeError, InvalidValueError, concerning
from tensorops.base.forking import delaying_forks
from tensorops.ir.notation import Term, split_explicit
from tensorops.runtime.device import import_gpu_module

__all__ = ["eigh", "inv", "qr", "svd"]

_NOT_FINITE = "holds a NaN or an infinity"
_HALF_OVERFLOW = 65520
"""Results are computed in float32, and from here on they round to infinity in float16."""
_HEADROOM = 2**16
"""Elements this far below the root of the largest number have squares whose sum does not overflow."""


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
    with _matrices(arguments, _two_factors, 2, out, 3, stream) as matrices:
        _check_truncation(max_extent, cutoff)
        xp, (batch, rows, columns, new), (u_term, v_term) = matrices.xp, matrices.modes, matrices.outputs
        if not matrices.finite.all():
            matrices.fail(int(matrices.finite.argmin()), _NOT_FINITE)
        scale = matrices.scale_down()
        u, s, v = matrices.apply(lambda stack: xp.linalg.svd(stack, full_matrices=False), "did not converge")
        u, s, v = matrices.nan_unless(matrices.finite, u, s * scale, v)
        kept = s.shape[-1]
        if cutoff is not None and s.size:
            kept = max(1, int((s > float(cutoff) * s[..., :1]).sum(axis=-1).max()))
        kept = kept if max_extent is None else min(kept, int(max_extent))
        return matrices.deliver(
            kept,
            u=(u[..., :kept], rows + new, u_term),
            s=(s[..., :kept], new, batch + new),
            v=(v[..., :kept, :], new + columns, v_term),
        )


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
    with _matrices(arguments, _two_factors, 2, out, 2, stream) as matrices:
        (_, rows, columns, new), (q_term, r_term) = matrices.modes, matrices.outputs
        matrices.clear_non_finite()
        q, r = matrices.nan_unless(matrices.finite, *matrices.apply(matrices.xp.linalg.qr, "has no QR decomposition"))
        return matrices.deliver(q.shape[-1], q=(q, rows + new, q_term), r=(r, new + columns, r_term))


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
    with _matrices(arguments, _eigenpairs, 2, out, 2, stream) as matrices:
        xp, lower = matrices.xp, _Triangle.parse(part, "part") is _Triangle.LOWER
        matrices.check_square()
        (_, rows, _, new), (w_term, v_term) = matrices.modes, matrices.outputs
        if not matrices.finite.all():
            matrices.take(xp.tril(matrices.stack) if lower else xp.triu(matrices.stack))
            matrices.clear_non_finite()
        scale = matrices.scale_down(xp.tril if lower else xp.triu)
        w, v = matrices.apply(lambda stack: xp.linalg.eigh(stack, "L" if lower else "U"), "did not converge")
        w, v = matrices.nan_unless(matrices.finite, w * scale, v)
        return matrices.deliver(w.shape[-1], w=(w, new, w_term), v=(v, rows + new, v_term))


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
    with _matrices(arguments, _inverse, 1, None if out is None else (out,), 1, stream) as matrices:
        matrices.check_square()
        matrices.clear_non_finite()
        inverse = matrices.apply(matrices.xp.linalg.inv, "is singular")
        # Dividing by a pivot that has overflowed leaves a row or a column of zeros, which no inverse has.
        is_full = (inverse.any(axis=-1) & inverse.any(axis=-2)).all(axis=-1)
        (inverse,) = matrices.nan_unless(matrices.finite & is_full, inverse)
        (_, rows, columns, _), (term,) = matrices.modes, matrices.outputs
        return matrices.deliver(0, result=(inverse, columns + rows, term))[0]


def _checked(xp: Any) -> Any:
    """CuPy reads cuSOLVER's verdict only on request. NumPy always checks, but its LAPACK's threads can hang a fork."""
    return delaying_forks() if xp is np else import_gpu_module("cupyx").errstate(linalg="raise")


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


def _eigenpairs(term: Term, outputs: Sequence[Term]) -> _Modes:
    modes = _split(term, outputs[::-1])
    for label in modes.columns:
        if label in outputs[0]:
            raise InvalidValueError(f"mode {label!r} of the eigenvalues is not in the vectors; write 'bij->bx,bix'")
    return modes


def _inverse(term: Term, outputs: Sequence[Term]) -> _Modes:
    (output,) = outputs
    batch = tuple(label for label, other in zip(term, output, strict=False) if label == other)
    before, after = (tuple(label for label in labels if label not in batch) for labels in (term, output))
    for count in range(1, len(before)):
        if after == before[count:] + before[:count]:
            return _Modes(batch, before[:count], before[count:])
    raise InvalidValueError(
        "in the result, the rows and the columns must trade places while batch modes stay in theirs, as in 'bij->bji'"
    )


@contextmanager
def _matrices(
    arguments: tuple[Any, ...],
    sort_modes: Callable[[Term, Sequence[Term]], _Modes],
    term_count: int,
    out: Any,
    result_count: int,
    stream: Any,
) -> Iterator[_Matrices]:
    call = split_explicit(arguments, operand_count=1, result_count=term_count)
    with concerning(call.text):
        data = input_view(call.operands[0], 0)
        (term,), outputs, extents = call.labelled([data.shape])
        modes = sort_modes(term, outputs)
        if out is not None and not (isinstance(out, tuple | list) and len(out) == result_count):
            raise InvalidTypeError(f"out must be a tuple of {result_count} arrays")
        outs = [output_view(one, f"out[{n}]" if result_count > 1 else "out") for n, one in enumerate(out or ())]
        with library_context([data], [], outs, stream) as context:
            yield _Matrices(context, data, term, outputs, extents, modes)


class _Matrices:
    def __init__(
        self,
        context: LibraryContext,
        data: ArrayView,
        term: Term,
        outputs: Sequence[Term],
        extents: Mapping[Hashable, int],
        modes: _Modes,
    ) -> None:
        self._context, self._extents, self.xp, self.outputs, self.modes = context, extents, context.xp, outputs, modes
        self._dtype: DType = data.dtype if dtypes.is_inexact(data.dtype) else FLOAT64
        if (working := dtypes.arithmetic(self._dtype)) not in dtypes.BLAS_TYPES:
            raise InvalidTypeError(f"there are no decompositions in {working}")
        ordered = context.read(data, working).transpose([term.index(label) for group in modes[:3] for label in group])
        count, *sides = (math.prod(extents[label] for label in group) for group in modes[:3])
        # For a single matrix, cuSOLVER has faster methods than its batched ones.
        self.take(ordered.reshape(tuple(sides) if count == 1 else (count, *sides)))

    def take(self, stack: Any) -> None:
        """Make `stack` the matrices to decompose, and note which of them are finite."""
        self.stack, self.finite = stack, self.xp.isfinite(stack).all(axis=(-2, -1))

    def clear_non_finite(self) -> None:
        """On a GPU, put an identity in place of a matrix that is not finite, so that it cannot fail the batch."""
        if self._context.on_gpu and not self.finite.all():
            self.stack = self.xp.where(
                self.finite[..., None, None], self.stack, self.xp.eye(*self.stack.shape[-2:], dtype=self.stack.dtype)
            )

    def scale_down(self, part_read: Callable[[Any], Any] = lambda stack: stack) -> Any:
        """Shrink the huge matrices of a batch on a GPU, and return the factor that restores their spectra.

        Batches go to Jacobi methods, whose test for convergence needs a finite sum of squares. LAPACK scales by itself.
        """
        if not (self._context.on_gpu and self.stack.ndim > 2 and self.stack.size):
            return 1
        limit = math.sqrt(np.finfo(self.stack.dtype).max) / _HEADROOM
        scale = self.xp.maximum(part_read(abs(self.stack)).max(axis=(-2, -1)) / limit, 1)
        self.stack = self.stack * (1 / scale)[:, None, None]
        return scale[:, None]

    def nan_unless(self, valid: Any, *results: Any) -> Sequence[Any]:
        """Fill all the results of a matrix with NaN, unless it is `valid` and they are all finite.

        Beside a NaN or an overflow, the libraries return numbers that look right and are not.
        """
        for result in results:
            is_finite = self.xp.isfinite(result) & (self._dtype != FLOAT16 or abs(result) < _HALF_OVERFLOW)
            valid = valid & is_finite.all(axis=tuple(range(valid.ndim, result.ndim)))
        return results if valid.all() else [self._where(valid, result, math.nan) for result in results]

    def _where(self, kept: Any, stack: Any, other: float) -> Any:
        """`kept` has one truth value for each matrix."""
        return self.xp.where(kept.reshape(kept.shape + (1,) * (stack.ndim - kept.ndim)), stack, stack.dtype.type(other))

    def check_square(self) -> None:
        rows, columns = self.stack.shape[-2:]
        if rows != columns:
            raise InvalidValueError(
                f"the matrix must be square, but its rows {list(self.modes.rows)} number {rows} "
                f"and its columns {list(self.modes.columns)} {columns}"
            )

    def apply(self, function: Callable[[Any], Any], complaint: str) -> Any:
        """The libraries do not say which matrix failed, so that is found by halving."""
        with suppress(np.linalg.LinAlgError), _checked(self.xp):
            return function(self.stack)
        low, high = 0, math.prod(self.stack.shape[:-2])
        while (middle := (low + high) // 2) > low:
            try:
                with _checked(self.xp):
                    function(self.stack[low:middle])
                low = middle
            except np.linalg.LinAlgError:
                high = middle
        self.fail(low, complaint if self.finite.reshape(-1)[low] else _NOT_FINITE)

    def fail(self, number: int, complaint: str) -> NoReturn:
        batch = self.modes.batch
        at = tuple(map(int, np.unravel_index(number, [self._extents[label] for label in batch]))) if batch else ()
        raise DecompositionError(f"the matrix {f'at batch element {at} ' if batch else ''}{complaint}")

    def deliver(self, new_extent: int, **results: tuple[Any, Term, Term]) -> tuple[Any, ...]:
        """Each result is given with the modes that follow its batch axis, and the modes that it should have."""
        unfolded = {}
        for name, (array, own, wanted) in results.items():
            labels = self.modes.batch + own
            tensor = array.reshape(tuple(self._extents.get(label, new_extent) for label in labels))
            dtype = self._dtype if array.dtype.kind == "c" else dtypes.real_part(self._dtype)
            unfolded[name] = (tensor.transpose([labels.index(label) for label in wanted]), dtype)
        return self._context.deliver(unfolded)
