"""Closed-shell CCSD and its (T) correction, for any `einsum`.

Integrals are real and in chemists' notation, so `ovov[i, a, j, b]` is (ia|jb). The labels i to l are occupied, and a to
d virtual. `foo` and `fvv` lack their diagonals, which are in the denominators `d1` and `d2`.
"""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from bench.compiled.expansion import multiplied_out

_EIGHTFOLD = ("0123", "1023", "0132", "1032", "2301", "3201", "2310", "3210")
SYMMETRIES = {
    **dict.fromkeys(["foo", "fvv"], ("01", "10")),
    **dict.fromkeys(["fov", "t1"], ("01",)),
    **dict.fromkeys(["oooo", "vvvv"], _EIGHTFOLD),
    **dict.fromkeys(["ovoo", "ovvv"], ("0123", "0132")),
    "t2": ("0123", "1032"),
    "oovv": _EIGHTFOLD[:4],
    "ovov": ("0123", "2301"),
}
"""For each tensor, the orders of its axes that leave it as it is."""
_AUXILIARY = 24


def random_problem(xp: ModuleType, occupied: int, virtual: int) -> dict[str, Any]:
    """Arrays with all the symmetries. The integrals are density-fitted, so the largest never exists on the host."""
    rng, orbitals = np.random.default_rng(0), occupied + virtual
    spaces = {"o": slice(occupied), "v": slice(occupied, None)}
    fitted = rng.standard_normal((orbitals, orbitals, _AUXILIARY)) / np.sqrt(8 * _AUXILIARY * orbitals)
    fitted, fock = fitted + fitted.swapaxes(0, 1), np.triu(0.01 * rng.standard_normal((orbitals, orbitals)), 1)
    doubles = rng.standard_normal((occupied, occupied, virtual, virtual)) / np.sqrt(50 * occupied * virtual)
    gaps = -rng.uniform(0.4, 2, (occupied, 1)) - rng.uniform(0.2, 3, virtual)
    arrays = {f"f{p}{q}": (fock + fock.T)[spaces[p], spaces[q]] for p, q in ("oo", "ov", "vv")}
    arrays |= {"t1": rng.standard_normal((occupied, virtual)) / np.sqrt(10 * virtual), "d1": gaps}
    arrays |= {"t2": doubles + doubles.transpose(1, 0, 3, 2), "d2": gaps[:, None, :, None] + gaps[:, None]}
    arrays = {name: xp.asarray(np.ascontiguousarray(array)) for name, array in arrays.items()}
    for name in "oooo", "ovoo", "oovv", "ovov", "ovvv", "vvvv":
        bra, ket = (xp.asarray(np.ascontiguousarray(fitted[spaces[p], spaces[q]])) for p, q in (name[:2], name[2:]))
        arrays[name] = xp.tensordot(bra, ket, (2, 2))
    return arrays


def factorised(einsum: Callable, arrays: dict[str, Any]) -> tuple[Any, Any]:
    """The next amplitudes, factorised by hand with the symmetries: one step of o2v4, and five of o3v3 besides."""
    singles, doubles = _residuals(einsum, SimpleNamespace(**arrays))
    return singles / arrays["d1"], doubles / arrays["d2"]


def expanded(einsum: Callable, arrays: dict[str, Any]) -> tuple[Any, Any]:
    """The same as flat sums of products of up to five tensors, as a derivation gives them."""
    totals = []
    for terms in multiplied_out(_residuals, tuple(SYMMETRIES.items())):
        first, *others = (number * einsum(spelled, *map(arrays.get, names)) for number, spelled, names in terms)
        totals.append(sum(others, first))
    return totals[0] / arrays["d1"], totals[1] / arrays["d2"]


def _residuals(einsum: Callable, x: Any) -> tuple[Any, Any]:
    t1, t2 = x.t1, x.t2
    tau, theta = t2 + einsum("ia,jb->ijab", t1, t1), 2 * t2 - t2.transpose(1, 0, 2, 3)
    spin_summed = 2 * x.ovov - x.ovov.transpose(2, 1, 0, 3)
    ovvo, ovvo_exchanged = einsum("kcad,id->kcai", x.ovvv, t1), einsum("kdac,id->kcai", x.ovvv, t1)
    ovoo = x.ovoo + einsum("kcld,id->kcli", x.ovov, t1)
    oovv = x.oovv.transpose(0, 3, 2, 1)
    ring_integrals = 2 * x.ovov.transpose(0, 1, 3, 2) - oovv

    fock_ov = x.fov + einsum("kcld,ld->kc", spin_summed, t1)
    fock_oo = x.foo + einsum("kc,ic->ki", x.fov, t1) + einsum("kcld,ilcd->ki", spin_summed, tau)
    fock_oo = fock_oo + einsum("lcki,lc->ki", 2 * x.ovoo - x.ovoo.transpose(2, 1, 0, 3), t1)
    fock_vv = x.fvv - einsum("kc,ka->ac", x.fov, t1) - einsum("kcld,klad->ac", spin_summed, tau)
    fock_vv = fock_vv + 2 * einsum("kcak->ac", ovvo_exchanged) - einsum("kcak->ac", ovvo)

    singles = x.fov + einsum("ac,ic->ia", fock_vv, t1) + einsum("kc,ikac->ia", fock_ov, theta)
    singles = singles - einsum("ki,ka->ia", fock_oo - einsum("kc,ic->ki", fock_ov, t1), t1)
    singles = singles + einsum("kcai,kc->ia", ring_integrals, t1)
    singles = singles + einsum("kdac,ikcd->ia", x.ovvv, theta) - einsum("lcki,klac->ia", x.ovoo, theta)

    one_sided = einsum("lcki,jc->kilj", x.ovoo, t1)
    hole_ladder = x.oooo + one_sided + one_sided.transpose(2, 3, 0, 1) + einsum("kcld,ijcd->kilj", x.ovov, tau)
    ladders = einsum("kilj,klab->ijab", hole_ladder, tau) + einsum("acbd,ijcd->ijab", x.vvvv, tau)

    exchange_ring = oovv + ovvo_exchanged - einsum("lcki,la->kcai", ovoo, t1)
    exchange_ring = exchange_ring - 0.5 * einsum("lckd,ilda->kcai", x.ovov, t2)
    direct_ring = ring_integrals + 2 * ovvo - ovvo_exchanged + 0.5 * einsum("ldkc,ilad->kcai", spin_summed, theta)
    direct_ring = direct_ring - einsum("kcli,la->kcai", 2 * ovoo - ovoo.transpose(2, 1, 0, 3), t1)
    exchanged = einsum("kcai,kjbc->ijab", exchange_ring, t2)
    rings = 0.5 * (einsum("kcai,jkbc->ijab", direct_ring, theta) - exchanged) - exchanged.transpose(0, 1, 3, 2)

    three_holes = ovoo + einsum("kcbd,ijcd->jbki", x.ovvv, tau) + einsum("kibc,jc->jbki", x.oovv, t1)
    half = rings + ovvo.transpose(0, 3, 1, 2) - einsum("jbki,ka->ijab", three_holes, t1)
    half = half + einsum("ac,ijcb->ijab", fock_vv, t2) - einsum("ki,kjab->ijab", fock_oo, t2)
    return singles, x.ovov.transpose(0, 2, 1, 3) + ladders + half + half.transpose(1, 0, 3, 2)


def triples(einsum: Callable, arrays: dict[str, Any]) -> tuple[Any]:
    """The (T) energy as it is printed, with several tensors of o3v3 elements."""
    x = SimpleNamespace(**arrays)

    def symmetrised(term: Any) -> Any:
        """The sum over the orders of the three electrons: the first two exchanged, and then the third with each."""
        two = term + term.transpose(1, 0, 2, 4, 3, 5)
        return two + two.transpose(0, 2, 1, 3, 5, 4) + two.transpose(2, 1, 0, 5, 4, 3)

    particle, hole = einsum("iabd,kjcd->ijkabc", x.ovvv, x.t2), einsum("kcjl,ilab->ijkabc", x.ovoo, x.t2)
    connected = symmetrised(particle - hole)
    disconnected = einsum("iajb,kc->ijkabc", x.ovov, x.t1) + einsum("ijab,kc->ijkabc", x.t2, x.fov)
    both = connected + 0.5 * symmetrised(disconnected)
    weighted = 4 * connected + connected.transpose(0, 1, 2, 4, 5, 3) + connected.transpose(0, 1, 2, 5, 3, 4)
    amplitudes = weighted / (x.d2[:, :, None, :, :, None] + x.d1[:, None, None])
    return (einsum("ijkabc,ijkabc->", amplitudes, both - both.transpose(0, 1, 2, 5, 4, 3)) / 3,)
