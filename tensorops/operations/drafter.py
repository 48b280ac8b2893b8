"""An operation's path and memory limit, and the schedules that follow from them."""

import math

from tensorops.engines.candidate import Request
from tensorops.network.constants import Constants
from tensorops.network.outline import outline
from tensorops.network.paths import Finder, Given, checked_path
from tensorops.network.plan import Draft
from tensorops.network.prices import Prices
from tensorops.network.schedule import Signature, Source
from tensorops.network.search import Budget, find_path
from tensorops.network.tree import Network, Path
from tensorops.operations.statement import Statement
from tensorops.planning import store
from tensorops.planning.planner import uses_store
from tensorops.problem import stored_text
from tensorops.problem.errors import OutOfMemoryError
from tensorops.problem.forking import cached_property
from tensorops.problem.layout import packed_layout
from tensorops.problem.options import Autotune
from tensorops.problem.sizes import Share, format_size

_SHARE_OF_FREE_MEMORY = 0.8
_SEARCH_PER_TUNE_SECOND = 4 / 3
_CALLS_EXPECTED, _CALLS_EXPECTED_IF_HURRIED = 30_000, 10
_FEWEST_STORED_OPERANDS = 9


class Drafter:
    def __init__(self, statement: Statement, request: Request) -> None:
        self._statement, self._request, self._device = statement, request, request.device
        self._prices = Prices.of(self._device, statement.task.dtype)
        self.constants: Constants | None = None

    @cached_property
    def memory_limit(self) -> float:
        statement, device = self._statement, self._device
        match statement.memory_limit:
            case Share(fraction):
                return int(fraction * device.total_memory)
            case int(nbytes):
                return nbytes
        if statement.optimize is None or len(statement.operands) <= 2:
            return math.inf
        free = device.total_memory if statement.options.deterministic else device.free_memory()
        return int(_SHARE_OF_FREE_MEMORY * max(free // 8, free - (0 if statement.out else statement.result.nbytes)))

    def forget_free_memory(self) -> None:
        vars(self).pop("memory_limit", None)

    @property
    def sliced(self) -> list[int]:
        """The modes that the user's own tree slices."""
        optimize, inputs = self._statement.optimize, self._statement.task.equation.inputs
        return [inputs[operand][axis] for operand, axis in optimize.sliced] if isinstance(optimize, Given) else []

    def find_path(self, timed: bool = False, folds: bool = True) -> Path:
        """Until an incremental operation is `timed`, the search is short. If it `folds`, constant steps are free."""
        statement, options, count = self._statement, self._statement.options, len(self._statement.operands)
        if statement.optimize is None:
            return (tuple(range(count)),)
        network = Network.of(statement.task, statement.constants if folds else ())
        stored = uses_store(options) and statement.optimize is Finder.AUTO and count >= _FEWEST_STORED_OPERANDS
        subject, entry = "", None
        if stored:
            modes = network.terms, network.output, network.extents, network.constants
            subject = stored_text.network_text(*modes, statement.task.dtype, statement.memory_limit)
            entry = store.read(subject, self._request, lambda fields: checked_path(fields["path"], count))
        if entry and entry.tune_seconds >= options.tune_seconds:
            return entry.value
        hurried = options.autotune is Autotune.INCREMENTAL and not timed
        calls = _CALLS_EXPECTED_IF_HURRIED if hurried else _CALLS_EXPECTED
        budget = Budget(_SEARCH_PER_TUNE_SECOND * options.tune_seconds, calls, options.deterministic)
        known = entry.value if entry else None
        path = find_path(network, statement.optimize, self._device, self._prices, self.memory_limit, budget, known)
        if stored and not hurried:
            store.write(subject, self._request, {"path": path})
        return path

    def draft(self, signature: Signature, path: Path) -> Draft:
        statement, limit, staged = self._statement, self.memory_limit, None
        if signature.overlapping:
            out = signature.result
            signature = signature._replace(result=packed_layout(out.shape, out.dtype, out.device))
            staged, limit = (signature.result, out), limit - signature.result.nbytes
            if (most := min(self._request.workspace_limit, self.memory_limit)) < signature.result.nbytes:
                raise OutOfMemoryError(
                    f"out overlaps an input, which takes {format_size(signature.result.nbytes)} of workspace, "
                    f"over the limit of {format_size(int(most))}"
                )
        layouts = self.constants.layouts if self.constants else {}
        source = Source(statement.task, signature, statement.options, self._prices, layouts)
        return Draft(outline(source, path, limit, self.sliced), limit, self.constants, staged)
