"""The cases of `python -m bench programs`."""

import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from bench import suites
from bench.programs import changing, layers, packages, shapes, small, start, training

Case = tuple[Callable[[], list[dict]], str]
"""What measures the case, and the package that it needs."""


def chosen(arguments: Namespace) -> dict[str, Case]:
    """The cases with processes of their own come first, while this process has no tuning in the background."""
    device = arguments.device
    cases = {name: (partial(changing.run, name, device), "numpy") for name in changing.WORKLOADS}
    cases["start"] = partial(start.run, device), "numpy"
    cases["shapes"] = partial(shapes.run, device), "numpy"
    if device == "cpu":
        cases["small"] = small.run, "numpy"
        cases |= {name: (partial(packages.run, name), name.split("-")[0]) for name in packages.PROGRAMS}
    for name in layers.LAYERS:
        cases[f"layers-{name}"] = partial(training.run, name, device, arguments.autotune), "torch"
        cases[f"compiled-layers-{name}"] = partial(training.run, name, device, arguments.autotune, True), "torch"
    return {name: case for name, case in cases.items() if suites.matches(name, arguments.only)}


def run(arguments: Namespace) -> list[dict]:
    rows, began = [], time.monotonic()
    print(f"\nwhole programs on {arguments.device}", flush=True)
    for name, (measure, package) in chosen(arguments).items():
        if time.monotonic() - began >= arguments.time_limit:
            print(f"stopped at the time limit, before {name}")
            break
        if not find_spec(package):
            print(f"{name}: skipped, as {package} is not installed")
            continue
        for row in measure():
            verdict = f"{'WRONG, ' * row['wrong']}error {row['error']:.0e}"
            print(f"{name}: {row.pop('report')}  ({verdict})", flush=True)
            rows.append({"name": name, **row})
    print(f"=> {sum(row['wrong'] for row in rows)} of {len(rows)} wrong, in {time.monotonic() - began:.0f} s")
    return rows
