"""The CPU engine, on NumPy and its BLAS. A candidate is a method, a tile size and a number of threads."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from tensorops.base import dtypes
from tensorops.base.options import Engine
from tensorops.engines.candidate import Candidate, Request
from tensorops.engines.cpu import products, ufuncs
from tensorops.engines.cpu.blas import WithBlasThreads
from tensorops.engines.cpu.products import Matmul, Packs
from tensorops.engines.cpu.script import PRIVATE, SHARED, Script
from tensorops.engines.cpu.tiled import Method, Tiled
from tensorops.engines.cpu.tiling import Block, Tiler
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable, Launch, Scalars
from tensorops.runtime.host import Host
from tensorops.scalar.formula import Factor

# Bytes of the tensors that one tile touches: for a core's own cache, for the shared one, and for BLAS.
FOOTPRINTS = (2**28, 2**23, 2**21, 2**19)
SMALL_PROBLEM_POINTS = 2**12
"""Up to this size, comparing lowerings would cost more than any of them."""

_NEAR_THE_FLOOR, _PLANNING_SECONDS = 1.6, 30e-6
"""A brief search ends at the first candidate within this factor of the floor, and these seconds."""
_LEAST_SCRATCH = 2**14
_LOOP_FOOTPRINT = 2**21
_LOOP_POINTS = 2**17
_THREAD_START_SECONDS = 150e-6
_THREAD_EFFICIENCY = 0.7
_FLOPS_WORTH_THREADS = 2**25
_CACHED_BYTES = 2**21
_ONE_BLAS_THREAD = ", one BLAS thread"
"""Ends the names of the candidates that limit BLAS. A stored decision without it still runs as it was timed."""


def versions() -> dict[str, str]:
    return {"numpy": np.__version__}


def candidates(problem: Problem, request: Request) -> list[Candidate]:
    host, tiler, limit = cast(Host, request.device), Tiler(problem), request.workspace_limit
    brief = request.brief and request.wanted is None
    request = replace(request, workspace_limit=max(limit, _LEAST_SCRATCH), brief=brief)
    offered: dict[str, Candidate] = {}
    good_enough = _NEAR_THE_FLOOR * _floor(problem, host) + _PLANNING_SECONDS
    for name, block, method in _lowerings(problem, tiler, request):
        for threads in sorted({1, 1 if block == problem.extents else host.threads}, reverse=brief):
            tiled = Tiled(problem, block, method, threads)
            if tiled.workspace_bytes <= request.workspace_limit or (threads == 1 and not offered):
                label = f"{name}, tiles {'x'.join(map(str, block)) or 1}, {tiled.threads} thread(s)"
                one_blas_thread = host.threads > 1 and tiled.largest.repeats_short_gemms and request.wanted != label
                label += _ONE_BLAS_THREAD * one_blas_thread
                seconds = _estimate(problem, tiler, block, tiled, host)
                offered[label] = Candidate(
                    Engine.CPU, label, seconds, partial(_built, tiled, limit, one_blas_thread, request)
                )
                if brief and tiled.workspace_bytes <= request.workspace_limit:
                    if seconds <= good_enough:
                        return [offered[label]]
                    break
    is_timed_aside = request.in_background and request.wanted is None
    return _fit_for_the_background(offered.values()) if is_timed_aside else list(offered.values())


def _fit_for_the_background(offered: Collection[Candidate]) -> list[Candidate]:
    """Those that leave BLAS's threads alone. If the favourite does not, it stays and nothing is timed."""
    best = min(offered, key=lambda candidate: candidate.seconds)
    fit = [candidate for candidate in offered if not candidate.name.endswith(_ONE_BLAS_THREAD)]
    return fit if best in fit else [best]


def _floor(problem: Problem, host: Host) -> float:
    flops = host.rates.matrix_flops.get(dtypes.arithmetic(problem.dtype), host.rates.plain_flops)
    return problem.traffic / host.rates.bytes_per_second + problem.flops / flops


def _built(tiled: Tiled, limit: int, one_blas_thread: bool, request: Request) -> Executable:
    executable = _WithOwnScratch(tiled) if limit < tiled.workspace_bytes <= _LEAST_SCRATCH else tiled
    if tiled.largest.gemms.may_use_threads and cast(Host, request.device).threads > 1:
        return WithBlasThreads(executable, one_blas_thread, request.options.deterministic)
    return executable


@dataclass
class _WithOwnScratch:
    """Accurate sums need a few partial results even if no workspace is allowed, as a kernel needs registers."""

    tiled: Tiled
    workspace_bytes: int = 0

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        scratch = np.empty(self.tiled.workspace_bytes, np.uint8)
        launch = self.tiled.launcher(pointers, scalars, scratch.ctypes.data, stream)
        return lambda _keep_alive=scratch: launch()  # type: ignore[misc]


def _lowerings(problem: Problem, tiler: Tiler, request: Request) -> Iterator[tuple[str, Block, Method | None]]:
    product = problem.product
    factors = product.factors if product and len(product.factors) == 2 and problem.reduced_modes else None
    if factors and dtypes.arithmetic(problem.dtype) in dtypes.BLAS_TYPES:
        yield from _matmuls(problem, factors, tiler, request)
    methods: dict[str, Method | None] = {"ufuncs": None}
    if factors and len(problem.extents) <= products.EINSUM_LABELS:
        methods["einsum"] = partial(products.write_einsum, factors)
    start = problem.extents
    if factors and dtypes.is_inexact(problem.dtype):
        blocks = tiler.shrinking(start, problem.reduced_modes)
        start = next(block for block in blocks if math.prod(block[problem.kept :]) <= ufuncs.LONGEST_PLAIN_SUM)
    for name, method in methods.items():
        for block in tiler.shrinking(start, range(len(start)), _LOOP_FOOTPRINT if request.brief else None):
            cached = tiler.footprint(block) <= _loop_footprint(request) and (method or math.prod(block) <= _LOOP_POINTS)
            if (cached and Tiled(problem, block, method).workspace_bytes <= request.workspace_limit) or max(
                block, default=1
            ) == 1:
                yield name, block, method
                break


def _loop_footprint(request: Request) -> int:
    return min(_LOOP_FOOTPRINT, FOOTPRINTS[-1 if request.frugal else -2])


def _matmuls(
    problem: Problem, factors: tuple[Factor, ...], tiler: Tiler, request: Request
) -> Iterator[tuple[str, Block, Method]]:
    host = cast(Host, request.device)
    rate = host.rates.matrix_flops[dtypes.arithmetic(problem.dtype)]
    for block, may_pack in _matmul_blocks(problem, tiler, request):
        script = Script(problem, block, frozenset())
        found: list[Matmul] = []
        for packs in sorted(map(Packs._make, itertools.product((False, True)[: 1 + may_pack], repeat=3)), key=sum):
            matmul = Matmul.lower(script, factors, packs, rate, host.threads)
            if matmul and not any(_needless(matmul, simpler) for simpler in found):
                found.append(matmul)
                if may_pack or not problem.product.addend:  # type: ignore[union-attr]
                    yield f"matmul {packs.name}", block, matmul.write
                if math.prod(problem.extents) <= SMALL_PROBLEM_POINTS:
                    break
                if may_pack and len(found) == 1 and (transposed := matmul.with_long_rows(script)):
                    yield f"transposed matmul {transposed.packs.name}", block, transposed.write


def _matmul_blocks(problem: Problem, tiler: Tiler, request: Request) -> Iterator[tuple[Block, bool]]:
    """Packing is left out where no tile is small enough for it, but BLAS on the tensors themselves never is."""
    briefly = FOOTPRINTS[1:] if problem.flops >= _FLOPS_WORTH_THREADS else FOOTPRINTS[1:2]
    footprints = list(FOOTPRINTS[-1:] if request.frugal else briefly if request.brief else FOOTPRINTS)
    if request.workspace_limit < footprints[-1]:
        footprints.append(request.workspace_limit // 2)
    if tiler.footprint(problem.extents) > footprints[0]:
        yield problem.extents, False
    for block in tiler.shrinking(
        problem.extents, range(len(problem.extents)), footprints[0] if request.brief else None
    ):
        if tiler.footprint(block) <= footprints[0]:
            yield block, True
            footprints = [footprint for footprint in footprints if footprint < tiler.footprint(block)]
        if not footprints:
            break


def _needless(matmul: Matmul, simpler: Matmul) -> bool:
    """Whether `matmul` packs more than `simpler`, only to arrive at the same matrices."""
    same = all(set(getattr(matmul, side)) == set(getattr(simpler, side)) for side in ("rows", "columns", "inner"))
    return same and all(more >= fewer for more, fewer in zip(matmul.packs, simpler.packs, strict=True))


def _estimate(problem: Problem, tiler: Tiler, block: Block, tiled: Tiled, host: Host) -> float:
    script = tiled.largest
    tiles = math.prod(problem.extents) / math.prod(block)
    spilled = 2 * tiles * script.nbytes[PRIVATE] if script.nbytes[PRIVATE] > _CACHED_BYTES else 0
    seconds = tiles * script.seconds[PRIVATE] + (tiler.traffic(block) + spilled) / host.rates.bytes_per_second
    if tiled.threads > 1:
        # Beside large products, only they are counted as shared: one threaded BLAS call would share no more.
        gemms = script.gemms
        shared = 0 if script.uses_blas_threads else tiles * gemms.seconds if gemms.are_worth_threads else seconds
        seconds += _THREAD_START_SECONDS - shared * (1 - 1 / (tiled.threads * _THREAD_EFFICIENCY))
    return seconds + script.seconds[SHARED]
