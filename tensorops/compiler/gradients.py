"""The backward pass of a contraction, along the tree of its path. Pure.

It computes the intermediates again, and then takes each step back with one product for each of the step's operands.
That is three times the arithmetic of the forward pass at most, and only the operands are kept in between.
Where the intermediates do not fit together, it keeps some as checkpoints and computes the others once more from those.
Each level of checkpoints costs up to one more forward pass.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorops.base.layout import packed_layout
from tensorops.base.options import Precision
from tensorops.compiler.schedule import Body, Schedule
from tensorops.compiler.steps import Step, Temporary, Tensor, product_step
from tensorops.paths.tree import Network, Tree, volume
from tensorops.scalar.operators import UnaryOperator

_GRADIENT = -1
"""The version of a node that holds its gradient."""


class Descent(NamedTuple):
    """A node's gradient is its parent's times the conjugate of its sibling, if it has one."""

    node: int
    parent: int
    siblings: tuple[int, ...]


def route(tree: Tree, wanted: Iterable[int], checkpoint_levels: int = 0) -> list[int | Descent]:
    """For the gradients of some operands, in order: nodes to compute, and descents. Each reads the latest values."""
    followed, unwritten, backwards = tree.above(wanted), set[int](), list[int | Descent]()
    for node, descends in reversed([*_sweeps(tree, tree.steps, checkpoint_levels)]):
        children = tree.children[node]
        if descends:
            for child in filter(followed.__contains__, reversed(children)):
                backwards.append(descent := Descent(child, node, tuple(n for n in children if n != child)))
                unwritten.update(descent.siblings)
        elif node in unwritten:
            backwards.append(node)
            unwritten.remove(node)
            unwritten.update(children)
    return backwards[::-1]


def _sweeps(tree: Tree, steps: Sequence[int], levels: int) -> Iterator[tuple[int, bool]]:
    """Run forwards up to the last segment, and then back through each. Only values that cross segments live long."""
    if len(steps) == 1:
        yield steps[0], True
        return
    segments = _segments(tree, steps, levels) if levels else [[node] for node in steps]
    yield from ((node, False) for segment in segments[:-1] for node in segment)
    for segment in reversed(segments):
        yield from _sweeps(tree, segment, levels - 1)


def _segments(tree: Tree, steps: Sequence[int], levels: int) -> list[list[int]]:
    """Of about equal memory, and so many that each level holds about as much as the next."""
    sizes = [volume(tree.modes[node], tree.network.extents) for node in steps]
    length = sum(sizes) / math.ceil(len(steps) ** (1 / (levels + 1)))
    starts = dict(zip(steps, itertools.accumulate(sizes, initial=0), strict=False))
    return [list(nodes) for _, nodes in itertools.groupby(steps, key=lambda node: starts[node] // length)]


def gradient_modes(network: Network, terms: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """For each operand, the modes along which its gradient varies, each once: those that it shares."""
    uses = network.uses()
    return [
        tuple(mode for mode in dict.fromkeys(term) if mode in present and uses[mode] > 1)
        for term, present in zip(terms, network.terms, strict=True)
    ]


class GradientSchedule(Schedule):
    """It reads the result's gradient in the result's place. The pointers of `gradients` follow that one.

    Slices add to the gradients, which must then start as zeros. The call's scalar multiplies them all.
    """

    def _fill(self, folded: Sequence[int]) -> None:
        source, tree = self._source, self._tree
        self._read_product()
        self._lay_out(folded)
        if len(tree.children) == 1 and source.options.precision is not Precision.STRICT:
            self._heavy = {tree.root}  # As in the forward pass, a single step reads halves.
        modes = gradient_modes(tree.network, source.task.equation.inputs)
        dtype, device = self._dtype(half=not self.in_parts), self.result.layout.device
        self.gradients = {
            node: Tensor(modes[node], packed_layout(source.task.equation.shape_of(modes[node]), dtype, device), spot)
            for spot, node in enumerate(source.signature.wanted, len(source.signature.inputs) + 1)
        }
        self.folding = self._steps_of(folded, tree.network.extents)
        self.bodies = {shape: Body(self._backward(self._extents_of(shape))) for shape in self.slicing.shapes()}

    @property
    def call_tensors(self) -> list[Tensor]:
        return [*super().call_tensors, *self.gradients.values()]

    def _backward(self, extents: Sequence[int]) -> list[Step]:
        tree, product, steps, versions = self._tree, self._product, [], Counter[int]()
        found = {tree.root: self._cut(self.result, extents)}
        if self.in_parts:  # A step that adds to a gradient cannot take the call's scalar too.
            scaled = self._own_gradient(tree.root, extents)
            steps.append(product_step(product, [found[tree.root]], scaled, self._dtype(False), scaled=True))
            found[tree.root] = scaled
        for move in route(tree, self.gradients, self._source.checkpoint_levels):
            if isinstance(move, int):  # From conjugated factors, since only its conjugate is read.
                versions[move] += 1
                *factors, value = (self._conjugate(n, extents, versions[n]) for n in (*tree.children[move], move))
                steps.append(product_step(product, factors, value, self._dtype(move in self._heavy)))
                continue
            node, parent, siblings = move
            factors = [found[parent], *(self._conjugate(n, extents, versions[n]) for n in siblings)]
            is_operand = node in self.gradients
            found[node] = self._cut(self.gradients[node], extents) if is_operand else self._own_gradient(node, extents)
            addend = found[node] if is_operand and self.in_parts else None
            dtype = self._dtype(half=parent in self._heavy and not addend)
            steps.append(
                product_step(product, factors, found[node], dtype, addend, parent == tree.root and not self.in_parts)
            )
        return steps

    def _own_gradient(self, node: int, extents: Sequence[int]) -> Tensor:
        """Laid out as the intermediate: an order that suits a step suits the steps back, on the same three tensors."""
        value = self._tensor(node, extents)
        return value._replace(spot=Temporary(node, value.layout.nbytes, _GRADIENT))

    def _conjugate(self, node: int, extents: Sequence[int], version: int) -> Tensor:
        tensor = self._tensor(node, extents)
        if isinstance(tensor.spot, Temporary):
            return tensor._replace(spot=tensor.spot._replace(version=version))
        if self._source.task.dtype.kind != "c":
            return tensor
        plain = tensor.operator is UnaryOperator.IDENTITY
        return tensor._replace(operator=UnaryOperator.CONJ if plain else UnaryOperator.IDENTITY)
