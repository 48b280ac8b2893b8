import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorops as to
from tensorops.ir.notation import resolve

A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "arguments",
    [
        ("ij,jk->ik", A, B),
        (" i j ,\tj k\n -> i k ", A, B),
        ("αβ,βγ", A, B),
        ("...j,jk", A, B),
        (A, ["row", 7], B, [7, "col"], ["row", "col"]),
        (A, [(0, 0), (0, 1)], B, [(0, 1), (1, 1)]),
        (A, [..., 100], B, np.array([100, 200])),
    ],
    ids=range(7),
)
def test_ways_to_write_a_matrix_product(arguments):
    np.testing.assert_array_equal(to.Contraction(*arguments).execute(A, B), A @ B)


def test_an_implicit_elementwise_result_keeps_every_mode():
    np.testing.assert_array_equal(to.elementwise_binary("ij,j", A, A[0]), A + A[0])


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        ("ij,kj->ik", "mode 'j' has extent 3 in operand 0 but 4 in operand 1"),
        ("ii,jk", "mode 'i' repeats in operand 0 with extents 2 and 3"),
        ("ij,jkl", r"operand 1 has shape \(3, 4\), 2 axes, but 3 label"),
        ("ij", "names 1 operand.*but 2 were given"),
        ("ij,jk->iz", "mode 'z' of the result is in no operand"),
        ("ij,jk->ii", "'i' stands 2 times in the result"),
        ("ij,jk>ik", "the arrow is '->'"),
        ("ij,jk→ik", "the arrow is '->'"),
        ("i1,1k", "'1' cannot stand in 'i1': labels are letters"),
        ("..j,jk", "an ellipsis is exactly"),
        ("...j,jk->k", "the result needs it too"),
        ("...,...", "has extent 2 in operand 0 but 3 in operand 1"),
        ("ij,jk->i->k", "more than one '->'"),
    ],
)
def test_errors_name_the_expression_and_the_numbers(expr, message):
    with pytest.raises(ValueError, match=message) as caught:
        to.einsum(expr, A, B)
    assert isinstance(caught.value, to.TensorOpsError)
    assert str(caught.value).startswith(repr(expr))


def test_labels_that_cannot_be_sorted_need_an_explicit_result():
    with pytest.raises(TypeError, match="list the result's labels"):
        to.einsum(A, ["row", 7])


term = st.text("ijkJ ", max_size=3) | st.builds("{}...{}".format, st.text("ij", max_size=1), st.text("jk", max_size=1))


@given(st.lists(term, min_size=1, max_size=3), st.none() | term, st.data())
def test_we_accept_and_refuse_what_numpy_does(terms, output, data):
    expr = ",".join(terms) + ("" if output is None else f"->{output}")
    ranks = [sum(map(str.isalpha, term)) + ("." in term) * data.draw(st.integers(0, 2)) for term in terms]
    shapes = [tuple(data.draw(st.sampled_from([1, 2, 2, 2, 3])) for _ in range(rank)) for rank in ranks]
    try:
        expected = np.einsum(expr, *map(np.ones, shapes)).shape
    except ValueError:
        with pytest.raises(to.TensorOpsError):
            resolve(expr, shapes)
    else:
        equation = resolve(expr, shapes)
        assert equation.shape_of(equation.output) == expected
