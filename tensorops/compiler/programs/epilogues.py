"""The pass that makes an elementwise function the epilogue of the reduction or contraction whose result it reads."""

from dataclasses import replace

from tensorops.base import dtypes
from tensorops.compiler.programs.inline import MOST_TENSORS
from tensorops.compiler.programs.nodes import constant_values, count_readers, modes_of
from tensorops.ir.builder import Rewriter, function_of, has_positions, with_operands
from tensorops.ir.computation import Computation, Einsum, Node, Operand
from tensorops.ir.modes import ModeTable
from tensorops.scalar.formula import Apply, Formula, Load, Reduce

_MOST_POINTS_WITHOUT_TILES = 2**20
"""On a GPU, only the kernels that use no tensor cores take any epilogue. They suit small products."""


def fuse_epilogues(computation: Computation, table: ModeTable, on_host: bool) -> Computation:
    readers, constants = count_readers(computation), constant_values(computation)
    writers = {node.result.number: node for node in computation.nodes}

    def takes_epilogue(node: Node | None, function: Node) -> bool:
        if not (isinstance(node, Einsum) and isinstance(node.body, Reduce) and node.reduced_modes):
            return False
        if node.body.multiply or has_positions(node) or any(scalar.imag for scalar in node.scalars):
            return False
        return (
            readers[node.result.number] == 1
            and node.result.dtype == node.dtype == dtypes.arithmetic(node.dtype)
            and (node.result.number in constants) == (function.result.number in constants)
            and len(node.operands) + len(function.operands) <= MOST_TENSORS
            and (on_host or table.volume(modes_of(node)) <= max(_MOST_POINTS_WITHOUT_TILES, *_sizes(node, table)))
        )

    hosts: dict[int, tuple[int, Einsum]] = {}
    for node in filter(function_of, computation.nodes):
        for position, (value, modes) in enumerate(node.operands):
            if sorted(modes) == sorted(node.result.dimensions) and takes_epilogue(writers.get(value.number), node):
                hosts[node.result.number] = position, writers[value.number]  # type: ignore[assignment]
    writer, waiting = Rewriter(computation, table), {host.result for _, host in hosts.values()}
    for node in computation.nodes:
        if node.result.number in hosts:
            writer.define(node.result, _fused(writer, node, *hosts[node.result.number]))
        elif node.result not in waiting:
            writer.keep(node)
    return writer.finish()


def _sizes(node: Node, table: ModeTable) -> list[int]:
    return [table.volume(set(operand.modes)) for operand in node.operands]


def _fused(writer: Rewriter, node: Node, position: int, host: Einsum) -> Operand:
    """The new node is in the modes of the `host`, whose result is the operand of `node` at `position`."""
    function, read = function_of(node), node.operands[position].modes
    assert function is not None
    names = dict(zip(read, host.result.dimensions, strict=True))
    operands, arguments = list(host.operands), list[Formula]()
    for number, (value, modes) in enumerate(node.operands):
        if number == position:
            arguments.append(host.epilogue)
        else:
            arguments.append(Load(len(operands), value.dtype))
            operands.append(Operand(value, tuple(names[mode] for mode in modes)))
    result = host.result._replace(dtype=node.result.dtype)
    scalars = tuple([scalar.real for scalar in host.scalars])  # A real result takes no scalar of a complex type.
    fused = replace(host, epilogue=Apply(function, tuple(arguments)), result=result, scalars=scalars)
    value, modes = writer.add(with_operands(fused, list(map(writer.operand, operands))))
    return Operand(value, tuple(read[host.result.dimensions.index(mode)] for mode in modes))
