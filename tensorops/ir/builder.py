"""Building a program's computation node by node. A node that equals an earlier one is not added again.

Nodes are equal whatever their modes, the order of a product's factors, or the order of their results' axes. No value of
a program has an axis of extent 1, and only an input or an output may be empty.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tensorops.base.dtypes import DType
from tensorops.ir.canonical import canonical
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
    Summand,
    Value,
    Window,
)
from tensorops.ir.modes import ModeTable
from tensorops.problem.blocks import BlockTable
from tensorops.scalar import formula as tree
from tensorops.scalar.composing import flattened
from tensorops.scalar.formula import Apply, Factor, Formula, Load, Position, Product, Reduce
from tensorops.scalar.function import Function
from tensorops.scalar.operators import BinaryOperator, UnaryOperator
from tensorops.scalar.specialising import specialise

AnyNode = TypeVar("AnyNode", bound=Node)
ORDINARY = Product(())
"""Sums of products in ordinary arithmetic."""
UNNUMBERED = -1
"""The number of a result that has not been added yet."""

_LARGEST_COEFFICIENT = 2.0**24
_COMMUTATIVE = {BinaryOperator[name] for name in ("ADD", "MUL", "MAX", "MIN", "EQ", "NE", "AND", "OR", "XOR")}

Conjugable = tuple[Operand, bool]
"""A factor, and whether it is conjugated."""


class Builder:
    """Each method takes operands in the caller's modes, and returns the result as an operand in the same modes."""

    def __init__(self, table: ModeTable, first_number: int = 0) -> None:
        self.table, self.nodes = table, list[Node]()
        self._numbers, self._known = itertools.count(first_number), dict[Node, Value]()
        self.requests = Counter[Value]()
        """How often each node's result has been asked for."""

    def new_value(self, dtype: DType, shape: Iterable[int]) -> Value:
        return Value(next(self._numbers), dtype, self.table.for_shape(shape))

    def product(
        self,
        factors: Sequence[Conjugable],
        kept: Sequence[int],
        dtype: DType,
        like: Product = ORDINARY,
        result_dtype: DType | None = None,
    ) -> Operand:
        """Multiply the factors and reduce the modes that are not kept, with the operators of `like`."""
        factors = [(operand, conjugated and operand.value.dtype.kind == "c") for operand, conjugated in factors]
        labelled = [((operand.value.number, conjugated), operand.modes) for operand, conjugated in factors]
        factors = [factors[position] for position in canonical(labelled, kept)[1][0].order]
        operators = [UnaryOperator.CONJ if conjugated else UnaryOperator.IDENTITY for _, conjugated in factors]
        body = like._replace(factors=tuple(map(Factor, itertools.count(), operators))).body
        result = Value(UNNUMBERED, result_dtype or dtype, tuple(kept))
        return self.add(Einsum(tuple([operand for operand, _ in factors]), body, result, dtype))

    def sum(self, terms: Sequence[tuple[complex, Operand]], kept: Sequence[int], dtype: DType) -> Operand:
        """Add up the operands, each times its coefficient. One that lacks a mode is broadcast along it."""
        (coefficient, first), *others = terms
        if not others and (coefficient, first.value.dtype, sorted(first.modes)) == (1, dtype, sorted(kept)):
            return first
        if len(terms) == 2:  # With more terms, their order decides the rounding.
            labelled = [((one.value.number, factor.real, factor.imag), one.modes) for factor, one in terms]
            terms = [terms[position] for position in canonical(labelled, kept)[1][0].order]
        summands = tuple([Summand(operand, coefficient=coefficient) for coefficient, operand in terms])
        return self.add(Sum(summands, Value(UNNUMBERED, dtype, tuple(kept)), dtype))

    def map(self, function: Function, operands: Sequence[Operand], kept: Sequence[int]) -> Operand:
        if not function.steps and sorted(operands[function.result].modes) == sorted(kept):
            return operands[function.result]
        if (
            len(function.steps) == 1
            and function.steps[0].action in _COMMUTATIVE
            and function.steps[0].arguments == (0, 1)
        ):
            operands = sorted(operands, key=lambda operand: operand.value.number)
        result = Value(UNNUMBERED, function.dtype, tuple(kept))
        return self.add(Einsum(tuple(operands), applied_to_operands(function), result, function.dtype))

    def traced_map(
        self, function: Callable[..., Any], operands: Sequence[Operand], kept: Sequence[int], dtype: DType
    ) -> Operand:
        """Apply a Python function of elements, and convert its result to `dtype`."""
        typed, read = flattened(specialise(function, [operand.value.dtype for operand in operands], result=dtype))
        return self.map(typed, [operands[position] for position in read], kept)

    def window(self, whole: Operand, cuts: Sequence[Cut], kept: Sequence[int]) -> Operand:
        return self.add(Window((whole,), tuple(cuts), Value(UNNUMBERED, whole.value.dtype, tuple(kept))))

    def padding(self, part: Operand, cuts: Sequence[Cut], kept: Sequence[int]) -> Operand:
        return self.add(Padding((part,), tuple(cuts), Value(UNNUMBERED, part.value.dtype, tuple(kept))))

    def reshape(self, operand: Operand, order: Sequence[int], kept: Sequence[int]) -> Operand:
        return self.add(Reshape((operand,), tuple(order), Value(UNNUMBERED, operand.value.dtype, tuple(kept))))

    def block_product(self, table: BlockTable, factors: Sequence[Operand], kept: Sequence[int]) -> Operand:
        return self.add(BlockProduct(tuple(factors), table, Value(UNNUMBERED, factors[0].value.dtype, tuple(kept))))

    def add(self, node: Node) -> Operand:
        """Add any node. The number of its result is ignored."""
        kept = node.result.dimensions
        if isinstance(node, Einsum | Sum):
            reduced = node.reduced_modes if isinstance(node, Einsum) else ()
            modes = dict.fromkeys([*[mode for operand in node.operands for mode in operand.modes], *kept, *reduced])
            kept = tuple([mode for mode in modes if mode in kept])
            names = dict(zip(modes, self.table.for_shape(self.table.shape_of(modes)), strict=True))
            node = renamed(node, names, Value(UNNUMBERED, node.result.dtype, kept))
        else:
            node = replace(node, result=node.result._replace(number=UNNUMBERED))
        if (value := self._known.get(node)) is None:
            self._known[node] = value = node.result._replace(number=next(self._numbers))
            self.nodes.append(replace(node, result=value))
        self.requests[value] += 1
        return Operand(value, kept)

    def write(self, output: Value, operand: Operand) -> None:
        """Copy to an output. Every output has such a node, which lowering drops where it can."""
        self.nodes.append(Sum((Summand(operand),), output, output.dtype))

    def computation(self, inputs: Sequence[Value], outputs: Sequence[Value], constants: Iterable[int]) -> Computation:
        """The nodes on which the outputs depend."""
        needed, nodes = {output.number for output in outputs}, []
        for node in reversed(self.nodes):
            if node.result.number in needed:
                needed.update([operand.value.number for operand in node.operands])
                nodes.append(node)
        return Computation(tuple(inputs), tuple(nodes[::-1]), tuple(outputs), frozenset(constants))


class Rewriter(Builder):
    """Builds a computation that has the inputs and the outputs of an `old` one."""

    def __init__(self, old: Computation, table: ModeTable) -> None:
        super().__init__(table, 1 + max((value.number for value in (*old.inputs, *old.outputs)), default=0))
        self._old = old
        self._new: dict[int, tuple[Value, list[int]]] = {}

    def define(self, old: Value, new: Operand) -> None:
        """Say what an old value has become. The operand's modes are that value's dimensions."""
        self._new[old.number] = new.value, [old.dimensions.index(mode) for mode in new.modes]

    def operand(self, old: Operand) -> Operand:
        if old.value.number not in self._new:
            return old
        value, axes = self._new[old.value.number]
        return Operand(value, tuple([old.modes[axis] for axis in axes]))

    def keep(self, node: Node) -> None:
        """Add an old node as it is."""
        operands = list(map(self.operand, node.operands))
        if node.result in self._old.output_set:
            self.write(node.result, operands[0])
        elif isinstance(node, Sum):
            terms = [(term.coefficient, operand) for term, operand in zip(node.terms, operands, strict=True)]
            self.define(node.result, self.sum(terms, node.result.dimensions, node.dtype))
        elif isinstance(node, Einsum) and node.product:
            factors = list(zip(operands, conjugations(node.product), strict=True))
            self.define(
                node.result, self.product(factors, node.result.dimensions, node.dtype, node.product, node.result.dtype)
            )
        else:
            self.define(node.result, self.add(with_operands(node, operands)))

    def finish(self) -> Computation:
        return self.computation(self._old.inputs, self._old.outputs, self._old.constants)


def is_moderate(coefficient: complex) -> bool:
    """Whether a factor may be moved or merged with others. A more extreme one could overflow in another place."""
    return 1 / _LARGEST_COEFFICIENT <= abs(coefficient) <= _LARGEST_COEFFICIENT


def conjugations(product: Product) -> list[bool]:
    """A program's products read each operand once and in order, and at most conjugate it."""
    return [factor.operator is UnaryOperator.CONJ for factor in product.factors]


def applied_to_operands(function: Function) -> Formula:
    return Apply(function, tuple(map(Load, itertools.count(), function.parameters)))


def function_of(node: Node) -> Function | None:
    """The function of a node that `Builder.map` made."""
    if isinstance(node, Einsum) and isinstance(node.body, Apply) and isinstance(node.body.operator, Function):
        return node.body.operator
    return None


def with_operands(node: AnyNode, operands: Sequence[Operand]) -> AnyNode:
    if isinstance(node, Sum):
        terms = [term._replace(operand=operand) for term, operand in zip(node.terms, operands, strict=True)]
        return replace(node, terms=tuple(terms))
    return replace(node, operands=tuple(operands))  # type: ignore[arg-type]


def renamed(node: Einsum | Sum, names: Mapping[int, int], result: Value) -> Einsum | Sum:
    """The node with other names for all its modes, and with a `result` whose dimensions have the old ones."""

    def rule(part: Formula) -> Formula:
        if isinstance(part, Position):
            steps = {new: part.steps[old] for old, new in names.items() if old < len(part.steps)}
            return replace(part, steps=position_steps(steps, names.values()))
        if isinstance(part, Reduce) and part.extents:
            return replace(part, extents=tuple((names[mode], extent) for mode, extent in part.extents))
        return part

    name = names.__getitem__
    node = with_operands(node, [Operand(value, tuple(map(name, modes))) for value, modes in node.operands])
    result = result._replace(dimensions=tuple(map(name, result.dimensions)))
    if isinstance(node, Einsum) and (has_positions(node) or (isinstance(node.body, Reduce) and node.body.extents)):
        return replace(node, body=tree.rewrite(node.body, rule), result=result)
    return replace(node, result=result)


def position_steps(steps: Mapping[int, int], modes: Iterable[int]) -> tuple[int, ...]:
    """The steps of a `Position`, which are listed by mode, in a node with these `modes`."""
    return tuple(steps.get(mode, 0) for mode in range(1 + max(modes, default=-1)))


def has_positions(node: Node) -> bool:
    return isinstance(node, Einsum) and bool(tree.positions(node.body))
