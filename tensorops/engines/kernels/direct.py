"""The direct kernel, which computes any problem straight from global memory.

Each thread unrolls a box of the iteration space, loading every element of it once and in the widest
accesses that alignment allows. A team of threads shares the reduction of one box of outputs. If that
leaves the GPU short of work, the reduction is split among blocks too, and a second kernel finishes it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorops.base.sizes import ceil_div
from tensorops.engines.kernels import source
from tensorops.engines.kernels.source import Digit, EntryPoint, Indexing, KernelSource, c_type, counter_size, lines
from tensorops.problem.problem import Access, Problem
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Position, Reduce

THREADS = 256
WARP = 32
WIDEST_ACCESS = 16
_LOADS_IN_FLIGHT = 8

Point = tuple[int, ...]


@dataclass(frozen=True)
class Teams:
    """How a reduction is shared: among `size` threads of a block, and among `splits` blocks."""

    size: int = 1
    adjacent: bool = False
    """Whether a team's threads are neighbours, which suits an input whose fastest mode is reduced."""
    splits: int = 1

    @property
    def per_block(self) -> int:
        return THREADS // self.size


@dataclass(frozen=True)
class Arrangement:
    """A configuration of the direct kernel.

    Each thread computes a `box`, whose sides divide the extents. The digits in `kept` and `reduced`, slowest first,
    count the boxes. They may count past the end of a mode.
    """

    box: Point
    kept: tuple[Digit, ...]
    reduced: tuple[Digit, ...]
    teams: Teams

    @property
    def name(self) -> str:
        def spell(digits: Sequence[Digit]) -> str:
            return ".".join(str(digit.mode) for digit in digits)

        teams = self.teams
        team = f", {'adjacent ' * teams.adjacent}teams of {teams.size} x {teams.splits}" if self.reduced else ""
        return f"direct {'x'.join(map(str, self.box)) or 1}, order {spell(self.kept)}/{spell(self.reduced)}{team}"

    def points(self, modes: range) -> list[Point]:
        """The points of the box along `modes`."""
        return list(itertools.product(*(range(n if mode in modes else 1) for mode, n in enumerate(self.box))))

    def accesses(self, access: Access, modes: range) -> list[tuple[int, int]]:
        """The loads or stores that cover a tensor's part of the box, as (offset, elements)."""
        offsets = {0}
        for mode in modes:
            offsets = {offset + n * access.strides[mode] for offset in offsets for n in range(self.box[mode])}
        steps = (digit.step * access.strides[digit.mode] for digit in (*self.kept, *self.reduced))
        alignment = math.gcd(WIDEST_ACCESS, access.alignment, *steps) if access.is_regular else 1
        size, merged, end = access.dtype.itemsize, [], -math.inf
        for offset in sorted(offsets):
            if offset >= end or not access.is_regular:
                count = max(1, math.gcd(alignment, offset) // size)
                while not offsets.issuperset(range(offset, offset + count * size, size)):
                    count //= 2
                merged.append((offset, count))
                end = offset + count * size
        return merged

    def unroll(self, loads: int) -> int:
        return max(1, _LOADS_IN_FLIGHT // max(1, loads))


def generate(problem: Problem, arrangement: Arrangement) -> KernelSource:
    return _DirectWriter(problem, arrangement).program()


class _DirectWriter:
    def __init__(self, problem: Problem, arrangement: Arrangement) -> None:
        self.problem, self.arrangement = problem, arrangement
        self.boxes, self.positions = counter_size(arrangement.kept), counter_size(arrangement.reduced)
        self.indexing = Indexing(problem, max(self.boxes * arrangement.teams.splits, self.positions))
        self.outputs = arrangement.points(problem.kept_modes)
        self.reduce = tree.find_reduce(problem.formula)

    def program(self) -> KernelSource:
        problem, teams = self.problem, self.arrangement.teams
        text = source.preamble(problem) + self.indexing.declarations
        wanted = self._in_range("element", self.arrangement.kept)
        text += f"INLINE bool wanted(Index element) {{ return element < {self.boxes} && {wanted}; }}\n"
        if self.reduce is None:
            text += f"""{self._finish("")}
extern "C" __global__ void __launch_bounds__({THREADS}) elementwise(const Arguments arguments) {{
    const Index element = Index(blockIdx.x) * {THREADS} + threadIdx.x;
    if (wanted(element)) finish(arguments, element);
}}
"""
            return KernelSource(text, (EntryPoint("elementwise", ceil_div(self.boxes, THREADS), THREADS),))

        dtype = problem.dtype_of(self.reduce)
        text += f"using Total = {c_type(dtype)};\nconstexpr int OUTPUTS = {len(self.outputs)};\n"
        accumulate, loads = self._accumulate(self.reduce)
        text += self._finish(", const Total* total") + accumulate
        step, finish = "accumulate(arguments, element, position, total);", "finish(arguments, element, total);"
        unroll = self.arrangement.unroll(loads)
        if teams.splits == 1:
            code, entry = self._reduction("reduce", self.reduce, teams, self.positions, unroll, step, finish)
            return KernelSource(text + code, (entry,))
        partial = f"((Total*)arguments.workspace)[(element * OUTPUTS + n) * {teams.splits} + {{}}]"
        each = "for (int n = 0; n < OUTPUTS; n++)"
        keep = f"{each} {partial.format('split')} = total[n];"
        merge = f"{each} total[n] = op_{self.reduce.operator}(total[n], {partial.format('position')});"
        second = Teams(min(1 << (ceil_div(teams.splits, 4).bit_length() - 1), THREADS), adjacent=True)
        first_code, first = self._reduction("reduce", self.reduce, teams, self.positions, unroll, step, keep)
        last_code, last = self._reduction("combine", self.reduce, second, teams.splits, 4, merge, finish)
        partials = self.boxes * len(self.outputs) * teams.splits
        return KernelSource(text + first_code + last_code, (first, last), partials * dtype.itemsize)

    def _in_range(self, counter: str, digits: Sequence[Digit]) -> str:
        extents, box = self.problem.extents, self.arrangement.box
        ragged = [
            mode
            for mode in dict.fromkeys(digit.mode for digit in digits)
            if box[mode] * counter_size([digit for digit in digits if digit.mode == mode]) > extents[mode]
        ]
        return " && ".join(f"{self.indexing.coordinate(counter, digits, m)} < {extents[m]}" for m in ragged) or "true"

    def _base(self, index: int, reduced: bool = False) -> str:
        strides = self.problem.tensors[index].strides
        kept = self.indexing.offset("element", self.arrangement.kept, strides)
        inner = self.indexing.offset("position", self.arrangement.reduced, strides) if reduced else "0"
        return f"char* base{index} = arguments.tensor[{index}] + ({kept}) + ({inner});"

    def _loads(self, index: int, modes: range, names: dict[tuple[int, int], str]) -> Iterator[str]:
        """Statements that load a tensor's part of the box. Each element's name goes in `names`."""
        access = self.problem.inputs[index]
        for number, (offset, count) in enumerate(self.arrangement.accesses(access, modes)):
            name, address = f"x{index}_{number}", f"base{index} + {offset}"
            if count == 1:
                names[index, offset] = name
                yield f"const auto {name} = {source.load_from(self.problem, index, address)};"
            else:
                names.update({(index, offset + n * access.dtype.itemsize): f"{name}.item[{n}]" for n in range(count)})
                yield f"const auto {name} = load_pack<{c_type(access.dtype)}, {count}>({address});"

    def _offset(self, index: int, point: Point) -> int:
        return sum(map(math.prod, zip(point, self.problem.tensors[index].strides, strict=True)))

    def _elements(self, names: dict[tuple[int, int], str], point: Point) -> list[object]:
        """Return a template's arguments at one point of the box: each input's element, then each position's shift."""
        shifts = [sum(map(math.prod, zip(point, node.steps, strict=True))) for node in self.problem.positions]
        return [*(names.get((index, self._offset(index, point))) for index in range(len(self.problem.inputs))), *shifts]

    def _position(self, node: Position) -> str:
        kept = self.indexing.offset("element", self.arrangement.kept, node.steps)
        inner = self.indexing.offset("position", self.arrangement.reduced, node.steps)
        return f"{kept} + {inner} + {{{len(self.problem.inputs) + self.problem.positions.index(node)}}}"

    def _finish(self, total: str) -> str:
        """Write all that is outside the reduction. Loads come before stores, as the last input may be the output."""
        problem, result = self.problem, len(self.problem.inputs)
        inside = tree.loaded(self.reduce) if self.reduce else []
        names: dict[tuple[int, int], str] = {}
        statements = [self._base(result)]
        for index in tree.loaded(problem.formula):
            if index not in inside:
                statements += [self._base(index), *self._loads(index, problem.kept_modes, names)]
        template = source.stored_value(problem, lambda index: f"{{{index}}}", "total[{number}]", self._position)
        values = {
            self._offset(result, point): template.format(*self._elements(names, point), number=number)
            for number, point in enumerate(self.outputs)
        }
        stored, size = c_type(problem.output.dtype), problem.output.dtype.itemsize
        for offset, count in self.arrangement.accesses(problem.output, problem.kept_modes):
            items = ", ".join(values[offset + n * size] for n in range(count))
            function = source.store_function(problem) if count == 1 else f"store_pack<{stored}, {count}>"
            statements.append(f"{function}(base{result} + {offset}, {items if count == 1 else f'{{{{{items}}}}}'});")
        return (
            f"\nINLINE void finish(const Arguments& arguments, Index element{total}) {{\n    {lines(statements)}\n}}\n"
        )

    def _accumulate(self, reduce: Reduce) -> tuple[str, int]:
        """Write the function that adds one box of terms, and return it with its number of loads.

        Once it is inlined, the compiler moves what depends only on `element` out of the loop.
        """
        problem, names = self.problem, dict[tuple[int, int], str]()
        bases = [self._base(index, reduced=True) for index in tree.loaded(reduce)]
        loads = [s for index in tree.loaded(reduce) for s in self._loads(index, range(len(problem.extents)), names)]
        template = source.expression(
            problem, reduce.arguments[0], lambda index: f"{{{index}}}", position=self._position
        )
        terms = []
        for inner in self.arrangement.points(problem.reduced_modes):
            for number, outer in enumerate(self.outputs):
                point = outer[: problem.kept] + inner[problem.kept :]
                term = template.format(*self._elements(names, point))
                terms.append(f"total[{number}] = op_{reduce.operator}(total[{number}], {term});")
        return (
            f"""
INLINE void accumulate(const Arguments& arguments, Index element, Index position, Total* total) {{
    if (!({self._in_range("position", self.arrangement.reduced)})) return;
    {lines([*bases, *loads, *terms])}
}}
""",
            len(loads),
        )

    def _reduction(
        self, name: str, reduce: Reduce, teams: Teams, positions: int, unroll: int, step: str, emit: str
    ) -> tuple[str, EntryPoint]:
        per_block, threads = teams.per_block, teams.per_block * teams.size
        groups, stride = ceil_div(self.boxes, per_block), teams.size * teams.splits
        member, team, spacing = (
            (f"threadIdx.x % {teams.size}", f"threadIdx.x / {teams.size}", 1)
            if teams.adjacent
            else (f"threadIdx.x / {per_block}", f"threadIdx.x % {per_block}", per_block)
        )
        operator, half = f"op_{reduce.operator}", 1 << (teams.size - 1).bit_length() >> 1
        if teams.adjacent and teams.size <= WARP:
            gather = f"""for (int half = {half}; half > 0; half /= 2)
            total[n] = {operator}(total[n], from_lane_above(total[n], half));"""
        else:
            gather = f"""__shared__ Total totals[{threads}];
        #pragma unroll 1
        for (int half = {half}; half > 0; half /= 2) {{
            totals[threadIdx.x] = total[n];
            __syncthreads();
            if (member < half && member + half < {teams.size})
                total[n] = {operator}(total[n], totals[threadIdx.x + half * {spacing}]);
            __syncthreads();
        }}"""
        text = f"""
extern "C" __global__ void __launch_bounds__({threads}) {name}(const Arguments arguments) {{
    const unsigned member = {member}, split = blockIdx.x / {groups};
    const Index element = Index(blockIdx.x % {groups}) * {per_block} + {team};
    Total total[OUTPUTS];
    for (Total& one : total) one = {source.identity(reduce.operator, self.problem.dtype_of(reduce))};
    if (wanted(element)) {{
        Index position = Index(split) * {teams.size} + member;
        #pragma unroll {unroll}
        for (Index turn = 0; turn < {positions // stride}; turn++, position += {stride}) {{ {step} }}
        if ({int(positions % stride > 0)} && position < {positions}) {{ {step} }}
    }}
    #pragma unroll
    for (int n = 0; n < OUTPUTS; n++) {{
        {gather}
    }}
    if (member == 0 && wanted(element)) {{ {emit} }}
}}
"""
        return text, EntryPoint(name, groups * teams.splits, threads)
