import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest

import tensorops as to
from tensorops.cli import main

CHAIN = ["ij,jk,kl->il", "i=8,j=900,k=8,l=900"]


def test_info(backend, capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert f"\n  {backend.device} " in printed
    assert f"numpy       {metadata.version('numpy')}" in printed


def test_info_says_how_to_install_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(metadata, "packages_distributions", dict)
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert "cupy        missing: pip install '.[cu13]'" in printed
    assert "matplotlib  missing: pip install '.[plot]'" in printed


@pytest.mark.parametrize(
    "extents", [["i=8,j=900,k=8,l=900"], ["i=8", "j=900", "k=8", "l=900"], ["i", "=", "8,", "j = 900 , k=8,l=900,"]]
)
def test_explain_reads_extents_as_people_type_them(extents, capsys):
    assert main(["explain", "ij, jk, kl -> il", *extents, "--dtype", "Float32", "--device", "CPU"]) == 0
    assert "float32[8, 900] on cpu\n  230,400 flops" in capsys.readouterr().out


def test_extents_on_both_sides_of_a_flag(capsys):
    assert (
        main(["explain", "bij,bjk->bik", "b=1_000", "i=4", "--tune-seconds", "0.1", "j=4", "--dtype", "fp32", "k=4"])
        == 0
    )
    printed = capsys.readouterr().out
    assert "float32[1000, 4, 4]" in printed
    assert "chosen by timing" in printed


def test_a_plan_goes_into_a_pipe_which_stays_one(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        content = reader.submit(pipe.read_text)
        assert main(["explain", *CHAIN, "--save", str(pipe)]) == 0
    assert json.loads(content.result())["expression"] == CHAIN[0]
    assert pipe.is_fifo()


def test_a_cache_folder_under_an_unknown_user(monkeypatch, capsys):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", "~no-such-user/cache")
    assert main(["cache", "list"]) == 0
    assert "~no-such-user/cache" in capsys.readouterr().out


def test_explain_tunes_saves_and_plots(backend, tmp_path, capsys):
    plan, picture = tmp_path / "my plan.json", tmp_path / "new" / "plan.PNG"
    flags = ["--device", backend.device, "--tune", "--tune-seconds", "0.2", "--save", plan, "--plot", picture]
    assert main(["explain", "bij,bjk->bik", "b=40,i=8,j=8,k=8", *map(str, flags)]) == 0
    assert "chosen by timing" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")
    spec = to.TensorSpec((40, 8, 8), "float64", device=backend.device)
    with to.Contraction("bij,bjk->bik", spec, spec) as operation:
        operation.load_plan(plan)
        assert json.loads(plan.read_text())["steps"][0]["candidate"] in str(operation.explain())
        assert "note:" not in str(operation.explain())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ij,jk", "I=2,j=3,k=4"], "mode 'i' has no extent; no operand has a mode 'I'"),
        (["ij", "i=2,j=-3"], "'j=-3' is not one label and its extent"),
        (["ij", "i=2,j=3,i=4"], "mode 'i' is given extents 2 and 4"),
        (["...j", "j=3"], "give those modes labels"),
        (["ij,jk-", "i=2,j=3,k=4"], "the arrow is '->'"),
        (["i,j", "i=99999999,j=99999999"], "the result, float64 of shape"),
        ([*CHAIN, "--dtype", "real"], "not a data type"),
        ([*CHAIN, "--device", "cuda:99"], "cuda:99|the GPU needs"),
        ([*CHAIN, "--engine", "fast"], "is not one of 'cutensor'"),
        ([*CHAIN, "--save", f"{__file__}/plan.json"], "the plan cannot be written"),
        ([*CHAIN, "--plot", f"{__file__}/plan.png"], "the picture cannot be written"),
        ([*CHAIN, "--plot", "plan.doc"], "'doc' is not supported"),
        ([*CHAIN, "--save", str(Path(__file__).parent)], "Is a directory"),
        ([*CHAIN, "--save", "new-folder/"], "Is a directory"),
        ([*CHAIN, "--dtype", "f4,(,"], "not a data type"),
    ],
    ids=range(15),
)
def test_an_error_is_one_line_on_stderr(arguments, message, capsys):
    assert main(["explain", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert any(alternative in line for alternative in message.split("|"))


def test_the_module_exits_with_the_status():
    command = [sys.executable, "-m", "tensorops", "explain", "i", "j=1"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr == "tensorops: 'i': mode 'i' has no extent; no operand has a mode 'j'\n"


def test_clearing_the_cache_removes_only_our_files(capsys):
    folder = Path(os.environ["TENSOROPS_CACHE_DIR"])
    main(["explain", "bij,bjk->bik", "b=40,i=8,j=8,k=8", "--tune"])
    theirs = {folder / "notes.txt", folder / "plans" / "circuit.json", folder / "plans" / ".draft.tmp"}
    for path in theirs:
        path.touch()
    for arguments, line in [([], "plans: 1 file(s)"), (["Clear"], "plans: 1 file(s) removed"), (["list"], "plans: 0")]:
        assert main(["cache", *arguments]) == 0
        assert line in capsys.readouterr().out
    assert {path for path in folder.rglob("*") if path.is_file()} == theirs
