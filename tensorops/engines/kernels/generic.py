"""The generic kernel, which takes extents and strides as arguments. One compilation serves every shape of a formula.

As in the direct kernel, a team of threads shares the reduction of a few outputs, and a long one is split among blocks.
Here that geometry comes from a few rules and not from a search, so that a new shape costs microseconds.
"""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.decision import DeclinedError
from tensorops.engines.kernels import costs, source
from tensorops.engines.kernels.source import EntryPoint, KernelSource, c_type
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Position

NAME = "generic"
THREADS, WARP = 256, 32
MOST_MODES, _MOST_STRIDES = 24, 16
INDEX_LIMIT = 2**31
"""Offsets and counters have 32 bits."""

_POINT, _STRIP, _TILE = (1, 1), (8, 1), (4, 4)
"""The boxes of outputs that a thread may compute. A strip is for maps, and a tile for products of two matrices."""
_NO_SIDES = (-1, -1)
_LARGEST_TILED_TOTAL = 16
_THREADS_TO_FILL = 1024
"""A multiprocessor hides the latency of memory with about this many threads that each compute a point."""
_FEWEST_POINTS_FOR_TILES, _FEWEST_POINTS_FOR_STRIPS = 2**21, 2**17
_SHORTEST_TEAM_RUN = 16
_LONGEST_UNSPLIT, _SHORTEST_SPLIT = 32, 8
"""In terms for each thread. A split costs a second launch."""
_ACCESS_CYCLES = 4.0
"""What a warp's load takes of its multiprocessor, besides a cycle for each line that it touches."""
_FIELDS = 9
"""The numbers in a `Geometry` before its modes."""

Box = tuple[int, int]
Mode = tuple[int, ...]
"""An extent, and then a stride in elements for each input, for the output and for each position."""


class Geometry(NamedTuple):
    """How threads share one shape, as the kernel's argument of this name says. Modes start with the fastest."""

    kept: Sequence[Mode]
    reduced: Sequence[Mode]
    box: Box
    sides: tuple[int, int]
    """The positions of the kept modes along which the box lies."""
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
        kept, reduced = self.kept, self.reduced
        numbers = (
            self.teams,
            terms,
            team_size.bit_length() - 1,
            adjacent,
            combines,
            *self.sides,
            len(kept),
            len(reduced),
        )
        fields, blocks = array("i", sum((*kept, *reduced), numbers)), ceil_div(self.teams * team_size, THREADS)
        return EntryPoint(NAME, blocks, THREADS, 0, splits, fields.tobytes())

    @property
    def partial_results(self) -> int:
        return self.teams * math.prod(self.box) * self.splits if self.splits > 1 else 0


def _power_below(number: int) -> int:
    return 1 << (number or 1).bit_length() - 1


def boxes_for(kept: Sequence[Mode], reduced: Sequence[Mode], may_tile: bool) -> list[Box]:
    """The boxes that are worth weighing. Each has a kernel of its own."""
    if len(kept) + len(reduced) >= MOST_MODES:
        return []
    points = math.prod([mode[0] for mode in (*kept, *reduced)])
    if not reduced:
        return [_STRIP, _POINT] if points >= _FEWEST_POINTS_FOR_STRIPS else [_POINT]
    is_tiled = may_tile and points >= _FEWEST_POINTS_FOR_TILES and _tile_sides(kept) != _NO_SIDES
    return [_TILE, _POINT] if is_tiled else [_POINT]


def arrange(kept: Sequence[Mode], reduced: Sequence[Mode], inputs: int, box: Box, chip: Chip) -> Geometry:
    """Share out a problem with this many `inputs`. The `kept` modes start with the output's fastest."""
    outputs, terms = math.prod([mode[0] for mode in kept]), math.prod([mode[0] for mode in reduced])
    if outputs >= INDEX_LIMIT or terms >= INDEX_LIMIT:
        raise DeclinedError("it has too many elements for the generic kernel")
    if box == _POINT and terms < _SHORTEST_TEAM_RUN:
        return Geometry(kept, reduced, box, _NO_SIDES, outputs, terms, 1, False, 1)
    modes = [*kept, *reduced]
    size, lead = max([(math.prod([mode[0] for mode in modes if mode[t]]), t) for t in range(1, inputs + 1)] or [(1, 1)])

    def lead_stride(mode: Mode) -> float:
        return abs(mode[lead]) or math.inf

    if size > 2 * outputs and len(kept) > 1:  # Most of the traffic is this input's, so threads follow its layout.
        kept = tuple(sorted(kept, key=lead_stride))
    if len(reduced) > 1:
        reduced = tuple(sorted(reduced, key=lead_stride))
    fastest, sides, teams = min(modes, key=lead_stride), _NO_SIDES, outputs
    if box != _POINT:
        sides = _tile_sides(kept) if box == _TILE else (_strip_side(kept, fastest), -1)
        for side, length in zip(sides, box, strict=True):
            teams = teams // kept[side][0] * ceil_div(kept[side][0], length) if side >= 0 else teams
    # Neighbouring threads that take neighbouring outputs would each read another part of the lead input.
    adjacent = terms >= _SHORTEST_TEAM_RUN and (not kept or (fastest is reduced[0] and kept[0][lead] != 0))
    shortfall = ceil_div(chip.multiprocessors * _THREADS_TO_FILL // box[0], teams)
    if adjacent:
        team_size = _power_below(min(THREADS, terms // 4, max(WARP, shortfall)))
    else:
        team_size = _power_below(min(THREADS // min(WARP, teams), terms // 8, shortfall))
    splits = 1
    if terms * min(2, len(reduced)) > _LONGEST_UNSPLIT * team_size:
        splits = max(1, min(shortfall // team_size, terms // (_SHORTEST_SPLIT * team_size)))
    return Geometry(kept, reduced, box, sides, teams, terms, team_size, adjacent, splits)


def _strip_side(kept: Sequence[Mode], fastest: Mode) -> int:
    """In a transposition, a strip along the input's `fastest` mode uses the whole of each sector that it reads."""
    return max(range(len(kept)), key=lambda n: (n > 0 and kept[n] is fastest and fastest[0] > 2, kept[n][0]))


def _tile_sides(kept: Sequence[Mode]) -> tuple[int, int]:
    """A mode that the second input lacks and one that the first lacks, so that each load serves a row or a column."""
    rows, columns = ([n for n, mode in enumerate(kept) if not mode[other]] for other in (2, 1))
    columns = [n for n in columns if n not in rows]
    if not (rows and columns):
        return _NO_SIDES

    def merit(n: int) -> tuple[float, int]:
        """A tile should be full, and leave a short fastest mode to neighbouring threads."""
        extent = kept[n][0]
        return round(extent / round_up(extent, _TILE[0]), 1) / (2 if n == 0 and extent < 2 * WARP else 1), extent

    return max(rows, key=merit), max(columns, key=merit)


def seconds(geometry: Geometry, itemsizes: Sequence[int], slots: float, chip: Chip) -> float:
    """Estimate the time on the GPU. `itemsizes` are the inputs' and the output's, and a term takes `slots` to issue."""
    kept, reduced, (rows, columns), sides, teams, terms, team_size, adjacent, splits = geometry
    modes, lanes = [*kept, *reduced], list(kept)
    for side, length in zip(sides, (rows, columns), strict=True):
        if side >= 0:
            lanes[side] = (ceil_div(kept[side][0], length), *kept[side][1:])
    if adjacent and team_size > 1:
        lanes = [(min(team_size, reduced[0][0]), *reduced[0][1:]), *lanes]
    traffic = cache_cycles = 0.0
    for t, itemsize in enumerate(itemsizes, start=1):
        traffic += itemsize * math.prod([mode[0] for mode in modes if mode[t]])
        accesses = rows * terms if t < len(itemsizes) else rows * columns
        cache_cycles += accesses * (_ACCESS_CYCLES + _lines_touched(lanes, t, itemsize))
    cache_cycles += 2 * rows * columns * team_size * (team_size.bit_length() - 1)  # Each team gathers its totals.
    issue_cycles = (terms * (12 + rows * columns * slots) + team_size * 60 * (2 + len(kept))) / costs.ISSUE_PER_CYCLE
    busy = ceil_div(teams * team_size * splits, WARP) / team_size / splits / chip.multiprocessors / chip.clock
    waits = (2 + terms / team_size / splits / (3 if rows > 1 else 6)) * costs.MEMORY_LATENCY_CYCLES / chip.clock
    return costs.overlapped(
        1.2 * traffic / chip.rates.bytes_per_second, busy * cache_cycles, busy * issue_cycles, waits
    )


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


def may_tile(problem: Problem) -> bool:
    """Whether the problem reduces a function of its first two inputs, with totals that fit in shared memory."""
    reduce = tree.find_reduce(problem.formula)
    is_pairwise = reduce is not None and tree.loaded(reduce) == [0, 1] and not tree.positions(reduce)
    return is_pairwise and total_bytes(problem) <= _LARGEST_TILED_TOTAL


def kernel_source(problem: Problem, geometry: Geometry) -> KernelSource:
    workspace_bytes = geometry.partial_results * total_bytes(problem)
    return KernelSource(
        generate(problem, geometry.box), tuple(geometry.entries()), workspace_bytes, geometry_bytes(problem)
    )


def generate(problem: Problem, box: Box) -> str:
    """Write the source. It depends only on the box, and on the problem's formula and dtypes."""
    reduce, output = tree.find_reduce(problem.formula), len(problem.inputs)

    def position(node: Position) -> str:
        return f"box.offset({len(problem.tensors) + problem.positions.index(node)}, o / COLUMNS, o % COLUMNS)"

    def element(t: int, row: str, column: str) -> str:
        return f"(({c_type(problem.tensors[t].dtype)}*)arguments.tensor[{t}])[box.offset({t}, {row}, {column})]"

    total, identity, fold, add_term = "int", "0", "x", ""
    if reduce:
        total, identity = c_type(problem.dtype_of(reduce)), source.identity(reduce.operator, problem.dtype_of(reduce))
        fold = f"op_{reduce.operator}(x, y)"
        # In a tile the first input varies only by row and the second by column, so the compiler merges equal loads.
        term = source.expression(
            problem,
            reduce.arguments[0],
            lambda t: element(t, *(("0", "o % COLUMNS") if t else ("o / COLUMNS", "0"))),
            position=position,
        )
        add_term = f"total[o] = fold(total[o], {term})"
    result = source.stored_value(problem, lambda t: element(t, "o / COLUMNS", "o % COLUMNS"), "total[o]", position)
    return f"""{source.preamble(problem)}
constexpr int THREADS = {THREADS}, ROWS = {box[0]}, COLUMNS = {box[1]}, OUTPUTS = ROWS * COLUMNS;
constexpr int MOST_MODES = {MOST_MODES}, STRIDES = {len(problem.tensors) + len(problem.positions)};
constexpr bool REDUCES = {int(reduce is not None)};
using Total = {total};
INLINE Total identity() {{ return {identity}; }}
INLINE Total fold(Total x, Total y) {{ return {fold}; }}

{source.header("generic")}
INLINE void add_terms(const Arguments& arguments, const Box& box, Total* total) {{
    #pragma unroll
    for (int o = 0; o < OUTPUTS; o++) {add_term};
}}

// Loads come before stores, as an input may be the output.
INLINE void store_box(const Arguments& arguments, const Box& box, const Total* total) {{
    {c_type(problem.output.dtype)} results[OUTPUTS];
    #pragma unroll
    for (int o = 0; o < OUTPUTS; o++) results[o] = {result};
    #pragma unroll
    for (int o = 0; o < OUTPUTS; o++)
        if (o / COLUMNS < box.size[0] && o % COLUMNS < box.size[1])
            {element(output, "o / COLUMNS", "o % COLUMNS")} = results[o];
}}
"""
