"""cuBLAS's handle, and its GEMM calls at one call's extents."""

import threading
from collections.abc import Sequence
from functools import cache, partial

from nvmath.bindings import cublas

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.errors import DeviceError
from tensorops.engines.cuda_types import TYPE_CODES
from tensorops.engines.decision import DeclinedError
from tensorops.engines.generic.gemm import MOST_CALLS, GemmCalls
from tensorops.problem.generic import Sizes
from tensorops.runtime.device import Device, missing_library
from tensorops.runtime.executable import Launch, Scalars, scalar_addresses

_DEFAULT_ALGORITHM = -1
_ONE_CALL = ((0, 0, 0, False),)


class _SharedHandle:
    """A GPU's one handle, since each holds tens of megabytes. Its stream is shared state, so calls take its lock."""

    def __init__(self) -> None:
        self.pointer, self.stream, self.lock = cublas.create(), 0, threading.Lock()
        # Otherwise partial sums may be kept in the result's type, which may be a half.
        cublas.set_math_mode(self.pointer, cublas.Math.DISALLOW_REDUCED_PRECISION_REDUCTION)


@cache
def handle_for(device: Device) -> _SharedHandle:
    with device.active(), device.despite_captures():
        try:
            return _SharedHandle()
        except cublas.cuBLASError as error:  # It needs memory of its own, which the other engines may not.
            raise DeclinedError(f"cuBLAS did not start: {error}") from error
        except Exception as error:  # The bindings and their loader share no narrower type.
            raise missing_library("cuBLAS", error) from error


class GemmTypes:
    def __init__(self, dtype: DType, result: DType, tf32: bool) -> None:
        double = dtypes.real_part(dtype) == dtypes.FLOAT64
        self.compute = int(
            cublas.ComputeType["COMPUTE_64F" if double else "COMPUTE_32F_FAST_TF32" if tf32 else "COMPUTE_32F"]
        )
        self.factors, self.result, self.scalar_dtype = TYPE_CODES[dtype], TYPE_CODES[result], dtypes.arithmetic(dtype)
        self.itemsizes = dtype.itemsize, dtype.itemsize, result.itemsize
        self.zero_and_one = scalar_addresses((0, 1), self.scalar_dtype)


class StridedGemm:
    __slots__ = ("_calls", "_handle", "_numbers", "_offsets", "_types")
    workspace_bytes = 0

    def __init__(self, handle: _SharedHandle, types: GemmTypes, calls: GemmCalls, sizes: Sizes) -> None:
        self._handle, self._types, self._calls = handle, types, calls
        self._numbers = tuple(map(sizes.__getitem__, calls.numbers))
        self._offsets: Sequence[tuple[int, int, int, bool]] = _ONE_CALL
        """For each call, how far A, B and D are from their starts, and whether it adds to D."""
        for extent, *strides in calls.loops:
            if len(self._offsets) * sizes[extent] > MOST_CALLS:
                raise DeclinedError("it takes too many calls of cuBLAS")
            da, db, dd = (sizes[stride] * size for stride, size in zip(strides, types.itemsizes, strict=True))
            self._offsets = [
                (a + n * da, b + n * db, d + n * dd, adds or (n > 0 and not dd))
                for a, b, d, adds in self._offsets
                for n in range(sizes[extent])
            ]

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        return partial(self._launch, pointers, scalars, stream)

    def _launch(self, pointers: Sequence[int], scalars: Scalars, stream: int) -> None:
        handle, types, (swapped, (op_a, op_b), _, _) = self._handle, self._types, self._calls
        m, n, k, batch, lda, stride_a, ldb, stride_b, ldd, stride_d = self._numbers
        a, b, d, code, betas = pointers[swapped], pointers[not swapped], pointers[2], types.factors, types.zero_and_one
        alpha = betas[1] if scalars[0] == 1 else scalar_addresses(scalars, types.scalar_dtype)[0]
        try:
            with handle.lock:
                if stream != handle.stream:
                    handle.stream = -1  # An interrupt must not leave a wrong record of it.
                    cublas.set_stream(handle.pointer, stream)
                    handle.stream = stream
                for to_a, to_b, to_d, adds in self._offsets:
                    cublas.gemm_strided_batched_ex(
                        handle.pointer, op_a, op_b, m, n, k, alpha, a + to_a, code, lda, stride_a, b + to_b, code, ldb,
                        stride_b, betas[adds], d + to_d, types.result, ldd, stride_d, batch, types.compute,
                        _DEFAULT_ALGORITHM,
                    )  # fmt: skip
        except cublas.cuBLASError as error:
            raise DeviceError(f"cuBLAS failed to launch: {error}") from error
