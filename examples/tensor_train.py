"""Compressing a tensor to a tensor train by truncated SVDs. Pass --gpu to run it on CuPy arrays."""

import sys

import numpy as np

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

# sin(a + b) = sin a cos b + cos a sin b, so every bond of sin(x1 + ... + x6) has extent 2.
grid = [to.Coordinate(8)] * 6
tensor = to.map("a,b,c,d,e,f", lambda *x: np.sin(0.3 * sum(x)), *grid, out=xp.empty((8,) * 6))

# Each step splits one mode off what remains. The bond to the left is l, and the new one is r.
cores, rest = [], tensor[None]
while rest.ndim > 2:
    core, weights, rest = to.linalg.svd("li...->lir,r...", rest, cutoff=1e-10)
    rest = to.contract("r,r...->r...", weights, rest)
    cores.append(core)
cores.append(rest[..., None])

bonds = [core.shape[-1] for core in cores[:-1]]
assert bonds == [2] * 5
print(f"{tensor.size:,} elements became {sum(core.size for core in cores)}, with bonds {bonds}")

restored = to.contract("sat,tbu,ucv,vdw,wex,xfy->abcdef", *cores)
assert to.compare.relatively_equal(restored, tensor, epsilon=1e-10, floor=1)

print("The results agree.")
