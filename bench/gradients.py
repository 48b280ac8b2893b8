"""Forward plus backward through autograd, beside torch.einsum, which takes its path from opt_einsum."""

import importlib
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import partial
from types import ModuleType

import numpy as np
import torch

import tensorops as to
from bench import suites
from bench.compare import TOLERANCES
from bench.suites import Case

NETWORKS = [
    Case("net-dmrg", "awc,wvus,bvd,asb->cud", dict.fromkeys("abcd", 1024) | {"w": 5, "v": 5, "u": 4, "s": 4}),
    Case("net-transform", "pqrs,pi,qj,rk,sl->ijkl", dict.fromkeys("pqrsijkl", 72)),
    Case("net-ring", "aib,bjc,ckd,dle,ema->ijklm", dict.fromkeys("abcde", 12) | dict.fromkeys("ijklm", 30)),
    Case("net-tiny", "ab,bc,cd,de,ef,fg,gh,ha->", dict.fromkeys("abcdefgh", 16)),
]
_MOST_AXES_FOR_TORCH = 25


def run(arguments: Namespace) -> list[dict]:
    machine = importlib.import_module("bench.gpu" if arguments.device == "cuda" else "bench.cpu")
    networks = [case for case in NETWORKS if any(fnmatch(case.name, pattern) for pattern in arguments.only)]
    deadline, rows = time.monotonic() + arguments.time_limit, []
    for dtype in arguments.dtype:
        for title, cases in [("irregular", suites.load("irregular", arguments.only)), ("networks", networks)]:
            if not cases:
                continue
            print(f"\n{title}, {dtype}, forward plus backward on {machine.environment()['device']}: milliseconds")
            ratios = []
            for full in cases:
                if time.monotonic() > deadline:
                    print(f"stopped at the time limit, after {len(ratios)} of {len(cases)} cases")
                    break
                case = full.shrunk(arguments.shrink // np.dtype(dtype).itemsize) if arguments.shrink else full
                rows.append(row := _run_case(machine, case, dtype, arguments))
                ratios.append(row["seconds"]["torch"] / row["seconds"]["tensorops"])
                _print_row(row)
            if ratios:
                mean = statistics.geometric_mean(ratios)
                print(f"=> speed over torch.einsum {mean:.2f}x over {len(ratios)} cases, worst {min(ratios):.2f}x")
    return rows


def _run_case(machine: ModuleType, case: Case, dtype: str, arguments: Namespace) -> dict:
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=getattr(torch, dtype), device=arguments.device) for shape in case.shapes]
    ours = partial(to.einsum, autotune=arguments.autotune[0], engine=arguments.engine)
    for_torch = case.fused() if len(case.terms[0]) > _MOST_AXES_FOR_TORCH else case
    calls = {
        "tensorops": _both_passes(ours, case, tensors),
        "torch": _both_passes(torch.einsum, for_torch, tensors),
        "forward": partial(ours, case.expr, *tensors[:-1]),
    }
    wide = [x.to(torch.complex128 if x.is_complex() else torch.float64) for x in tensors]
    error = max(map(_error, calls["tensorops"](), _both_passes(torch.einsum, for_torch, wide)()))
    samples = [{name: machine.seconds(call) for name, call in calls.items()} for _ in range(machine.ROUNDS)]
    seconds = {name: min(sample[name] for sample in samples) for name in calls}
    to.clear_cache()
    return {"name": case.name, "dtype": dtype, "seconds": seconds, "error": error, "wrong": error > TOLERANCES[dtype]}


def _both_passes(einsum: Callable, case: Case, tensors: Sequence[torch.Tensor]) -> Callable:
    """The last tensor is the gradient of the result. The call returns the result and each operand's gradient."""
    *operands, gradient = (x.view(shape) for x, shape in zip(tensors, case.shapes, strict=True))
    leaves = [x.detach().requires_grad_() for x in operands]

    def call() -> list[torch.Tensor]:
        result = einsum(case.expr, *leaves)
        return [result, *torch.autograd.grad(result, leaves, gradient)]

    return call


def _error(result: torch.Tensor, expected: torch.Tensor) -> float:
    result, expected = result.detach().reshape(-1), expected.detach().reshape(-1)
    return float((torch.linalg.vector_norm(result - expected) / torch.linalg.vector_norm(expected)).nan_to_num(np.inf))


def _print_row(row: dict) -> None:
    ours, theirs, forward = row["seconds"].values()
    print(
        f"{row['name']:20}tensorops {ours * 1e3:8.3f}  torch {theirs * 1e3:8.3f}  | {theirs / ours:5.2f}x torch  "
        f"backward {ours / forward - 1:4.1f}x forward" + f"  WRONG ({row['error']:.1e})" * row["wrong"],
        flush=True,
    )
