"""A few small operations of every class, each with several sets of data and their known results."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tensorops as to
from bench.load.rig import Rig, whole_numbers

_EXTENTS = dict(zip("abcdefgh", (6, 16, 9, 12, 8, 10, 7, 5), strict=True))

_FUNCTIONS = {
    to.Contraction: to.contract,
    to.Permutation: to.permute,
    to.Reduction: to.reduce,
    to.ElementwiseBinary: to.elementwise_binary,
    to.ElementwiseTrinary: to.elementwise_trinary,
}


class Kind(NamedTuple):
    operation: type
    expr: str
    dtype: str
    keywords: dict[str, Any]
    oracle: Callable[..., np.ndarray] | None = None
    """Takes alpha and the operands. None for a contraction."""
    samples: int = 16
    """Several, so that a lost launch does not leave the right result. They also set the kind's share of calls."""

    @property
    def function(self) -> Callable[..., Any]:
        return _FUNCTIONS[self.operation]

    def expected(self, alpha: int, operands: list[np.ndarray]) -> np.ndarray:
        if self.oracle:
            return self.oracle(alpha, *operands)
        return alpha * np.einsum(self.expr, *operands, optimize=True)


KINDS = [
    # So short a budget makes the function tune in the background while its calls go on.
    Kind(to.Contraction, "ab,bc->ac", "float32", {"tune_seconds": 0.001}),
    Kind(to.Contraction, "abc,acd->dba", "float64", {}),
    Kind(to.Contraction, "ab,bc,cd,de,ef,fg,gh->ha", "float64", {}, samples=6),
    Kind(to.Contraction, "ab,cb->ca", "int32", {}),
    Kind(to.Permutation, "abc->cab", "float32", {}, lambda alpha, a: alpha * a.transpose(2, 0, 1)),
    Kind(to.Reduction, "abc->ac", "float32", {"op": "min"}, lambda alpha, a: alpha * a.min(axis=1)),
    Kind(to.ElementwiseBinary, "ab,ba->ba", "float64", {"op_ac": "mul"}, lambda alpha, a, c: alpha * a.T * c),
    Kind(to.ElementwiseTrinary, "ab,b,ab->ab", "float32", {}, lambda alpha, a, b, c: alpha * a + b + c),
]


class Sample(NamedTuple):
    kind: Kind
    shared: Any
    """The one operation of its kind, which every thread and task uses."""
    operands: list[Any]
    alpha: int
    expected: np.ndarray


def samples_of(kind: Kind, rig: Rig) -> list[Sample]:
    rng = np.random.default_rng(0)
    shapes = [tuple(map(_EXTENTS.get, term)) for term in kind.expr.partition("->")[0].split(",")]
    shared = kind.operation(
        kind.expr, *(to.TensorSpec(shape, kind.dtype, device=rig.device) for shape in shapes), **kind.keywords
    )
    shared.plan()
    samples = []
    for alpha in range(1, kind.samples + 1):
        operands = [whole_numbers(rng, shape, kind.dtype) for shape in shapes]
        samples.append(Sample(kind, shared, rig.put(operands), alpha, kind.expected(alpha, operands)))
    return samples
