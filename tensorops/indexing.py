"""Reading and writing elements chosen by index arrays or by masks, with modes named as in an einsum."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorops.api.library_context import ArrayView, LibraryContext, input_view, library_context, output_view
from tensorops.api.mapping import run_map
from tensorops.base import dtypes
from tensorops.base.dtypes import BFLOAT16, BOOL, INT32, INT64, UINT64, DType, check_storable
from tensorops.base.errors import InvalidIndexError, InvalidTypeError, InvalidValueError, concerning
from tensorops.ir.notation import Explicit, Term, parse, spell, split_arguments, split_explicit
from tensorops.runtime.arrays import as_operand
from tensorops.scalar.reductions import Reducer

__all__ = ["argwhere", "find", "gather", "masked_get", "masked_set", "scatter"]

_UNIT = object()
"""The label of a leading axis of extent 1, so that no index array is taken for a scalar."""


def gather(*arguments: Any, out: Any = None, stream: Any = None) -> Any:
    """`gather("ij,n->nj", a, index)` is a[index[n], j]. Each mode of `a` that the result lacks takes one index."""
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


def scatter(*arguments: Any, out: Any, stream: Any = None) -> Any:
    """`scatter("nj,n->ij", values, index, out=a)` is a[index[n], j] += values[n, j]. Duplicates add.

    Each mode of `out` that no operand has takes one index.
    """
    call = split_explicit(arguments)
    with concerning(call.text):
        target = output_view(out)
        values, *indices = arrays = _borrowed(call, fitting=target.dtype)
        (value_term, *index_terms, term), extents = _with_out(call, arrays, target)
        named = _union([value_term, *index_terms])
        _require(value_term, _union([term, *index_terms]), "of the values is in neither an index nor out")
        picked = _picked([label for label in term if label not in named], indices, "no operand has")
        with library_context([], arrays, [target], stream) as context:
            selection = _by_indices(context, term, extents, picked, indices, index_terms)
            total = dtypes.arithmetic(target.dtype)
            total = total if total.itemsize >= INT32.itemsize else INT32  # GPUs add nothing narrower atomically.
            terms = selection.spread(context.read(values, total), value_term)
            with context.editing(target, total) as array:
                for part, addend in zip(_addable(selection.ordered(array)), _addable(terms), strict=True):
                    context.xp.add.at(part, selection.key, addend)
        return out


def masked_get(*arguments: Any, out: Any = None, stream: Any = None) -> Any:
    """`masked_get("ij,i->nj", a, mask)` is a[mask]. The one new label counts the mask's true elements."""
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


def masked_set(*arguments: Any, out: Any, stream: Any = None) -> Any:
    """`masked_set("nj,i->ij", values, mask, out=a)` is a[mask] = values.

    The values may omit any mode. If they have the mask's modes in place of the new one, the mask selects from them too.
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


def argwhere(a: Any, *, out: Any = None, stream: Any = None) -> Any:
    """The coordinates of the non-zero elements, in row-major order: int64, of shape (count, a.ndim)."""
    data = input_view(a, 0)
    with library_context([data], [], _outs(out), stream) as context:
        return context.deliver({"the result": (context.xp.argwhere(context.read(data, BOOL)), INT64)})[0]


def find(*arguments: Any, out: Any = None, stream: Any = None, **options: Any) -> Any:
    """`find("ij->i", a, value)` is the first j where a[i, j] == value, or -1. Several modes give a flat index."""
    expression, operands = split_arguments(arguments[:-1])
    with concerning(spell(expression)):
        if len(operands) != 1:
            raise InvalidValueError("give one operand, and then the value to find")
        subscripts = parse(expression)
        subscripts = subscripts._replace(inputs=(*subscripts.inputs, ()))
        keywords = {**options, "reduce": Reducer.FIRST_NONZERO}
        return run_map(subscripts, np.equal, (*operands, arguments[-1]), out, stream, keywords)


class _Selection:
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
        return array.transpose(self._order)

    def spread(self, values: Any, term: Term) -> Any:
        return self._xp.broadcast_to(_aligned(values, term, self.labels), self.shape)

    def take(self, array: Any, term: Term) -> Any:
        whole = self._xp.broadcast_to(_aligned(array, term, self._term), tuple(self._extents[m] for m in self._term))
        return self.ordered(whole)[self.key]

    def get(self, context: LibraryContext, data: ArrayView, output: Term) -> Any:
        selected = self.take(_movable(context.read(data)), self._term).view(data.dtype)[0, ...]
        return context.deliver({"the result": (_aligned(selected, self.labels[1:], output), data.dtype)})[0]


def _by_indices(
    context: LibraryContext,
    term: Term,
    extents: Mapping[Hashable, int],
    picked: Sequence[Hashable],
    indices: Sequence[ArrayView],
    index_terms: Sequence[Term],
) -> _Selection:
    picks = {
        label: (_checked_index(context, index, label, extents[label]), own)
        for label, index, own in zip(picked, indices, index_terms, strict=True)
    }
    return _Selection(context.xp, term, extents, picks)


def _checked_index(context: LibraryContext, index: ArrayView, label: Hashable, extent: int) -> Any:
    if 0 in index.shape:  # An empty list is of floats.
        return context.xp.empty(index.shape, INT64)
    if index.dtype.kind not in "iu":
        raise InvalidTypeError(f"{index.name} is {index.dtype}, but indices are integers")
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
) -> _Selection:
    if mask.dtype != BOOL:
        raise InvalidTypeError(f"{mask.name} is {mask.dtype}, but a mask is bool")
    if not mask_term:
        raise InvalidValueError("a mask needs at least one mode")
    _require(mask_term, term, "of the mask is not in the tensor that it selects from")
    found = context.xp.nonzero(
        context.xp.broadcast_to(context.read(mask), tuple(extents[label] for label in mask_term))
    )
    picks: dict[Hashable, tuple[Any, Term]] = {label: (at, (new,)) for label, at in zip(mask_term, found, strict=True)}
    return _Selection(context.xp, term, {**extents, new: len(found[0])}, picks)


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
    ordered = array.transpose([term.index(label) for label in labels if label in term])
    return ordered[(*(slice(None) if label in term else None for label in labels), ...)]


def _movable(array: Any) -> Any:
    """CuPy knows little of bfloat16, and moving elements needs only their bits."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def _addable(array: Any) -> list[Any]:
    """Views of types that a GPU can add atomically."""
    if array.dtype.kind == "c":
        return [array.real, array.imag]
    return [array.view(UINT64) if array.dtype == INT64 else array]
