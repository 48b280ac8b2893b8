"""The cases of `python -m bench compiled`: `to.compile` beside `jax.jit` and eager libraries, in float64."""

import os
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import tensorops as to
from bench import devices, suites
from bench.compiled import coupled_cluster, spectral_element
from bench.programs import common, processes

ROUNDS, SECONDS_IN_A_TURN, TOLERANCE = 5, 0.05, 1e-11


class Case(NamedTuple):
    function: Callable
    problem: Callable
    sizes: dict[str, tuple[int, int]]
    """For each device on which the case runs."""
    memory_limit: str | None = None
    """No peer can run such a case, so it is checked against another slicing."""


_ccsd, _mesh = coupled_cluster.random_problem, spectral_element.random_problem
CASES = {
    "factorised-small": Case(coupled_cluster.factorised, _ccsd, {"cuda": (10, 60), "cpu": (8, 40)}),
    "expanded-small": Case(coupled_cluster.expanded, _ccsd, {"cuda": (10, 60), "cpu": (8, 40)}),
    "factorised-large": Case(coupled_cluster.factorised, _ccsd, {"cuda": (20, 150)}),
    "expanded-large": Case(coupled_cluster.expanded, _ccsd, {"cuda": (20, 150)}),
    "triples": Case(coupled_cluster.triples, _ccsd, {"cuda": (10, 70), "cpu": (6, 24)}),
    "triples-sliced": Case(coupled_cluster.triples, _ccsd, {"cuda": (20, 150)}, "8GiB"),
    "spectral-element": Case(spectral_element.helmholtz, _mesh, {"cuda": (32768, 8), "cpu": (1024, 8)}),
}


def chosen(arguments: Namespace) -> list[str]:
    return [
        name for name, case in CASES.items() if arguments.device in case.sizes and suites.matches(name, arguments.only)
    ]


def run(arguments: Namespace) -> list[dict]:
    device, names, rows = arguments.device, chosen(arguments), []
    print(f"\ncompiled functions on {device}", flush=True)
    first_results = processes.run_each(prepare_first_call, [{"name": name, "device": device} for name in names])
    for name, first in zip(names, first_results, strict=True):
        row = _measure(CASES[name], device, arguments.autotune) | {"name": name, "first result": first}
        verdict = f"{'WRONG, ' * row['wrong']}error {row['error']:.0e}"
        print(
            f"{name} {CASES[name].sizes[device]}: first result in {first:.2f} s, {row.pop('report')}  ({verdict})",
            flush=True,
        )
        rows.append(row)
    return rows


def prepare_first_call(name: str, device: str) -> Callable[[], float]:
    """The call meets an empty cache folder, in a process that has only made the arrays."""
    case, synchronize = CASES[name], common.synchronizer(device)
    arrays = case.problem(devices.arrays_for(device), *case.sizes[device])
    if case.function is coupled_cluster.expanded:
        case.function(lambda *_: 0.0, dict.fromkeys(arrays, 1.0))  # This derives the terms, which is not our work.
    return lambda: common.timed(synchronize, _ours(case), arrays)[1]


def _ours(case: Case, **options: Any) -> Callable:
    return to.compile(partial(case.function, to.einsum), **{"memory_limit": case.memory_limit} | options)


def _peers(case: Case, device: str, arrays: dict) -> dict[str, Callable]:
    """Each takes no argument. The eager ones keep their paths."""
    if device == "cpu":
        paths = cache(lambda spelled, *shapes: _numpy_path(spelled, shapes))

        def einsum(spelled: str, *operands: Any) -> Any:
            return np.einsum(spelled, *operands, optimize=paths(spelled, *[x.shape for x in operands]))

        return {"numpy": partial(case.function, einsum, arrays)}
    peers = {"opt_einsum": partial(case.function, common.contender("opt_einsum", device).einsum, arrays)}
    if find_spec("jax"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        jax.config.update("jax_enable_x64", True)
        jitted = jax.jit(partial(case.function, partial(jax.numpy.einsum, optimize="optimal")))
        shared = {name: jax.dlpack.from_dlpack(array) for name, array in arrays.items()}
        peers["jax.jit"] = lambda: jax.block_until_ready(jitted(shared))
    return peers


def _numpy_path(spelled: str, shapes: tuple[tuple[int, ...], ...]) -> list:
    operands = [np.broadcast_to(0.0, shape) for shape in shapes]
    return np.einsum_path(spelled, *operands, optimize=("optimal", common.NO_SIZE_CAP))[0]


def _measure(case: Case, device: str, autotunes: list[str]) -> dict:
    synchronize, arrays = common.synchronizer(device), case.problem(devices.arrays_for(device), *case.sizes[device])
    ours, errors = partial(_ours(case), arrays), []
    if case.memory_limit:
        expected, _ = _ours(case, memory_limit="20GiB")(arrays), ours()
        result, seconds = common.timed(synchronize, ours)
        error = common.relative_error(result[0], expected[0])
        return {"report": f"a call in {seconds:.2f} s", "seconds": seconds, **common.verdict([error], TOLERANCE)}
    peers = _peers(case, device, arrays)
    expected, seconds = [common.on_host(x) for x in next(iter(peers.values()))()], {}

    def measure(title: str, contender: Callable) -> None:
        contenders = {**peers, "tensorops": contender}
        for one in contenders.values():
            errors.extend(map(common.relative_error, one(), expected))
        turns = [{name: _seconds(one, synchronize) for name, one in contenders.items()} for _ in range(ROUNDS)]
        seconds[title] = {name: min(turn[name] for turn in turns) for name in reversed(contenders)}

    measure("default", ours)
    for autotune in autotunes:
        measure(autotune, partial(_ours(case, autotune=autotune), arrays))
    with to.Program(partial(case.function, to.einsum), arrays, autotune="incremental") as program:
        flops = program.explain().flops
    speed = {title: common.speed(each) for title, each in seconds.items()}
    report = f"{flops:.3g} flops{common.table(seconds, 'ms')}"
    return {"report": report, "flops": flops, "seconds": seconds, "speed": speed, **common.verdict(errors, TOLERANCE)}


def _seconds(call: Callable, synchronize: Callable) -> float:
    """The best time of a call that is waited for, as a solver's is."""
    times = [common.timed(synchronize, call)[1]]
    while sum(times) < SECONDS_IN_A_TURN:
        times.append(common.timed(synchronize, call)[1])
    return min(times)
