"""Counting Python calls, which bounds the overhead of a call without a clock."""

import gc
import sys
from collections.abc import Callable


def python_calls(function: Callable[[], object]) -> int:
    """The number of Python functions that this thread enters during `function()`, itself included."""
    count = 0

    def note(_frame: object, event: str, _argument: object) -> None:
        nonlocal count
        count += event == "call"

    previous, was_collecting = sys.getprofile(), gc.isenabled()
    gc.disable()  # A collection would run the finalizers of unrelated objects.
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(previous)
        if was_collecting:
            gc.enable()
    return count
