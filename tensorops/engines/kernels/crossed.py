"""The crossed kernel, for memory-bound problems whose large tensors disagree on the fastest mode.

A block reads a tile of each such input in that input's own order into shared memory, and then goes through
the tile in the order of the leader: the result or, in a sum, the largest input.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorops.engines.kernels import costs, source
from tensorops.engines.kernels.direct import THREADS, WARP
from tensorops.engines.kernels.source import Digit, Entry, Indexing, Program, c_type, counter_size, lines
from tensorops.problem import formula as tree
from tensorops.problem.layout import packed_strides, slowest_first
from tensorops.problem.problem import Access, Problem
from tensorops.problem.sizes import ceil_div
from tensorops.runtime.device import Chip

_RUN_BYTES = ((256, 256), (256, 128), (128, 128))
"""Of the leader, and of the crossed inputs."""
_MOST_TILE_BYTES = 2**15
_MOST_TURNS = 16
_BLOCKS_PER_MULTIPROCESSOR = 16
_SLOWDOWN, _RUN_START_BYTES = 1.12, 24


@dataclass(frozen=True)
class Crossing:
    """For a sum, `problem` is that of the bare sum, and each of `splits` writes its own copy of the output."""

    problem: Problem
    block: tuple[int, ...]
    leader: int
    crossed: tuple[int, ...]
    splits: int

    @property
    def name(self) -> str:
        return f"crossed {'x'.join(map(str, self.block))}"

    def seconds(self, chip: Chip) -> float:
        run = min(_run_bytes(self.problem.tensors[index], self.block) for index in (self.leader, *self.crossed))
        moving = self.problem.traffic * (_SLOWDOWN + _RUN_START_BYTES / run) / chip.rates.bytes_per_second
        return moving + costs.LAUNCH_SECONDS * (2 if self.problem.reduced_modes else 1)


def _fastest_first(access: Access) -> list[int]:
    return [mode for mode in reversed(slowest_first(access.strides)) if access.strides[mode]]


def _run_bytes(access: Access, block: Sequence[int]) -> int:
    run = access.dtype.itemsize
    for mode in _fastest_first(access):
        run *= block[mode] if abs(access.strides[mode]) == run else 1
    return run


def search(problem: Problem, chip: Chip, affordable_splits: int) -> Iterator[Crossing]:
    """Tiles that span a run of each large tensor. In a sum they may span only reduced modes."""
    whole = [index for index, access in enumerate(problem.tensors) if access.modes and all(access.strides)]
    leader = max(whole, default=None, key=lambda index: (index == len(problem.inputs), -index))
    if leader is None or (problem.reduced_modes and not affordable_splits):
        return
    fastest = {index: _fastest_first(problem.tensors[index])[0] for index in whole}
    crossed = tuple(index for index in whole if fastest[index] != fastest[leader])
    blocks = set()
    for own, theirs in _RUN_BYTES if crossed else ():
        block = [1] * len(problem.extents)
        for index in (leader, *crossed):
            access = problem.tensors[index]
            missing = max(WARP // 2, min(2 * WARP, (own if index == leader else theirs) // access.dtype.itemsize))
            for mode in _fastest_first(access):
                block[mode] = max(block[mode], min(problem.extents[mode], missing))
                missing = max(1, missing // block[mode])
        staged = math.prod(block) * sum(problem.tensors[index].dtype.itemsize for index in crossed)
        fits = THREADS <= math.prod(block) <= _MOST_TURNS * THREADS and staged <= _MOST_TILE_BYTES
        if fits and not (problem.reduced_modes and math.prod(block[: problem.kept]) > 1):
            blocks.add(tuple(block))
    for tile in sorted(blocks):
        tiles = math.prod(ceil_div(problem.extents[mode], tile[mode]) for mode in problem.reduced_modes)
        filling = chip.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // problem.volume(problem.kept_modes)
        yield Crossing(problem, tile, leader, crossed, max(1, min(tiles, filling, affordable_splits)))


def generate(crossing: Crossing) -> Program:
    return _Writer(crossing).program()


class _Writer:
    def __init__(self, crossing: Crossing) -> None:
        self.crossing, self.problem, self.block = crossing, crossing.problem, crossing.block
        self.kept, self.reduced = self._tiles(self.problem.kept_modes), self._tiles(self.problem.reduced_modes)
        self.indexing = Indexing(self.problem, math.prod(self.problem.extents))
        self.reduce = tree.find_reduce(self.problem.formula)
        self.turns = ceil_div(math.prod(self.block), THREADS)

    def _tiles(self, modes: range) -> list[Digit]:
        """Tiles that share cache lines come close together in time."""
        large = [self.problem.tensors[index] for index in (self.crossing.leader, *self.crossing.crossed)]
        ordered = sorted(modes, key=lambda mode: -min(abs(a.strides[mode]) * self.block[mode] for a in large))
        return [Digit(m, ceil_div(self.problem.extents[m], self.block[m]), self.block[m]) for m in ordered]

    def _within(self, index: int) -> list[Digit]:
        """Counts the tile's elements in the order of one tensor."""
        modes = reversed(_fastest_first(self.problem.tensors[index]))
        return [Digit(mode, self.block[mode], 1) for mode in modes if self.block[mode] > 1]

    def _origin(self, strides: Sequence[int]) -> str:
        kept, reduced = (self.indexing.offset(*pair, strides) for pair in (("tile", self.kept), ("step", self.reduced)))
        return f"({kept}) + ({reduced})"

    def _address(self, index: int, order: int) -> str:
        return (
            f"origin{index} + ({self.indexing.offset('n', self._within(order), self.problem.tensors[index].strides)})"
        )

    def _staged_strides(self, index: int) -> tuple[int, ...]:
        """An odd pitch keeps the readers of one column on different banks."""
        order = [digit.mode for digit in self._within(index)]
        shape = [size | 1 if mode == order[-1] else size for mode, size in enumerate(self.block)]
        return packed_strides(shape, 1, order)

    def _staged(self, index: int, order: int) -> str:
        return f"staged{index}[{self.indexing.offset('n', self._within(order), self._staged_strides(index))}]"

    def _each(self, order: int, body: str) -> str:
        digits, inside = self._within(order), [f"n < {math.prod(self.block)}"]
        for mode, _, _ in digits:
            if self.problem.extents[mode] % self.block[mode]:
                start = self._origin([int(other == mode) for other in range(len(self.block))])
                inside.append(f"{start} + {self.indexing.coordinate('n', digits, mode)} < {self.problem.extents[mode]}")
        return f"""_Pragma("unroll") for (int turn = 0; turn < {self.turns}; turn++) {{
            const unsigned n = turn * {THREADS} + threadIdx.x % {THREADS};
            if ({" && ".join(inside)}) {body}
        }}"""

    def _tile(self) -> Iterator[str]:
        """All the loads come first, so that they are in flight together."""
        problem, leader, crossed = self.problem, self.crossing.leader, self.crossing.crossed
        for index, access in enumerate(problem.tensors):
            yield f"char* const origin{index} = arguments.tensor[{index}] + {self._origin(access.strides)};"
        for index in tree.loaded(problem.formula):
            order = index if index in crossed else leader
            yield f"{c_type(problem.inputs[index].dtype)} x{index}[{self.turns}];"
            yield self._each(
                order, f"x{index}[turn] = {source.load_from(problem, index, self._address(index, order))};"
            )
        for index in crossed:
            size = max(map(math.prod, zip(self._staged_strides(index), self.block, strict=True)))
            yield f"__shared__ {c_type(problem.inputs[index].dtype)} staged{index}[{size}];"
            yield self._each(index, f"{self._staged(index, index)} = x{index}[turn];")
        yield "__syncthreads();"

        def element(index: int) -> str:
            return self._staged(index, leader) if index in crossed else f"x{index}[turn]"

        if self.reduce:
            term = source.expression(problem, self.reduce.arguments[0], element)
            yield self._each(leader, f"part = op_{self.reduce.operator}(part, {term});")
        else:
            store = f"store<{c_type(problem.output.dtype)}, {int(problem.output.is_regular)}>"
            yield self._each(
                leader, f"{store}({self._address(leader, leader)}, {source.stored_value(problem, element)});"
            )

    def program(self) -> Program:
        problem, tiles, splits = self.problem, counter_size(self.kept), self.crossing.splits
        if self.reduce is None:
            body = f"const Index step = 0;\n    {lines(self._tile())}"
        else:
            dtype, combine = problem.dtype_of(self.reduce), f"op_{self.reduce.operator}"
            nothing = source.identity(self.reduce.operator, dtype)
            place = self.indexing.offset("tile", self.kept, problem.output.strides)
            body = f"""const Index split = blockIdx.x / {tiles};
    auto total = {nothing};
    for (Index step = split; step < {counter_size(self.reduced)}; step += {splits}) {{
        auto part = {nothing};
        {lines(self._tile(), 2)}
        total = {combine}(total, part);
        __syncthreads();
    }}
    __shared__ decltype(total) totals[{THREADS}];
    for (int half = {THREADS // 2}; half > 0; half /= 2) {{
        totals[threadIdx.x] = total;
        __syncthreads();
        if (threadIdx.x < half) total = {combine}(total, totals[threadIdx.x + half]);
        __syncthreads();
    }}
    char* const partial = arguments.tensor[{len(problem.inputs)}] + Offset(split) * {problem.nbytes(problem.output)};
    if (threadIdx.x == 0) *(decltype(total)*)(partial + ({place})) = total;"""
        text = f"""{source.preamble(problem)}{self.indexing.declarations}
extern "C" __global__ void __launch_bounds__({THREADS}) crossed(const Arguments arguments) {{
    const Index tile = blockIdx.x % {tiles};
    {body}
}}
"""
        return Program(text, (Entry("crossed", tiles * splits, THREADS),))
