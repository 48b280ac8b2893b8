"""The examples and the benchmark command all run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.__main__ import main as bench
from bench.suites import load

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(backend, example):
    if "from pyscf" in example.read_text():
        pytest.importorskip("pyscf")
    flags = [] if backend.device == "cpu" else ["--gpu"]
    assert subprocess.check_output([sys.executable, example, *flags], text=True).endswith("The results agree.\n")


def test_the_tuning_example_saves_its_plan(tmp_path):
    (tmp_path / "examples").mkdir()
    printed = subprocess.check_output(
        [sys.executable, shutil.copy(ROOT / "examples/tuning.py", tmp_path / "examples"), "--save"]
    )
    assert b"an earlier decision" in printed
    assert (tmp_path / "plans/integral_transform.json").exists()


def test_the_benchmark_command_checks_and_reports(tmp_path, capsys):
    arguments = "tccg,reduce,memory --device cpu --shrink 40kB --autotune none --only ccsd-2,rows --cycles 50 --json"
    assert bench([*arguments.split(), str(tmp_path / "figures.json")]) == 0
    tables = json.loads((tmp_path / "figures.json").read_text())["tables"]
    assert [[case["name"] for case in table["cases"]] for table in tables] == [["ccsd-2"], ["rows"]]
    assert "speed over best peer" in capsys.readouterr().out


def test_the_catalogue_benchmark_checks_its_results(capsys, monkeypatch):
    monkeypatch.setattr("bench.cpu.seconds", lambda call: 1.0)
    assert bench(["catalogue", "--device", "cpu", "--shrink", "10kB", "--autotune", "none"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("x the floor"), printed.count("T pairs/s")) == (28, 3)


def test_the_benchmark_command_stops_at_its_time_limit(capsys):
    assert bench(["tccg", "--device", "cpu", "--time-limit", "0"]) == 0
    assert "after 0 of 48 cases" in capsys.readouterr().out


def test_odd_extents():
    (case,) = load("irregular", ["mpo-apply"])
    assert case.odd().shapes[0] == (1499, 5, 2, 1499)


def test_shrinking_keeps_short_extents():
    (case,) = load("irregular", ["batched-3x3"])
    assert case.shrunk(9000).shapes[0][1:] == (3, 3)
    assert 980 <= case.shrunk(9000).sizes["b"] <= 1000
