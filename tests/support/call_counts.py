"""Counting Python calls, which bounds the overhead of a call without a clock."""

import gc
import sys
from collections.abc import Callable
from types import FrameType


def python_calls(function: Callable[[], object], package: str = "") -> int:
    """The number of Python functions, of `package` if one is named, that this thread enters during `function()`."""
    count = 0

    def note(frame: FrameType, event: str, _argument: object) -> None:
        nonlocal count
        count += event == "call" and frame.f_globals.get("__name__", "").startswith(package)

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
