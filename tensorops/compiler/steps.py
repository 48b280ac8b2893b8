"""One problem of a schedule, with the tensors that it reads and writes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tensorops.base.dtypes import DType
from tensorops.base.layout import Layout
from tensorops.problem.problem import Problem, make_problem
from tensorops.scalar.formula import Factor, Formula, Product
from tensorops.scalar.operators import UnaryOperator
from tensorops.scalar.semirings import with_infinities_kept


class Temporary(NamedTuple):
    """An intermediate that has no place in the arena yet."""

    node: int
    nbytes: int
    version: int = 0
    """A backward pass has several buffers for one node."""


Spot = int | Temporary
"""An int is a position among the pointers."""


class Tensor(NamedTuple):
    modes: tuple[int, ...]
    layout: Layout
    spot: Spot
    operator: Any = UnaryOperator.IDENTITY
    """Applied as it is read."""


@dataclass(frozen=True, eq=False)
class Step:
    problem: Problem
    inputs: tuple[Tensor, ...]
    output: Tensor
    scaled: bool = False
    """Whether it takes the call's scalars. The others take ones."""


def count_reads(steps: Iterable[Step]) -> Counter[Spot]:
    """A forward pass reads each intermediate once, and a backward pass may do so more often."""
    return Counter(tensor.spot for step in steps for tensor in step.inputs)


def make_step(inputs: Sequence[Tensor], output: Tensor, formula: Formula, dtype: DType, scaled: bool = False) -> Step:
    return Step(_pose([tensor[:2] for tensor in (*inputs, output)], formula, dtype), tuple(inputs), output, scaled)


def product_step(
    like: Product,
    factors: Sequence[Tensor],
    output: Tensor,
    dtype: DType,
    addend: Tensor | None = None,
    scaled: bool = False,
) -> Step:
    """A sum of products by the rules of `like`."""
    product = like._replace(
        factors=tuple(Factor(position, factor.operator) for position, factor in enumerate(factors)),
        addend=addend and Factor(len(factors), addend.operator),
    )
    inputs, numbers = (*factors, addend) if addend else tuple(factors), dict[int, int]()
    # With their modes numbered afresh, equal steps are posed once.
    local = tuple((tuple(numbers.setdefault(m, len(numbers)) for m in t.modes), t.layout) for t in (*inputs, output))
    return Step(_pose_once(local, product.node, dtype), inputs, output, scaled)


def _pose(tensors: Sequence[tuple[tuple[int, ...], Layout]], formula: Formula, dtype: DType) -> Problem:
    extents: dict[int, int] = {}  # Among these tensors alone: a mode that they all broadcast has extent 1 here.
    for modes, layout in tensors:
        for mode, extent in zip(modes, layout.shape, strict=True):
            if extents.get(mode, 1) == 1:
                extents[mode] = extent
    *inputs, output = (layout.dtype for _, layout in tensors)
    formula = with_infinities_kept(formula, inputs, dtype, output)
    return make_problem(extents, tensors[:-1], tensors[-1], formula, dtype)


_pose_once = lru_cache(maxsize=256)(_pose)
