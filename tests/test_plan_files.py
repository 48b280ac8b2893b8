import json

import numpy as np
import pytest

import tensorops as to

rng = np.random.default_rng(0)
EXPR, OPERANDS = "ij,jk,kl->li", [rng.random(shape) for shape in [(20, 30), (30, 40), (40, 5)]]
POOR_PATH = [(0, 1), (0, 1)]


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "new folder" / "plan.json"
    to.Contraction(EXPR, *OPERANDS, optimize=POOR_PATH).save_plan(path)
    return path


def test_a_saved_plan_is_followed_without_timing(backend, tmp_path):
    placed, path = [backend.put(operand) for operand in OPERANDS], tmp_path / "plan.json"
    with to.Contraction(EXPR, *placed, optimize=POOR_PATH, autotune="measure", tune_seconds=0.3) as tuned:
        tuned.save_plan(path)
    with to.Contraction("ab,bc,cd->da", *placed, autotune="measure") as operation:
        operation.load_plan(str(path))
        np.testing.assert_allclose(backend.get(operation.execute(*placed)), np.einsum(EXPR, *OPERANDS))
        explanation = operation.explain()
    assert explanation.path == POOR_PATH
    for step in json.loads(path.read_text())["steps"]:
        assert f"{step['engine']} ({step['candidate']}), chosen by an earlier decision" in str(explanation)
    assert list(tmp_path.iterdir()) == [path]


def test_every_class_saves_and_loads(tmp_path):
    a, path = OPERANDS[0], tmp_path / "plan.json"
    makers = [
        lambda: to.Permutation("ij->ji", a, op_a="exp"),
        lambda: to.Reduction("ij->j", a, op="max"),
        lambda: to.ElementwiseBinary("ij,ij", a, a),
        lambda: to.ElementwiseTrinary("ij,ij,ij", a, a, a, nest="right"),
    ]
    for make in makers:
        make().save_plan(path)
        operation = make()
        operation.load_plan(path)
        assert "an earlier decision" in str(operation.explain())


def test_from_another_device_only_the_path_is_kept(saved, caplog):
    fields = json.loads(saved.read_text())
    fields["environment"]["device"] = "an abacus"
    saved.write_text(json.dumps(fields))
    operation = to.Contraction(EXPR, *OPERANDS)
    operation.load_plan(saved)
    assert operation.explain().path == POOR_PATH
    assert "made for device an abacus" in caplog.text
    assert "planned again" in str(operation.explain())


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: to.Contraction("ij,jk,kl->il", *OPERANDS), "output_modes"),
        (lambda: to.Contraction(EXPR, OPERANDS[0][:3], *OPERANDS[1:]), "shapes"),
        (lambda: to.Contraction(EXPR, *OPERANDS, dtype="float32"), "result_dtype"),
        (lambda: to.Contraction(EXPR, *OPERANDS, conj=[0]), "conj"),
        (lambda: to.Permutation("ij", OPERANDS[0]), "operation"),
    ],
    ids=range(5),
)
def test_another_problem_is_refused(saved, make, field):
    with pytest.raises(ValueError, match=f"is for another problem: its {field} is"):
        make().load_plan(saved)


@pytest.mark.parametrize("field", ["format", "problem", "environment", "path", "steps"])
@pytest.mark.parametrize("junk", [None, 7, "text", [[0, 9]], {"a": 1}, ...], ids=repr)
def test_a_damaged_file_is_refused_and_the_operation_survives(saved, field, junk):
    fields = json.loads(saved.read_text()) | {field: junk}
    saved.write_text(json.dumps({name: value for name, value in fields.items() if value is not ...}))
    operation = to.Contraction(EXPR, *OPERANDS)
    with pytest.raises(ValueError, match=r"is damaged|has format"):
        operation.load_plan(saved)
    np.testing.assert_allclose(operation.execute(*OPERANDS), np.einsum(EXPR, *OPERANDS))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_a_windows_editor_saved_still_loads(saved, encoding):
    saved.write_text(saved.read_text(), encoding=encoding, newline="\r\n")
    operation = to.Contraction(EXPR, *OPERANDS)
    operation.load_plan(saved)
    assert operation.explain().path == POOR_PATH


def test_missing_and_unwritable_files(saved):
    operation = to.Contraction(EXPR, *OPERANDS)
    with pytest.raises(FileNotFoundError, match="cannot be read from"):
        operation.load_plan(saved.with_name("absent.json"))
    with pytest.raises(to.TensorOpsError, match="cannot be written to"):
        operation.save_plan(saved / "below a file.json")


@pytest.mark.parametrize(("saved", "loaded"), [(None, "max_plus"), ("max_plus", None)])
def test_a_plan_under_another_semiring_is_for_another_problem(tmp_path, saved, loaded):
    to.Contraction(EXPR, *OPERANDS, semiring=saved).save_plan(tmp_path / "plan.json")
    with pytest.raises(ValueError, match=f"its semiring is {saved}, not {loaded}"):
        to.Contraction(EXPR, *OPERANDS, semiring=loaded).load_plan(tmp_path / "plan.json")
