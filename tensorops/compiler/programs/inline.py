"""The pass that joins elementwise nodes into kernels, and into the reductions that read them.

A value that several kernels read, or one kernel in several transpositions, is computed again in each where that is
quicker than a trip to memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.compiler.programs.extremes import compared_values
from tensorops.compiler.programs.nodes import constant_values, count_readers, is_elementwise, modes_of, reads_once
from tensorops.ir.builder import Rewriter, applied_to_operands, conjugations, function_of
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Sum
from tensorops.ir.modes import ModeTable
from tensorops.runtime.device import Rates
from tensorops.scalar.composing import Composer
from tensorops.scalar.formula import Reduce
from tensorops.scalar.operators import BinaryOperator, UnaryOperator

MOST_TENSORS, _MOST_STEPS = 32, 128
"""What one kernel may read, and how many operators it may apply."""
_QUICK_OPERATORS = {BinaryOperator.ADD, BinaryOperator.SUB, BinaryOperator.MUL, UnaryOperator.NEG}
_SLOW_OPERATOR = 8
"""Any other operator counts as this many."""


class ElementCosts(NamedTuple):
    """In seconds."""

    byte: float
    cached_load: float
    """An element of a small tensor that is broadcast."""
    operator: float
    launch: float
    broadcasts_late: bool
    """Whether work on small tensors is done before they are broadcast, as NumPy does it."""

    @classmethod
    def of(cls, rates: Rates, on_host: bool) -> "ElementCosts":
        byte = 1 / rates.bytes_per_second
        if on_host:
            return cls(byte, 0, 1.5 / rates.plain_flops, 25e-6, True)
        return cls(byte, 1.5 * byte, 3 / rates.plain_flops, 2.5e-6, False)


class _Effort(NamedTuple):
    seconds: float
    tensors: int


@dataclass(eq=False)
class _Kernel:
    """A node that is computed for its own sake, while the nodes that it reads are joining it."""

    points: int
    is_constant: bool
    steps: int
    loads: set[Operand] = field(default_factory=set)


def inline(computation: Computation, table: ModeTable, costs: ElementCosts) -> Computation:
    """Afterwards every sum is a function, but for the copies to the outputs."""
    inlined = {node.result.number: node for node in _Inliner(computation, table, costs).choose()}
    writer = Rewriter(computation, table)
    for node in computation.nodes:
        if node.result.number in inlined:
            continue
        joins = any(operand.value.number in inlined for operand in node.operands)
        if joins or (isinstance(node, Sum) and node.result not in computation.output_set):
            writer.define(node.result, _joined(writer, node, inlined))
        else:
            writer.keep(node)
    return writer.finish()


class _Inliner:
    """Goes from the outputs back, so that all the kernels that would read a value are known when its turn comes."""

    def __init__(self, computation: Computation, table: ModeTable, costs: ElementCosts) -> None:
        self._computation, self._table, self._costs = computation, table, costs
        self._constants, readers = constant_values(computation), count_readers(computation)
        self._efforts: dict[int, _Effort] = {}
        """For each elementwise value, what one element takes if all that is cheap to compute again has joined it."""
        for node in filter(is_elementwise, computation.nodes):
            points, parts = self._size(node.result.dimensions), []
            for value, modes in set(node.operands):
                load = _Effort(self._load(Operand(value, modes), points), 1)
                again = self._efforts.get(value.number, load)
                parts.append(again if readers[value.number] == 1 and self._size(modes) == points else min(load, again))
            seconds, tensors = sum(part.seconds for part in parts), sum(part.tensors for part in parts)
            effort = _Effort(seconds + _operators(node) * costs.operator, tensors)
            self._efforts[node.result.number] = effort if tensors <= MOST_TENSORS else self._effort_alone(node)

    def _effort_alone(self, node: Node) -> _Effort:
        """With all its operands in memory."""
        points, operands = self._size(node.result.dimensions), set(node.operands)
        loading = sum(self._load(operand, points) for operand in operands)
        return _Effort(loading + _operators(node) * self._costs.operator, len(operands))

    def _size(self, modes: Sequence[int]) -> int:
        return self._table.volume(set(modes))

    def _load(self, operand: Operand, points: int) -> float:
        size = self._size(operand.modes)
        from_memory = operand.value.dtype.itemsize * self._costs.byte * size / points
        return max(from_memory, self._costs.cached_load if size > 1 else 0)

    def choose(self) -> list[Node]:
        uses = defaultdict[int, dict[tuple[_Kernel, Operand], None]](dict)
        stored = {value.number for value in compared_values(self._computation)}
        chosen, outputs = [], self._computation.output_set
        for node in reversed(self._computation.nodes):
            number = node.result.number
            own = uses.pop(number, {})
            if number in self._efforts and number not in stored and own and self._should_join(node, list(own)):
                chosen.append(node)
                for kernel, use in own:
                    kernel.loads.discard(use)
                    kernel.steps += _operators(node, weighted=False)
                    for operand in _operands_for(node, use):
                        kernel.loads.add(operand)
                        uses[operand.value.number][kernel, operand] = None
                continue
            points, steps = self._size(modes_of(node)), _operators(node, weighted=False)
            kernel = _Kernel(points, number in self._constants, steps, set(node.operands))
            for position, operand in enumerate(node.operands):
                if node.result not in outputs and (is_elementwise(node) or reads_once(node, position)):
                    uses[operand.value.number][kernel, operand] = None
                else:
                    stored.add(operand.value.number)
        return chosen

    def _should_join(self, node: Node, uses: Sequence[tuple[_Kernel, Operand]]) -> bool:
        size, (seconds, tensors) = self._size(node.result.dimensions), self._efforts[node.result.number]
        by_kernel = defaultdict[_Kernel, list[Operand]](list)
        for kernel, use in uses:
            by_kernel[kernel].append(use)
        for kernel, own in by_kernel.items():
            loads = kernel.loads.difference(own).union(*(_operands_for(node, use) for use in own))
            if len(loads) > MOST_TENSORS or kernel.steps + len(own) * _operators(node, weighted=False) > _MOST_STEPS:
                return False
        is_folded = node.result.number in self._constants and not all(kernel.is_constant for kernel in by_kernel)
        if is_folded and any(self._size(operand.modes) >= size for operand in node.operands):
            return False
        if len(uses) == 1 and uses[0][0].points <= size:
            return True
        has_room = all(len(x.loads) + len(own) * (tensors - 1) <= MOST_TENSORS for x, own in by_kernel.items())
        again = seconds if has_room else self._effort_alone(node).seconds
        joined = sum(again * (size if self._costs.broadcasts_late else kernel.points) for kernel, _ in uses)
        apart = self._costs.launch + size * (seconds + node.result.dtype.itemsize * self._costs.byte)
        return joined <= apart + sum(kernel.points * self._load(use, kernel.points) for kernel, use in uses)


def _operators(node: Node, weighted: bool = True) -> int:
    if function := function_of(node):
        slow = sum(bool(step.arguments) and step.action not in _QUICK_OPERATORS for step in function.steps)
        return len(function.steps) + weighted * slow * (_SLOW_OPERATOR - 1)
    return len(node.operands)


def _operands_for(node: Node, use: Operand) -> list[Operand]:
    """An elementwise node's operands, in the modes of a kernel that reads its result as `use`."""
    names = dict(zip(node.result.dimensions, use.modes, strict=True))
    return [Operand(value, tuple([names[mode] for mode in modes])) for value, modes in node.operands]


def _joined(writer: Rewriter, root: Node, inlined: dict[int, Node]) -> Operand:
    composer, places = Composer(), dict[Operand, int]()

    def element(use: Operand) -> int:
        if use not in places:
            if node := inlined.get(use.value.number):
                computed = _computed(composer, node, list(map(element, _operands_for(node, use))))
                places[use] = composer.converted(computed, node.result.dtype)
            else:
                places[use] = composer.argument(writer.operand(use), use.value.dtype)
        return places[use]

    term = _computed(composer, root, list(map(element, root.operands)))
    if not (isinstance(root, Einsum) and root.reduced_modes):
        function, operands = composer.function(composer.converted(term, root.result.dtype))
        return writer.map(function, operands, root.result.dimensions)  # type: ignore[arg-type]
    assert isinstance(root.body, Reduce)
    function, loads = composer.function(term)
    spanned = {mode for _, modes in loads for mode in modes}  # type: ignore[misc, has-type]
    extents = tuple((mode, writer.table.extents[mode]) for mode in root.reduced_modes if mode not in spanned)
    body = replace(root.body, arguments=(applied_to_operands(function),), extents=extents)
    return writer.add(replace(root, operands=tuple(loads), body=body))  # type: ignore[arg-type]


def _computed(composer: Composer, node: Node, elements: Sequence[int]) -> int:
    """One element of a node, or one term of it if it reduces."""
    if function := function_of(node):
        return composer.apply(function, *elements)
    assert isinstance(node, Einsum | Sum)
    first, *others = (composer.converted(element, node.dtype) for element in elements)
    if isinstance(node, Sum):
        total = _scaled(composer, first, node.terms[0].coefficient, node.dtype)
        for element, term in zip(others, node.terms[1:], strict=True):
            sign = -1 if term.coefficient == -1 else 1
            adding = BinaryOperator.SUB if sign < 0 else BinaryOperator.ADD
            total = composer.apply(adding, total, _scaled(composer, element, sign * term.coefficient, node.dtype))
        return total
    assert node.product is not None
    product, *factors = (
        composer.apply(UnaryOperator.CONJ, element) if conjugated else element
        for element, conjugated in zip((first, *others), conjugations(node.product), strict=True)
    )
    for factor in factors:
        product = composer.apply(BinaryOperator.MUL, product, factor)
    return product


def _scaled(composer: Composer, element: int, coefficient: complex, dtype: dtypes.DType) -> int:
    if coefficient in (1, -1):
        return element if coefficient == 1 else composer.apply(UnaryOperator.NEG, element)
    return composer.apply(BinaryOperator.MUL, composer.literal(coefficient, dtype), element)
