"""Decomposing one matrix or a stack of them, and what happens to those that are not finite."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from tensorops.api.library_context import LibraryContext
from tensorops.base import dtypes
from tensorops.base.dtypes import FLOAT16, FLOAT64, DType
from tensorops.base.errors import DecompositionError, InvalidTypeError
from tensorops.base.forking import delaying_forks
from tensorops.runtime.device import import_gpu_module

_NOT_FINITE = "holds a NaN or an infinity"
_HALF_OVERFLOW = 65520
"""Results are computed in float32, and from here on they round to infinity in float16."""
_HEADROOM = 2**16
"""Elements this far below the root of the largest number have squares whose sum does not overflow."""


def _checked(xp: Any) -> Any:
    """CuPy reads cuSOLVER's verdict only on request. NumPy always checks, but its LAPACK's threads can hang a fork."""
    return delaying_forks() if xp is np else import_gpu_module("cupyx").errstate(linalg="raise")


@lru_cache(maxsize=64)
def types_for(operand: DType) -> tuple[DType, DType, DType]:
    """The dtype of the results, that of the real ones among them, and the dtype in which they are computed."""
    dtype = operand if dtypes.is_inexact(operand) else FLOAT64
    if (working := dtypes.arithmetic(dtype)) not in dtypes.BLAS_TYPES:
        raise InvalidTypeError(f"there are no decompositions in {working}")
    return dtype, dtypes.real_part(dtype), working


def _all_finite(*arrays: np.ndarray) -> bool:
    """Test whole arrays on the host. For small ones, a search of the bytes is several times quicker than `all`."""
    for array in arrays:  # noqa: SIM110 - a generator would cost as much as the test.
        if 0 in np.isfinite(array).tobytes("A"):
            return False
    return True


class Matrices:
    """One matrix or a stack of them. Results will be rounded to `dtype`. `describe` names a matrix in errors."""

    finite: Any
    """True if all the matrices are finite, and otherwise an array with a truth value for each."""

    def __init__(self, context: LibraryContext, stack: Any, dtype: DType, describe: Callable[[int], str]) -> None:
        self.xp, self.on_gpu, self.is_followed = context.xp, context.on_gpu, context.is_followed
        self._dtype, self._describe = dtype, describe
        self.take(stack)

    def svd(self) -> Sequence[Any]:
        if self.finite is not True:
            self.fail(int(self.finite.argmin()), _NOT_FINITE)
        scale = self.scale_down()
        u, s, v = self.apply(self.xp.linalg.svd, "did not converge", full_matrices=False)
        return self.nan_unless(True, u, s if scale is None else s * scale, v)

    def qr(self) -> Sequence[Any]:
        self.clear_non_finite()
        return self.nan_unless(self.finite, *self.apply(self.xp.linalg.qr, "has no QR decomposition"))

    def eigh(self, lower: bool) -> Sequence[Any]:
        xp = self.xp
        if self.is_followed:  # The frameworks' derivatives take the whole matrix to be Hermitian.
            outer = xp.tril(self.stack, -1) if lower else xp.triu(self.stack, 1)
            self.take(outer + outer.conj().mT + xp.tril(xp.triu(self.stack)).real)
        elif self.finite is not True:
            self.take(xp.tril(self.stack) if lower else xp.triu(self.stack))
            self.clear_non_finite()
        scale = self.scale_down(xp.tril if lower else xp.triu)
        w, v = self.apply(lambda stack: xp.linalg.eigh(stack, "L" if lower else "U"), "did not converge")
        return self.nan_unless(self.finite, w if scale is None else w * scale, v)

    def inv(self) -> Sequence[Any]:
        self.clear_non_finite()
        inverse, valid = self.apply(self.xp.linalg.inv, "is singular"), self.finite
        if not self.is_followed and (self.on_gpu or np.count_nonzero(inverse) < inverse.size):
            # Dividing by a pivot that has overflowed leaves a row or a column of zeros, which no inverse has.
            valid = (inverse.any(axis=-1) & inverse.any(axis=-2)).all(axis=-1) & valid
        return self.nan_unless(valid, inverse)

    def take(self, stack: Any) -> None:
        """Make `stack` the matrices to decompose, and note which of them are finite."""
        self.stack, self.finite = stack, True
        if self.on_gpu or not _all_finite(stack):
            finite = self.xp.isfinite(stack).all(axis=(-2, -1))
            self.finite = True if finite.all() else finite

    def clear_non_finite(self) -> None:
        """On a GPU, put an identity in place of a matrix that is not finite, so that it cannot fail the batch."""
        if self.on_gpu and self.finite is not True:
            self.stack = self.xp.where(
                self.finite[..., None, None], self.stack, self.xp.eye(*self.stack.shape[-2:], dtype=self.stack.dtype)
            )

    def scale_down(self, part_read: Callable[[Any], Any] = lambda stack: stack) -> Any:
        """Shrink the huge matrices of a batch on a GPU, and return the factor that restores their spectra, or None.

        Batches go to Jacobi methods, whose test for convergence needs a finite sum of squares. LAPACK scales by itself.
        """
        if not (self.on_gpu and self.stack.ndim > 2 and self.stack.size):
            return None
        limit = math.sqrt(np.finfo(self.stack.dtype).max) / _HEADROOM
        scale = self.xp.maximum(part_read(abs(self.stack)).max(axis=(-2, -1)) / limit, 1)
        self.stack = self.stack * (1 / scale)[:, None, None]
        return scale[:, None]

    def nan_unless(self, valid: Any, *results: Any) -> Sequence[Any]:
        """Fill all the results of a matrix with NaN, unless it is `valid` and they are all finite.

        Beside a NaN or an overflow, the libraries return numbers that look right and are not. `valid` is True, or has
        a truth value for each matrix.
        """
        is_half = self._dtype == FLOAT16
        if valid is True and not (self.on_gpu or is_half) and _all_finite(*results):
            return results
        for result in results:
            is_finite = self.xp.isfinite(result) & (not is_half or abs(result) < _HALF_OVERFLOW)
            valid = is_finite.all(axis=tuple(range(self.stack.ndim - 2, result.ndim))) & valid
        return results if valid.all() else [self._where(valid, result, math.nan) for result in results]

    def _where(self, kept: Any, stack: Any, other: float) -> Any:
        """`kept` has one truth value for each matrix."""
        return self.xp.where(kept.reshape(kept.shape + (1,) * (stack.ndim - kept.ndim)), stack, stack.dtype.type(other))

    def apply(self, function: Callable[..., Any], complaint: str, **keywords: Any) -> Any:
        """The libraries do not say which matrix failed, so that is found by halving."""
        try:
            with _checked(self.xp):
                return function(self.stack, **keywords)
        except np.linalg.LinAlgError:
            low, high = 0, math.prod(self.stack.shape[:-2])
        while (middle := (low + high) // 2) > low:
            try:
                with _checked(self.xp):
                    function(self.stack[low:middle], **keywords)
                low = middle
            except np.linalg.LinAlgError:
                high = middle
        self.fail(low, complaint if self.finite is True or self.finite.reshape(-1)[low] else _NOT_FINITE)

    def fail(self, number: int, complaint: str) -> NoReturn:
        raise DecompositionError(f"{self._describe(number)} {complaint}")


class FollowedMatrices(Matrices):
    """Their values may not be known yet, so the framework's own rules hold for those that are not finite."""

    def take(self, stack: Any) -> None:
        self.stack, self.finite = stack, True

    def nan_unless(self, valid: Any, *results: Any) -> Sequence[Any]:
        return results

    def apply(self, function: Callable[..., Any], complaint: str, **keywords: Any) -> Any:
        try:
            return function(self.stack, **keywords)
        except getattr(self.xp.linalg, "LinAlgError", ()) as error:
            raise DecompositionError(f"a matrix {complaint}, or {_NOT_FINITE}") from error
