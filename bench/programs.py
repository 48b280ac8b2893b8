"""Other people's programs on the CPU, as they are and switched to tensorops. Needs quimb and pyscf."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import tensorops as to
from bench import suites

ROUNDS = 3
TOLERANCE = 1e-9
WATER = "O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692"

Program = Callable[[bool], complex]
"""Takes whether to use tensorops, and gives its answer."""


def circuit_amplitude(qubits: int, depth: int) -> Program:
    import quimb.tensor as qtn

    circuit = qtn.circ_ansatz_1D_brickwork(qubits, depth, seed=0)
    return lambda ours: complex(
        circuit.amplitude("0" * qubits, optimize="greedy", backend="tensorops" if ours else None)
    )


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


def ccsd_energy(basis: str) -> Program:
    from pyscf import cc, gto, scf

    field = scf.RHF(gto.M(atom=WATER, basis=basis, verbose=0)).run()

    def energy(ours: bool) -> float:
        with pyscf_on_tensorops() if ours else nullcontext():
            return cc.CCSD(field).run().e_tot

    return energy


PROGRAMS = {
    "quimb-12x8": partial(circuit_amplitude, 12, 8),
    "quimb-20x14": partial(circuit_amplitude, 20, 14),
    "pyscf-dz": partial(ccsd_energy, "cc-pvdz"),
    "pyscf-tz": partial(ccsd_energy, "cc-pvtz"),
}


def run(patterns: list[str]) -> list[dict]:
    print("\nwhole programs: seconds of CPU time")
    rows = []
    for name, build in PROGRAMS.items():
        if suites.matches(name, patterns):
            program = build()
            program(False)  # The program's own caches and compilers are no part of the comparison.
            to.clear_cache()
            answer, first = _timed(program, True)
            turns = [(_timed(program, False), _timed(program, True)) for _ in range(ROUNDS)]
            theirs, ours = (min(seconds for _, seconds in runs) for runs in zip(*turns, strict=True))
            error = abs(answer / turns[0][0][0] - 1)
            print(
                f"{name:14}unchanged {theirs:7.3f}  tensorops {ours:7.3f}, first run {first:7.3f}  | "
                f"{theirs / ours:4.2f}x, first run {theirs / first:4.2f}x  difference {error:.0e}",
                flush=True,
            )
            seconds = {"unchanged": theirs, "tensorops": ours, "first run": first}
            rows.append({"name": name, "seconds": seconds, "error": error, "wrong": not error < TOLERANCE})
    return rows


def _timed(program: Program, ours: bool) -> tuple[complex, float]:
    start = time.process_time()
    return program(ours), time.process_time() - start
