"""The automatic store: one small JSON file for each problem that has been timed."""

import hashlib
import json
import logging
from pathlib import Path
from typing import NamedTuple

from tensorops.engines.candidate import Request
from tensorops.engines.offers import engine_module, engines_for
from tensorops.problem.problem import Problem
from tensorops.runtime.files import cache_folder, write_atomically
from tensorops.version import __version__

logger = logging.getLogger(__name__)


class Decision(NamedTuple):
    engine: str
    candidate: str


def environment(request: Request) -> dict[str, str]:
    """All that a timing depends on besides the problem and the options."""
    described = {"device": request.device.model, "tensorops": __version__}
    for engine in engines_for(request):
        described |= engine_module(engine).versions()
    return described


def _entry(problem: Problem, request: Request) -> Path:
    options = request.options
    settings = (options.precision, options.required_engine, options.algorithm, options.jit, options.workspace)
    key = repr((problem, settings, environment(request)))
    return cache_folder() / "plans" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def recall(problem: Problem, request: Request) -> Decision | None:
    try:
        entry = json.loads(_entry(problem, request).read_bytes())
        return Decision(str(entry["engine"]), str(entry["candidate"]))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def remember(problem: Problem, request: Request, decision: Decision) -> None:
    entry = _entry(problem, request)
    try:
        write_atomically(entry, json.dumps(decision._asdict()).encode())
    except OSError as error:
        logger.warning("a tuned plan could not be stored in %s: %s", entry.parent, error)
