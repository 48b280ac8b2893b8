"""What a type checker makes of the public signatures."""

import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).with_name("typing_sample.py")


def test_mypy_agrees_with_the_sample(tmp_path):
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", f"--cache-dir={tmp_path}", str(SAMPLE)]
    checked = subprocess.run(command, cwd=SAMPLE.parents[2], capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout + checked.stderr
