"""What NumPy's loops and BLAS's products cost, in seconds. The figures only rank candidates."""

from tensorops.base.dtypes import DType

_INNER_LOOP, _ELEMENT, _STRIDED_ELEMENT = 9e-9, 0.35e-9, 1.0e-9
_BLAS_CALL, _BLAS_WORD = 70e-9, 0.3e-9
_HALF_SPEED_EXTENT = 10

SHORT_ROW = 48
"""BLAS is slower on a result whose rows are shorter than this."""
LONGEST_PLAIN_SUM = 256
"""How many terms may be added one by one before the error exceeds that of a BLAS."""
SMALLEST_THREADED_GEMM = 2**20
"""From this many multiply-adds on, BLAS's threads are a gain on an idle machine."""


def element_seconds(inner: int, itemsize: int, strided: bool) -> float:
    """The time for each element of a loop whose innermost axis has extent `inner`."""
    return _INNER_LOOP / inner + _ELEMENT * max(1.0, itemsize / 8) + _STRIDED_ELEMENT * strided


def gemm_seconds(m: int, n: int, k: int, dtype: DType, flops_per_second: float) -> float:
    """The time of one product of a batch."""
    work = m * n * k * (4 if dtype.kind == "c" else 1)
    arithmetic = 2 * work / flops_per_second * (1 + _HALF_SPEED_EXTENT / max(m, n, k))
    movement = (m * k + k * n + m * n) * dtype.itemsize / 8 * _BLAS_WORD
    return _BLAS_CALL + arithmetic * (1.3 if 1 < n < SHORT_ROW < m else 1) + movement
