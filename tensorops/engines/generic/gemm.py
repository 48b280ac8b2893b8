"""A generic problem as calls of cuBLAS's strided batched GEMM, which needs no descriptors. Nothing here calls it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tensorops.base import dtypes
from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.cuda_types import TYPE_CODES
from tensorops.engines.decision import Request
from tensorops.engines.generic.offers import Offer
from tensorops.problem.generic import GenericProblem, GenericTensor, SizeKey, Sizes, as_matrices
from tensorops.runtime.device import import_gpu_module
from tensorops.runtime.executable import Executable

MOST_CALLS = 256
"""One call covers one batch mode, and the host loops over the others."""
_CALL_SECONDS = 10e-6
_TILE, _DEPTH = 32, 16
_EFFICIENCY = 0.8
_TILE_SECONDS, _DEPTH_SECONDS = 0.22e-6, 0.25e-6
"""What a multiprocessor spends on starting a tile, and how long a tile waits for each step along the sum."""
_DEEPEST_UNSPLIT = 512
_PLAIN, _TRANSPOSED, _CONJUGATED = 0, 1, 2


class GemmCalls(NamedTuple):
    """The arguments of cuBLAS's calls. Matrices are column-major, so `swapped` makes A the second factor."""

    swapped: bool
    operations: tuple[int, int]
    numbers: Sequence[SizeKey]
    """m, n, k and the batch count, and then the leading dimension and the batch stride of A, of B and of D."""
    loops: Sequence[Sequence[SizeKey]]
    """For each loop on the host, its extent and the strides of A, B and D."""


def offers(
    problem: GenericProblem, kept: Sequence[str], summed: Sequence[str], sizes: Sizes, request: Request
) -> list[Offer]:
    dtype, output = problem.dtype, problem.output
    if len(problem.factors) != 2 or problem.addend or dtype not in TYPE_CODES:
        return []
    if not all(factor.dtype == dtype and factor.is_nested for factor in problem.factors):
        return []
    m, n, k, batches, outer = as_matrices(problem, kept, summed, sizes)
    # The calls of a loop over summed modes add to the output, which would round a half-precision one each time.
    if output.dtype != dtypes.arithmetic(dtype) and (output.dtype != dtype or outer):
        return []
    a, b = problem.factors
    if swapped := bool(n and output.order.endswith(n)) or not output.order.endswith(m):
        a, b, m, n = b, a, n, m
    batch = max(batches, key=sizes.__getitem__, default="")
    loops = [run for run in (*batches, *outer) if run != batch]
    matrices, calls = (_matrix(a, m, k), _matrix(b, k, n), (_PLAIN, _leading(output, m, n))), sizes["".join(loops)]
    if calls > MOST_CALLS or matrices[0] is None or matrices[1] is None:
        return []
    numbers: list[SizeKey] = [m, n, k, batch]
    for tensor, matrix in zip((a, b, output), matrices, strict=True):
        numbers += matrix[1], tensor.stride(batch)  # type: ignore[index]
    strides = [(run, a.stride(run), b.stride(run), output.stride(run)) for run in loops]
    configuration = GemmCalls(swapped, (matrices[0][0], matrices[1][0]), numbers, strides)
    seconds = _seconds(problem, sizes[m], sizes[n], sizes[k], sizes[batch], request)
    return [Offer(problem, "strided GEMM", configuration, calls * seconds + (calls - 1) * _CALL_SECONDS, _CALL_SECONDS)]


def _matrix(tensor: GenericTensor, down: str, across: str) -> tuple[int, SizeKey] | None:
    """The operation and the leading dimension that present a tensor as a matrix. BLAS conjugates only a transpose."""
    if not tensor.conjugated and tensor.order.endswith(down) and (down or not tensor.order.endswith(across)):
        return _PLAIN, _leading(tensor, down, across)
    if not tensor.order.endswith(across):
        return None
    return _CONJUGATED if tensor.conjugated else _TRANSPOSED, _leading(tensor, across, down)


def _leading(tensor: GenericTensor, contiguous: str, other: str) -> SizeKey:
    return tensor.stride(other) if other else contiguous


def _uses_tf32(problem: GenericProblem, request: Request) -> bool:
    return request.options.reduced_precision and dtypes.real_part(problem.dtype) == dtypes.FLOAT32


def _seconds(problem: GenericProblem, m: int, n: int, k: int, batch: int, request: Request) -> float:
    """Estimate one call's time on the GPU. cuBLAS splits a long sum among blocks only if there is no batch."""
    chip, dtype = request.chip, problem.dtype
    flops = (
        chip.rates.matrix_flops[dtypes.FLOAT16] / 2 if _uses_tf32(problem, request) else chip.rates.matrix_flops[dtype]
    )
    traffic = (m * k + k * n + m * n) * batch * dtype.itemsize / chip.rates.bytes_per_second
    padded = round_up(m, _TILE) * round_up(n, _TILE) * round_up(k, _DEPTH) if m > 1 < n else m * n * k
    arithmetic = padded * batch * (8 if dtype.kind == "c" else 2) / flops
    tiles = ceil_div(m, 4 * _TILE) * ceil_div(n, 4 * _TILE) if m > 1 < n else ceil_div(m * n, 16 * _TILE) / 2
    starts = tiles * batch * _TILE_SECONDS / chip.multiprocessors
    waits = (k if batch > 1 else min(k, _DEEPEST_UNSPLIT)) / _DEPTH * _DEPTH_SECONDS
    return math.hypot(traffic / _EFFICIENCY, arithmetic / _EFFICIENCY + starts, waits)


def start(request: Request) -> None:
    """Make cuBLAS's handle, unless it has been made."""
    import_gpu_module("tensorops.engines.generic.cublas").handle_for(request.device)


def prepare(offer: Offer, request: Request) -> Callable[[Sizes], Executable]:
    cublas, problem = import_gpu_module("tensorops.engines.generic.cublas"), offer.problem
    types = cublas.GemmTypes(problem.dtype, problem.output.dtype, _uses_tf32(problem, request))
    return partial(cublas.StridedGemm, cublas.handle_for(request.device), types, offer.configuration)
