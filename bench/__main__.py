"""Time tensorops beside its peers in one process, and check every result."""

import argparse
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import tensorops as to
from bench import blocks, catalogue, compare, load, memory, overhead, paths, planning, search, suites
from bench.compiled import suite as compiled
from bench.programs import suite as programs
from tensorops.base.sizes import parse_size

LISTS_OF_CASES = ["networks", "slicing", "catalogue", "load", "gradients", "backward", "jax", "programs", "compiled"]
LISTS_OF_CASES += ["blocks", "streaming"]
ALL_SUITES = [*suites.NAMES, "overhead", "memory", "planning", "paths", "search", *LISTS_OF_CASES]
NETWORK_PEERS = ["cuquantum", "cuquantum-known", "torch", "graph"]


def names(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",") if name.strip()]


def size(text: str) -> int:
    if not isinstance(nbytes := parse_size(text), int):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24MB")
    return nbytes


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", type=names, help=f"some of {', '.join(ALL_SUITES)}, joined by commas")
    add("--device", type=str.lower, choices=["cuda", "cpu"], default="cuda")
    add("--dtype", type=names, default=["float32"], help="joined by commas (default: float32)")
    add(
        "--autotune",
        type=names,
        help="each is a contender of its own (default: measure, but none for programs, compiled and jax)",
    )
    add("--engine", help="use only this engine")
    add("--peers", type=names, help=f"joined by commas (default: all of the device's: {compare.PEER_NAMES})")
    add("--only", type=names, default=["*"], help="case names or patterns such as 'ccsd_t-*', joined by commas")
    add("--shrink", type=size, metavar="SIZE", help="cut extents until no tensor is larger than this, such as 24MB")
    add("--odd", action="store_true", help="make every extent above 8 odd")
    add("--decades", type=float, default=0, metavar="N", help="spread the elements' sizes over N powers of ten")
    add("--time-limit", type=float, default=float("inf"), metavar="SECONDS", help="start no case after this long")
    add("--cycles", type=int, default=10_000, help="for the memory suite")
    add("--runs", type=int, default=5, help="for the search suite")
    add("--operations", type=int, default=100_000, help="for the load suite")
    add("--json", type=Path, metavar="FILE", help="write every figure here too")
    arguments = parser.parse_args(argv)
    if not arguments.autotune:
        arguments.autotune = [] if set(arguments.suites) <= {"programs", "compiled", "jax"} else ["measure"]
    for given, known in [
        (arguments.suites, ALL_SUITES),
        (arguments.dtype, suites.DTYPES),
        (arguments.autotune, list(to.Autotune)),
        (arguments.peers or [], [*compare.PEER_NAMES[arguments.device], *NETWORK_PEERS]),
    ]:
        if unknown := set(given) - set(known):
            parser.error(f"{', '.join(sorted(unknown))}: not one of {', '.join(known)}")
    for name in {"overhead", "networks", "slicing"}.intersection(arguments.suites) if arguments.device == "cpu" else ():
        parser.error(f"the {name} suite needs --device cuda")
    tables = [name for name in arguments.suites if name in [*suites.NAMES, "networks", "blocks"]]
    if tables and not any(suites.load(name, arguments.only) for name in tables):
        parser.error(f"no case matches {', '.join(arguments.only)}")
    if "load" in arguments.suites and not load.chosen(arguments.only):
        parser.error(f"the load suite's checks are {', '.join(load.CHECKS)}")
    if arguments.suites == ["programs"] and not programs.chosen(arguments):
        parser.error(f"no program on {arguments.device} matches {', '.join(arguments.only)}")
    if arguments.suites == ["compiled"] and not compiled.chosen(arguments):
        parser.error(f"the compiled suite's cases are {', '.join(compiled.CASES)}, and the large ones need a GPU")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    figures = {}
    with tempfile.TemporaryDirectory() as empty_store:
        os.environ["TENSOROPS_CACHE_DIR"] = empty_store
        if "overhead" in arguments.suites:
            figures["overhead"] = overhead.run()
        if "memory" in arguments.suites:
            figures["memory"] = memory.run(arguments.device, arguments.cycles)
        if "planning" in arguments.suites:
            figures["planning"] = planning.run(arguments.device)
        if "paths" in arguments.suites:
            figures["paths"] = paths.run(arguments)
        if "search" in arguments.suites:
            figures["search"] = search.run(arguments)
        if "networks" in arguments.suites:
            figures["networks"] = importlib.import_module("bench.networks").run(arguments)
        if "slicing" in arguments.suites:
            figures["slicing"] = importlib.import_module("bench.networks").run_sliced(arguments)
        if "catalogue" in arguments.suites:
            figures["catalogue"] = catalogue.run(arguments)
        if "load" in arguments.suites:
            figures["load"] = load.run(arguments)
        if "gradients" in arguments.suites:
            figures["gradients"] = importlib.import_module("bench.gradients").run(arguments)
        if "backward" in arguments.suites:
            figures["backward"] = importlib.import_module("bench.gradients").run_networks(arguments)
        if "jax" in arguments.suites:
            figures["jax"] = importlib.import_module("bench.jax_gradients").run(arguments)
        if "programs" in arguments.suites:
            figures["programs"] = programs.run(arguments)
        if "compiled" in arguments.suites:
            figures["compiled"] = compiled.run(arguments)
        if "blocks" in arguments.suites:
            figures["blocks"] = blocks.run(arguments)
        if "streaming" in arguments.suites:
            figures["streaming"] = importlib.import_module("bench.streaming").run(arguments)
        if set(arguments.suites) & set(suites.NAMES):
            figures |= compare.run(arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1))
    cases = [case for table in figures.get("tables", []) for case in table["cases"]]
    cases += [case for name in LISTS_OF_CASES for case in figures.get(name, [])]
    return int(any(case["wrong"] for case in cases))


if __name__ == "__main__":
    sys.exit(main())
