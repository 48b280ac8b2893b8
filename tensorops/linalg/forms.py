"""What the expression of a decomposition says: which modes are rows, columns and a batch, and those of each result."""

import math
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from tensorops.base import limits
from tensorops.base.errors import InvalidValueError
from tensorops.ir.notation import Explicit, Term

_FORMS_KEPT = 1024


class Modes(NamedTuple):
    batch: Term
    rows: Term
    columns: Term
    new: Term = ()


_Sorted = tuple[Modes, dict[str, tuple[tuple[Term, ...], Term]]]
"""The operand's modes. For each result, the modes in each of its axes after the batch, and those it should have."""
SortModes = Callable[[Term, Sequence[Term]], _Sorted]


def _split(term: Term, outputs: Sequence[Term]) -> Modes:
    """The rows are in the first result alone, the columns are not in it, and a batch is in both."""
    first, second = outputs
    new = tuple(label for label in dict.fromkeys(first + second) if label not in term)
    if len(new) != 1 or new[0] not in first or new[0] not in second:
        raise InvalidValueError(f"the two results must share one new label, but the new ones are {list(new)}")
    batch = tuple(label for label in term if label in first and label in second)
    rows = tuple(label for label in term if label in first and label not in second)
    return Modes(batch, rows, tuple(label for label in term if label not in first), new)


def _two_factors(term: Term, outputs: Sequence[Term]) -> Modes:
    modes = _split(term, outputs)
    for label in modes.columns:
        if label not in outputs[1]:
            raise InvalidValueError(f"mode {label!r} is in neither result")
    return modes


def singular_triplets(term: Term, outputs: Sequence[Term]) -> _Sorted:
    batch, rows, columns, new = modes = _two_factors(term, outputs)
    return modes, {"u": ((rows, new), outputs[0]), "s": ((new,), batch + new), "v": ((new, columns), outputs[1])}


def triplets_and_share(term: Term, outputs: Sequence[Term]) -> _Sorted:
    modes, results = singular_triplets(term, outputs)
    return modes, {**results, "discarded": ((), modes.batch)}


def q_and_r(term: Term, outputs: Sequence[Term]) -> _Sorted:
    _, rows, columns, new = modes = _two_factors(term, outputs)
    return modes, {"q": ((rows, new), outputs[0]), "r": ((new, columns), outputs[1])}


def eigenpairs(term: Term, outputs: Sequence[Term]) -> _Sorted:
    modes = _split(term, outputs[::-1])
    for label in modes.columns:
        if label in outputs[0]:
            raise InvalidValueError(f"mode {label!r} of the eigenvalues is not in the vectors; write 'bij->bx,bix'")
    return modes, {"w": ((modes.new,), outputs[0]), "v": ((modes.rows, modes.new), outputs[1])}


def inverse_modes(term: Term, outputs: Sequence[Term]) -> _Sorted:
    (output,) = outputs
    batch = tuple(label for label, other in zip(term, output, strict=False) if label == other)
    before, after = (tuple(label for label in labels if label not in batch) for labels in (term, output))
    for count in range(1, len(before)):
        if after == before[count:] + before[:count]:
            rows, columns = before[:count], before[count:]
            return Modes(batch, rows, columns), {"result": ((columns, rows), output)}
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


class Form(NamedTuple):
    """All that an expression says about an operand of one rank, whatever its extents."""

    modes: Modes
    axes: list[int] | None
    """The transposition, if any, that puts the operand's modes in the order of batch, rows and columns."""
    is_folded: bool
    """Whether the operand must then be reshaped."""
    results: list[_Unfolding]


_forms: dict[Hashable, Form] = {}


def form_of(call: Explicit, shape: tuple[int, ...], sort_modes: SortModes) -> Form:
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
    form = _forms[key] = Form(modes, _transposition(term, ordered), _is_folded(*modes[:3]), unfoldings)
    return form


def _is_folded(batch: Term, *groups: Term) -> bool:
    return bool(batch) or any(len(group) != 1 for group in groups)


def _transposition(labels: Term, wanted: Term) -> list[int] | None:
    return None if labels == wanted else [labels.index(label) for label in wanted]
