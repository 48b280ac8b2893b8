"""Handing a call over to what must record it: a program's trace, or PyTorch's or JAX's transformations."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from tensorops.base.errors import InvalidTypeError
from tensorops.ir.notation import Subscripts

Returned = TypeVar("Returned")

caller_keeps_arrays = ContextVar("tensorops_caller_keeps_arrays", default=False)
"""Set while a framework's compiled code may be running. That manages its arrays' lifetimes, so we hold none."""


class NeedsFrameworkError(InvalidTypeError):
    """An array's framework follows what is done with it. A call that can be transformed catches this, and says so."""


@dataclass
class Invocation:
    """A call of an operation, or of its function."""

    source: Any
    """The operation, or the class from which the function cache builds one with `keywords`."""
    expression: str | Subscripts
    keywords: Mapping[str, Any]
    inputs: Sequence[Any]
    """The operands, and then C if there is an addend."""
    scalars: tuple[Any, ...]
    out: Any
    stream: Any

    @property
    def is_function(self) -> bool:
        return isinstance(self.source, type)

    @property
    def operand_count(self) -> int:
        return len(self.inputs) - (self.source._scalar_names[1:] == ("beta",) and len(self.scalars) == 2)


class FrameworkHooks:
    """The hooks through which a call reaches `interop`, which sets them. This layer must not import it."""

    run: ClassVar[Callable[[Invocation], Any]]
    """Runs or records the call, through the framework of its arrays."""
    traced_call: ClassVar[Callable[[Invocation], Any]]
    """Records the call for torch.compile."""
    compiled_call: ClassVar[Callable[[Any, Any, Any], Any]]
    """Records a call of a compiled function or a program for torch.compile, given the arguments and keywords."""
    whole_call: ClassVar[Callable[..., Any]]
    """Has torch.compile record a call of a function of `indexing` or `linalg`, by its name, without looking inside."""
    untraced_call: ClassVar[Callable[..., Any]]
    """Has torch.compile break its graph, and run a function on the given arguments without looking inside."""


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
    """Whether a framework must see a call before it runs. torch.compile traces this before any adapter loads.

    It also says so if the first tensor requires a gradient, which is quicker than to catch `NeedsFrameworkError`.
    """
    for operand in operands:
        if hasattr(operand, "requires_grad") and "torch" in sys.modules:  # The quickest test for a tensor.
            torch = sys.modules["torch"]
            try:
                if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
                    return True
                return (operand.requires_grad is True and torch.is_grad_enabled()) or bool(
                    torch._C._len_torch_dispatch_stack()
                )
            except AttributeError:  # This PyTorch is too old, as its adapter will say when it loads.
                return False
        if hasattr(operand, "aval"):  # JAX has keywords and rules of promotion of its own.
            return "jax" in sys.modules
    return False


def is_tensor(value: Any) -> bool:
    """Some versions of torch.compile deny that a tensor has a method, but all of them answer this rightly."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_dynamo_tracing() -> bool:
    """Whether torch.compile is reading this code, and not running it."""
    try:
        return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()
    except AttributeError:  # This PyTorch is too old to ask.
        return False


def never_traced(function: Callable[..., Returned]) -> Callable[..., Returned]:
    """Keep torch.compile out of a function that takes positional arguments."""

    def call(*arguments: Any) -> Returned:
        return FrameworkHooks.untraced_call(function, *arguments) if is_dynamo_tracing() else function(*arguments)

    return call


def is_followed(array: Any) -> bool:
    """Whether autograd would record a call that reads `array`."""
    return getattr(array, "requires_grad", False) and "torch" in sys.modules and sys.modules["torch"].is_grad_enabled()
