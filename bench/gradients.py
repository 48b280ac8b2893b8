"""Forward plus backward through autograd, beside PyTorch's own."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import ModuleType

import numpy as np
import torch

import tensorops as to
from bench import devices, suites, torch_networks
from bench.compare import TOLERANCES
from bench.suites import Case, Network

NETWORKS = ["ao2mo_4index", "dmrg_*", "mps_overlap_*", "peps_norm_*", "tt_linear_*", "rqc_20q_d24", "rqc_53q_d8"]
"""PyTorch cannot take the many axes of the larger circuits."""
_MOST_AXES_FOR_TORCH = 25
_TURNS_A_ROUND = 4
"""A short backward pass waits for autograd's thread to wake, which makes its time vary more than a kernel's."""


def run(arguments: Namespace) -> list[dict]:
    """The irregular suite, beside torch.einsum."""
    rows = []
    for dtype in arguments.dtype:
        cases = suites.load("irregular", arguments.only)
        if arguments.shrink:
            cases = [case.shrunk(arguments.shrink // np.dtype(dtype).itemsize) for case in cases]
        rows += _table(f"irregular, {dtype}", cases, partial(_run_case, dtype=dtype), arguments)
    return rows


def run_networks(arguments: Namespace) -> list[dict]:
    """Beside opt_einsum on PyTorch, with the known path."""
    networks = suites.load("networks", NETWORKS if arguments.only == ["*"] else arguments.only)
    return _table("networks", networks, _run_network, arguments)


def _table(title: str, problems: Iterable, run_one: Callable, arguments: Namespace) -> list[dict]:
    machine = devices.machine_for(arguments.device)
    print(f"\n{title}, forward plus backward on {machine.environment()['device']}: milliseconds")
    deadline, rows, ratios = time.monotonic() + arguments.time_limit, [], []
    for problem in problems:
        if time.monotonic() > deadline:
            print(f"stopped at the time limit, after {len(rows)} cases")
            break
        rows.append(row := {"name": problem.name, **run_one(problem, machine, arguments)})
        to.clear_cache()
        ours, theirs, forward = row["seconds"].values()
        ratios.append(theirs / ours)
        print(
            f"{problem.name:26}tensorops {ours * 1e3:8.3f}  torch {theirs * 1e3:8.3f}  | {ratios[-1]:5.2f}x torch  "
            f"backward {ours / forward - 1:4.1f}x forward" + f"  WRONG ({row['error']:.1e})" * row["wrong"],
            flush=True,
        )
    if ratios:
        print(
            f"=> speed over torch {statistics.geometric_mean(ratios):.2f}x over {len(rows)}, worst {min(ratios):.2f}x"
        )
    return rows


def _run_case(case: Case, machine: ModuleType, arguments: Namespace, dtype: str) -> dict:
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=getattr(torch, dtype), device=arguments.device) for shape in case.shapes]
    ours = partial(to.einsum, case.expr, autotune=arguments.autotune[0], engine=arguments.engine)
    fused = case.fused() if len(case.terms[0]) > _MOST_AXES_FOR_TORCH else case
    theirs = partial(torch.einsum, fused.expr)
    return _race(machine, ours, tensors, theirs, list(map(torch.Tensor.view, tensors, fused.shapes)), TOLERANCES[dtype])


def _run_network(network: Network, machine: ModuleType, arguments: Namespace) -> dict:
    operands = torch_networks.tensors(network, arguments.device)
    tensors = [*operands, operands[0].new_empty(network.shape_of(network.output)).normal_()]
    with to.Contraction(
        *network.interleaved(operands), autotune=arguments.autotune[0], engine=arguments.engine
    ) as ours:
        theirs = torch_networks.on_known_path(network)
        return _race(machine, ours.execute, tensors, theirs, tensors, torch_networks.tolerance(network))


def _race(
    machine: ModuleType, ours: Callable, tensors: list, theirs: Callable, their_tensors: list, tolerance: float
) -> dict:
    """The last tensor is the gradient of the result."""
    calls = {
        "tensorops": _both_passes(ours, tensors),
        "torch": _both_passes(theirs, their_tensors),
        "forward": partial(ours, *_leaves(tensors)),
    }
    wide = [x.to(torch.complex128 if x.is_complex() else torch.float64) for x in their_tensors]
    error = max(map(_error, calls["tensorops"](), _both_passes(theirs, wide)()))
    samples = [
        {name: machine.seconds(call) for name, call in calls.items()} for _ in range(_TURNS_A_ROUND * machine.ROUNDS)
    ]
    seconds = {name: min(sample[name] for sample in samples) for name in calls}
    return {"seconds": seconds, "error": error, "wrong": error > tolerance}


def _leaves(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.detach().requires_grad_() for x in tensors[:-1]]


def _both_passes(contract: Callable, tensors: Sequence[torch.Tensor]) -> Callable:
    leaves = _leaves(tensors)

    def call() -> list[torch.Tensor]:
        result = contract(*leaves)
        return [result, *torch.autograd.grad(result, leaves, tensors[-1])]

    return call


def _error(result: torch.Tensor, expected: torch.Tensor) -> float:
    result, expected = result.detach().reshape(-1), expected.detach().reshape(-1)
    return float((torch.linalg.vector_norm(result - expected) / torch.linalg.vector_norm(expected)).nan_to_num(np.inf))
