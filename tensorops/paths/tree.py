"""A network as sets of modes, and the tree of steps that a path makes of it."""

import bisect
import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from tensorops.ir.computation import Computation, Einsum

Path = tuple[tuple[int, ...], ...]
"""Each step takes the operands at some positions out of the list, and appends their contraction."""

Modes = frozenset[int]


@dataclass(frozen=True)
class Network:
    """The modes of each operand and of the result. A mode along which an operand broadcasts is left out of it."""

    terms: tuple[Modes, ...]
    output: Modes
    extents: tuple[int, ...]
    constants: frozenset[int] = frozenset()

    @classmethod
    def of(cls, computation: Computation, extents: Sequence[int]) -> Self:
        """The network of a computation's first node, which is its contraction until the order pass splits that."""
        node = computation.nodes[0]
        terms = tuple(frozenset(operand.value.varying_modes(extents)) for operand in node.operands)
        constants = computation.constants if isinstance(node, Einsum) and node.product else frozenset()
        return cls(terms, frozenset(node.result.varying_modes(extents)), tuple(extents), constants)

    def uses(self) -> Counter[int]:
        return Counter(mode for term in (*self.terms, self.output) for mode in term)

    def holders(self) -> dict[int, list[int]]:
        """For each mode that another operand or the result shares, the operands that have it."""
        holders = defaultdict[int, list[int]](list)
        for position, term in enumerate(self.terms):
            for mode in sorted(term):
                holders[mode].append(position)
        return {mode: own for mode, own in holders.items() if len(own) > 1 or mode in self.output}


def linear_path(pairs: Iterable[Sequence[int]], count: int) -> Path:
    """The path of steps that name their tensors by number. The operands come first, and then each step's result."""
    pool, path = list(range(count)), []
    for number, pair in enumerate(pairs, count):
        first, second = sorted(bisect.bisect_left(pool, tensor) for tensor in pair)
        del pool[second], pool[first]
        pool.append(number)
        path.append((first, second))
    return tuple(path)


def volume(modes: Iterable[int], extents: Sequence[int]) -> float:
    """The number of elements. It is a float, because a poor path's sizes run to thousands of digits."""
    return math.prod(map(extents.__getitem__, modes), start=1.0)


class Tree:
    """A contraction tree. The operands are the first nodes, and every other node is a step on one or two others.

    With three operands or more, a mode that only one operand has is summed in a step of its own.
    """

    def __init__(self, network: Network, path: Path, copies_operands: bool = False) -> None:
        self.network, self.path = network, path
        self.modes: list[Modes] = list(network.terms)
        self.children: dict[int, tuple[int, ...]] = {}
        self._uses, count = network.uses(), len(network.terms)
        self._seen: dict[int, dict[int, int]] = {n: dict.fromkeys(term, 1) for n, term in enumerate(network.terms)}
        pool = [self._step(node, sums=False) if copies_operands else node for node in range(count)]
        if len(path) > 1:
            pool = [self._step(n) if any(self._uses[mode] == 1 for mode in self.modes[n]) else n for n in pool]
        for positions in path:
            taken = [pool.pop(position) for position in sorted(positions, reverse=True)][::-1]
            pool.append(self._step(*taken) if len(taken) != 1 else taken[0])
        # The last step runs in every call, so it must not be an operand or be folded with the constants.
        self.root = self._step(*pool) if pool[0] < count or len(network.constants) == count > 1 else pool[0]
        self.modes[self.root] = network.output
        self.steps = self._leanest_order()
        """The steps that remain to be run, children first."""

    def _step(self, *children: int, sums: bool = True) -> int:
        seen = self._seen.pop(children[0]) if children else {}
        for child in children[1:]:
            for mode, times in self._seen.pop(child).items():
                seen[mode] = seen.get(mode, 0) + times
        node = len(self.modes)
        self._seen[node] = {mode: times for mode, times in seen.items() if times < self._uses[mode] or not sums}
        self.modes.append(frozenset(self._seen[node]))
        self.children[node] = children
        return node

    def _leanest_order(self) -> list[int]:
        """Order the steps depth first to save memory. The child whose peak most exceeds its result goes first."""
        size, peak, ordered = dict[int, float](), dict[int, float](), {}
        for node, children in self.children.items():
            size[node] = volume(self.modes[node], self.network.extents)
            ordered[node] = sorted((child for child in children if child in size), key=lambda c: size[c] - peak[c])
            held = highest = 0.0
            for child in ordered[node]:
                highest, held = max(highest, held + peak[child]), held + size[child]
            peak[node] = max(highest, held + size[node])
        backwards, pending = [], [self.root]
        while pending:
            backwards.append(pending.pop())
            pending += ordered[backwards[-1]]
        return backwards[::-1]

    def with_steps(self, steps: Iterable[int]) -> Self:
        other = copy.copy(self)
        other.steps = list(steps)
        return other

    def spanned(self, node: int) -> Modes:
        """All the modes of a step."""
        return self.modes[node].union(*(self.modes[child] for child in self.children[node]))

    def above(self, nodes: Iterable[int]) -> set[int]:
        """`nodes`, the steps that depend on them, and the root."""
        reached = {self.root, *nodes}
        for node in self.steps:
            if not reached.isdisjoint(self.children[node]):
                reached.add(node)
        return reached

    def last_steps(self) -> Mapping[int, int]:
        """For each mode, the index in `steps` of the last step that has it."""
        return {mode: place for place, node in enumerate(self.steps) for mode in self.spanned(node)}
