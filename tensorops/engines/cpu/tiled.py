"""Running a problem tile by tile, on one thread or several."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import numpy as np

from tensorops.base.dtypes import INT64
from tensorops.base.forking import cached_property
from tensorops.engines.cpu import ufuncs
from tensorops.engines.cpu.script import PRIVATE, SHARED, Instruction, Script, View
from tensorops.engines.cpu.threads import share_out
from tensorops.engines.cpu.tiling import Block, tile_count
from tensorops.problem.problem import Problem
from tensorops.runtime.arrays import host_view
from tensorops.runtime.executable import Launch, Scalars, scalar_addresses
from tensorops.scalar import formula as tree
from tensorops.scalar.evaluation import numpy_form
from tensorops.scalar.formula import Constant, Formula, Reduce, Scale
from tensorops.scalar.reductions import converted

_MOST_WIDE_TOTALS = 1024

Special = tuple[int | None, ...]
"""For each scalar, its value if that is 0 or 1."""

Method = Callable[[Script, View | None], View]
"""Writes the instructions that reduce one tile, into the given view if it can, and says where."""


@dataclass(frozen=True)
class _Piece:
    """One tile's part of one mode."""

    mode: int
    extent: int
    start: int
    offsets: tuple[int, ...]


class _Stage(Enum):
    """A tile's place in the reduction."""

    WHOLE = auto()
    FIRST = auto()
    NEXT = auto()
    LAST = auto()
    MERGE = auto()
    """No tile: the threads' totals are combined and stored."""


class Tiled:
    """Threads share out the tiles of the result or, if it is all one tile, fixed ranges of the reduction.

    Either way each sum is taken in one order, so every call gives the same bits.
    """

    def __init__(self, problem: Problem, block: Block, method: Method | None, threads: int = 1) -> None:
        self._problem, self._block, self._method = problem, block, method
        self._tiled = frozenset(mode for mode, extent in enumerate(problem.extents) if block[mode] < extent)
        self._reduced_tiles = tile_count(problem, block, problem.reduced_modes)
        self._kept_tiles = tile_count(problem, block, problem.kept_modes)
        self.threads = min(threads, self._kept_tiles if self._kept_tiles > 1 else self._reduced_tiles)
        self._scripts: dict[object, Script] = {}
        self.largest = self._write(block, problem.formula, _Stage.WHOLE if self._reduced_tiles == 1 else _Stage.LAST)
        self.workspace_bytes = self.largest.nbytes[SHARED] + self.threads * self.largest.nbytes[PRIVATE]

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        special = tuple(int(scalar.real) if scalar in (0, 1) else None for scalar in scalars)
        addresses = scalar_addresses(scalars, self._problem.scalar_dtype)
        slots = [*pointers, *addresses[::-1], 0, workspace, workspace + self.largest.nbytes[SHARED]]
        return partial(self._run, slots, special)

    def _script(self, block: Block, special: Special, stage: _Stage) -> Script:
        key = (block, special, stage)
        if key not in self._scripts:
            script = self._write(block, _simplified(self._problem, special), stage)
            assert all(script.nbytes[slot] <= self.largest.nbytes[slot] for slot in (PRIVATE, SHARED))
            self._scripts[key] = script
        return self._scripts[key]

    def _write(self, block: Block, formula: Formula, stage: _Stage) -> Script:
        problem, script = self._problem, Script(self._problem, block, self._tiled)
        output = script.tensor(len(problem.inputs))
        known: dict[Formula, View] = {}
        if reduce := tree.find_reduce(formula):
            dtype = problem.dtype_of(reduce)
            method = self._method or partial(_fold_with_ufuncs, reduce)
            if stage is _Stage.WHOLE:
                alone = not isinstance(problem.formula, tree.Apply) and output.dtype == dtype
                known[reduce] = method(script, output if alone and problem.output.is_regular else None)
            else:
                # Large tiles come from BLAS, which adds its own blocks of the reduction in the same way.
                few = math.prod(self._block[: problem.kept]) <= _MOST_WIDE_TOTALS
                total = script.buffer(problem.kept_modes, ufuncs.accumulator_dtype(dtype) if few else dtype)
                known[reduce] = total
                if stage is _Stage.FIRST:
                    script.copy(method(script, None), total)
                elif stage is _Stage.MERGE:
                    for thread in range(1, self.threads):
                        theirs = total._replace(offset=total.offset + thread * self.largest.nbytes[PRIVATE])
                        script.apply(numpy_form(reduce.operator), [total, theirs], total)
                else:
                    script.apply(numpy_form(reduce.operator), [total, method(script, None)], total)
        if stage not in (_Stage.FIRST, _Stage.NEXT):
            script.copy(ufuncs.evaluate(script, formula, output, known), output)
        return script

    @np.errstate(all="ignore")
    def _run(self, slots: list[int], special: Special) -> None:
        script = self._script(self._block, special, _Stage.WHOLE if self._reduced_tiles == 1 else _Stage.LAST)
        if not self._tiled:
            if self._problem.positions:
                self._write_origins(slots[PRIVATE], ())
            return _play(script.instructions[PRIVATE], slots)
        _play(script.instructions[SHARED], slots)
        if self._kept_tiles > 1 or self.threads == 1:
            tiles = itertools.product(*self._pieces(self._problem.kept_modes))
            return share_out(tiles, partial(self._kept_tile, slots, special), self.threads)
        share_out(iter(range(self.threads)), partial(self._reduced_range, slots, special), self.threads)
        merge = self._script(self._block, special, _Stage.MERGE).instructions
        _play(merge[SHARED] + merge[PRIVATE], slots)

    def _kept_tile(self, slots: list[int], special: Special, kept: tuple[_Piece, ...], thread: int) -> Iterator[None]:
        for number, reduced in enumerate(itertools.product(*self._reduced_pieces), start=1):
            first, last = number == 1, number == self._reduced_tiles
            stage = _Stage.WHOLE if first and last else _Stage.FIRST if first else _Stage.LAST if last else _Stage.NEXT
            self._tile(slots, special, kept + reduced, stage, thread)
            yield

    def _reduced_range(self, slots: list[int], special: Special, share: int, _thread: int) -> Iterator[None]:
        start, stop = (self._reduced_tiles * n // self.threads for n in (share, share + 1))
        for number, reduced in enumerate(itertools.islice(itertools.product(*self._reduced_pieces), start, stop)):
            self._tile(slots, special, reduced, _Stage.NEXT if number else _Stage.FIRST, share)
            yield

    def _tile(self, slots: list[int], special: Special, pieces: Sequence[_Piece], stage: _Stage, area: int) -> None:
        block, moved = list(self._block), list(slots)
        moved[PRIVATE] += area * self.largest.nbytes[PRIVATE]
        for piece in pieces:
            block[piece.mode] = piece.extent
            for slot, offset in enumerate(piece.offsets):
                moved[slot] += offset
        if self._problem.positions:
            self._write_origins(moved[PRIVATE], pieces)
        _play(self._script(tuple(block), special, stage).instructions[PRIVATE], moved)

    def _write_origins(self, address: int, pieces: Sequence[_Piece]) -> None:
        origins = [sum(piece.start * node.steps[piece.mode] for piece in pieces) for node in self._problem.positions]
        host_view(address, [len(origins)], [INT64.itemsize], INT64)[:] = origins

    @cached_property
    def _reduced_pieces(self) -> list[list[_Piece]]:
        return self._pieces(self._problem.reduced_modes)

    def _pieces(self, modes: range) -> list[list[_Piece]]:
        problem, block, tensors = self._problem, self._block, self._problem.tensors
        return [
            [
                _Piece(mode, min(block[mode], extent - start), start, tuple(start * t.strides[mode] for t in tensors))
                for start in range(0, extent, block[mode])
            ]
            for mode in modes
            if block[mode] < (extent := problem.extents[mode])
        ]


def _play(instructions: list[Instruction], slots: list[int]) -> None:
    for function, views in instructions:
        function(
            *[host_view(slots[slot] + offset, shape, strides, dtype) for slot, shape, strides, dtype, offset in views]
        )


def _fold_with_ufuncs(reduce: Reduce, script: Script, into: View | None) -> View:
    return ufuncs.evaluate(script, reduce, into)


def _simplified(problem: Problem, special: Special) -> Formula:
    """The formula without the scalars that are 0 or 1."""

    def rule(node: Formula) -> Formula:
        if not isinstance(node, Scale) or special[node.scalar] is None:
            return node
        argument, dtype = node.arguments[0], problem.dtype_of(node)
        if not special[node.scalar]:
            return Constant(node.zero, dtype)
        return converted(argument, problem.dtype_of(argument), dtype)

    return tree.rewrite(problem.formula, rule)
