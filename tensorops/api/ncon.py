"""Tensor networks in the ncon convention, on top of `contract`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

from tensorops.api.functions import contract
from tensorops.api.signatures import Array, ForwardedKeywords, Operand, Result
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.limits import check_nesting
from tensorops.ir.notation import Subscripts, read_labels


def ncon(
    tensors: Sequence[Operand[Array]],
    labels: Iterable[Iterable[int]],
    *,
    out: Result | None = None,
    **keywords: Unpack[ForwardedKeywords],
) -> Result:
    """Compute the product of the tensors, summed over the positive labels, with the modes -1, -2, ... in that order.

    The gradients and the kind of result are those of `contract`.

    Parameters
    ----------
    tensors
        A list or tuple of operands.
    labels
        For each tensor, a list with a non-zero integer for each axis. A label may stand any number of times: a positive
        one is summed once, and a negative one is one mode of the result. Negative labels may have gaps, so -1 and -3
        give two modes. The values of the positive labels do not set the order of the steps; `optimize` does.
    out
        The array to write, which may overlap an input. By default a new one is made.
    **keywords
        The other keywords of `contract`: `dtype`, `optimize`, `memory_limit`, `conj`, `semiring`, `constants`,
        `executor`, `progress`, `checkpoint`, `alpha`, `beta`, `c`, `stream`. The options are `autotune`,
        `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`, `blocking` and
        `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    ValueError
        If a label is 0, or the labels do not match the tensors.
    TypeError
        If `tensors` is not a list or tuple, or a label is not an integer.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.ncon([a, a], [[-1, 1], [1, -2]]).tolist()
    [[7, 10], [15, 22]]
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
    return contract(Subscripts(terms, tuple(kept)), *tensors, out=out, **keywords)


def _as_integer(label: Any) -> int:
    if isinstance(label, bool):
        raise TypeError
    return operator.index(label)
