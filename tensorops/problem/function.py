"""An operator made of other operators: a typed, straight-line program, in which a shared value is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensorops.problem.dtypes import DType, Number, arithmetic
from tensorops.problem.operators import Operator, Signature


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


class Step(NamedTuple):
    action: "Operator | Function | Conversion | Literal"
    arguments: tuple[int, ...]
    """Places among the function's values: its parameters, and then the results of its steps."""
    dtype: DType
    """NumPy's type for the result. A half type is held in float32, and only a `Conversion` rounds to it."""


@dataclass(frozen=True, repr=False)
class Function:
    parameters: tuple[DType, ...] = field(compare=False)
    steps: tuple[Step, ...] = field(compare=False)
    result: int = field(compare=False)
    identity: Number | None = field(default=None, compare=False)
    """The result of reducing nothing with it, if that is known."""
    name: str = field(init=False)
    """A digest of all the rest, and a C++ identifier."""

    def __post_init__(self) -> None:
        from tensorops.problem.stored_text import function_name  # That module needs this one's classes.

        object.__setattr__(self, "name", function_name(self))

    def __repr__(self) -> str:
        return self.name

    @property
    def neutral(self) -> Number | None:
        return self.identity

    @property
    def dtype(self) -> DType:
        return (*self.parameters, *(step.dtype for step in self.steps))[self.result]

    def signature(self, _arguments: Sequence[DType]) -> Signature:
        return Signature(self.parameters, self.dtype)


Action = Operator | Function


def constituents(action: Action) -> Iterator[Action]:
    """Every use of an operator in computing `action`, with each function after its own steps."""
    if isinstance(action, Function):
        for step in action.steps:
            if isinstance(step.action, Action):
                yield from constituents(step.action)
    yield action
