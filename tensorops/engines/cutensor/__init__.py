"""The cuTENSOR engine."""

import math
from dataclasses import replace

from tensorops.base import dtypes
from tensorops.base.options import Algorithm, Autotune, Engine, Options
from tensorops.engines.cutensor import blocks, library
from tensorops.engines.cutensor.lowering import Kind, Lowered, addressable, lower
from tensorops.engines.cutensor.plans import Variant, build_plan
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.engines.packing import PackedConfiguration, Packing, build_packed
from tensorops.problem.blocks import BlockProblem
from tensorops.problem.pairing import in_pairs
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable

# How many of each algorithm's kernels are offered. Later ones were never the fastest on any contraction measured.
_RANKS = {Algorithm.TTGT: 3, Algorithm.TGETT: 6, Algorithm.GETT: 8}

_LONGEST_UNSPLIT_SUM = 4096

# How many times longer cuTENSOR typically takes than the memory traffic, or the arithmetic, would at peak rates.
_MEMORY_SLOWDOWN = {Kind.CONTRACTION: 2.4, Kind.REDUCTION: 1.3}
_ELEMENTWISE_SLOWDOWN = 1.1
_ARITHMETIC_SLOWDOWN = 1.08
_RANKED_SLOWDOWN = 1.45
_TRINARY_SLOWDOWN = 1.1
_ODD_SLOWDOWN = 1.15
"""This applies where the strides rule out wide memory accesses."""
_SPLIT_SLOWDOWN, _FEW_OUTPUTS = 1.3, 2**20
"""This applies to a long sum over several modes, if its outputs are too few to occupy the GPU."""


def versions() -> dict[str, str]:
    return {"cutensor": library.version()}


def candidates(problem: Problem, request: Request) -> list[Decision]:
    if isinstance(problem, BlockProblem):
        return [blocks.decision(problem, request)]
    try:
        return _direct(problem, request)
    except DeclinedError:
        product = problem.product
        if not (product and len(product.factors) == 2 and problem.reduced_modes):
            raise
    # A wider result must not pass through a half, which could overflow.
    wide = (
        problem if problem.output.dtype == problem.dtype else replace(problem, dtype=dtypes.arithmetic(problem.dtype))
    )
    tensors = (*problem.inputs[:2], problem.output)
    targets = [access if addressable(wide, access) else problem.packed(access, wide.dtype) for access in tensors]
    packing = Packing(problem, targets, request)
    return [packing.around(decision) for decision in _direct(packing.inner, packing.inner_request)]


def _direct(problem: Problem, request: Request) -> list[Decision]:
    lowered = lower(problem, request.options)
    seconds = _estimate(problem, lowered, request)
    if _must_run_without_workspace(problem, lowered, request.options):
        seconds *= _RANKED_SLOWDOWN
    offered = []
    for order, variant in enumerate(_variants(lowered.kind, request.options)):
        # Nothing is known about cuTENSOR's kernels, so the estimates only keep its own order of preference.
        slowdown = (1 + order / 1000) * (_RANKED_SLOWDOWN if variant.rank else 1)
        offered.append(Decision(Engine.CUTENSOR, lowered.kind.value, variant, variant.name, seconds * slowdown))
    return offered


def _must_run_without_workspace(problem: Problem, lowered: Lowered, options: Options) -> bool:
    """Given workspace, a half-precision contraction keeps partial sums there in half precision, which loses digits."""
    return dtypes.is_half(problem.dtype) and lowered.kind is Kind.CONTRACTION and options.required_engine is None


def build(problem: Problem, decision: Decision, request: Request) -> Executable:
    if isinstance(problem, BlockProblem):
        return blocks.build(problem, request)
    if isinstance(decision.configuration, PackedConfiguration):
        return build_packed(problem, decision.configuration, request, build)
    lowered, variant = lower(problem, request.options), decision.configuration
    if _must_run_without_workspace(problem, lowered, request.options):
        request = replace(request, workspace_limit=0)
    plan = build_plan(lowered, variant, request)
    outputs, terms = problem.volume(problem.kept_modes), problem.volume(problem.reduced_modes)
    unsplit = plan.workspace_bytes < 2 * problem.nbytes(problem.output)
    if variant.rank and unsplit and terms > max(_LONGEST_UNSPLIT_SUM, outputs):
        raise DeclinedError("it adds a long sum in turn, with more error than cuBLAS")
    return plan


def _variants(kind: Kind, options: Options) -> list[Variant]:
    default, patient = Variant(), Variant(patient=True, full_workspace=True)
    general = [patient, default] if options.autotune is Autotune.PATIENT else [default, patient]
    if kind is not Kind.CONTRACTION:
        return general
    ranked = [
        Variant(algorithm, rank, full_workspace=True)
        for rank in range(max(_RANKS.values()))
        for algorithm, count in _RANKS.items()
        if rank < count and options.algorithm in (Algorithm.DEFAULT, algorithm)
    ]
    variants = [*general, Variant(full_workspace=True), *ranked] if options.algorithm is Algorithm.DEFAULT else ranked
    return variants[:1] if options.jit else variants  # Each JIT plan takes seconds to make.


def _estimate(problem: Problem, lowered: Lowered, request: Request) -> float:
    rates = request.device.rates
    if lowered.kind is Kind.TRINARY_CONTRACTION:
        return _TRINARY_SLOWDOWN * sum(
            _estimate(p, replace(lowered, kind=Kind.CONTRACTION), request) for p in in_pairs(problem)
        )
    flops = rates.matrix_flops[problem.dtype if lowered.kind is Kind.CONTRACTION else dtypes.arithmetic(problem.dtype)]
    if request.options.reduced_precision and dtypes.real_part(problem.dtype) == dtypes.FLOAT32:
        flops = rates.matrix_flops[dtypes.FLOAT16] / 2
    moving = problem.traffic / rates.bytes_per_second * _MEMORY_SLOWDOWN.get(lowered.kind, _ELEMENTWISE_SLOWDOWN)
    seconds = math.hypot(moving, problem.flops / flops * _ARITHMETIC_SLOWDOWN)
    largest = max(problem.tensors, key=problem.nbytes)
    odd = lowered.kind is Kind.CONTRACTION and any(n % 16 for n in largest.strides if n != largest.dtype.itemsize)
    outputs, terms = problem.volume(problem.kept_modes), problem.volume(problem.reduced_modes)
    needs_split = lowered.kind is Kind.CONTRACTION and terms > _LONGEST_UNSPLIT_SUM and outputs < _FEW_OUTPUTS
    seconds *= _SPLIT_SLOWDOWN if needs_split and len(problem.reduced_modes) > 1 else 1
    return rates.launch_seconds + seconds * (_ODD_SLOWDOWN if odd else 1)
