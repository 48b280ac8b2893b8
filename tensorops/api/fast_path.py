"""A short cut for the commonest GPU call, whose cost is otherwise mostly Python's."""

from collections.abc import Sequence
from typing import Any

from tensorops.plans.cache import CachedPlan
from tensorops.runtime.arrays import Call


class FastPath:
    """Repeats a call that the long way has checked: same kinds and layouts, same scalars, a new result,
    no workspace, and the default stream.
    """

    def __init__(self, gpu: Any, cached: CachedPlan, call: Call) -> None:
        self.cached, self._gpu, self._library = cached, gpu, call.library
        self._expected = [(n, type(array), call.layouts[n]) for n, array in enumerate(call.arrays[:-1])]
        self._scalars, self._result_layout = call.scalars, call.result_layout

    def try_run(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> Any:
        """The result, or None if this call has to go the long way."""
        library, gpu, executable = self._library, self._gpu, self.cached.plan.executable
        if len(inputs) != len(self._expected) or executable.workspace_bytes:
            return None
        for position, scalar in enumerate(self._scalars):
            if scalars[position] is not scalar:  # Equality would take 1 + 0j for 1.
                return None
        pointers = []
        for position, kind, expected in self._expected:
            array = inputs[position]
            if type(array) is not kind:
                return None
            layout, pointer = library.describe(array)
            if layout != expected:
                return None
            pointers.append(pointer)
        if not gpu.is_current() or library.current_stream(gpu.index):
            return None
        try:
            result, pointer = library.empty(self._result_layout)
        except MemoryError:
            return None
        pointers.append(pointer)
        executable.launcher(pointers, self._scalars, 0, 0)()
        return result
