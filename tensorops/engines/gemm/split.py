"""Single precision on tensor cores: each operand as two TF32 parts, and a product as three.

a * b = high(a) * high(b) + low(a) * high(b) + high(a) * low(b), to within 2^-22. Only the first product
sees infinities and NaNs, so they propagate as they should. Tensor cores truncate as they accumulate, so that
product is taken over short ranges of the sum, which cuBLASLt then adds with rounding.
"""

import math
from collections.abc import Iterator

from tensorops.base.sizes import round_up
from tensorops.engines.gemm.padded import GRAIN, ElementPart, PaddedProduct
from tensorops.problem.pairing import Pairing
from tensorops.problem.problem import Problem
from tensorops.runtime.device import Chip
from tensorops.runtime.executable import Scalars
from tensorops.scalar.operators import Operator

_LOW_SCALE = 2.0**10
"""Low parts are scaled by this, so that tiny ones do not become subnormal. The kernels' prelude has the same factor."""
_SHORTEST_SUM, _LONGEST_SUM = 2048, 100_000
"""The accuracy of this method is tested for sums between these lengths. Longer sums need over 7 GB of copies."""
_SHORTEST_SIDE = 128
_RESULTS_PER_MULTIPROCESSOR = 4 * 128 * 128


class _Tf32Part(Operator):
    """Operators that users cannot name, and that only generated kernels run."""

    HIGH = "high_part", None, "tf32_high(x, true)", "fc"
    FINITE_HIGH = "finite_high_part", None, "tf32_high(x, false)", "fc"
    LOW = "low_part", None, "tf32_scaled_low(x)", "fc"


def can_split(problem: Problem, pairing: Pairing, chip: Chip) -> bool:
    return (
        _SHORTEST_SUM <= problem.volume(pairing.inner) <= _LONGEST_SUM
        and min(problem.volume(pairing.rows), problem.volume(pairing.columns)) >= _SHORTEST_SIDE
        # With fewer results cuBLAS splits its own sums, and becomes too accurate for this method to match.
        and problem.volume(problem.kept_modes) >= chip.multiprocessors * _RESULTS_PER_MULTIPROCESSOR
    )


class SplitProduct(PaddedProduct):
    name = "split into TF32"
    parts = tuple(_Tf32Part)

    def products(self) -> Iterator[tuple[ElementPart, ElementPart, range, Scalars]]:
        whole = range(self.pitch)
        yield _Tf32Part.LOW, _Tf32Part.FINITE_HIGH, whole, (1 / _LOW_SCALE, 0)
        yield _Tf32Part.FINITE_HIGH, _Tf32Part.LOW, whole, (1 / _LOW_SCALE, 1)
        # The bias of a range grows with its length. SGEMM's error grows with the square root of the number of terms,
        # so ranges in proportion to that root keep the two errors in step.
        length = round_up(int(4 * math.sqrt(self.terms)), GRAIN)
        for start in whole[::length]:
            yield _Tf32Part.HIGH, _Tf32Part.HIGH, whole[start : start + length], (1, 1)
