"""The pass that makes a `Sum` the epilogue of the node that computes its first term, which saves a trip to memory."""

from collections import Counter
from dataclasses import replace

from tensorops.ir.computation import Computation, Einsum, Node, Sum
from tensorops.scalar.formula import with_epilogue


def fuse(computation: Computation) -> Computation:
    """A term that anything else reads keeps a node of its own."""
    readers = Counter([*computation.outputs, *(one.value for node in computation.nodes for one in node.operands)])
    nodes: dict[int, Node] = {}
    for node in computation.nodes:
        fused, first = node, node.operands[0].value
        if isinstance(node, Sum) and readers[first] == 1 and isinstance(term := nodes.get(first.number), Einsum):
            del nodes[first.number]
            epilogue = with_epilogue(term.epilogue, node.as_epilogue(len(term.operands)))
            fused = Einsum((*term.operands, *node.operands[1:]), term.body, node.result, term.dtype, epilogue)
        nodes[node.result.number] = fused
    return replace(computation, nodes=tuple(nodes.values()))
