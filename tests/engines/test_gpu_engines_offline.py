"""What can be checked of the GPU engines without a GPU: their sources compile, and their choices are sound."""

import operator
import os
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tensorops as to
from tensorops.base.layout import packed_layout
from tensorops.base.options import Options
from tensorops.problem.problem import make_problem
from tensorops.scalar.formula import Factor, Product
from tensorops.scalar.operators import Binary
from tensorops.scalar.tracing import UFUNCS, applied
from tests.support import cases
from tests.support.oracle import ALL_TYPES, BINARY, INEXACT
from tests.support.schedules import schedule_of

pytest.importorskip("cuda.bindings.nvrtc")
pytest.importorskip("nvmath.bindings.cutensor")

from tensorops.engines.cutensor.lowering import Kind, lower
from tensorops.engines.decision import DeclinedError
from tensorops.engines.gemm.matrices import gemm_layouts
from tensorops.engines.kernels import blocked, boxes, compiler, direct, direct_search, tiled, tiled_search
from tensorops.engines.kernels.compiler import compile_source
from tensorops.engines.kernels.totals import with_kernel_totals
from tensorops.problem.pairing import pairing_of
from tensorops.runtime.device import Chip

HOPPER = Chip.describe(
    {
        "ClockRate": 1_980_000,
        "MultiProcessorCount": 132,
        "SingleToDoublePrecisionPerfRatio": 2,
        "MemoryClockRate": 3_201_000,
        "GlobalMemoryBusWidth": 6016,
        "MaxSharedMemoryPerMultiprocessor": 233_472,
    },
    architecture=90,
)
SQUARE, HALF = np.ones((8, 8)), np.ones((8, 8), "float16")


def problem_of(operation):
    (step,) = schedule_of(operation).steps
    return step.problem


def source_of(operation):
    problem = with_kernel_totals(problem_of(operation))
    return direct.generate(problem, direct_search.search(problem, HOPPER, 2**30)[0][1]).source


def assert_compiles(operation, architecture=90):
    assert compile_source(source_of(operation), architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "complex64"])
@pytest.mark.parametrize("name", to.UnaryOperator)
def test_every_unary_operator_compiles_wherever_it_is_defined(name, dtype):
    spec = to.TensorSpec((5, 7), dtype)
    if ("c" not in name.kinds and dtype == "complex64") or (name in ("neg", "sign") and dtype == "bool"):
        with pytest.raises(TypeError, match="not defined"):
            to.Permutation("ij->ji", spec, op_a=name)
    else:
        assert_compiles(to.Permutation("ij->ji", spec, op_a=name))


@pytest.mark.parametrize("dtype", ALL_TYPES, ids=str)
def test_reductions_and_casts_compile(dtype):
    for name in BINARY:
        assert_compiles(to.Reduction("ijk->j", to.TensorSpec((2**20, 3, 2**14), dtype), op=name))
    rng = np.random.default_rng(0)
    odd = cases.view(rng, (4, 500), dtype, "misaligned"), cases.view(rng, (500, 3), "int8", "reversed")
    assert_compiles(to.Contraction("ij,jk", *odd), architecture=75)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float64", "complex64"])
def test_every_traced_operator_compiles_wherever_it_is_defined(dtype):
    def all_of_them(x, y):
        results = []
        for row in {*UFUNCS.values(), *to.BinaryOperator}:
            arguments = (x, y) if isinstance(row, Binary) else (x,)
            with suppress(TypeError):
                row.checked_signature([np.dtype(dtype)] * len(arguments))
                results.append(applied(row, *arguments))
        assert len(results) > 40
        return sum(results)

    assert_compiles(to.Map("i,i", all_of_them, *[to.TensorSpec(3, dtype)] * 2), architecture=75)


@pytest.mark.parametrize("name", [*to.Reducer, "logaddexp", np.hypot], ids=str)
def test_the_further_reductions_compile(name):
    spec, index = to.TensorSpec((2**20, 3, 2**14), "float16"), to.Coordinate(2**14)
    assert_compiles(to.Map("ijk,k->j", lambda x, k, s: x * s + k, spec, index, 0.5, reduce=name))


@pytest.mark.parametrize(
    ("semiring", "dtype"), [("max_plus", "float32"), ("log", "float16"), ("boolean", "int8"), ("saturating", "int64")]
)
def test_the_blocked_kernel_compiles_and_no_engine_for_plain_sums_takes_a_semiring(semiring, dtype):
    spec = to.TensorSpec((1001, 1001), dtype)
    problem = with_kernel_totals(problem_of(to.Contraction("ik,kj", spec, spec, semiring=semiring)))
    blocking = min(blocked.blockings(problem), key=lambda blocking: blocking.seconds(HOPPER))
    assert compile_source(blocked.generate(blocking).source, 90).startswith(b"\x7fELF")
    assert blocking.seconds(HOPPER) < direct_search.search(problem, HOPPER, 2**30)[0][0]
    assert pairing_of(problem) is None or problem.dtype == bool
    with pytest.raises(DeclinedError):
        lower(problem, Options())


def test_a_function_reaches_the_source_as_numbers_only():
    def evil(evil_argument):
        return evil_argument + 1.5

    assert "evil" not in source_of(to.Map(evil, SQUARE, ["evil", 0], ["evil", 0]))


def skinny(dtype):
    specs = to.TensorSpec((50, 33, 40, 48), dtype), to.TensorSpec((24, 33), dtype)
    return problem_of(to.Contraction("akbc,jk->cjba", *specs))


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", INEXACT, ids=str)
def test_the_tiled_kernel_compiles(dtype, architecture):
    problem, method = skinny(dtype), "SPLIT" if dtype in ("float32", "complex64") else "NATIVE"
    best = tiled_search.search(problem, pairing_of(problem), method, HOPPER, 2**30)[0]
    assert compile_source(tiled.generate(best.layout, 132, best.resident).source, architecture).startswith(b"\x7fELF")


def test_a_tiling_is_rebuilt_from_its_name_only_if_the_problem_can_have_it():
    problem = skinny("float64")
    search = partial(tiled_search.search, problem, pairing_of(problem), "NATIVE", HOPPER, 2**30)
    for estimate in search()[:5]:
        assert [found.layout.tiling for found in search(estimate.layout.tiling.name)] == [estimate.layout.tiling]
    for block in ["999x1x1x1x8", "8x8", "0x24x1x8x8", "48x24x40x50x33"]:
        assert search(f"tiled {block}, rows from 0, 2x2 warps, 2 stages") == []
    assert search("tiled 1x24x1x8x8, rows from 0, 6x6 warps, 2 stages") == []
    assert search("tiled 1x24x1x8x8, rows from 0, 1x1 warps, 2 stages, 999 splits") == []


def test_the_search_for_tilings_copes_with_many_modes():
    state, gate = to.TensorSpec((2,) * 24, "complex64"), to.TensorSpec((2,) * 8, "complex64")
    problem = problem_of(to.Contraction(state, range(24), gate, range(20, 28), [*range(19, -1, -1), *range(24, 28)]))
    with mock.patch.object(boxes, "waste", side_effect=boxes.waste) as weighed:
        assert tiled_search.search(problem, pairing_of(problem), "SPLIT", HOPPER, 2**30)
    assert weighed.call_count < 5000


def test_strict_precision_keeps_half_types_off_the_tensor_cores():
    assert problem_of(to.Contraction("ij,jk", HALF, HALF, precision="strict")).dtype == np.float32


def test_binaries_are_cached_on_disk_and_a_damaged_one_is_compiled_again(monkeypatch):
    source = source_of(to.Permutation("ij->ji", SQUARE))
    binary = compiler.binary_for(source, 90)
    (entry,) = Path(os.environ["TENSOROPS_CACHE_DIR"]).glob("kernels/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compiler.binary_for(source, 90) == binary
    monkeypatch.delattr(compiler, "compile_source")
    assert compiler.binary_for(source, 90) == binary


@pytest.mark.parametrize(("expr", "copies"), [("li,klj->kji", 0), ("lik,jkl->ji", 1), ("njmi,mknl->lkji", 2)])
def test_the_gemm_engine_packs_no_more_than_it_must(expr, copies):
    problem = problem_of(
        to.Contraction(expr, *(to.TensorSpec((8,) * len(t), "float64") for t in expr.split("->")[0].split(",")))
    )
    assert (
        min(sum(map(operator.ne, layouts, problem.tensors)) for layouts in gemm_layouts(problem, problem.dtype))
        == copies
    )


def test_labels_never_reach_the_source():
    spec = to.TensorSpec((4, 5), "int32")
    assert source_of(to.Permutation(spec, ["*/ evil", "λ"], ["λ", "*/ evil"])) == source_of(
        to.Permutation("ij->ji", spec)
    )


@pytest.mark.parametrize(("expr", "taken"), [("ab,bc,cd->ad", True), ("ac,ac,a->c", False), ("ab,a,bc->ac", False)])
def test_cutensor_takes_three_factors_only_where_a_graph_can_capture_them(expr, taken):
    *terms, output = expr.replace("->", ",").split(",")
    tensors = [(term, packed_layout((8,) * len(term), SQUARE.dtype, "cpu")) for term in (*terms, output)]
    formula = Product(tuple(map(Factor, range(3)))).node
    problem = make_problem(dict.fromkeys("abcd", 8), tensors[:3], tensors[3], formula, SQUARE.dtype)
    with nullcontext() if taken else pytest.raises(DeclinedError, match="cannot be captured"):
        assert lower(problem, Options()).kind is Kind.TRINARY_CONTRACTION


def test_equivalent_problems_have_one_canonical_form():
    plain = problem_of(to.Contraction("mk,kn->mn", np.ones((6, 20)), np.ones((20, 7))))
    split = problem_of(to.Contraction("abxcd,cdn->xabn", np.ones((2, 3, 1, 4, 5)), np.ones((4, 5, 7))))
    assert (plain, plain.extents, plain.kept) == (split, (6, 7, 20), 2)
    assert problem_of(to.Reduction("ii->", np.ones((5, 5)))).inputs[0].strides == (6 * 8,)


@pytest.mark.parametrize(
    ("make", "outcome"),
    [
        (lambda: to.Contraction("ij,jk", SQUARE, SQUARE), Kind.CONTRACTION),
        (lambda: to.Contraction("ij->ji", SQUARE, dtype="float32"), Kind.PERMUTATION),
        (lambda: to.Reduction("ii->", SQUARE, op="max"), Kind.REDUCTION),
        (lambda: to.Reduction("ij->", SQUARE, op="min", op_a="soft_sign"), "no operator but conj"),
        (lambda: to.ElementwiseBinary("ij,j", SQUARE, SQUARE[0]), Kind.BINARY),
        (lambda: to.ElementwiseTrinary("ij,ji,j->ij", SQUARE, SQUARE, SQUARE[0], nest="right"), Kind.TRINARY),
        (lambda: to.Contraction("ij,jk", SQUARE[::-1], SQUARE), "operand 0 has a negative stride"),
        (lambda: to.Contraction("ij,jk", SQUARE, HALF), "operand 1 is float16 where the arithmetic is float64"),
        (lambda: to.Reduction("ij->i", HALF), "partial results of a reduction in float16"),
        (lambda: to.Permutation("ij", SQUARE, op_a="sigmoid"), "rounds small results to zero"),
        (lambda: to.Permutation("ij", SQUARE + 0j, op_a="exp"), "no complex exp"),
        (lambda: to.ElementwiseBinary("ij,ij", SQUARE, SQUARE, op_ac="sub"), "it has no sub"),
        (lambda: to.Reduction("ij->i", SQUARE, op="logaddexp"), "it has no logaddexp"),
        (lambda: to.Permutation("ij", SQUARE, op_a=lambda x: x + 1), "it has no traced functions"),
        (lambda: to.Contraction("ij,jk", SQUARE, SQUARE, semiring="max_times"), "it has no semirings"),
    ],
    ids=range(15),
)
def test_what_cutensor_takes_and_declines(make, outcome):
    if isinstance(outcome, Kind):
        assert lower(problem_of(make()), Options()).kind is outcome
    else:
        with pytest.raises(DeclinedError, match=outcome):
            lower(problem_of(make()), Options())
