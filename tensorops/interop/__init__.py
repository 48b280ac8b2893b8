"""Adapters for other frameworks. Each is loaded when its framework's first array arrives."""

import sys
from functools import cache
from typing import Any

from tensorops.base.forking import import_module
from tensorops.runtime.recording import Invocation, Recorder


def _record(invocation: Invocation) -> Any:
    if sys.modules["torch"].compiler.is_compiling():
        # torch.compile can trace an import statement, but not importlib.
        import tensorops.interop.torch_calls as torch_calls

        return torch_calls.run(invocation)
    return _eager_calls().run(invocation)


@cache
def _eager_calls() -> Any:
    return import_module("tensorops.interop.torch_calls")


Recorder.run = _record
