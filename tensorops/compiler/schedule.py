"""The problems that make up one call, in order, and where each finds its tensors. Pure."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.layout import Layout, packed_layout, slowest_first
from tensorops.base.options import Options, Precision
from tensorops.compiler import scaling
from tensorops.compiler.layouts import Order, choose_orders
from tensorops.compiler.steps import Step, Temporary, Tensor, make_step, product_step
from tensorops.ir.task import Task
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Tree, volume
from tensorops.scalar.formula import Factor, Product, as_product
from tensorops.scalar.operators import UnaryOperator

_LONGEST_PLAIN_SUM = 64
"""Of slices. A longer one is kept in double precision."""
_HEAVY_POINTS, _HEAVY_REUSE = 2**27, 16


class Form(Enum):
    RESULT = auto()
    PARTS = auto()
    """Sums over ranges of slices, which are put together elsewhere."""
    SCALED_PARTS = auto()
    """One slice at a time, with every tensor kept in range."""


class CallSignature(NamedTuple):
    """All that a plan depends on in a call."""

    inputs: tuple[Layout, ...]
    """The operands that are not constants, and then C if the call has one."""
    result: Layout
    overlapping: bool = False
    """Whether the result shares memory with an input, so that it must be written last."""
    form: Form = Form.RESULT
    wanted: tuple[int, ...] = ()
    """In a backward pass, the operands whose gradients it writes. `result` is then the gradient that it reads."""

    @property
    def pointer_count(self) -> int:
        return len(self.inputs) + 1 + len(self.wanted)


@dataclass(frozen=True)
class Source:
    """What a schedule is made from, besides the tree and the slicing."""

    task: Task
    signature: CallSignature
    options: Options
    cost_model: PathCostModel
    constants: Mapping[int, Layout] = field(default_factory=dict)
    checkpoint_levels: int = 0
    """Of a backward pass."""

    def tensors(self) -> tuple[list[Tensor], Tensor | None, Tensor]:
        """The operands, C and the result."""
        equation, (inputs, result, *_) = self.task.equation, self.signature
        given, held = enumerate(inputs), enumerate(self.constants.values(), self.signature.pointer_count)
        placed = [next(held if position in self.constants else given) for position in range(len(equation.inputs))]
        return (
            [Tensor(modes, layout, spot) for modes, (spot, layout) in zip(equation.inputs, placed, strict=True)],
            next((Tensor(equation.output, c, spot, self.task.addend_operator) for spot, c in given), None),
            Tensor(equation.output, result, len(inputs)),
        )


class Body(NamedTuple):
    """The steps for slices of one shape. If they do not write the result, the others bring it there."""

    steps: list[Step]
    start: Step | None = None
    add: Step | None = None
    finish: Step | None = None


class Schedule:
    """The pointers are those of the call, of the constants, of the `held` buffers, and of the `reserved` ones."""

    def __init__(self, source: Source, tree: Tree, slicing: Slicing, folded: Sequence[int] = ()) -> None:
        """`folded` lists the steps that constants settle, which are no longer among the tree's."""
        self._source, self._tree, self.slicing, self.path = source, tree, slicing, tree.path
        signature = source.signature
        self.held: list[int] = []
        self.reserved: list[int] = []
        self.factors: list[int] = []
        """The pointers of the scaling factors, which come last."""
        self.folding: list[Step] = []
        self.common: list[Step] = []
        self.bodies: dict[tuple[int, ...], Body] = {(): Body([])}
        self.form = signature.form
        self.in_parts = bool(slicing.lengths) or signature.form is not Form.RESULT
        self.call_pointers = signature.pointer_count
        self.operands, self.addend, self.result = source.tensors()
        self._spots: dict[int, int] = {}
        self._factor_of: dict[int, Tensor] = {}
        self._fill(folded)

    def _fill(self, folded: Sequence[int]) -> None:
        source, task = self._source, self._source.task
        if 0 in task.result_shape:
            return
        if len(self._tree.steps) == 1 and not (folded or self.in_parts):
            inputs = [*self.operands, *filter(None, [self.addend])]
            dtype = dtypes.arithmetic(task.dtype) if source.options.precision is Precision.STRICT else task.dtype
            self.bodies[()].steps.append(make_step(inputs, self.result, task.formula_for(len(inputs)), dtype, True))
            return
        self._read_product()
        if empty := [operand for operand in self.operands if 0 in operand.layout.shape]:
            step = product_step(self._product, empty[:1], self.result, task.dtype, self.addend, True)
            self.bodies[()].steps.append(step)
        else:
            self._schedule_tree(folded)

    def _read_product(self) -> None:
        product = as_product(self._source.task.formula)
        assert product is not None
        self._product = product
        self.operands = [t._replace(operator=f.operator) for t, f in zip(self.operands, product.factors, strict=True)]

    @property
    def call_tensors(self) -> list[Tensor]:
        return [*self.operands, *filter(None, [self.addend]), self.result]

    @property
    def stages(self) -> Iterator[list[Step]]:
        yield from (self.folding, self.common)
        for body in self.bodies.values():
            yield body.steps
            yield from ([step] for step in body[1:] if step)

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for step in stage]

    @property
    def flops(self) -> int:
        """Of one call."""
        repeated = (
            self.slicing.count_of(shape) * s.problem.flops for shape, body in self.bodies.items() for s in body.steps
        )
        return sum(step.problem.flops for step in self.common) + sum(repeated)

    def _new_pointer(self, sizes: list[int], nbytes: int) -> int:
        sizes.append(nbytes)
        before = self.call_pointers + len(self._source.constants) + len(self.held) + len(self.reserved)
        return before + len(self.factors) - 1

    def _lay_out(self, folded: Sequence[int]) -> None:
        """Settle the order and the type of each intermediate, and hold those that constants settle."""
        tree, slicing = self._tree, self.slicing
        fixed = {node: self._order_of(operand) for node, operand in enumerate(self.operands)}
        whole = tree.with_steps([*folded, *tree.steps])
        self._orders = choose_orders(
            whole, slicing.extents, fixed | {tree.root: self._order_of(self.result)}, self._source.cost_model
        )
        self._heavy = set(filter(self._is_heavy, whole.steps))
        self._halves = self._heavy.union(*(tree.children[node] for node in self._heavy))
        self._set_aside(tree.feeding(dict.fromkeys(tree.steps)), self.held)

    def _set_aside(self, nodes: Iterable[int], sizes: list[int]) -> None:
        for node in nodes:
            if node not in self._spots:
                self._spots[node] = self._new_pointer(sizes, self._tensor(node, self.slicing.extents).layout.nbytes)

    def _schedule_tree(self, folded: Sequence[int]) -> None:
        tree, slicing = self._tree, self.slicing
        self._lay_out(folded)
        varying = slicing.varying(tree) if slicing.lengths else set(tree.steps)
        each = dict.fromkeys(node for node in tree.steps if node in varying)
        self._set_aside(tree.feeding(each), self.reserved)
        if self.in_parts:
            self._reserve_parts()
        if self._source.signature.form is Form.SCALED_PARTS:
            layout = packed_layout((), dtypes.real_part(self.part_dtype), self.result.layout.device)
            self._factor_of = {
                n: Tensor((), layout._replace(alignment=layout.nbytes), self._new_pointer(self.factors, layout.nbytes))
                for n in tree.steps
            }
        extents = tree.network.extents
        self.folding = self._steps_of(folded, extents)
        self.common = self._steps_of((node for node in tree.steps if node not in varying), extents)
        self.bodies = {shape: self._body(each, shape) for shape in slicing.shapes()}

    def _reserve_parts(self) -> None:
        """A buffer for one slice's result and, if several add up, another for their total."""
        arithmetic, slicing = dtypes.arithmetic(self._source.task.dtype), self.slicing
        adds = slicing.terms > 1 and self._source.signature.form is not Form.SCALED_PARTS
        widens = (
            adds and slicing.terms > _LONGEST_PLAIN_SUM and dtypes.is_inexact(arithmetic) and not self._product.multiply
        )
        self.part_dtype = dtypes.promote([arithmetic, dtypes.FLOAT64]) if widens else arithmetic
        elements = int(volume(self._tree.network.output, slicing.extents))
        self._spots[self._tree.root] = self.part_pointer = self._new_pointer(
            self.reserved, elements * arithmetic.itemsize
        )
        if adds:
            self.part_pointer = self._new_pointer(self.reserved, elements * self.part_dtype.itemsize)

    def _order_of(self, tensor: Tensor) -> Order:
        shape, strides = tensor.layout[:2]
        return tuple(dict.fromkeys(tensor.modes[axis] for axis in slowest_first(strides) if shape[axis] != 1))

    def _is_heavy(self, node: int) -> bool:
        """Whether a step of a half-precision network gains so much from tensor cores that its tensors are halves."""
        source, tree, extents = self._source, self._tree, self.slicing.extents
        if (
            source.task.dtype not in dtypes.HALVES
            or self._product.multiply
            or source.signature.form is Form.SCALED_PARTS
        ):
            return False
        if source.options.precision is not Precision.FULL:
            return source.options.reduced_precision
        largest = max(volume(tree.modes[tensor], extents) for tensor in (node, *tree.children[node]))
        return not source.cost_model.on_host and volume(tree.spanned(node), extents) >= max(
            _HEAVY_POINTS, _HEAVY_REUSE * largest
        )

    def _dtype(self, half: bool) -> DType:
        return self._source.task.dtype if half else dtypes.arithmetic(self._source.task.dtype)

    def _tensor(self, node: int, extents: Sequence[int]) -> Tensor:
        if node < len(self.operands):
            return self._cut(self.operands[node], extents)
        modes, half = self._orders[node], node in self._halves and node != self._tree.root
        layout = packed_layout([extents[mode] for mode in modes], self._dtype(half), self.result.layout.device)
        return Tensor(modes, layout, self._spots.get(node, Temporary(node, layout.nbytes)))

    def _cut(self, tensor: Tensor, extents: Sequence[int]) -> Tensor:
        """The part of one of the call's tensors that lies in a slice."""
        if not (moves := self.moves(tensor)):
            return tensor
        layout, lengths = tensor.layout, self.slicing.lengths
        shape = tuple(min(own, extents[mode]) for mode, own in zip(tensor.modes, layout.shape, strict=True))
        alignment = math.gcd(layout.alignment, *(lengths[mode] * stride for mode, stride in moves))
        return tensor._replace(layout=layout._replace(shape=shape, alignment=alignment))

    def moves(self, tensor: Tensor) -> list[tuple[int, int]]:
        """The (mode, stride) pairs by which a tensor's pointer moves from slice to slice."""
        axes = zip(tensor.modes, *tensor.layout[:2], strict=True)
        return [(mode, stride) for mode, extent, stride in axes if mode in self.slicing.lengths and extent > 1]

    def _steps_of(self, nodes: Iterable[int], extents: Sequence[int]) -> list[Step]:
        steps = []
        for node in nodes:
            factors = [self._tensor(child, extents) for child in self._tree.children[node]]
            last = node == self._tree.root and not self.in_parts
            output, dtype = self.result if last else self._tensor(node, extents), self._dtype(node in self._heavy)
            steps.append(product_step(self._product, factors, output, dtype, self.addend if last else None, last))
            if node in self._factor_of:
                steps += scaling.normalising_steps(output, self._factor_of[node])
        return steps

    def _extents_of(self, shape: tuple[int, ...]) -> list[int]:
        cut = dict(zip(self.slicing.lengths, shape, strict=True))
        return [cut.get(mode, extent) for mode, extent in enumerate(self.slicing.extents)]

    def _body(self, nodes: Iterable[int], shape: tuple[int, ...]) -> Body:
        extents = self._extents_of(shape)
        body = Body(self._steps_of(nodes, extents))
        if not self.in_parts:
            return body
        part = total = self._tensor(self._tree.root, extents)
        if part.spot != self.part_pointer:
            layout = packed_layout(part.layout.shape, self.part_dtype, part.layout.device)
            total = Tensor(part.modes, layout, self.part_pointer)
            start, add = (product_step(self._product, [part], total, self.part_dtype, c) for c in (None, total))
            body = body._replace(start=start, add=add)
        if self._source.signature.form is Form.RESULT:
            result, addend = self._cut(self.result, extents), self.addend and self._cut(self.addend, extents)
            body = body._replace(finish=product_step(self._product, [total], result, self.part_dtype, addend, True))
        return body


def copy_step(source: Layout, target: Layout) -> Step:
    modes = tuple(range(len(source.shape)))
    formula = Product((Factor(0, UnaryOperator.IDENTITY),)).node
    return make_step([Tensor(modes, source, 0)], Tensor(modes, target, 1), formula, target.dtype)
