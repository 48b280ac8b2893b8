"""The pass that has the contractions of a sum add to its result one after another, so that they need no temporaries."""

from collections.abc import Sequence
from dataclasses import replace

from tensorops.compiler.programs.nodes import constant_values, count_readers, is_elementwise, reads_once
from tensorops.compiler.programs.polynomials import is_linear
from tensorops.ir.builder import Rewriter, with_operands
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Sum, Summand, Value
from tensorops.ir.modes import ModeTable
from tensorops.scalar.formula import SCALING, Load, with_addend
from tensorops.scalar.operators import BinaryOperator

_MOST_SUMMANDS = 12
"""A kernel takes only so many tensors, so a longer sum is added up in parts."""


def accumulate(computation: Computation, table: ModeTable, most_bytes_apart: int) -> Computation:
    """A sum of up to `most_bytes_apart` keeps its contractions apart, so that they can run side by side."""
    readers, constants = count_readers(computation), constant_values(computation)
    writers = {node.result.number: node for node in computation.nodes}

    def contraction(term: Summand, total: Sum) -> Einsum | None:
        value, modes = term.operand
        node = writers.get(value.number)
        if not (isinstance(node, Einsum) and is_linear(node) and node.reduced_modes and readers[value.number] == 1):
            return None
        if (value.number in constants) != (total.result.number in constants) or not term.coefficient:
            return None
        sources = [writers.get(operand.value.number) for operand in node.operands]
        if any(source and is_elementwise(source) and reads_once(node, n) for n, source in enumerate(sources)):
            return None  # It will be one kernel with that source.
        return node if (value.dtype, len(modes)) == (total.dtype, len(total.result.dimensions)) else None

    chains: dict[Value, dict[Summand, Einsum]] = {}
    for node in computation.nodes:
        if isinstance(node, Sum) and node.result not in computation.output_set:
            found = {term: product for term in node.terms if (product := contraction(term, node))}
            is_small = table.volume(node.result.dimensions) * node.dtype.itemsize <= most_bytes_apart
            chains[node.result] = {} if is_small and len(found) > 1 else found
    waiting = {product.result for chain in chains.values() for product in chain.values()}
    writer = Rewriter(computation, table)
    for node in computation.nodes:
        if isinstance(node, Sum) and node.result in chains:
            writer.define(node.result, _added_up(writer, node, chains[node.result]))
        elif node.result not in waiting:
            writer.keep(node)
    return writer.finish()


def _added_up(writer: Rewriter, total: Sum, products: dict[Summand, Einsum]) -> Operand:
    """The contractions come first, so that the other terms can join the elementwise work that follows."""
    modes = total.result.dimensions
    others = [(term.coefficient, writer.operand(term.operand)) for term in total.terms if term not in products]
    running: tuple[complex, Operand] | None = None
    if products and len(others) == 1:
        coefficient, (value, its_modes) = others[0]
        if coefficient and (value.dtype, len(its_modes)) == (total.dtype, len(modes)):
            running = others.pop()
    # Those whose operands are ready first do not wait for the others.
    for term in sorted(products, key=lambda term: max(x.value.number for x in products[term].operands)):
        running = 1, _added_to(writer, running, term, products[term])
    terms: Sequence[tuple[complex, Operand]] = [running, *others] if running else others
    part, *rest = terms
    for start in range(0, len(rest) - _MOST_SUMMANDS, _MOST_SUMMANDS):
        part = 1, writer.sum([part, *rest[start : start + _MOST_SUMMANDS]], modes, total.dtype)
    last = (len(rest) - 1) // _MOST_SUMMANDS * _MOST_SUMMANDS
    return writer.sum([part, *rest[last:]], modes, total.dtype)


def _added_to(writer: Rewriter, addend: tuple[complex, Operand] | None, term: Summand, product: Einsum) -> Operand:
    """The `addend` and the result are in the modes of the sum, and the node is in those of the product."""
    own = dict(zip(term.operand.modes, product.result.dimensions, strict=True))
    operands = list(map(writer.operand, product.operands))
    node: Node = with_operands(product, operands)
    if addend:
        beta, (value, modes) = addend
        node = replace(
            product,
            operands=(*operands, Operand(value, tuple(own[mode] for mode in modes))),
            epilogue=with_addend(SCALING, Load(len(operands)), BinaryOperator.ADD),
            scalars=(term.coefficient, beta),
        )
    elif term.coefficient != 1:
        node = replace(product, operands=tuple(operands), epilogue=SCALING, scalars=(term.coefficient,))
    value, modes = writer.add(node)
    return Operand(value, tuple(term.operand.modes[product.result.dimensions.index(mode)] for mode in modes))
