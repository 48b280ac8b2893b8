"""The pass that makes one matrix product of the thin ones in a sum: a b + c d = [a c] [b; d].

Each thin product would take a pass over the whole result, which costs far more than copying its factors.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorops.compiler.programs.nodes import constant_values, count_readers
from tensorops.compiler.programs.polynomials import is_linear
from tensorops.ir.builder import Rewriter, conjugations
from tensorops.ir.computation import Computation, Cut, Einsum, Node, Operand, Sum, Summand
from tensorops.ir.modes import ModeTable

_INNER = -1
"""Stands for a product's summed mode, among the modes of the sum."""
_LONGEST_THIN_SUM = 128
_FEWEST_ELEMENTS, _LEAST_RATIO = 2**18, 16
"""The result must be this large, and this many times larger than the factors."""
_MOST_PRODUCTS = 4


class _MatrixProduct(NamedTuple):
    term: Summand
    left: Operand
    right: Operand
    length: int


def concatenate(computation: Computation, table: ModeTable, most_bytes: float) -> Computation:
    """The concatenated factors exist whole, so those of one sum may take only `most_bytes`."""
    readers, constants = count_readers(computation), constant_values(computation)
    writers = {node.result: node for node in computation.nodes if readers[node.result.number] == 1}

    def groups(total: Sum) -> Iterator[list[_MatrixProduct]]:
        alike, size = defaultdict[object, list[_MatrixProduct]](list), table.volume(total.result.dimensions)
        for term in total.terms:
            node = writers.get(term.operand.value)
            if node and node.result.number not in constants and (found := _as_matrix_product(term, node, total, table)):
                alike[frozenset(found.left.modes), frozenset(found.right.modes)].append(found)
        for products in alike.values():
            longest, *others = sorted(products, key=lambda product: -product.length)
            group = [longest, *(product for product in others if product.length <= _LONGEST_THIN_SUM)][:_MOST_PRODUCTS]
            elements = sum(table.volume(x.value.dimensions) for one in group for x in (one.left, one.right))
            fits = len(group) * elements * total.dtype.itemsize <= most_bytes
            if len(group) > 1 and fits and size >= max(_FEWEST_ELEMENTS, _LEAST_RATIO * elements):
                yield group

    writer = Rewriter(computation, table)
    for node in computation.nodes:
        if isinstance(node, Sum) and (found := list(groups(node))):
            taken = {product.term for group in found for product in group}
            terms = [(term.coefficient, writer.operand(term.operand)) for term in node.terms if term not in taken]
            terms += [(1, _one_product(writer, group, node)) for group in found]
            writer.define(node.result, writer.sum(terms, node.result.dimensions, node.dtype))
        else:
            writer.keep(node)
    return writer.finish()


def _as_matrix_product(term: Summand, node: Node, total: Sum, table: ModeTable) -> _MatrixProduct | None:
    if not (isinstance(node, Einsum) and node.product and is_linear(node) and not any(conjugations(node.product))):
        return None
    if (len(node.operands), len(node.reduced_modes), node.dtype) != (2, 1, total.dtype):
        return None
    names = dict(zip((*node.result.dimensions, *node.reduced_modes), (*term.operand.modes, _INNER), strict=True))
    factors = [Operand(value, tuple(names[mode] for mode in modes)) for value, modes in node.operands]
    if any(_INNER not in modes or len(set(modes)) < len(modes) for _, modes in factors):
        return None
    left, right = sorted(factors, key=lambda factor: sorted(factor.modes))
    return _MatrixProduct(term, left, right, table.extents[node.reduced_modes[0]])


def _one_product(writer: Rewriter, group: Sequence[_MatrixProduct], total: Sum) -> Operand:
    inner, start = writer.table.unique(sum(product.length for product in group)), 0
    sides: tuple[list[tuple[complex, Operand]], ...] = [], []
    for term, left, right, length in group:
        for side, coefficient, factor in (sides[0], term.coefficient, left), (sides[1], 1, right):
            own, kept = writer.table.unique(length), [mode for mode in factor.modes if mode != _INNER]
            part = writer.operand(Operand(factor.value, tuple(own if m == _INNER else m for m in factor.modes)))
            cuts = [*(Cut(mode, 0, 1, mode) for mode in kept), Cut(inner, start, 1, own)]
            side.append((coefficient, writer.padding(part, cuts, [*kept, inner])))
        start += length
    factors = [(writer.sum(side, side[0][1].modes, total.dtype), False) for side in sides]
    return writer.product(factors, group[0].term.operand.modes, total.dtype)
