"""Handing a call over to what must record it: a program's trace, or PyTorch's autograd, autocast or compiler."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from tensorops.base.errors import InvalidTypeError
from tensorops.ir.notation import Subscripts

caller_keeps_arrays = ContextVar("tensorops_caller_keeps_arrays", default=False)
"""Set while torch.compile's code runs. It manages its tensors' lifetimes, and fails if we hold one longer."""


class NeedsGradientError(InvalidTypeError):
    """Raised on reading a tensor that autograd tracks. Differentiable calls catch it and go through autograd."""


@dataclass
class Invocation:
    """A call of `einsum`, `contract` or `Contraction.execute`."""

    source: Any
    """The operation, or the class from which the function cache builds one with `keywords`."""
    expression: str | Subscripts
    keywords: Mapping[str, Any]
    inputs: Sequence[Any]
    """The operands, and then C if there is a beta."""
    scalars: tuple[Any, ...]
    out: Any
    stream: Any

    @property
    def operand_count(self) -> int:
        return len(self.inputs) + 1 - len(self.scalars)


class Recorder:
    """The hook through which a call reaches `interop`, which this layer must not import."""

    run: ClassVar[Callable[[Invocation], Any]]
    """Set by `interop`."""


open_traces: list[object] = []
"""The programs that any thread is tracing. While there are none, no call looks for a `Traceable`."""


class Traceable:
    """The base of what stands for an array while a program is traced."""

    __slots__ = ()

    def _record(self, invocation: Invocation) -> Any:
        """Add a function's call to the trace, and return its result. C is the last input, and is None if not given."""
        raise NotImplementedError


def traceable_among(*values: Any) -> Traceable | None:
    for value in values:
        if isinstance(value, Traceable):
            return value
    return None


def is_intercepted(operands: Sequence[Any]) -> bool:
    """Whether autocast or torch.compile must see a call. torch.compile traces this before any adapter loads.

    It also says so if the first tensor requires a gradient, which is quicker than to catch `NeedsGradientError`.
    """
    for operand in operands:
        if hasattr(operand, "requires_grad") and "torch" in sys.modules:  # The quickest test for a tensor.
            torch = sys.modules["torch"]
            try:
                if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
                    return True
                return operand.requires_grad is True and torch.is_grad_enabled()
            except AttributeError:  # This PyTorch is too old, as its adapter will say when it loads.
                return False
    return False


def is_followed(array: Any) -> bool:
    """Whether autograd would record a call that reads `array`."""
    return getattr(array, "requires_grad", False) and "torch" in sys.modules and sys.modules["torch"].is_grad_enabled()
