"""Self-attention in float32, on batches whose size and length differ at every step."""

from collections.abc import Callable
from types import ModuleType

import numpy as np

SHORTEST = 8


def run(xp: ModuleType, einsum: Callable, steps: int, max_batch: int, max_length: int, heads: int, width: int) -> list:
    """Give each step's overlap of output and input, which depends on every element and on its place."""
    rng, model = np.random.default_rng(0), heads * width
    tokens = xp.asarray(rng.standard_normal((max_batch * max_length, model), "float32"))
    *projections, merge = xp.asarray(rng.standard_normal((4, model, heads, width), "float32") * model**-0.5)
    batches = [(batch, length) for batch in range(1, max_batch + 1) for length in range(SHORTEST, max_length + 1)]
    overlaps = []
    for batch, length in rng.permutation(batches)[:steps].tolist():
        x = tokens[: batch * length].reshape(batch, length, model)
        q, k, v = (einsum("btm,mhd->bthd", x, weights) for weights in projections)
        scores = xp.exp(einsum("bthd,bshd->bhts", q, k) * width**-0.5)
        mixed = einsum("bhts,bshd->bthd", scores / scores.sum(-1, keepdims=True), v)
        overlaps.append((einsum("bthd,mhd->btm", mixed, merge) * x).mean())
    return [float(overlap) for overlap in overlaps]
