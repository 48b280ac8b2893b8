"""Tune an integral transform once, save the plan, and load it in later runs.

It loads plans/integral_transform.json. Pass --save to tune for this machine and replace that file,
and --gpu to run on CuPy arrays.
"""

import sys
from pathlib import Path

import numpy as np

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

PLAN = Path(__file__).resolve().parent.parent / "plans" / "integral_transform.json"
EXPR, N = "pqrs,pi,qj,rk,sl->ijkl", 32

# Planning needs no data.
device = "cpu" if xp is np else "cuda:0"
specs = [to.TensorSpec((N,) * 4, "float64", device=device), *[to.TensorSpec((N, N), "float64", device=device)] * 4]

if "--save" in sys.argv:
    with to.Contraction(EXPR, *specs, autotune="measure", tune_seconds=2) as tuned:
        tuned.save_plan(PLAN)

# Integrals in density-fitted form, (pq|rs) = sum over L of B[L,p,q] B[L,r,s], so that the answer is known.
rng = np.random.default_rng(0)
factors, orbitals = xp.asarray(rng.random((50, N, N))), xp.asarray(np.linalg.qr(rng.random((N, N)))[0].copy())
integrals = xp.tensordot(factors, factors, (0, 0))

with to.Contraction(EXPR, *specs) as transform:
    transform.load_plan(PLAN)  # A plan from another machine gives its path, and logs that the rest is planned again.
    transformed = transform.execute(integrals, *[orbitals] * 4)
    print(transform.explain())

rotated = orbitals.T @ factors @ orbitals
assert xp.allclose(transformed, xp.tensordot(rotated, rotated, (0, 0)))
print("The results agree.")
