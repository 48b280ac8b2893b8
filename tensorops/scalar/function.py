"""An operator made of other operators: a typed, straight-line program, in which a shared value is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorops.base.dtypes import DType, Number, arithmetic
from tensorops.scalar.operators import Operator, TypeSignature


@dataclass(frozen=True)
class Conversion:
    """A cast to `dtype`."""

    dtype: DType
    is_promotion: bool = False
    """Whether promotion inserted the cast, as opposed to the function asking for it."""


@dataclass(frozen=True)
class Literal:
    """A constant, stored as bits because `==` takes -0.0 for 0.0 and never matches a NaN."""

    bits: bytes
    dtype: DType

    @property
    def array(self) -> np.ndarray:
        """The value as a 0-d array, in the dtype that arithmetic on it uses."""
        return np.frombuffer(self.bits, self.dtype).reshape(()).astype(arithmetic(self.dtype))


class FunctionStep(NamedTuple):
    """One typed operation in a `Function`."""

    action: "Operator | Function | Conversion | Literal"
    arguments: tuple[int, ...]
    """Indices into the function's values, which are its parameters followed by the results of its steps."""
    dtype: DType
    """NumPy's type for the result. A half type is held in float32, and only a `Conversion` rounds to it."""


@dataclass(frozen=True, repr=False)
class Function:
    """A traced function with every dtype settled. Functions are compared and hashed by `name` alone."""

    parameters: tuple[DType, ...] = field(compare=False)
    steps: tuple[FunctionStep, ...] = field(compare=False)
    result: int = field(compare=False)
    identity: Number | None = field(compare=False)
    """The result of an empty reduction with this function, if that is known."""
    name: str
    """A digest of the other fields, which is also a valid C++ identifier."""

    def __repr__(self) -> str:
        return self.name

    @property
    def neutral(self) -> Number | None:
        return self.identity

    @property
    def dtype(self) -> DType:
        return (*self.parameters, *(step.dtype for step in self.steps))[self.result]

    def signature(self, _arguments: Sequence[DType]) -> TypeSignature:
        return TypeSignature(self.parameters, self.dtype)


Action = Operator | Function


def constituents(action: Action) -> Iterator[Action]:
    """Every use of an operator in computing `action`, with each function after its own steps."""
    if isinstance(action, Function):
        for step in action.steps:
            if isinstance(step.action, Action):
                yield from constituents(step.action)
    yield action
