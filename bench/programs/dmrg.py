"""The ground state of the open spin-1/2 Heisenberg chain by two-site DMRG. Even the inner products are einsums."""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from bench.programs import mps

MAX_DISCARDED = 1e-12
KRYLOV_VECTORS = 6
CONVERGED_RESIDUAL = 1e-9


def run(xp: ModuleType, einsum: Callable, sites: int, max_bond: int, sweeps: int) -> list[float]:
    """Give the energy. The bonds start at 1 and follow the discarded weight, so the shapes keep changing."""
    state, mpo = mps.neel_state(xp, sites, "float64"), xp.asarray(_hamiltonian())
    ends = np.eye(5).reshape(5, 1, 5, 1)
    # Each stack holds the Hamiltonian contracted with the state, from one end of the chain up to the active pair.
    lefts, rights = [xp.asarray(ends[0])], [xp.asarray(ends[-1])]

    def extend(stack: list, site: Any) -> None:
        expression = "awc,asb,wxsu,cud->bxd" if stack is lefts else "bxd,asb,wxsu,cud->awc"
        stack.append(einsum(expression, stack[-1], site, mpo, site))

    def optimise(i: int) -> tuple[float, Any, Any, Any]:
        apply = partial(einsum, "awc,wxsu,xytv,byd,astb->cuvd", lefts[-1], mpo, mpo, rights[-1])
        energy, pair = _lowest_eigenpair(xp, einsum, apply, einsum("asm,mtb->astb", *state[i : i + 2]))
        return energy, *mps.truncated_svd(xp, pair, max_bond, MAX_DISCARDED)[:3]

    for site in reversed(state[2:]):
        extend(rights, site)
    for _ in range(sweeps):
        for i in range(sites - 2):
            energy, u, s, vh = optimise(i)
            state[i : i + 2] = u, einsum("m,mtb->mtb", s, vh)
            extend(lefts, u)
            rights.pop()
        for i in reversed(range(sites - 1)):
            energy, u, s, vh = optimise(i)
            state[i : i + 2] = einsum("asm,m->asm", u, s), vh
            extend(rights, vh)
            (lefts if i else rights).pop()  # The next sweep starts with the first pair again.
    return [energy]


def _hamiltonian() -> np.ndarray:
    """One site of the matrix product operator. Its axes are left bond, right bond, ket and bra."""
    mpo = np.zeros((5, 5, 2, 2))
    mpo[0, 0] = mpo[-1, -1] = np.eye(2)
    for channel, (first, second) in enumerate(mps.HEISENBERG_TERMS, start=1):
        mpo[0, channel], mpo[channel, -1] = first.T, second.T
    return mpo


def _lowest_eigenpair(xp: ModuleType, einsum: Callable, apply: Callable, guess: Any) -> tuple[float, Any]:
    """Lanczos iteration, with each new vector made orthogonal to all the earlier ones."""

    def length(vector: Any) -> float:
        return math.sqrt(float(einsum("astb,astb->", vector, vector)))

    krylov = xp.empty((min(KRYLOV_VECTORS, guess.size), *guess.shape))
    krylov[0] = guess / length(guess)
    diagonal, below = [], []
    for count in range(1, len(krylov) + 1):
        basis, image = krylov[:count], apply(krylov[count - 1])
        components = einsum("kastb,astb->k", basis, image)
        diagonal.append(float(components[-1]))
        energies, mixtures = np.linalg.eigh(np.diag(diagonal) + np.diag(below, -1), UPLO="L")
        if count < len(krylov):
            remainder = image - einsum("k,kastb->astb", components, basis)
            below.append(length(remainder))
            if abs(below[-1] * mixtures[-1, 0]) < CONVERGED_RESIDUAL:
                break
            krylov[count] = remainder / below[-1]
    return float(energies[0]), einsum("k,kastb->astb", xp.asarray(np.ascontiguousarray(mixtures[:, 0])), basis)
