"""An operation's memory limit, and its path: the one given, a stored one, or the result of a search."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from tensorops.base.forking import cached_property
from tensorops.base.layout import Layout
from tensorops.base.options import Autotune, Options
from tensorops.base.sizes import Share
from tensorops.engines.decision import Request
from tensorops.paths.budget import Budget
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.optimize import Finder, Given, checked_path
from tensorops.paths.search import find_path
from tensorops.paths.slicing import path_fields, with_stored_slices
from tensorops.paths.tree import Network, Path
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.device import Device
from tensorops.tuning import store, store_keys
from tensorops.tuning.planner import uses_store

_SHARE_OF_FREE_MEMORY = 0.8
_SEARCH_PER_TUNE_SECOND = 4 / 3
_CALLS_EXPECTED, _CALLS_EXPECTED_IF_HURRIED = 30_000, 10
_FEWEST_STORED_OPERANDS = 9
_EXTENDED_SECONDS = 57
"""With the last round's judging, this is about a minute. A caller who lowers `tune_seconds` does not want it."""


def memory_limit_for(given: Share | int | None, options: Options, device: Device, results: Sequence[Layout]) -> int:
    """In bytes. By default it is most of what is free besides the `results`."""
    if given is not None:
        return int(given.fraction * device.total_memory) if isinstance(given, Share) else given
    free = device.total_memory if options.deterministic else device.free_memory()
    return int(_SHARE_OF_FREE_MEMORY * max(free // 8, free - sum(result.nbytes for result in results)))


def search_budget(options: Options, hurried: bool) -> Budget:
    calls = _CALLS_EXPECTED_IF_HURRIED if hurried else _CALLS_EXPECTED
    extended = _EXTENDED_SECONDS if options.tune_seconds >= Options.tune_seconds else 0
    return Budget(_SEARCH_PER_TUNE_SECOND * options.tune_seconds, calls, options.deterministic, extended)


class PathChooser:
    """Decides one operation's memory limit and contraction path."""

    def __init__(self, spec: OperationSpec, request: Request) -> None:
        self._spec, self._request, self._device = spec, request, request.device
        self.cost_model = PathCostModel.of(self._device, spec.typed.dtype)
        self._found: Path | None = None

    @cached_property
    def memory_limit(self) -> float:
        spec = self._spec
        if spec.memory_limit is None and (spec.finder is None or len(spec.operands) <= 2):
            return math.inf
        return memory_limit_for(spec.memory_limit, spec.options, self._device, spec.new_results)

    def forget_free_memory(self) -> None:
        vars(self).pop("memory_limit", None)

    @property
    def sliced(self) -> list[int]:
        """The modes that the user's own tree slices."""
        optimize, inputs = self._spec.finder, self._spec.equation.inputs
        return [inputs[operand][axis] for operand, axis in optimize.sliced] if isinstance(optimize, Given) else []

    def find_path(self, timed: bool = False, folds: bool = True) -> Path:
        """Return the path that was given, a stored one, or the result of a search.

        Under incremental tuning the search is short unless `timed` is set. With `folds`, steps on constants count as
        free.
        """
        spec, options, count = self._spec, self._spec.options, len(self._spec.operands)
        if spec.finder is None:
            return (tuple(range(count)),)
        network = Network.of(spec.computation(with_constants=folds), spec.equation.extents)
        stored = uses_store(options) and spec.finder is Finder.AUTO and count >= _FEWEST_STORED_OPERANDS
        subject, entry = "", None
        if stored:
            modes = network.terms, network.output, network.extents, network.constants
            subject = store_keys.network_text(*modes, spec.typed.dtype, spec.memory_limit)
            entry = store.read(
                subject, self._request, lambda fields: with_stored_slices(checked_path(fields["path"], count), fields)
            )
        if entry and entry.tune_seconds >= options.tune_seconds:
            return entry.value
        hurried = options.autotune is Autotune.INCREMENTAL and not timed
        budget, known, start = search_budget(options, hurried), self._found, time.monotonic()
        if known:  # A long search has had its turn, and `close` would have to wait for another.
            budget = replace(budget, extended_seconds=0)
        known = known or (entry.value if entry else None)
        self._found = path = find_path(network, spec.finder, self.cost_model, self.memory_limit, budget, known)
        if stored and (not hurried or time.monotonic() - start > budget.most_seconds > 0):
            store.write(subject, self._request, path_fields(path))
        return path
