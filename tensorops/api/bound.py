"""A call whose checks and planning are already done."""

from collections.abc import Callable
from typing import Any

from tensorops.base.errors import ClosedError
from tensorops.runtime.device import Binding


class BoundCall:
    """Launches one fixed call, and returns its result array, which is the same each time.

    It owns its arrays and workspace. Calls must not overlap each other. They can be captured in a
    CUDA graph, which must not outlive this object.
    """

    __slots__ = ("__weakref__", "_binding", "_mark_written", "_result")

    def __init__(self, binding: Binding, result: Any, mark_written: Callable[[Any], None] | None) -> None:
        self._binding, self._result, self._mark_written = binding, result, mark_written

    def __call__(self) -> Any:
        self._binding.launch()
        if self._mark_written:
            self._mark_written(self._result)
        return self._result

    def _close(self) -> None:
        binding, self._binding, self._result = self._binding, Binding(_refuse), None
        binding.wait()


def _refuse() -> None:
    raise ClosedError("the operation of this bound call is closed")
