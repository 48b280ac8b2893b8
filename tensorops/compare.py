"""Whether two tensors agree, decided where they are. The answer is a 0-d bool array."""

import math
import reprlib
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from tensorops.api.functions import permute
from tensorops.api.map_form import Relayout
from tensorops.api.mapping import run_map
from tensorops.api.spec_builder import read_dtype
from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import Layout
from tensorops.ir.notation import Subscripts
from tensorops.runtime.arrays import as_operand, layout_of
from tensorops.scalar.reductions import Reducer

__all__ = ["bit_equal", "relatively_equal"]


def bit_equal(a: Any, b: Any, *, out: Any = None, stream: Any = None, **options: Any) -> Any:
    """Whether all elements have the same bits: a NaN equals itself, and 0.0 is not -0.0."""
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
    a: Any, b: Any, epsilon: float, floor: float, *, out: Any = None, stream: Any = None, **options: Any
) -> Any:
    """Whether everywhere a == b, or abs(a - b) < epsilon * max(abs(a) + abs(b), floor). A NaN equals nothing."""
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
    arrays = [as_operand(a, 0), as_operand(b, 1)]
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
    options: dict[str, Any],
    relayout: Relayout | None = None,
) -> Any:
    subscripts = Subscripts((tuple(range(rank)),) * 2, ())
    return run_map(subscripts, test, operands, out, stream, {**options, "reduce": Reducer.ALL}, relayout)
