"""What several passes ask about a program's nodes."""

from collections import Counter

from tensorops.ir.builder import has_positions
from tensorops.ir.computation import BlockProduct, Computation, Einsum, Node, Reshape, Sum, Window
from tensorops.scalar.formula import NO_EPILOGUE, as_product


def count_readers(computation: Computation) -> Counter[int]:
    """For each value's number, the operands that read it."""
    return Counter(operand.value.number for node in computation.nodes for operand in node.operands)


def constant_values(computation: Computation) -> set[int]:
    """The numbers of the constant inputs, and of the intermediates that follow from those alone."""
    constants, outputs = set(computation.constants), computation.output_set
    for node in computation.nodes if constants else ():
        if node.result not in outputs and all(operand.value.number in constants for operand in node.operands):
            constants.add(node.result.number)
    return constants


def has_only_block_products(computation: Computation) -> bool:
    """Then there is nothing to factor or to fuse. The copies to the outputs do not count."""
    return all(isinstance(node, BlockProduct) or node.result in computation.output_set for node in computation.nodes)


def modes_of(node: Node) -> tuple[int, ...]:
    """The modes over which a node's work runs."""
    return (*node.result.dimensions, *(node.reduced_modes if isinstance(node, Einsum) else ()))


def is_view(node: Node) -> bool:
    return isinstance(node, Window | Reshape)


def is_elementwise(node: Node) -> bool:
    if isinstance(node, Einsum):
        is_semiring = node.product is not None and node.product.multiply is not None
        return not (node.reduced_modes or node.epilogue != NO_EPILOGUE or is_semiring or has_positions(node))
    return isinstance(node, Sum)


def reads_once(node: Node, position: int) -> bool:
    """Whether a node reduces, and needs each element of an operand only once, so that it can compute that operand."""
    if not (isinstance(node, Einsum) and node.reduced_modes and node.product and node.product.multiply is None):
        return False
    return len(set(node.operands[position].modes)) == len(modes_of(node))


def accumulates(node: Node) -> bool:
    """Whether a node adds a product to its last operand."""
    product = as_product(node.formula) if isinstance(node, Einsum) and node.scalars else None
    return product is not None and product.addend is not None
