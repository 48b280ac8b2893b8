"""The generic kernel, which takes extents and strides as arguments. One compilation serves every shape of a formula.

As in the direct kernel, a team of threads shares the reduction of a few outputs, and a long one is split among blocks.
Here that arrangement comes from a few rules and not from a search, so that a new shape costs microseconds.
"""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from tensorops.base.sizes import ceil_div
from tensorops.engines.decision import DeclinedError
from tensorops.engines.kernels import costs, source
from tensorops.engines.kernels.source import EntryPoint, KernelSource, c_type, lines
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Formula, Position

NAME = "generic"
THREADS, WARP = 256, 32
MOST_ROWS, MOST_MODES, _MOST_STRIDES = 8, 24, 16
INDEX_LIMIT = 2**31
"""Offsets and counters have 32 bits."""

_THREADS_TO_FILL = 1024
"""A multiprocessor hides the latency of memory with about this many threads."""
_FEWEST_POINTS_FOR_ROWS, _FEWEST_OUTPUTS_FOR_ROWS = 2**21, 2**17
_SHORTEST_TEAM_RUN = 16
_LONGEST_UNSPLIT, _SHORTEST_SPLIT = 64, 16
"""In terms for each thread. A split costs a second launch."""
_FIELDS = 9
"""The numbers in a `Geometry` before its modes."""

Mode = Sequence[int]
"""An extent, and then a stride in elements for each input, for the output and for each position."""


class Arrangement(NamedTuple):
    """How threads share one shape. Modes run from the fastest to the slowest."""

    kept: Sequence[Mode]
    reduced: Sequence[Mode]
    row_mode: int
    rows: int
    """How many outputs a thread computes along the kept mode at `row_mode`."""
    teams: int
    terms: int
    team_size: int
    adjacent: bool
    """Whether a team's threads are neighbours, which suits an input whose fastest mode is reduced."""
    splits: int

    def entries(self) -> list[EntryPoint]:
        launches = [self._entry(self.terms, self.team_size, self.adjacent, self.splits, combines=False)]
        if self.splits > 1:
            launches.append(self._entry(self.splits, min(THREADS, _power_below(self.splits)), True, 1, combines=True))
        return launches

    def _entry(self, terms: int, team_size: int, adjacent: bool, splits: int, combines: bool) -> EntryPoint:
        numbers = (
            *(self.teams, terms, team_size.bit_length() - 1, adjacent, combines),
            *(self.rows, self.row_mode, len(self.kept), len(self.reduced)),
            *chain(*self.kept, *self.reduced),
        )
        name, blocks = "several_rows" if self.rows > 1 else "one_row", ceil_div(self.teams * team_size, THREADS)
        return EntryPoint(name, blocks, THREADS, splits=splits, geometry=struct.pack(f"{len(numbers)}i", *numbers))

    @property
    def partial_results(self) -> int:
        return self.teams * (MOST_ROWS if self.rows > 1 else 1) * self.splits if self.splits > 1 else 0


def _power_below(number: int) -> int:
    return 1 << max(1, number).bit_length() - 1


def arrange(kept: Sequence[Mode], reduced: Sequence[Mode], inputs: int, chip: Chip) -> Arrangement:
    """Share out a problem with this many `inputs`. The `kept` modes start with the output's fastest."""
    outputs, terms = math.prod([mode[0] for mode in kept]), math.prod([mode[0] for mode in reduced])
    if len(kept) + len(reduced) > MOST_MODES or max(outputs, terms) >= INDEX_LIMIT:
        raise DeclinedError("it has too many modes or elements for the generic kernel")
    if outputs * terms <= THREADS and terms <= _SHORTEST_TEAM_RUN:
        return Arrangement(kept, reduced, 0, 1, outputs, terms, 1, False, 1)
    modes = [*kept, *reduced]
    size, lead = max([(math.prod([mode[0] for mode in modes if mode[t]]), t) for t in range(1, inputs + 1)] or [(1, 1)])

    def lead_stride(mode: Mode) -> float:
        return abs(mode[lead]) or math.inf

    if size > 2 * outputs:  # Most of the traffic is this input's, so threads follow its layout and not the output's.
        kept = tuple(sorted(kept, key=lead_stride))
    reduced, fastest = tuple(sorted(reduced, key=lead_stride)), min(modes, key=lead_stride)
    row_mode = _row_mode(kept, fastest, inputs, outputs, terms)
    teams, rows = outputs, 1
    if row_mode is not None:
        extent = kept[row_mode][0]
        rows = ceil_div(extent, ceil_div(extent, MOST_ROWS))
        teams = outputs // extent * ceil_div(extent, rows)
    # Neighbouring threads that take neighbouring outputs would each read another part of the lead input.
    adjacent = not kept or bool(reduced and fastest is reduced[0] and kept[0][lead] and terms >= _SHORTEST_TEAM_RUN)
    shortfall = ceil_div(chip.multiprocessors * _THREADS_TO_FILL, teams)
    if adjacent:
        team_size = _power_below(min(THREADS, terms // 2, max(WARP, shortfall)))
    else:
        team_size = _power_below(min(THREADS // min(WARP, teams), terms // 4, shortfall))
    splits = 1
    if terms > _LONGEST_UNSPLIT * team_size:
        splits = max(1, min(shortfall // team_size, terms // (_SHORTEST_SPLIT * team_size)))
    return Arrangement(kept, reduced, row_mode or 0, rows, teams, terms, team_size, adjacent, splits)


def _row_mode(kept: Sequence[Mode], fastest: Mode, inputs: int, outputs: int, terms: int) -> int | None:
    """Return the position of the kept mode along which each thread should compute several outputs, if there is one."""
    if terms == 1:
        if outputs < _FEWEST_OUTPUTS_FOR_ROWS:
            return None
        # In a transposition, a thread then uses the whole of each sector that it reads.
        return max(range(len(kept)), key=lambda n: (n > 0 and kept[n] is fastest, kept[n][0]))
    if outputs * terms < _FEWEST_POINTS_FOR_ROWS or not kept:
        return None
    # An input that differs between neighbouring threads is costly to read, so rows that share it gain the most.
    varying = [t for t in range(1, inputs + 1) if kept[0][t]]
    sharing = [n for n, mode in enumerate(kept) if not all(map(mode.__getitem__, varying))]
    return max(sharing, key=lambda n: kept[n][0], default=None)


def seconds(arrangement: Arrangement, itemsizes: Sequence[int], slots: float, chip: Chip) -> float:
    """Estimate the time on the GPU. `itemsizes` are the inputs' and the output's, and a term takes `slots` to issue."""
    kept, reduced, row_mode, rows, teams, terms, team_size, adjacent, splits = arrangement
    modes, lanes = [*kept, *reduced], [*reduced, *kept] if adjacent and team_size > 1 else kept
    traffic = cache_cycles = 0.0
    for t, itemsize in enumerate(itemsizes, start=1):
        traffic += itemsize * math.prod([mode[0] for mode in modes if mode[t]])
        accesses = (rows if kept and kept[row_mode][t] else 1) * (terms if t < len(itemsizes) else 1)
        cache_cycles += accesses * _lines_touched(lanes, t, itemsize)
    unrolled = MOST_ROWS if rows > 1 else 1
    issue_cycles = (terms * (8 + unrolled * (4 + slots)) + team_size * 30 * (2 + len(kept))) / costs.ISSUE_PER_CYCLE
    busy = ceil_div(teams * team_size * splits, WARP) / team_size / splits / chip.multiprocessors / chip.clock
    waits = (2 + terms / team_size / splits / (8 if rows > 1 else 12)) * costs.MEMORY_LATENCY_CYCLES / chip.clock
    parts = traffic / chip.rates.bytes_per_second, busy * cache_cycles, busy * issue_cycles, waits
    return costs.overlapped(*parts)


def _lines_touched(lanes: Sequence[Mode], tensor: int, itemsize: int) -> float:
    """Roughly how many cache lines one access of a warp touches, if its threads count through `lanes`."""
    pieces, length, left = 1.0, float(itemsize), float(WARP)
    for mode in lanes:
        count, stride = min(mode[0], left), abs(mode[tensor]) * itemsize
        if stride >= costs.LINE:
            pieces *= count
        else:
            length += (count - 1) * stride
        if (left := left / count) <= 1:
            break
    return pieces * max(1, length / costs.LINE)


def modes_of(problem: Problem) -> tuple[Sequence[Mode], Sequence[Mode]]:
    """The kept and the reduced modes of a problem whose extents are known, as `arrange` takes them."""
    strides = [access.element_strides for access in problem.tensors] + [node.steps for node in problem.positions]
    if len(strides) > _MOST_STRIDES or not all(access.is_regular for access in problem.tensors):
        raise DeclinedError("it has too many tensors for the generic kernel, or a misaligned one")
    if any(sum(n * abs(step) for n, step in zip(problem.extents, one, strict=True)) >= INDEX_LIMIT for one in strides):
        raise DeclinedError("a tensor is too large for the generic kernel")
    modes: list[Mode] = list(zip(problem.extents, *strides, strict=True))
    return tuple(modes[: problem.kept][::-1]), tuple(modes[problem.kept :][::-1])


def geometry_bytes(problem: Problem) -> int:
    return 4 * (_FIELDS + MOST_MODES * (1 + len(problem.tensors) + len(problem.positions)))


def total_bytes(problem: Problem) -> int:
    """The size of one partial result."""
    reduce = tree.find_reduce(problem.formula)
    return problem.dtype_of(reduce).itemsize if reduce else 0


def kernel_source(problem: Problem, arrangement: Arrangement) -> KernelSource:
    workspace_bytes = arrangement.partial_results * total_bytes(problem)
    return KernelSource(generate(problem), tuple(arrangement.entries()), workspace_bytes, geometry_bytes(problem))


def generate(problem: Problem) -> str:
    """Write the source. It depends only on the problem's formula and dtypes."""
    reduce, output = tree.find_reduce(problem.formula), len(problem.inputs)

    def position(node: Position) -> str:
        number = len(problem.tensors) + problem.positions.index(node)
        return f"place.offset[{number}] + r * place.row_stride[{number}]"

    def loads(node: Formula, without: Sequence[int] = ()) -> str:
        return lines(
            f"{c_type(problem.inputs[t].dtype)} x{t}[ROWS]; load_rows(x{t}, arguments.tensor[{t}], place, {t});"
            for t in tree.loaded(node)
            if t not in without
        )

    total, identity, fold, add_terms = "int", "0", "x", ""
    if reduce:
        total, identity = c_type(problem.dtype_of(reduce)), source.identity(reduce.operator, problem.dtype_of(reduce))
        fold = f"op_{reduce.operator}(x, y)"
        term = source.expression(problem, reduce.arguments[0], "x{}[r]".format, position=position)
        add_terms = f"{loads(reduce)}\n    for (int r = 0; r < ROWS; r++) total[r] = fold(total[r], {term});"
    result = source.stored_value(problem, "x{}[r]".format, "total[r]", position)
    return f"""{source.preamble(problem)}
constexpr int THREADS = {THREADS}, MOST_ROWS = {MOST_ROWS}, MOST_MODES = {MOST_MODES};
constexpr int STRIDES = {len(problem.tensors) + len(problem.positions)};
constexpr bool REDUCES = {int(reduce is not None)};
using Total = {total};
INLINE Total identity() {{ return {identity}; }}
INLINE Total fold(Total x, Total y) {{ return {fold}; }}

{source.header("generic")}
template <int ROWS> INLINE void add_terms(const Arguments& arguments, const Place& place, Total* total) {{
    {add_terms}
}}

template <int ROWS> INLINE void store_results(const Arguments& arguments, const Place& place, const Total* total) {{
    {loads(problem.formula, tree.loaded(reduce) if reduce else ())}
    auto* const first = ({c_type(problem.output.dtype)}*)arguments.tensor[{output}] + place.offset[{output}];
    #pragma unroll
    for (int r = 0; r < ROWS; r++)
        if (r < place.rows) first[r * place.row_stride[{output}]] = {result};
}}
"""
