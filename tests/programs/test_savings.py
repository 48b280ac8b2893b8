"""The work and the memory that compiling saves, as `explain` counts them."""

import re
import tracemalloc
from functools import partial

import numpy as np
import pytest

import tensorops as to
from bench.compiled import coupled_cluster
from tensorops.compiler.schedule import Storage
from tests.support.call_counts import python_calls

N = 160
PRODUCT = 2 * N**3


def explained(backend, function, count, constants=(), **options):
    """Check the function on square matrices."""
    arrays = list(np.random.default_rng(0).standard_normal((count, N, N)) / np.sqrt(N))
    given = list(map(backend.put, arrays))
    with to.Program(function, *given, constants=constants, **options) as op:
        result = op.execute(*[x for n, x in enumerate(given) if n not in constants])
        np.testing.assert_allclose(backend.get(result), function(*arrays), atol=1e-12)
        return op.explain()


@pytest.mark.parametrize(
    ("function", "products"),
    [
        pytest.param(lambda a, b, c: (a @ b, a @ c)[1], 1, id="dead work"),
        pytest.param(lambda a, b, c: np.sin(a @ b) + np.cos(to.einsum("qr,pq->rp", b, a)), 1, id="another spelling"),
        pytest.param(lambda a, b, c: np.sin(a @ b @ c) + np.cos(to.einsum("ij,jk,lk", a, b, c)), 3, id="within paths"),
        pytest.param(lambda a, b, c: a @ b - 2 * a @ c + a @ a.T, 1, id="a common factor"),
        pytest.param(lambda a, b, c: a @ b + a @ c + c @ b + c @ c, 1, id="two common factors"),
        pytest.param(lambda a, b, c: a @ b @ c - c.T @ b.T @ a.T, 2, id="a mirror image"),
        pytest.param(lambda a, b, c: a @ b + b @ a, 2, id="no symmetry is assumed"),
        pytest.param(lambda a, b, c: (a + b) @ (b + c), 1, id="no sum is expanded"),
        pytest.param(lambda a, b, c: (a[:, :, None] * b).sum(1), 1, id="a product written with broadcasting"),
    ],
)
def test_the_matrix_products_that_are_left(backend, function, products):
    assert round(explained(backend, function, 3).flops / PRODUCT) == products


def test_strict_precision_forbids_factoring(backend):
    assert round(explained(backend, lambda a, b, c: a @ b + a @ c, 3, precision="strict").flops / PRODUCT) == 2


def test_what_follows_from_constants_is_computed_once(backend):
    assert round(explained(backend, lambda x, a, b: x @ a @ np.tanh(a @ b), 3, (1, 2)).flops / PRODUCT) == 1


def test_a_sum_of_elementwise_terms_keeps_its_brackets():
    huge, one = np.full(3, 1e20), np.ones(3)
    assert to.compile(lambda x, y: (x - x) + y + (x + y - x))(huge, one).tolist() == [1, 1, 1]


def test_strict_precision_keeps_every_bracket():
    function = to.compile(lambda s, a: ((s + a @ a) - s) - a @ a, precision="strict")
    assert function(np.full((1, 1), 1e20), np.ones((2, 2))).tolist() == [[-2, -2], [-2, -2]]


def test_a_scale_stays_on_the_factor_that_it_keeps_in_range(backend):
    function = to.compile(lambda a, s: ((a * s) @ (a.T * s), ((a * s) * (a * s)).sum()))
    product, total = map(backend.get, function(backend.put(np.full((200, 300), 2.0**70, "f4")), 2.0**-70))
    assert (product.min(), product.max(), total) == (300, 300, 60_000)


def test_a_long_sum_of_squares_keeps_its_digits(backend):
    mean = to.compile(lambda x: (x * x).mean())(backend.put(np.full(2**23, 0.1, "f4")))
    np.testing.assert_allclose(backend.get(mean), 0.01, rtol=2e-5)


def test_a_value_is_never_compared_with_the_maximum_of_another_copy(backend):
    def winners(a, b):
        scores = a @ b.T
        return (scores == scores.max(1, keepdims=True)).sum(0), (scores.min(0) - scores == 0).sum(1)

    arrays = [np.random.default_rng(0).standard_normal((rows, 100)) for rows in (333, 701)]
    results = to.compile(winners, memory_limit="200KiB")(*map(backend.put, arrays))
    assert [backend.get(x).tolist() for x in results] == [x.tolist() for x in winners(*arrays)]


def test_the_temporaries_of_fused_functions_keep_the_limit():
    x, limit = np.linspace(0, 1, 1000), 2**20
    with to.Program(lambda x: np.exp(-((x[:, None] - x) ** 2)) @ x, x, memory_limit=limit) as op:
        op.execute(x)
        assert with_peak(op.execute, x)[1] <= limit


def with_peak(function, *arguments):
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_terms_accumulate_in_the_result():
    def total(a, b, c, d):
        return a @ b - 2 * (c @ d).T + b.T @ d

    op = to.Program(total, *[to.TensorSpec((1000, 1000), "float64")] * 4)
    op.plan()
    assert not op._plans.first.plan.schedule.buffers_in(Storage.TEMPORARY)


def test_a_chain_of_elementwise_work_is_one_launch(backend):
    explanation = explained(backend, lambda a, b: np.exp(-abs(a - b.T)) / (1 + a * a) + b[0], 2, autotune="none")
    assert str(explanation).count("chosen by") == 1


def test_expanded_coupled_cluster_comes_near_the_flops_of_the_hand_factorised():
    arrays = coupled_cluster.random_problem(np, 2, 3)
    specs = {name: to.TensorSpec([{2: 20, 3: 150}[n] for n in x.shape], x.dtype) for name, x in arrays.items()}
    by_hand, expanded = (
        to.Program(partial(function, to.einsum), specs, memory_limit="16GiB").explain().flops
        for function in (coupled_cluster.factorised, coupled_cluster.expanded)
    )
    assert expanded < 1.8 * by_hand


@pytest.mark.parametrize("function", [coupled_cluster.factorised, coupled_cluster.expanded, coupled_cluster.triples])
def test_coupled_cluster(backend, function):
    arrays = coupled_cluster.random_problem(np, 4, 11)
    results = to.compile(partial(function, to.einsum))({name: backend.put(x) for name, x in arrays.items()})
    for result, expected in zip(results, function(partial(np.einsum, optimize=True), arrays), strict=True):
        np.testing.assert_allclose(backend.get(result), expected, rtol=1e-12, atol=1e-14)


def test_an_intermediate_that_is_only_reduced_never_exists_whole(backend):
    arrays, limit = coupled_cluster.random_problem(np, 5, 16), 2**21
    (expected,) = coupled_cluster.triples(partial(np.einsum, optimize=True), arrays)
    arrays = {name: backend.put(x) for name, x in arrays.items()}
    with to.Program(partial(coupled_cluster.triples, to.einsum), arrays, memory_limit=limit) as op:
        explanation = op.explain()
        (energy,), peak = with_peak(op.execute, arrays)
    assert max(peak, explanation.workspace_bytes) <= limit < 8 * 5**3 * 16**3
    assert explanation.slices > 1
    np.testing.assert_allclose(backend.get(energy), expected, rtol=1e-12)


def test_attention_is_sliced_through_its_softmax(backend):
    def attention(q, k, v):
        scores = q @ k.T
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return (weights / weights.sum(1, keepdims=True)) @ v

    arrays = np.random.default_rng(0).standard_normal((3, 700, 4))
    result = to.compile(attention, memory_limit="1MiB")(*map(backend.put, arrays))
    np.testing.assert_allclose(backend.get(result), attention(*arrays), atol=1e-13)


def test_a_limit_that_nothing_fits_is_an_error():
    with pytest.raises(MemoryError, match="memory limit of 100 bytes"):
        to.compile(lambda a: np.sin(a @ a) @ a, memory_limit=100)(np.ones((50, 50)))


def test_explain_writes_equations_in_the_users_names():
    def residual(t, v):
        return to.einsum("ia,ab->ib", t, v["direct"]) - 2 * to.einsum("ia,ba->ib", t, v["exchange"])

    square = to.TensorSpec((300, 300), "float64")
    text = str(
        to.Program(residual, to.TensorSpec((200, 300), "float64"), {"direct": square, "exchange": square}).explain()
    )
    assert "X1[a,b] = direct[a,b] - 2 exchange[b,a]" in text
    assert "result[i,a] = t[i,b] X1[b,a]" in text
    assert "flops: 7.21e+07 as written" in text
    assert "peak memory" in text


@pytest.mark.parametrize("function", [coupled_cluster.factorised, coupled_cluster.expanded])
def test_the_printed_equations_give_the_result(function):
    def program(arrays):
        return function(to.einsum, arrays)

    arrays = coupled_cluster.random_problem(np, 5, 14)
    text = str(to.Program(program, arrays).explain()).partition("summed:\n")[2].partition("  steps:")[0]
    values, tensor = dict(arrays), r"(\w+(?:\[\d\])?)\[([a-z,]+)\]"
    for equation in text.replace("\n        ", " ").splitlines():
        left, right = equation.strip().split(" = ")
        (name, output), total = re.fullmatch(tensor, left).groups(), 0
        for sign, number, product in re.findall(r"(-?) ?([\d.]*) ?([^+-]+)", right):
            if factors := re.findall(tensor, product):
                operands = [1 / values[x] if f"/ {x}[" in product else values[x] for x, _ in factors]
                spelled = " ".join(labels for _, labels in factors).replace(",", "").replace(" ", ",")
                total += float(sign + (number or "1")) * np.einsum(f"{spelled}->{output.replace(',', '')}", *operands)
        values[name] = total
    for position, expected in enumerate(program(arrays)):
        np.testing.assert_allclose(values[f"result[{position}]"], expected, atol=1e-14)


def sum_of_products(arrays, count):
    return sum(
        (1 + n) * to.einsum("ij,jk,kl", *[arrays[n // 7**k % 7] for k in range(2)], arrays[7 + n]) for n in range(count)
    )


def recurrence(arrays, count):
    x = arrays[0]
    for n in range(count):
        x = np.tanh(x @ arrays[n % 7]) + 0.5 * x
    return x


@pytest.mark.parametrize("function", [sum_of_products, recurrence])
def test_planning_grows_linearly(function):
    def calls(count):
        arrays = [np.ones((8, 8))] * (7 + count)
        return python_calls(lambda: to.Program(function, arrays, count).plan(), "tensorops")

    assert calls(400) < 4.5 * calls(100)


def test_thin_products_of_one_sum_become_one(backend):
    def update(a, b, c, d, e):
        return np.sin(e + a @ b - 3 * to.einsum("kj,ik", d, c) + to.einsum("ki,kj", b[:2, :520], d[1:]))

    arrays = [np.random.default_rng(0).standard_normal(n) for n in [(520, 4), (4, 530), (520, 3), (3, 530), 530]]
    with to.Program(update, *map(backend.put, arrays)) as op:
        np.testing.assert_allclose(backend.get(op.execute(*map(backend.put, arrays))), update(*arrays), atol=1e-13)
        assert [x.extents[-1] for step, _ in op._plans.first.plan.steps if (x := step.problem).reduced_modes] == [9]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: (x @ a).conj() @ b,
        lambda x, a, b: to.contract("ik,kl->il", to.contract("ij,jk->ik", x, a), b, conj=[0]),
        lambda x, a, b: (x.real[:, :, None] * a.real).max(1) @ b.real,
    ],
)
def test_steps_are_joined_only_where_that_keeps_their_meaning(function):
    import cupy

    arrays = [np.random.default_rng(0).standard_normal((n, 4, 2)) @ [1, 1j] for n in (2**19, 4, 4)]
    result = to.compile(function, precision="strict", autotune="none")(*map(cupy.asarray, arrays))
    np.testing.assert_allclose(result.get(), function(*arrays), atol=1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize(("memory_limit", "is_raced"), [(None, True), ("4GiB", False)])
def test_a_long_step_is_timed_on_each_library_before_the_first_call(memory_limit, is_raced):
    import cupy

    a = cupy.asarray(np.full((4096, 4096), 0.5))
    with to.Program(lambda a: a @ a, a, autotune="incremental", tune_seconds=60, memory_limit=memory_limit) as op:
        assert (op.execute(a).get() == 1024).all()
        assert ("timing 2 candidates" in str(op.explain())) == is_raced
