"""What torch.compile traces in the place of a call. It sees only plain Python here, and the rest as constants."""

from collections.abc import Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from tensorops.api.lifecycle import BY_TOKEN
from tensorops.api.program import Program
from tensorops.api.tracing.structure import Structure, flatten, parts_of
from tensorops.base.errors import concerning
from tensorops.base.forking import import_module
from tensorops.interop import torch_calls, torch_operator
from tensorops.interop.torch_guards import CAPTURES_TOO_MUCH, guard_functions, specialised
from tensorops.ir.notation import Subscripts, warn_of_negative_labels
from tensorops.runtime.recording import Invocation
from tensorops.transforms import invocations
from tensorops.transforms.sources import ARRAY, FIXED_SHAPES, NUMBER, Roles

_PROGRAMS = ModuleType("programs")
"""The compiler can use a constant only if it is a number or a string. It finds any other object here, by a name."""


def trace(invocation: Invocation) -> Any:
    """Record a call as the custom operator. A call that the operator cannot express breaks the graph instead."""
    torch_calls.apply_autocast(invocation)
    expression, keywords = invocation.expression, specialised(invocation.keywords)
    values = invocations.split_values(invocation, torch.Tensor, torch_calls.NUMBERS)
    if values is None or invocation.out is not None or invocation.stream is not None:
        return _run_eagerly(invocation)
    if not guard_functions(tuple(keywords.values())):
        return _run_function_eagerly(invocation)
    # The compiler would lose the fields of a named tuple.
    plain = expression if isinstance(expression, str) else (expression.inputs, expression.output)
    roles = specialised((values[0].inputs, values[0].scalars))
    # Each value of an integer gets a program of its own, as each shape does.
    integers = [*(n for x in values[1] for n in x.shape), *(x for x in values[2] if isinstance(x, (int, torch.SymInt)))]
    if invocation.is_function and all([has_static_value(n) for n in integers]) and not _is_exporting():  # noqa: C419
        keywords = {**keywords, FIXED_SHAPES: True}
    text = _write_source(invocations.name_of_source(invocation.source), specialised(plain), keywords, roles)
    return torch_operator.call(invocation, text, values[1], values[2]) if text else _run_eagerly(invocation)


_run_eagerly = torch.compiler.disable(
    torch_calls.run_eagerly,
    reason="tensorops traces tensors, Python's numbers and plain options, without out=, stream= or order='F'",
)
_run_function_eagerly = torch.compiler.disable(
    torch_calls.run_eagerly,
    reason=CAPTURES_TOO_MUCH,
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Some versions of torch.compile answer True if they trace this question, so it is asked outside the trace."""
    return bool(torch.compiler.is_exporting())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _write_source(name: str, expression: Any, keywords: Mapping[str, Any], roles: Any) -> str | None:
    if not isinstance(expression, str) and (expression := Subscripts(*expression)).output is None:
        warn_of_negative_labels(expression.inputs)
    return invocations.write_source(name, expression, keywords, Roles(*roles))


def trace_program(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Record a call of a compiled function, or of a program's `execute`."""
    leaves: list[Any] = []
    outline = _outline((arguments, keywords), leaves)
    if any([leaf is None for leaf in leaves]):  # noqa: C419
        return _run_program_eagerly(function, arguments, keywords)
    text, tensors, numbers, returns, weak = getattr(_PROGRAMS, _write_program(function._token, outline))
    scalars = [constant if position is None else leaves[position] for position, constant in numbers]
    results = torch_operator.compute([leaves[position] for position in tensors], text, scalars)
    return _built(returns, [x.item() if n in weak else x for n, x in enumerate(results)][::-1])


@torch.compiler.disable(reason="a program is traced for tensors, numbers and strings in containers")  # type: ignore[untyped-decorator]
def _run_program_eagerly(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    return function.execute(*arguments) if isinstance(function, Program) else function(*arguments, **keywords)


def _outline(value: Any, leaves: list[Any]) -> tuple[Any, ...]:
    """A value without its tensors and floats, as nested tuples of constants. A program is for fixed shapes.

    Any other object becomes a leaf of None.
    """
    if isinstance(value, torch.Tensor):
        leaves.append(value)
        return ARRAY, specialised(tuple(value.shape)), value.dtype, value.device
    if isinstance(value, (float, complex, torch.SymFloat)):
        leaves.append(value)
        return NUMBER, isinstance(value, complex)
    if (found := parts_of(value)) is None:
        leaves += [] if value is None or isinstance(value, (int, str, Enum, torch.SymInt)) else [None]
        return "fixed", specialised(value)
    return found[0], found[1], tuple([_outline(part, leaves) for part in found[2]])


def _built(tuples: tuple[Any, ...], results: list[Any]) -> Any:
    """Do what `Structure.build` does, in a way that the compiler can trace."""
    kind, keys, children = tuples
    if isinstance(kind, str):
        return results.pop() if kind == "array" else keys[1]
    parts = [_built(child, results) for child in children]
    if issubclass(kind, dict):
        return kind(zip(keys, parts))  # noqa: B905
    if issubclass(kind, (tuple, list)):
        return kind(*parts) if keys else kind(parts)
    instance = object.__new__(kind)
    for key, part in zip(keys, parts):  # noqa: B905
        object.__setattr__(instance, key, part)
    return instance


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _write_program(token: str, outline: tuple[Any, ...]) -> str:
    """Keep the source's text, where its tensors and numbers are among the leaves, and how to build what is returned."""
    stand_ins: list[Any] = []
    function, (arguments, keywords) = BY_TOKEN[token], _stand_in(outline, stand_ins).build(iter(stand_ins))
    with concerning(function._expression):
        if isinstance(function, Program):
            program, leaves = function, function._leaves(arguments)
        else:
            structure = flatten((arguments, keywords), leaves := list[Any]())
            program = function._program_for(arguments, keywords, structure, leaves)
        tensors, numbers = program._arrays_and_scalars(leaves)
        text = invocations.write_source(
            program._token, "", {}, Roles((ARRAY,) * len(tensors), (NUMBER,) * len(numbers))
        )
    positions = {id(leaf): position for position, leaf in enumerate(stand_ins)}
    found = (
        text,
        tuple(positions[id(tensor)] for tensor in tensors),
        tuple((positions.get(id(number)), number) for number in numbers),
        program._returns.as_tuples(),
        tuple(program._numbers),
    )
    setattr(_PROGRAMS, name := f"program{id(found)}", found)
    return name


def _stand_in(outline: tuple[Any, ...], leaves: list[Any]) -> Structure:
    kind, *parts = outline
    if kind == ARRAY:
        leaves.append(torch.empty((), dtype=parts[1], device=parts[2]).expand(parts[0]))
    elif kind == NUMBER:
        leaves.append(len(leaves) + (0.5j if parts[0] else 0.5))  # Each is an object of its own.
    elif kind == "fixed":
        return flatten(parts[0], [], scalars=False)
    else:
        return Structure(kind, parts[0], tuple([_stand_in(child, leaves) for child in parts[1]]))
    return flatten(leaves[-1], [])


def whole_call(name: str, *arguments: Any, **keywords: Any) -> Any:
    """Record a call of `indexing` or `linalg`, unless PyTorch's own functions cannot do what it asks."""
    given = [key for key, value in keywords.items() if value is not None and (name, key) != ("indexing.scatter", "out")]
    values = [*arguments, *keywords.values()]
    kinds = [(isinstance(x, torch.Tensor), isinstance(x, np.ndarray)) for x in values]
    has_tensors = (True, False) in kinds and (False, True) not in kinds
    is_plain = has_tensors and not any(key in given for key in ("out", "stream", "cutoff", "max_discarded"))
    return (_call_in_graph if is_plain else _call_eagerly)(name, *arguments, **keywords)


def _call(name: str, *arguments: Any, **keywords: Any) -> Any:
    module, function = name.split(".")
    return getattr(import_module(f"tensorops.{module}"), function)(*arguments, **keywords)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_in_graph(name: str, *arguments: Any, **keywords: Any) -> Any:
    """The compiler's later stages run this on fake tensors, and so record PyTorch's own functions."""
    return _call(name, *arguments, **keywords)


_call_eagerly = torch.compiler.disable(
    _call, reason="tensorops traces this for tensors, without out=, stream=, cutoff= or max_discarded="
)


@torch.compiler.disable(reason="tensorops traces no call with executor=, progress= or checkpoint=, and no scaled one")  # type: ignore[untyped-decorator]
def untraced_call(function: Any, *arguments: Any) -> Any:
    return function(*arguments)
