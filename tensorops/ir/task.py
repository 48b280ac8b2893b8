"""An operation as its user stated it, before any layout is known."""

import math
import sys
from dataclasses import dataclass
from numbers import Complex
from typing import Any

import numpy as np

from tensorops.base.dtypes import BOOL, DType, check_storable, is_inexact
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.forking import cached_property
from tensorops.problem.problem import scalar_dtype
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Formula
from tensorops.scalar.function import Action, Function
from tensorops.scalar.operators import Binary, BinaryOperator, Operator

Scalar = int | float | complex
MAX_RANK = 64


@dataclass(frozen=True)
class Task:
    equation: Equation
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[DType, ...]
    formula: Formula
    addend_operator: Action
    """Applied to C, in the calls that have one."""
    dtype: DType
    """Operands are converted to this type before any arithmetic."""
    result_dtype: DType
    join: Binary | Function | None = None
    """A semiring's addition, by which C is added. Nothing can then be scaled."""
    in_place: frozenset[int] = frozenset()
    """The operands that may be the result itself."""

    def __post_init__(self) -> None:
        equation = self.equation
        if len(equation.output) > MAX_RANK:
            raise InvalidValueError(f"the result has {len(equation.output)} modes, but arrays hold {MAX_RANK} at most")
        reduce = tree.find_reduce(self.formula)
        for mode in equation.reduced:
            label = equation.labels[mode]
            if reduce is None:
                raise InvalidValueError(
                    f"mode {label!r} is missing from the result, and this operation sums nothing; a map takes reduce="
                )
            if equation.extents[mode] == 0 and reduce.identity is None:
                name = reduce.operator if isinstance(reduce.operator, Operator) else "reduction"
                raise InvalidValueError(f"mode {label!r} has extent 0, and the {name} of nothing is undefined")

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        return self.equation.shape_of(self.equation.output)

    @cached_property
    def scalar_dtype(self) -> DType:
        return BOOL if self.join else scalar_dtype(self.formula, self.dtype, self.result_dtype)

    def formula_for(self, input_count: int) -> Formula:
        """The formula of a call. An input beyond the operands is C."""
        if input_count == len(self.shapes):
            return self.formula
        addend = tree.operand_under(self.addend_operator, len(self.shapes))
        if isinstance(self.addend_operator, Operator):
            self.addend_operator.checked_signature([self.dtype])
        else:
            check_storable(self.addend_operator.dtype, self.result_dtype)
        return tree.with_addend(self.formula, addend, self.join or BinaryOperator.ADD)

    def ends_with_c(self, input_count: int) -> bool:
        """Whether a call's last input is read only at the element being written."""
        if input_count > len(self.shapes):
            return True
        return input_count > 1 and self.equation.inputs[-1] == self.equation.output and not self._reduces

    @cached_property
    def _reduces(self) -> bool:
        return tree.find_reduce(self.formula) is not None

    def convert_scalar(self, value: Any, name: str) -> Scalar:
        """Check alpha, beta or gamma against the types of the operation."""
        if getattr(value, "shape", None) == ():
            value = value if isinstance(value, np.longdouble | np.clongdouble) else value.item()
        if not isinstance(value, Complex):
            raise InvalidTypeError(f"{name} must be a number, not {type(value).__name__}")
        number: Any = value
        kind = self.scalar_dtype.kind
        if self.join and number != 1:
            raise InvalidValueError(f"{name}={number}, but under a semiring alpha is 1, and beta is 0 or 1")
        if isinstance(number, int) and abs(number) > sys.float_info.max:
            raise InvalidValueError(f"{name} is too large for any dtype")
        if kind == "c":
            return number if isinstance(number, np.generic) else complex(number)  # type: ignore[return-value]
        if isinstance(number, complex | np.complexfloating):
            raise InvalidTypeError(f"{name}={number} is complex, but the result is {self.result_dtype}")
        if kind == "f":
            return number if isinstance(number, np.generic) else float(number)  # type: ignore[return-value]
        if not math.isfinite(number) or number != int(number) or (kind == "b" and number not in (0, 1)):
            raise InvalidTypeError(f"{name}={number} does not fit {self.dtype} arithmetic; pass dtype=float")
        return int(number)

    def flushed(self, scalar: Scalar) -> Scalar:
        """Zero in place of a scalar that rounds to it, so that steps in a wider type drop its term too."""
        if not is_inexact(self.scalar_dtype):
            return scalar
        with np.errstate(all="ignore"):
            return scalar if self.scalar_dtype.type(scalar) else type(scalar)(0)
