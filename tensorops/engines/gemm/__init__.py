"""The cuBLASLt engine: one strided batched GEMM, on the tensors themselves or on packed copies."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.options import Engine, Precision
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.engines.gemm import cublaslt, split
from tensorops.engines.gemm.matrices import Gemm, as_gemm, gemm_layouts
from tensorops.engines.gemm.padded import PaddedProduct
from tensorops.engines.packing import PackedConfiguration, Packing, build_packed
from tensorops.engines.zero_scalars import ZeroScalarGuard
from tensorops.problem.pairing import Pairing, pairing_of
from tensorops.problem.problem import Problem
from tensorops.runtime.executable import Executable

SMALLEST_POINTS = 2**24
"""Smaller problems are declined, since other engines launch faster, unless the user names this engine."""
_RANKS = 2
_LAYOUTS_OFFERED = 2
_PADDED_FAMILIES = {product.name: product for product in (PaddedProduct, split.SplitProduct)}


class _GemmConfiguration(NamedTuple):
    rank: int
    """The algorithm's position in cuBLASLt's own order of preference."""
    tf32: bool


def versions() -> dict[str, str]:
    return {"cublaslt": cublaslt.version()}


def candidates(problem: Problem, request: Request) -> list[Decision]:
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
        offered += [one._replace(needs_timing=guessed) for one in _on_tensor_cores(problem, pairing, request)]
    if dtypes.is_half(problem.dtype) and any(problem.volume(side) % cublaslt.HALF_GRAIN for side in pairing[2:5]):
        with suppress(DeclinedError):
            offered.append(PaddedProduct(problem, pairing).decision(request))
    if not offered:
        raise DeclinedError("its copies need more workspace than is allowed, or its matrices are too large")
    return offered


def _on_tensor_cores(problem: Problem, pairing: Pairing, request: Request) -> Iterator[Decision]:
    """Yield the ways to run single precision at full accuracy: widened to double, or split into float16 parts."""
    double, flops = dtypes.promote([problem.dtype, dtypes.FLOAT64]), request.device.rates.matrix_flops
    if flops[double] > flops[problem.dtype]:
        yield from _packed(problem, request, double)
    if split.can_split(problem, pairing, request.chip):
        with suppress(DeclinedError):
            yield split.SplitProduct(problem, pairing).decision(request)


def _packed(problem: Problem, request: Request, dtype: dtypes.DType) -> Iterator[Decision]:
    found = []
    for number, targets in enumerate(gemm_layouts(problem, dtype)):
        with suppress(DeclinedError):
            packing = Packing(problem, targets, request)
            gemm = as_gemm(packing.inner)
            prefix = f"{'packed' if dtype == problem.dtype else 'widened'} {number},"
            found.append([packing.around(_direct(gemm, rank, request), prefix) for rank in range(_RANKS)])
    for ranked in sorted(found, key=lambda ranked: ranked[0].seconds)[:_LAYOUTS_OFFERED]:
        yield from ranked


def _direct(gemm: Gemm, rank: int, request: Request) -> Decision:
    tf32 = dtypes.real_part(gemm.dtype) == dtypes.FLOAT32 and request.options.reduced_precision
    seconds = cublaslt.seconds(gemm, request.chip, tf32) * (1 + rank / 50)
    return Decision(Engine.GEMM, "matmul", _GemmConfiguration(rank, tf32), f"rank {rank}", seconds)


def build(problem: Problem, decision: Decision, request: Request) -> Executable:
    if isinstance(decision.configuration, PackedConfiguration):
        return build_packed(problem, decision.configuration, request, build)
    if decision.family in _PADDED_FAMILIES:
        return _PADDED_FAMILIES[decision.family](problem, decision.configuration).build(request)
    rank, tf32 = decision.configuration
    return ZeroScalarGuard(cublaslt.CublasMatmul(as_gemm(problem), request, rank, tf32), problem, request)
