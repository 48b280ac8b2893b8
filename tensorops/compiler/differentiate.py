"""The pass that turns an ordered contraction into the computation of its operands' gradients.

That computes the intermediates again, and then takes each step back with one product for each of the step's operands.
It costs at most three times the arithmetic of the forward pass, and only the operands are kept in between.
Where the intermediates do not fit together, some are kept as checkpoints, and the others are computed once more from
those. Each level of checkpoints costs up to one more forward pass.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.compiler.order import product_node
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Sum, Summand, Value
from tensorops.paths.tree import volume
from tensorops.scalar.operators import UnaryOperator


class _Move(NamedTuple):
    """Compute a step's result again or, given the position of one of its operands, that operand's gradient."""

    step: Einsum
    operand: int | None = None


def differentiate(
    forward: Computation, extents: Sequence[int], wanted: Sequence[int], checkpoint_levels: int, sliced: bool
) -> Computation:
    """Its inputs are those of `forward` and the gradient of its output. Its outputs are the `wanted` inputs' gradients.

    `forward` reads each value once, and ends with the `Sum` that applies alpha. A gradient has only the modes that its
    operand shares with others. If the run is `sliced`, the gradients are wide enough to add slices up in.
    """
    *products, scaling = forward.nodes
    assert isinstance(scaling, Sum)
    folded = [node for node in products if node.result.number in forward.constants]
    steps = [node for node in products[len(folded) :] if isinstance(node, Einsum)]
    numbers, wide, root = forward.unused_numbers(), dtypes.arithmetic(scaling.dtype), steps[-1].result
    modes = shared_modes(forward, extents)
    outputs = {number: Value(next(numbers), wide if sliced else scaling.dtype, modes[number]) for number in wanted}
    nodes: list[Node] = [*folded]
    gradients, conjugates = {root: scaling.result}, dict[Value, Value]()
    if sliced:  # A step that adds to a gradient cannot take the call's scalar too.
        gradients[root] = root._replace(number=next(numbers))
        nodes.append(Sum((Summand(scaling.result.operand, 0),), gradients[root], wide))

    def conjugated(step: Einsum, position: int) -> tuple[Operand, UnaryOperator]:
        """Only the conjugates of intermediates are read, so those are what is computed again."""
        assert step.product is not None
        operand = step.operands[position]
        if operand.value in conjugates:
            return conjugates[operand.value].operand, UnaryOperator.IDENTITY
        is_plain = step.product.factors[position].operator is UnaryOperator.IDENTITY
        return operand, UnaryOperator.CONJ if is_plain and wide.kind == "c" else UnaryOperator.IDENTITY

    for step, position in _moves(steps, extents, outputs.keys(), checkpoint_levels):
        assert step.product is not None
        others = [conjugated(step, other) for other in range(len(step.operands)) if other != position]
        if position is None:
            conjugates[step.result] = step.result._replace(number=next(numbers))
            nodes.append(product_node(step.product, others, conjugates[step.result], step.dtype))
            continue
        # An intermediate's gradient is laid out as the intermediate, since the steps back have the same three tensors.
        value = step.operands[position].value
        gradients[value] = gradient = outputs.get(value.number) or value._replace(number=next(numbers))
        factors = [(gradients[step.result].operand, UnaryOperator.IDENTITY), *others]
        may_overflow = step.dtype == dtypes.FLOAT16 and gradients[step.result].dtype == wide
        dtype = wide if may_overflow or (sliced and value.number in outputs) else step.dtype
        if step.result == root and not sliced:
            unscaled = Value(next(numbers), wide, gradient.dimensions)
            nodes += (
                product_node(step.product, factors, unscaled, dtype),
                Sum((Summand(unscaled.operand, 0),), gradient, wide),
            )
        else:
            nodes.append(product_node(step.product, factors, gradient, dtype))
    return replace(
        forward, inputs=(*forward.inputs, scaling.result), nodes=tuple(nodes), outputs=tuple(outputs.values())
    )


def shared_modes(forward: Computation, extents: Sequence[int]) -> list[tuple[int, ...]]:
    """For each input, the modes along which its gradient varies: those that another input or the output has too."""
    terms = [value.varying_modes(extents) for value in (*forward.inputs, *forward.outputs)]
    uses = Counter(itertools.chain(*terms))
    return [tuple(mode for mode in term if uses[mode] > 1) for term in terms]


def _moves(steps: Sequence[Einsum], extents: Sequence[int], wanted: Collection[int], levels: int) -> list[_Move]:
    """The moves that the wanted gradients need, in order. Each reads the latest copy of an intermediate."""
    needs_gradient = set(wanted)
    for step in steps:
        if any(operand.value.number in needs_gradient for operand in step.operands):
            needs_gradient.add(step.result.number)
    awaited, backwards = set[Value](), list[_Move]()
    for step, goes_back in reversed([*_sweeps(steps, extents, levels)]):
        values = [operand.value for operand in step.operands]
        if goes_back:
            for position in reversed(range(len(values))):
                if values[position].number in needs_gradient:
                    backwards.append(_Move(step, position))
                    awaited.update(values[:position], values[position + 1 :])
        elif step.result in awaited:
            backwards.append(_Move(step))
            awaited.remove(step.result)
            awaited.update(values)
    return backwards[::-1]


def _sweeps(steps: Sequence[Einsum], extents: Sequence[int], levels: int) -> Iterator[tuple[Einsum, bool]]:
    """Run forwards up to the last segment, and then back through each. Only values that cross segments live long."""
    if len(steps) == 1:
        yield steps[0], True
        return
    segments = _segments(steps, extents, levels) if levels else [[step] for step in steps]
    yield from ((step, False) for segment in segments[:-1] for step in segment)
    for segment in reversed(segments):
        yield from _sweeps(segment, extents, levels - 1)


def _segments(steps: Sequence[Einsum], extents: Sequence[int], levels: int) -> list[list[Einsum]]:
    """Runs of steps with about equal memory, and so many that each level holds about as much as the next."""
    sizes = [volume(step.result.dimensions, extents) for step in steps]
    length = sum(sizes) / math.ceil(len(steps) ** (1 / (levels + 1)))
    starts = zip(itertools.accumulate(sizes, initial=0), steps, strict=False)
    return [[step for _, step in run] for _, run in itertools.groupby(starts, key=lambda pair: pair[0] // length)]
