"""Making torch.compile guard the values that go into a call's text, so that it compiles again when one changes."""

import inspect
import operator
import sys
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

_UNCHANGING_MODULES = ("math", "cmath", "numpy", "scipy", "tensorops", "operator")


def specialised(value: Any) -> Any:
    """Turn symbolic numbers back into constants, which labels and options must be."""
    if isinstance(value, dict):
        return {name: specialised(part) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        return tuple([specialised(part) for part in value])
    if isinstance(value, (float, torch.SymFloat)):
        return guard_scalar(value)
    return operator.index(value) if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) else value


def guard_functions(values: Sequence[Any]) -> bool:
    """Read the numbers that functions capture, so that a change compiles again. Say whether that covers all of them."""
    for value in values:
        if isinstance(value, tuple) and not guard_functions(value):
            return False
        if callable(value) and not isinstance(value, (type, np.ufunc)):
            if (found := _captures(value, value)) is None:
                return False
            specialised([getattr(sys.modules[module], name) for module, name in found[0]])
            specialised([value.__closure__[position].cell_contents for position in found[1]])
            specialised([value.__defaults__[position] for position in found[2]])
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _captures(function: Any, again: Any) -> tuple[Any, ...] | None:
    """Where a function's numbers are: its global names, and positions among its cells and its defaults.

    The compiler makes a new object each time for a function that is defined in the compiled code, and then has guards
    on its cells already.
    """
    if isinstance(function, np.ufunc) or inspect.isbuiltin(function) or _is_unchanging(function):
        return (), (), ()
    if not isinstance(function, FunctionType) or function.__kwdefaults__:
        return None
    own = [[cell.cell_contents for cell in function.__closure__ or ()], list(function.__defaults__ or ())]
    names: list[tuple[str, str]] = []
    if not _collect_globals(function, [x for x in (*own[0], *own[1]) if not _is_number(x)], names, set()):
        return None
    positions = [tuple(n for n, x in enumerate(values) if _is_number(x) and function is again) for values in own]
    return tuple(names), *positions


def _collect_globals(function: Any, others: Sequence[Any], names: list[tuple[str, str]], seen: set[Any]) -> bool:
    """List the global numbers of a function and of those that it reaches. Say whether nothing else can change."""
    seen.add(function)
    codes, others, module = [function.__code__], list(others), function.__globals__.get("__name__", "")
    for code in codes:
        codes += [inner for inner in code.co_consts if inspect.iscode(inner)]
        for name in filter(function.__globals__.__contains__, code.co_names):
            if (
                _is_number(value := function.__globals__[name])
                and vars(sys.modules.get(module, sys)) is function.__globals__
            ):
                names.append((module, name))
            else:
                others.append(value)
    for other in others:
        if not (_is_unchanging(other) or (isinstance(other, FunctionType) and other in seen)):
            if not isinstance(other, FunctionType) or other.__kwdefaults__:
                return False
            cells = [cell.cell_contents for cell in other.__closure__ or ()]
            if not _collect_globals(other, [*cells, *(other.__defaults__ or ())], names, seen):
                return False
    return True


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float, complex, str)


def _is_unchanging(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_library = isinstance(home, str) and home.partition(".")[0] in _UNCHANGING_MODULES
    return is_library or value is None or isinstance(value, np.ufunc | np.dtype) or inspect.isbuiltin(value)
