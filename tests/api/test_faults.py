"""Kinds of fault that users of einsum libraries report, on each device."""

import itertools

import numpy as np
import pytest

import tensorops as to
from tests.support import cases
from tests.support.candidates import each_candidate
from tests.support.oracle import BFLOAT16, BLAS_TYPES, assert_close, check_contraction, widened


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_calls_that_look_alike_do_not_share_a_plan_wrongly(backend, rng):
    kinds = ["packed", "transposed", "offset", "reversed", "broadcast"]
    for expr, dtype, kind, conj in itertools.product(
        ["ij,jk", "ji,jk"], ["int64", "float64", "complex64"], kinds, [[], [1]]
    ):
        a, b = cases.view(rng, (4, 4), dtype, kind), cases.view(rng, (4, 4), dtype, "packed")
        for alpha in (1, 2):
            result = to.contract(expr, backend.put(a), backend.put(b), conj=conj, alpha=alpha)
            check_contraction(backend.get(result), expr, [a, b], alpha=alpha, conj=conj)


def test_one_operation_takes_more_layouts_than_it_keeps(backend, rng, caplog):
    b = cases.values(rng, (6, 5), float)
    with (
        caplog.at_level("INFO", "tensorops"),
        to.Contraction("hij,jk", backend.put(np.ones((3, 4, 6))), backend.put(b)) as op,
    ):
        for _ in range(30):
            a = cases.view(rng, (3, 4, 6), float)
            check_contraction(backend.get(op.execute(backend.put(a), backend.put(b))), "hij,jk", [a, b])
        assert len(op._plans._by_signature) <= 8
    assert "planned again for other strides" in caplog.text


@pytest.mark.parametrize("extents", list(itertools.product([0, 1, 3], repeat=3)), ids=str)
def test_extents_of_zero_and_one(backend, rng, extents):
    i, j, k = extents
    a, b, c = (cases.values(rng, shape, float) for shape in [(i, j), (j, k), (i, k)])
    result = to.contract("ij,jk", backend.put(a), backend.put(b), beta=2, out=backend.put(c.copy()))
    check_contraction(backend.get(result), "ij,jk", [a, b], beta=2, c=c)
    assert_close(backend.get(to.reduce("ij->i", backend.put(a), op="mul")), a.prod(axis=1), float)
    check_contraction(backend.get(to.einsum("ij,jk,ik->k", *map(backend.put, (a, b, c)))), "ij,jk,ik->k", [a, b, c])


OVERLAPS = {
    "the first operand": lambda x: ("ij,jk", (x[:40], x[40:80]), x[:40]),
    "the last operand": lambda x: ("ij,jk", (x[:40], x[40:80]), x[40:80]),
    "shifted": lambda x: ("ij,jk", (x[:40], x[60:100]), x[1:41]),
    "reversed": lambda x: ("ij,ij->ij", (x[:40], x[60:100]), x[39::-1]),
    "its own transpose": lambda x: ("ij->ji", (x[:40],), x[:40]),
    "one element": lambda x: ("ij,ij", (x[:40], x[:40]), x[3, 3, ...]),
    "in a network": lambda x: ("ij,jk,kl", (x[:40], x[40:80], x[60:100]), x[60:100]),
}


@pytest.mark.parametrize("beta", [0, 2])
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_out_may_overlap_an_input(backend, rng, overlap, beta):
    memory = cases.values(rng, (100, 40), float)
    expr, operands, old = OVERLAPS[overlap](memory)
    for _ in each_candidate():
        _, placed, out = OVERLAPS[overlap](backend.put(memory.copy()))
        to.Contraction(expr, *placed, out=out).execute(*placed, beta=beta, out=out)
        check_contraction(backend.get(out), expr, operands, beta=beta, c=old)


@pytest.mark.parametrize("target", range(3))
def test_elementwise_in_place(backend, rng, target):
    operands = [cases.values(rng, (50, 50), float) for _ in range(3)]
    expected = np.tanh(operands[0].T) * operands[1] + np.exp(operands[2])
    for _ in each_candidate():
        placed = [backend.put(operand.copy()) for operand in operands]
        operation = to.ElementwiseTrinary("ji,ij,ij->ij", *placed, op_a="tanh", op_ab="mul", op_c="exp")
        operation.execute(*placed, out=placed[target])
        assert_close(backend.get(placed[target]), expected, float, scale=5 + np.abs(expected))


def test_a_strided_out_leaves_its_gaps_alone_and_its_nans_unread(backend, rng):
    a, b = cases.values(rng, (9, 7), "f"), cases.values(rng, (7, 8), "f")
    for _ in each_candidate():
        memory = backend.put(np.full((18, 17), np.nan, "f"))
        operands = backend.put(a), backend.put(b)
        to.Contraction("ij,jk", *operands).execute(*operands, c=memory[1::2, 1::2], out=memory[::2, 1::2])
        written = backend.get(memory)
        check_contraction(written[::2, 1::2], "ij,jk", [a, b])
        assert np.isnan(written).sum() == written.size - 9 * 8


def test_promotion_comes_before_any_arithmetic(backend):
    small, wide = backend.put(np.full(300, 100, np.int8)), backend.put(np.ones(2))
    assert backend.get(to.einsum("i,i,j->", small, small, wide, optimize=[(0, 1), (0, 1)])) == 6e6
    assert backend.get(to.einsum("i,j->", small, wide)) == 6e4
    flags = backend.put(np.ones(300, bool))
    assert backend.get(to.einsum("i,i,j->", flags, flags, wide, optimize=[(0, 1), (0, 1)])) == 600
    assert backend.get(to.reduce("i->", small, dtype="int64")) == 30_000


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BFLOAT16], ids=str)
@pytest.mark.parametrize("expr", ["k->", "ik->i", "ki->i", "k,k->", "ik,jk->ij", "ki,kj->ij", "ik,j->ij", "ik,k,j->ij"])
def test_half_types_accumulate_in_float32(backend, expr, dtype):
    # Partial sums pass 65504 before they cancel, and a half type would lose the ones long before.
    along_k = np.concatenate([np.full(100_000, 64), np.ones(100), np.full(100_000, -64), np.ones(28)]).astype(dtype)
    extents, terms = {"i": 8, "j": 8, "k": along_k.size}, expr.split("->")[0].split(",")
    first = np.broadcast_to(along_k[:, None] if terms[0] == "ki" else along_k, [extents[label] for label in terms[0]])
    operands = [first.copy(), *(np.ones([extents[label] for label in term], dtype) for term in terms[1:])]
    placed = [backend.put(operand) for operand in operands]
    for _ in each_candidate():
        operation = to.Contraction(expr, *placed)
        result = backend.get(operation.execute(*placed))
        assert result.dtype == dtype
        assert (result == 128).all(), operation.explain()


@pytest.mark.parametrize("dtype", BLAS_TYPES, ids=str)
@pytest.mark.parametrize("draw", ["normal", "positive", "wide"])
@pytest.mark.parametrize(
    ("expr", "shape"), [("ik,jk->ij", (16, 20_000)), ("ki,ki->i", (20_000, 16)), ("k,k->", (300_000,))]
)
def test_every_candidate_is_as_accurate_as_blas(backend, rng, expr, shape, draw, dtype):
    a, b = (cases.values(rng, shape, dtype) for _ in range(2))
    if draw == "positive":
        a, b = np.abs(a).astype(dtype), np.abs(b).astype(dtype)
    elif draw == "wide":
        a, b = ((x * 10 ** rng.uniform(-15, 15, shape)).astype(dtype) for x in (a, b))
    exact, scale = np.einsum(expr, widened(a), widened(b)), np.einsum(expr, np.abs(widened(a)), np.abs(widened(b)))
    a, b = backend.put(a), backend.put(b)
    by_blas = (a.T @ b).diagonal() if expr == "ki,ki->i" else a @ b.T

    def error(result):
        return np.max(np.abs(backend.get(result) - exact) / scale)

    allowed = max(2 * error(by_blas), 4 * np.finfo(dtype).eps)
    for _ in each_candidate():
        operation = to.Contraction(expr, a, b)
        assert error(operation.execute(a, b)) <= allowed, operation.explain()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_infinities_and_nans_reach_just_the_elements_they_should(backend, rng, dtype):
    a, b = cases.values(rng, (40, 50), dtype), cases.values(rng, (50, 60), dtype)
    a[3, 7], a[20, 49], b[9, 11], b[7, 30] = np.inf, np.nan, -np.inf, 0
    for _ in each_candidate():
        operands = backend.put(a), backend.put(b)
        check_contraction(backend.get(to.Contraction("ij,jk", *operands).execute(*operands)), "ij,jk", [a, b])


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_batches_over_65535(backend, rng, dtype):
    a, b = cases.values(rng, (70_001, 2, 3), dtype), cases.values(rng, (70_001, 3, 2), dtype)
    expected = np.einsum("bij,bjk->bik", widened(a), widened(b))
    scale = np.einsum("bij,bjk->bik", *(np.abs(x).astype(float) for x in (a, b)))
    a, b = backend.put(a), backend.put(b)
    for _ in each_candidate():
        assert_close(backend.get(to.Contraction("bij,bjk->bik", a, b).execute(a, b)), expected, dtype, scale)


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_offsets_over_2_to_the_31(backend, rng, dtype):
    rows = backend.xp.empty(2**32 + 64, dtype)[: 2**32 + 2].reshape(2, -1)[:, -8:]  # Only its ends are touched.
    a, b = cases.values(rng, (2, 8), dtype), cases.values(rng, (8, 8), dtype)
    for _ in each_candidate():
        to.Permutation("ij", rows).execute(backend.put(a), out=rows)
        result = to.Contraction("ij,jk", rows, backend.put(b)).execute(rows, backend.put(b))
        check_contraction(backend.get(result), "ij,jk", [a, b])


def test_a_sum_of_more_than_2_to_the_31_terms(backend):
    ones = backend.put(np.broadcast_to(np.ones(46_349, np.uint32), (46_351, 46_349)))
    assert backend.get(to.einsum("ij->", ones)) == 46_351 * 46_349


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cutensor", "kernels"])
def test_a_result_of_more_than_2_to_the_31_elements(engine):
    import cupy

    a, b = (cupy.asarray((np.arange(n) % 31).astype(np.float16)) for n in (46_400, 46_500))
    outer = to.einsum("i,j->ij", a, b, engine=engine)
    for row in (0, 23_456, 46_399):
        np.testing.assert_array_equal(outer[row].get(), a.get()[row] * b.get())
    largest = to.reduce("ij->i", outer, op="max")
    np.testing.assert_array_equal(largest.get(), a.get() * 30)


def test_c_is_converted_rightly_when_threads_share_a_reduction(backend):
    operands = backend.put(np.zeros((500_000, 4), "float16")), backend.put(np.full(4, 7, "float16"))
    for _ in each_candidate():
        out = backend.put(np.ones(4, "float16"))
        to.Contraction("ij,j->j", *operands).execute(*operands, beta=1, out=out)
        assert backend.get(out).tolist() == [1] * 4


@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32", "float64", "complex64"])
@pytest.mark.parametrize("width", [4, 8])
def test_negation_between_strided_views(backend, dtype, width):
    a, out = np.arange(40 * width).astype(dtype).reshape(40, width)[:, :2], np.zeros((40, 3), dtype)[:, :2]
    result = to.permute("ij", backend.put(a), op_a="neg", out=backend.put(out))
    np.testing.assert_array_equal(backend.get(result), 0 - a)


def test_a_sliding_window_whose_tiles_start_at_the_same_address(backend, rng):
    signal, b = cases.values(rng, 4096 * 60, "float16"), cases.values(rng, (16, 256), "float16")
    a = np.ndarray((50, 500, 16), signal.dtype, signal, 0, (8192, 32, 2))
    expected, scale = (
        np.einsum("jik,kn->nji", f(a.astype(float)), f(b.astype(float)), optimize=True) for f in (np.asarray, np.abs)
    )
    result = to.Contraction("jik,kn->nji", backend.put(a), backend.put(b)).execute(backend.put(a), backend.put(b))
    assert_close(backend.get(result), expected, "float16", scale)
