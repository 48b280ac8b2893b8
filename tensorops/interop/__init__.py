"""Adapters for other frameworks. Each is loaded when its framework's first array arrives."""

from typing import Any

from tensorops.runtime.recording import Invocation, Recorder


def _record(invocation: Invocation) -> Any:
    import tensorops.interop.torch_calls as torch_calls  # torch.compile follows a statement, but not importlib.

    return torch_calls.run(invocation)


Recorder.run = _record
