"""Python numbers as operands of the elementwise operations, where they take the arrays' type as in NumPy's ufuncs."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.errors import ScalarOverflowError, concerning
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.arrays import layout_of

_NUMBERS = frozenset({int, float, complex})
_FIRST_AMBIGUOUS = 2**53
"""From here on, several integers round to one float64."""


def numbers_promoted(operands: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
    """Give each Python number the arrays' type, or a wider one if `dtype` or `out` in `keywords` asks for it.

    A number under an operator of its own keeps its type, as `numpy.sqrt(2)` is a float64 beside any array.
    """
    if _NUMBERS.isdisjoint(map(type, operands)) or _NUMBERS.issuperset(map(type, operands)):
        return operands
    arrays = [_dtype_of(x, n) for n, x in enumerate(operands) if type(x) not in _NUMBERS]
    dtype, out = keywords.get("dtype"), keywords.get("out")
    requested = dtypes.parse_dtype(dtype) if dtype is not None else None if out is None else _dtype_of(out, -1)
    names = ("op_a", "op_c") if len(operands) == 2 else ("op_a", "op_b", "op_c")
    operated = {n for n, name in enumerate(names) if str(keywords.get(name, "identity")).strip().lower() != "identity"}
    return [
        _promoted(x, arrays, requested) if type(x) in _NUMBERS and n not in operated else x
        for n, x in enumerate(operands)
    ]


def numbers_as_stated(operands: Sequence[Any], spec: OperationSpec) -> Sequence[Any]:
    """Convert the Python numbers among a call's operands to the dtypes that the operation was built for."""
    if _NUMBERS.isdisjoint(map(type, operands)):
        return operands
    with concerning(spec.expression):
        return [
            dtypes.fitted(x, dtype, f"operand {n}")[()] if type(x) in _NUMBERS else x
            for n, (x, dtype) in enumerate(zip(operands, spec.dtypes, strict=True))
        ]


def _dtype_of(array: Any, position: int) -> DType:
    subject = "the dtype of out" if position < 0 else f"the dtype of operand {position}"
    return dtypes.parse_dtype(layout_of(array, position).dtype, subject)


def _promoted(number: Any, arrays: Sequence[DType], requested: DType | None) -> Any:
    dtype = dtypes.yielded(own := dtypes.of_scalar(number), dtypes.promote(arrays))
    if type(number) is int and abs(number) >= _FIRST_AMBIGUOUS and dtypes.is_inexact(dtype):
        # Arrays of uint64 and of a signed type promote to float64, but are compared exactly.
        dtype = dtype if any(map(dtypes.is_inexact, arrays)) else own
    try:
        return dtypes.scalar_as(number, dtypes.widened(dtype, requested) if dtypes.is_inexact(dtype) else dtype)[()]
    except ScalarOverflowError:  # Bytes may still be divided by 256, or compared with -1.
        return dtypes.scalar_as(number, own)[()]
