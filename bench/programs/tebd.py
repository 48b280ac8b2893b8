"""Real-time TEBD of a Heisenberg chain in a random field, from the Neel state, in complex128."""

from collections.abc import Callable
from types import ModuleType

import numpy as np

from bench.programs import mps

TIME_STEP = 0.1
MAX_DISCARDED = 1e-12


def gates(sites: int) -> list[np.ndarray]:
    """One time step on each bond, as a 4 x 4 matrix. The field makes the bonds grow at different rates."""
    coupling = sum(np.kron(first, second) for first, second in mps.HEISENBERG_TERMS)
    fields = np.random.default_rng(0).uniform(-2, 2, sites - 1)
    spectra = (np.linalg.eigh(coupling + field * np.kron(mps.SZ, np.eye(2))) for field in fields)
    return [(vectors * np.exp(-1j * TIME_STEP * energies)) @ vectors.T for energies, vectors in spectra]


def run(xp: ModuleType, einsum: Callable, sites: int, max_bond: int, steps: int) -> list[float]:
    """Give the magnetisation of each site after each step. A step acts on the even bonds and then on the odd ones."""
    # The sites stay right-canonical, with the Schmidt values to the left of each, so no small value is ever inverted.
    state = mps.neel_state(xp, sites, "complex128")
    schmidt = [xp.ones(1, "complex128")] * sites
    unitaries = [xp.asarray(gate.reshape(2, 2, 2, 2)) for gate in gates(sites)]
    sz, measured = xp.asarray(mps.SZ.astype(complex)), []
    for _ in range(steps):
        for i in [*range(0, sites - 1, 2), *range(1, sites - 1, 2)]:
            pair = einsum("asm,mtb,uvst->auvb", state[i], state[i + 1], unitaries[i])
            _, s, vh, norm = mps.truncated_svd(xp, einsum("a,auvb->auvb", schmidt[i], pair), max_bond, MAX_DISCARDED)
            state[i : i + 2] = einsum("auvb,mvb->aum", pair, vh.conj()) / norm, vh
            schmidt[i + 1] = s.astype("complex128")  # torch.einsum takes no mix of real and complex operands.
        for s, site in zip(schmidt, state, strict=True):
            measured.append(complex(einsum("a,asb,us,aub->", s * s, site, sz, site.conj())).real)
    return measured
