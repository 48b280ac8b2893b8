"""The automatic store: one small JSON file for each problem that has been timed, and for each path found."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from tensorops.base.forking import import_module
from tensorops.engines.decision import Request
from tensorops.engines.offers import engine_module, engines_for
from tensorops.problem.blocks import BlockProblem
from tensorops.problem.problem import Problem
from tensorops.runtime.files import CacheFolder
from tensorops.tuning import store_keys
from tensorops.version import __version__

Stored = TypeVar("Stored")

_UNRECORDED_TUNE_SECONDS = 3.0
"""Release 0.2.0 recorded no budget, so its entries count as found under its default."""


_SUCCESSORS = {("gemm", "split into TF32"): "split into float16"}


@dataclass(frozen=True)
class SavedDecision:
    """A decision as files hold it: the names of its engine and of itself. It unpacks into those two."""

    engine: str
    candidate: str
    helpers: Mapping[str, "SavedDecision"] = field(default_factory=dict, compare=False)
    """The decisions for those of its helper problems that were timed, by `store_keys.problem_digest`."""

    def __iter__(self) -> Iterator[str]:
        return iter((self.engine, self.candidate))

    @classmethod
    def from_file(cls, engine: str, candidate: str) -> Self:
        """The decision of these names or, if its method has been replaced, the one that took its place."""
        return cls(engine, _SUCCESSORS.get((engine, candidate), candidate))


@dataclass(frozen=True)
class StoreEntry(Generic[Stored]):
    value: Stored
    tune_seconds: float
    """The budget under which it was found. A search with a larger budget is run again."""


def environment(request: Request) -> dict[str, str]:
    """Return the device and the versions with which a plan is made, as a plan file records them."""
    return {"device": request.device.model, "tensorops": __version__, **_library_versions(request)}


def _library_versions(request: Request) -> dict[str, str]:
    versions: dict[str, str] = {}
    for engine in engines_for(request):
        versions |= engine_module(engine).versions()
    return versions


def _file(subject: str, request: Request) -> Path:
    key = store_keys.store_key(subject, request.options, request.device.model, _library_versions(request))
    return CacheFolder.PLANS.entry(key)


def read(subject: str, request: Request, parse: Callable[[Any], Stored]) -> StoreEntry[Stored] | None:
    """Return the entry for a `subject`, which is text from `store_keys`. A damaged entry is a miss."""
    try:
        fields = import_module("json").loads(_file(subject, request).read_bytes())
        if isinstance(fields, list):  # Release 0.2.0 stored a path by itself.
            fields = {"path": fields}
        return StoreEntry(parse(fields), float(fields.get("tune_seconds", _UNRECORDED_TUNE_SECONDS)))
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


def write(subject: str, request: Request, fields: Mapping[str, object]) -> None:
    content = import_module("json").dumps({**fields, "tune_seconds": request.options.tune_seconds})
    CacheFolder.PLANS.put(_file(subject, request), content.encode())


def recall(problem: Problem, request: Request) -> StoreEntry[SavedDecision] | None:
    if isinstance(problem, BlockProblem):  # A structure seldom returns, and its key takes long to write.
        return None
    subject = store_keys.problem_text(problem)
    return read(subject, request, lambda x: SavedDecision.from_file(str(x["engine"]), str(x["candidate"])))


def remember(problem: Problem, request: Request, decision: SavedDecision) -> None:
    if not isinstance(problem, BlockProblem):
        write(store_keys.problem_text(problem), request, {"engine": decision.engine, "candidate": decision.candidate})
