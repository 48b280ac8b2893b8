"""The cases of `python -m bench compiled`, at tiny sizes."""

import json
from functools import partial

import numpy as np
import pytest

import tensorops as to
from bench.__main__ import main as bench
from bench.compiled import coupled_cluster, suite


def test_the_expanded_equations_equal_the_factorised():
    arrays, einsum = coupled_cluster.random_problem(np, 3, 4), partial(np.einsum, optimize=True)
    for one, other in zip(
        coupled_cluster.expanded(einsum, arrays), coupled_cluster.factorised(einsum, arrays), strict=True
    ):
        np.testing.assert_allclose(one, other, atol=1e-14)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1.001, 1)])
def test_a_wrong_result_sets_the_exit_status(factor, status, tmp_path, monkeypatch):
    einsum, figures = to.einsum, tmp_path / "figures.json"
    monkeypatch.setattr(suite, "SECONDS_IN_A_TURN", 0)
    monkeypatch.setitem(suite.CASES["spectral-element"].sizes, "cpu", (4, 3))
    monkeypatch.setattr(to, "einsum", lambda *arguments: factor * einsum(*arguments))
    assert bench(["compiled", "--device", "cpu", "--only", "spectral-*", "--json", str(figures)]) == status
    (row,) = json.loads(figures.read_text())["compiled"]
    assert list(row["seconds"]["default"]) == ["tensorops", "numpy"]
