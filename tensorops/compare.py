"""Whether two tensors agree, decided where they are. The answer is a 0-d bool array."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Unpack

import numpy as np

from tensorops.api.functions import permute
from tensorops.api.map_form import Relayout
from tensorops.api.mapping import run_map
from tensorops.api.signatures import Array, Operand, Result, SharedOptions, Stream
from tensorops.api.spec_builder import read_dtype
from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import Layout
from tensorops.ir.notation import Subscripts
from tensorops.runtime.arrays import as_tiled_operand, layout_of
from tensorops.scalar.reductions import Reducer

__all__ = ["bit_equal", "relatively_equal"]


def bit_equal(
    a: Operand[Array],
    b: Operand[Array],
    *,
    out: Result | None = None,
    stream: Stream = None,
    **options: Unpack[SharedOptions],
) -> Result:
    """Test whether `a` and `b` have the same bits in every element.

    So a NaN equals itself, and 0.0 does not equal -0.0.

    Parameters
    ----------
    a
        The first array.
    b
        The second array, of the same shape.
    out
        A 0-d array for the answer. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        A 0-d bool array on the operands' device. The call does not wait for it.

    Raises
    ------
    ValueError
        If the shapes differ.
    TypeError
        If the dtypes differ, or are longdouble, which has bits that are no part of its value.

    Examples
    --------
    >>> bool(to.compare.bit_equal([np.nan], [np.nan])), bool(to.compare.bit_equal([0.0], [-0.0]))
    (True, False)
    """
    arrays, (first, second) = _same_shape(a, b)
    dtype = read_dtype(first.dtype, "the dtype of operand 0")
    if dtypes.native(second.dtype) != dtype:
        raise InvalidTypeError(f"bits compare only within one dtype, but the operands are {dtype} and {second.dtype}")
    if (size := dtypes.real_part(dtype).itemsize) > dtypes.UINT64.itemsize:
        raise InvalidTypeError(f"{dtype} has bits that are no part of its value")

    def as_words(layout: Layout) -> Layout:
        word = np.dtype(f"u{size}").newbyteorder(layout.dtype.byteorder)
        return layout._replace(
            shape=(*layout.shape, dtype.itemsize // size), strides=(*layout.strides, size), dtype=word
        )

    # A lazy conjugate or negation is not in the bits until it has been carried out.
    arrays = [permute("...", x, stream=stream) if layout_of(x, n).pending else x for n, x in enumerate(arrays)]
    return _for_all(np.equal, arrays, len(first.shape) + 1, out, stream, options, Relayout(inputs=as_words))


def relatively_equal(
    a: Operand[Array],
    b: Operand[Array],
    epsilon: float,
    floor: float,
    *,
    out: Result | None = None,
    stream: Stream = None,
    **options: Unpack[SharedOptions],
) -> Result:
    """Test whether `a == b or abs(a - b) < epsilon * max(abs(a) + abs(b), floor)` in every element.

    A NaN equals nothing.

    Parameters
    ----------
    a
        The first array.
    b
        The second array, of the same shape.
    epsilon
        The relative tolerance.
    floor
        The least magnitude that the tolerance is relative to, for elements near zero.
    out
        A 0-d array for the answer. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        A 0-d bool array on the operands' device. The call does not wait for it.

    Raises
    ------
    ValueError
        If the shapes differ, or `epsilon` or `floor` is negative or not finite.

    Examples
    --------
    >>> bool(to.compare.relatively_equal([1.0, 0.0], [1.0001, 1e-9], epsilon=1e-3, floor=1e-3))
    True
    """
    for name, value in (("epsilon", epsilon), ("floor", floor)):
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            raise InvalidValueError(f"{name}={reprlib.repr(value)} is not a finite number, 0 or more")
    arrays, layouts = _same_shape(a, b)
    types = [dtypes.parse_dtype(layout.dtype, f"the dtype of operand {n}") for n, layout in enumerate(layouts)]
    wide = dtypes.promote([*types, dtypes.FLOAT64])
    rounds = not any(map(dtypes.is_inexact, types)) and max(dtype.itemsize for dtype in types) == wide.itemsize

    def agree(x: Any, y: Any, tolerance: Any, least: Any) -> Any:
        u, v = x.astype(wide), y.astype(wide)
        equal, distance = x == y, abs(u - v)
        if rounds:  # Close 64-bit integers may be the same float, but their wrapping difference is exact.
            distance = np.where(distance < 2**62, abs(x.astype(dtypes.INT64) - y.astype(dtypes.INT64)), distance)
        return equal | (distance < np.maximum(tolerance * abs(u) + tolerance * abs(v), least))

    operands = [*arrays, float(epsilon), float(epsilon) * float(floor)]
    return _for_all(agree, operands, len(layouts[0].shape), out, stream, options)


def _same_shape(a: Any, b: Any) -> tuple[list[Any], list[Layout]]:
    arrays = [as_tiled_operand(a, 0), as_tiled_operand(b, 1)]
    first, second = layouts = [layout_of(array, position) for position, array in enumerate(arrays)]
    if first.shape != second.shape:
        raise InvalidValueError(f"operand 0 has shape {first.shape}, but operand 1 has shape {second.shape}")
    return arrays, layouts


def _for_all(
    test: Callable[..., Any],
    operands: Sequence[Any],
    rank: int,
    out: Any,
    stream: Any,
    options: Mapping[str, Any],
    relayout: Relayout | None = None,
) -> Any:
    subscripts = Subscripts((tuple(range(rank)),) * 2, ())
    return run_map(subscripts, test, operands, out, stream, {**options, "reduce": Reducer.ALL}, relayout)
