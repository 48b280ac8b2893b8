"""What opt_einsum, cotengra and quimb look for in a back end, besides `einsum`."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, SupportsIndex, Unpack, cast

import numpy as np

from tensorops.api.block_tensor import has_blocks
from tensorops.api.contraction import Contraction
from tensorops.api.function_cache import repeated_on_numpy
from tensorops.api.functions import contract
from tensorops.api.signatures import Array, ForwardedKeywords, Operand, Result
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.ir.notation import Subscripts
from tensorops.runtime.arrays import as_operand, library_of, symmray_for
from tensorops.runtime.recording import is_tensor


def tensordot(
    a: Operand[Array],
    b: Operand[Array],
    axes: SupportsIndex | Iterable[int | Iterable[int]] = 2,
    *,
    out: Result | None = None,
    **keywords: Unpack[ForwardedKeywords],
) -> Result:
    """Compute the sum of `a * b` over pairs of axes, as `numpy.tensordot` does.

    The result has the remaining axes of `a`, and then those of `b`.

    Parameters
    ----------
    a
        The first operand.
    b
        The second operand.
    axes
        A count `n`, which pairs the last `n` axes of `a` with the first `n` of `b`, or a list of axes for each operand.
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
        If an axis is out of range or repeated, or paired axes differ in extent.
    TypeError
        If `axes` is neither a count nor a pair, or PyTorch's `dims` is passed in its place.

    Examples
    --------
    >>> a = np.array([[1, 2], [3, 4]])
    >>> to.tensordot(a, a, axes=1).tolist()
    [[7, 10], [15, 22]]
    """
    if "dims" in keywords:
        raise InvalidTypeError("tensordot takes axes=, as NumPy's does, for what torch.tensordot calls dims=")
    operands: tuple[Any, Any] = a, b
    is_bare = out is None and not keywords
    if is_bare and not type(a) is type(b) is np.ndarray and (symmray := symmray_for(operands)) is not None:
        return symmray.tensordot(a, b, axes)
    first, second = _shape_of(a, 0), _shape_of(b, 1)
    # torch.compile warns of caches, and traces the function inside anyway.
    pair = _paired if type(first) is not tuple or type(second) is not tuple else _cached_paired
    subscripts, pairs = pair(*_axes_as_tuples(axes, len(first), len(second)), len(first), len(second))
    for one, other in pairs:
        if first[one] != second[other]:
            raise InvalidValueError(
                f"axis {one} of a has extent {first[one]}, but axis {other} of b has extent {second[other]}"
            )
    if is_bare and (result := repeated_on_numpy(Contraction, subscripts, operands)) is not None:
        return result
    return contract(subscripts, *operands, out=out, **keywords)


def transpose(a: Operand[Array], axes: Iterable[int] | None = None) -> Array:
    """Return a view of `a` whose axis `n` is axis `axes[n]` of `a`. `permute` makes a copy instead.

    Parameters
    ----------
    a
        The array.
    axes
        The new order of the axes. By default they are reversed.

    Returns
    -------
    array
        A view, from the array's own library.

    Raises
    ------
    ValueError
        If `axes` does not name each axis once.
    TypeError
        If an axis is not an integer.

    Examples
    --------
    >>> to.transpose(np.ones((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    rank = len(_shape_of(a, 0))
    order = list(range(rank))[::-1] if axes is None else _distinct_axes(_integers(axes, "a"), rank, "a")
    if len(order) != rank:
        raise InvalidValueError(f"axes={axes!r} names {len(order)} axes, but a has {rank}")
    if (symmray := symmray_for((a,))) is not None:
        return symmray.transpose(a, tuple(order))
    return _permuted(a, order)


def array(a: Operand[Array]) -> Array:
    """Return `a` itself if it is an array, and otherwise convert it to a NumPy array.

    cotengra asks a back end for this when a network has simplified to one tensor.

    Parameters
    ----------
    a
        An array, a list or a number.

    Returns
    -------
    array
        `a`, or a NumPy array of its values.

    Raises
    ------
    TypeError
        If `a` is a sparse array.

    Examples
    --------
    >>> to.array([1, 2])
    array([1, 2])
    """
    is_array = is_tensor(a) or library_of(a) or has_blocks((a,)) or symmray_for((a,))
    return cast(Any, a if is_array else np.asarray(as_operand(a, 0)))


def _permuted(a: Any, order: list[int]) -> Any:
    return a.permute(order) if is_tensor(a) or hasattr(a, "permute") else np.transpose(a, order)


def _shape_of(operand: Any, position: int) -> Any:
    if type(operand) is np.ndarray or is_tensor(operand) or isinstance(getattr(operand, "shape", None), (tuple, list)):
        return operand.shape
    return as_operand(operand, position).shape


def _axes_as_tuples(axes: Any, first_rank: int, second_rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(axes, (int, np.integer)):  # Not every version of torch.compile follows a union of types.
        axes = operator.index(axes)
        if not 0 <= axes <= min(first_rank, second_rank):
            raise InvalidValueError(f"axes={axes} is out of range, as a has {first_rank} axes and b has {second_rank}")
        return tuple(range(first_rank - axes, first_rank)), tuple(range(axes))
    try:
        of_a, of_b = axes
    except (TypeError, ValueError):
        raise InvalidTypeError(f"axes={reprlib.repr(axes)} is neither a count nor a pair of lists of axes") from None
    return _integers(of_a, "a"), _integers(of_b, "b")


def _paired(
    of_a: tuple[int, ...], of_b: tuple[int, ...], first_rank: int, second_rank: int
) -> tuple[Subscripts, list[tuple[int, int]]]:
    """The subscripts of a `tensordot`, and its pairs of axes."""
    left, right = _distinct_axes(of_a, first_rank, "a"), _distinct_axes(of_b, second_rank, "b")
    if len(left) != len(right):
        raise InvalidValueError(f"axes={(list(of_a), list(of_b))} pairs {len(left)} axes of a with {len(right)} of b")
    labels_a = tuple(range(first_rank))
    labels_b = tuple([left[right.index(axis)] if axis in right else first_rank + axis for axis in range(second_rank)])
    kept = tuple([label for label in labels_a + labels_b if label not in left])
    return Subscripts((labels_a, labels_b), kept), list(zip(left, right, strict=True))


_cached_paired = lru_cache(maxsize=2048)(_paired)


def _integers(given: Any, name: str) -> tuple[int, ...]:
    try:
        is_several = isinstance(given, (tuple, list)) or isinstance(given, Iterable)  # noqa: SIM101 - the first is quick.
        return tuple(map(operator.index, given)) if is_several else (operator.index(given),)
    except TypeError:
        raise InvalidTypeError(f"the axes of {name} must be integers, not {reprlib.repr(given)}") from None


def _distinct_axes(axes: tuple[int, ...], rank: int, name: str) -> list[int]:
    if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise InvalidValueError(f"{list(axes)} are not distinct axes of {name}, which has {rank}")
    return [axis % rank for axis in axes]
