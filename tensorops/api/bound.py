"""A call whose checks and planning are already done."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tensorops.base.errors import ClosedError
from tensorops.runtime.device import Binding

Written = TypeVar("Written")


class BoundCall(Generic[Written]):
    """A call of `execute` whose arrays, scalars, stream and plan are fixed. An operation's `bind` makes one.

    It owns its arrays and workspace, so its calls must not overlap each other. They can be captured in a CUDA graph,
    which must not outlive this object, unless they transfer host arrays. A raw stream handle must outlive it, and
    closing the operation closes it.

    Examples
    --------
    >>> a, out = np.ones(3), np.empty(())
    >>> step = to.Reduction("i->", a).bind(a, out=out)
    >>> step() is out
    True
    """

    __slots__ = ("__weakref__", "_binding", "_mark_written", "_result")

    def __init__(self, binding: Binding, result: Written, mark_written: Callable[[Any], None] | None) -> None:
        self._binding, self._mark_written = binding, mark_written
        self._result: Any = result

    def __call__(self) -> Written:
        """Launch the work on the present contents of the bound arrays.

        Returns
        -------
        array
            The result, which is the same array each time.

        Raises
        ------
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.ones(3)
        >>> step = to.Reduction("i->", a).bind(a)
        >>> a[0] = 5
        >>> float(step())
        7.0
        """
        self._binding.launch()
        if self._mark_written:
            self._mark_written(self._result)
        return self._result

    def _close(self) -> None:
        binding, self._binding, self._result = self._binding, Binding(_refuse), None
        binding.wait()


def _refuse() -> None:
    raise ClosedError("the operation of this bound call is closed")
