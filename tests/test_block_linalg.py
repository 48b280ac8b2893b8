"""Decompositions of BlockTensors, checked against their dense forms."""

import itertools

import numpy as np
import pytest

import tensorops as to
from tests.support import cases
from tests.support.call_counts import python_calls

SECTIONS = {"i": [2, 0, 3, 2], "j": [1, 2], "k": [2, 3, 1, 2], "l": [2, 1]}


def random_tensor(term, seed, dtype="complex128"):
    rng, sections = np.random.default_rng(seed), [SECTIONS[label] for label in term]
    blocks = {
        at: cases.values(rng, [extents[n] for extents, n in zip(sections, at, strict=True)], dtype)
        for at in itertools.product(*(range(len(extents)) for extents in sections))
        if rng.random() < 0.6 / len(term)
    }
    return to.BlockTensor(sections, blocks)


def on(backend, tensor):
    return tensor.with_data(backend.put(tensor.data))


def dense(backend, results):
    return [x.with_data(backend.get(x.data)).to_dense() if hasattr(x, "blocks") else backend.get(x) for x in results]


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-11)


def assert_isometry(tensor, term):
    gram = np.einsum(f"{term},{term.replace('x', 'y')}->xy", tensor.conj(), tensor)
    assert_near(gram, np.eye(len(gram)))


@pytest.mark.parametrize("expr", ["ik->ix,xk", "ijkl->ijx,xkl", "ijkl->kxi,ljx", "ijk->xk,jxi", "ik->x,kxi"])
def test_svd_and_qr(backend, expr):
    term, left, right = expr.replace("->", ",").split(",")
    for seed in range(4):
        a = random_tensor(term, seed)
        whole, a = a.to_dense(), on(backend, a)
        q, r = dense(backend, to.linalg.qr(expr, a))
        u, s, v = dense(backend, to.linalg.svd(expr, a))
        assert_near(np.einsum(f"{left},{right}->{term}", q, r), whole)
        assert_near(np.einsum(f"{left},x,{right}->{term}", u, s, v), whole)
        for tensor, own in (q, left), (u, left), (v, right):
            assert_isometry(tensor, own)
        keywords = {"max_extent": 5, "max_discarded": 0.1, "cutoff": 0.2, "return_discarded": True}
        keywords["absorb"] = ["left", "right", "both"][seed % 3]
        u, s, v, share = dense(backend, to.linalg.svd(expr, a, **keywords))
        expected = to.linalg.svd(expr, whole, **keywords)
        assert_near([*np.sort(s)[::-1], share], [*expected[1], expected[3]])
        assert_near(*(np.einsum(f"{left},{right}->{term}", *pair) for pair in [(u, v), expected[::2]]))


def test_groups_become_sections_in_the_order_of_their_first_rows(backend):
    values = {(0, 3): 1, (1, 0): 3, (3, 0): 4, (2, 1): 7, (4, 2): 0.5, (4, 4): 0, (5, 4): 6}
    a = on(backend, to.BlockTensor([[1] * 7, [1] * 5], {at: np.full((1, 1), x, "f4") for at, x in values.items()}))
    u, s, v = to.linalg.svd("ij->ix,xj", a, max_extent=3)
    assert (u.sections[1], v.sections[0], u.dtype, s.dtype) == ((0, 1, 1, 1), (0, 1, 1, 1), "f4", "f4")
    assert list(u.blocks) == [(0, 0), (1, 1), (2, 2), (3, 1), (4, 3), (5, 3)]
    np.testing.assert_allclose(backend.get(s), [5, 7, 6], rtol=1e-6)


@pytest.mark.parametrize("part", ["lower", "upper"])
def test_eigh_reads_the_triangle_of_the_dense_form(backend, part):
    for seed in range(4):
        a = random_tensor("ijij", seed)
        half = (np.tril if part == "lower" else np.triu)(a.to_dense().reshape(21, 21))
        whole = half + half.conj().T - np.diag(half.diagonal().real)
        w, v = dense(backend, to.linalg.eigh("ijkl->x,xij", on(backend, a), part=part))
        assert_isometry(v := v.reshape(21, 21), "xi")
        assert_near(v.T * w @ v.conj(), whole)


def test_no_blocks(backend):
    a = on(backend, to.BlockTensor([[2, 0, 1]] * 2, {}))
    results = to.linalg.svd("ij->ix,xj", a, cutoff=0.1, return_discarded=True) + to.linalg.qr("ij->ix,xj", a)
    assert [x.shape for x in results] == [(3, 0), (0,), (0, 3), (), (3, 0), (0, 3)]
    w, v = dense(backend, to.linalg.eigh("ij->x,ix", a))
    assert (float(results[3]), w.tolist()) == (0, [0, 0, 0])
    assert_isometry(v, "ix")


def test_many_blocks_of_a_huge_tensor_take_few_python_calls():
    a = to.BlockTensor([[1] * 1000 + [2**40]] * 2, {(n, n): np.full((1, 1), n) for n in range(1000)})
    assert to.linalg.svd("ij->ix,xj", a, max_extent=2)[1].tolist() == [998, 999]
    assert python_calls(lambda: to.linalg.svd("ij->ix,xj", a, max_extent=3), "tensorops") < 400


def test_a_nan_stays_in_its_group(backend):
    a = on(backend, to.BlockTensor.from_dense(np.diag([2, np.nan, 3]), [[1] * 3] * 2))
    assert_near(backend.get(to.linalg.eigh("ij->x,ix", a)[0]), [2, np.nan, 3])
    with pytest.raises(np.linalg.LinAlgError, match=r"starts with \(1, 1\) holds a NaN"):
        to.linalg.svd("ij->ix,xj", a)


def test_errors():
    a = random_tensor("ikj", 0)
    for function, expr, keywords, message in [
        (to.linalg.svd, "ikb->bix,bxk", {}, "'b' is in both results"),
        (to.linalg.qr, "ikj->ix,xkj", {"out": (a, a)}, "out= cannot"),
        (to.linalg.qr, "ik->ix,xk", {}, "3 axes, but 2 label"),
        (to.linalg.eigh, "ikj->x,ix", {}, r"cut alike.*\[\[2, 0, 3, 2\]\].*\[\[2, 3, 1, 2\], \[1, 2\]\]"),
        (to.linalg.inv, "ikj->kji", {}, "does not take a BlockTensor"),
    ]:
        with pytest.raises(to.TensorOpsError, match=message):
            function(expr, a, **keywords)


def test_pytorch_gradients_flow_through_data():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    a = to.BlockTensor([[2] * 5] * 2, {at: rng.normal(size=(2, 2)) for at in [(0, 0), (1, 2), (2, 1), (2, 2), (3, 3)]})

    def function(data):
        b = a.with_data(data)
        u, s, v, share = to.linalg.svd("ij->ix,xj", b, max_discarded=0.1, absorb="both", return_discarded=True)
        (w, vectors), (q, r) = to.linalg.eigh("ij->x,ix", b), to.linalg.qr("ij->ix,xj", b)
        return torch.cat([s, w, share[None], *(x.data**2 for x in (u, v, vectors, q, r))])

    data, step = torch.tensor(a.data, requires_grad=True), torch.tensor(rng.normal(size=len(a.data)) * 1e-6)
    result = function(data)
    assert_near(result.detach(), function(data.detach()))
    weights = torch.tensor(rng.normal(size=len(result)))
    (gradient,) = torch.autograd.grad(result @ weights, data)
    change = (function(data.detach() + step) - function(data.detach() - step)) @ weights / 2
    np.testing.assert_allclose(gradient @ step, change, rtol=1e-6)
