"""The cases of `python -m bench blocks`."""

import numpy as np
import pytest

import tensorops as to
from bench import blocks, suites
from bench.__main__ import main as bench
from tests.support.block_tensors import dense


def test_the_smallest_case_equals_its_dense_form():
    (case,) = suites.load("blocks", ["chain-64"])
    tensors = blocks.block_tensors(*blocks.problem(case))
    assert [len(x.blocks) for x in tensors] == [16, 6, 6, 16, 20]
    expected = blocks.by_hand(np.tensordot, *map(dense, tensors))
    np.testing.assert_allclose(dense(to.einsum(blocks.EXPRESSION, *tensors)), expected, atol=1e-11)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1.001, 1)])
def test_a_wrong_result_sets_the_exit_status(factor, status, monkeypatch):
    pytest.importorskip("symmray")
    einsum = to.einsum
    monkeypatch.setattr(blocks, "SECONDS_IN_A_TURN", 0)
    monkeypatch.setattr(to, "einsum", lambda *arguments: factor * einsum(*arguments))
    assert bench(["blocks", "--device", "cpu", "--only", "chain-64"]) == status
