"""Adapters for other frameworks. Each is loaded when its framework's first array arrives."""

from functools import cache
from typing import Any

from tensorops.base.forking import import_module
from tensorops.runtime.recording import FrameworkHooks, Invocation, is_dynamo_tracing


def _record(invocation: Invocation) -> Any:
    if is_dynamo_tracing():
        return _traced_call(invocation)
    outs = invocation.out if isinstance(invocation.out, list) else [invocation.out]
    for value in (*invocation.inputs, *invocation.scalars, *outs):
        if hasattr(value, "requires_grad") or hasattr(value, "aval"):
            return _calls_of("torch" if hasattr(value, "requires_grad") else "jax").run(invocation)
    # A list holds the array that the framework follows, so this says so.
    return import_module("tensorops.transforms.invocations").execute(invocation)


@cache
def _calls_of(framework: str) -> Any:
    return import_module(f"tensorops.interop.{framework}_calls")


def _traced_call(invocation: Invocation) -> Any:
    import tensorops.interop.torch_tracing as torch_tracing  # torch.compile can trace this, but not importlib.

    return torch_tracing.trace(invocation)


def _compiled_call(function: Any, arguments: Any, keywords: Any) -> Any:
    import tensorops.interop.torch_tracing as torch_tracing

    return torch_tracing.trace_program(function, arguments, keywords)


def _whole_call(name: str, *arguments: Any, **keywords: Any) -> Any:
    import tensorops.interop.torch_tracing as torch_tracing

    return torch_tracing.whole_call(name, *arguments, **keywords)


def _untraced_call(function: Any, *arguments: Any) -> Any:
    import tensorops.interop.torch_tracing as torch_tracing

    return torch_tracing.untraced_call(function, *arguments)


FrameworkHooks.run, FrameworkHooks.traced_call, FrameworkHooks.untraced_call = _record, _traced_call, _untraced_call
FrameworkHooks.compiled_call, FrameworkHooks.whole_call = _compiled_call, _whole_call
