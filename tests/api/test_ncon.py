"""The ncon convention, and the warning for those who expect it of einsum."""

import asyncio
import warnings

import numpy as np
import pytest

import tensorops as to

A, B, S = (np.random.default_rng(0).random(shape) for shape in [(2, 3), (3, 4), (3, 3)])


@pytest.mark.parametrize(
    ("tensors", "labels", "expected"),
    [
        ([A, B], [[-1, 1], [1, -2]], A @ B),
        ((A, B), ((-2, 7), (7, -1)), (A @ B).T),
        ([A, B], [[-1, 1], [1, -3]], A @ B),
        ([A, S, B], np.array([[-1, 2], [2, 1], [1, -2]]), A @ S @ B),
        ([A], [(np.int32(-2), np.int64(-1))], A.T),
        ([S], [[1, 1]], np.trace(S)),
        ([A[0], B[0]], [[-2], [-1]], np.outer(B[0], A[0])),
        ([np.array(2.0), A], [[], [-1, -2]], 2 * A),
        ([S, S], [[-1, 1], [-1, 1]], (S * S).sum(1)),
        ([A], [[-1, 1]], A.sum(1)),
    ],
)
def test_values(backend, tensors, labels, expected):
    result = backend.get(to.ncon([backend.put(x) for x in tensors], labels))
    np.testing.assert_allclose(result, expected, strict=True)


def test_the_keywords_of_contract():
    out = np.ones((2, 4))
    assert to.ncon([A, B], [[-1, 1], [1, -2]], alpha=2, beta=3, out=out, optimize="greedy") is out
    np.testing.assert_allclose(out, 2 * A @ B + 3)


@pytest.mark.parametrize(
    ("tensors", "labels", "kind", "message"),
    [
        (S, [[1, 1]], TypeError, "list or tuple of arrays, not ndarray"),
        ([S], [1, 1], TypeError, "a list of integers for each tensor"),
        ([S], ["ii"], TypeError, "a list of integers for each tensor"),
        ([S], [[1.0, 1.0]], TypeError, "a list of integers for each tensor"),
        ([S], [[True, -1]], TypeError, "a list of integers for each tensor"),
        ([S], [{-1, -2}], TypeError, "a list of integers for each tensor"),
        ([S], None, TypeError, "a list of integers for each tensor"),
        ([], [], ValueError, "at least one tensor"),
        ([S, S], [[1, 1]], ValueError, r"2 tensor\(s\), but 1 list"),
        ([S, S], [[-1, 1], [1, 0]], ValueError, "tensor 1 has the label 0"),
        ([S], [[-1]], ValueError, "2 axes, but 1 label"),
        ([A, A], [[-1, 1], [1, -2]], ValueError, "mode 1 has extent 3 in operand 0 but 2 in operand 1"),
    ],
)
def test_errors(tensors, labels, kind, message):
    with pytest.raises(kind, match=message) as caught:
        to.ncon(tensors, labels)
    assert isinstance(caught.value, to.TensorOpsError)


async def awaited():
    return await to.einsum_async(A, [-1, 1], B, [1, -2])


@pytest.mark.parametrize(
    "call",
    [
        lambda: to.einsum(A, [-1, 1], B, [1, -2]),
        lambda: to.contract(A, np.array([-1, 1]), B, np.array([1, -2])),
        lambda: to.Contraction(A, [-1, 1], B, [1, -2]).execute(A, B),
        lambda: to.permute(A @ B, [-1, -2]),
        lambda: to.ElementwiseBinary(A @ B, [-1, -2], A @ B, [-1, -2]).execute(A @ B, A @ B, gamma=0),
        lambda: asyncio.run(awaited()),
    ],
)
def test_an_implicit_result_with_several_negative_labels_warns_at_the_callers_line(call):
    for _ in range(2):  # The second call finds its plan in the cache.
        with pytest.warns(UserWarning, match=r"sorted as \[-2, -1\].*tensorops\.ncon") as caught:
            np.testing.assert_allclose(call(), (A @ B).T)
        assert [warning.filename for warning in caught] == [__file__]


def test_no_warning_where_the_order_is_not_in_doubt():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        np.testing.assert_allclose(to.einsum(A, [-1, 1], B, [1, -2], [-1, -2]), A @ B)
        np.testing.assert_allclose(to.einsum(A, [-1, -2], B[:, 0], [-2]), A @ B[:, 0])
        np.testing.assert_allclose(to.ncon([A, B], [[-1, 1], [1, -2]]), A @ B)
