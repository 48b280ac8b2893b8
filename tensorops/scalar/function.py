"""An operator made of other operators: a typed, straight-line program, in which a shared value is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorops.base.dtypes import DType, Number, arithmetic
from tensorops.scalar.operators import Operator, TypeSignature


@dataclass(frozen=True)
class Conversion:
    dtype: DType
    is_promotion: bool = False
    """Whether an operator needed it, as opposed to the function asking for it."""


@dataclass(frozen=True)
class Literal:
    """A constant, by its bits: equality would take -0.0 for 0.0, and no NaN for another."""

    bits: bytes
    dtype: DType

    @property
    def array(self) -> np.ndarray:
        """In the type of its arithmetic."""
        return np.frombuffer(self.bits, self.dtype).reshape(()).astype(arithmetic(self.dtype))


class FunctionStep(NamedTuple):
    action: "Operator | Function | Conversion | Literal"
    arguments: tuple[int, ...]
    """Places among the function's values: its parameters, and then the results of its steps."""
    dtype: DType
    """NumPy's type for the result. A half type is held in float32, and only a `Conversion` rounds to it."""


@dataclass(frozen=True, repr=False)
class Function:
    parameters: tuple[DType, ...] = field(compare=False)
    steps: tuple[FunctionStep, ...] = field(compare=False)
    result: int = field(compare=False)
    identity: Number | None = field(compare=False)
    """The result of reducing nothing with it, if that is known."""
    name: str
    """A digest of all the rest, and a C++ identifier."""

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
