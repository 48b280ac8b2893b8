"""The types that the public signatures share.

A function takes its keywords as `**keywords: Unpack[...]` where they describe the operation. It then sees only those
that were passed, so the others follow `defaults` and stay out of the function cache's key and of saved exports.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorops.base.options import Algorithm, Autotune, Engine, Precision, Workspace
from tensorops.base.spec import RawTensor, TensorSpec


class AnyArray(Protocol):
    """An array of NumPy, CuPy, PyTorch or JAX, described without importing its library."""

    @property
    def shape(self) -> Any: ...

    @property
    def ndim(self) -> int: ...


# `Array` is the operands' type, and `Result` is that of `out`, or else `Array`. NumPy's types also state a shape and
# a dtype, which a result does not share with the operands. So `Operand` matches those arrays apart from `Array`, which
# then takes its default. Python's own TypeVar has defaults only from 3.13 on.
if TYPE_CHECKING:
    import typing_extensions

    Array = typing_extensions.TypeVar("Array", bound=AnyArray, default=NDArray[Any])
    Result = typing_extensions.TypeVar("Result", default=Array)
else:
    Array, Result = TypeVar("Array"), TypeVar("Result")

Out = TypeVar("Out", bound=AnyArray | RawTensor)
"""The type of an array that a function writes and returns."""
Scalar: TypeAlias = complex | AnyArray
"""A Python number, a NumPy scalar or a 0-d array."""
Operand: TypeAlias = Array | NDArray[Any] | np.generic | RawTensor | Sequence[Any] | complex
"""An array, a list or a number. An expression and a list of labels are sequences, so they match too."""
Description: TypeAlias = Operand[AnyArray] | TensorSpec
"""What a constructor takes for an operand, of which it keeps only the shape, strides, dtype and device."""
OperatorLike: TypeAlias = str | Callable[..., Any]
"""The name of an operator, or a function to trace."""
SemiringLike: TypeAlias = str | tuple[OperatorLike, OperatorLike, Scalar]
Stream: TypeAlias = Any
"""A CuPy, PyTorch or cuda.core stream, or a raw handle."""


class SharedOptions(TypedDict, total=False):
    """The options that all operations share. `set_defaults` describes them."""

    autotune: Literal["none", "patient", "measure", "incremental"] | Autotune
    tune_seconds: float
    workspace: Literal["default", "min", "max"] | Workspace | int | str
    engine: Literal["cutensor", "gemm", "kernels", "cpu"] | Engine | None
    algorithm: Literal["default", "gett", "tgett", "ttgt"] | Algorithm
    jit: bool
    precision: Literal["full", "strict", "tf32", "bf16", "fp16"] | Precision
    deterministic: bool
    blocking: bool
    device: str | None


class ResultKeywords(SharedOptions, total=False):
    dtype: Any


class NetworkKeywords(ResultKeywords, total=False):
    optimize: Any
    memory_limit: int | str | None


class EinsumKeywords(NetworkKeywords, total=False):
    order: Literal["K", "C", "F", "A"] | None
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"]


class SynchronousEinsumKeywords(EinsumKeywords, total=False):
    preferred_element_type: Any


class ContractionKeywords(NetworkKeywords, total=False):
    conj: int | Iterable[int]
    semiring: SemiringLike | None
    constants: int | Iterable[int] | None


class ContractKeywords(ContractionKeywords, total=False):
    executor: Any
    progress: bool
    checkpoint: str | os.PathLike[str] | None


class ForwardedKeywords(ContractKeywords, total=False):
    """The keywords of `contract` but `out`, for the functions that pass them on to it."""

    alpha: Scalar
    beta: Scalar
    c: Operand[AnyArray] | None
    stream: Stream


class PermuteKeywords(ResultKeywords, total=False):
    op_a: OperatorLike


class ReduceKeywords(PermuteKeywords, total=False):
    op: OperatorLike
    op_c: OperatorLike


class BinaryKeywords(PermuteKeywords, total=False):
    op_ac: OperatorLike
    op_c: OperatorLike
    on_zero: Scalar | None


class TrinaryKeywords(PermuteKeywords, total=False):
    op_ab: OperatorLike
    op_abc: OperatorLike
    op_b: OperatorLike
    op_c: OperatorLike
    nest: str
    on_zero: Scalar | None


class MapKeywords(ResultKeywords, total=False):
    reduce: OperatorLike | None
