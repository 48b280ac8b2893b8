"""Inferring the dtypes of an operation, including those of its traced functions and its reduction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorops.base import dtypes
from tensorops.base.dtypes import BOOL, DType, check_storable
from tensorops.base.equation import Equation
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply, Formula, Load, Reduce, Scale
from tensorops.scalar.function import Action, Function
from tensorops.scalar.operators import Binary, Operator, UnaryOperator
from tensorops.scalar.reductions import Reducer, converted, reduction
from tensorops.scalar.specialising import specialise
from tensorops.scalar.tracing import Trace


class TypedFormula(NamedTuple):
    """What an operation computes for each element of its result, with every type settled."""

    formula: Formula
    addend_operator: Action
    """The operator that is applied to C, in the calls that have one."""
    dtype: DType
    """Operands are converted to this type before any arithmetic."""
    result_dtype: DType
    join: Binary | Function | None = None
    """The semiring's addition, which adds C. When it is set, alpha and beta can only be 0 or 1."""

    @property
    def scalar_dtype(self) -> DType:
        return BOOL if self.join else tree.scalar_dtype(self.formula, self.dtype, self.result_dtype)


def infer_types(
    sketch: Formula,
    addend_operator: Operator | Trace,
    equation: Equation,
    operands: Sequence[DType],
    requested: DType | None,
    converts: bool,
) -> TypedFormula:
    """Settle every dtype in `sketch`, a formula in which a `Trace` or a `Reducer` may stand for an operator.

    A wider `requested` dtype widens the arithmetic, and a narrower one rounds only the result. A dtype that would drop
    a fraction or an imaginary part is refused, unless `converts` is set.
    """
    operators: list[Any] = [node.operator for node in tree.walk(sketch) if isinstance(node, Apply | Reduce)]
    working = dtypes.promote([*operands, *([] if requested is None else [requested])])
    if converts and requested is not None and not dtypes.is_inexact(requested):
        working = dtypes.widened(dtypes.promote(operands), requested)
    own = _lifted(dtypes.promote(operands), operators)
    if len(operands) > 1 and requested is not None and _gives_bool(sketch, own):
        working = own  # A wider type for the answer must not round what is compared.
    if len(operands) == 1 and _tests_or_counts(sketch, operators, own, equation):
        # The operand keeps its type, and the scalars and C take that of the answer.
        sketch = tree.rewrite(sketch, lambda node: Load(0, own) if isinstance(node, Load) else node)
        formula = _settled(sketch, own, equation, requested)
        natural = working = _lifted(dtypes.widened(tree.stated_dtype(formula, own), requested), [addend_operator])
    else:
        working = _lifted(working, [*operators, addend_operator])
        formula = _settled(sketch, working, equation, requested)
        scaled = [tree.stated_dtype(n.arguments[0], working) for n in tree.walk(formula) if isinstance(n, Scale)]
        if (wider := dtypes.promote([working, *scaled])) != working:
            # A function has widened a value: the scalars and C follow, but the operands keep their type.
            sketch = tree.rewrite(sketch, lambda node: Load(node.index, working) if isinstance(node, Load) else node)
            formula, working = _settled(sketch, wider, equation, requested, lifts=True), wider
        natural = tree.stated_dtype(formula, working)
    if requested is not None and not converts:
        check_storable(natural, requested)
    addend = specialise(addend_operator, [working]) if isinstance(addend_operator, Trace) else addend_operator
    return TypedFormula(formula, addend, working, requested or natural)


def _lifted(dtype: DType, operators: Sequence[Any]) -> DType:
    """A type on which all the named operators are defined, if promotion reaches one."""
    named = [operator for operator in operators if isinstance(operator, Operator)] or [UnaryOperator.IDENTITY]
    return dtypes.promote(operator.signature([dtype]).arguments[0] for operator in named)


def _tests_or_counts(sketch: Formula, operators: Sequence[Any], dtype: DType, equation: Equation) -> bool:
    if any(isinstance(operator, Reducer) for operator in operators):
        return True
    if dtype == BOOL or not any(isinstance(o, Trace) or o.signature([dtype]).result == BOOL for o in operators):
        return False
    formula = _settled(sketch, dtype, equation, None)
    return any(tree.stated_dtype(node, dtype) == BOOL for node in tree.walk(formula))


def _gives_bool(sketch: Formula, dtype: DType) -> bool:
    operator = getattr(sketch, "operator", None)
    return isinstance(operator, Operator) and dtype != BOOL and operator.signature([dtype]).result == BOOL


def _settled(
    sketch: Formula, working: DType, equation: Equation, requested: DType | None, lifts: bool = False
) -> Formula:
    """Replace the traces and reducers in `sketch` with typed operators.

    With `lifts`, integers are converted to the `working` dtype before they are scaled.
    """

    def settle(node: Formula) -> Formula:
        if lifts and isinstance(node, Scale):
            dtype = tree.stated_dtype(node.arguments[0], working)
            lifted = converted(node.arguments[0], dtype, dtype if dtypes.is_inexact(dtype) else working)
            return replace(node, arguments=(lifted,))
        if not isinstance(node, Apply | Reduce):
            return node
        operator: Any = node.operator
        types = [tree.stated_dtype(argument, working) for argument in node.arguments]
        if isinstance(node, Reduce):
            return reduction(operator, node.arguments[0], types[0], equation, requested)
        if isinstance(operator, Trace):
            return replace(node, operator=specialise(operator, types))
        operator.checked_signature(types)
        return node

    return tree.rewrite(sketch, settle)
