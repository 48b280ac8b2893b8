import json
import os
import re
import stat
from functools import reduce
from operator import getitem
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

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


@pytest.mark.parametrize(
    ("place", "junk", "cause"),
    [
        (["steps"], None, "steps is null, but must be a list"),
        (["steps", 1], "cpu", 'steps[1] is "cpu", but must be an object'),
        (["steps", 0, "engine"], 3, "steps[0].engine is 3, but must be a string"),
        (["steps", 0], {"engine": "cpu"}, "steps[0] has no 'candidate'"),
        (["path"], [[0.0, 1.0], [0, 1]], "path[0][0] is 0.0, but must be an integer"),
        (["path", 1, 1], True, "path[1][1] is true, but must be an integer"),
        (["path"], {}, "path is an object, but must be a list"),
        (["format"], "1", 'format is "1", but must be an integer'),
        (["environment"], [], "environment is a list, but must be an object"),
        (["environment", "numpy"], 2.4, "environment.numpy is 2.4, but must be a string"),
        (["problem", "shapes"], None, "problem.shapes is null, but must be a list"),
        (["problem", "conj"], "0", 'problem.conj is "0", but must be a list'),
    ],
)
def test_a_field_of_the_wrong_type_is_named(saved, place, junk, cause):
    fields = json.loads(saved.read_text())
    reduce(getitem, place[:-1], fields)[place[-1]] = junk
    saved.write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=re.escape(f"is not a plan file: {cause}")):
        to.Contraction(EXPR, *OPERANDS).load_plan(saved)


@pytest.mark.skipif(os.name != "posix", reason="modes and groups are POSIX's")
class TestPermissions:
    @pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400], ids=oct)
    def test_a_replaced_file_keeps_its_mode(self, saved, mode, monkeypatch):
        saved.chmod(mode)
        at_creation, create = [], os.open

        def watched(*arguments):
            at_creation.append(os.stat(descriptor := create(*arguments)).st_mode)  # noqa: PTH116
            return descriptor

        monkeypatch.setattr(os, "open", watched)
        to.Permutation("ij", OPERANDS[0]).save_plan(saved)
        assert "Permutation" in saved.read_text()
        assert stat.S_IMODE(saved.stat().st_mode) == mode
        assert [created & 0o077 for created in at_creation] == [0]

    def test_a_new_file_has_the_usual_mode(self, saved):
        saved.with_name("plain").touch()
        assert saved.stat().st_mode == saved.with_name("plain").stat().st_mode

    def test_another_group_gains_nothing(self, saved, monkeypatch):
        real, mode = Path.stat, stat.S_IFREG | 0o664
        theirs = SimpleNamespace(st_mode=mode, st_gid=saved.stat().st_gid + 1)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "stat", lambda path, **flags: theirs if path == saved else real(path, **flags))
            patch.setattr(os, "chown", Mock(side_effect=PermissionError))
            to.Contraction(EXPR, *OPERANDS).save_plan(saved)
        assert stat.S_IMODE(saved.stat().st_mode) == 0o644
