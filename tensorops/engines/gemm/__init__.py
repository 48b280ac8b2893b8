"""The cuBLASLt engine: one strided batched GEMM, on the tensors themselves or on packed copies."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tensorops.base import dtypes
from tensorops.base.options import Engine, Precision
from tensorops.engines.candidate import Candidate, DeclinedError, Request
from tensorops.engines.gemm import cublaslt, split
from tensorops.engines.gemm.matrices import Gemm, as_gemm, gemm_layouts
from tensorops.engines.gemm.padded import PaddedProduct
from tensorops.engines.packing import Packing
from tensorops.engines.zero_scalars import ZeroScalarGuard
from tensorops.problem.pairing import Pairing, pairing_of
from tensorops.problem.problem import Problem

SMALLEST_POINTS = 2**24
"""Below this, other engines launch faster. Naming the engine lifts it."""
_RANKS = 2
_LAYOUTS_OFFERED = 2


def versions() -> dict[str, str]:
    return {"cublaslt": cublaslt.version()}


def candidates(problem: Problem, request: Request) -> list[Candidate]:
    pairing = pairing_of(problem)
    if pairing is None:
        raise DeclinedError("it takes only sums over modes that both of two operands have")
    if problem.dtype not in cublaslt.DTYPES:
        raise DeclinedError(f"it has no {problem.dtype} arithmetic")
    if math.prod(problem.extents) < SMALLEST_POINTS and request.options.engine is None:
        raise DeclinedError("the problem is too small to gain from it")
    single = dtypes.real_part(problem.dtype) == dtypes.FLOAT32
    offered = list(_packed(problem, request, problem.dtype))
    if single and request.options.precision is Precision.FULL:
        guessed = not request.chip.rates_are_measured
        offered += [replace(one, needs_timing=guessed) for one in _on_tensor_cores(problem, pairing, request)]
    if problem.dtype in dtypes.HALVES and any(problem.volume(side) % cublaslt.HALF_GRAIN for side in pairing[2:5]):
        with suppress(DeclinedError):
            offered.append(PaddedProduct(problem, pairing).candidate(request))
    if not offered:
        raise DeclinedError("its copies need more workspace than is allowed, or its matrices are too large")
    return offered


def _on_tensor_cores(problem: Problem, pairing: Pairing, request: Request) -> Iterator[Candidate]:
    """Single precision at full accuracy: widened to double, or split into TF32 parts."""
    double, flops = dtypes.promote([problem.dtype, dtypes.FLOAT64]), request.device.rates.matrix_flops
    if flops[double] > flops[problem.dtype]:
        yield from _packed(problem, request, double)
    if split.can_split(problem, pairing, request.chip):
        with suppress(DeclinedError):
            yield split.SplitProduct(problem, pairing).candidate(request)


def _packed(problem: Problem, request: Request, dtype: dtypes.DType) -> Iterator[Candidate]:
    found = []
    for number, targets in enumerate(gemm_layouts(problem, dtype)):
        with suppress(DeclinedError):
            packing = Packing(problem, targets, request)
            gemm = as_gemm(packing.inner)
            prefix = f"{'packed' if dtype == problem.dtype else 'widened'} {number},"
            found.append([packing.around(_direct(packing, gemm, rank), prefix) for rank in range(_RANKS)])
    for ranked in sorted(found, key=lambda ranked: ranked[0].seconds)[:_LAYOUTS_OFFERED]:
        yield from ranked


def _direct(packing: Packing, gemm: Gemm, rank: int) -> Candidate:
    request = packing.inner_request
    tf32 = dtypes.real_part(gemm.dtype) == dtypes.FLOAT32 and request.options.reduced_precision
    seconds = cublaslt.seconds(gemm, request.chip, tf32) * (1 + rank / 50)

    def build() -> ZeroScalarGuard:
        return ZeroScalarGuard(cublaslt.CublasMatmul(gemm, request, rank, tf32), packing.inner, request)

    return Candidate(Engine.GEMM, f"rank {rank}", seconds, build)
