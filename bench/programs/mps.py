"""What DMRG and TEBD share: spins, a first state and truncation. A site's axes are left bond, spin and right bond."""

from types import ModuleType
from typing import Any

import numpy as np

from bench.programs.common import on_host

SZ = np.diag([0.5, -0.5])
RAISE = np.eye(2, k=1)
LOWER = RAISE.T

HEISENBERG_TERMS = [(RAISE, LOWER / 2), (LOWER, RAISE / 2), (SZ, SZ)]
"""The coupling of two neighbours is the sum of these products."""


def neel_state(xp: ModuleType, sites: int, dtype: str) -> list:
    return [xp.asarray(np.array([[[1 - site % 2], [site % 2]]], dtype)) for site in range(sites)]


def truncated_svd(xp: ModuleType, pair: Any, max_bond: int, max_discarded: float) -> tuple[Any, Any, Any, float]:
    """Factor a tensor of two sites into a site, normalised singular values and a site. Last comes the norm kept."""
    rows, columns = pair.shape[:2], pair.shape[2:]
    u, s, vh = xp.linalg.svd(pair.reshape(rows[0] * rows[1], -1), full_matrices=False)
    squares = on_host(s) ** 2
    negligible = int(np.searchsorted(np.cumsum(squares[::-1]), max_discarded * squares.sum(), side="right"))
    bond = min(len(squares) - negligible, max_bond)
    norm = float(np.sqrt(squares[:bond].sum()))
    return u[:, :bond].reshape(*rows, bond), s[:bond] / norm, vh[:bond].reshape(bond, *columns), norm
