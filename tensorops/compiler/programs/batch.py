"""The pass that makes a program run on a whole batch of inputs at once."""

from collections.abc import Collection
from dataclasses import replace

from tensorops.base.errors import InvalidTypeError
from tensorops.ir.builder import Rewriter, with_operands
from tensorops.ir.computation import BlockProduct, Computation, Cut, Node, Operand, Padding, Reshape, Value, Window
from tensorops.ir.modes import ModeTable
from tensorops.scalar.specialising import conversion


def batch_program(single: Computation, table: ModeTable, mapped: Collection[Value], extent: int) -> Computation:
    """Give the `mapped` inputs and all the outputs a first axis of this extent. Other work is still done only once."""
    if extent == 1:  # No value has such an axis.
        return single
    writer, batch, varying = Rewriter(single, table), table.unique(extent), set(mapped)

    def extended(value: Value) -> Value:
        return value._replace(dimensions=(batch, *value.dimensions))

    def new_value(value: Value) -> Value:
        return writer.new_value(value.dtype, table.shape_of(extended(value).dimensions))

    inputs = [new_value(value) if value in mapped else value for value in single.inputs]
    outputs = {value: new_value(value) for value in single.outputs}
    for old, new in zip(single.inputs, inputs, strict=True):
        if old in mapped:
            writer.define(extended(old), Operand(new, extended(old).dimensions))
    for node in single.nodes if extent else ():
        operands = [Operand(x.value, (batch, *x.modes)) if x.value in varying else x for x in node.operands]
        if output := outputs.get(node.result):
            modes, same = extended(node.result).dimensions, conversion(output.dtype, output.dtype)
            value, own = writer.map(same, [writer.operand(operands[0])], modes)
            writer.write(output, Operand(value, tuple([output.dimensions[modes.index(mode)] for mode in own])))
        elif varying.isdisjoint(operand.value for operand in node.operands):
            writer.keep(node)
        else:
            varying.add(node.result)
            writer.keep(_along(replace(with_operands(node, operands), result=extended(node.result)), batch))
    return writer.computation(inputs, list(outputs.values()), single.constants)


def _along(node: Node, batch: int) -> Node:
    """A view takes all of the batch."""
    match node:
        case Window() | Padding():
            return replace(node, cuts=(Cut(batch, 0, 1, batch), *node.cuts))
        case BlockProduct():
            raise InvalidTypeError("a step on BlockTensors cannot be batched; give the tensors a batch mode instead")
        case Reshape():
            return replace(node, order=(batch, *node.order))
    return node
