"""Timing, on a clock of our own; the store; and each setting of `autotune`."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import tensorops as to
from tensorops.engines.decision import Decision
from tensorops.tuning import timing
from tests.support.backends import Cpu

rng = np.random.default_rng(0)
EXPR, A, B = "akb,jk->jba", rng.random((30, 40, 50)), rng.random((8, 40))


class ScriptedBed:
    """A test bed on which each candidate takes the time that its name says."""

    def __init__(self):
        self.now, self.ran = 0.0, []

    def launcher(self, executable, scalars):
        return executable

    def seconds(self, launch, repeats):
        self.now += launch * repeats
        self.ran.append(launch)
        return launch

    def time(self, times, budget=100, estimates=None):
        candidates = [
            Decision(to.Engine.CPU, "", (), str(t), e) for t, e in zip(times, estimates or [1e-9] * 99, strict=False)
        ]
        trials = timing.time_decisions(
            candidates, lambda c: float(c.name) or None, self, (1,), budget, clock=lambda: self.now
        )
        return [trial.launch for trial in trials]


def test_the_fastest_wins_and_what_cannot_be_built_is_passed_over():
    assert ScriptedBed().time([0, 0.3, 0.1, 0, 0.2]) == [0.1, 0.2, 0.3]


def test_noise_does_not_unseat_the_favourite():
    assert ScriptedBed().time([0.1, 0.0995])[0] == 0.1


def test_the_budget_is_kept_but_the_favourite_always_runs():
    bed = ScriptedBed()
    assert len(bed.time([0.5 - n / 100 for n in range(20)], budget=3)) < 6
    assert bed.now <= 3
    assert ScriptedBed().time([5, 1], budget=1) == [5]


def test_slow_candidates_are_abandoned_and_hopeless_ones_never_run():
    bed = ScriptedBed()
    bed.time([0.1, 0.9, 0.11, 50], estimates=[0.1, 0.1, 0.1, 50])
    assert (bed.ran.count(0.9), bed.ran.count(50)) == (1, 0)
    assert bed.ran.count(0.11) > 2


def basis(backend, **options):
    with to.Contraction(EXPR, backend.put(A), backend.put(B), **{"tune_seconds": 0.5} | options) as operation:
        return str(operation.explain()).partition("chosen by ")[2].split("\n")[0]


def stored_files():
    return list(Path(os.environ["TENSOROPS_CACHE_DIR"]).glob("plans/*"))


def test_what_is_measured_is_stored_and_recalled(backend):
    assert (basis(backend), stored_files()) == ("the cost model", [])
    assert basis(backend, autotune="measure").startswith("timing")
    assert basis(backend, autotune="measure") == basis(backend, autotune="incremental") == "the plan store"
    assert (
        basis(backend, autotune="measure", deterministic=True) == basis(backend, autotune="patient") == "the cost model"
    )
    assert basis(backend, autotune="measure", precision="strict").startswith("timing")


@pytest.mark.parametrize("damage", [b"", b"{", b"[]", b"\xff\xfe", b'{"engine": "cpu", "candidate": "gone"}'])
def test_a_damaged_entry_is_a_miss(damage):
    basis(Cpu(), autotune="measure")
    (entry,) = stored_files()
    entry.write_bytes(damage)
    assert basis(Cpu(), autotune="measure").startswith("timing")
    assert json.loads(entry.read_bytes())["engine"] == "cpu"


def test_a_store_that_cannot_be_written_costs_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path / "file"))
    np.testing.assert_allclose(to.einsum(EXPR, A, B, autotune="measure"), np.einsum(EXPR, A, B))
    assert "could not be stored" in caplog.text


def test_tuning_never_writes_to_the_users_arrays(backend):
    a, b, out = backend.put(A.copy()), backend.put(B.copy()), backend.put(np.ones((8, 50, 30)))
    to.contract(EXPR, a, b, beta=1, out=out, autotune="measure", tune_seconds=0.5)
    np.testing.assert_allclose(backend.get(out), np.einsum(EXPR, A, B) + 1)
    np.testing.assert_array_equal(backend.get(a), A)


def test_the_cost_model_decides_where_scratch_does_not_fit(backend):
    huge = to.TensorSpec((2**20, 2**20), "float32", device=backend.device)
    vector = to.TensorSpec((2**20, 4), "float32", device=backend.device)
    assert "chosen by the cost model" in str(to.Contraction("ij,jk", huge, vector, autotune="measure").explain())


def test_incremental_tunes_once_a_problem_has_cost_as_much_as_tuning(backend):
    a, b = backend.put(A), backend.put(B)
    with to.Contraction(EXPR, a, b, autotune="incremental", tune_seconds=0.02) as operation:
        operation.execute(a, b)
        calls = int(operation._plans.first.calls_until_tuning)
        for _ in range(calls):
            operation.execute(a, b)
        assert calls > 1
        assert "the cost model" in str(operation.explain())
        for _ in range(2):
            operation.execute(a, b)
        operation._plans.promotion.result()
        np.testing.assert_allclose(backend.get(operation.execute(a, b)), np.einsum(EXPR, A, B))
        assert "timing" in str(operation.explain())


def test_a_tuned_decision_carries_over_to_calls_with_beta(backend):
    a, b = backend.put(A), backend.put(B)
    with to.Contraction(EXPR, a, b, autotune="measure", tune_seconds=0.5) as operation:
        out = operation.execute(a, b)
        operation.execute(a, b, beta=1, out=out)
        assert "timing" not in str(operation.explain())
        np.testing.assert_allclose(backend.get(out), 2 * np.einsum(EXPR, A, B))


def test_explain_counts_a_network(backend):
    specs = [to.TensorSpec(shape, "float64", device=backend.device) for shape in [(8, 900), (900, 8), (8, 900)]]
    explanation = to.Contraction("ij,jk,kl->il", *specs).explain()
    assert explanation.engine in (
        ["cpu"] if backend.device == "cpu" else ["cutensor", "kernels", "cutensor+kernels", "kernels+cutensor"]
    )
    assert (explanation.path, explanation.slices) == ([(0, 1), (0, 1)], 1)
    assert (explanation.flops, explanation.largest_intermediate) == (2 * 2 * 8 * 8 * 900, 8 * 900)
    assert explanation.workspace_bytes >= 8 * 8 * 8
    assert re.search("ij,jk->(ik|ki): ", str(explanation))


def test_intermediates_reuse_their_memory():
    square = to.TensorSpec((64, 64), "float64")
    chain = [item for n in range(30) for item in (square, [n, n + 1])]
    in_order = [(0, 1)] + [(0, left - 1) for left in range(29, 1, -1)]
    assert to.Contraction(*chain, optimize=in_order).explain().workspace_bytes == 2 * 64 * 64 * 8


def test_a_shorter_timing_does_not_stand_in_for_a_longer_one():
    budgets = (0.1, 0.1, 0.05, 0.2, 0.2, 0.1)
    timed = [basis(Cpu(), autotune="measure", tune_seconds=seconds).startswith("timing") for seconds in budgets]
    assert timed == [True, False, False, True, False, False]


def test_incremental_starts_from_a_shorter_timing_and_times_again():
    basis(Cpu(), autotune="measure", tune_seconds=0.01)
    with to.Contraction(EXPR, A, B, autotune="incremental", tune_seconds=0.02) as operation:
        assert "the plan store" in str(operation.explain())
        for _ in range(int(operation._plans.first.calls_until_tuning) + 2):
            operation.execute(A, B)
        operation._plans.promotion.result()
        assert "timing" in str(operation.explain())
