"""NumPy's own einsum tests, from the installed NumPy, run with our function in place of theirs.

Many of them compare einsum with itself, so each result is also checked against NumPy's.
"""

import warnings

import numpy as np
import pytest
from numpy._core.tests import test_einsum as suite

import tensorops as to

DIFFERENCES = {
    "test_einsum_object_errors": "object results",
    "test_einsum_sums_object": "object results",
    "test_object_loop": "object results",
    "test_subscript_range": "there is no cap of 52 labels",
    "test_einsum_views": "a result is never a view of an input",
    "test_output_order": 'order="K" gives C or F order',
}
numpy_einsum = np.einsum


def cross_checked_einsum(*operands, **keywords):
    plain = {name: value for name, value in keywords.items() if name != "optimize"}
    if isinstance(plain.get("out"), np.ndarray):
        plain["out"] = plain["out"].copy()
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = numpy_einsum(*operands, **plain)
    except Exception:
        return to.einsum(*operands, **keywords)
    result = to.einsum(*operands, **keywords)
    assert (type(result), result.dtype, result.shape) == (type(expected), expected.dtype, expected.shape)
    if result.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
    else:  # NumPy's own sums are off by more than ours.
        np.testing.assert_allclose(result, expected, rtol=max(2 * np.finfo(result.dtype).eps, 1e-13))
    return result


@pytest.fixture(autouse=True)
def swapped(request, monkeypatch):
    if reason := DIFFERENCES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    monkeypatch.setattr(np, "einsum", cross_checked_einsum)
    parameters = getattr(request.node, "callspec", None)
    if parameters and parameters.params.get("einsum_fn") is numpy_einsum:
        monkeypatch.setitem(parameters.params, "einsum_fn", cross_checked_einsum)


globals().update({name: test for name, test in vars(suite).items() if name.lower().startswith("test")})
