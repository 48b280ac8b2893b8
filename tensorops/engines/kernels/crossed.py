"""The crossed kernel, for memory-bound problems whose large tensors disagree on the fastest mode.

A block reads a tile of each such input in that input's own order into shared memory, and then goes through
the tile in the order of the leader: the result or, in a reduction, the first input that has every mode.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensorops.base.dtypes import BYTE
from tensorops.base.layout import packed_strides
from tensorops.base.sizes import ceil_div
from tensorops.engines.kernels import costs, source
from tensorops.engines.kernels.direct import THREADS, WARP
from tensorops.engines.kernels.source import Digit, EntryPoint, Indexing, KernelSource, c_type, counter_size, lines
from tensorops.problem.problem import Access, Problem
from tensorops.runtime.device import Chip
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Position, Reduce

_RUN_BYTES = ((256, 256), (256, 128), (128, 128))
"""The lengths of contiguous run that are tried: for the leader, and for the crossed inputs."""
_SHORTER_RUNS = ((16, 8), (8, 16), (8, 8))
"""The same in elements, for tensors with so many different fastest modes that no tile holds the longer runs."""
_MOST_TILE_BYTES = 2**15
_MOST_TURNS = 16
_SHORTEST_SUM = 256
_BLOCKS_PER_MULTIPROCESSOR = 16
_SLOWDOWN, _RUN_START_BYTES = 1.12, 24


@dataclass(frozen=True)
class Crossing:
    """A configuration of the crossed kernel. `leader` and `crossed` are positions among the problem's tensors.

    A reduction is shared among `splits` thread blocks, and a second kernel combines their totals.
    """

    block: tuple[int, ...]
    leader: int
    crossed: tuple[int, ...]
    splits: int

    @property
    def name(self) -> str:
        return f"crossed {'x'.join(map(str, self.block))}"

    def seconds(self, problem: Problem, chip: Chip) -> float:
        run = min(_run_bytes(problem.tensors[index], self.block) for index in (self.leader, *self.crossed))
        moving = problem.traffic * (_SLOWDOWN + _RUN_START_BYTES / run) / chip.rates.bytes_per_second
        return moving + costs.LAUNCH_SECONDS * (2 if problem.reduced_modes else 1)


def _run_bytes(access: Access, block: Sequence[int]) -> int:
    run = access.dtype.itemsize
    for mode in access.fastest_first:
        run *= block[mode] if abs(access.strides[mode]) == run else 1
    return run


def search(problem: Problem, chip: Chip, workspace_limit: int) -> Iterator[Crossing]:
    """Yield tiles that cover a contiguous run of each tensor that has every mode."""
    reduce = tree.find_reduce(problem.formula)
    total_size = problem.dtype_of(reduce).itemsize if reduce else 0
    affordable_splits = workspace_limit // (problem.volume(problem.kept_modes) * total_size) if reduce else 1
    whole = [index for index, access in enumerate(problem.tensors) if access.modes and all(access.strides)]
    leader = max(whole, default=None, key=lambda index: (index == len(problem.inputs), -index))
    # This kernel spends a whole warp on finishing each sum, so short sums are left to the direct kernel.
    if leader is None or not affordable_splits or (reduce and problem.volume(problem.reduced_modes) < _SHORTEST_SUM):
        return
    fastest = {index: problem.tensors[index].fastest_first[0] for index in whole}
    crossed = tuple(index for index in whole if fastest[index] != fastest[leader])

    def fitting(runs: Iterable[Sequence[int]]) -> set[tuple[int, ...]]:
        """Each of `runs` has a length for the leader and then for each crossed input."""
        nbytes = max(total_size, sum(problem.tensors[index].dtype.itemsize for index in crossed))
        most = min(_MOST_TURNS * THREADS, _MOST_TILE_BYTES // nbytes) if crossed else 0
        blocks = (_covering(problem, zip((leader, *crossed), lengths, strict=True)) for lengths in runs)
        return {block for block in blocks if THREADS <= math.prod(block) <= most}

    def elements(index: int, nbytes: int) -> int:
        return max(WARP // 2, min(2 * WARP, nbytes // problem.tensors[index].dtype.itemsize))

    blocks = fitting([elements(leader, own), *(elements(n, theirs) for n in crossed)] for own, theirs in _RUN_BYTES)
    if not blocks and len({fastest[index] for index in crossed}) > 1:
        blocks = fitting([own, *[theirs] * len(crossed)] for own, theirs in _SHORTER_RUNS)
    for tile in sorted(blocks):
        counts = list(map(ceil_div, problem.extents, tile))
        filling = chip.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR // math.prod(counts[: problem.kept])
        yield Crossing(
            tile, leader, crossed, max(1, min(math.prod(counts[problem.kept :]), filling, affordable_splits))
        )


def _covering(problem: Problem, runs: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    """The smallest tile that holds so many neighbouring elements of each of these tensors."""
    block = [1] * len(problem.extents)
    for index, length in runs:
        missing = length
        for mode in problem.tensors[index].fastest_first:
            block[mode] = max(block[mode], min(problem.extents[mode], missing))
            missing = max(1, missing // block[mode])
    return tuple(block)


def generate(problem: Problem, crossing: Crossing) -> KernelSource:
    return _CrossedWriter(problem, crossing).program()


class _CrossedWriter:
    def __init__(self, problem: Problem, crossing: Crossing) -> None:
        self.crossing, self.problem, self.block = crossing, problem, crossing.block
        self.kept, self.reduced = self._tiles(self.problem.kept_modes), self._tiles(self.problem.reduced_modes)
        self.indexing = Indexing(self.problem, math.prod(self.problem.extents))
        self.reduce = tree.find_reduce(self.problem.formula)
        self.turns = ceil_div(math.prod(self.block), THREADS)

    def _tiles(self, modes: range) -> list[Digit]:
        """Order the tiles so that those that share cache lines run close together in time."""
        large = [self.problem.tensors[index] for index in (self.crossing.leader, *self.crossing.crossed)]
        ordered = sorted(modes, key=lambda mode: -min(abs(a.strides[mode]) * self.block[mode] for a in large))
        return [Digit(m, ceil_div(self.problem.extents[m], self.block[m]), self.block[m]) for m in ordered]

    def _within(self, index: int) -> list[Digit]:
        """Return the digits that count the tile's elements in the order of one tensor."""
        modes = reversed(self.problem.tensors[index].fastest_first)
        return [Digit(mode, self.block[mode], 1) for mode in modes if self.block[mode] > 1]

    def _origin(self, strides: Sequence[int]) -> str:
        kept, reduced = (self.indexing.offset(*pair, strides) for pair in (("tile", self.kept), ("step", self.reduced)))
        return f"({kept}) + ({reduced})"

    def _address(self, index: int, order: int) -> str:
        return (
            f"origin{index} + ({self.indexing.offset('n', self._within(order), self.problem.tensors[index].strides)})"
        )

    def _staged_strides(self, index: int) -> tuple[int, ...]:
        """Return strides in shared memory. An odd pitch keeps the threads that read one column on different banks."""
        order = [digit.mode for digit in self._within(index)]
        shape = [size | 1 if mode == order[-1] else size for mode, size in enumerate(self.block)]
        return packed_strides(shape, 1, order)

    def _staged(self, index: int, order: int) -> str:
        return f"shared.staged.x{index}[{self.indexing.offset('n', self._within(order), self._staged_strides(index))}]"

    def _inside(self, counter: str, digits: Sequence[Digit]) -> list[str]:
        """The conditions under which a point of a ragged tile exists."""
        extents, ragged = self.problem.extents, [d.mode for d in digits if self.problem.extents[d.mode] % d.size]
        starts = [self._origin([int(other == mode) for other in range(len(extents))]) for mode in ragged]
        return [
            f"{start} + {self.indexing.coordinate(counter, digits, mode)} < {extents[mode]}"
            for mode, start in zip(ragged, starts, strict=True)
        ]

    def _each(self, order: int, body: str, ragged: bool = True) -> str:
        inside = [f"n < {math.prod(self.block)}", *(self._inside("n", self._within(order)) if ragged else ())]
        return f"""_Pragma("unroll") for (int turn = 0; turn < {self.turns}; turn++) {{
            const unsigned n = turn * {THREADS} + threadIdx.x % {THREADS};
            if ({" && ".join(inside)}) {body}
        }}"""

    def _tile(self) -> Iterator[str]:
        """Yield the statements for one tile. All the loads come first, so that they are in flight together."""
        problem, leader, crossed = self.problem, self.crossing.leader, self.crossing.crossed
        for index, access in enumerate(problem.tensors):
            yield f"char* const origin{index} = arguments.tensor[{index}] + {self._origin(access.strides)};"
        for index in tree.loaded(self.reduce or problem.formula):
            order = index if index in crossed else leader
            yield f"{c_type(problem.inputs[index].dtype)} x{index}[{self.turns}];"
            yield self._each(
                order, f"x{index}[turn] = {source.load_from(problem, index, self._address(index, order))};"
            )
        for index in crossed:
            yield self._each(index, f"{self._staged(index, index)} = x{index}[turn];")
        yield "__syncthreads();"

        def element(index: int) -> str:
            return self._staged(index, leader) if index in crossed else f"x{index}[turn]"

        def position(node: Position) -> str:
            return f"{self._origin(node.steps)} + {self.indexing.offset('n', self._within(leader), node.steps)}"

        if self.reduce:
            term = source.expression(problem, self.reduce.arguments[0], element, position=position)
            yield self._each(leader, f"totals[turn] = op_{self.reduce.operator}(totals[turn], {term});")
        else:
            value = source.stored_value(problem, element, position=position)
            yield self._each(leader, f"{source.store_function(problem)}({self._address(leader, leader)}, {value});")

    def _gather(self, reduce: Reduce, count: int, item: str) -> str:
        """A warp reduces `count` items, which `n` numbers, into the `total` of its first lane."""
        return f"""Total total = {source.identity(reduce.operator, self.problem.dtype_of(reduce))};
        for (unsigned n = threadIdx.x % {WARP}; n < {count}; n += {WARP}) total = op_{reduce.operator}(total, {item});
        for (int half = {WARP // 2}; half > 0; half /= 2)
            total = op_{reduce.operator}(total, from_lane_above(total, half));"""

    def _reduction(self, reduce: Reduce) -> str:
        """Each point of the tile has its own total until the block has taken all its steps."""
        problem, splits, within = self.problem, self.crossing.splits, self._within(self.crossing.leader)
        kept, reduced = ([d for d in within if (d.mode < problem.kept) == side] for side in (True, False))
        places = packed_strides(self.block, 1, [digit.mode for digit in within])
        place = " + ".join(self.indexing.offset(*pair, places) for pair in (("point", kept), ("n", reduced)))
        outputs = packed_strides(problem.extents, splits, problem.kept_modes)
        output = f"{self._origin(outputs)} + {self.indexing.offset('point', kept, outputs)}"
        return f"""const Index split = blockIdx.x / {counter_size(self.kept)};
    Total totals[{self.turns}];
    for (Total& one : totals) one = {source.identity(reduce.operator, problem.dtype_of(reduce))};
    for (Index step = split; step < {counter_size(self.reduced)}; step += {splits}) {{
        {lines(self._tile(), 2)}
        __syncthreads();
    }}
    {self._each(self.crossing.leader, "shared.totals[n] = totals[turn];", ragged=False)}
    __syncthreads();
    for (unsigned point = threadIdx.x / {WARP}; point < {counter_size(kept)}; point += {THREADS // WARP}) {{
        {self._gather(reduce, counter_size(reduced), f"shared.totals[{place}]")}
        if ({" && ".join([f"threadIdx.x % {WARP} == 0", *self._inside("point", kept)])})
            ((Total*)arguments.workspace)[{output} + split] = total;
    }}"""

    def _combination(self, reduce: Reduce) -> str:
        problem, splits = self.problem, self.crossing.splits
        digits = [Digit(mode, problem.extents[mode], 1) for mode in problem.kept_modes]

        def address(index: int) -> str:
            offset = self.indexing.offset("element", digits, problem.tensors[index].strides)
            return f"arguments.tensor[{index}] + ({offset})"

        value = source.stored_value(
            problem,
            lambda index: source.load_from(problem, index, address(index)),
            position=lambda node: self.indexing.offset("element", digits, node.steps),
        )
        return f"""
extern "C" __global__ void __launch_bounds__({THREADS}) combine(const Arguments arguments) {{
    const Index element = Index(blockIdx.x) * {THREADS // WARP} + threadIdx.x / {WARP};
    if (element < {counter_size(digits)}) {{
        {self._gather(reduce, splits, f"((Total*)arguments.workspace)[element * {splits} + n]")}
        if (threadIdx.x % {WARP} == 0) {source.store_function(problem)}({address(len(problem.inputs))}, {value});
    }}
}}
"""

    def program(self) -> KernelSource:
        problem, reduce, tiles, splits = self.problem, self.reduce, counter_size(self.kept), self.crossing.splits
        sizes = {n: max(map(operator.mul, self._staged_strides(n), self.block)) for n in self.crossing.crossed}
        staged = " ".join(f"{c_type(problem.inputs[n].dtype)} x{n}[{size}];" for n, size in sizes.items())
        total = problem.dtype_of(reduce) if reduce else BYTE
        text = f"""{source.preamble(problem)}{self.indexing.declarations}using Total = {c_type(total)};
extern "C" __global__ void __launch_bounds__({THREADS}) crossed(const Arguments arguments) {{
    __shared__ union {{ struct {{ {staged} }} staged; Total totals[{math.prod(self.block)}]; }} shared;
    const Index tile = blockIdx.x % {tiles}, step = 0;
    {self._reduction(reduce) if reduce else lines(self._tile())}
}}
"""
        first, outputs = EntryPoint("crossed", tiles * splits, THREADS), problem.volume(problem.kept_modes)
        if reduce is None:
            return KernelSource(text, (first,))
        second = EntryPoint("combine", ceil_div(outputs, THREADS // WARP), THREADS)
        return KernelSource(text + self._combination(reduce), (first, second), outputs * splits * total.itemsize)
