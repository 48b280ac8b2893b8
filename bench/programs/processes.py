"""Run measurements in fresh processes, which get ready side by side and are then timed one at a time."""

import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

READY = "ready"


def run_each(prepare: Callable, jobs: list[dict], cache_folder: str | None = None) -> list:
    """Give `prepare(**job)()` for each job. Each has an empty cache folder unless one is given.

    Loading the GPU's libraries takes longer than most measurements, so the calls of `prepare` overlap.
    """
    with ExitStack() as stack:
        children = []
        for job in jobs:
            folder = cache_folder or stack.enter_context(TemporaryDirectory())
            child = subprocess.Popen(
                [sys.executable, "-m", __name__, prepare.__module__, prepare.__name__, json.dumps(job)],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"TENSOROPS_CACHE_DIR": folder},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)  # After one failure, the others would still be waiting.
        for child in children:
            if READY not in map(str.strip, child.stdout):
                raise subprocess.CalledProcessError(child.wait(), child.args)
        return [_result_of(child) for child in children]


def _result_of(child: subprocess.Popen) -> Any:
    printed, _ = child.communicate("go\n")
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return json.loads(printed.splitlines()[-1])


def _serve(module: str, function: str, job: str) -> None:
    measure = getattr(importlib.import_module(module), function)(**json.loads(job))
    print(READY, flush=True)
    if sys.stdin.readline():
        print(json.dumps(measure()))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
