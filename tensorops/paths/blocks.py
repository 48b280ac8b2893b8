"""The path of a block-sparse network, by what its blocks really cost, and the tables of its steps."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorops.paths.budget import Budget
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.optimize import Finder, Optimize
from tensorops.paths.search import find_path
from tensorops.paths.tree import Network, Path
from tensorops.problem.blocks import BlockTable, LabelledBlocks, reached, shared_keys

_POINTS_AN_ELEMENT, _POINTS_A_BLOCK = 8, 64
"""Moving an element, and finding a block, take as long as so many multiply-adds."""
_LONG_SECTION = 16
_MOST_FOR_EXACT_SEARCH = 6
_COST_MODEL, _BUDGET = PathCostModel(8, 8e-10, 1e-10, 1e-4, 0.0, True), Budget(2.0, 100, repeatable=True)
"""A plan file does not hold the path, so the search must end alike on every machine."""


class BlockStep(NamedTuple):
    table: BlockTable
    sources: tuple[int, ...]
    """Its factors. The operands are numbered first, and then the steps' results."""


def _kept(factors: Sequence[LabelledBlocks], others: Sequence[Iterable[int]]) -> tuple[int, ...]:
    """The modes that others need, in an order that gives copies long runs.

    It is the larger factor's, with the smaller one's modes in the place of the summed ones, and the short modes first.
    """
    needed = set().union(*others)
    large, *small = (one.modes for one in sorted(factors, key=lambda one: -one.structure.size))
    place = next((axis for axis, mode in enumerate(large) if mode not in needed), len(large))
    new = (mode for modes in small for mode in modes if mode not in large)
    kept = [mode for mode in dict.fromkeys((*large[:place], *new, *large[place:])) if mode in needed]
    longest = {mode: n for one in factors for mode, n in zip(one.modes, one.structure.longest, strict=True)}
    return tuple(sorted(kept, key=lambda mode: min(_LONG_SECTION, longest[mode])))


def _cost(first: LabelledBlocks, second: LabelledBlocks) -> float:
    """The multiply-adds of a step, which need no list of its products, and the reading of its factors."""
    keys = shared_keys(first, second)
    distinct, numbers = np.unique(np.concatenate(keys), return_inverse=True)
    own = second.shapes([mode for mode in second.modes if mode not in first.modes]).prod(1)
    ahead = np.bincount(numbers[len(keys[0]) :], own, len(distinct))[numbers[: len(keys[0])]]
    reading = sum(_POINTS_AN_ELEMENT * x.structure.size + _POINTS_A_BLOCK * len(x.structure) for x in (first, second))
    return float(ahead @ first.structure.sizes) + reading


class _BlockPathSearch:
    """Dijkstra's search among the ways to group the operands. A group is a set of bits, one for each operand."""

    def __init__(self, operands: Sequence[LabelledBlocks], output: tuple[int, ...]) -> None:
        self._output, self._tensors = output, {1 << n: operand for n, operand in enumerate(operands)}
        self._costs: dict[tuple[int, int], float] = {}

    def _steps(self, groups: tuple[int, ...]) -> Iterator[tuple[float, tuple[int, int]]]:
        """Outer products are weighed only if no two tensors share a mode."""
        pairs = list(itertools.combinations(range(len(groups)), 2))
        modes = [set(self._tensors[group].modes) for group in groups]
        for i, j in [(i, j) for i, j in pairs if modes[i] & modes[j]] or pairs:
            key = min(groups[i], groups[j]), max(groups[i], groups[j])
            if key not in self._costs:
                self._costs[key] = _cost(self._tensors[key[0]], self._tensors[key[1]])
            yield self._costs[key], (i, j)

    def _after(self, groups: tuple[int, ...], step: tuple[int, ...]) -> tuple[int, ...]:
        rest, joined = [group for n, group in enumerate(groups) if n not in step], sum(groups[n] for n in step)
        if joined not in self._tensors and rest:
            factors = [self._tensors[groups[n]] for n in step]
            others = [self._output, *(self._tensors[group].modes for group in rest)]
            self._tensors[joined] = reached(factors, _kept(factors, others))
        return (*rest, joined)

    def path(self) -> Path:
        start = tuple(self._tensors)
        waiting: list[tuple[float, Path, tuple[int, ...]]] = [
            (cost, (step,), start) for cost, step in self._steps(start)
        ]
        heapq.heapify(waiting)
        seen = set[frozenset[int]]()
        while True:
            cost, path, before = heapq.heappop(waiting)
            groups = self._after(before, path[-1])
            if len(groups) == 1:
                return path
            if frozenset(groups) not in seen:
                seen.add(frozenset(groups))
                for more, step in self._steps(groups):
                    heapq.heappush(waiting, (cost + more, (*path, step), groups))


def size_class(operands: Sequence[LabelledBlocks]) -> tuple[Any, ...]:
    """Networks of one class have about the same blocks and elements, and so the same good paths."""
    return tuple([(x.modes, len(x.structure).bit_length(), x.structure.size.bit_length()) for x in operands])


def _shared_modes(operands: Sequence[LabelledBlocks], output: tuple[int, ...]) -> list[tuple[int, ...]]:
    """For each operand, the modes that another operand or the result has too."""
    uses = Counter(itertools.chain(output, *[set(one.modes) for one in operands]))
    shared = {mode for mode, count in uses.items() if count > 1}
    return [x.modes if len(shared.intersection(x.modes)) == len(x.modes) else _kept([x], [shared]) for x in operands]


def _dense_network(operands: Sequence[LabelledBlocks], output: tuple[int, ...]) -> Network:
    """A mode's extent is the norm of its sections that are in use. That gives a block-diagonal matrix its true size."""
    extents: dict[int, int] = {}
    for modes, structure in operands:
        for mode, own, used in zip(modes, structure.sections, structure.coordinates.T, strict=True):
            norm = math.ceil(math.hypot(*(own[section] for section in np.unique(used))))
            extents[mode] = max(extents.get(mode, 1), norm)
    terms = tuple([frozenset(one.modes) for one in operands])
    return Network(terms, frozenset(output), tuple([extents.get(n, 1) for n in range(1 + max(extents, default=0))]))


def block_path(operands: Sequence[LabelledBlocks], output: tuple[int, ...], optimize: Optimize) -> Path:
    """A few operands are searched by their blocks. Otherwise a finder is given a dense network of a similar cost."""
    if len(operands) <= 2:
        return (tuple(range(len(operands))),)
    if optimize is Finder.AUTO and len(operands) <= _MOST_FOR_EXACT_SEARCH:
        shared = zip(operands, _shared_modes(operands, output), strict=True)
        summed = [one if len(modes) == len(one.modes) else reached([one], modes) for one, modes in shared]
        return _BlockPathSearch(summed, output).path()
    return find_path(_dense_network(operands, output), optimize, _COST_MODEL, math.inf, _BUDGET, None)


def block_steps(
    operands: Sequence[LabelledBlocks], conjugated: Sequence[bool], output: tuple[int, ...], path: Path
) -> list[BlockStep]:
    """The last step gives the result."""
    tensors, flags, steps = list(operands), list(conjugated), list[BlockStep]()

    def add(sources: tuple[int, ...], modes: tuple[int, ...]) -> int:
        table = BlockTable.reaching(tuple([tensors[n] for n in sources]), tuple([flags[n] for n in sources]), modes)
        steps.append(BlockStep(table, sources))
        tensors.append(table.result)
        flags.append(False)
        return len(tensors) - 1

    if len(operands) == 1:
        add((0,), output)
        return steps
    # A diagonal, or a sum within one operand, is a step of its own.
    shared = enumerate(_shared_modes(operands, output))
    pool = [n if len(modes) == len(operands[n].modes) else add((n,), modes) for n, modes in shared]
    for step in (step for step in path if len(step) == 2):
        sources, pool = tuple([pool[n] for n in sorted(step)]), [x for n, x in enumerate(pool) if n not in step]
        others = [output, *(tensors[n].modes for n in pool)]
        pool.append(add(sources, _kept([tensors[n] for n in sources], others) if pool else output))
    return _without_unread_blocks(steps, len(operands))


def _without_unread_blocks(steps: list[BlockStep], operands: int) -> list[BlockStep]:
    """Go back from the result, and keep only those blocks of each intermediate that its reader multiplies."""
    for number in reversed(range(len(steps))):
        table, sources = steps[number]
        for position, source in enumerate(sources):
            if source < operands:
                continue
            is_read = np.zeros(len(table.factors[position].structure), bool)
            is_read[table.products[position]] = True
            if np.count_nonzero(is_read) < len(is_read):
                table, writer = table.only(position, is_read), steps[source - operands]
                steps[source - operands] = BlockStep(writer.table.only(-1, is_read), writer.sources)
        steps[number] = BlockStep(table, sources)
    return steps
