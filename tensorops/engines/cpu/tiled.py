"""Running a problem tile by tile, on one thread or several."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tensorops.engines.cpu import ufuncs
from tensorops.engines.cpu.script import CONSTANTS, PRIVATE, SHARED, Instruction, Script, View
from tensorops.engines.cpu.tiling import Block, tile_count
from tensorops.problem import formula as tree
from tensorops.problem.formula import Constant, Node, Reduce, Scale
from tensorops.problem.problem import Problem
from tensorops.runtime.arrays import host_view
from tensorops.runtime.executable import Launch, Scalars, scalar_addresses

_MOST_WIDE_TOTALS = 1024

Method = Callable[[Script, View | None], View]
"""Writes the instructions that reduce one tile, into the given view if it can, and says where."""


@dataclass(frozen=True)
class _Piece:
    """One tile's part of one mode."""

    mode: int
    extent: int
    offsets: tuple[int, ...]


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tensorops-tile")


os.register_at_fork(after_in_child=_helpers.cache_clear)


class Tiled:
    """Threads share out the tiles of the result. Each adds up its tile's reduction in a fixed order."""

    def __init__(self, problem: Problem, block: Block, method: Method | None, threads: int = 1) -> None:
        self._problem, self._block, self._method = problem, block, method
        self._tiled = frozenset(mode for mode, extent in enumerate(problem.extents) if block[mode] < extent)
        self._reduced_tiles = tile_count(problem, block, problem.reduced_modes)
        self._kept_tiles = tile_count(problem, block, problem.kept_modes)
        self.threads = min(threads, self._kept_tiles)
        self._scripts: dict[object, Script] = {}
        self.largest = self._write(block, problem.formula, first=self._reduced_tiles == 1, last=True)
        self.workspace_bytes = self.largest.nbytes[SHARED] + self.threads * self.largest.nbytes[PRIVATE]

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        special = tuple(int(scalar.real) if scalar in (0, 1) else None for scalar in scalars)
        slots = [
            *pointers,
            *scalar_addresses(scalars + CONSTANTS, self._problem.scalar_dtype)[::-1],
            workspace,
            workspace,
        ]
        return partial(self._run if self._tiled else self._run_whole, slots, special)

    def _script(self, block: Block, special: tuple[int | None, ...], first: bool, last: bool) -> Script:
        key = (block, special, first, last)
        if key not in self._scripts:
            script = self._write(block, _simplified(self._problem.formula, special), first, last)
            assert all(script.nbytes[slot] <= self.largest.nbytes[slot] for slot in (PRIVATE, SHARED))
            self._scripts[key] = script
        return self._scripts[key]

    def _write(self, block: Block, formula: Node, first: bool, last: bool) -> Script:
        problem, script = self._problem, Script(self._problem, block, self._tiled)
        output = script.tensor(len(problem.inputs))
        known: dict[Node, View] = {}
        if reduce := tree.find_reduce(formula):
            dtype = problem.dtype_of(reduce)
            method = self._method or partial(_fold_with_ufuncs, reduce)
            if self._reduced_tiles == 1:
                alone = not isinstance(problem.formula, tree.Apply) and output.dtype == dtype
                known[reduce] = method(script, output if alone and problem.output.is_regular else None)
            else:
                # Large tiles come from BLAS, which adds its own blocks of the reduction in the same way.
                few = math.prod(self._block[: problem.kept]) <= _MOST_WIDE_TOTALS
                total = script.buffer(problem.kept_modes, ufuncs.accumulator_dtype(dtype) if few else dtype)
                part = method(script, None)
                script.copy(part, total) if first else script.apply(reduce.operator.numpy, [total, part], total)
                known[reduce] = total
        if last:
            script.copy(ufuncs.evaluate(script, formula, output, known), output)
        return script

    @np.errstate(all="ignore")
    def _run_whole(self, slots: list[int], special: tuple[int | None, ...]) -> None:
        _play(self._script(self._block, special, first=True, last=True).instructions[PRIVATE], slots)

    @np.errstate(all="ignore")
    def _run(self, slots: list[int], special: tuple[int | None, ...]) -> None:
        _play(self._script(self._block, special, self._reduced_tiles == 1, last=True).instructions[SHARED], slots)
        tiles = itertools.product(*self._pieces(self._problem.kept_modes))
        helpers = [_helpers().submit(self._work, tiles, slots, special, n) for n in range(1, self.threads)]
        try:
            self._work(tiles, slots, special, 0)
        finally:
            for _ in tiles:  # After an interrupt, the helpers must stop before the arrays can go.
                pass
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()

    def _pieces(self, modes: range) -> list[list[_Piece]]:
        problem, block = self._problem, self._block
        return [
            [
                _Piece(mode, min(block[mode], extent - start), tuple(start * t.strides[mode] for t in problem.tensors))
                for start in range(0, extent, block[mode])
            ]
            for mode in modes
            if block[mode] < (extent := problem.extents[mode])
        ]

    @np.errstate(all="ignore")
    def _work(
        self, tiles: Iterator[tuple[_Piece, ...]], slots: list[int], special: tuple[int | None, ...], thread: int
    ) -> None:
        private = slots[SHARED] + self.largest.nbytes[SHARED] + thread * self.largest.nbytes[PRIVATE]
        reduced_pieces = self._pieces(self._problem.reduced_modes)
        for kept in tiles:
            for number, reduced in enumerate(itertools.product(*reduced_pieces), start=1):
                block, moved = list(self._block), [*slots[:PRIVATE], private]
                for piece in kept + reduced:
                    block[piece.mode] = piece.extent
                    for slot, offset in enumerate(piece.offsets):
                        moved[slot] += offset
                script = self._script(tuple(block), special, number == 1, number == self._reduced_tiles)
                _play(script.instructions[PRIVATE], moved)


def _play(instructions: list[Instruction], slots: list[int]) -> None:
    for function, views in instructions:
        function(
            *[host_view(slots[slot] + offset, shape, strides, dtype) for slot, shape, strides, dtype, offset in views]
        )


def _fold_with_ufuncs(reduce: Reduce, script: Script, into: View | None) -> View:
    return ufuncs.evaluate(script, reduce, into)


def _simplified(formula: Node, special: Sequence[int | None]) -> Node:
    """The formula without the scalars that are 0 or 1."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Scale) or special[node.scalar] is None:
            return node
        return node.arguments[0] if special[node.scalar] else Constant(0)

    return tree.rewrite(formula, rule)
