"""The ground-state energy of a Heisenberg chain by two-site DMRG that conserves spin, against exact diagonalisation.

A BlockTensor knows nothing of charges, so the program keeps them: for each section of a bond, the number of spins to
its left that point down. It runs on the CPU.
"""

from functools import reduce

import numpy as np

import tensorops as to

SITES, BOND, SWEEPS, KRYLOV = 10, 28, 3, 12
ONE, Z, UP = np.eye(2), np.diag([0.5, -0.5]), np.array([[0.0, 1], [0, 0]])
PAIRS = [(Z, Z), (UP / 2, UP.T), (UP.T / 2, UP)]
SPIN, CHANNELS = [1, 1], [1] * 5  # The sections of a site, which are up and down, and those of the operator's bonds.

mpo = np.zeros((5, 5, 2, 2))
mpo[0, 0] = mpo[4, 4] = ONE
for n, (first, second) in enumerate(PAIRS, start=1):
    mpo[0, n], mpo[n, 4] = first, second
mpo = to.BlockTensor.from_dense(mpo, [CHANNELS, CHANNELS, SPIN, SPIN])


def lowest(apply, start):
    """The lowest eigenvalue and its vector, within a Krylov space. The vectors are the flat data of one structure."""
    basis, images = [start.data / np.linalg.norm(start.data)], []
    while True:
        images.append(apply(start.with_data(basis[-1])).data)
        known, new = np.stack(basis), images[-1]
        for _ in range(2):
            new = new - known.T @ (known @ new)
        if len(basis) == KRYLOV or np.linalg.norm(new) < 1e-9:
            values, vectors = np.linalg.eigh(known @ np.stack(images).T)
            return values[0], start.with_data(vectors[:, 0] @ known)
        basis.append(new / np.linalg.norm(new))


def allowed_blocks(site):
    """Zeros in every block of two sites that conserves the charge, less the sections that truncation emptied."""
    rows, columns = state[site].sections[0], state[site + 1].sections[2]
    blocks = {
        (a, s, t, b): np.zeros((rows[a], 1, 1, columns[b]))
        for a, s, t, b in np.ndindex(len(rows), 2, 2, len(columns))
        if rows[a] and columns[b] and charges[site][a] + s + t == charges[site + 2][b]
    }
    return to.BlockTensor([rows, SPIN, SPIN, columns], blocks)


def optimise(site, rightwards):
    pair = to.einsum("asx,xtb->astb", state[site], state[site + 1], out=allowed_blocks(site))
    environment = left[site], mpo, mpo, right[site + 2]
    # With `out`, every result has the blocks of `pair`, even those that no product reaches.
    with to.Contraction(
        "awc,wvus,vyzt,byd,astb->cuzd", *environment, pair, out=pair, constants=range(4)
    ) as hamiltonian:
        energy, pair = lowest(hamiltonian.execute, pair)
    u, _, v = to.linalg.svd("astb->asx,xtb", pair, max_extent=BOND, absorb="right" if rightwards else "left")
    state[site], state[site + 1] = u, v
    charges[site + 1] = {x: charges[site][a] + s for a, s, x in u.blocks}
    extend_left(site) if rightwards else extend_right(site + 1)
    return energy


def extend_left(site):
    left[site + 1] = to.einsum("awc,asb,wvus,cud->bvd", left[site], state[site], mpo, state[site])


def extend_right(site):
    right[site] = to.einsum("bvd,asb,wvus,cud->awc", right[site + 1], state[site], mpo, state[site])


state = [to.BlockTensor([[1], SPIN, [1]], {(0, site % 2, 0): [[[1]]]}) for site in range(SITES)]
charges = [{0: bond // 2} for bond in range(SITES + 1)]
left, right = ({end: to.BlockTensor([[1], CHANNELS, [1]], {(0, row, 0): [[[1]]]})} for end, row in [(0, 0), (SITES, 4)])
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
