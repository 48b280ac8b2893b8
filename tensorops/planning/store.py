"""The automatic store: one small JSON file for each problem that has been timed, and for each path found."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tensorops.engines.candidate import Request
from tensorops.engines.offers import engine_module, engines_for
from tensorops.problem.problem import Problem
from tensorops.runtime.files import Shelf
from tensorops.version import __version__

Stored = TypeVar("Stored")


class Decision(NamedTuple):
    engine: str
    candidate: str


def environment(request: Request) -> dict[str, str]:
    """All that a timing depends on besides the problem and the options."""
    described = {"device": request.device.model, "tensorops": __version__}
    for engine in engines_for(request):
        described |= engine_module(engine).versions()
    return described


def _entry(subject: object, request: Request) -> Path:
    options = request.options
    settings = (options.precision, options.required_engine, options.algorithm, options.jit, options.workspace)
    return Shelf.PLANS.entry(repr((subject, settings, environment(request))))


def read(subject: object, request: Request, parse: Callable[[Any], Stored]) -> Stored | None:
    """The entry for a `subject`, whose repr identifies it."""
    try:
        return parse(json.loads(_entry(subject, request).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def write(subject: object, request: Request, content: object) -> None:
    Shelf.PLANS.put(_entry(subject, request), json.dumps(content).encode())


def recall(problem: Problem, request: Request) -> Decision | None:
    return read(problem, request, lambda entry: Decision(str(entry["engine"]), str(entry["candidate"])))


def remember(problem: Problem, request: Request, decision: Decision) -> None:
    write(problem, request, decision._asdict())
