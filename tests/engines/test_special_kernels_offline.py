"""The kernels for tropical integers, exact comparisons and zero scalars compile, which needs no GPU."""

import pytest

import tensorops as to
from tensorops.engines.kernels import batch, blocked, direct, direct_search
from tensorops.engines.zero_scalars import without_terms
from tensorops.scalar import formula as tree
from tests.engines.test_gpu_engines_offline import HOPPER, assert_compiles, compile_source, problem_of
from tests.support.oracle import INTEGERS


@pytest.mark.parametrize("semiring", ["max_plus", "min_plus"])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_tropical_products(semiring, dtype):
    specs = to.TensorSpec((9, 5), dtype), to.TensorSpec((5, 7), "uint8" if dtype.kind == "u" else "int8")
    assert_compiles(to.Contraction("ik,kj", *specs, semiring=semiring, dtype="uint8"))


def test_tropical_products_in_the_blocked_and_batch_kernels():
    large, small = (
        problem_of(to.Contraction("ik,kj", *[to.TensorSpec((n, n), "int8")] * 2, semiring="min_plus", dtype="int32"))
        for n in (1001, 4)
    )
    blockings = list(blocked.blockings(large))
    assert [blocking.name for blocking in blockings] == ["blocked 128x128", "blocked 64x64"]
    assert batch.turns_of(small)
    _, program, _ = batch.generate([batch.Member(small, [(0, 0), (1, 0), (2, 0)], 0)], 0, 90)
    for source in blocked.generate(blockings[0]).source, program.source:
        assert compile_source(source, 90).startswith(b"\x7fELF")


def test_exact_comparisons():
    specs = [to.TensorSpec(9, dtype) for dtype in ("uint64", "int64", "int8")]
    assert_compiles(to.ElementwiseTrinary("i,i,i", *specs, op_a="abs", op_ab="max", op_abc="le"))


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_what_a_zero_scalar_leaves_reads_nothing_of_its_term(dtype):
    spec = to.TensorSpec((8, 8), dtype)
    product = problem_of(to.Contraction("ij,jk", spec, spec))
    assert without_terms(product, [1]) is None
    binary = problem_of(to.ElementwiseBinary("ji,ij->ij", spec, spec))
    for rest, read in (without_terms(product, [0]), []), (without_terms(binary, [1]), [0]):
        assert (tree.loaded(rest.formula), rest.volume(rest.kept_modes), list(rest.reduced_modes)) == (read, 64, [])
        source = direct.generate(rest, direct_search.search(rest, HOPPER, 0)[0][1]).source
        assert compile_source(source, 90).startswith(b"\x7fELF")
