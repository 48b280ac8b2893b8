"""Running a problem tile by tile, on one thread or several."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorops.base.dtypes import INT64
from tensorops.base.forking import cached_property
from tensorops.base.sizes import ceil_div
from tensorops.engines.cpu import ufuncs
from tensorops.engines.cpu.products import EinsumLoops, Matmul
from tensorops.engines.cpu.script import PRIVATE, SHARED, Instruction, Script, View
from tensorops.engines.cpu.threads import share_out
from tensorops.engines.cpu.tiling import TileShape
from tensorops.problem.problem import Problem
from tensorops.runtime.arrays import host_view
from tensorops.runtime.executable import Launch, Scalars, scalar_addresses
from tensorops.scalar import formula as tree
from tensorops.scalar.evaluation import numpy_form
from tensorops.scalar.formula import Constant, Formula, Reduce, Scale
from tensorops.scalar.reductions import converted

_MOST_WIDE_TOTALS = 1024

TrivialScalars = tuple[int | None, ...]
"""For each scalar of a call, its value if that is 0 or 1, and otherwise None."""

Method = Matmul | EinsumLoops | None
"""How a tile is reduced. None stands for NumPy's ufuncs, which can compute any formula."""


class ScratchBytes(NamedTuple):
    """The size of the buffers that all the threads share, and of those that each thread has to itself."""

    shared: int
    private: int

    def for_threads(self, threads: int) -> int:
        return self.shared + threads * self.private


@dataclass(frozen=True)
class _Piece:
    """The range of one mode that a tile covers, with its offset in each tensor."""

    mode: int
    extent: int
    start: int
    offsets: Sequence[int]


class _Stage(Enum):
    """Says whether a tile is the whole of its reduction, or which part of it."""

    WHOLE = auto()
    FIRST = auto()
    NEXT = auto()
    LAST = auto()
    MERGE = auto()
    """This stage has no tile. It combines the totals of the threads and stores the result."""


class ScriptWriter:
    """Writes the scripts for the tiles of a problem. They are needed both to estimate a decision and to run it."""

    def __init__(self, problem: Problem, block: TileShape, method: Method) -> None:
        self.problem, self.block, self.method = problem, block, method
        counts = list(map(ceil_div, problem.extents, block))
        self.tiled_modes = frozenset(mode for mode, count in enumerate(counts) if count > 1)
        self.kept_tiles, self.reduced_tiles = math.prod(counts[: problem.kept]), math.prod(counts[problem.kept :])
        self.most_threads = self.kept_tiles if self.kept_tiles > 1 else self.reduced_tiles
        self.final_stage = _Stage.WHOLE if self.reduced_tiles == 1 else _Stage.LAST

    @cached_property
    def largest(self) -> Script:
        """The script that needs the most memory: that of a whole tile, which also stores its result."""
        return self.write(self.block, self.problem.formula, self.final_stage)

    @property
    def scratch(self) -> ScratchBytes:
        return ScratchBytes(self.largest.nbytes[SHARED], self.largest.nbytes[PRIVATE])

    def write(self, block: TileShape, formula: Formula, stage: _Stage, other_threads: Sequence[int] = ()) -> Script:
        """Write one tile's script. To merge, it needs the offset of each other thread's scratch from its own."""
        problem, script = self.problem, Script(self.problem, block, self.tiled_modes)
        output = script.tensor(len(problem.inputs))
        known: dict[Formula, View] = {}
        if reduce := tree.find_reduce(formula):
            dtype = problem.dtype_of(reduce)
            method = self.method.write if self.method else partial(_fold_with_ufuncs, reduce)
            if stage is _Stage.WHOLE:
                in_place = only_scales(problem) and output.dtype == dtype and problem.output.is_regular
                known[reduce] = method(script, output if in_place else None)
            else:
                # Only small tiles get a wider total. Large ones come from BLAS, whose own partial sums are not wider.
                few = math.prod(self.block[: problem.kept]) <= _MOST_WIDE_TOTALS
                total = script.buffer(problem.kept_modes, ufuncs.accumulator_dtype(dtype) if few else dtype)
                known[reduce] = total
                if stage is _Stage.FIRST:
                    script.copy(method(script, None), total)
                elif stage is _Stage.MERGE:
                    for offset in other_threads:
                        theirs = total._replace(offset=total.offset + offset)
                        script.apply(numpy_form(reduce.operator), [total, theirs], total)
                else:
                    script.apply(numpy_form(reduce.operator), [total, method(script, None)], total)
        if stage not in (_Stage.FIRST, _Stage.NEXT):
            script.copy(ufuncs.evaluate(script, formula, output, known), output)
        return script


def only_scales(problem: Problem) -> bool:
    """Whether the epilogue at most scales the total, so that the body can be computed straight into the output."""
    epilogue = problem.epilogue
    return isinstance(epilogue.arguments[0] if isinstance(epilogue, Scale) else epilogue, tree.Total)


class Tiled:
    """Runs a problem tile by tile.

    Threads share out the tiles of the result. If the result is a single tile, each takes a fixed range of the
    reduction. Either way each sum is taken in one order, so every call gives the same bits.
    """

    def __init__(self, writer: ScriptWriter, threads: int, scratch: ScratchBytes) -> None:
        self._writer, self._threads, self._scratch = writer, threads, scratch
        self._problem, self._block, self._reduced_tiles = writer.problem, writer.block, writer.reduced_tiles
        self._scripts: dict[object, Script] = {}
        self.workspace_bytes = scratch.for_threads(threads)

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        # A tuple made from a generator stays in Python's free lists, where those of many slices would add up.
        trivial = tuple([int(scalar.real) if scalar in (0, 1) else None for scalar in scalars])
        addresses = scalar_addresses(scalars, self._problem.scalar_dtype)
        slots = [*pointers, *addresses[::-1], 0, workspace, workspace + self._scratch.shared]
        return partial(self._run, slots, trivial)

    def _script(self, block: TileShape, trivial: TrivialScalars, stage: _Stage) -> Script:
        key = (block, trivial, stage)
        if key not in self._scripts:
            other_threads = [thread * self._scratch.private for thread in range(1, self._threads)]
            script = self._writer.write(block, _simplified(self._problem, trivial), stage, other_threads)
            assert script.nbytes[SHARED] <= self._scratch.shared
            assert script.nbytes[PRIVATE] <= self._scratch.private
            self._scripts[key] = script
        return self._scripts[key]

    @np.errstate(all="ignore")
    def _run(self, slots: list[int], trivial: TrivialScalars) -> None:
        script = self._script(self._block, trivial, self._writer.final_stage)
        if not self._writer.tiled_modes:
            if self._problem.positions:
                self._write_origins(slots[PRIVATE], ())
            return _play(script.instructions[PRIVATE], slots)
        _play(script.instructions[SHARED], slots)
        if self._writer.kept_tiles > 1 or self._threads == 1:
            tiles = itertools.product(*self._pieces(self._problem.kept_modes))
            return share_out(tiles, partial(self._kept_tile, slots, trivial), self._threads)
        share_out(iter(range(self._threads)), partial(self._reduced_range, slots, trivial), self._threads)
        merge = self._script(self._block, trivial, _Stage.MERGE).instructions
        _play(merge[SHARED] + merge[PRIVATE], slots)

    def _kept_tile(
        self, slots: list[int], trivial: TrivialScalars, kept: tuple[_Piece, ...], thread: int
    ) -> Iterator[None]:
        for number, reduced in enumerate(itertools.product(*self._reduced_pieces), start=1):
            first, last = number == 1, number == self._reduced_tiles
            stage = _Stage.WHOLE if first and last else _Stage.FIRST if first else _Stage.LAST if last else _Stage.NEXT
            self._tile(slots, trivial, kept + reduced, stage, thread)
            yield

    def _reduced_range(self, slots: list[int], trivial: TrivialScalars, share: int, _thread: int) -> Iterator[None]:
        start, stop = (self._reduced_tiles * n // self._threads for n in (share, share + 1))
        for number, reduced in enumerate(itertools.islice(itertools.product(*self._reduced_pieces), start, stop)):
            self._tile(slots, trivial, reduced, _Stage.NEXT if number else _Stage.FIRST, share)
            yield

    def _tile(
        self, slots: list[int], trivial: TrivialScalars, pieces: Sequence[_Piece], stage: _Stage, area: int
    ) -> None:
        block, moved = list(self._block), list(slots)
        moved[PRIVATE] += area * self._scratch.private
        for piece in pieces:
            block[piece.mode] = piece.extent
            for slot, offset in enumerate(piece.offsets):
                moved[slot] += offset
        if self._problem.positions:
            self._write_origins(moved[PRIVATE], pieces)
        _play(self._script(tuple(block), trivial, stage).instructions[PRIVATE], moved)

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
                _Piece(mode, min(block[mode], extent - start), start, [start * t.strides[mode] for t in tensors])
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


def _simplified(problem: Problem, trivial: TrivialScalars) -> Formula:
    """Return the formula without the scalars that are 0 or 1."""

    def rule(node: Formula) -> Formula:
        if not isinstance(node, Scale) or trivial[node.scalar] is None:
            return node
        argument, dtype = node.arguments[0], problem.dtype_of(node)
        if not trivial[node.scalar]:
            return Constant(node.zero, dtype)
        return converted(argument, problem.dtype_of(argument), dtype)

    return tree.rewrite(problem.formula, rule)
