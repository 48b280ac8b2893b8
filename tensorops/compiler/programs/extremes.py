"""Finding the values that are compared with their own maximum or minimum, as in `x == x.max(1, keepdims=True)`.

Computed a second time, such a value could round differently, and then no element would equal the extreme.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from tensorops.compiler.programs.nodes import count_readers, is_elementwise
from tensorops.ir.builder import with_operands
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Value
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply
from tensorops.scalar.function import Function
from tensorops.scalar.operators import BinaryOperator
from tensorops.scalar.specialising import COMPARISONS


def compared_values(computation: Computation) -> set[Value]:
    """They include the two operands of a step under a tropical semiring, whose sum is compared."""
    extremes, writers = _extremes(computation, 2), {node.result: node for node in computation.nodes}
    found = set()
    for node in filter(_compares, computation.nodes if extremes else ()):
        earlier = [writers[x.value] for x in node.operands if x.value in writers and is_elementwise(writers[x.value])]
        read = {operand.value for one in (node, *earlier) for operand in one.operands}
        found |= read.intersection(x.value for value in read if value in extremes for x in extremes[value].operands)
    return found


def with_own_extremes(computation: Computation, large: Collection[Value]) -> tuple[Computation, dict[Value, Value]]:
    """Give each comparison of a large value its own node for the extreme, which its loop can then compute.

    Also return the large value of each such node's result.
    """
    extremes = {value: node for value, node in _extremes(computation, 1).items() if node.operands[0].value in large}
    numbers, nodes, sources = computation.unused_numbers(), list[Node](), dict[Value, Value]()
    for node in computation.nodes:
        operands = list(node.operands)
        for position, extreme in _compared_extremes(node, extremes):
            own = extreme.result._replace(number=next(numbers))
            nodes.append(replace(extreme, result=own))
            operands[position], sources[own] = Operand(own, operands[position].modes), extreme.operands[0].value
        nodes.append(with_operands(node, operands))
    readers = count_readers(replace(computation, nodes=tuple(nodes)))
    needed = (node for node in nodes if node.result not in extremes or readers[node.result.number])
    return replace(computation, nodes=tuple(needed)), sources


def _compared_extremes(node: Node, extremes: dict[Value, Einsum]) -> Iterator[tuple[int, Einsum]]:
    read = [operand.value for operand in node.operands]
    for position, value in enumerate(read):
        if value in extremes and extremes[value].operands[0].value in read and _compares(node):
            yield position, extremes[value]


def _extremes(computation: Computation, most_operands: int) -> dict[Value, Einsum]:
    return {
        node.result: node
        for node in computation.nodes
        if isinstance(node, Einsum) and node.product and len(node.operands) <= most_operands
        if node.product.reduction in (BinaryOperator.MAX, BinaryOperator.MIN)
    }


def _compares(node: Node) -> bool:
    parts = tree.walk(node.body) if isinstance(node, Einsum) else ()
    functions = [part.operator for part in parts if isinstance(part, Apply) and isinstance(part.operator, Function)]
    return any(step.action in COMPARISONS for function in functions for step in function.steps)
