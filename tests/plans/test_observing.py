"""Plots, NVTX ranges and the log."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib import pyplot

import tensorops as to

A = np.ones((20, 20))


def test_a_plot_puts_each_step_at_its_intensity():
    with to.Contraction("ij,jk,kl", A, A, A) as operation:
        explanation = operation.explain()
    figure = explanation.plot()
    pyplot.close(figure)
    roofline, tree = figure.axes
    (points,) = roofline.collections
    assert points.get_offsets()[:, 0].tolist() == [2 * 20**3 / (3 * A.nbytes)] * 2
    assert points.get_label() == "cpu, estimated"
    assert len(tree.collections[-1].get_offsets()) == 5


@pytest.mark.parametrize(
    ("operation", "points"),
    [
        (lambda: to.Permutation("ij->ji", A), 1),
        (lambda: to.Contraction("ij,jk,kl", A[:0], A, A), 0),
        (lambda: to.Contraction(A, [r"$\nonsense", 0], A, [0, "$"], [r"$\nonsense", "$"]), 1),
    ],
    ids=["a copy", "empty", "labels like TeX"],
)
def test_odd_plans_are_drawn(operation, points, tmp_path):
    figure = operation().explain().plot(tmp_path / "plan.svg")
    assert len(figure.axes[0].texts) == points
    assert "<svg" in (tmp_path / "plan.svg").read_text()


def test_a_plot_without_matplotlib_gives_the_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorops.plans.drawing", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"needs matplotlib.*pip install '\.\[plot\]'"):
        to.Permutation("ij", A).explain().plot()


@pytest.mark.parametrize("setting", ["1", "0"])
def test_nvtx_ranges_surround_planning_and_each_launch(backend, monkeypatch, setting):
    a, events = backend.put(A), []
    nvtx = SimpleNamespace(RangePush=events.append, RangePop=lambda: events.append("end"))
    monkeypatch.setitem(sys.modules, "cupy.cuda.nvtx", nvtx)
    monkeypatch.setenv("TENSOROPS_NVTX", setting)
    with to.Contraction("ij,jk", a, a) as operation:
        results = [operation.execute(a, a), operation.execute(a, a), operation.bind(a, a)()]
    assert all((backend.get(result) == 20).all() for result in results)
    assert events == (["tensorops plan 'ij,jk'", "end", *["tensorops 'ij,jk'", "end"] * 3] if setting == "1" else [])


@pytest.mark.gpu
def test_nvtx_itself_takes_any_label(monkeypatch):
    import cupy

    monkeypatch.setenv("TENSOROPS_NVTX", "1")
    a = cupy.asarray(A)
    assert (to.einsum("αβ,βγ", a, a).get() == 20).all()


def test_planning_is_logged_and_calls_are_not(caplog):
    with caplog.at_level("DEBUG", "tensorops"), to.Contraction("ij,jk", A, A) as operation:
        for _ in range(3):
            operation.execute(A, A)
    assert [record.levelname for record in caplog.records] == ["INFO", "DEBUG"]
    assert "'ij,jk' is planned in" in caplog.messages[0]
    assert "step 0: cpu" in caplog.messages[1]


def test_a_function_logs_one_plan_for_near_shapes_and_has_ranges_for_each(caplog, monkeypatch):
    events = []
    monkeypatch.setitem(sys.modules, "cupy.cuda.nvtx", SimpleNamespace(RangePush=events.append, RangePop=lambda: None))
    monkeypatch.setenv("TENSOROPS_NVTX", "1")
    with caplog.at_level("DEBUG", "tensorops"):
        for extent in 400, 400, 401:
            to.einsum("ij,jk", *[np.ones((extent, extent))] * 2)
    assert [record.levelname for record in caplog.records] == ["INFO", "DEBUG"]
    assert "shapes of ab,bc->ac are planned in" in caplog.messages[0]
    planning, launch = "tensorops plan 'ij,jk'", "tensorops 'ij,jk'"
    assert events == [planning, launch, launch, planning, launch]
