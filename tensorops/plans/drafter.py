"""An operation's path and memory limit, and the schedules that follow from them."""

import math

from tensorops.base.errors import OutOfMemoryError
from tensorops.base.forking import cached_property
from tensorops.base.layout import packed_layout
from tensorops.base.options import Autotune
from tensorops.base.sizes import Share, format_size
from tensorops.compiler.constants import Constants
from tensorops.compiler.outline import outline
from tensorops.compiler.plan import Draft
from tensorops.compiler.schedule import CallSignature, Source
from tensorops.engines.candidate import Request
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.optimize import Finder, Given, checked_path
from tensorops.paths.search import Budget, find_path
from tensorops.paths.tree import Network, Path
from tensorops.plans.operation_spec import OperationSpec
from tensorops.tuning import store, store_keys
from tensorops.tuning.planner import uses_store

_SHARE_OF_FREE_MEMORY = 0.8
_SEARCH_PER_TUNE_SECOND = 4 / 3
_CALLS_EXPECTED, _CALLS_EXPECTED_IF_HURRIED = 30_000, 10
_FEWEST_STORED_OPERANDS = 9


class Drafter:
    def __init__(self, spec: OperationSpec, request: Request) -> None:
        self._spec, self._request, self._device = spec, request, request.device
        self._cost_model = PathCostModel.of(self._device, spec.task.dtype)
        self.constants: Constants | None = None

    @cached_property
    def memory_limit(self) -> float:
        spec, device = self._spec, self._device
        match spec.memory_limit:
            case Share(fraction):
                return int(fraction * device.total_memory)
            case int(nbytes):
                return nbytes
        if spec.optimize is None or len(spec.operands) <= 2:
            return math.inf
        free = device.total_memory if spec.options.deterministic else device.free_memory()
        return int(_SHARE_OF_FREE_MEMORY * max(free // 8, free - (0 if spec.out else spec.result.nbytes)))

    def forget_free_memory(self) -> None:
        vars(self).pop("memory_limit", None)

    @property
    def sliced(self) -> list[int]:
        """The modes that the user's own tree slices."""
        optimize, inputs = self._spec.optimize, self._spec.task.equation.inputs
        return [inputs[operand][axis] for operand, axis in optimize.sliced] if isinstance(optimize, Given) else []

    def find_path(self, timed: bool = False, folds: bool = True) -> Path:
        """Until an incremental operation is `timed`, the search is short. If it `folds`, constant steps are free."""
        spec, options, count = self._spec, self._spec.options, len(self._spec.operands)
        if spec.optimize is None:
            return (tuple(range(count)),)
        network = Network.of(spec.task, spec.constants if folds else ())
        stored = uses_store(options) and spec.optimize is Finder.AUTO and count >= _FEWEST_STORED_OPERANDS
        subject, entry = "", None
        if stored:
            modes = network.terms, network.output, network.extents, network.constants
            subject = store_keys.network_text(*modes, spec.task.dtype, spec.memory_limit)
            entry = store.read(subject, self._request, lambda fields: checked_path(fields["path"], count))
        if entry and entry.tune_seconds >= options.tune_seconds:
            return entry.value
        hurried = options.autotune is Autotune.INCREMENTAL and not timed
        calls = _CALLS_EXPECTED_IF_HURRIED if hurried else _CALLS_EXPECTED
        budget = Budget(_SEARCH_PER_TUNE_SECOND * options.tune_seconds, calls, options.deterministic)
        known = entry.value if entry else None
        path = find_path(network, spec.optimize, self._device, self._cost_model, self.memory_limit, budget, known)
        if stored and not hurried:
            store.write(subject, self._request, {"path": path})
        return path

    def draft(self, signature: CallSignature, path: Path) -> Draft:
        spec, limit, staged = self._spec, self.memory_limit, None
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
        source = Source(spec.task, signature, spec.options, self._cost_model, layouts)
        return Draft(outline(source, path, limit, self.sliced), limit, self.constants, staged)
