"""The values that generic plans give, when one plan meets many shapes."""

import numpy as np
import pytest

import tensorops as to
from tensorops.api import function_cache
from tensorops.api.generic_operation import GenericOperation
from tensorops.plans import generic_call, size_class
from tests.support import cases
from tests.support.background import finish_background_work
from tests.support.oracle import BLAS_TYPES, assert_close, check_contraction, promoted

VIEWS = ["packed"] * 4 + ["transposed"] * 3 + ["sliced", "offset", "reversed", "broadcast", "window"]
EXTENTS = (2, 2, 3, 4, 5, 7, 8, 16, 33)


def took_a_generic_plan():
    return any(isinstance(slot.value, GenericOperation) for slot in function_cache._operations._slots.values())


def before_and_after_compiling(backend, call):
    """On a GPU, a library stands in while the generic kernel is being compiled."""
    yield call()
    if backend.device != "cpu":
        finish_background_work()
        yield call()


def shapes_of_one_class(rng, expression, shapes, count=3):
    """The same axes have extent 1 in each."""
    terms = expression.split("->")[0].split(",")
    yield shapes
    labels = sorted(set("".join(terms)))
    for _ in range(count - 1):
        extents = dict.fromkeys(labels, 100)
        while np.prod(list(extents.values()), dtype=float) > 30_000:
            extents = {label: cases.pick(rng, EXTENTS) for label in labels}
        yield [
            tuple(extents[label] if extent > 1 else extent for label, extent in zip(term, shape, strict=True))
            for term, shape in zip(terms, shapes, strict=True)
        ]


@pytest.mark.parametrize("seed", range(24))
def test_random_products_on_shapes_that_change(backend, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 4:  # Otherwise small products on the CPU are not planned at all.
        monkeypatch.setattr(size_class.SizeClass, "_before_planning", lambda *_: None)
    for _ in range(4):
        count = cases.pick(rng, [1, 2, 2, 2, 3, 4])
        expression, first = cases.equation(rng, count, most_points=10_000)
        types = cases.operand_dtypes(rng, count) if count <= 2 else [cases.pick(rng, BLAS_TYPES)] * count
        kinds, conj = [cases.pick(rng, VIEWS) for _ in types], [n for n in range(count) if rng.random() < 0.2]
        scaled, out_kind = rng.random() < 0.4, cases.pick(rng, [None, None, "packed", "transposed", "sliced"])
        for shapes in shapes_of_one_class(rng, expression, first):
            operands = [cases.view(rng, *described) for described in zip(shapes, types, kinds, strict=True)]
            dtype, shape = promoted(operands), np.einsum(expression, *[np.empty(x, bool) for x in shapes]).shape
            alpha, beta = (cases.scalar(rng, dtype) for _ in "ab") if scaled else (1, 0)
            c, placed = cases.values(rng, shape, dtype), list(map(backend.put, operands))
            keywords = {"alpha": alpha, "conj": conj} | ({"beta": beta, "c": backend.put(c)} if scaled else {})
            if out_kind:
                keywords["out"] = backend.put(cases.view(rng, shape, dtype, out_kind))
            call = lambda: backend.get(to.contract(expression, *placed, **keywords))  # noqa: B023, E731
            for result in before_and_after_compiling(backend, call):
                check_contraction(result, expression, operands, dtype, alpha, beta, c, conj)
    assert took_a_generic_plan()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(
    ("expression", "extents"),
    [
        ("awc,asb,wvus,cud->bvd", (61, 5, 47, 2, 52, 5, 2, 33)),
        ("abcd,dbe->eac", (13, 30, 41, 17, 29)),
        ("bij,bjk->bik", (700, 9, 31, 12)),
        ("abcd->dbca", (37, 11, 3, 130)),
        ("kab,ab->k", (5, 301, 260)),
        ("iab,jba->ij", (9, 150, 130, 7)),
        ("aibj,ajbk->baki", (5, 40, 6, 50, 70)),
        ("abc,b->cba", (90, 70, 60)),
        ("ni,j->nij", (9001, 3, 2)),
    ],
)
def test_larger_products_on_shapes_that_change(backend, expression, extents, dtype):
    """These reach the boxes, the split sums and the loops of GEMM calls."""
    rng, terms = np.random.default_rng(0), expression.split("->")[0].split(",")
    for step in 0, 1, 6:
        sizes = {
            label: extent + step * (extent > 9)
            for label, extent in zip(dict.fromkeys("".join(terms)), extents, strict=True)
        }
        operands = [cases.values(rng, [sizes[label] for label in term], dtype) for term in terms]
        wide, placed = [x.astype(np.promote_types(dtype, "f8")) for x in operands], list(map(backend.put, operands))
        expected, scale = (np.einsum(expression, *x, optimize=("greedy", 2**30)) for x in (wide, map(abs, wide)))
        for result in before_and_after_compiling(backend, lambda: to.einsum(expression, *placed)):  # noqa: B023
            assert_close(backend.get(result), expected, dtype, scale)
    assert took_a_generic_plan()


@pytest.mark.parametrize(
    ("expression", "shape"), [("ij->j", (-1, 2)), ("ij->i", (2, -1)), ("ij,ij->j", (-1, 2)), ("ij,ij->", (-1, 2))]
)
def test_a_plan_made_for_a_short_sum_adds_a_long_one_accurately(backend, expression, shape):
    """The promise is twice the error of BLAS. Adding 2**19 terms of 0.1 one by one is wrong in the third digit."""
    count = expression.count(",") + 1
    for size in 8, 64, 2**20:
        operands = [np.full(size, value, "float32").reshape(shape) for value in (0.1, 1)[:count]]
        expected, placed = np.einsum(expression, *operands, dtype="f8"), list(map(backend.put, operands))
        terms = operands[0].ravel()[: size // expected.size]
        bound = max(2 * abs(terms @ np.ones_like(terms) / expected.max() - 1), 4 * np.finfo("f4").eps)
        for result in before_and_after_compiling(backend, lambda: to.einsum(expression, *placed)):  # noqa: B023
            np.testing.assert_allclose(backend.get(result), expected, rtol=bound)


def test_a_faulty_shape_of_a_known_pattern_gets_the_usual_error(backend):
    a = backend.put(np.ones((3, 4)))
    to.einsum("ij,kj->ik", a, a)
    with pytest.raises(ValueError, match="'y'"):
        to.einsum("xy,zy->xz", a, backend.put(np.ones((3, 5))))
    to.einsum("ij,kj->ik", a, a, out=backend.put(np.empty((3, 3))))
    with pytest.raises(ValueError, match="out"):
        to.einsum("ij,kj->ik", a, a, out=backend.put(np.empty((3, 4))))


def test_a_known_call_still_notices_overlap_and_zero_scalars(backend):
    values = np.arange(9.0).reshape(3, 3)
    a, out = backend.put(values.copy()), backend.put(np.empty((3, 3)))
    to.contract("ij,jk->ki", a, a, out=out)
    np.testing.assert_array_equal(backend.get(to.contract("ij,jk->ki", a, a, out=a)), (values @ values).T)
    assert not backend.get(to.contract("ij,jk->ki", backend.put(values * np.nan), a, alpha=0, out=out)).any()


@pytest.mark.parametrize("kind", [list, iter])
def test_keywords_are_read_when_they_are_given(kind):
    a, conj = np.array([[1j, 2], [3, 4j]]), [0]
    to.contract("ij,kj->ik", a, a, conj=conj, out=np.empty_like(a))
    conj[0], b = 1, a + 1
    expected = a.conj() @ b.T
    np.testing.assert_array_equal(to.contract("ij,kj->ik", a, b, conj=kind([0]), out=b), expected)


def test_elements_of_no_size_are_refused():
    with pytest.raises(TypeError, match="only bool"):
        to.permute("ij->ji", np.ndarray((2, 2), "S0", bytes(9), 0, (2, 1)))


def test_spellings_that_order_an_implicit_result_differently_are_different_patterns(backend):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    for expression in "ij,jk", "kj,ji", "aj,jB":
        result = backend.get(to.einsum(expression, backend.put(a), backend.put(b)))
        np.testing.assert_array_equal(result, np.einsum(expression, a, b))


@pytest.mark.parametrize("hot", [False, True])
@pytest.mark.parametrize("expression", ["bij,bjk->bik", "bij,bkj,bkl->bil", "ii,ij,k->j", "ij,jk,kl,li->"])
def test_gradients_on_shapes_that_change(backend, expression, hot, monkeypatch):
    torch = pytest.importorskip("torch")
    if hot:
        monkeypatch.setattr(generic_call, "_HOT_SECONDS", -1)
    generator = torch.Generator().manual_seed(0)
    for step in range(2):
        sizes = dict(zip("bijkl", range(2 + step, 99, 1 + 3 * step), strict=False))
        operands = [
            torch.randn([sizes[label] for label in term], dtype=torch.complex128, generator=generator)
            .to(backend.device)
            .requires_grad_()
            for term in expression.split("->")[0].split(",")
        ]
        expected = torch.autograd.grad(torch.einsum(expression, *operands).abs().sum(), operands)
        for _ in range(2):
            for _ in range(6):
                actual = torch.autograd.grad(to.einsum(expression, *operands).abs().sum(), operands)
            finish_background_work()
            torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("expression", ["ij,jk->ik", "ij,jk,kl->li", "ij,ij,ij->j"])
def test_a_first_call_and_a_new_shape_can_be_captured(expression):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    for extent in 20, 21, 22:
        values = np.random.default_rng(extent).random((extent, extent))
        operands = [values] * (expression.count(",") + 1)
        with stream:
            a, out = cupy.asarray(values), cupy.empty(np.einsum(expression, *operands).shape)
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            for _ in range(8):
                to.einsum(expression, *[a] * len(operands), out=out)
            stream.end_capture().launch(stream)
            check_contraction(out.get(), expression, operands)
        finish_background_work()


@pytest.mark.gpu
def test_a_zero_scalar_can_be_captured_after_calls_without_one():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, out = cupy.asarray(np.full((30, 30), np.nan)), cupy.empty((30, 30))
        to.contract("ij,jk->ik", a, a, alpha=1.0, out=out)
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        to.contract("ij,jk->ik", a, a, alpha=0.0, out=out)
        stream.end_capture().launch(stream)
        assert not out.get().any()
