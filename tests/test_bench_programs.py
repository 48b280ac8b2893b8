"""The cases of `python -m bench programs`, at tiny sizes."""

import json
import subprocess
from functools import partial

import numpy as np
import pytest

import tensorops as to
from bench.__main__ import main as bench
from bench.programs import (
    changing,
    common,
    dmrg,
    mps,
    packages,
    processes,
    ragged,
    shapes,
    small,
    start,
    tebd,
    training,
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs some cases, and gives the exit status and the rows."""
    for module, constants in {
        changing: {"ROUNDS": {"cpu": 1}, "PEERS": {"cpu": ["opt_einsum"]}},
        packages: {"ROUNDS": 1},
        shapes: {"UNTIMED_SHAPES": 1, "TIMED_SHAPES": 2},
        small: {"CALLS": 1, "ROUNDS": 1},
        training: {"SCALE": {"cpu": 0.1}, "SECONDS_TO_HEAT": {"cpu": 0}, "ROUNDS": 1, "WARM_UP_STEPS": 1},
    }.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)

    def run(only, *others):
        figures = tmp_path / "figures.json"
        status = bench(["programs", "--device", "cpu", "--only", only, "--json", str(figures), *others])
        return status, json.loads(figures.read_text())["programs"]

    return run


def test_dmrg_reaches_the_exact_energy():
    assert dmrg.run(np, common.contender("opt_einsum", "cpu"), 10, 32, 4) == pytest.approx([-4.258035207283], abs=1e-9)


def test_tebd_follows_the_state_vector():
    state, expected = np.eye(16)[0b0101], []
    for _ in range(3):
        for bond in (0, 2, 1):
            state = tebd.gates(4)[bond] @ state.reshape(2**bond, 4, -1)
        expected += [(abs(state.reshape(2**site, 2, -1)) ** 2).sum((0, 2)) @ mps.SZ.diagonal() for site in range(4)]
    np.testing.assert_allclose(tebd.run(np, to.einsum, 4, 4, 3), expected, atol=1e-6)


def test_ragged_stays_in_float32():
    def einsum(expression, *operands):
        assert all(x.dtype == "float32" for x in operands)
        return np.einsum(expression, *operands)

    assert len(ragged.run(np, einsum, 2, 3, 12, 2, 4)) == 2


def test_a_workload_in_fresh_processes(run, monkeypatch):
    sizes = changing.WORKLOADS["ragged"].sizes
    monkeypatch.setitem(sizes, "cpu", sizes["tiny"])
    status, (row,) = run("ragged")
    assert (status, row["calls"], row["shapes"]) == (0, 36, 24)
    assert 0 < row["seconds"]["in einsum"]["tensorops"] < row["seconds"]["whole run"]["tensorops"]


def test_start_has_not_imported_tensorops_before_the_clock():
    job = {"device": "cpu", "expression": shapes.EXPRESSIONS[0], "library": "numpy"}
    assert processes.run_each(start.prepare, [job])[0]["error"] < 1e-12
    with pytest.raises(RuntimeError, match="imported before the clock"):
        start.prepare(**job)


def test_a_failed_process_is_reported():
    with pytest.raises(subprocess.CalledProcessError):
        processes.run_each(start.prepare, [{}])


def test_shapes_and_small_calls(run):
    status, rows = run("shapes,small")
    assert (status, [row["name"] for row in rows]) == (0, ["shapes"] * 2 + ["small"] * 3)
    assert list(rows[0]["seconds"]) == ["new shape", "same shape", "new labels"]


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_result_sets_the_exit_status(run, monkeypatch, factor):
    monkeypatch.setattr(to, "tensordot", lambda *arguments: factor * np.tensordot(*arguments))
    status, rows = run("small")
    assert (status, [row["wrong"] for row in rows]) == (1, [True, True, False])


def test_the_layers(run):
    pytest.importorskip("torch")
    status, rows = run("layers-*")
    assert (status, [list(row["seconds"]) for row in rows]) == (0, [["early", "hot"]] * 6)


def test_a_compiled_layer(run, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(training, "BACKEND", "aot_eager")
    status, (row,) = run("compiled-layers-linear-attention")
    assert (status, list(row["seconds"])) == (0, ["early", "hot"])


def test_gradients_under_jax(capsys):
    pytest.importorskip("jax")
    assert bench(["jax", "--device", "cpu", "--only", "khatri-rao", "--shrink", "10KB"]) == 0
    assert "speed over jax" in capsys.readouterr().out


def test_a_layer_with_wrong_gradients_under_another_setting(run, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(to, "einsum", lambda *arguments: 2 * (y := torch.einsum(*arguments)) - y.detach())
    status, (row,) = run("layers-soft-experts", "--autotune", "measure")
    assert (status, list(row["seconds"])) == (1, ["early", "hot", "measure"])


@pytest.mark.parametrize(
    ("name", "size"),
    [("quimb-dmrg", (4, 4)), ("quimb-tebd", (4, 0.1)), ("pyscf-uccsd", ("sto-3g",)), ("pyscf-eom", ("sto-3g",))],
)
def test_another_package(run, monkeypatch, name, size):
    pytest.importorskip(name.split("-")[0])
    build = packages.PROGRAMS[name]
    monkeypatch.setitem(packages.PROGRAMS, name, partial(build.func, *size, **build.keywords))
    status, rows = run(name)
    assert (status, len(rows)) == (0, 1)


def test_a_program_that_never_calls_tensorops_is_refused(monkeypatch):
    monkeypatch.setitem(packages.PROGRAMS, "idle", lambda: lambda ours: 1.0)
    with pytest.raises(RuntimeError, match="idle never called tensorops"):
        packages.run("idle")


def test_a_missing_package_is_skipped(run, monkeypatch, capsys):
    monkeypatch.setattr("bench.programs.suite.find_spec", lambda name: None)
    assert run("pyscf-eom") == (0, [])
    assert "skipped, as pyscf is not installed" in capsys.readouterr().out
