"""Decompositions of a tensor that is seen as a batch of matrices, on LAPACK or cuSOLVER.

Integers become float64, and half types are decomposed in float32 and rounded back. Every function waits for the
stream, to check for failures. `svd`, `qr` and `eigh` also take a `BlockTensor`: each connected group of its blocks is
one matrix, and becomes a section of the new mode.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any, Literal, overload

import numpy as np

from tensorops.api.block_tensor import BlockTensor
from tensorops.api.library_context import input_view, library_context, output_view
from tensorops.api.signatures import Array, Operand, Result, Stream
from tensorops.base.choices import NamedChoice
from tensorops.base.errors import InvalidTypeError, concerning
from tensorops.ir.notation import split_explicit
from tensorops.linalg import forms
from tensorops.linalg.blocks import BlockOperand
from tensorops.linalg.dense import DenseOperand
from tensorops.linalg.truncation import Truncation
from tensorops.runtime.recording import FrameworkHooks, is_dynamo_tracing

__all__ = ["eigh", "inv", "qr", "svd"]


class _Triangle(NamedChoice):
    LOWER = "lower"
    UPPER = "upper"


@overload
def svd(
    *arguments: Operand[Array],
    max_extent: int | None = None,
    cutoff: float | None = None,
    max_discarded: float | None = None,
    absorb: Literal["left", "right", "both"] | None = None,
    return_discarded: Literal[False] = False,
    out: Sequence[Result] | None = None,
    stream: Stream = None,
) -> tuple[Result, Result, Result]: ...
@overload
def svd(
    *arguments: Operand[Array],
    max_extent: int | None = None,
    cutoff: float | None = None,
    max_discarded: float | None = None,
    absorb: Literal["left", "right", "both"] | None = None,
    return_discarded: Literal[True],
    out: Sequence[Result] | None = None,
    stream: Stream = None,
) -> tuple[Result, Result, Result, Result]: ...
@overload
def svd(
    *arguments: Operand[Array],
    max_extent: int | None = None,
    cutoff: float | None = None,
    max_discarded: float | None = None,
    absorb: Literal["left", "right", "both"] | None = None,
    return_discarded: bool,
    out: Sequence[Result] | None = None,
    stream: Stream = None,
) -> tuple[Result, ...]: ...
def svd(
    *arguments: Operand[Array],
    max_extent: int | None = None,
    cutoff: float | None = None,
    max_discarded: float | None = None,
    absorb: Literal["left", "right", "both"] | None = None,
    return_discarded: bool = False,
    out: Sequence[Result] | None = None,
    stream: Stream = None,
) -> tuple[Any, ...]:
    """Decompose by singular values: `u, s, v = svd("ijk->ikx,xj", a)`, so that `a = einsum("ikx,x,xj", u, s, v)`.

    A value is kept only if `max_extent`, `cutoff` and `max_discarded` all keep it. In a batch, every matrix keeps as
    many as the one that needs most. A matrix whose decomposition overflows gets NaN in every element of its results.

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
    max_discarded
        Drop the most values whose squares sum to at most this share of the total, from 0 to 1, but keep at least one.
    absorb
        Multiply the kept values into `u` (`"left"`), into `v` (`"right"`), or their square roots into `"both"`.
        `s` is still returned.
    return_discarded
        Whether to return `discarded` too.
    out
        A tuple with an array to write for each result. By default new ones are made.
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
    discarded : array
        Only with `return_discarded`: the dropped values' share of the sum of squares, with the batch modes.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a matrix holds a NaN or an infinity, or does not converge. The message names the batch element.
    ValueError
        If the expression does not match the array, or a keyword is out of range.

    Examples
    --------
    >>> u, s, v = to.linalg.svd("ij->ix,xj", np.diag([1.0, 3.0, 2.0]), max_extent=2)
    >>> s.tolist(), u.shape, v.shape
    ([3.0, 2.0], (3, 2), (2, 3))
    """
    if is_dynamo_tracing():
        return FrameworkHooks.whole_call(
            "linalg.svd",
            *arguments,
            max_extent=max_extent,
            cutoff=cutoff,
            max_discarded=max_discarded,
            absorb=absorb,
            return_discarded=return_discarded,
            out=out,
            stream=stream,
        )

    def decompose(operand: DenseOperand | BlockOperand) -> tuple[Any, ...]:
        return operand.svd(Truncation(max_extent, cutoff, max_discarded, absorb, return_discarded))

    has_share = isinstance(return_discarded, bool | np.bool_) and return_discarded
    sort_modes = forms.triplets_and_share if has_share else forms.singular_triplets
    results = _run(decompose, arguments, sort_modes, 2, out, stream)
    if has_share and out is None and isinstance(results[3], np.ndarray):
        return *results[:3], results[3][()]  # Without a batch it is a NumPy scalar, as from `einsum`.
    return results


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
        return FrameworkHooks.whole_call("linalg.qr", *arguments, out=out, stream=stream)

    return _run(methodcaller("qr"), arguments, forms.q_and_r, 2, out, stream)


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
        return FrameworkHooks.whole_call("linalg.eigh", *arguments, part=part, out=out, stream=stream)

    def decompose(operand: DenseOperand | BlockOperand) -> tuple[Any, ...]:
        return operand.eigh(_Triangle.parse(part, "part") is _Triangle.LOWER)

    return _run(decompose, arguments, forms.eigenpairs, 2, out, stream)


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
        return FrameworkHooks.whole_call("linalg.inv", *arguments, out=out, stream=stream)

    return _run(methodcaller("inv"), arguments, forms.inverse_modes, 1, None if out is None else (out,), stream)[0]


def _run(
    decompose: Callable[[DenseOperand | BlockOperand], tuple[Any, ...]],
    arguments: tuple[Any, ...],
    sort_modes: forms.SortModes,
    term_count: int,
    out: Any,
    stream: Any,
) -> tuple[Any, ...]:
    call = split_explicit(arguments, 1, term_count)
    with concerning(call.text):
        if isinstance(tensor := call.operands[0], BlockTensor):
            if term_count == 1:
                raise InvalidTypeError("inv does not take a BlockTensor; invert its to_dense()")
            if out is not None:
                raise InvalidTypeError("out= cannot be used with a BlockTensor, whose results get new sections")
            data = input_view(tensor.data, 0)
            with library_context([data], [], [], stream) as context:
                return decompose(BlockOperand(context, data, tensor.structure, call, sort_modes))
        data = input_view(call.operands[0], 0)
        form, outs = forms.form_of(call, data.shape, sort_modes), []
        if out is not None:
            count = len(form.results)
            if not (isinstance(out, tuple | list) and len(out) == count):
                raise InvalidTypeError(f"out must be a tuple of {count} arrays")
            outs = [output_view(one, f"out[{n}]" if count > 1 else "out") for n, one in enumerate(out)]
        with library_context([data], [], outs, stream) as context:
            return decompose(DenseOperand(context, data, form))
