"""The batch kernel, which runs many tiny steps of a network in one launch. This writes its source and its table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.decision import Request
from tensorops.engines.kernels import compiler, costs, source
from tensorops.engines.kernels.direct import WARP
from tensorops.engines.kernels.source import EntryPoint, KernelSource, c_type
from tensorops.engines.kernels.totals import with_kernel_totals
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Block
from tensorops.runtime.executable import Executable, Launch, Scalars
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply, Scale
from tensorops.scalar.operators import BinaryOperator

MOST_POINTERS = 252
"""Pointers are passed as kernel parameters, so that a call on other arrays needs no copy to the device."""
WORKSPACE = MOST_POINTERS
"""The slot of the batch's own workspace."""
MOST_TURNS = 256
"""A turn is one round of loads by one warp. A step with more turns than this is faster in a launch of its own."""

_TERMS_A_TURN = 8
_THREADS, _CLUSTER_BLOCKS, _FIRST_CLUSTER_ARCHITECTURE = 512, 8, 90
_TURNS_A_WAVE_FOR_ONE_BLOCK = 24
_MOST_TURNS_AN_ITEM = 4
_LONGEST_OFFSET = 2**30


class Member(NamedTuple):
    """One step of a batch. The steps of a wave run side by side, after those of all earlier waves."""

    problem: Problem
    addresses: Sequence[tuple[int, int]]
    """For each tensor, a slot among the pointers and an offset from it."""
    wave: int


class _WorkSplit(NamedTuple):
    sharing_lanes: int
    items: int
    turns: int


@lru_cache(maxsize=1024)
def _split(problem: Problem) -> _WorkSplit:
    """Divide a step among warps. More lanes share each sum for as long as that puts idle warps to work."""
    outputs, lanes = problem.volume(problem.kept_modes), 1
    turns = ceil_div(problem.volume(problem.reduced_modes), _TERMS_A_TURN)
    while lanes < min(turns, WARP) and (
        2 * lanes * outputs <= _THREADS * _CLUSTER_BLOCKS or turns > lanes * _MOST_TURNS_AN_ITEM
    ):
        lanes *= 2
    items = ceil_div(outputs * lanes, WARP)
    return _WorkSplit(lanes, items, items * ceil_div(turns, lanes))


@lru_cache(maxsize=1024)
def turns_of(problem: Problem) -> int | None:
    """Return a step's work in turns, or None if it is too large for a batch or is not a plain product."""
    split = _split(problem)
    if not isinstance(problem.formula, Scale) or len(problem.inputs) > 2:
        return None
    near = all(abs(end) < _LONGEST_OFFSET for access in problem.tensors for end in problem.span(access))
    return split.turns if near and split.turns <= min(MOST_TURNS, split.items * _MOST_TURNS_AN_ITEM) else None


def _kind(problem: Problem) -> str:
    """Return the body of a C++ struct that says what a step computes, whatever its shape."""
    reduce, body = tree.find_reduce(problem.formula), problem.formula.arguments[0]
    term = reduce.arguments[0] if reduce else body
    dtype, stored = problem.dtype_of(term), c_type(problem.output.dtype)
    value = source.expression(problem, term, lambda index: source.load_from(problem, index, "ab"[index]))
    result = source.expression(problem, body, str) if reduce else "total"
    return f"""
    using T = {c_type(dtype)};
    static INLINE T nothing() {{ return {source.identity(reduce.operator, dtype) if reduce else "T()"}; }}
    static INLINE T add(T x, T y) {{ return {f"op_{reduce.operator}(x, y)" if reduce else "y"}; }}
    static INLINE T term(const char* a, const char* b) {{ return {value}; }}
    static INLINE void store(char* address, T total) {{ *({stored}*)address = convert<{stored}>({result}); }}
"""


def _offsets(problem: Problem, modes: Sequence[int]) -> np.ndarray:
    """Return a row for each point of `modes`, with its offsets in the first input, the last input and the output."""
    strides = np.array([access.strides for access in (problem.inputs[0], problem.inputs[-1], problem.output)])
    rows = np.zeros((1, 4), np.int32)
    for mode in modes:
        steps = np.outer(np.arange(problem.extents[mode]), [*strides[:, mode], 0])
        rows = (rows[:, None] + steps).reshape(-1, 4)
    return rows


def _lane_order(problem: Problem) -> Sequence[int]:
    """Order the kept modes, slowest first, so that neighbouring lanes touch the fewest cache lines."""

    def lines(order: Sequence[int]) -> float:
        fastest = next((order[n:] for n in reversed(range(len(order))) if problem.volume(order[n:]) >= WARP), order)
        a, b, result, _ = _offsets(problem, fastest)[: WARP // _split(problem).sharing_lanes].T.tolist()
        return _TERMS_A_TURN * (costs.lines_touched(a, 1) + costs.lines_touched(b, 1)) + costs.lines_touched(result, 1)

    tensors = (problem.output, *problem.inputs) if _split(problem).items > 1 else (problem.output,)
    return min((sorted(problem.kept_modes, key=lambda m: -(abs(t.strides[m]) or math.inf)) for t in tensors), key=lines)


class _Table:
    """The table that the kernel reads, in rows of four ints.

    It holds a header, a schedule entry for each step, the offsets of each distinct problem, and then the steps.
    """

    def __init__(self, members: Sequence[Member], kinds: Sequence[int], warps: int) -> None:
        self._pieces: list[np.ndarray] = []
        self._rows = 1 + round_up(len(members), WARP)
        schedule, steps, first_warp = np.zeros((self._rows, 4), np.int32), [], 0
        described = {problem: self._describe(problem) for problem in dict.fromkeys(m.problem for m in members)}
        for number, (member, kind) in enumerate(zip(members, kinds, strict=True), start=1):
            items, addresses = _split(member.problem).items, member.addresses
            schedule[number] = first_warp, items, member.wave, kind
            first_warp = (first_warp + items) % warps
            # The table's own pointer takes the first slot.
            places = [n for slot, offset in (addresses[0], *addresses[-2:]) for n in (slot + 1, offset)]
            steps.append([*places, *described[member.problem], 0, 0, 0])
        schedule[0] = len(members), members[-1].wave, self._add(np.array(steps)), 0
        self.content = np.concatenate([schedule, *self._pieces]).astype(np.int32)

    def _add(self, rows: np.ndarray) -> int:
        self._pieces.append(rows.reshape(-1, 4))
        self._rows += len(self._pieces[-1])
        return self._rows - len(self._pieces[-1])

    def _describe(self, problem: Problem) -> list[int]:
        outputs, lanes, kept = problem.volume(problem.kept_modes), _split(problem).sharing_lanes, _lane_order(problem)
        middle = min(range(problem.kept + 1), key=lambda n: problem.volume(kept[:n]) + problem.volume(kept[n:]))
        fast, terms = _offsets(problem, kept[middle:]), _offsets(problem, problem.reduced_modes)[:, :2]
        # The kernel reads one turn ahead.
        padded = np.zeros((round_up(len(terms), _TERMS_A_TURN) + lanes * _TERMS_A_TURN, 2), np.int32)
        padded[: len(terms)] = terms
        tables = map(self._add, (fast, _offsets(problem, kept[:middle]), padded))
        return [outputs, len(terms), lanes, len(fast), *tables]


def generate(
    members: Sequence[Member], workspace_bytes: int, architecture: int
) -> tuple[Problem, KernelSource, np.ndarray]:
    """Return a stand-in problem that has the batch's pointers and operators, the kernel's source, and its table."""
    members = sorted(members, key=lambda member: member.wave)
    problems = {problem: with_kernel_totals(problem) for problem in dict.fromkeys(m.problem for m in members)}
    bodies = {problem: _kind(totalled) for problem, totalled in problems.items()}
    kinds = sorted(set(bodies.values()))
    first, turns = members[0].problem, sum(_split(member.problem).turns for member in members)
    formula = Apply(BinaryOperator.ADD, tuple(sorted({problem.formula for problem in problems.values()}, key=repr)))
    whole = replace(first, inputs=(first.output,) * MOST_POINTERS, body=formula, epilogue=tree.NO_EPILOGUE)
    wide = architecture >= _FIRST_CLUSTER_ARCHITECTURE and turns > _TURNS_A_WAVE_FOR_ONE_BLOCK * (members[-1].wave + 1)
    blocks = _CLUSTER_BLOCKS if wide else 1
    structs = "".join(f"struct Kind{number} {{{body}}};\n" for number, body in enumerate(kinds))
    text = f"""{source.preamble(whole)}
#define BLOCKS {blocks}
constexpr int THREADS = {_THREADS}, TERMS_A_TURN = {_TERMS_A_TURN}, WORKSPACE_SLOT = {WORKSPACE + 1};
{source.header("batch")}
{structs}
extern "C" __global__ void TEAM __launch_bounds__(THREADS, 1) batch(const __grid_constant__ Arguments arguments) {{
    run_batch<{", ".join(f"Kind{number}" for number in range(len(kinds)))}>(arguments);
}}
"""
    table = _Table(members, [kinds.index(bodies[member.problem]) for member in members], blocks * _THREADS // WARP)
    return whole, KernelSource(text, (EntryPoint("batch", blocks, _THREADS),), workspace_bytes), table.content


def build_batch(members: Sequence[Member], workspace_bytes: int, request: Request) -> Executable:
    compiler.check_architecture(request.chip.architecture)
    from tensorops.engines.kernels.loaded import load  # Only loading needs CuPy.

    whole, program, table = generate(members, workspace_bytes, request.chip.architecture)
    block = request.device.hold(table.nbytes, "table of tiny steps")
    request.device.write(block.pointer, table)
    return _Batch(load(whole, program, request.device), block, workspace_bytes)


@dataclass(frozen=True)
class _Batch:
    kernel: Executable
    table: Block
    workspace_bytes: int

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        slots = [self.table.pointer, *pointers, *[0] * (MOST_POINTERS - len(pointers))]
        return self.kernel.launcher(slots, (1,), workspace, stream)
