"""Handing a contraction over to PyTorch's autograd, autocast or compiler, which `interop` knows how to serve."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

from tensorops.base.errors import InvalidTypeError
from tensorops.ir.notation import Subscripts

caller_keeps_arrays = ContextVar("tensorops_caller_keeps_arrays", default=False)
"""Compiled code plans its tensors' lifetimes itself, and fails if one is held for longer."""


class NeedsGradientError(InvalidTypeError):
    """Raised on reading a tensor that autograd follows. What has a gradient catches it, and hands the call over."""


@dataclass
class Invocation:
    """A call of `einsum`, `contract` or `Contraction.execute`."""

    source: Any
    """The operation, or the class of which the functions' cache builds one from `keywords`."""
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
    run: ClassVar[Callable[[Invocation], Any]]
    """Set by `interop`."""


def is_intercepted(operands: Sequence[Any]) -> bool:
    """Whether autocast or the compiler must see a call. The compiler traces this, before any adapter is loaded."""
    for operand in operands:
        if hasattr(operand, "requires_grad") and "torch" in sys.modules:  # The quickest test for a tensor.
            torch = sys.modules["torch"]
            try:
                return torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled()
            except AttributeError:  # This PyTorch is too old, as its adapter will say when it loads.
                return False
    return False


def is_followed(array: Any) -> bool:
    """Whether autograd would record a call on it."""
    return getattr(array, "requires_grad", False) and "torch" in sys.modules and sys.modules["torch"].is_grad_enabled()
