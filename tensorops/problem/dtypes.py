"""The element types, and how they mix."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from tensorops.problem.errors import InvalidTypeError

DType = np.dtype[Any]

BYTE = np.dtype(np.uint8)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
COMPLEX64 = np.dtype(np.complex64)
COMPLEX128 = np.dtype(np.complex128)
HALVES = (FLOAT16, BFLOAT16)
BLAS_TYPES = (FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)


def kind(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 counted among the floats."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in "fc"


def parse_dtype(value: Any, subject: str = "dtype") -> DType:
    """Read anything NumPy takes for a dtype, or a PyTorch dtype."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str):
        value = value.strip()
        value = value.lower() if len(value) > 3 else value  # Case matters in codes such as "F" and "i8".
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError):
        raise InvalidTypeError(f"{subject} is {value!r}, which is not a data type that tensorops knows") from None
    if dtype != BFLOAT16 and (dtype.kind not in "biufc" or dtype.type.__module__ != "numpy"):
        raise InvalidTypeError(f"{subject} is {dtype}, but only bool, integer, float and complex types work")
    return dtype


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def promote(dtypes: Iterable[DType]) -> DType:
    """NumPy's promotion. What it does with bfloat16 depends on the version of ml_dtypes, so that is settled here."""
    distinct = {native(dtype) for dtype in dtypes}
    if BFLOAT16 not in distinct:
        return np.result_type(*distinct)
    others = distinct - {BFLOAT16}
    return BFLOAT16 if all(dtype.itemsize == 1 for dtype in others) else np.result_type(FLOAT32, *others)


def can_cast(source: DType, target: DType, casting: Any = "safe") -> bool:
    if BFLOAT16 in (source, target) and source.kind != "O" and casting in ("safe", "same_kind"):
        return promote([source, target]) == native(target) if casting == "safe" else keeps_kind(source, target)
    return np.can_cast(source, target, casting)


def arithmetic(dtype: DType) -> DType:
    """The type in which values of `dtype` are multiplied and accumulated."""
    return FLOAT32 if dtype in HALVES else dtype


def real_part(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def keeps_kind(source: DType, target: DType) -> bool:
    """Whether a cast at most rounds or wraps: it drops no imaginary part and no fraction."""
    rank = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
    return rank[kind(source)] <= rank[kind(target)]
