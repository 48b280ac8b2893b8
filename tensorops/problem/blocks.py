"""One step of a block-sparse contraction: a table of the products of blocks, which runs as one group.

Blocks are matched by sorting, so the cost grows with the products, and not with all the pairs of blocks.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from tensorops.base import limits
from tensorops.base.block_structure import BlockStructure, keys_of, ranges, sorted_rows
from tensorops.base.dtypes import DType
from tensorops.base.forking import cached_property
from tensorops.base.layout import Layout
from tensorops.problem.problem import Access, Problem
from tensorops.scalar.formula import SCALING, Factor, Product
from tensorops.scalar.stored_text import digest

_BODIES = {count: Product(tuple(map(Factor, range(count)))).body for count in (1, 2)}


class LabelledBlocks(NamedTuple):
    """A structure with a mode for each axis. A mode that repeats takes a diagonal."""

    modes: tuple[int, ...]
    structure: BlockStructure

    def axes(self, modes: Sequence[int]) -> list[int]:
        return [self.modes.index(mode) for mode in modes]

    def coordinates(self, modes: Sequence[int]) -> np.ndarray:
        return self.structure.coordinates.T.take(self.axes(modes), 0).T

    def shapes(self, modes: Sequence[int]) -> np.ndarray:
        return self.structure.shapes[:, self.axes(modes)]

    def volumes(self, modes: Sequence[int]) -> np.ndarray:
        """For each block, the product of its extents along these modes."""
        columns = [self.structure.shapes[:, self.modes.index(mode)] for mode in modes]
        return reduce(operator.mul, columns) if columns else np.ones(len(self.structure), np.int64)

    def strides(self, modes: Sequence[int]) -> np.ndarray:
        """For each block, its stride along each of these modes, which is 0 for one that it lacks."""
        picks = np.array([[own == mode for mode in modes] for own in self.modes], np.int64)
        return self.structure.strides @ picks.reshape(len(self.modes), len(modes))

    def on_diagonal(self) -> np.ndarray:
        """The numbers of the blocks that the diagonal passes through."""
        if len(set(self.modes)) == len(self.modes):
            return np.arange(len(self.structure))
        return np.flatnonzero((self.coordinates(self.modes) == self.structure.coordinates).all(1))

    def only(self, is_kept: np.ndarray) -> "LabelledBlocks":
        coordinates = self.structure.coordinates.T.compress(is_kept, 1).T
        return LabelledBlocks(self.modes, BlockStructure.of_sorted(self.structure.sections, coordinates))


def shared_keys(first: LabelledBlocks, second: LabelledBlocks) -> list[np.ndarray]:
    """Number the blocks of both, so that two have the same number if they agree along the modes that both have."""
    shared = [mode for mode in dict.fromkeys(first.modes) if mode in second.modes]
    counts = [len(first.structure.sections[axis]) for axis in first.axes(shared)]
    return keys_of(counts, first.coordinates(shared), second.coordinates(shared))


@lru_cache(maxsize=64)
def matches(first: LabelledBlocks, second: LabelledBlocks) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of blocks that meet, as the numbers of the first's and of the second's."""
    own, others = first.on_diagonal(), second.on_diagonal()
    own_keys, other_keys = shared_keys(first, second)
    others = others[other_keys[others].argsort(kind="stable")]
    own_keys, other_keys = own_keys[own], other_keys[others]
    starts = other_keys.searchsorted(own_keys)
    counts = other_keys.searchsorted(own_keys, "right") - starts
    limits.BLOCK_PRODUCTS.check(int(counts.sum()), "a step")
    return own.repeat(counts), others[ranges(starts, counts)]


def _along(
    modes: Sequence[int], tensors: Sequence[LabelledBlocks], blocks: Sequence[np.ndarray], field: str
) -> np.ndarray:
    """For each product of these blocks, its "coordinates" or its "shapes" along the modes."""
    columns = np.empty((len(modes), len(blocks[0])), np.int64)
    owners = {mode: n for n in reversed(range(len(tensors))) for mode in tensors[n].modes}
    for place, mode in enumerate(modes):
        own, structure = tensors[owners[mode]]
        columns[place] = getattr(structure, field)[:, own.index(mode)][blocks[owners[mode]]]
    return columns.T


def reached(factors: Sequence[LabelledBlocks], modes: tuple[int, ...]) -> LabelledBlocks:
    """The result of one factor or two, with exactly the blocks that some product reaches."""
    return BlockTable.reaching(tuple(factors), (False,) * len(factors), modes).result


def dense_blocks(
    modes: tuple[int, ...], cuts: Mapping[int, Sequence[int]], others: Sequence[LabelledBlocks]
) -> LabelledBlocks:
    """The blocks of a dense operand. It has only those that meet one of the `others`, which leaves it the fewest."""
    distinct = list(dict.fromkeys(modes))
    choices = [(math.prod(len(cuts[mode]) for mode in distinct), list[int](), np.zeros((1, 0), np.int64))]
    for other in others:
        if len(shared := [mode for mode in distinct if mode in other.modes]) > 1:
            met = reached([other], tuple(shared)).structure.coordinates
            choices.append((len(met) * math.prod(len(cuts[m]) for m in distinct if m not in shared), shared, met))
    count, shared, met = min(choices, key=lambda choice: choice[0])
    limits.BLOCKS.check(count, "a dense operand that is cut as the others are")
    free = [mode for mode in distinct if mode not in shared]
    rows, *places = np.indices([len(met), *(len(cuts[mode]) for mode in free)]).reshape(1 + len(free), count)
    coordinates = np.column_stack([met[rows], *places])[:, [[*shared, *free].index(mode) for mode in modes]]
    return LabelledBlocks(modes, BlockStructure.of([cuts[mode] for mode in modes], coordinates, is_dense=True))


@dataclass(frozen=True)
class BlockTable:
    """result = the sum of the products of one factor's blocks or two factors', over the modes that the result lacks.

    The result may have any blocks: those that no product reaches are zero, and other products are not computed.
    With two factors, no mode repeats within a tensor, and each mode is in two tensors at least.
    """

    factors: tuple[LabelledBlocks, ...]
    conjugated: tuple[bool, ...]
    result: LabelledBlocks

    @classmethod
    def reaching(
        cls, factors: tuple[LabelledBlocks, ...], conjugated: tuple[bool, ...], modes: tuple[int, ...]
    ) -> "BlockTable":
        """The table whose result has exactly the blocks that some product reaches. One sort gives the products too."""
        cuts = {mode: own for one in factors for mode, own in zip(one.modes, one.structure.sections, strict=True)}
        blocks = matches(*factors) if len(factors) == 2 else (factors[0].on_diagonal(),)
        sections, coordinates = tuple([cuts[mode] for mode in modes]), _along(modes, factors, blocks, "coordinates")
        order, is_first = sorted_rows(list(map(len, sections)), coordinates)
        result = LabelledBlocks(modes, BlockStructure.of_sorted(sections, coordinates.T.take(order[is_first], 1).T))
        return cls(factors, conjugated, result)._having([*(own[order] for own in blocks), is_first.cumsum() - 1])

    def only(self, position: int, is_kept: np.ndarray) -> "BlockTable":
        """The table with only these blocks of one of its `tensors`, and only the products that those are in."""
        tensors, chosen = list(self.tensors), is_kept[self.products[position]]
        products = [numbers[chosen] for numbers in self.products]
        tensors[position], products[position] = (
            tensors[position].only(is_kept),
            (is_kept.cumsum() - 1)[products[position]],
        )
        return BlockTable(tuple(tensors[:-1]), self.conjugated, tensors[-1])._having(products)

    def _having(self, products: Sequence[np.ndarray]) -> "BlockTable":
        """Give a new table the `products` that it would otherwise find for itself."""
        vars(self)["products"] = tuple(products)
        return self

    @property
    def tensors(self) -> tuple[LabelledBlocks, ...]:
        return (*self.factors, self.result)

    @cached_property
    def modes(self) -> list[int]:
        """The result's first, and then the summed ones."""
        return list(dict.fromkeys(mode for tensor in (self.result, *self.factors) for mode in tensor.modes))

    @property
    def sums(self) -> bool:
        return len(self.modes) > len(set(self.result.modes))

    @cached_property
    def products(self) -> tuple[np.ndarray, ...]:
        """For each tensor, the number of its block in each product. They are sorted by the result's block."""
        if len(self.factors) == 1:
            return matches(self.result, self.factors[0])[::-1]
        pairs = matches(*self.factors)
        targets = self.result.structure.find(_along(self.result.modes, self.factors, pairs, "coordinates"))
        order = targets.argsort(kind="stable")[np.count_nonzero(targets < 0) :]
        return pairs[0][order], pairs[1][order], targets[order]

    @cached_property
    def extents(self) -> np.ndarray:
        """For each product, its extent along each of the `modes`."""
        return _along(self.modes, self.tensors, self.products, "shapes")

    @cached_property
    def points(self) -> int:
        """The terms of all the products."""
        first, second = self.tensors[:2]
        own = first.volumes([*set(first.modes)])[self.products[0]]
        others = second.volumes([*set(second.modes) - set(first.modes)])[self.products[1]]
        return int(np.multiply(own, others, dtype=float).sum())

    @property
    def dense_points(self) -> int:
        extents = {mode: n for one in self.tensors for mode, n in zip(one.modes, one.structure.shape, strict=True)}
        return math.prod(extents.values())

    def flops(self, dtype: DType, points: int | None = None) -> int:
        each = len(self.factors) - 1 + self.sums
        return each * (self.points if points is None else points) * (4 if dtype.kind == "c" else 1)

    def gradient(self, position: int) -> "BlockTable":
        """The table of one factor's gradient. Its factors are the other one, if any, and the result's gradient."""
        own, others = self.conjugated[position], [n for n in range(len(self.factors)) if n != position]
        conjugated = (*(self.conjugated[n] == own for n in others), own)
        return BlockTable((*(self.factors[n] for n in others), self.result), conjugated, self.factors[position])

    @cached_property
    def text(self) -> str:
        """What identifies it in stored files, whatever the names of the modes."""
        tensors = [([self.modes.index(mode) for mode in one.modes], one.structure.fields) for one in self.tensors]
        return f"blocks {digest(f'{tensors} {list(self.conjugated)}')[:32]}"


@dataclass(frozen=True)
class BlockProblem(Problem):
    """A table on flat arrays. As a `Problem` it has one mode for each array, and only describes their memory."""

    table: BlockTable

    product = None
    summed_factors = ()
    scalar_count = 1

    def __hash__(self) -> int:
        """The table tells nearly all problems apart, and is much quicker to hash than the formula."""
        return hash(self.table)

    @classmethod
    def of(cls, table: BlockTable, layouts: Sequence[Layout], dtype: DType) -> "BlockProblem":
        """The `layouts` are those of the factors and of the result. An array of one element has no axis."""
        sizes = [tensor.structure.size for tensor in (table.result, *table.factors)]
        output, *inputs = (
            Access(x.dtype, tuple([sum(x.strides) * (mode == own) for mode in range(len(sizes))]), x.alignment)
            for own, x in enumerate([layouts[-1], *layouts[:-1]])
        )
        return cls(tuple(sizes), 1, tuple(inputs), output, _BODIES[len(inputs)], SCALING, dtype, table)

    @property
    def flops(self) -> int:
        return self.table.flops(self.dtype)
