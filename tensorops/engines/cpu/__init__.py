"""The CPU engine, on NumPy and its BLAS. A decision is a method, a tile size and a number of threads."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from tensorops.base import dtypes
from tensorops.base.options import Engine
from tensorops.engines.cpu import blocks, products
from tensorops.engines.cpu.blas import WithBlasThreads
from tensorops.engines.cpu.products import EinsumLoops, Matmul, PackedTensors
from tensorops.engines.cpu.script import PRIVATE, SHARED, Script
from tensorops.engines.cpu.tiled import Method, ScratchBytes, ScriptWriter, Tiled, only_scales
from tensorops.engines.cpu.tiling import Tiler, TileShape
from tensorops.engines.cpu_costs import LONGEST_PLAIN_SUM
from tensorops.engines.decision import Decision, Request
from tensorops.problem.blocks import BlockProblem
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable, Launch, Scalars
from tensorops.runtime.host import Host
from tensorops.scalar.formula import Apply, Factor, walk
from tensorops.scalar.function import Function

# The sizes of tile that are tried, as the bytes that one tile touches. The largest leaves the tiling to BLAS, and the
# others suit the shared cache or a core's own.
FOOTPRINTS = (2**28, 2**23, 2**21, 2**19)
SMALL_PROBLEM_POINTS = 2**12
"""Up to this size only one way of packing is listed, because comparing more would take longer than running any."""

_NEAR_LOWER_BOUND, _PLANNING_SECONDS = 1.6, 30e-6
"""A brief search stops at the first estimate under this factor times the lower bound, plus these seconds."""
_FULL_SEARCH_SECONDS = 5e-3
"""About what a full search takes. A hurried call that is shorter than this gets a brief one."""
_LEAST_SCRATCH = 2**14
_LOOP_FOOTPRINT = 2**21
_LOOP_POINTS, _FEWEST_LOOP_POINTS, _TEMPORARY_BYTES = 2**17, 2**12, 32
_LONGEST_SINGLE_DOT = 2**16
"""BLAS adds a dot product in a few running totals, which lose digits in single precision beyond this length."""
_THREAD_START_SECONDS = 150e-6
_THREAD_EFFICIENCY = 0.7
_FLOPS_WORTH_THREADS = 2**25
_BLAS_SPINNING_SECONDS, _SMALLEST_GEMM_LEFT_TO_BLAS = 0.03, 2**22
"""BLAS's idle threads spin for about this long. Ours would compete with them, so shorter steps use only those."""
_CACHED_BYTES = 2**21
_ONE_BLAS_THREAD = ", one BLAS thread"
"""This ends the name of a decision that limits BLAS. One that was stored without it still runs without the limit."""


class _CpuConfiguration(NamedTuple):
    method: Method
    block: TileShape
    threads: int
    scratch: ScratchBytes
    blas_may_use_threads: bool
    one_blas_thread: bool
    """Whether BLAS is limited to one thread while the problem runs."""


def versions() -> dict[str, str]:
    return {"numpy": np.__version__}


def candidates(problem: Problem, request: Request) -> list[Decision]:
    if isinstance(problem, BlockProblem):
        return [blocks.decision(problem, request)]
    host, tiler = cast(Host, request.device), Tiler(problem)
    lower_bound = _lower_bound(problem, host)
    brief = (request.brief or (request.hurried and lower_bound < _FULL_SEARCH_SECONDS)) and request.wanted is None
    leaves_threads = request.among_products and request.wanted is None and lower_bound < _BLAS_SPINNING_SECONDS
    workspace_limit, most_threads = max(request.workspace_limit, _LEAST_SCRATCH), 1 if leaves_threads else host.threads
    request = replace(request, workspace_limit=workspace_limit, brief=brief, among_products=leaves_threads)
    offered: dict[str, Decision] = {}
    good_enough = _NEAR_LOWER_BOUND * lower_bound + _PLANNING_SECONDS
    for family, name, writer in _lowerings(problem, tiler, request):
        for threads in sorted({1, min(most_threads, writer.most_threads)}, reverse=brief):
            fits = writer.scratch.for_threads(threads) <= request.workspace_limit
            if fits or (threads == 1 and not offered):
                decision = _decision(family, name, writer, threads, tiler, request)
                offered[decision.name] = decision
                if brief and fits:
                    if decision.seconds <= good_enough:
                        return [decision]
                    break
    if request.in_background and request.wanted is None:
        return _safe_in_the_background(offered.values())
    return list(offered.values())


def _decision(family: str, name: str, writer: ScriptWriter, threads: int, tiler: Tiler, request: Request) -> Decision:
    host, script = cast(Host, request.device), writer.largest
    name = f"{name}, tiles {'x'.join(map(str, writer.block)) or 1}, {threads} thread(s)"
    may_use_threads = host.threads > 1 and script.gemms.may_use_threads
    one_blas_thread = host.threads > 1 and script.repeats_short_gemms and request.wanted != name
    if request.among_products and script.gemms.multiply_adds >= _SMALLEST_GEMM_LEFT_TO_BLAS:
        one_blas_thread = False
    if one_blas_thread:
        name += _ONE_BLAS_THREAD
    configuration = _CpuConfiguration(
        writer.method, writer.block, threads, writer.scratch, may_use_threads, one_blas_thread
    )
    seconds, is_stopgap = _estimate(script, tiler, threads, host), request.brief and request.hurried
    return Decision(Engine.CPU, family, configuration, name, seconds, is_stopgap=is_stopgap)


def _safe_in_the_background(offered: Collection[Decision]) -> list[Decision]:
    """Return the decisions that leave BLAS's number of threads alone, as timing must not disturb the user's code.

    If the best estimate is not among them, return only that one, so that nothing is timed.
    """
    best = min(offered, key=lambda decision: decision.seconds)
    safe = [decision for decision in offered if not decision.configuration.one_blas_thread]
    return safe if best in safe else [best]


def _lower_bound(problem: Problem, host: Host) -> float:
    """Return the time that no method can beat: that of the memory traffic plus that of the arithmetic."""
    flops = host.rates.matrix_flops.get(dtypes.arithmetic(problem.dtype), host.rates.plain_flops)
    return problem.traffic / host.rates.bytes_per_second + problem.flops / flops


def build(problem: Problem, decision: Decision, request: Request) -> Executable:
    if isinstance(problem, BlockProblem):
        return blocks.build(problem, request)
    method, block, threads, scratch, blas_may_use_threads, one_blas_thread = decision.configuration
    tiled = Tiled(ScriptWriter(problem, block, method), threads, scratch)
    executable = _WithOwnScratch(tiled) if request.workspace_limit < tiled.workspace_bytes <= _LEAST_SCRATCH else tiled
    if blas_may_use_threads:
        return WithBlasThreads(executable, one_blas_thread, request.options.deterministic)
    return executable


@dataclass
class _WithOwnScratch:
    """Allocates a little scratch for each call, since accurate sums need some even if no workspace is allowed."""

    tiled: Tiled
    workspace_bytes: int = 0

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        scratch = np.empty(self.tiled.workspace_bytes, np.uint8)
        launch = self.tiled.launcher(pointers, scalars, scratch.ctypes.data, stream)
        return lambda _keep_alive=scratch: launch()  # type: ignore[misc]


def _lowerings(problem: Problem, tiler: Tiler, request: Request) -> Iterator[tuple[str, str, ScriptWriter]]:
    """Yield each method with its tile size, as a family, the start of a name, and the writer of its scripts."""
    factors = problem.summed_factors if len(problem.summed_factors) == 2 else None
    if factors and dtypes.arithmetic(problem.dtype) in dtypes.BLAS_TYPES:
        for name, block, matmul in _matmuls(problem, factors, tiler, request):
            yield "matmul", name, ScriptWriter(problem, block, matmul)
    methods: dict[str, Method] = {"ufuncs": None}
    if factors and len(problem.extents) <= products.EINSUM_LABELS:
        methods["einsum"] = EinsumLoops(factors)
    start = problem.extents
    if factors and dtypes.is_inexact(problem.dtype):
        blocks = tiler.shrinking(start, problem.reduced_modes)
        start = next(block for block in blocks if math.prod(block[problem.kept :]) <= LONGEST_PLAIN_SUM)
    for family, method in methods.items():
        for most_points in [math.inf] if method else _loop_points(problem, request):
            for block in tiler.shrinking(start, range(len(start)), _LOOP_FOOTPRINT if request.brief else None):
                cached = tiler.footprint(block) <= _loop_footprint(request) and math.prod(block) <= most_points
                smallest = max(block, default=1) == 1
                if cached or smallest:
                    writer = ScriptWriter(problem, block, method)
                    if smallest or writer.scratch.for_threads(1) <= request.workspace_limit:
                        yield family, family, writer
                        break


def _loop_points(problem: Problem, request: Request) -> set[float]:
    """NumPy allocates a traced function's temporaries outside the workspace, so a low limit calls for small tiles."""
    if not any(isinstance(part, Apply) and isinstance(part.operator, Function) for part in walk(problem.formula)):
        return {_LOOP_POINTS}
    each_thread = request.workspace_limit // cast(Host, request.device).threads
    few = min(_LOOP_POINTS, max(_FEWEST_LOOP_POINTS, each_thread // _TEMPORARY_BYTES))
    return {few, _LOOP_POINTS} if request.wanted else {few}


def _loop_footprint(request: Request) -> int:
    return min(_LOOP_FOOTPRINT, FOOTPRINTS[-1 if request.minimizes_workspace else -2])


def _matmuls(
    problem: Problem, factors: tuple[Factor, ...], tiler: Tiler, request: Request
) -> Iterator[tuple[str, TileShape, Matmul]]:
    host = cast(Host, request.device)
    rate = host.rates.matrix_flops[dtypes.arithmetic(problem.dtype)]
    for block, may_pack in _matmul_blocks(problem, tiler, request):
        script = Script(problem, block, frozenset())
        found: list[Matmul] = []
        for packs in sorted(
            map(PackedTensors._make, itertools.product((False, True)[: 1 + may_pack], repeat=3)), key=sum
        ):
            matmul = Matmul.lower(script, factors, packs, rate, host.threads)
            if matmul and not any(_packs_needlessly(matmul, simpler) for simpler in found):
                found.append(matmul)
                if may_pack or only_scales(problem):
                    yield f"matmul {packs.name}", block, matmul
                if math.prod(problem.extents) <= SMALL_PROBLEM_POINTS:
                    break
                if may_pack and len(found) == 1 and (transposed := matmul.with_long_rows(script)):
                    yield f"transposed matmul {transposed.packs.name}", block, transposed


def _matmul_blocks(problem: Problem, tiler: Tiler, request: Request) -> Iterator[tuple[TileShape, bool]]:
    """Yield tile sizes, each with whether it is small enough to pack. Without packing, any size will do."""
    if_brief = FOOTPRINTS[1:] if problem.flops >= _FLOPS_WORTH_THREADS else FOOTPRINTS[1:2]
    footprints = list(FOOTPRINTS[-1:] if request.minimizes_workspace else if_brief if request.brief else FOOTPRINTS)
    if request.workspace_limit < footprints[-1]:
        footprints.append(request.workspace_limit // 2)
    for start in _whole_blocks(problem, tiler, request):
        if tiler.footprint(start) > footprints[0]:
            yield start, False
        left = footprints
        for block in tiler.shrinking(start, range(len(start)), footprints[0] if request.brief else None):
            if tiler.footprint(block) <= left[0]:
                yield block, True
                left = [footprint for footprint in left if footprint < tiler.footprint(block)]
            if not left:
                break


def _whole_blocks(problem: Problem, tiler: Tiler, request: Request) -> set[TileShape]:
    """The largest tile that keeps a sum accurate. A stored decision may also have a larger one."""
    a, b = (problem.inputs[factor.operand] for factor in problem.summed_factors)
    if a.modes != b.modes or dtypes.real_part(problem.dtype) != dtypes.FLOAT32:
        return {problem.extents}
    blocks = tiler.shrinking(problem.extents, problem.reduced_modes)
    short = next(block for block in blocks if math.prod(block[problem.kept :]) <= _LONGEST_SINGLE_DOT)
    return {short, problem.extents} if request.wanted else {short}


def _packs_needlessly(matmul: Matmul, simpler: Matmul) -> bool:
    """Whether `matmul` packs more than `simpler`, only to arrive at the same matrices."""
    same = all(set(getattr(matmul, side)) == set(getattr(simpler, side)) for side in ("rows", "columns", "inner"))
    return same and all(more >= fewer for more, fewer in zip(matmul.packs, simpler.packs, strict=True))


def _estimate(script: Script, tiler: Tiler, threads: int, host: Host) -> float:
    block = script.block
    tiles = math.prod(script.problem.extents) / math.prod(block)
    spilled = 2 * tiles * script.nbytes[PRIVATE] if script.nbytes[PRIVATE] > _CACHED_BYTES else 0
    seconds = tiles * script.seconds[PRIVATE] + (tiler.traffic(block) + spilled) / host.rates.bytes_per_second
    if threads > 1:
        # If the products are large, only their time is divided among the threads. That keeps the comparison fair
        # with one threaded BLAS call, which would divide no more.
        gemms = script.gemms
        shared = 0 if script.uses_blas_threads else tiles * gemms.seconds if gemms.are_worth_threads else seconds
        seconds += _THREAD_START_SECONDS - shared * (1 - 1 / (threads * _THREAD_EFFICIENCY))
    return seconds + script.seconds[SHARED]
