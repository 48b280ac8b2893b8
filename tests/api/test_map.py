"""Traced functions: in maps, and in the place of an operator's name."""

import asyncio
import math

import numpy as np
import pytest

import tensorops as to
from tensorops.api.function_cache import _operations
from tensorops.runtime.arrays import Call
from tests.support import cases
from tests.support.candidates import each_candidate
from tests.support.effort import treat_small_problems_as_large
from tests.support.oracle import BFLOAT16, aligned, assert_close

A = np.arange(-5.0, 7).reshape(3, 4)


def test_a_fused_map_and_reduction(backend):
    b = np.array([0.5, 2, 1, 9], "float32")
    result = to.map("ij,j->i", lambda x, y: np.where(x > 0, np.exp(x), y), *map(backend.put, (A, b)), reduce="max")
    assert_close(backend.get(result), np.where(A > 0, np.exp(A), b).max(axis=1), float)


@pytest.mark.parametrize("seed", range(30))
def test_any_layouts_types_and_coordinates(backend, seed, monkeypatch):
    treat_small_problems_as_large(backend, monkeypatch, seed)
    rng, reduces = np.random.default_rng([23, seed]), bool(seed % 2)
    expr, shapes = cases.equation(rng, 3, keep_all=not reduces, most_points=6000)
    a, b = (cases.view(rng, shape, cases.pick(rng, ["i1", "u2", "i4", "i8"])) for shape in shapes[:2])
    (*terms, output), flat = expr.replace("->", ",").split(","), np.arange(math.prod(shapes[2])).reshape(shapes[2])
    labels = output + "".join(sorted(set("".join(terms)) - set(output)))

    def function(x, y, n, scalar):
        return np.where(x > y, x ^ n, y // scalar)

    spread = [aligned(array, term, labels) for array, term in zip((a, b, flat), terms, strict=True)]
    expected = function(*spread, 3).sum(axis=tuple(range(len(output), len(labels))))
    operands = backend.put(a), backend.put(b), to.Coordinate(*shapes[2]), 3
    for _ in each_candidate():
        out = backend.put(cases.view(np.random.default_rng(seed), expected.shape, "int64", writable=True))
        with to.Map(expr, function, *operands, reduce="add" if reduces else None, out=out) as operation:
            assert operation.execute(*operands, out=out) is out
        assert_close(backend.get(out), expected, "int64")


FUNCTIONS = [
    lambda x, s: x * s,
    lambda x, s: x + (2 * s - 1),
    lambda x, s: x * np.negative(s),
    lambda x, s: np.where(x > 1, s, x),
    lambda x, s: np.where(x > s, 1, 0.5),
    lambda x, s: x / 2 + x**2 - s,
    lambda x, s: np.clip(x, 1, 3) + np.float32(2) * np.ones_like(x) + np.zeros_like(x),
    lambda x, s: (x + 1j).real.astype("int16") + np.angle(x),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=range(len(FUNCTIONS)))
@pytest.mark.parametrize("scalar", [3, 0.25, 2j, np.int16(3), np.float64(0.25)], ids=repr)
def test_python_numbers_yield_to_arrays_as_in_numpy(function, scalar):
    for dtype in ["uint8", "int32", "float16", "float32", "complex64"]:
        a = np.arange(5).astype(dtype)
        expected = function(a, scalar)
        for result in to.map("i,->i", function, a, scalar), to.map("i", lambda x: function(x, scalar), a):
            assert_close(result, expected, expected.dtype)


def test_scalars_of_every_width_reach_the_kernel(backend):
    a = backend.put(np.array([1, 2], "float32"))
    scalars = True, np.int8(-3), 2**40, np.float16(0.5), BFLOAT16.type(2), 1 - 2j, np.complex64(3j), -0.25
    result = to.map(
        "i->i",
        lambda x, *terms: sum(x * term for term in terms if term is not terms[2]) + terms[2] // 2**38,
        a,
        *scalars,
    )
    assert backend.get(result).tolist() == [5.25 + 1j, 6.5 + 2j]


def test_integers_compare_by_value(backend):
    small, large = np.array([-128, 127], "int8"), np.array([0, 2**63], "uint64")

    def tests(x, y, limit):
        return (x < 300) + 2 * (x < limit) + 4 * (y > -1) + 8 * (x < y) + 16 * (y == 2**63 + 1) + 32 * (y > limit)

    result = to.map("i,i->i", tests, backend.put(small), backend.put(large), -1000)
    np.testing.assert_array_equal(backend.get(result), tests(small, large, -1000))


def test_an_integer_that_does_not_fit_is_an_error():
    a = np.ones(2, "int8")
    for call in lambda: to.map("i", lambda x: x + 300, a), lambda: to.map("i", np.add, a, 300):
        with pytest.raises(OverflowError, match="300 is out of the range of int8"):
            call()
    with pytest.raises(ValueError, match="power -1"):
        to.map("i", lambda x: x**-1, a)


def test_half_types_round_constants_and_conversions(backend):
    a = np.array([0.1, 2048], "float16")
    result = to.map("i", lambda x: np.where(x == 0.1, x, (x + 1).astype("float16") - x), backend.put(a))
    assert_close(backend.get(result), [a[0], 0], "float16")


def test_sums_of_bools_and_integers_widen(backend):
    a = backend.put(np.full((2, 300), 100, "int8"))
    assert_close(backend.get(to.map("ij->i", lambda x: x > 0, a, reduce="add")), [300, 300], "int64")
    assert_close(backend.get(to.map("ij->i", "abs", a, reduce="add", dtype="int16")), [30000, 30000], "int16")


def test_maps_without_arrays(backend):
    i, j = to.Coordinate(3), to.Coordinate(40)
    hilbert = to.map("i,j", lambda i, j: 1 / (1 + i + j), i, j, device=backend.device)
    assert_close(backend.get(hilbert), 1 / (1 + np.add.outer(range(3), range(40))), float)
    assert backend.get(to.map("i,j->i", lambda i, j: i, i, j, reduce="add", device=backend.device)).tolist() == [
        0,
        40,
        80,
    ]
    assert backend.get(to.map("->", lambda x: x, 2.5, device=backend.device)) == 2.5


def test_in_place_needs_no_copy(backend):
    a, b = backend.put(A.copy()), backend.put(A[0].copy())
    with to.Map("ij,j->ij", lambda x, y: x * x - y, a, b, out=a) as operation:
        operation.execute(a, b, out=a)
        assert not operation._spec.overlaps(Call([a, b], a))
    np.testing.assert_array_equal(backend.get(a), A * A - A[0])


def test_out_may_overlap_an_operand_in_any_way(backend):
    a = backend.put(A[:, :3].copy())
    to.map("ij,ji->ij", lambda x, y, s: x - s * y, a, a, 2, out=a)
    np.testing.assert_array_equal(backend.get(a), A[:, :3] - 2 * A[:, :3].T)


def test_a_repeated_label_writes_only_the_diagonal(backend):
    square = A[:, :3].copy()
    a = backend.put(square.copy())
    assert to.map("ii->ii", lambda x, shift: x + shift, a, 100, out=a) is a
    np.testing.assert_array_equal(backend.get(a), square + 100 * np.eye(3))
    to.map("i->ii", "neg", a[0], out=a)
    np.fill_diagonal(square, [-95, 4, 3])
    np.testing.assert_array_equal(backend.get(a), square)
    with pytest.raises(ValueError, match="pass out="):
        to.map("ii->ii", "neg", a)
    with pytest.raises(ValueError, match=r"out has shape \(3, 4\)"):
        to.map("ii->ii", "neg", a, out=backend.put(A.copy()))


def test_a_changed_captured_value_is_never_stale(backend):
    a, box = backend.put(np.ones(2)), {}

    def function(x):
        return np.copysign(x, box["value"]) + box["value"]

    def times(x, y):
        return x * y * box["value"]

    for box["value"], expected in [(0.0, 1), (-0.0, -1), (2, 3)]:
        assert backend.get(to.map("i", function, a)).tolist() == [expected] * 2
        assert backend.get(to.permute("i", a, op_a=function)).tolist() == [expected] * 2
        assert backend.get(to.contract("i,i->", a, a, semiring=["add", times, 0])) == 2 * box["value"]


def test_the_class_traces_once_and_takes_other_scalars(backend):
    calls, a = [], backend.put(A)
    with to.Map("ij->j", lambda x, s: calls.append(1) or x * s, a, 1.0, reduce="add") as operation:
        for scalar in 2, -0.5, np.float32(3):
            np.testing.assert_array_equal(backend.get(operation.execute(a, scalar)), (A * scalar).sum(axis=0))
        np.testing.assert_array_equal(backend.get(operation.bind(a, 4.0)()), 4 * A.sum(axis=0))
        np.testing.assert_array_equal(backend.get(asyncio.run(operation.execute_async(a, 5.0))), 5 * A.sum(axis=0))
        with pytest.raises(
            TypeError, match="operand 1 is a scalar of complex128, but the operation is for a scalar of f"
        ):
            operation.execute(a, 1j)
    assert calls == [1]


def test_equal_functions_share_a_plan():
    for scalar in 1.0, 2.0:
        to.map("ij", lambda x, s: x * s + 1, A, scalar)
    assert len(_operations) == 1


def test_a_shared_value_is_computed_once(backend):
    def newton(x):
        root = x
        for _ in range(60):
            root = (root + x / root) / 2
        return root

    assert_close(backend.get(to.map("i", newton, backend.put(np.array([2.0, 9e6])))), [math.sqrt(2), 3000], float)


def test_a_plan_file_is_for_one_function(tmp_path):
    to.Map("i", lambda n: n + 1, to.Coordinate(4)).save_plan(tmp_path / "plan.json")
    to.Map("i", lambda n: n + 1, to.Coordinate(4)).load_plan(tmp_path / "plan.json")
    with pytest.raises(ValueError, match="another problem: its fn"):
        to.Map("i", lambda n: n + 2, to.Coordinate(4)).load_plan(tmp_path / "plan.json")


def test_tuning_a_map(backend):
    a = cases.values(np.random.default_rng(0), (30, 50), "float32")
    result = to.map("ij->i", np.multiply, backend.put(a), -1.0, reduce="argmax", autotune="measure", tune_seconds=0.1)
    np.testing.assert_array_equal(backend.get(result), a.argmin(axis=1))


def test_the_interleaved_form_has_the_function_first():
    np.testing.assert_array_equal(to.map(np.subtract, A, ["r", "c"], A[0], ["c"], ["c", "r"]), (A - A[0]).T)


def test_a_function_stands_wherever_a_name_does(backend):
    a, row = backend.put(A), backend.put(A[2].copy())
    result = to.reduce("ij->j", a, op=np.hypot, op_a=lambda x: x - 1, op_c=lambda x: x**3, beta=2, c=row)
    assert_close(backend.get(result), np.linalg.norm(A - 1, axis=0) + 2 * A[2] ** 3, float)
    result = to.elementwise_trinary(
        "ij,j,ij", a, row, a, op_ab=lambda x, y: x - 2 * y, op_abc=np.arctan2, op_b=lambda x: x % 2, alpha=3
    )
    assert_close(backend.get(result), np.arctan2(3 * A - 2 * (A[2] % 2), A), float)
    assert_close(backend.get(to.permute("ij->ji", a, op_a=lambda x: x > 0)), A.T > 0, bool)
    assert_close(backend.get(to.permute("i", backend.put(np.arange(3)), op_a=lambda x: x / 2)), [0, 0.5, 1], float)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x > 0 else 0, r"np\.where\(condition, x, y\) for if"),
        (lambda x: max(x, 0), r"np\.maximum"),
        (math.exp, r"np\.exp\(x\) for math\.exp"),
        (np.float32, "astype"),
        (lambda x: x + A, "pass that as an operand"),
        (lambda x: [1, 2][x], "gather"),
        (lambda x: x[0], "one element at a time"),
        (np.sum, "pass reduce="),
        (np.add.reduce, "pass reduce="),
        (np.spacing, "the ufuncs that work are absolute, add"),
        (lambda x: np.exp(x, dtype="f4"), "astype"),
        (lambda x: (x, x), "return one number"),
        (lambda x: None, "return one number"),
        (lambda x, y: x, r"on 1 argument\(s\) it raised"),
        (np.add, r"add takes 2 argument\(s\), not 1"),
    ],
    ids=range(15),
)
def test_what_cannot_be_traced_says_what_to_write(function, advice):
    with pytest.raises(TypeError, match=f"^'ij': .*{advice}") as raised:
        to.map("ij", function, A)
    assert isinstance(raised.value, to.TensorOpsError)


def test_a_function_of_c_must_fit_the_result():
    with pytest.raises(TypeError, match="storing it as int64 would lose"):
        to.reduce("ij->i", A.astype(int), op_c=lambda x: x / 2, beta=1, c=np.ones(3, int))


def test_errors_count_all_the_operands():
    with pytest.raises(ValueError, match=r"operand 1 has shape \(4, 3\)"):
        to.Map(",ij", "mul", 2.0, A).execute(2.0, A.T)
    with pytest.raises(ValueError, match="'j' has extent 4 in operand 0 but 5 in operand 1"):
        to.map("ij,j", "mul", A, to.Coordinate(5))
    with pytest.raises(ValueError, match="'j' is missing from the result"):
        to.map("ij->i", "neg", A)


def test_scalars_take_the_type_that_a_function_widens_to(backend):
    a = backend.put(np.array([3, 4], "uint8"))
    assert backend.get(to.reduce("i->", a, op_a=lambda x: x / 2, alpha=-0.5)) == -1.75
    assert backend.get(to.reduce("i->", a, op=np.hypot, alpha=-1)) == -5
    assert backend.get(to.permute("i->i", a, op_a=lambda x: x * 1j, alpha=1j)).tolist() == [-3, -4]
    halves = to.elementwise_binary("i,i->i", a, a, op_a=lambda x: x / 2, op_ac="sub", gamma=0.25)
    assert backend.get(halves).tolist() == [0.75, 1]


@pytest.mark.parametrize("function", [lambda x, k: x * 2**-k, lambda x, k: x / 10**k, lambda x, k: x * (k << 60)])
def test_integer_scalars_that_leave_int64_are_refused(function):
    with pytest.raises(OverflowError, match="pass the scalar as a float"):
        to.map("i->i", function, np.ones(2), 20)
    assert to.map("i->i", lambda x, k: x * (2**k - 1), np.ones(2), 20).tolist() == [2**20 - 1] * 2


def test_a_signed_sum_into_uint64_does_not_wrap_early(backend):
    a = backend.put(np.array([100, 100], "int8"))
    assert backend.get(to.map("i->", lambda x: x, a, reduce="add", dtype="uint64")) == 200


def test_a_float_result_does_not_round_what_is_compared(backend):
    a, b = backend.put(np.array([2**60 + 1])), backend.put(np.array([2**60]))
    assert backend.get(to.elementwise_binary("i,i->i", a, b, op_ac="eq", dtype=float)).tolist() == [0]
