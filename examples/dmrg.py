"""The ground-state energy of a Heisenberg chain by two-site DMRG, against exact diagonalisation.

Pass --gpu to run on CuPy arrays.
"""

import sys
from functools import reduce

import numpy as np

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

SITES, BOND, SWEEPS, KRYLOV = 10, 32, 3, 12
ONE, Z, UP = np.eye(2), np.diag([0.5, -0.5]), np.array([[0.0, 1], [0, 0]])
PAIRS = [(Z, Z), (UP / 2, UP.T), (UP.T / 2, UP)]

mpo = np.zeros((5, 5, 2, 2))
mpo[0, 0] = mpo[4, 4] = ONE
for n, (first, second) in enumerate(PAIRS, start=1):
    mpo[0, n], mpo[n, 4] = first, second
mpo = xp.asarray(mpo)


def lowest(apply, start):
    """The lowest eigenvalue and its vector, within a Krylov space."""
    basis, images = [start.ravel() / xp.linalg.norm(start.ravel())], []
    while True:
        images.append(apply(basis[-1].reshape(start.shape)).ravel())
        known, new = xp.stack(basis), images[-1]
        for _ in range(2):
            new = new - known.T @ (known @ new)
        if len(basis) == KRYLOV or xp.linalg.norm(new) < 1e-9:
            values, vectors = xp.linalg.eigh(known @ xp.stack(images).T)
            return float(values[0]), (vectors[:, 0] @ known).reshape(start.shape)
        basis.append(new / xp.linalg.norm(new))


def optimise(site, rightwards):
    pair = to.einsum("asx,xtb->astb", state[site], state[site + 1])
    environment = left[site], mpo, mpo, right[site + 2]
    # The solver changes only the last operand, so the others are constants.
    with to.Contraction("awc,wvus,vyzt,byd,astb->cuzd", *environment, pair, constants=range(4)) as hamiltonian:
        energy, pair = lowest(hamiltonian.execute, pair)
    u, s, v = xp.linalg.svd(pair.reshape(2 * len(pair), -1), full_matrices=False)
    u, s, v = u[:, :BOND], s[:BOND], v[:BOND]
    u, v = (u, s[:, None] * v) if rightwards else (u * s, v)
    state[site], state[site + 1] = u.reshape(-1, 2, len(s)), v.reshape(len(s), 2, -1)
    extend_left(site) if rightwards else extend_right(site + 1)
    return energy


def extend_left(site):
    left[site + 1] = to.einsum("awc,asb,wvus,cud->bvd", left[site], state[site], mpo, state[site])


def extend_right(site):
    right[site] = to.einsum("bvd,asb,wvus,cud->awc", right[site + 1], state[site], mpo, state[site])


state = [xp.asarray(ONE[site % 2].reshape(1, 2, 1)) for site in range(SITES)]
left, right = ({end: xp.asarray(np.eye(5)[row].reshape(1, 5, 1))} for end, row in [(0, 0), (SITES, 4)])
for site in reversed(range(SITES)):
    extend_right(site)
for sweep in range(SWEEPS):
    for site in range(SITES - 1):
        optimise(site, rightwards=True)
    for site in reversed(range(SITES - 1)):
        energy = optimise(site, rightwards=False)
    print(f"sweep {sweep + 1}: {energy:.12f}")

terms = ([*[ONE] * site, *pair, *[ONE] * (SITES - 2 - site)] for site in range(SITES - 1) for pair in PAIRS)
exact = np.linalg.eigvalsh(sum(reduce(np.kron, term) for term in terms))[0]
print(f"exact:   {exact:.12f}")
assert abs(energy - exact) < 1e-9
print("The results agree.")
