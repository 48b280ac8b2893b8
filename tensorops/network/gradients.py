"""The backward pass of a contraction, along the tree of its path. Pure.

It computes the intermediates again, and then takes each step back with one product for each of the step's operands.
That is three times the arithmetic of the forward pass at most, and only the operands are kept in between.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorops.network.schedule import Body, Schedule
from tensorops.network.steps import Step, Temporary, Tensor, product_step
from tensorops.network.tree import Network, Tree
from tensorops.problem.layout import packed_layout
from tensorops.problem.operators import UnaryOperator
from tensorops.problem.options import Precision


class Descent(NamedTuple):
    """A node's gradient is its parent's times the conjugate of its sibling, if it has one."""

    node: int
    parent: int
    siblings: tuple[int, ...]


def route(tree: Tree, wanted: Iterable[int]) -> tuple[list[int], list[Descent]]:
    """For the gradients of some operands: the steps to compute again, and then the way down from the root."""
    followed, read, descents = tree.above(wanted), set[int](), []
    for parent in reversed(tree.steps):
        children = tree.children[parent]
        for node in filter(followed.__contains__, children):
            descents.append(Descent(node, parent, tuple(other for other in children if other != node)))
            read.update(descents[-1].siblings)
        read.update(children if parent in read else ())
    return [node for node in tree.steps if node in read], descents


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
        tree, product, steps = self._tree, self._product, []
        again, descents = route(tree, self.gradients)
        for node in again:  # From conjugated factors, since only their conjugates are read.
            factors = [self._conjugate(child, extents) for child in tree.children[node]]
            steps.append(product_step(product, factors, self._tensor(node, extents), self._dtype(node in self._heavy)))
        found = {tree.root: self._cut(self.result, extents)}
        if self.in_parts:  # A step that adds to a gradient cannot take the call's scalar too.
            scaled = self._own_gradient(tree.root, extents)
            steps.append(product_step(product, [found[tree.root]], scaled, self._dtype(False), scaled=True))
            found[tree.root] = scaled
        for node, parent, siblings in descents:
            factors = [found[parent], *(self._conjugate(sibling, extents) for sibling in siblings)]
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
        return value._replace(spot=Temporary(-node, value.layout.nbytes))

    def _conjugate(self, node: int, extents: Sequence[int]) -> Tensor:
        tensor = self._tensor(node, extents)
        if isinstance(tensor.spot, Temporary) or self._source.task.dtype.kind != "c":
            return tensor
        plain = tensor.operator is UnaryOperator.IDENTITY
        return tensor._replace(operator=UnaryOperator.CONJ if plain else UnaryOperator.IDENTITY)
