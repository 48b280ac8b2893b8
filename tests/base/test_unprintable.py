"""Text from outside reaches terminals, logs and pictures only with its unprintable characters escaped."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

import tensorops as to
from tensorops.cli import main

A = np.ones((20, 20))
ESCAPES = {
    "\x1b": r"\x1b",
    "\n": r"\n",
    "\x00": r"\x00",
    "\x9b": r"\x9b",
    "\u202e": r"\u202e",
    "\ud800": r"\ud800",
    "\ufffe": r"\ufffe",
}


@pytest.fixture(params=ESCAPES, ids=ascii)
def odd(request):
    """A word with the character in it, and how it must be shown."""
    return f"é{request.param}z", f"é{ESCAPES[request.param]}z"


def test_a_label_in_an_explanation_and_a_plot(odd, tmp_path):
    word, shown = odd
    explanation = to.Contraction(A, [word, 0], A, [0, 1], [word, 1]).explain()
    assert f"({shown})0,01->({shown})1: cpu" in str(explanation)
    assert all(map(str.isprintable, str(explanation).split("\n")))
    explanation.plot(tmp_path / "plan.svg")
    assert ElementTree.parse(tmp_path / "plan.svg").getroot().tag.endswith("svg")


def test_a_sliced_label(odd):
    word, shown = odd
    tall, wide = to.TensorSpec((2000, 8), "f8"), to.TensorSpec((8, 2), "f8")
    terms = tall, [word, 0], wide, [0, 1], tall, [word, 2], [1, 2]
    explanation = to.Contraction(*terms, optimize=[(0, 1), (0, 1)], memory_limit="20kB").explain()
    assert f"slices ({shown} by " in str(explanation)


def test_an_expression_in_the_log(odd, caplog):
    word, shown = odd
    with caplog.at_level("DEBUG", "tensorops"), to.Contraction(A, [word, 0], A, [0, 1], [word, 1]) as operation:
        operation.execute(A, A)
        operation.execute(A.T, A)
    assert any("other strides" in message for message in caplog.messages)
    assert all(shown in message and message.isprintable() for message in caplog.messages)


def test_the_text_of_a_plan_file(odd, tmp_path, caplog):
    (word, shown), file, operation = odd, tmp_path / "plan.json", to.Permutation("ij->ji", A)
    operation.save_plan(file)
    fields = json.loads(file.read_text())
    file.write_text(json.dumps(fields | {"environment": {"device": word}}))
    operation.load_plan(file)
    assert f"made for device {shown}," in caplog.messages[0]
    assert f"made for device {shown}," in str(operation.explain())
    file.write_text(json.dumps(fields | {"problem": fields["problem"] | {"op_a": word}}))
    with pytest.raises(ValueError, match="another problem") as caught:
        operation.load_plan(file)
    assert f"its op_a is {shown}," in str(caught.value)


def test_a_file_name_in_an_error(odd, tmp_path):
    (word, shown), operation = odd, to.Permutation("ij->ji", A)
    (tmp_path / "file").touch()
    for call in (operation.load_plan, operation.save_plan, operation.explain().plot):
        with pytest.raises(to.TensorOpsError) as caught:
            call(tmp_path / "file" / word)
        assert shown in str(caught.value)
        assert str(caught.value).isprintable()


def test_the_command_line(odd, tmp_path, capsys):
    word, shown = odd
    (tmp_path / "file").touch()
    assert main(["explain", "ij", "i=2,j=2", "--save", str(tmp_path / "file" / word)]) == 1
    assert shown in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["info", word])
    assert f"unrecognized arguments: {shown}" in capsys.readouterr().err


def test_the_name_of_the_cache_folder(tmp_path, monkeypatch, capsys, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path / "file" / "a\u202ez"))
    assert main(["cache", "list"]) == 0
    assert r"a\u202ez" in capsys.readouterr().out
    to.einsum("bij,bjk->bik", *np.ones((2, 40, 8, 8)), autotune="measure", tune_seconds=0.1)
    assert r"a\u202ez" in caplog.messages[0]
