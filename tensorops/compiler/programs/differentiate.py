"""The pass that turns a program into the program of its gradients, which then takes the same passes as any other.

That program computes the intermediates again, so only the inputs are kept between the two.
"""

from collections import defaultdict
from collections.abc import Sequence

from tensorops.base import dtypes
from tensorops.compiler.programs.networks import FindPath, add_in_pairs, is_network, network_of
from tensorops.compiler.programs.reduction_gradients import ReductionGradients, multiplied_in_halves
from tensorops.ir.builder import ORDINARY, Rewriter, conjugations, function_of, with_operands
from tensorops.ir.computation import (
    BlockProduct,
    Computation,
    Cut,
    Einsum,
    Node,
    Operand,
    Padding,
    Reshape,
    Sum,
    Value,
    Window,
)
from tensorops.ir.modes import ModeTable
from tensorops.scalar.derivatives import gradient_function
from tensorops.scalar.operators import BinaryOperator
from tensorops.scalar.specialising import conversion


def differentiate_program(
    forward: Computation, table: ModeTable, given: Sequence[Value], wanted: Sequence[Value], find_path: FindPath
) -> Computation:
    """It takes the gradients of the `given` outputs after the inputs that vary, and gives those of the `wanted` inputs.

    For a complex value, a gradient is the derivative by its real part plus i times that by its imaginary part.
    """
    return _Differentiator(forward, table, find_path).backward(given, wanted)


def is_differentiable(node: Node) -> bool:
    """What is computed or stored as integers has no derivative."""
    return dtypes.is_inexact(node.result.dtype) and dtypes.is_inexact(getattr(node, "dtype", node.result.dtype))


def _reduces_by_multiplying(node: Einsum) -> bool:
    return bool(node.product and node.product.reduction is BinaryOperator.MUL and is_differentiable(node))


class _Differentiator(Rewriter):
    def __init__(self, forward: Computation, table: ModeTable, find_path: FindPath) -> None:
        super().__init__(forward, table)
        self._forward, self._copied, inner = forward, dict[Value, Operand](), set[Value]()
        for node in forward.nodes:
            if node.result in forward.output_set:
                self._copied[node.result] = self.operand(node.operands[0])
            elif isinstance(node, Einsum) and is_network(node):  # Its gradients then share the steps of one path.
                inner.update(x.value for x in add_in_pairs(self, node, find_path(network_of(node, table), node.dtype)))
            elif isinstance(node, Einsum) and _reduces_by_multiplying(node):
                self.define(
                    node.result, multiplied_in_halves(self, with_operands(node, list(map(self.operand, node.operands))))
                )
            else:
                self.keep(node)
        self._reductions = ReductionGradients(self, inner)
        self._parts = defaultdict[Value, list[Operand]](list)
        """The terms of each value's gradient, in that value's dimensions."""

    def backward(self, given: Sequence[Value], wanted: Sequence[Value]) -> Computation:
        nodes, varying = list(self.nodes), set(wanted)
        for node in nodes:
            if is_differentiable(node) and any(operand.value in varying for operand in node.operands):
                varying.add(node.result)
        seeds = [self._like(value) for value in given]
        for value, seed in zip(given, seeds, strict=True):
            if value in self._copied:  # An empty output has no node.
                self._add(self._copied[value], Operand(seed, value.dimensions))
        for node in reversed(nodes):
            if node.result in varying and node.result in self._parts:
                gradient = self._total(node.result)
                for position, operand in enumerate(node.operands):
                    if operand.value in varying and (part := self._gradient(node, position, gradient)):
                        self._add(operand, part)
        outputs = [self._like(value) for value in wanted]
        for value, output in zip(wanted, outputs, strict=True):
            if self.table.volume(value.dimensions):
                self.write(output, self._total(value))
        inputs = sorted([*self._forward.inputs, *seeds], key=lambda value: value.number in self._forward.constants)
        return self.computation(inputs, outputs, self._forward.constants)

    def _like(self, value: Value) -> Value:
        return self.new_value(value.dtype, self.table.shape_of(value.dimensions))

    def _total(self, value: Value) -> Operand:
        if not (parts := self._parts[value]):
            return self.traced_map(lambda: 0, [], value.dimensions, value.dtype)
        return self.sum([(1, part) for part in parts], value.dimensions, value.dtype)

    def _add(self, read: Operand, part: Operand) -> None:
        """Add to the gradient of a value. The `part` is in the modes in which that was `read`, and may have others."""
        value, modes = read
        kept = list(dict.fromkeys(modes))
        if not set(part.modes) <= set(kept):
            part = self.product([(part, False)], [mode for mode in part.modes if mode in kept], part.value.dtype)
        part = self.map(conversion(part.value.dtype, value.dtype), [part], kept)
        if len(kept) < len(modes):
            cuts = [Cut(whole, 0, 1, mode) for whole, mode in zip(value.dimensions, modes, strict=True)]
            self._parts[value].append(self.padding(part, cuts, value.dimensions))
        else:
            self._parts[value].append(Operand(part.value, tuple(value.dimensions[modes.index(m)] for m in part.modes)))

    def _gradient(self, node: Node, position: int, gradient: Operand) -> Operand | None:
        """The gradient of one operand, before any sum over the modes that it lacks."""
        modes, kept = node.operands[position].modes, node.result.dimensions
        match node:
            case Window(_, cuts):
                return self.padding(gradient, cuts, modes)
            case Padding(_, cuts):
                return self.window(gradient, cuts, modes)
            case Reshape(_, order):
                return self.reshape(gradient, kept, order)
            case BlockProduct(operands, table):
                others = [operand for n, operand in enumerate(operands) if n != position]
                return self.block_product(table.gradient(position), [*others, gradient], modes)
            case Sum(terms):
                return self.sum([(terms[position].coefficient.conjugate(), gradient)], kept, node.dtype)
        assert isinstance(node, Einsum)
        if function := function_of(node):
            if (found := gradient_function(function, position)) is None:
                return None
            operands = (*node.operands, gradient)
            return self.map(found[0], [operands[n] for n in found[1]], kept)
        assert node.product is not None
        if node.product._replace(factors=()) != ORDINARY:
            return self._reductions.gradient(node, position, gradient)
        # A factor's gradient has the others conjugated, and is itself conjugated if the factor was.
        conjugated = conjugations(node.product)
        factors = [(x, conjugated[n] == conjugated[position]) for n, x in enumerate(node.operands) if n != position]
        factors.append((gradient, conjugated[position]))
        spanned = {mode for operand, _ in factors for mode in operand.modes}
        return self.product(factors, [mode for mode in dict.fromkeys(modes) if mode in spanned], node.dtype)
