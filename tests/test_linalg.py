"""Decompositions, checked by the identities that define them."""

import importlib
import itertools

import numpy as np
import pytest

import tensorops as to
from tests.support import cases
from tests.support.call_counts import python_calls
from tests.support.oracle import BFLOAT16

EXTENTS = {"b": 3, "c": 2, "i": 4, "j": 5, "k": 6, "l": 40}


def operand(term, dtype, kind="transposed"):
    return cases.view(np.random.default_rng(0), [EXTENTS[label] for label in term], dtype, kind)


def assert_near(actual, expected, dtype):
    """Decompositions are backward stable: a modest multiple of eps, relative to the largest element."""
    bound = 200 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=0, atol=bound)


def assert_isometry(tensor, term, batch, dtype):
    gram = np.einsum(f"{term},{term.replace('x', 'y')}->{batch}xy", tensor.conj(), tensor)
    assert_near(gram, np.eye(gram.shape[-1]), dtype)


FACTORISATIONS = [
    ("ijk", "ikx", "xj", "", "float64", "reversed"),
    ("ijk", "xi", "kjx", "", "complex64", "misaligned"),
    ("ibjc", "cxib", "bjcx", "bc", "complex128", "transposed"),
    ("bli", "blx", "bxi", "b", "float32", "sliced"),
]


@pytest.mark.parametrize(("term", "left", "right", "batch", "dtype", "kind"), FACTORISATIONS)
def test_svd_and_qr(backend, term, left, right, batch, dtype, kind):
    a, expr = operand(term, dtype, kind), f"{term}->{left},{right}"
    u, s, v = map(backend.get, to.linalg.svd(expr, backend.put(a)))
    assert (u.dtype, s.dtype, v.dtype) == (dtype, a.real.dtype, dtype)
    assert (np.diff(s) <= 0).all()
    assert_near(np.einsum(f"{left},{batch}x,{right}->{term}", u, s, v), a, dtype)
    q, r = map(backend.get, to.linalg.qr(expr, backend.put(a)))
    assert_near(np.einsum(f"{left},{right}->{term}", q, r), a, dtype)
    for tensor, own in (u, left), (v, right), (q, left):
        assert_isometry(tensor, own, batch, dtype)


def test_r_is_upper_triangular(backend):
    r = backend.get(to.linalg.qr("...ij->...ix,...xj", backend.put(operand("bij", float)))[1])
    np.testing.assert_array_equal(r, np.triu(r))


def test_truncation(backend):
    a = backend.put(np.stack([np.diag([1, 8, 0.01, 4]), np.diag([100, 0, 0.5, 0])]))
    for keywords, kept in [
        ({"max_extent": 2}, 2),
        ({"max_extent": 9}, 4),
        ({"cutoff": 0.1}, 3),
        ({"cutoff": 0.1, "max_extent": 1}, 1),
        ({"cutoff": 1}, 1),
        ({"max_discarded": 0}, 4),
        ({"max_discarded": 0.012}, 3),
        ({"max_discarded": 0.013, "cutoff": 0.1}, 2),
        ({"max_discarded": 1}, 1),
    ]:
        u, s, v, share = map(backend.get, to.linalg.svd("bij->bix,bxj", a, return_discarded=True, **keywords))
        squares = np.array([[64, 16, 1, 1e-4], [1e4, 0.25, 0, 0]])
        np.testing.assert_allclose(share, squares[:, kept:].sum(1) / squares.sum(1), atol=1e-15)
        assert (u.shape, v.shape) == ((2, 4, kept), (2, kept, 4))
        assert_near(s, np.array([[8, 4, 1, 0.01], [100, 0.5, 0, 0]])[:, :kept], float)
    assert to.linalg.svd("ij->ix,xj", a[1], cutoff=0.01)[1].shape == (1,)


@pytest.mark.parametrize(("size", "kept", "share"), [(1, 3, 0.25), (1e30, 3, 0.25), (1e-30, 3, 0.25), (0, 1, 0)])
def test_the_discarded_share_may_equal_its_limit_at_any_scale(backend, size, kept, share):
    a = backend.put(np.eye(4, dtype="float32") * size)
    _, s, _, discarded = to.linalg.svd("ij->ix,xj", a, max_discarded=0.25, return_discarded=True)
    assert (len(s), discarded.shape, discarded.dtype, float(discarded)) == (kept, (), "float32", share)


@pytest.mark.parametrize(("absorb", "power"), [("left", 1), ("right", 0), ("both", 0.5)])
def test_absorb(backend, absorb, power):
    a = backend.put(operand("bij", "complex128"))
    u, s, v = map(backend.get, to.linalg.svd("bij->xib,bxj", a, max_extent=2))
    out = [backend.put(np.zeros_like(x)) for x in (u, s, v, s[:, 0])]
    to.linalg.svd("bij->xib,bxj", a, max_extent=2, absorb=absorb, return_discarded=True, out=out)
    share = 1 - (s**2).sum(1) / (abs(backend.get(a)) ** 2).sum((1, 2))
    for actual, right in zip(out, [u * s.T[:, None] ** power, s, v * s[..., None] ** (1 - power), share], strict=True):
        assert_near(backend.get(actual), right, float)


def test_jax_follows_absorb_and_the_discarded_share():
    jax = pytest.importorskip("jax")

    def loss(a):
        u, _, _, share = to.linalg.svd("ij->ix,xj", a, max_extent=1, absorb="left", return_discarded=True)
        return (u**2).sum() + 25 * share

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(np.diag([2, 1.0])), np.diag([4 - 4, 8]), atol=1e-5)


@pytest.mark.parametrize("batch", [(), (3,)], ids=["one", "batch"])
@pytest.mark.parametrize("part", ["lower", "UPPER"])
def test_eigh_reads_one_triangle(backend, part, batch):
    a = cases.values(np.random.default_rng(0), (*batch, 6, 6), "complex128")
    a += a.conj().swapaxes(-1, -2)
    given = np.tril(a) + np.triu(a, 1) * 9 if part == "lower" else np.triu(a) + np.tril(a, -1) * 9
    w, v = to.linalg.eigh("...ijk->...x,...xij", backend.put(given.reshape(*batch, 2, 3, 6)), part=part)
    w, v = backend.get(w), backend.get(v).reshape(*batch, 6, 6)
    assert_near(w, np.linalg.eigvalsh(a), float)
    assert_near(np.einsum("...xi,...x,...xj->...ij", v, w, v.conj()), a, float)


def test_inv(backend):
    a = cases.values(np.random.default_rng(0), (3, 6, 6), "float64") + 5 * np.eye(6)
    expected = np.linalg.inv(a)
    assert_near(backend.get(to.linalg.inv("ij->ji", backend.put(a[0]))), expected[0], float)
    out = backend.put(np.empty((6, 3, 6), "float32"))
    assert to.linalg.inv("ibj->jbi", backend.put(a.swapaxes(0, 1)), out=out) is out
    assert_near(backend.get(out), expected.swapaxes(0, 1), "float32")
    result = to.linalg.inv("bijk->bkij", backend.put(a.reshape(3, 2, 3, 6)))
    assert_near(backend.get(result), expected.reshape(3, 6, 2, 3), float)


def test_a_bad_matrix_is_named(backend):
    a = np.tile(np.eye(2), (3, 4, 1, 1))
    a[1, 2] = a[2, 3] = [[1, 2], [2, 4]]
    with pytest.raises(np.linalg.LinAlgError, match=r"'bcij->bcji': the matrix at batch element \(1, 2\) is singular"):
        to.linalg.inv("bcij->bcji", backend.put(a))
    with pytest.raises(to.TensorOpsError, match="the matrix is singular"):
        to.linalg.inv("ij->ji", backend.put(a[1, 2]))
    a[2, 0, 1, 1] = np.inf
    with pytest.raises(np.linalg.LinAlgError, match=r"batch element \(2, 0\) holds a NaN or an infinity"):
        to.linalg.svd("bcij->bcix,bcxj", backend.put(a))


@pytest.mark.parametrize(
    ("dtype", "result"), [("int8", "float64"), ("float16", "float16"), (BFLOAT16, BFLOAT16)], ids=str
)
def test_integers_and_half_types(backend, dtype, result):
    inverse = backend.get(to.linalg.inv("ij->ji", backend.put(np.array([[2, 1], [0, 4]]).astype(dtype))))
    assert (inverse.dtype, inverse.tolist()) == (result, [[0.5, -0.125], [0, 0.25]])


def test_empty_tensors_and_the_interleaved_form(backend):
    def shapes(results):
        return [result.shape for result in results]

    assert shapes(to.linalg.svd("ij->ix,xj", backend.put(np.ones((0, 3))), cutoff=0.1)) == [(0, 0), (0,), (0, 3)]
    assert shapes(to.linalg.qr(backend.put(np.ones((0, 3, 2))), [0, 1, 2], [0, 1, 9], [0, 9, 2])) == [
        (0, 3, 2),
        (0, 2, 2),
    ]


def test_a_wrong_out_leaves_the_others_untouched():
    q = np.zeros((2, 2))
    with pytest.raises(ValueError, match=r"out\[1\] has shape \(3,\), but r has shape \(2, 2\)"):
        to.linalg.qr("ij->ix,xj", np.eye(2), out=(q, np.zeros(3)))
    assert not q.any()


@pytest.mark.parametrize(
    ("function", "expr", "keywords", "message"),
    [
        (to.linalg.svd, "ijk->ikx", {}, "must name 2 result"),
        (to.linalg.svd, "ijk->ikx,yj", {}, "share one new label"),
        (to.linalg.svd, "ijk->ix,xj", {}, "'k' is in neither result"),
        (to.linalg.svd, "ijk->ikx,xj", {"max_extent": 0}, "max_extent=0"),
        (to.linalg.svd, "ijk->ikx,xj", {"cutoff": 2}, "cutoff=2"),
        (to.linalg.svd, "ijk->ikx,xj", {"max_discarded": -1}, "max_discarded=-1"),
        (to.linalg.svd, "ijk->ikx,xj", {"absorb": "up"}, "'left', 'right', 'both'"),
        (to.linalg.qr, "ij->ix,xj", {}, "3 axes, but 2 label"),
        (to.linalg.eigh, "ijk->x,ix", {}, r"rows \['i'\] number 4 and its columns \['j', 'k'\] 30"),
        (to.linalg.eigh, "ijk->jx,ix", {}, "'j' of the eigenvalues is not in the vectors"),
        (to.linalg.eigh, "ijk->x,ix", {"part": "left"}, "'lower', 'upper'"),
        (to.linalg.inv, "ijk->ijk", {}, "must trade places"),
    ],
    ids=range(12),
)
def test_errors(function, expr, keywords, message):
    with pytest.raises(ValueError, match=f"^'{expr}': .*{message}") as raised:
        function(expr, operand("ijk", float), **keywords)
    assert isinstance(raised.value, to.TensorOpsError)


DECOMPOSITIONS = {
    "qr": lambda a: to.linalg.qr("...ij->...ix,...xj", a),
    "eigh": lambda a: to.linalg.eigh("...ij->...x,...ix", a),
    "inv": lambda a: [to.linalg.inv("...ij->...ji", a)],
}


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_a_matrix_that_is_not_finite_gives_only_nans(backend, name, dtype):
    good = np.array([[2, 1], [1, 3]], dtype)
    expected = [backend.get(result) for result in DECOMPOSITIONS[name](backend.put(np.stack([good, good])))]
    for value, place in itertools.product([np.nan, np.inf, -np.inf], [(0, 0), (1, 0), (1, 1)]):
        bad = good.copy()
        bad[place] = value
        assert all(np.isnan(backend.get(result)).all() for result in DECOMPOSITIONS[name](backend.put(bad)))
        for result, right in zip(DECOMPOSITIONS[name](backend.put(np.stack([good, bad]))), expected, strict=True):
            assert_near(backend.get(result)[0], right[0], dtype)
            assert np.isnan(backend.get(result)[1]).all()


@pytest.mark.parametrize("batch", [(), (3,)], ids=["one", "batch"])
@pytest.mark.parametrize("part", ["lower", "upper"])
def test_eigh_ignores_a_nan_in_the_triangle_that_it_does_not_read(backend, part, batch):
    a = np.array([[2, np.nan], [1, 2]])
    a = np.tile(a if part == "lower" else a.T, (*batch, 1, 1))
    assert_near(backend.get(to.linalg.eigh("...ij->...x,...ix", backend.put(a), part=part)[0]), [1, 3], float)


def test_an_overflow_gives_only_nans(backend):
    huge = backend.put(np.array([[1.5e308, -1.5e308], [1.5e308, 1.5e308]]))
    results = [result for decompose in DECOMPOSITIONS.values() for result in decompose(huge)]
    results += to.linalg.svd("ij->ix,xj", huge, cutoff=0.1)
    assert all(np.isnan(backend.get(result)).all() for result in results)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("complex128", 1e300)])
def test_a_batch_whose_squares_overflow_has_the_right_spectra(backend, dtype, size):
    sizes = np.array([[1], [size]])
    a = backend.put((np.array([[2, 1], [1, 2]]) * sizes[..., None]).astype(dtype))
    assert_near(backend.get(to.linalg.eigh("bij->bx,bix", a)[0]) / sizes, [1, 3], dtype)
    assert_near(backend.get(to.linalg.svd("bij->bix,bxj", a)[1]) / sizes, [3, 1], dtype)


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_a_failure_of_the_library_is_reported(backend, name, monkeypatch):
    original = getattr(backend.xp.linalg, name)

    def failing_on_sevens(stack, *arguments):
        if backend.device != "cpu":  # CuPy reads cuSOLVER's status only under this setting.
            assert importlib.import_module("cupyx").geterr()["linalg"] == "raise"
        if (stack == 7).any():
            raise np.linalg.LinAlgError
        return original(stack, *arguments)

    monkeypatch.setattr(backend.xp.linalg, name, failing_on_sevens)
    with pytest.raises(np.linalg.LinAlgError, match=r"the matrix at batch element \(2,\)"):
        DECOMPOSITIONS[name](backend.put(np.array([1, 2, 7, 4.0])[:, None, None] * np.eye(2)))


def test_a_result_that_overflows_only_in_half_precision_gives_nans(backend):
    results = to.linalg.svd("ij->ix,xj", backend.put(np.full((2, 2), 6e4, "float16")))
    assert all(np.isnan(backend.get(result)).all() for result in results)


@pytest.mark.parametrize(
    ("name", "expr", "shape", "keywords", "most"),
    [
        ("svd", "ij->ix,xj", (8, 8), {}, 45),
        ("svd", "ijkl->ixl,jxk", (2, 4, 2, 4), {"max_extent": 4, "cutoff": 0.01}, 55),
        ("qr", "ij->ix,xj", (8, 8), {}, 45),
        ("eigh", "ij->x,ix", (8, 8), {}, 50),
        ("inv", "ij->ji", (8, 8), {}, 45),
    ],
)
def test_a_known_expression_on_a_new_shape_adds_few_python_calls(name, expr, shape, keywords, most):
    rng, ours, numpys = np.random.default_rng(0), getattr(to.linalg, name), getattr(np.linalg, name)
    ours(expr, rng.random((3,) * len(shape)), **keywords)
    a = rng.random(shape)
    numpys(matrix := a.reshape(8, 8))
    assert python_calls(lambda: ours(expr, a, **keywords)) - python_calls(lambda: numpys(matrix)) <= most


def test_a_known_expression_is_checked_against_each_operand():
    to.linalg.qr("ij->ix,xj", np.eye(2))
    with pytest.raises(ValueError, match=r"shape \(2,\), 1 axes, but 2 label"):
        to.linalg.qr("ij->ix,xj", np.ones(2))
    with pytest.raises(ValueError, match=r"operand 0 has more than .* elements"):
        to.linalg.qr("ij->ix,xj", np.broadcast_to(1.0, (2**29, 2**29)))


def test_the_readings_of_expressions_are_bounded(monkeypatch):
    monkeypatch.setattr(to.linalg.forms, "_FORMS_KEPT", 3)
    for label in range(2, 10):
        to.linalg.inv(np.eye(2), [0, label], [label, 0])
    assert len(to.linalg.forms._forms) <= 3
