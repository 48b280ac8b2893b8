"""cuBLASLt's handle, descriptors and algorithms."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache

import numpy as np
from nvmath.bindings import cublas, cublasLt

from tensorops.base import dtypes
from tensorops.base.errors import DeviceError
from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.cuda_types import TYPE_CODES
from tensorops.engines.decision import DeclinedError, Request
from tensorops.engines.gemm.matrices import Gemm, Matrix
from tensorops.runtime.cuda.handles import release_with
from tensorops.runtime.device import Chip, Device, missing_library
from tensorops.runtime.executable import Launch, Scalars, scalar_addresses

DTYPES = TYPE_CODES.keys()
HALF_GRAIN = 8
"""If the length of a half-precision column is not a multiple of this, cuBLASLt is several times slower."""
_MOST_WORKSPACE = 2**25
_TILE = 64
_Layout, _Preference = cublasLt.MatrixLayoutAttribute, cublasLt.MatmulPreferenceAttribute


@cache
def version() -> str:
    try:
        return str(cublasLt.get_version())
    except Exception as error:  # The bindings and their loader share no narrower type.
        raise missing_library("cuBLASLt", error) from error


@cache
def _handle(device: Device) -> int:
    version()
    with device.active():
        return cublasLt.create()


def seconds(gemm: Gemm, chip: Chip, tf32: bool) -> float:
    rates, size, (m, n) = chip.rates, gemm.dtype.itemsize, gemm.d[:2]
    flops = rates.matrix_flops[dtypes.FLOAT16] / 2 if tf32 else rates.matrix_flops[gemm.dtype]
    if dtypes.is_half(gemm.dtype) and any(matrix.rows % HALF_GRAIN for matrix in (gemm.a, gemm.b, gemm.d)):
        flops /= 4
    work = 2 * round_up(m, _TILE) * round_up(n, _TILE) * round_up(gemm.inner, 128 // size) * gemm.batch
    busy = min(1.0, 4 * ceil_div(m, _TILE) * ceil_div(n, _TILE) * gemm.batch / chip.multiprocessors + 0.5)
    arithmetic = work * (4 if gemm.dtype.kind == "c" else 1) / flops / busy
    moved = sum(x.rows * x.columns * (gemm.batch if x.batch_stride else 1) for x in (gemm.a, gemm.b, gemm.d)) * size
    return rates.launch_seconds + (arithmetic**2 + (1.15 * moved / rates.bytes_per_second) ** 2) ** 0.5


class CublasMatmul:
    """Owns the descriptors of one product, and the algorithm at position `rank` in cuBLASLt's list for it."""

    def __init__(self, gemm: Gemm, request: Request, rank: int = 0, tf32: bool = False) -> None:
        self._gemm, self._handle = gemm, _handle(request.device)
        self._scalar_dtype = dtypes.arithmetic(gemm.dtype)
        try:
            self._operation = self._describe_operation(tf32)
            self._layouts = [self._describe(matrix) for matrix in (gemm.a, gemm.b, gemm.d)]
            limit = 0 if request.minimizes_workspace else min(request.workspace_limit, _MOST_WORKSPACE)
            self._results = self._heuristics(rank + 1, limit)
        except cublasLt.cuBLASLtError as error:
            raise DeclinedError(str(error)) from error
        if len(self._results) <= rank:
            raise DeclinedError("cuBLASLt has no such algorithm")
        self._algorithm = self._results[rank:].ctypes.data  # The algorithm is the first field of a result.
        self.workspace_bytes = int(self._results[rank]["workspace_size"])

    def _describe_operation(self, tf32: bool) -> int:
        double = dtypes.real_part(self._gemm.dtype) == dtypes.FLOAT64
        compute = cublas.ComputeType["COMPUTE_64F" if double else "COMPUTE_32F_FAST_TF32" if tf32 else "COMPUTE_32F"]
        operation = cublasLt.matmul_desc_create(compute, TYPE_CODES[self._scalar_dtype])
        release_with(self, cublasLt.matmul_desc_destroy, operation)
        for name, matrix in (("TRANSA", self._gemm.a), ("TRANSB", self._gemm.b)):
            mode = cublas.Operation["C" if matrix.conjugated else "T" if matrix.transposed else "N"]
            _set(cublasLt.matmul_desc_set_attribute, operation, cublasLt.MatmulDescAttribute[name], np.int32(mode))
        return operation

    def _describe(self, matrix: Matrix) -> int:
        layout = cublasLt.matrix_layout_create(TYPE_CODES[matrix.dtype], matrix.rows, matrix.columns, matrix.leading)
        release_with(self, cublasLt.matrix_layout_destroy, layout)
        _set(cublasLt.matrix_layout_set_attribute, layout, _Layout.BATCH_COUNT, np.int32(self._gemm.batch))
        _set(cublasLt.matrix_layout_set_attribute, layout, _Layout.STRIDED_BATCH_OFFSET, np.int64(matrix.batch_stride))
        return layout

    def _heuristics(self, count: int, workspace_limit: int) -> np.ndarray:
        gemm = self._gemm
        settings: dict[int, np.generic] = {
            _Preference.MAX_WORKSPACE_BYTES: np.uint64(workspace_limit),
            # The other schemes keep partial sums in the result's type, which may be a half.
            _Preference.REDUCTION_SCHEME_MASK: np.uint32(cublasLt.ReductionScheme.COMPUTE_TYPE),
            **{
                _Preference[f"MIN_ALIGNMENT_{name}_BYTES"]: np.uint32(matrix.alignment)
                for name, matrix in zip("ABCD", (gemm.a, gemm.b, gemm.d, gemm.d), strict=True)
            },
        }
        results, found = np.zeros(count, cublasLt.matmul_heuristic_result_dtype), np.zeros((), np.int32)
        with ExitStack() as cleanup:
            preference = cublasLt.matmul_preference_create()
            cleanup.callback(cublasLt.matmul_preference_destroy, preference)
            for attribute, value in settings.items():
                _set(cublasLt.matmul_preference_set_attribute, preference, attribute, value)
            a, b, d = self._layouts
            cublasLt.matmul_algo_get_heuristic(
                self._handle, self._operation, a, b, d, d, preference, count, results.ctypes.data, found.ctypes.data
            )
        return results[: int(found)]

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        gemm, (a_layout, b_layout, d_layout) = self._gemm, self._layouts
        alpha, beta, *_ = scalar_addresses((*scalars, 0), self._scalar_dtype)
        a, b, c, d = pointers[gemm.swapped], pointers[not gemm.swapped], pointers[2], pointers[-1]
        tensors = (alpha, a, a_layout, b, b_layout, beta, c, d_layout, d, d_layout)

        def launch() -> None:
            try:
                cublasLt.matmul(
                    self._handle, self._operation, *tensors, self._algorithm, workspace, self.workspace_bytes, stream
                )
            except cublasLt.cuBLASLtError as error:
                raise DeviceError(f"cuBLASLt failed to launch: {error}") from error

        return launch


def _set(setter: Callable[..., None], owner: int, attribute: int, value: np.generic) -> None:
    held = np.array(value)
    setter(owner, attribute, held.ctypes.data, held.nbytes)
