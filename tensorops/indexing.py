"""Reading and writing elements chosen by index arrays or by masks, with modes named as in an einsum."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from tensorops.api.library_context import (
    ArrayView,
    FrameworkContext,
    LibraryContext,
    input_view,
    library_context,
    output_view,
    transposed,
)
from tensorops.api.mapping import run_map
from tensorops.api.signatures import AnyArray, Array, Operand, Out, Result, SharedOptions, Stream
from tensorops.base import dtypes
from tensorops.base.dtypes import BOOL, INT32, INT64, UINT64, DType, check_storable, is_bfloat16
from tensorops.base.errors import InvalidIndexError, InvalidTypeError, InvalidValueError, concerning
from tensorops.ir.notation import Explicit, Term, parse, spell, split_arguments, split_explicit
from tensorops.runtime.arrays import as_operand, is_transformed, library_of
from tensorops.runtime.recording import FrameworkHooks, is_dynamo_tracing
from tensorops.scalar.reductions import Reducer

__all__ = ["argwhere", "find", "gather", "masked_get", "masked_set", "scatter"]

_UNIT = object()
"""The label of a leading axis of extent 1, so that no index array is taken for a scalar."""


def gather(*arguments: Operand[Array], out: Result | None = None, stream: Stream = None) -> Result:
    """Read elements by index: `gather("ij,n->nj", a, index)` computes `result[n, j] = a[index[n], j]`.

    A mode that `a` and an index share is a batch, so `"ij,in->in"` is `numpy.take_along_axis`. The call waits for the
    stream, to check the indices.

    Parameters
    ----------
    *arguments
        An expression with `->`, the array `a`, and one index array for each mode of `a` that the result lacks, in
        order, as in `"ijk,n,n->nk"`. A negative index counts from the end. The indices may be lists or host arrays when
        the data is on a GPU. The interleaved form works too, and ends with the result's labels.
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
    IndexError
        If an index is out of range.
    ValueError
        If the expression does not match the arrays.
    TypeError
        If an index array does not hold integers.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.indexing.gather("ij,n->nj", a, [-1, 0]).tolist()
    [[3, 4], [1, 2]]
    """
    if is_dynamo_tracing():
        return FrameworkHooks.whole_call("indexing.gather", *arguments, out=out, stream=stream)
    call = split_explicit(arguments)
    with concerning(call.text):
        data, *indices = arrays = _borrowed(call)
        (term, *index_terms), (output,), extents = call.labelled([array.shape for array in arrays])
        _require(output, extents, "of the result is in no operand")
        _require(_union(index_terms), output, "of an index is not in the result")
        picked = _picked([label for label in term if label not in output], indices, "the result lacks")
        with library_context([data], indices, _outs(out), stream) as context:
            selection = _by_indices(context, term, extents, picked, indices, index_terms)
            return selection.get(context, data, output)


def scatter(*arguments: Operand[AnyArray], out: Out, stream: Stream = None) -> Out:
    """Add elements by index: `scatter("nj,n->ij", values, index, out=a)` does `a[index[n], j] += values[n, j]`.

    Duplicates add. A GPU adds them in no fixed order, so the last bits of floats may vary. A mode that `out` and an
    index share is a batch. The call waits for the stream, to check the indices.

    Parameters
    ----------
    *arguments
        An expression with `->`, the values, and one index array for each mode of `out` that no operand has, in order. A
        negative index counts from the end. The values and indices may be lists or host arrays when the data is on a
        GPU. The interleaved form works too, and ends with the result's labels.
    out
        The array to add to.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

    Returns
    -------
    array
        `out`. A JAX array cannot change, so an updated copy is returned.

    Raises
    ------
    IndexError
        If an index is out of range. Nothing has been written then.
    ValueError
        If the expression does not match the arrays.
    TypeError
        If an index array does not hold integers, or the values do not fit `out`.

    Examples
    --------
    >>> to.indexing.scatter("n,n->i", [1, 2, 3], [0, 2, 0], out=np.zeros(3, int)).tolist()
    [4, 0, 2]
    """
    if is_dynamo_tracing():
        return FrameworkHooks.whole_call("indexing.scatter", *arguments, out=out, stream=stream)
    call = split_explicit(arguments)
    with concerning(call.text):
        library = library_of(out)
        is_followed = library and (library.is_immutable or any(map(is_transformed, (out, *call.operands))))
        target = ArrayView(out, "out") if is_followed else output_view(out)
        values, *indices = arrays = _borrowed(call, fitting=target.dtype)
        (value_term, *index_terms, term), extents = _with_out(call, arrays, target)
        named = _union([value_term, *index_terms])
        _require(value_term, _union([term, *index_terms]), "of the values is in neither an index nor out")
        picked = _picked([label for label in term if label not in named], indices, "no operand has")
        with (
            FrameworkContext(target, (), stream)
            if is_followed
            else library_context([], arrays, [target], stream) as context
        ):
            selection = _by_indices(context, term, extents, picked, indices, index_terms)
            total = dtypes.arithmetic(target.dtype)
            total = total if total.itemsize >= INT32.itemsize else INT32  # GPUs add nothing narrower atomically.
            terms = selection.spread(context.read(values, total), value_term)
            if is_followed:
                return context.xp.stored(selection.with_added(context.read(target, total), terms), out)
            with context.editing(target, total) as array:
                for part, addend in zip(_addable(selection.ordered(array)), _addable(terms), strict=True):
                    context.xp.add.at(part, selection.key, addend)
        return out


def masked_get(*arguments: Operand[Array], out: Result | None = None, stream: Stream = None) -> Result:
    """Read elements by mask: `masked_get("ij,i->nj", a, mask)` computes `a[mask]`.

    The one new label, here `n`, counts the mask's true elements in row-major order. The call waits for the stream, to
    count them.

    Parameters
    ----------
    *arguments
        An expression with `->`, the array `a`, and a bool mask. The mask may be a list or a host array when `a` is on a
        GPU. The interleaved form works too, and ends with the result's labels.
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
    ValueError
        If the expression does not match the arrays.
    TypeError
        If the mask is not bool.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.indexing.masked_get("ij,ij->n", a, a > 1).tolist()
    [2, 3, 4]
    """
    call = split_explicit(arguments, operand_count=2)
    with concerning(call.text):
        data, mask = _borrowed(call)
        (term, mask_term), (output,), extents = call.labelled([data.shape, mask.shape])
        _check_unbroadcast(data, term, extents)
        new = [label for label in output if label not in term]
        if len(new) != 1 or set(output) != {*new, *term} - set(mask_term):
            raise InvalidValueError("the result must have one new label, and the operand's modes that the mask lacks")
        with library_context([data], [mask], _outs(out), stream) as context:
            return _by_mask(context, term, extents, mask, mask_term, new[0]).get(context, data, output)


def masked_set(*arguments: Operand[AnyArray], out: Out, stream: Stream = None) -> Out:
    """Write elements by mask: `masked_set("nj,i->ij", values, mask, out=a)` does `a[mask] = values`.

    The one new label, here `n`, counts the mask's true elements in row-major order. The call waits for the stream, to
    count them.

    Parameters
    ----------
    *arguments
        An expression with `->`, the values, and a bool mask. The values may omit any mode, or be a scalar. If they have
        the mask's modes in place of the new one, as in `"ij,ij->ij"`, the mask selects from them too. Both may be lists
        or host arrays when the data is on a GPU. The interleaved form works too, and ends with the result's labels.
    out
        The array to write to.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    ValueError
        If the expression does not match the arrays, or the number of values is not that of the true elements.
    TypeError
        If the mask is not bool, or the values do not fit `out`.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.indexing.masked_set(",ij->ij", 0, a > 2, out=a).tolist()
    [[1, 2], [0, 0]]
    """
    call = split_explicit(arguments, operand_count=2)
    with concerning(call.text):
        target = output_view(out)
        values, mask = arrays = _borrowed(call, fitting=target.dtype)
        (value_term, mask_term, term), extents = _with_out(call, arrays, target)
        new = [label for label in value_term if label not in term]
        is_masked_too = bool(set(value_term) & set(mask_term))
        if len(new) + is_masked_too > 1:
            raise InvalidValueError("the values may have one new label, or else modes of the mask")
        with library_context([], arrays, [target], stream) as context:
            selection = _by_mask(context, term, extents, mask, mask_term, new[0] if new else object())
            if new and extents[new[0]] not in (1, count := selection.shape[1]):
                raise InvalidValueError(
                    f"mode {new[0]!r} has extent {extents[new[0]]}, but the mask has {count} true element(s)"
                )
            stored = _movable(context.read(values, target.dtype))
            stored = selection.take(stored, value_term) if is_masked_too else selection.spread(stored, value_term)
            with context.editing(target, target.dtype) as array:
                selection.ordered(_movable(array))[selection.key] = stored
        return out


def argwhere(a: Operand[Array], *, out: Result | None = None, stream: Stream = None) -> Result:
    """List the coordinates at which `a != 0`, in row-major order.

    The call waits for the stream, to count them.

    Parameters
    ----------
    a
        The array to search.
    out
        The array to write, which may overlap an input. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.

    Returns
    -------
    array
        `out`, or else a new int64 array, of shape `(count, a.ndim)`.

    Raises
    ------
    ValueError
        If `out` has another shape than the result.

    Examples
    --------
    >>> to.indexing.argwhere(np.array([[0, 5], [7, 0]])).tolist()
    [[0, 1], [1, 0]]
    """
    data = input_view(a, 0)
    with library_context([data], [], _outs(out), stream) as context:
        return context.deliver({"the result": (context.xp.argwhere(context.read(data, BOOL)), INT64)})[0]


def find(
    *arguments: Operand[Array], out: Result | None = None, stream: Stream = None, **options: Unpack[SharedOptions]
) -> Result:
    """Search for a value: `find("ij->i", a, value)` gives the first `j` with `a[i, j] == value`, or -1.

    Over several dropped modes the index is flat: row-major, in the order in which the expression names them. The call
    does not wait for the stream.

    Parameters
    ----------
    *arguments
        An expression, the array `a`, and the value to find. The interleaved form works too, with the value last.
    out
        The array to write, which may overlap an input. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`, or else a new int64 array.

    Raises
    ------
    ValueError
        If the expression does not match the array, or there is not exactly one array.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.indexing.find("ij->i", a, 4).tolist()
    [-1, 1]
    """
    expression, operands = split_arguments(arguments[:-1])
    with concerning(spell(expression)):
        if len(operands) != 1:
            raise InvalidValueError("give one operand, and then the value to find")
        subscripts = parse(expression)
        subscripts = subscripts._replace(inputs=(*subscripts.inputs, ()))
        keywords = {**options, "reduce": Reducer.FIRST_NONZERO}
        return run_map(subscripts, np.equal, (*operands, arguments[-1]), out, stream, keywords)


class _IndexedView:
    """Advanced indexing of a tensor with the modes `term`. `picks` index some of them, and span the modes `grid`.

    A mode in both `term` and `grid` is a batch. What is selected has the modes `labels`.
    """

    def __init__(
        self, xp: Any, term: Term, extents: Mapping[Hashable, int], picks: Mapping[Hashable, tuple[Any, Term]]
    ) -> None:
        grid = (_UNIT, *_union([own for _, own in picks.values()]))
        batch = {label: (xp.arange(extents[label]), (label,)) for label in term if label in grid}
        free = [label for label in term if label not in picks and label not in grid]
        self._xp, self._term, self._extents = xp, term, extents
        self._order = [term.index(label) for label in (*picks, *batch, *free)]
        self.labels = (*grid, *free)
        self.shape = tuple(extents.get(label, 1) for label in self.labels)
        self.key = tuple(
            xp.broadcast_to(_aligned(index, own, grid), self.shape[: len(grid)])
            for index, own in (*picks.values(), *batch.values())
        )

    def ordered(self, array: Any) -> Any:
        """The view of the tensor that `key` indexes."""
        return transposed(array, self._order)

    def spread(self, values: Any, term: Term) -> Any:
        return self._xp.broadcast_to(_aligned(values, term, self.labels), self.shape)

    def with_added(self, array: Any, terms: Any) -> Any:
        """A framework's copy of the tensor, in which the terms have been added."""
        total = self._xp.with_added(self.ordered(array), self.key, terms)
        return transposed(total, [self._order.index(axis) for axis in range(len(self._order))])

    def take(self, array: Any, term: Term, select: Callable[[Any, Any], Any] = operator.getitem) -> Any:
        whole = self._xp.broadcast_to(_aligned(array, term, self._term), tuple(self._extents[m] for m in self._term))
        return select(self.ordered(whole), self.key)

    def get(self, context: LibraryContext, data: ArrayView, output: Term) -> Any:
        if context.is_followed:
            selected = self.take(context.read(data), self._term, context.xp.selected)[0, ...]
        else:
            selected = self.take(_movable(context.read(data)), self._term).view(data.dtype)[0, ...]
        return context.deliver({"the result": (_aligned(selected, self.labels[1:], output), data.dtype)})[0]


def _by_indices(
    context: LibraryContext,
    term: Term,
    extents: Mapping[Hashable, int],
    picked: Sequence[Hashable],
    indices: Sequence[ArrayView],
    index_terms: Sequence[Term],
) -> _IndexedView:
    picks = {
        label: (_checked_index(context, index, label, extents[label]), own)
        for label, index, own in zip(picked, indices, index_terms, strict=True)
    }
    return _IndexedView(context.xp, term, extents, picks)


def _checked_index(context: LibraryContext, index: ArrayView, label: Hashable, extent: int) -> Any:
    if 0 in index.shape:  # An empty list is of floats.
        return context.read(index, INT64)
    if index.dtype.kind not in "iu":
        raise InvalidTypeError(f"{index.name} is {index.dtype}, but indices are integers")
    if context.is_followed:
        if not index.is_followed:
            with library_context([index], [], [], None) as plain:
                _checked_index(plain, index, label, extent)
        return context.read(index, INT64)
    array = context.read(index)
    for end in (int(array.min()), int(array.max())):
        if not -extent <= end < extent:
            raise InvalidIndexError(f"{index.name} holds the index {end}, but mode {label!r} has extent {extent}")
    return array.astype(INT64, copy=False)


def _by_mask(
    context: LibraryContext,
    term: Term,
    extents: Mapping[Hashable, int],
    mask: ArrayView,
    mask_term: Term,
    new: Hashable,
) -> _IndexedView:
    if mask.dtype != BOOL:
        raise InvalidTypeError(f"{mask.name} is {mask.dtype}, but a mask is bool")
    if not mask_term:
        raise InvalidValueError("a mask needs at least one mode")
    _require(mask_term, term, "of the mask is not in the tensor that it selects from")
    whole = context.xp.broadcast_to(context.read(mask), tuple(extents[label] for label in mask_term))
    if context.is_followed:
        context.as_integer(whole.sum())  # This refuses a mask that is not known yet.
    found = context.xp.nonzero(whole)
    picks: dict[Hashable, tuple[Any, Term]] = {label: (at, (new,)) for label, at in zip(mask_term, found, strict=True)}
    return _IndexedView(context.xp, term, {**extents, new: len(found[0])}, picks)


def _borrowed(call: Explicit, fitting: DType | None = None) -> list[ArrayView]:
    """If the first operand is to be stored, it must be `fitting` for that."""
    first, *others = call.operands
    if fitting is not None and isinstance(first, int | float | complex):
        first = dtypes.fitted(first, fitting, "the value")[()]
    elif fitting is not None and isinstance(first, list | tuple) and as_operand(first, 0).dtype.kind in "iu":
        dtypes.scalar_as(first, fitting)  # As in NumPy, Python's integers must fit.
    arrays = [input_view(operand, position) for position, operand in enumerate([first, *others])]
    if fitting is not None and 0 not in arrays[0].shape:
        check_storable(arrays[0].dtype, fitting)
    return arrays


def _outs(out: Any) -> list[ArrayView]:
    return [] if out is None else [output_view(out)]


def _with_out(call: Explicit, arrays: Sequence[ArrayView], out: ArrayView) -> tuple[list[Term], dict[Hashable, int]]:
    """The labels of the operands and then of `out`, which counts as the last operand."""
    terms, _, extents = call._replace(inputs=call.inputs + call.outputs, outputs=()).labelled(
        [array.shape for array in (*arrays, out)]
    )
    _check_unbroadcast(out, terms[-1], extents)
    return terms, extents


def _check_unbroadcast(array: ArrayView, term: Term, extents: Mapping[Hashable, int]) -> None:
    if array.shape != (needed := tuple(extents[label] for label in term)):
        raise InvalidValueError(f"{array.name} has shape {array.shape}, but the other operands need {needed}")


def _picked(labels: list[Hashable], indices: Sequence[ArrayView], reason: str) -> list[Hashable]:
    if not indices or len(labels) != len(indices):
        raise InvalidValueError(
            f"each mode that {reason} takes one index array, and there must be one at least: "
            f"those modes are {labels}, and {len(indices)} array(s) were given"
        )
    return labels


def _union(terms: Sequence[Term]) -> Term:
    return tuple(dict.fromkeys(label for term in terms for label in term))


def _require(labels: Term, among: Any, complaint: str) -> None:
    for label in labels:
        if label not in among:
            raise InvalidValueError(f"mode {label!r} {complaint}")


def _aligned(array: Any, term: Term, labels: Term) -> Any:
    """A view with an axis for each of `labels`, of extent 1 for those that the array lacks."""
    ordered = transposed(array, [term.index(label) for label in labels if label in term])
    return ordered[(*(slice(None) if label in term else None for label in labels), ...)]


def _movable(array: Any) -> Any:
    """CuPy knows little of bfloat16, and moving elements needs only their bits."""
    return array.view(np.uint16) if is_bfloat16(array.dtype) else array


def _addable(array: Any) -> list[Any]:
    """Views of types that a GPU can add atomically."""
    if array.dtype.kind == "c":
        return [array.real, array.imag]
    return [array.view(UINT64) if array.dtype == INT64 else array]
