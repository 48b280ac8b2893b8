"""Making torch.compile guard the values that go into a call's text, so that it compiles again when one changes."""

import inspect
import operator
import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch._dynamo.comptime import comptime
from torch.fx.experimental.symbolic_shapes import guard_scalar

_UNCHANGING_MODULES = ("math", "cmath", "numpy", "scipy", "tensorops", "operator", "builtins", "ml_dtypes")
_DEEPEST = 8
CAPTURES_TOO_MUCH = "a function of elements captures a value that could change; pass that as an operand"


def specialised(value: Any) -> Any:
    """Turn symbolic numbers back into constants, which labels and options must be."""
    if isinstance(value, dict):
        return {name: specialised(part) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        return tuple([specialised(part) for part in value])
    if isinstance(value, (float, torch.SymFloat)):
        return guard_scalar(value)
    return operator.index(value) if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) else value


def guard_functions(values: Sequence[Any], depth: int = 0) -> bool:
    """Read all that these functions capture, which guards it. Say whether that is only numbers and other functions."""
    for value in values:
        if isinstance(value, (tuple, list)):
            if not guard_functions(value, depth):
                return False
        elif isinstance(value, (FunctionType, ModuleType)):
            comptime(_break_unless_constant)
            if depth > _DEEPEST or (found := _captures(value, value)) is None:
                return False
            captured = [getattr(sys.modules[module], name) for module, name in found[0]]
            captured += [value.__closure__[position].cell_contents for position in range(found[1])]  # type: ignore[index]
            if not guard_functions(captured + [value.__defaults__[n] for n in range(found[2])], depth + 1):  # type: ignore[index]
                return False
        elif value is None or isinstance(value, (int, float, complex, str)):
            specialised(value)
        elif isinstance(value, type):
            if not _is_unchanging_class(value):
                return False
        elif (depth or callable(value)) and not isinstance(value, (np.ufunc, np.dtype, BuiltinFunctionType)):
            return False
    return True


def _break_unless_constant(context: Any) -> None:
    """The compiler would crash in passing on a function that captures a module or a symbolic number."""
    try:
        context.get_local("value").as_python_constant()
    except NotImplementedError:
        context.graph_break(CAPTURES_TOO_MUCH)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_unchanging_class(kind: type) -> bool:
    return _is_unchanging(kind)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _captures(function: Any, again: Any) -> tuple[Any, int, int] | None:
    """What is left to read of a function: its global names, and how many cells and defaults.

    The compiler makes a new object each time for a function that is defined in the compiled code. It cannot read the
    cells of that one, but has guarded their own values already.
    """
    if _is_unchanging(function):
        return (), 0, 0
    if not isinstance(function, FunctionType) or function.__kwdefaults__:
        return None
    cells, defaults = [cell.cell_contents for cell in function.__closure__ or ()], function.__defaults__ or ()
    others = [] if function is again else [x for x in (*cells, *defaults) if not _is_unchanging(x)]
    if not all(isinstance(x, FunctionType) and not (x.__closure__ or x.__defaults__) for x in others):
        return None
    names = []
    for one in (function, *others):
        module, codes = one.__globals__.get("__name__", ""), [one.__code__]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            names += [(module, name) for name in code.co_names if name in one.__globals__]
        if names and vars(sys.modules.get(module, sys)) is not one.__globals__:
            return None
    return (tuple(names), len(cells), len(defaults)) if function is again else (tuple(names), 0, 0)


def _is_unchanging(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_library = isinstance(home, str) and home.partition(".")[0] in _UNCHANGING_MODULES
    return is_library or isinstance(
        value, int | float | complex | str | np.ufunc | np.dtype | BuiltinFunctionType | None
    )
