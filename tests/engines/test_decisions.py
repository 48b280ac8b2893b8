"""Decisions are plain data, listing them builds nothing, and a copy of one is all that `build` needs."""

import dataclasses
import enum
import pickle
from contextlib import ExitStack, suppress
from unittest import mock

import numpy as np

import tensorops as to
from tensorops.base.layout import packed_layout
from tensorops.base.options import Options
from tensorops.engines.decision import Decision, DeclinedError, Request
from tensorops.engines.offers import build_decision, engine_module, engines_for
from tensorops.problem.problem import Problem, make_problem
from tensorops.runtime.device import get_device
from tensorops.scalar.formula import Factor, Product
from tensorops.tuning.planner import Planner
from tests.support.fake_cuda import on_fake_cuda

# The expression, its extents, and the operands' types.
CASES = [
    ("ik,kj->ij", {"i": 3001, "j": 2903, "k": 2051}, ["float32"] * 2),
    ("ik,kj->ij", {"i": 651, "j": 471, "k": 333}, ["float16"] * 2),
    ("ik,kj->ij", {"i": 512, "j": 512, "k": 512}, ["float64"] * 2),
    ("ik,kj->ij", {"i": 512, "j": 512, "k": 512}, ["float64", "float32"]),
    ("ik,kj->ij", {"i": 512, "j": 512, "k": 512}, ["int32"] * 2),
    ("ik,jk->ij", {"i": 64, "j": 64, "k": 2**18}, ["complex64"] * 2),
    ("ij->ji", {"i": 2048, "j": 2048}, ["float32"]),
    ("ij->i", {"i": 2048, "j": 2048}, ["float32"]),
    ("ij,jk,kl->il", dict.fromkeys("ijkl", 16), ["float64"] * 3),
]


def product_problem(expression, extents, types, device):
    *terms, output = expression.replace("->", ",").split(",")
    dtype = np.result_type(*types)
    tensors = [
        (term, packed_layout(tuple(map(extents.get, term)), np.dtype(stored), device))
        for term, stored in zip((*terms, output), (*types, dtype), strict=True)
    ]
    return make_problem(extents, tensors[:-1], tensors[-1], Product(tuple(map(Factor, range(len(terms))))).node, dtype)


def is_plain(value):
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, Problem):
        return value.__dataclass_params__.frozen and all(map(is_plain, vars(value).values()))
    return value is None or isinstance(value, bool | int | float | str | enum.Enum | np.dtype)


def check_decisions(device, builders):
    """Return the engine and family of every decision. Listing must call none of the `builders`."""
    request, families = Request(get_device(device), Options(), 2**33), set()
    with_planner = dataclasses.replace(
        request, plan_helper=lambda helper, *_: Planner(request, False).choose({helper: 1}, {})[helper].executable
    )
    for case in CASES:
        problem, decisions = product_problem(*case, device), []
        with ExitStack() as patches:
            for builder in builders:
                patches.enter_context(mock.patch(builder, side_effect=AssertionError(f"listing called {builder}")))
            for engine in engines_for(request):
                with suppress(DeclinedError):
                    decisions += engine_module(engine).candidates(problem, request)
        assert len({(decision.engine, decision.name) for decision in decisions}) == len(decisions) > 0
        for decision in decisions:
            assert isinstance(decision, Decision)
            assert is_plain(decision), decision
            assert {pickle.loads(pickle.dumps(decision))} == {decision}
        for decision in {(one.engine, one.family): one for one in reversed(decisions)}.values():
            families.add(f"{decision.engine} {decision.family}")
            executable = build_decision(problem, pickle.loads(pickle.dumps(decision)), with_planner)
            assert executable.workspace_bytes <= request.workspace_limit
    return families


def test_on_the_cpu():
    families = check_decisions("cpu", ["tensorops.engines.cpu.Tiled"])
    assert families == {"cpu matmul", "cpu einsum", "cpu ufuncs"}


@on_fake_cuda
def test_on_an_h100():
    builders = ["cutensor.build_plan", "gemm.cublaslt.CublasMatmul", "kernels._load", "kernels.source.preamble"]
    assert check_decisions("cuda:0", [f"tensorops.engines.{name}" for name in builders]) == {
        *(f"cutensor {family}" for family in ("contraction", "packed contraction", "contraction_trinary")),
        *(f"cutensor {family}" for family in ("permutation", "reduction")),
        *(f"gemm {family}" for family in ("matmul", "packed matmul", "padded", "split into float16")),
        *(f"kernels {family}" for family in ("direct", "crossed", "tiled", "warpgroup", "blocked")),
    }


@on_fake_cuda
def test_a_float16_network_without_workspace_stays_on_tensor_cores():
    squares = [to.TensorSpec((4096, 4096), "float16", device="cuda:0")] * 3
    for engine in ["gemm", "cutensor", None]:
        with to.Contraction("ij,jk,kl->il", *squares, autotune="none", engine=engine, workspace="min") as operation:
            assert "(direct" not in str(operation.explain())
