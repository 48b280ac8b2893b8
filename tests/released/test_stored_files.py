"""Files that earlier releases wrote still load, and what they say is what runs."""

import dataclasses
import enum
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorops as to
from tests.released.write_fixtures import CASES, EXPORT_SHAPES, on_gpu, on_the_recorded_cpu
from tests.support.fake_cuda import on_fake_cuda

FIXTURES = Path(__file__).parent / "fixtures"
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(params=["as it is", "a later release"])
def release(request, monkeypatch):
    """A later release has another version, and its classes print in another way."""
    if request.param == "a later release":
        for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == "tensorops"]:
            if hasattr(module, "__version__"):
                monkeypatch.setattr(module, "__version__", "7.1.0")
            for kind in [value for value in vars(module).values() if isinstance(value, type)]:
                is_data = dataclasses.is_dataclass(kind) or issubclass(kind, tuple | enum.Enum)
                if is_data and kind.__module__ == module.__name__ and kind.__name__ != "Explanation":
                    monkeypatch.setattr(kind, "__repr__", lambda _: "renamed")
    with on_the_recorded_cpu():
        yield


@pytest.fixture
def released_store():
    folder = Path(os.environ["TENSOROPS_CACHE_DIR"], "plans")
    folder.mkdir()
    for name, content in json.loads((FIXTURES / "store.json").read_text()).items():
        (folder / name).write_text(content)


def saved_by(operation, folder):
    operation.save_plan(folder / "again.json")
    return json.loads((folder / "again.json").read_text())


def assert_follows(operation, fields, basis, folder):
    explanation, again = operation.explain(), saved_by(operation, folder)
    assert explanation.path == list(map(tuple, fields["path"]))
    assert (again["problem"], again["steps"]) == (fields["problem"], fields["steps"])
    assert "note:" not in str(explanation)
    assert "the cost model" not in str(explanation)
    assert "timing" not in str(explanation)
    for step in fields["steps"]:
        assert f"{step['engine']} ({step['candidate']}), chosen by {basis}" in str(explanation)


def assert_computes(operation, case):
    np.testing.assert_allclose(operation.execute(*case.operands), case.expected(*case.operands), rtol=1e-12)


@each_case
def test_a_plan_file_is_followed(release, name, tmp_path):
    case, file = CASES[name], FIXTURES / "plans" / f"{name}.json"
    with case.build(case.operands) as operation:
        operation.load_plan(file)
        assert_computes(operation, case)
        assert_follows(operation, json.loads(file.read_text()), "an earlier decision", tmp_path)
        assert (operation.explain().slices > 1) == (name == "sliced_network")


@each_case
@pytest.mark.parametrize("autotune", ["measure", "incremental"])
def test_the_store_is_followed(release, released_store, name, autotune, tmp_path):
    case, fields = CASES[name], json.loads((FIXTURES / "plans" / f"{name}.json").read_text())
    # The path of so few operands is not stored, though the decisions for its steps are.
    path = {"optimize": fields["path"]} if name in ("network", "sliced_network") else {}
    with case.build(case.operands, autotune=autotune, **path) as operation:
        assert_follows(operation, fields, "the plan store", tmp_path)
        assert_computes(operation, case)


def test_entries_without_a_budget_do_not_stand_in_for_a_larger_one(released_store):
    case = CASES["contraction"]
    with on_the_recorded_cpu(), case.build(case.operands, autotune="measure", tune_seconds=3.5) as operation:
        assert "chosen by timing" in str(operation.explain())


def test_a_candidate_that_is_no_longer_offered_is_planned_again(release, tmp_path):
    case, file = CASES["network"], tmp_path / "plan.json"
    fields = json.loads((FIXTURES / "plans" / "network.json").read_text())
    fields["steps"][0]["candidate"] = "withdrawn"
    file.write_text(json.dumps(fields))
    with case.build(case.operands) as operation:
        operation.load_plan(file)
        assert_computes(operation, case)
        assert "planned again" in str(operation.explain())
        assert saved_by(operation, tmp_path)["steps"][1] == fields["steps"][1]


@pytest.mark.gpu
@pytest.mark.parametrize("file", sorted(FIXTURES.glob("gpu/*.json")), ids=lambda file: file.stem)
def test_a_gpu_plan_file_is_followed(file, tmp_path):
    name, engine = file.stem.split(".")
    case, fields = CASES[name], json.loads(file.read_text())
    operands = on_gpu(case.operands, "cuda:0")
    with case.build(operands, **{} if engine == "any" else {"engine": engine}) as operation:
        fields["environment"] = saved_by(operation, tmp_path)["environment"] | {"tensorops": "0.2.0"}
        (tmp_path / file.name).write_text(json.dumps(fields))
        operation.load_plan(tmp_path / file.name)
        result, explanation = operation.execute(*operands).get(), operation.explain()
        assert saved_by(operation, tmp_path)["steps"] == fields["steps"]
    np.testing.assert_allclose(result, case.expected(*case.operands), rtol=1e-12)
    assert explanation.path == list(map(tuple, fields["path"]))
    assert "note:" not in str(explanation)


def test_a_saved_export_runs_and_differentiates():
    torch = pytest.importorskip("torch")
    import tensorops.interop.torch_operator  # noqa: F401 - it registers the operators.

    exported = torch.export.load(FIXTURES / "export.pt2")
    recipes = [json.loads(node.args[1]) for node in exported.graph.nodes if "tensorops" in str(node.target)]
    assert [recipe[0] for recipe in recipes] == ["einsum", "contract"]
    x, w = (torch.arange(float(m * n)).reshape(m, n).requires_grad_() for m, n in EXPORT_SHAPES)
    result, expected = exported.module()(x, w), 0.5 * x @ w @ w.T @ w
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), (x, w)), torch.autograd.grad(expected.sum(), (x, w)))


def test_a_programs_plan_file_keeps_its_function_and_its_factorisation(release, tmp_path):
    def commutators(a, b, c):
        return np.tanh(a @ b @ c - c.T @ b.T @ a.T + 2 * a @ c + a @ b)[1:].reshape(-1).max()

    arrays, file = np.random.default_rng(0).random((3, 64, 64)) / 64, FIXTURES / "program_plan.json"
    with to.Program(commutators, *arrays) as op:
        op.load_plan(file)
        np.testing.assert_allclose(op.execute(*arrays), commutators(*arrays))
        assert saved_by(op, tmp_path)["path"] == json.loads(file.read_text())["path"]


@on_fake_cuda
def test_a_plan_file_that_splits_into_tf32_now_splits_into_float16(tmp_path):
    square = to.TensorSpec((4096, 4096), "float32", device="cuda:0")
    with to.Contraction("ij,jk", square, square, autotune="none") as operation:
        fields = saved_by(operation, tmp_path)
        fields["steps"] = [{"engine": "gemm", "candidate": "split into TF32"}]
        (tmp_path / "old.json").write_text(json.dumps(fields))
        operation.load_plan(tmp_path / "old.json")
        assert "gemm (split into float16), chosen by an earlier decision" in str(operation.explain())
        assert "note:" not in str(operation.explain())
