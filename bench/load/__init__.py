"""The proof under load: what a job that runs for days meets, with every result checked."""

import time
import traceback
from argparse import Namespace
from functools import partial

from bench import suites
from bench.load import busy, exiting, folders, mixed, shapes, shortage
from bench.load.rig import Rig

CHECKS = {
    "mixed": mixed.check,
    "shapes": shapes.check,
    "shortage": shortage.check,
    "killed": folders.check_killed_writers,
    "unwritable": folders.check_unwritable,
    "exit": exiting.check,
    "busy": busy.check,
}


def chosen(patterns: list[str]) -> list[str]:
    return [name for name in CHECKS if suites.matches(name, patterns)]


def run(arguments: Namespace) -> list[dict]:
    """A check that fails does not stop the others."""
    checks = CHECKS | {"mixed": partial(mixed.check, operations=arguments.operations)}
    rig, outcomes = Rig(arguments.device), []
    print(f"\nunder load, on {arguments.device}", flush=True)
    for name in chosen(arguments.only):
        start = time.perf_counter()
        try:
            report, wrong = checks[name](rig), False
        except Exception:
            report, wrong = f"FAILED\n{traceback.format_exc()}", True
        seconds = time.perf_counter() - start
        print(f"=> {name} ({seconds:.1f} s): {report}", flush=True)
        outcomes.append({"name": name, "report": report, "seconds": seconds, "wrong": wrong})
    return outcomes
