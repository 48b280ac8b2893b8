"""Integers compare by value, even where they are promoted to float64."""

import operator

import numpy as np
import pytest

import tensorops as to

UNSIGNED = np.array([0, 1, 2**53, 2**53 + 1, 2**62 + 1, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1], "uint64")
SIGNED = np.array([-(2**63), -(2**62) - 1, -1, 0, 1, 2**53, 2**53 + 1, 2**62, 2**62 + 1, 2**63 - 1], "int64")
U, S = UNSIGNED.astype(object)[:, None], SIGNED.astype(object)


@pytest.fixture
def operands(backend):
    return backend.put(UNSIGNED), backend.put(SIGNED)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_named_operators(backend, operands, name):
    expected = getattr(operator, name)(U, S)
    np.testing.assert_array_equal(
        backend.get(to.elementwise_binary("i,j", *operands, op_ac=name)), expected, strict=True
    )
    result = to.elementwise_binary("j,i->ij", *operands[::-1], op_ac=name, dtype="float32")
    np.testing.assert_array_equal(backend.get(result), getattr(operator, name)(S, U).astype("float32"), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x < y) | (x == y),
        lambda x, y: np.where(x > y, 0.5, -1),
        lambda x, y: x - 1 == y,
        lambda x, y: (x == 2**63 + 1) & (y < 2**63 - 1),
        lambda x, y: np.maximum(x, y) > abs(y),
        lambda x, y: np.where(y < 0, -y, x) == x,
    ],
    ids=range(6),
)
def test_traced_functions(backend, operands, function):
    result = to.elementwise_binary("i,j", *operands, op_ac=function)
    np.testing.assert_array_equal(backend.get(result), function(U, S))


def test_scalars(backend, operands):
    with to.ElementwiseBinary("i,j", *operands, op_ac="gt") as operation:
        for alpha, gamma in (1, 1), (2, 2), (1, -1), (0, 1), (3, 0):
            np.testing.assert_array_equal(
                backend.get(operation.execute(*operands, alpha, gamma)), alpha * U > gamma * S
            )
        for alpha in 0.5, 1.5, 1e300, np.nan:
            with np.errstate(over="ignore"):
                expected = alpha * UNSIGNED[:, None] > SIGNED.astype(float)
            np.testing.assert_array_equal(backend.get(operation.execute(*operands, alpha)), expected)


def test_nested_in_the_trinary_operation(backend, operands):
    (u, s), half = operands, backend.put(np.array(0.5))
    result = to.elementwise_trinary("i,j,", u, s, half, op_ab="gt", op_abc="mul", gamma=0.5)
    np.testing.assert_array_equal(backend.get(result), (U > S) / 4, strict=True)
    result = to.elementwise_trinary(",i,j", half, u, s, op_ab="eq", op_abc="safe_div", nest="right", on_zero=7)
    np.testing.assert_array_equal(backend.get(result), np.where(U == S, 0.5, 7))
    result = to.elementwise_trinary("i,,j", u, 1, s, op_abc="eq")
    np.testing.assert_array_equal(backend.get(result), U + 1 == S)
    result = to.elementwise_trinary("i,j,", u, s, 2**63 + 1, op_ab="max", op_abc="lt")
    np.testing.assert_array_equal(backend.get(result), np.maximum(U, S) < 2**63 + 1)


def test_tests_on_each_operand(backend, operands):
    result = to.elementwise_binary(
        "i,j", *operands, op_a=lambda x: x > 2**63, op_c=lambda x: x < 0, op_ac=operator.and_
    )
    np.testing.assert_array_equal(backend.get(result), (U > 2**63) & (S < 0), strict=True)


def test_python_integers(backend, operands):
    u, s = operands
    assert backend.get(to.elementwise_binary("i,", s, 2**63, op_ac="lt")).all()
    assert backend.get(to.elementwise_binary(",i", -1, u, op_ac="lt")).all()
    assert backend.get(to.indexing.find("i->", s, 2**63)) == -1
    assert backend.get(to.indexing.find("i->", u, -1)) == -1
    assert backend.get(to.indexing.find("i->", u, np.int64(2**53 + 1))) == 3


@pytest.mark.parametrize("dtype", ["uint64", "int64"])
def test_relatively_equal_tells_neighbours_apart(backend, dtype):
    a, b = backend.put(np.array([2**62 + 1], dtype)), backend.put(np.array([2**62], "int64"))
    verdicts = [backend.get(to.compare.relatively_equal(a, b, epsilon, 0)).item() for epsilon in (0, 1e-20, 1e-18)]
    assert verdicts == [False, False, True]
