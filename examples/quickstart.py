"""One einsum, one update in place, and one planned operation. Pass --gpu to run them on CuPy arrays."""

import sys

import numpy as np

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

rng = np.random.default_rng(0)
t, v = xp.asarray(rng.random((6, 6, 20, 20))), xp.asarray(rng.random((20, 20, 20, 20)))

# The same call as numpy.einsum.
r = to.einsum("ijab,abcd->ijcd", t, v)

# r = 0.5 * t.v + r
to.contract("ijab,abcd->ijcd", t, v, alpha=0.5, beta=1, out=r)

# Plan once, with the candidates timed, and run many times.
with to.Contraction("ijab,abcd->ijcd", t, v, autotune="measure") as ladder:
    again = ladder.execute(t, v, alpha=1.5)
    print(ladder.explain())

assert xp.allclose(r, again)
assert xp.allclose(r, 1.5 * xp.tensordot(t, v))
print("The results agree.")
