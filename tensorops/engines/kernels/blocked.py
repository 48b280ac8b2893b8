"""The blocked kernel: a matrix product under any arithmetic, which tensor cores cannot help with.

Slabs of both operands pass through shared memory, while the next slabs are being loaded into registers. Each thread
keeps a square of totals, so that every element it reads serves a whole row or column of them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.sizes import ceil_div
from tensorops.engines.kernels import costs, source
from tensorops.engines.kernels.source import Digit, EntryPoint, Indexing, KernelSource, c_type, lines
from tensorops.problem.pairing import Pairing, pair_modes
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Reduce

SMALLEST_POINTS = 2**18
_SIDE = 16
"""A thread block is a square with this many threads on each side."""
_THREADS = _SIDE * _SIDE
_RUN = 4
"""A thread's rows and columns come in runs of this length, each of which takes one access to shared memory."""
_DEPTH = 8
_REGISTER_BYTES = 4
_MOST_OPERATIONS = {2: 8, 1: 48}
"""The most operators in a term, for each number of runs. The unrolled loop should fit the instruction cache."""
_LANES = 128
_OTHER_SLOTS_PER_SLAB = 60
_SLOTS_PER_STORE = 16


@dataclass(frozen=True)
class Blocking:
    problem: Problem
    pairing: Pairing
    runs: int
    """How many runs of rows, and as many of columns, each thread's square has."""

    @property
    def square(self) -> int:
        return self.runs * _RUN

    @property
    def tile(self) -> int:
        return self.square * _SIDE

    @property
    def name(self) -> str:
        return f"blocked {self.tile}x{self.tile}"

    def tiles(self, modes: Sequence[int]) -> int:
        return ceil_div(self.problem.volume(modes), self.tile)

    @property
    def blocks(self) -> int:
        pairing = self.pairing
        return self.tiles(pairing.rows) * self.tiles(pairing.columns) * self.problem.volume(pairing.batch)

    def seconds(self, chip: Chip) -> float:
        problem = self.problem
        slabs = ceil_div(problem.volume(self.pairing.inner), _DEPTH)
        per_step = self.square**2 * costs.multiply_add_slots(problem, chip) + 2 * self.runs
        slots = slabs * (_DEPTH * per_step + _OTHER_SLOTS_PER_SLAB) + self.square**2 * _SLOTS_PER_STORE
        cycles = max(slots * _THREADS / _LANES, slabs * costs.MEMORY_LATENCY_CYCLES / 2)
        issuing = ceil_div(self.blocks, chip.multiprocessors) * cycles / chip.clock
        return costs.overlapped(issuing, problem.traffic / chip.rates.bytes_per_second) + costs.LAUNCH_SECONDS


def blockings(problem: Problem) -> Iterator[Blocking]:
    """Yield nothing unless a function of two operands is reduced, and each has kept modes that the other lacks."""
    if math.prod(problem.extents) < SMALLEST_POINTS or (problem.product and dtypes.is_inexact(problem.dtype)):
        return  # Sums of products of floats have the tiled kernel.
    reduce = tree.find_reduce(problem.formula)
    if reduce is None or problem.positions or len(operands := tree.loaded(reduce)) != 2:
        return
    pairing = pair_modes(problem, *operands)
    if pairing is None or not (pairing.rows and pairing.columns):
        return
    pairing = pairing.transposed() if problem.kept - 1 in pairing.rows else pairing  # Stores go along the columns.
    widest = max(problem.dtype_of(reduce).itemsize, *(problem.inputs[index].dtype.itemsize for index in operands))
    for runs, most in _MOST_OPERATIONS.items():
        if problem.operations <= most and (runs == 1 or widest <= _REGISTER_BYTES):
            yield Blocking(problem, pairing, runs)


def generate(blocking: Blocking) -> KernelSource:
    return _BlockedWriter(blocking).program()


class _Side(NamedTuple):
    name: str
    operand: int
    modes: tuple[int, ...]
    corner: str
    """The block's first row or column."""
    member: str
    """The thread's row or column among the block's threads."""


class _BlockedWriter:
    def __init__(self, blocking: Blocking) -> None:
        self.blocking, self.problem, pairing = blocking, blocking.problem, blocking.pairing
        self.indexing = Indexing(self.problem, max(blocking.blocks, *map(self.problem.volume, pairing[2:])))
        self.terms = self.problem.volume(pairing.inner)
        self.sides = (
            _Side("left", pairing.left, pairing.rows, "top", f"threadIdx.x / {_SIDE}"),
            _Side("right", pairing.right, pairing.columns, "leftmost", f"threadIdx.x % {_SIDE}"),
        )

    def program(self) -> KernelSource:
        blocking, problem, pairing = self.blocking, self.problem, self.blocking.pairing
        assert isinstance(problem.body, Reduce)
        reduce, across, down = problem.body, blocking.tiles(pairing.columns), blocking.tiles(pairing.rows)
        names = {pairing.left: "left[m / RUN].item[m % RUN]", pairing.right: "right[n / RUN].item[n % RUN]"}
        term = source.expression(problem, reduce.arguments[0], names.__getitem__)
        whole, rest = divmod(self.terms, _DEPTH)
        text = f"""{source.preamble(problem)}{self.indexing.declarations}
using Total = {c_type(problem.dtype_of(reduce))};
constexpr int RUN = {_RUN}, RUNS = {blocking.runs}, SQUARE = {blocking.square}, DEPTH = {_DEPTH}, SIDE = {_SIDE};
constexpr int FETCHED = {blocking.tile * _DEPTH // _THREADS};
using Totals = Total[SQUARE][SQUARE];
{"".join(map(self._slab, self.sides))}
template <int STEPS> INLINE void accumulate(
    const Arguments& arguments, const Slab_left& left_slab, const Slab_right& right_slab, Totals& totals
) {{
    #pragma unroll
    for (int step = 0; step < STEPS; step++) {{
        {lines(map(self._read, self.sides), 2)}
        #pragma unroll
        for (int m = 0; m < SQUARE; m++)
            #pragma unroll
            for (int n = 0; n < SQUARE; n++) totals[m][n] = op_{reduce.operator}(totals[m][n], {term});
    }}
}}
{self._finish()}
extern "C" __global__ void __launch_bounds__({_THREADS}, 2) blocked(const Arguments arguments) {{
    __shared__ Slab_left left_slabs[2];
    __shared__ Slab_right right_slabs[2];
    const Index leftmost = Index(blockIdx.x % {across}) * {blocking.tile};
    const Index top = Index(blockIdx.x / {across} % {down}) * {blocking.tile}, batch = blockIdx.x / {across * down};
    Totals totals;
    #pragma unroll
    for (int n = 0; n < SQUARE * SQUARE; n++)
        totals[n / SQUARE][n % SQUARE] = {source.identity(reduce.operator, problem.dtype_of(reduce))};
    {self._each("Fetched_{name} next_{name} = fetch_{name}(arguments, batch, {corner}, 0);", 1)}
    #pragma unroll 1
    for (Index slab = 0; slab < {whole}; slab++) {{
        // The threads that have not passed the barrier below are reading the other pair of slabs.
        {self._each("put_{name}({name}_slabs[slab % 2], next_{name});", 2)}
        __syncthreads();
        if (slab + 1 < {ceil_div(self.terms, _DEPTH)}) {{
            {self._each("next_{name} = fetch_{name}(arguments, batch, {corner}, (slab + 1) * DEPTH);", 3)}
        }}
        accumulate<DEPTH>(arguments, left_slabs[slab % 2], right_slabs[slab % 2], totals);
    }}
    if ({rest}) {{
        {self._each(f"put_{{name}}({{name}}_slabs[{whole % 2}], next_{{name}});", 2)}
        __syncthreads();
        accumulate<{rest}>(arguments, left_slabs[{whole % 2}], right_slabs[{whole % 2}], totals);
    }}
    #pragma unroll
    for (int m = 0; m < SQUARE; m++)
        #pragma unroll
        for (int n = 0; n < SQUARE; n++) {{
            const Index row = top + (m / RUN * SIDE + {self.sides[0].member}) * RUN + m % RUN;
            const Index column = leftmost + (n / RUN * SIDE + {self.sides[1].member}) * RUN + n % RUN;
            if (row < {problem.volume(pairing.rows)} && column < {problem.volume(pairing.columns)})
                finish(arguments, batch, row, column, totals[m][n]);
        }}
}}
"""
        return KernelSource(text, (EntryPoint("blocked", blocking.blocks, _THREADS),))

    def _each(self, spec: str, indent: int) -> str:
        return lines((spec.format(**side._asdict()) for side in self.sides), indent)

    def _address(self, index: int, **counters: Sequence[int]) -> str:
        """Return the address of a tensor's element. Each keyword names a counter and gives its modes."""
        strides, extents = self.problem.tensors[index].strides, self.problem.extents
        offsets = (
            self.indexing.offset(counter, [Digit(mode, extents[mode], 1) for mode in modes], strides)
            for counter, modes in counters.items()
        )
        return f"arguments.tensor[{index}] + ({' + '.join(offsets)})"

    def _slab(self, side: _Side) -> str:
        """Neighbouring threads fetch along the operand's fastest mode. Past an edge they fetch the last element."""
        problem, pairing, tile = self.problem, self.blocking.pairing, self.blocking.tile
        access, name = problem.inputs[side.operand], side.name
        free, step = f"threadIdx.x % {tile}", f"threadIdx.x / {tile} + n * {_THREADS // tile}"
        if abs(access.strides[pairing.inner[-1]]) < abs(access.strides[side.modes[-1]]):
            free, step = f"threadIdx.x / DEPTH + n * {_THREADS // _DEPTH}", "threadIdx.x % DEPTH"
        address = self._address(side.operand, batch=pairing.batch, free=side.modes, inner=pairing.inner)
        return f"""
using Run_{name} = Pack<{c_type(access.dtype)}, RUN>;
using Slab_{name} = Run_{name}[DEPTH][RUNS * SIDE + 1];  // The extra run spreads a column over the banks.
struct Fetched_{name} {{ {c_type(access.dtype)} item[FETCHED]; }};

INLINE Fetched_{name} fetch_{name}(const Arguments& arguments, Index batch, Index corner, Index start) {{
    Fetched_{name} fetched;
    #pragma unroll
    for (int n = 0; n < FETCHED; n++) {{
        const Index free = {_clamped(f"corner + {free}", problem.volume(side.modes), tile)};
        const Index inner = {_clamped(f"start + {step}", self.terms, _DEPTH)};
        fetched.item[n] = {source.load_from(problem, side.operand, address)};
    }}
    return fetched;
}}

INLINE void put_{name}(Slab_{name}& slab, const Fetched_{name}& fetched) {{
    #pragma unroll
    for (int n = 0; n < FETCHED; n++) (({c_type(access.dtype)}*)slab[{step}])[{free}] = fetched.item[n];
}}
"""

    def _read(self, side: _Side) -> str:
        runs = (f"{side.name}_slab[step][{run * _SIDE} + {side.member}]" for run in range(self.blocking.runs))
        return f"const Run_{side.name} {side.name}[] = {{{', '.join(runs)}}};"

    def _finish(self) -> str:
        problem, pairing = self.problem, self.blocking.pairing

        def address(index: int) -> str:
            return self._address(index, batch=pairing.batch, row=pairing.rows, column=pairing.columns)

        value = source.stored_value(problem, lambda index: source.load_from(problem, index, address(index)))
        return f"""
INLINE void finish(const Arguments& arguments, Index batch, Index row, Index column, Total total) {{
    {source.store_function(problem)}({address(len(problem.inputs))}, {value});
}}
"""


def _clamped(counter: str, count: int, grain: int) -> str:
    return f"minimum<Index>({counter}, {count - 1})" if count % grain else counter
