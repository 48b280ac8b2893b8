"""The pass that rewrites nodes into forms that later passes and the engines know more about."""

from dataclasses import replace

from tensorops.ir.computation import Computation, Einsum, Node
from tensorops.scalar.formula import Apply, Factor, Load, Product, Reduce
from tensorops.scalar.function import Conversion, Function
from tensorops.scalar.operators import BinaryOperator, UnaryOperator


def simplify(computation: Computation) -> Computation:
    """A map that only sums products of its operands becomes a contraction, which has paths and faster engines."""
    return replace(computation, nodes=tuple(map(_as_contraction, computation.nodes)))


def _as_contraction(node: Node) -> Node:
    match node:
        case Einsum(operands, Reduce(BinaryOperator.ADD, (Apply(Function() as function, leaves),)) as reduce):
            loads = [Load(position, operand.value.dtype) for position, operand in enumerate(operands)]
            if reduce.extents and list(leaves) == loads and function.dtype == node.dtype:
                factors = sorted(_factors(function, function.result, len(operands)) or ())
                if len(operands) > 1 and [factor.operand for factor in factors] == list(range(len(operands))):
                    return replace(node, body=Product(tuple(factors)).body)
    return node


def _factors(function: Function, place: int, most: int) -> list[Factor] | None:
    """The parameters whose product a function holds at `place`. None if it does anything else, or has over `most`."""
    factors, pending = list[Factor](), [(place, False)]
    while pending and len(factors) + len(pending) <= most:
        place, is_conjugated = pending.pop()
        if place < len(function.parameters):
            is_conjugated &= function.parameters[place].kind == "c"
            factors.append(Factor(place, UnaryOperator.CONJ if is_conjugated else UnaryOperator.IDENTITY))
            continue
        action, arguments, dtype = function.steps[place - len(function.parameters)]
        # A product in a narrower type than the function's could wrap or overflow where a contraction does not.
        multiplies = action is BinaryOperator.MUL and dtype == function.dtype
        if not (multiplies or action in (UnaryOperator.CONJ, Conversion(function.dtype, is_promotion=True))):
            return None
        pending += [(argument, is_conjugated != (action is UnaryOperator.CONJ)) for argument in arguments]
    return None if pending else factors
