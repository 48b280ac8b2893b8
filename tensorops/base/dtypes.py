"""The element types, and how they mix."""

import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Complex, Integral
from typing import Any, TypeVar

import numpy as np

from tensorops.base.errors import InvalidTypeError, ScalarOverflowError
from tensorops.base.forking import import_module

Value = TypeVar("Value")
DType = np.dtype[Any]
Number = complex | tuple[float, float]
"""A constant that has no dtype yet. A tuple is a value of a `pair` dtype."""

BOOL = np.dtype(np.bool_)
BYTE = np.dtype(np.uint8)
INT8 = np.dtype(np.int8)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
COMPLEX64 = np.dtype(np.complex64)
COMPLEX128 = np.dtype(np.complex128)
BLAS_TYPES = (FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def bfloat16() -> DType:
    """Load ml_dtypes, which can take over a second, and return its bfloat16. To test for it, use `is_bfloat16`."""
    return np.dtype(import_module("ml_dtypes").bfloat16)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16" and dtype.type.__module__ == "ml_dtypes" and dtype.isnative


def is_half(dtype: DType) -> bool:
    return dtype == FLOAT16 or is_bfloat16(dtype)


class DTypeTable(Mapping[DType, Value]):
    """A mapping from some of NumPy's dtypes and from bfloat16. Only iterating to its end loads ml_dtypes."""

    def __init__(self, entries: Mapping[DType, Value], *, bfloat16: Value) -> None:
        self._entries, self._for_bfloat16 = entries, bfloat16

    def __getitem__(self, dtype: DType) -> Value:
        return self._for_bfloat16 if is_bfloat16(dtype) else self._entries[dtype]

    def __iter__(self) -> Iterator[DType]:
        yield from self._entries
        yield bfloat16()

    def __len__(self) -> int:
        return len(self._entries) + 1


def kind(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 counted among the floats."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in "fc"


def parse_dtype(value: Any, subject: str = "dtype") -> DType:
    """Read anything NumPy takes for a dtype, or a PyTorch dtype."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str):
        value = value.strip()
        value = value.lower() if len(value) > 3 else value  # Case matters in codes such as "F" and "i8".
        value = _SHORT_NAMES.get(value, value)
    try:
        dtype = _numpy_dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise InvalidTypeError(f"{subject} is {value!r}, which is not a data type that tensorops knows") from None
    if (dtype.kind not in "biufc" or dtype.type.__module__ != "numpy") and not is_bfloat16(dtype):
        raise InvalidTypeError(f"{subject} is {dtype}, but only bool, integer, float and complex types work")
    return dtype


def _numpy_dtype(value: Any) -> DType:
    try:
        return np.dtype(value)
    except TypeError:
        import_module("ml_dtypes")  # NumPy knows names such as "bfloat16" only once this is loaded.
        return np.dtype(value)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def promote(dtypes: Iterable[DType]) -> DType:
    """Promote as NumPy does, but with our own rule for bfloat16, which ml_dtypes versions treat differently."""
    distinct = {native(dtype) for dtype in dtypes}
    if len(distinct) == 1:
        return distinct.pop()
    others = [dtype for dtype in distinct if not is_bfloat16(dtype)]
    if len(others) == len(distinct):
        return np.result_type(*distinct)
    return bfloat16() if all(dtype.itemsize == 1 for dtype in others) else np.result_type(FLOAT32, *others)


def can_cast(source: DType, target: DType, casting: Any = "safe") -> bool:
    if (is_bfloat16(source) or is_bfloat16(target)) and source.kind != "O" and casting in ("safe", "same_kind"):
        return promote([source, target]) == native(target) if casting == "safe" else keeps_kind(source, target)
    return np.can_cast(source, target, casting)


def arithmetic(dtype: DType) -> DType:
    """The type in which values of `dtype` are multiplied and accumulated."""
    return FLOAT32 if is_half(dtype) else dtype


def real_part(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def keeps_kind(source: DType, target: DType) -> bool:
    """Whether a cast at most rounds or wraps: it drops no imaginary part and no fraction."""
    rank = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
    return rank[kind(source)] <= rank[kind(target)]


def check_storable(natural: DType, requested: DType) -> None:
    if not keeps_kind(natural, requested):
        raise InvalidTypeError(f"the result is {natural}, and storing it as {requested} would lose part of it")


def widened(dtype: DType, requested: DType | None) -> DType:
    """The type to compute in for a `requested` result. Integers that stay integers never pass through floats."""
    if requested is None or not keeps_kind(dtype, requested):
        return dtype
    both = promote([dtype, requested])
    return (
        both if is_inexact(both) == is_inexact(requested) else promote([dtype, INT64 if dtype.kind == "i" else UINT64])
    )


def pair(first: DType, second: DType) -> DType:
    """Return the dtype of two values that are reduced together. It is at least as large as their C++ struct."""
    formats = [arithmetic(first), arithmetic(second)]
    half = max(dtype.itemsize for dtype in formats)
    return np.dtype({"names": ["first", "second"], "formats": formats, "offsets": [0, half], "itemsize": 2 * half})


def is_integer(value: Any) -> bool:
    """Whether `value` is a Python or NumPy integer, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_weak(scalar: Any) -> bool:
    """Whether `scalar` is a Python number, which takes the dtype of any array of its kind in promotion."""
    return not isinstance(scalar, np.generic | bool)


def yielded(weak: DType, strong: DType) -> DType:
    """The dtype that a Python number of dtype `weak` takes when it meets arrays of dtype `strong`."""
    if keeps_kind(weak, strong):
        return strong
    return promote([strong, COMPLEX64]) if is_inexact(strong) else weak


def of_scalar(scalar: Any) -> DType:
    if isinstance(scalar, int) and not -(2**63) <= scalar < 2**64:
        return FLOAT64
    return parse_dtype(np.asarray(scalar).dtype, "the dtype of a scalar")


def scalar_as(scalar: Any, dtype: DType) -> np.ndarray:
    """Convert as NumPy does in promotion, where a Python integer must fit."""
    try:
        with np.errstate(all="ignore"):
            return np.array(float(scalar) if is_bfloat16(dtype) else scalar, dtype)
    except OverflowError:
        raise ScalarOverflowError(f"the integer {scalar} is out of the range of {dtype}") from None


def fitted(scalar: Any, dtype: DType, name: str) -> np.ndarray:
    """Convert a user's number, which may be rounded but must lose no fraction and no imaginary part."""
    if getattr(scalar, "shape", None) == ():
        scalar = scalar.item()
    if not isinstance(scalar, Complex):
        raise InvalidTypeError(f"{name} must be a number, not {type(scalar).__name__}")
    number: Any = scalar
    if np.iscomplexobj(number) and dtype.kind != "c":
        raise InvalidTypeError(f"{name} is {number}, which is complex, but the elements are {dtype}")
    if not is_inexact(dtype) and (number % 1 != 0 or (dtype == BOOL and number not in (0, 1))):
        raise InvalidTypeError(f"{name} is {number}, which does not fit {dtype}")
    return scalar_as(number if is_inexact(dtype) else int(number), dtype)


def number_as(number: Any, dtype: DType) -> np.ndarray:
    """Convert an internal constant. In a dtype without infinities, they become its lowest and highest values."""
    if dtype.names:
        return np.array(tuple(number_as(part, dtype[n]) for n, part in enumerate(number)), dtype)
    if number not in (math.inf, -math.inf) or kind(dtype) == "f":
        return np.array(number, dtype)
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).max if number > 0 else np.iinfo(dtype).min, dtype)
    return np.array(complex(number, number) if dtype.kind == "c" else number > 0, dtype)
