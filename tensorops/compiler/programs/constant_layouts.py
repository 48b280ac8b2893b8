"""The pass that has a constant stored in the order of axes that the contractions which read it want."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tensorops.base.layout import Layout, slowest_first
from tensorops.compiler.layouts import SMALLEST_SEARCHED
from tensorops.compiler.programs.nodes import constant_values
from tensorops.compiler.programs.placement import place
from tensorops.ir.builder import ORDINARY, with_operands
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Value
from tensorops.ir.modes import ModeTable
from tensorops.paths.cost_model import PathCostModel
from tensorops.scalar.formula import Factor

_MOST_COPIES = 3
"""Of one constant, for different readers."""


def with_constants_rearranged(
    computation: Computation, table: ModeTable, layouts: Mapping[int, Layout], cost_model: PathCostModel
) -> Computation:
    """Give each such reader a copy, and keep the copies for which another order than the constant's proves better."""
    constants, readers = constant_values(computation), list[tuple[Node, Operand]]()
    for node in computation.nodes:
        if isinstance(node, Einsum) and node.reduced_modes and node.result.number not in constants:
            readers += [(node, x) for x in node.operands if x.value.number in computation.constants]
    readers = [(node, x) for node, x in readers if table.volume(x.modes) >= SMALLEST_SEARCHED]
    if not readers:
        return computation
    tried, copies = _with_copies(computation, [(node.result, x, n) for n, (node, x) in enumerate(readers)])
    orders = place(tried, table.extents, layouts, cost_model).orders
    kept, known = [], dict[Value, dict[object, None]]()
    for (node, operand), copy in zip(readers, copies, strict=True):
        own, given = orders.get(copy), tuple(slowest_first(layouts[operand.value.number].strides))
        others = known.setdefault(operand.value, {})
        if own not in (None, given) and (own in others or len(others) < _MOST_COPIES):
            others[own] = None
            kept.append((node.result, operand, own))
    return _with_copies(computation, kept)[0]


def _with_copies(
    computation: Computation, reads: Iterable[tuple[Value, Operand, object]]
) -> tuple[Computation, list[Value]]:
    """Each read is the result of a node, its operand, and a key. Reads of one constant with equal keys share a copy."""
    numbers, copies, moved = computation.unused_numbers(), dict[tuple[Value, object], Value](), {}
    for result, operand, key in reads:
        if (operand.value, key) not in copies:
            copies[operand.value, key] = operand.value._replace(number=next(numbers))
        moved[result, operand] = Operand(copies[operand.value, key], operand.modes)
    body = ORDINARY._replace(factors=(Factor(0),)).body
    nodes: list[Node] = [Einsum((value.operand,), body, copy, copy.dtype) for (value, _), copy in copies.items()]
    nodes += [
        with_operands(node, [moved.get((node.result, x), x) for x in node.operands]) for node in computation.nodes
    ]
    return replace(computation, nodes=tuple(nodes)), list(copies.values())
