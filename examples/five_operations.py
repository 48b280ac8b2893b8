"""The five operations, each checked against plain array code. Pass --gpu to run them on CuPy arrays."""

import sys

import numpy as np

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

rng = np.random.default_rng(0)
queries, keys = xp.asarray(rng.random((4, 30, 16))), xp.asarray(rng.random((4, 50, 16)))
bias = xp.asarray(rng.random(50))

with to.Contraction("hqd,hkd->hqk", queries, keys) as attend:
    scores = attend.execute(queries, keys, alpha=0.25)
assert xp.allclose(scores, 0.25 * queries @ keys.transpose(0, 2, 1))

with to.Reduction("hqk->hq", scores, op="max") as row_maximum:
    peaks = row_maximum.execute(scores)
assert xp.allclose(peaks, scores.max(axis=2))

# An operand may leave out modes of the result.
with to.ElementwiseTrinary("k,hq,hqk->hqk", bias, peaks, scores) as shift:
    shifted = shift.execute(bias, peaks, scores, beta=-1)
assert xp.allclose(shifted, bias - peaks[..., None] + scores)

# Each class has a function, for when one call is enough.
totals = to.reduce("hqk->hq", shifted, op_a="exp")
with to.ElementwiseBinary("hq,hqk->hqk", totals, shifted, op_a="rcp", op_c="exp", op_ac="mul") as normalise:
    softmax = normalise.execute(totals, shifted)
assert xp.allclose(softmax.sum(axis=2), 1)

with to.Permutation("hqk->kqh", softmax, dtype="float32") as reorder:
    by_key = reorder.execute(softmax)
assert xp.allclose(by_key, softmax.transpose(2, 1, 0))

print("The results agree.")
