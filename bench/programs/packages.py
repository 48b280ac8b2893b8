"""Other people's programs on the CPU, as they are and switched to tensorops. Needs quimb and pyscf."""

import gc
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np

import tensorops as to
from bench.programs import common

ROUNDS = 3
TOLERANCE = 1e-8
"""Most of the programs iterate until they converge, and rounding can move their last step."""
WATER = "O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692"

Program = Callable[[bool], Any]
"""Takes whether to use tensorops, and gives its answer: a number or several."""


def circuit_amplitude(qubits: int, depth: int) -> Program:
    import quimb.tensor as qtn

    circuit = qtn.circ_ansatz_1D_brickwork(qubits, depth, seed=0)
    return lambda ours: complex(
        circuit.amplitude("0" * qubits, optimize="greedy", backend="tensorops" if ours else None)
    )


def _on_quimb(work: Callable) -> Program:
    import quimb.tensor as qtn

    def program(ours: bool) -> Any:
        with qtn.contract_backend("tensorops") if ours else nullcontext():
            return work()

    return program


def dmrg_energy(sites: int, max_bond: int) -> Program:
    import quimb.tensor as qtn

    hamiltonian, guess = qtn.MPO_ham_heis(sites), qtn.MPS_rand_state(sites, 4, seed=0)

    def energy() -> float:
        solver = qtn.DMRG2(hamiltonian, bond_dims=[8, 16, max_bond], cutoffs=1e-10, p0=guess)
        solver.solve(tol=0, max_sweeps=4)
        return solver.energy

    return _on_quimb(energy)


def tebd_magnetisation(sites: int, duration: float) -> Program:
    import quimb
    import quimb.tensor as qtn

    def magnetisation() -> list:
        evolution = qtn.TEBD(qtn.MPS_neel_state(sites), qtn.ham_1d_heis(sites), progbar=False)
        evolution.split_opts["cutoff"] = 1e-12
        evolution.update_to(duration, dt=0.05, order=2)
        state = evolution.pt
        return [state.H @ state.gate(quimb.spin_operator("z"), site, contract=True) for site in range(sites)]

    return _on_quimb(magnetisation)


def pyscf_on_tensorops() -> AbstractContextManager[Any]:
    """The recipe of docs/pyscf.md."""
    from pyscf.lib import numpy_helper

    def contract(subscripts: str, a: Any, b: Any, alpha: Any = 1, beta: Any = 0, out: Any = None, **_: Any) -> Any:
        a, b = np.asarray(a), np.asarray(b)
        if out is not None:
            return to.contract(subscripts, a, b, alpha=alpha, beta=beta, out=out)
        dtype = np.result_type(a, b) if alpha == 1 else np.result_type(a, b, alpha)
        return to.contract(subscripts, a, b, alpha=alpha, dtype=dtype)[()]

    return patch.multiple(numpy_helper, contract=contract, EINSUM_BACKEND=None)


def _on_pyscf(work: Callable) -> Program:
    def program(ours: bool) -> Any:
        with pyscf_on_tensorops() if ours else nullcontext():
            return work()

    return program


def _water(basis: str, charge: int = 0) -> Any:
    """The mean field, which is unrestricted for the cation."""
    from pyscf import gto, scf

    return scf.HF(gto.M(atom=WATER, basis=basis, charge=charge, spin=charge, verbose=0)).run()


def ccsd_energy(basis: str, charge: int = 0) -> Program:
    """CCSD of water, or UCCSD of its cation. The mean field's energy is left out, as it would hide an error."""
    from pyscf import cc

    field = _water(basis, charge)
    return _on_pyscf(lambda: cc.CCSD(field).run().e_corr)


def eom_energies(basis: str) -> Program:
    from pyscf import cc

    ground_state = cc.CCSD(_water(basis)).run()
    return _on_pyscf(lambda: ground_state.eomee_ccsd_singlet(nroots=2)[0])


PROGRAMS = {
    "quimb-dmrg": partial(dmrg_energy, 20, 32),
    "quimb-tebd": partial(tebd_magnetisation, 16, 2.0),
    "quimb-12x8": partial(circuit_amplitude, 12, 8),
    "quimb-20x14": partial(circuit_amplitude, 20, 14),
    "pyscf-ccsd-dz": partial(ccsd_energy, "cc-pvdz"),
    "pyscf-ccsd-tz": partial(ccsd_energy, "cc-pvtz"),
    "pyscf-uccsd": partial(ccsd_energy, "cc-pvdz", charge=1),
    "pyscf-eom": partial(eom_energies, "cc-pvdz"),
}
"""Each name starts with the package that it needs."""


def run(name: str) -> list[dict]:
    program = PROGRAMS[name]()
    expected = program(False)  # The program's own caches and compilers are no part of the comparison.
    samples, errors = {"first run": [], "later run": [], "unchanged": []}, []
    for _ in range(ROUNDS):
        to.clear_cache()
        for title, times in samples.items():
            gc.collect()  # A full collection takes half as long as some runs, and would fall on any one of them.
            start = time.process_time()
            answer = program(title != "unchanged")
            times.append(time.process_time() - start)
            errors.append(common.relative_error(answer, expected))
    if not _calls_tensorops(program):
        raise RuntimeError(f"{name} never called tensorops")
    seconds = {title: min(times) for title, times in samples.items()}
    speed = {title: seconds["unchanged"] / seconds[title] for title in ("first run", "later run")}
    report = f"CPU time, {common.columns(seconds, 's')}  | {speed['first run']:.2f}x, {speed['later run']:.2f}x"
    return [{"report": report, "seconds": seconds, "speed": speed, **common.verdict(errors, TOLERANCE)}]


def _calls_tensorops(program: Program) -> bool:
    """A mock would miss the calls, because quimb keeps the functions of a back end once it has looked them up."""
    called, previous = False, sys.getprofile()

    def watch(frame: FrameType, *_: Any) -> None:
        nonlocal called
        if frame.f_globals.get("__name__", "").startswith("tensorops."):
            called = True
            sys.setprofile(previous)

    sys.setprofile(watch)
    try:
        program(True)
    finally:
        sys.setprofile(previous)
    return called
