"""Inside a traced function everything means what it means in NumPy, or is refused."""

import collections
import dataclasses
import inspect
import math
import re

import numpy as np
import pytest

import tensorops as to
from tensorops.base import limits

rng = np.random.default_rng(0)
A, B, V = rng.standard_normal((3, 4)), rng.standard_normal((4, 3)), rng.standard_normal(4)


def assert_same(actual, expected, get=np.asarray):
    if isinstance(expected, tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, get)
        return
    tolerance = 20 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
    np.testing.assert_allclose(get(actual), np.asarray(expected), tolerance, tolerance, strict=True)


def under_all_its_names(a, b, v):
    total = same = a.astype("f4")
    total += v
    total *= 2
    return same


def into_out(a, b, v):
    total = np.zeros_like(a)
    to.contract("ji,j->ij", b, v, out=total)
    to.permute("ij->ij", a, out=a.copy())
    np.add(total, a, out=total)
    return to.contract("ij,j->ij", a, v, alpha=2, beta=-1, out=total)


def after_its_view_is_gone(a, b, v):
    total = a + v
    first = total[0] * 2
    total -= 1
    return first, total


def from_a_compiled_function(a, b, v):
    total = a + v
    same = to.compile(lambda x: x)(total)
    same += 1
    return total, same


FUNCTIONS = [
    lambda a, b, v: (a @ b, a @ v, v @ b, v @ v, a[None] @ b, np.dot(a, b), np.vdot(a, b), np.outer(v, a)),
    lambda a, b, v: (a + 1, 1 - a, a / v, 2 / a, a**2, abs(a) ** v, a // 0.5, a % v, -a, +a, a / 4),
    lambda a, b, v: (a < v, a >= 0, np.float64(0.5) < a, (a == a) & ~(b.T > 0), np.where(a > 0, a, 0)),
    lambda a, b, v: (np.exp(a), np.maximum(a, v), np.arctan2(a, v), np.clip(a, -1, 0.5), np.isfinite(a)),
    lambda a, b, v: (a.sum(), a.sum(0), a.mean(-1), a.max((0, 1)), np.min(a, axis=1, keepdims=True), a.prod(1)),
    lambda a, b, v: ((a > 0).sum(), (a > 0).mean(0), (a > 0).any(1), (a > -9).all(), a.astype("i1").sum(0)),
    lambda a, b, v: (a.T, a.swapaxes(0, 1), a.reshape(2, -1), b.T.reshape(2, 3, 2), np.moveaxis(a[None], 0, 2)),
    lambda a, b, v: (a[1], a[-1, 2], a[:, ::-2], a[None, ..., 1:3], a[2:1], (a @ b)[::2, 1], sum(row for row in a)),
    lambda a, b, v: ((z := a + 1j * v).conj(), z.real, z.imag, abs(z), z.astype("c8") * 2.0, a.imag),
    lambda a, b, v: (a.astype("f4") * 0.1, a.astype("f4") * np.float64(0.1), a.astype("i4") / 2, a * a.shape[1]),
    lambda a, b, v: (np.einsum("ij,jk,kl", a, b, a), to.einsum("ii->i", a @ b), to.einsum(a, [0, 1], v, [1])),
    lambda a, b, v: (to.tensordot(a, b, 1), to.ncon([a, b], [[-2, 1], [1, -1]]), np.tensordot(a, b, (0, 1))),
    lambda a, b, v: (to.reduce("ij->j", a, op="max"), to.permute("ij->ji", a, alpha=2, op_a="exp")),
    lambda a, b, v: (to.elementwise_trinary("ij,ji,j->ij", a, b, v, op_ab="mul"), to.reduce("ij->i", a, op="argmax")),
    lambda a, b, v: tuple(to.contract("ij,jk,kl->il", a, b, a, semiring=name) for name in ("max_plus", "log")),
    lambda a, b, v: to.contract("ij,jk,kl,lm,mn,no,op,pq,q->i", *[a / 2, b / 2] * 4, v[1:]),
    lambda a, b, v: to.map("ij,j->i", lambda x, j: x * j, a, to.Coordinate(4), reduce="add"),
    lambda a, b, v: (a.astype("f2") @ b.astype("f2"), (a.astype("f2") * 3).sum(0)),
    lambda a, b, v: (0 * (a / 0), to.contract("ij,j->i", a / 0, v, alpha=0), (a / 0) - (a / 0)),
    lambda a, b, v: to.compile(lambda x, y: x @ y + 1)(a, b) * 2,
    lambda a, b, v: (np.sqrt(-1 * (z := abs(a) + 0j)), np.sqrt(0 - z), np.log(-z + 0j), np.arctan2(0 - 0 * abs(a), -1)),
    lambda a, b, v: (np.clip(a, 0, None), a.clip(max=v), np.clip(a, a_min=None, a_max=0.5)),
    from_a_compiled_function,
    under_all_its_names,
    into_out,
    after_its_view_is_gone,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=map(str, range(len(FUNCTIONS))))
@np.errstate(all="ignore")
def test_it_gives_what_it_gives_eagerly(backend, function):
    assert_same(to.compile(function)(*map(backend.put, (A, B, V))), function(A, B, V), backend.get)


@pytest.mark.parametrize("scalar", [0.5, 0.0, 2j, np.float64(3), np.float32(0.1), np.int8(-2), np.True_, 3, True])
def test_a_scalar_promotes_as_in_numpy(backend, scalar):
    def function(x, s):
        return x * s, x + (s * s + 1), s < x.real

    x = A.astype("f4")
    assert_same(to.compile(function)(backend.put(x), scalar), function(x, scalar), backend.get)


def branches(x):
    return x if x.sum() > 0 else -x


def needs_a_number(x):
    return x / math.sqrt(x.sum())


def writes_to_an_argument(x):
    x += 1


def writes_under_a_view(x):
    total = x + 1
    row = total[0]
    total *= 2
    return row


def assigns_to_a_part(x):
    (x + 1)[0] = 0


def starts_from_real_zeros(x):
    total = np.zeros(x.shape)
    total += x


@pytest.mark.parametrize(
    ("function", "line", "remedy"),
    [
        (branches, 1, "np.where"),
        (needs_a_number, 1, "np.sqrt"),
        (writes_to_an_argument, 1, "x = x \\+ y"),
        (writes_under_a_view, 3, "x = x \\+ y"),
        (assigns_to_a_part, 1, "np.where"),
        (starts_from_real_zeros, 2, "zeros_like"),
        (lambda x: x @ B, 0, "pass it in"),
        (lambda x: x[x > 0], 0, "only integers, slices"),
        (lambda x: x[[0, 1]], 0, "only integers, slices"),
        (lambda x: np.linalg.inv(x.T), 0, "use einsum"),
        (lambda x: np.asarray(x.T), 0, "use einsum"),
        (lambda x: x.cumsum(), 0, "use einsum"),
        (lambda x: x.sum(where=True), 0, "use NumPy's functions"),
        (lambda x: to.linalg.svd("ij->ik,kj", x), 0, "traced"),
        (lambda x: to.einsum("ij->j", x, precision="tf32"), 0, "the whole program"),
    ],
)
def test_what_cannot_be_traced_names_the_line_and_the_remedy(function, line, remedy):
    place = re.escape(f"{__file__}:{function.__code__.co_firstlineno + line}")
    with pytest.raises(TypeError, match=f"{place}.*{remedy}"):
        to.compile(function)(A)


def test_a_wrong_shape_names_the_line_and_the_users_own_error_is_left_alone():
    with pytest.raises(ValueError, match=r"test_tracing.py:\d+.*\(3, 4\) and \(4, 3\)"):
        to.compile(lambda x, y: x + y)(A, B)
    with pytest.raises(KeyError, match="missing"):
        to.compile(lambda x: x["missing"])({"a": A})


def test_a_traced_array_is_dead_once_its_function_has_returned():
    leaked = []
    to.compile(lambda x: leaked.append(x) or -x)(A)
    with pytest.raises(TypeError, match="after its function has returned"):
        leaked[0] + 1
    with pytest.raises(TypeError, match="another traced function"):
        to.compile(lambda x: x + leaked[0])(A)


@pytest.mark.parametrize("key", ["x", "count"])
def test_changing_a_container_that_was_given_is_refused(key):
    with pytest.raises(TypeError, match="changes a list, a dict"):
        to.compile(lambda state: state.update({key: -state[key]}) or state)({"x": A, "count": 1})


@pytest.mark.parametrize(("result", "error"), [(None, ValueError), (object(), TypeError)])
def test_a_result_must_hold_arrays(result, error):
    with pytest.raises(error, match="returns"):
        to.compile(lambda x: result)(A)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Model:
    weights: Pair
    name: str = "model"


def test_structures_come_back_as_they_were_returned(backend):
    @to.compile
    def swap(model, *, extra):
        """Exchanges the weights."""
        return {"model": Model(Pair(*model.weights[::-1]), model.name), "rest": [extra[0] * 2, None, 3]}

    a, b, v = map(backend.put, (A, B, V))
    result = swap(Model(Pair(a, b), "first"), extra=[v])
    assert (type(result["model"].weights), result["model"].name, result["rest"][1:]) == (Pair, "first", [None, 3])
    assert_same((*result["model"].weights, result["rest"][0]), (B, A, 2 * V), backend.get)
    assert (swap.__name__, swap.__doc__) == ("swap", "Exchanges the weights.")
    assert list(inspect.signature(swap).parameters) == ["model", "extra"]


def test_compile_traces_once_for_each_kind_of_call():
    traced = []

    @to.compile(autotune="none")
    def power(x, exponent, factor):
        traced.append((x.shape, exponent))
        return factor * x**exponent

    for x, exponent, factor in (A, 2, 0.5), (B.T, 2, 4.0), (A, 3, 0.5), (B, 2, 0.5), (A, 1, 1.0), (A, True, 1.0):
        assert_same(power(x, exponent, factor), factor * x**exponent)
    assert traced == [(A.shape, 2), (A.shape, 3), (B.shape, 2), (A.shape, 1), (A.shape, True)]
    to.clear_cache()
    power(A, 2, 0.5)
    assert len(traced) == 6


def test_a_change_to_an_objects_attributes_is_seen():
    class Solver:
        def __init__(self):
            self.settings = {"dt": 0.1}

        @to.compile
        def step(self, x):
            return x * self.settings["dt"]

    solver = Solver()
    op, first = to.Program(Solver.step, solver, A), solver.step(A)
    solver.settings["dt"] = 0.5
    assert_same((first, solver.step(A)), (0.1 * A, 0.5 * A))
    with pytest.raises(ValueError, match="an attribute of self has changed"):
        op.execute(solver, A)


def test_a_real_function_of_a_product_with_a_factor_of_a_complex_type(backend):
    z = backend.put(A + 1j)
    assert_same(to.compile(lambda z: abs(2j * (1j * z @ z.T)))(z), abs(2 * (A + 1j) @ (A + 1j).T), backend.get)


def test_a_python_number_comes_back_as_one(backend):
    step = to.compile(lambda x, t: (x * t, t + 0.5))
    x, t = step(*step(backend.put(np.ones(2, "f4")), 1.0))
    assert (x.dtype, type(t), t) == ("f4", float, 2.0)


def test_an_argument_that_could_change_unseen_is_refused():
    with pytest.raises(TypeError, match=r"options\[1\] is a set, which is not hashable"):
        to.compile(lambda x, options: -x)(A, [1, {2}])


def test_a_program_copies_the_arrays_that_it_captures(backend):
    captured = backend.put(B.copy())
    op = to.Program(lambda x: x @ captured + np.arange(3), backend.put(A))
    captured.fill(0)
    assert_same(op.execute(backend.put(A)), A @ B + np.arange(3), backend.get)


def test_a_function_past_the_limit_is_refused(monkeypatch):
    def endless(x):
        while True:
            x = x + 1

    assert limits.NODES.most >= 20_000
    monkeypatch.setattr(limits, "NODES", limits.NODES._replace(most=50))
    with pytest.raises(ValueError, match="50"):
        to.compile(endless)(A)
