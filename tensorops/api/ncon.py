"""Tensor networks in the ncon convention, on top of `contract`."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tensorops.api.functions import contract
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.limits import check_nesting
from tensorops.ir.notation import Subscripts, read_labels


def ncon(tensors: Sequence[Any], labels: Iterable[Iterable[int]], **keywords: Any) -> Any:
    """The product of the tensors, summed over the positive labels, with the modes -1, -2, ... in that order.

    `tensors` is a list or tuple of operands, and `labels` holds one list of non-zero integers for each of them,
    with a label for each axis. So `ncon([a, b], [[-1, 1], [1, -2]])` is `a @ b`, and `ncon([a], [[1, 1]])` is a trace.

    The negative labels may have gaps: -1 and -3 give two modes, in that order. One that stands more than once is a
    single mode of the result. The values of the positive labels do not set the order of the steps; `optimize` does.
    The keywords, the gradients and the kind of result are those of `contract`.
    """
    if not isinstance(tensors, (list, tuple)):
        raise InvalidTypeError(f"tensors must be a list or tuple of arrays, not {type(tensors).__name__}")
    try:
        terms = tuple([tuple([_as_integer(label) for label in read_labels(term)]) for term in labels])
    except TypeError:
        check_nesting(labels, "labels")
        raise InvalidTypeError(
            f"labels={labels!r} must hold a list of integers for each tensor, as in [[-1, 1], [1, -2]]"
        ) from None
    if not tensors:
        raise InvalidValueError("give at least one tensor")
    if len(terms) != len(tensors):
        raise InvalidValueError(f"there are {len(tensors)} tensor(s), but {len(terms)} list(s) of labels")
    for position, term in enumerate(terms):
        if 0 in term:
            raise InvalidValueError(
                f"tensor {position} has the label 0, but a label is positive to be summed or negative to be kept"
            )
    kept = sorted(dict.fromkeys([label for term in terms for label in term if label < 0]), reverse=True)
    return contract(Subscripts(terms, tuple(kept)), *tensors, **keywords)


def _as_integer(label: Any) -> int:
    if isinstance(label, bool):
        raise TypeError
    return operator.index(label)
