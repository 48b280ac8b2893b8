"""An operation as its user stated it, before any layout is known."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Complex
from typing import Any

import numpy as np

from tensorops.problem import dtypes
from tensorops.problem import formula as tree
from tensorops.problem.dtypes import DType
from tensorops.problem.errors import InvalidTypeError, InvalidValueError
from tensorops.problem.formula import Apply, Factor, Node
from tensorops.problem.notation import Equation
from tensorops.problem.operators import UnaryOperator
from tensorops.problem.problem import scalar_dtype

Scalar = int | float | complex
MAX_RANK = 64


@dataclass(frozen=True)
class Task:
    equation: Equation
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[DType, ...]
    formula: Node
    addend_operator: UnaryOperator
    """Applied to C, in the calls that have one."""
    dtype: DType
    """Operands are converted to this type before any arithmetic."""
    result_dtype: DType

    def __post_init__(self) -> None:
        equation = self.equation
        if len(equation.output) > MAX_RANK:
            raise InvalidValueError(f"the result has {len(equation.output)} modes, but arrays hold {MAX_RANK} at most")
        reduce = tree.find_reduce(self.formula)
        for mode in equation.reduced:
            label = equation.labels[mode]
            if reduce is None:
                raise InvalidValueError(f"mode {label!r} is missing from the result, and this operation sums nothing")
            if equation.extents[mode] == 0 and reduce.operator.identity is None:
                raise InvalidValueError(
                    f"mode {label!r} has extent 0, and the {reduce.operator} of nothing is undefined"
                )

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        return self.equation.shape_of(self.equation.output)

    @cached_property
    def scalar_dtype(self) -> DType:
        return scalar_dtype(self.dtype, self.result_dtype)

    def formula_for(self, input_count: int) -> Node:
        """The formula of a call. An input beyond the operands is C."""
        if input_count == len(self.shapes):
            return self.formula
        addend = Factor(len(self.shapes), self.addend_operator)
        _check_operators(addend.node, self.dtype)
        return tree.with_addend(self.formula, addend)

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


def infer_dtypes(
    formula: Node, addend_operator: UnaryOperator, operands: Sequence[DType], requested: DType | None
) -> tuple[DType, DType]:
    """The working type and the result's. A wider request widens the arithmetic; a narrower one rounds last."""
    working = dtypes.promote([*operands, *([] if requested is None else [requested])])
    operators = [addend_operator, *(node.operator for node in tree.walk(formula) if isinstance(node, Apply))]
    if not dtypes.is_inexact(working) and any("i" not in operator.kinds for operator in operators):
        working = dtypes.promote([working, dtypes.FLOAT16])
    _check_operators(formula, working)
    natural = tree.node_dtype(formula, working, dtypes.real_part(working))
    if requested is not None and not dtypes.keeps_kind(natural, requested):
        raise InvalidTypeError(f"the result is {natural}, and storing it as {requested} would lose part of it")
    return working, natural if requested is None else requested


def _check_operators(formula: Node, working: DType) -> None:
    for node in tree.walk(formula):
        if isinstance(node, Apply) and dtypes.kind(working) not in node.operator.kinds:
            raise InvalidTypeError(f"operator {node.operator.value!r} is not defined for {working}")
