"""The engine that generates a CUDA kernel for each problem, from one of its families."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from tensorops.base import dtypes
from tensorops.base.options import Engine, Precision
from tensorops.engines.chain import Chain, Link, WorkspaceOffset
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.engines.kernels import (
    blocked,
    compiler,
    costs,
    crossed,
    direct,
    direct_search,
    generic,
    tiled,
    tiled_search,
)
from tensorops.engines.kernels.source import KernelSource, c_type
from tensorops.engines.kernels.sparse import kernel as sparse_kernel
from tensorops.engines.kernels.sparse import search as sparse_search
from tensorops.engines.kernels.tiling import TileLayout, Tiling
from tensorops.engines.kernels.totals import with_kernel_totals
from tensorops.engines.kernels.warpgroup import kernel as warpgroup_kernel
from tensorops.engines.kernels.warpgroup import search as warpgroup_search
from tensorops.engines.kernels.warpgroup.tiling import WarpgroupLayout, WarpgroupTiling
from tensorops.problem.blocks import BlockProblem
from tensorops.problem.pairing import Pairing, pairing_of
from tensorops.problem.partial_sums import finishing_problem
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable

Found = TypeVar("Found")

SHORT_LIST = 6
"""How many decisions each family may offer."""
SMALLEST_TILED_POINTS = 2**20
_FIRST_TILED_ARCHITECTURE = 80
_TRANSPOSING_SLOWDOWN, _THREE_WAY_SLOWDOWN = 1.25, 2.2
_LONGEST_GENERIC_SECONDS = 0.05
_LONGEST_GENERIC_SECONDS_IF_FUSED = 100e-6
"""A program's fused step is compiled for that program in any case, so a long one may as well get its own kernel."""
PRUNING_RATIO = 2.0
"""A decision is not offered if its estimate is more than this many times the best."""
NEAR_LOWER_BOUND = 1.02
"""If an estimate is within this factor of the memory traffic's time, the slow search for a tiled kernel is skipped."""


class _TiledConfiguration(NamedTuple):
    tiling: Tiling
    method: str
    """How the kernel multiplies: "NATIVE" on tensor cores, "SPLIT" into TF32 parts, or with "PLAIN" multiply-adds."""
    resident: int
    """How many thread blocks each multiprocessor holds at once."""


class _WarpgroupConfiguration(NamedTuple):
    tiling: WarpgroupTiling
    is_rounded: bool
    """Whether floats are rounded to one float16 part, which has the digits of TF32."""


def versions() -> dict[str, str]:
    return {"nvrtc": compiler.version()}


def candidates(problem: Problem, request: Request) -> list[Decision]:
    compiler.check_architecture(request.chip.architecture)
    for dtype in dict.fromkeys((problem.dtype, *(access.dtype for access in problem.tensors))):
        c_type(dtype)
    if isinstance(problem, BlockProblem):
        return list(sparse_search.decisions(problem, request, _workspace_limit(request)))
    problem = with_kernel_totals(problem)
    if request.wanted == generic.NAME or (request.hurried and request.wanted is None):
        with suppress(DeclinedError):
            return [_generic(problem, request)]
    offered = [] if request.wanted and not request.wanted.startswith("direct") else list(_direct(problem, request))
    offered = sorted([*offered, *_crossed(problem, request)], key=lambda decision: decision.seconds)
    lower_bound = problem.traffic / request.device.rates.bytes_per_second + request.device.rates.launch_seconds
    if not offered or offered[0].seconds > NEAR_LOWER_BOUND * lower_bound:
        offered += [*_tiled(problem, request), *_warpgroup(problem, request)]
    offered += _blocked(problem, request)
    best = min((decision.seconds for decision in offered if not decision.needs_timing), default=math.inf)
    return [decision for decision in offered if decision.seconds <= PRUNING_RATIO * best]


def _workspace_limit(request: Request) -> int:
    return 0 if request.minimizes_workspace else request.workspace_limit


def _generic(problem: Problem, request: Request) -> Decision:
    """Offer the kernel that other shapes share, unless one call of it would outlast the compiling of a better one."""
    chip, (kept, reduced) = request.chip, generic.modes_of(problem)
    if not (boxes := generic.boxes_for(kept, reduced, generic.may_tile(problem))):
        raise DeclinedError("it has too many modes for the generic kernel")
    geometry = generic.arrange(kept, reduced, len(problem.inputs), boxes[0], chip)
    itemsizes = [access.dtype.itemsize for access in problem.tensors]
    seconds = costs.LAUNCH_SECONDS + generic.seconds(geometry, itemsizes, costs.multiply_add_slots(problem, chip), chip)
    workspace_bytes = geometry.partial_results * generic.total_bytes(problem)
    is_fused = request.brief and problem.product is None
    longest = _LONGEST_GENERIC_SECONDS_IF_FUSED if is_fused else _LONGEST_GENERIC_SECONDS
    if seconds > longest or workspace_bytes > _workspace_limit(request):
        raise DeclinedError("the generic kernel would be too slow")
    return Decision(Engine.KERNELS, "generic", geometry, generic.NAME, seconds, compiles=True, is_stopgap=True)


def _direct(problem: Problem, request: Request) -> Iterator[Decision]:
    found = direct_search.search(problem, request.chip, _workspace_limit(request), request.wanted)
    transposes = not problem.reduced_modes and any(
        all(access.strides) and access.strides[-1:] > problem.output.strides[-1:] for access in problem.inputs
    )
    fastest = {access.fastest_first[0] for access in problem.tensors if access.modes and all(access.strides)}
    slowdown = _THREE_WAY_SLOWDOWN if len(fastest) > 2 else _TRANSPOSING_SLOWDOWN if transposes else 1
    largest = max(problem.inputs, key=problem.nbytes, default=problem.output)
    pairing = pairing_of(problem)
    if pairing and pairing.rows and pairing.columns and largest.fastest_first[0] < problem.kept - 1:
        slowdown = max(slowdown, _TRANSPOSING_SLOWDOWN)
    for seconds, arrangement in diverse_short_list(found, lambda pair: pair[1].box):
        yield Decision(Engine.KERNELS, "direct", arrangement, arrangement.name, seconds * slowdown, compiles=True)


def _crossed(problem: Problem, request: Request) -> Iterator[Decision]:
    if math.prod(problem.extents) < SMALLEST_TILED_POINTS:
        return
    for crossing in crossed.search(problem, request.chip, _workspace_limit(request)):
        seconds = crossing.seconds(problem, request.chip)
        yield Decision(Engine.KERNELS, "crossed", crossing, crossing.name, seconds, compiles=True)


def _tensor_core_pairing(problem: Problem) -> Pairing | None:
    """Return the pairing of a problem that the kernels for tensor cores can run."""
    pairing = pairing_of(problem)
    if (
        pairing is None
        or not (pairing.rows or pairing.columns)
        or not dtypes.is_inexact(problem.dtype)
        or not dtypes.is_inexact(problem.output.dtype)
        or math.prod(problem.extents) < SMALLEST_TILED_POINTS
        or not all(access.is_regular for access in problem.tensors)
    ):
        return None
    return pairing


def _tiled(problem: Problem, request: Request) -> Iterator[Decision]:
    pairing, chip = _tensor_core_pairing(problem), request.chip
    if pairing is None or chip.architecture < _FIRST_TILED_ARCHITECTURE:
        return
    stored = {access.dtype for access in problem.inputs[:2]} - {problem.dtype}
    if stored and (dtypes.is_half(problem.dtype) or not all(map(dtypes.is_inexact, stored))):
        return
    method = "NATIVE"
    if dtypes.real_part(problem.dtype) == dtypes.FLOAT32 and not request.options.reduced_precision:
        method = "PLAIN" if request.options.precision is Precision.STRICT else "SPLIT"
    found = tiled_search.search(problem, pairing, method, chip, _workspace_limit(request), request.wanted)
    # Splitting into TF32 takes three products. On a card whose tensor cores were not measured, an estimate is trusted
    # only if plain multiply-adds could do those products in the same time.
    safe_seconds = (
        3 * problem.flops / chip.rates.plain_flops if method == "SPLIT" and not chip.rates_are_measured else 0
    )
    for estimate in diverse_short_list(found, lambda estimate: estimate.layout.tiling.block):
        tiling, seconds = estimate.layout.tiling, estimate.seconds
        configuration, unsure = _TiledConfiguration(tiling, method, estimate.resident), seconds < safe_seconds
        yield Decision(Engine.KERNELS, "tiled", configuration, tiling.name, seconds, compiles=True, needs_timing=unsure)


def _warpgroup(problem: Problem, request: Request) -> Iterator[Decision]:
    pairing, chip, options = _tensor_core_pairing(problem), request.chip, request.options
    if (
        pairing is None
        or chip.architecture != warpgroup_search.ARCHITECTURE
        or dtypes.real_part(problem.dtype) == dtypes.FLOAT64
        or options.precision is Precision.STRICT
    ):
        return
    is_rounded = options.reduced_precision
    found = warpgroup_search.search(problem, pairing, is_rounded, chip, _workspace_limit(request), request.wanted)
    for seconds, layout in diverse_short_list(found, lambda estimate: estimate.layout.tiling.block):
        tiling, unsure = layout.tiling, not chip.rates_are_measured
        configuration = _WarpgroupConfiguration(tiling, is_rounded)
        yield Decision(Engine.KERNELS, "warpgroup", configuration, tiling.name, seconds, True, needs_timing=unsure)


def _blocked(problem: Problem, request: Request) -> Iterator[Decision]:
    for blocking in blocked.blockings(problem):
        if request.wanted in (None, blocking.name):
            configuration, seconds = (blocking.pairing, blocking.runs), blocking.seconds(request.chip)
            yield Decision(Engine.KERNELS, "blocked", configuration, blocking.name, seconds, compiles=True)


def diverse_short_list(found: Iterable[Found], kind: Callable[[Found], Hashable]) -> list[Found]:
    """Return the first few, with at most two of a kind, because the estimates of similar kernels err together."""
    chosen: list[Found] = []
    for one in found:
        if len(chosen) < SHORT_LIST and sum(kind(other) == kind(one) for other in chosen) < 2:
            chosen.append(one)
    return chosen


def build(problem: Problem, decision: Decision, request: Request) -> Executable:
    if isinstance(problem, BlockProblem):
        return sparse_kernel.build(problem, decision.configuration, request)
    problem, configuration = with_kernel_totals(problem), decision.configuration
    match decision.family:
        case "generic":
            return _load(problem, generic.kernel_source(problem, configuration), request)
        case "direct":
            return _load(problem, direct.generate(problem, configuration), request)
        case "crossed":
            return _load(problem, crossed.generate(problem, configuration), request)
        case "blocked":
            return _load(problem, blocked.generate(blocked.Blocking(problem, *configuration)), request)
    return _build_on_tensor_cores(problem, configuration, request)


def _load(problem: Problem, source: KernelSource, request: Request) -> Executable:
    from tensorops.engines.kernels.loaded import load  # Only loading needs CuPy.

    return load(problem, source, request.device)


def _build_on_tensor_cores(
    problem: Problem, configuration: _TiledConfiguration | _WarpgroupConfiguration, request: Request
) -> Executable:
    splits, multiprocessors = configuration.tiling.splits, request.chip.multiprocessors
    each = tiled_search.partial_problem(problem) if splits > 1 else problem
    if isinstance(configuration, _TiledConfiguration):
        tiling, method, resident = configuration
        source = tiled.generate(TileLayout(each, tiling, method), multiprocessors, resident)
    else:
        source = warpgroup_kernel.generate(WarpgroupLayout(each, *configuration), multiprocessors)
    main = _load(each, source, request)
    if splits == 1:
        return main
    total = finishing_problem(problem, each.output, splits)
    finish = request.plan_helper(total, "sum of the splits", Engine.KERNELS)
    links = [
        Link(main, (0, 1, WorkspaceOffset(0))),
        Link(finish, (WorkspaceOffset(0), *range(2, len(problem.tensors))), scalars=None),
    ]
    return Chain(links, total.nbytes(total.inputs[0]))
