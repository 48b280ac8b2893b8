"""The CCSD energy of water, from the equations as a paper prints them, against PySCF's.

The equations are those of Hirata, Podeszwa, Tobita and Bartlett, J. Chem. Phys. 120, 2581 (2004), for canonical
orbitals. It needs `pip install pyscf` for the integrals. Pass --gpu to run on CuPy arrays.
"""

import sys
import timeit

import numpy as np
from pyscf import ao2mo, cc, gto, scf

import tensorops as to
from tensorops import einsum

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np


def update(t1, t2, v, gaps):
    """One Jacobi step, and the energy after it. v["oovv"][i, j, a, b] is <ij|ab>, and w is 2<pq|rs> - <pq|sr>."""
    w = 2 * v["oovv"] - v["oovv"].swapaxes(2, 3)
    w_ooov, w_vovv = 2 * v["ooov"] - v["ooov"].swapaxes(0, 1), 2 * v["vovv"] - v["vovv"].swapaxes(2, 3)
    tau = t2 + einsum("ia,jb->ijab", t1, t1)

    f_oo, f_vv, f_ov = einsum("klcd,ilcd->ki", w, tau), -einsum("klcd,klad->ac", w, tau), einsum("klcd,ld->kc", w, t1)
    r1 = einsum("ac,ic->ia", f_vv, t1) - einsum("ki,ka->ia", f_oo, t1) + einsum("kc,ic,ka->ia", f_ov, t1, t1)
    r1 += 2 * einsum("kc,kica->ia", f_ov, t2) - einsum("kc,ikca->ia", f_ov, t2)
    r1 += 2 * einsum("akic,kc->ia", v["voov"], t1) - einsum("akci,kc->ia", v["vovo"], t1)
    r1 += einsum("akcd,ikcd->ia", w_vovv, tau) - einsum("klic,klac->ia", w_ooov, tau)

    l_oo, l_vv = f_oo + einsum("klic,lc->ki", w_ooov, t1), f_vv + einsum("akcd,kd->ac", w_vovv, t1)
    w_oooo = v["oooo"] + einsum("klic,jc->klij", v["ooov"], t1) + einsum("lkjc,ic->klij", v["ooov"], t1)
    w_oooo += einsum("klcd,ijcd->klij", v["oovv"], tau)
    w_voov = v["voov"] + einsum("akdc,id->akic", v["vovv"], t1) - einsum("lkic,la->akic", v["ooov"], t1)
    w_voov += 0.5 * einsum("lkdc,ilad->akic", w, t2) - 0.5 * einsum("lkdc,ilda->akic", v["oovv"], t2)
    w_voov -= einsum("lkdc,id,la->akic", v["oovv"], t1, t1)
    w_vovo = v["vovo"] + einsum("akcd,id->akci", v["vovv"], t1) - einsum("klic,la->akci", v["ooov"], t1)
    w_vovo -= 0.5 * einsum("lkcd,ilda->akci", v["oovv"], t2) + einsum("lkcd,id,la->akci", v["oovv"], t1, t1)

    half = einsum("ac,ijcb->ijab", l_vv, t2) - einsum("ki,kjab->ijab", l_oo, t2)
    half += einsum("cjab,ic->ijab", v["vovv"], t1) - einsum("bkci,ka,jc->ijab", v["vovo"], t1, t1)
    half -= einsum("jika,kb->ijab", v["ooov"], t1)
    half -= einsum("akic,jc,kb->ijab", v["voov"], t1, t1) + einsum("akcd,kb,ijcd->ijab", v["vovv"], t1, tau)
    half += 2 * einsum("akic,kjcb->ijab", w_voov, t2) - einsum("akci,kjcb->ijab", w_vovo, t2)
    half -= einsum("akic,kjbc->ijab", w_voov, t2) + einsum("bkci,kjac->ijab", w_vovo, t2)
    r2 = v["oovv"] + half + half.transpose(1, 0, 3, 2)
    r2 += einsum("klij,klab->ijab", w_oooo, tau) + einsum("abcd,ijcd->ijab", v["vvvv"], tau)

    t1, t2 = r1 / gaps, r2 / (gaps[:, None, :, None] + gaps[:, None])
    return t1, t2, einsum("ijab,ijab->", w, t2) + einsum("ijab,ia,jb->", w, t1, t1)


molecule = gto.M(atom="O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692", basis="cc-pvdz", verbose=0)
field = scf.RHF(molecule).run(conv_tol=1e-12)
spaces = {"o": slice(molecule.nelectron // 2), "v": slice(molecule.nelectron // 2, None)}
integrals = ao2mo.restore(1, ao2mo.full(molecule, field.mo_coeff), molecule.nao).swapaxes(1, 2)
blocks = "oooo", "ooov", "oovv", "voov", "vovo", "vovv", "vvvv"
v = {name: xp.asarray(integrals[tuple(spaces[space] for space in name)].copy()) for name in blocks}
gaps = xp.asarray(field.mo_energy[spaces["o"], None] - field.mo_energy[spaces["v"]])

t1, t2, energy = xp.zeros_like(gaps), xp.zeros_like(v["oovv"]), 1.0
with to.Program(update, t1, t2, v, gaps, constants=(2, 3)) as program:
    print(str(program.explain()).partition("  steps:")[0])
    for _ in range(200):
        former, (t1, t2, energy) = float(energy), program.execute(t1, t2)
        if abs(float(energy) - former) < 1e-12:
            break
    ours = min(timeit.repeat(lambda: float(program.execute(t1, t2)[2]), number=1, repeat=20))

solver = cc.CCSD(field).run(conv_tol=1e-11, conv_tol_normt=1e-9)
eris = solver.ao2mo()
theirs = min(timeit.repeat(lambda: solver.update_amps(solver.t1, solver.t2, eris), number=1, repeat=20))
print(f"tensorops: correlation energy {float(energy):.10f}, {ours * 1e3:.2f} ms an iteration")
print(f"PySCF:     correlation energy {solver.e_corr:.10f}, {theirs * 1e3:.2f} ms for update_amps")
assert abs(float(energy) - solver.e_corr) < 1e-8
print("The results agree.")
