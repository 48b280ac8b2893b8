"""The cuTENSOR engine."""

from functools import partial

from tensorops.engines.candidate import Candidate, DeclinedError, Request
from tensorops.engines.cutensor import library
from tensorops.engines.cutensor.lowering import Kind, Lowered, addressable, lower
from tensorops.engines.cutensor.plans import Variant, build
from tensorops.engines.packing import Packing
from tensorops.problem import dtypes
from tensorops.problem.options import Algorithm, Autotune, Engine, Options
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable

# Later ranks were never the fastest on any contraction measured.
_RANKS = {Algorithm.TTGT: 3, Algorithm.TGETT: 6, Algorithm.GETT: 8}

_LONGEST_UNSPLIT_SUM = 4096

# Typical time over the hardware floor.
_SLOWDOWN = {Kind.CONTRACTION: 1.8, Kind.REDUCTION: 1.5}
_ELEMENTWISE_SLOWDOWN = 1.1


def versions() -> dict[str, str]:
    return {"cutensor": library.version()}


def candidates(problem: Problem, request: Request) -> list[Candidate]:
    try:
        return _direct(problem, request)
    except DeclinedError:
        product = problem.product
        if not (product and len(product.factors) == 2 and problem.reduced_modes):
            raise
    packing = Packing(problem, product, request, suits=partial(addressable, problem))
    return [packing.around(candidate) for candidate in _direct(packing.inner, packing.inner_request)]


def _direct(problem: Problem, request: Request) -> list[Candidate]:
    lowered = lower(problem, request.options)
    seconds = _estimate(problem, lowered, request)
    return [
        # cuTENSOR's own order of preference stands, as nothing else is known about its kernels.
        Candidate(
            Engine.CUTENSOR,
            variant.name,
            seconds * (1 + order / 1000),
            partial(_build, problem, lowered, variant, request),
        )
        for order, variant in enumerate(_variants(lowered.kind, request.options))
    ]


def _build(problem: Problem, lowered: Lowered, variant: Variant, request: Request) -> Executable:
    plan = build(lowered, variant, request)
    outputs, terms = problem.volume(problem.kept_modes), problem.volume(problem.reduced_modes)
    unsplit = plan.workspace_bytes < 2 * problem.nbytes(problem.output)
    if variant.rank and unsplit and terms > max(_LONGEST_UNSPLIT_SUM, outputs):
        raise DeclinedError("it adds a long sum in turn, with more error than cuBLAS")
    return plan


def _variants(kind: Kind, options: Options) -> list[Variant]:
    default, patient = Variant(), Variant(patient=True, roomy=True)
    general = [patient, default] if options.autotune is Autotune.PATIENT else [default, patient]
    if kind is not Kind.CONTRACTION:
        return general
    ranked = [
        Variant(algorithm, rank, roomy=True)
        for rank in range(max(_RANKS.values()))
        for algorithm, count in _RANKS.items()
        if rank < count and options.algorithm in (Algorithm.DEFAULT, algorithm)
    ]
    variants = [*general, Variant(roomy=True), *ranked] if options.algorithm is Algorithm.DEFAULT else ranked
    return variants[:1] if options.jit else variants  # Each JIT plan takes seconds to make.


def _estimate(problem: Problem, lowered: Lowered, request: Request) -> float:
    rates = request.device.rates
    flops = rates.matrix_flops[problem.dtype if lowered.kind is Kind.CONTRACTION else dtypes.arithmetic(problem.dtype)]
    floor = max(problem.traffic / rates.bytes_per_second, problem.flops / flops)
    return rates.launch_seconds + floor * _SLOWDOWN.get(lowered.kind, _ELEMENTWISE_SLOWDOWN)
