"""The first pass: an operation's equation and formula become a `Computation`."""

from collections.abc import Collection, Sequence

from tensorops.base import dtypes
from tensorops.base.equation import Equation
from tensorops.base.layout import Layout
from tensorops.ir.computation import BROADCAST, Computation, Einsum, Node, Operand, Sum, Summand, Value
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Scale
from tensorops.scalar.inference import TypedFormula
from tensorops.scalar.operators import BinaryOperator, Operator


def build(
    equation: Equation, typed: TypedFormula, inputs: Sequence[Layout], constants: Collection[int] = ()
) -> Computation:
    """One `Einsum` of the operands, and a `Sum` that applies alpha and adds beta * C. An extra input is C."""
    count, terms = len(equation.inputs), (*equation.inputs, equation.output)
    operands = [_input(number, terms[number], layout, equation.extents) for number, layout in enumerate(inputs)]
    is_scaled = isinstance(typed.formula, Scale)
    formula = typed.formula.arguments[0] if is_scaled else typed.formula
    body, epilogue = tree.split_epilogue(formula)
    result = Value(count + 1, typed.result_dtype, equation.output)
    unrounded = Value(count + 2, tree.node_dtype(formula, typed.dtype, typed.scalar_dtype), equation.output)
    summands = [Summand(unrounded.operand, 0 if is_scaled else None)]
    if len(inputs) > count:
        _check_addend_operator(typed)
        summands.append(Summand(operands[count], 1, typed.addend_operator))
    nodes: tuple[Node, ...] = (
        Einsum(tuple(operands[:count]), body, unrounded, typed.dtype, epilogue),
        Sum(tuple(summands), result, typed.dtype, typed.join or BinaryOperator.ADD),
    )
    return Computation(tuple(operand.value for operand in operands), nodes, (result,), frozenset(constants))


def _input(number: int, modes: tuple[int, ...], layout: Layout, extents: Sequence[int]) -> Operand:
    dimensions = tuple(mode if n == extents[mode] else BROADCAST for mode, n in zip(modes, layout.shape, strict=True))
    return Operand(Value(number, dtypes.native(layout.dtype), dimensions), modes)


def _check_addend_operator(typed: TypedFormula) -> None:
    """It is checked only now, as an operation may never be given a C."""
    if isinstance(typed.addend_operator, Operator):
        typed.addend_operator.checked_signature([typed.dtype])
    else:
        dtypes.check_storable(typed.addend_operator.dtype, typed.result_dtype)
