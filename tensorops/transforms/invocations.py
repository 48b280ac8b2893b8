"""From a user's call to its source and back. The text of a source is all that compiled code holds of the call."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tensorops.api.defaults import current_defaults
from tensorops.api.descriptions import describe, plain_keywords
from tensorops.api.flat_program import FlatProgram
from tensorops.api.function_cache import compiled_functions, operation_for
from tensorops.api.lifecycle import BY_TOKEN, Operation
from tensorops.api.map_form import Coordinate
from tensorops.api.mapping import Map, run_map_directly
from tensorops.api.numbers import numbers_promoted
from tensorops.api.operator_arguments import read_function, with_functions_recorded
from tensorops.api.plain_data import to_plain
from tensorops.api.spec_builder import read_dtype
from tensorops.base.bounded_cache import BoundedCache
from tensorops.ir.notation import Subscripts, as_string
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import Call, as_operand, library_of
from tensorops.runtime.recording import Invocation
from tensorops.transforms.sources import (
    ARRAY,
    FUNCTIONS,
    NUMBER,
    FunctionSource,
    OperationSource,
    ProgramSource,
    Roles,
    Source,
)

_NAMES = {kind: name for name, kind in FUNCTIONS.items()}
_NUMBERS = (bool, int, float, complex)
_sources = BoundedCache[Source](1024)
compiled_functions.add(_sources)
_in_use = WeakValueDictionary[str, Source]()


def name_of_source(source: Any) -> str:
    """The name of a function, or the token of an operation."""
    return _NAMES[source] if isinstance(source, type) else source._token


def with_literals_as_arrays(
    invocation: Invocation, convert: Callable[[np.ndarray], Any], symbol_types: tuple[type, ...] = ()
) -> Invocation:
    """Leave only arrays, Python's numbers and coordinates. A contraction's numbers become arrays too."""
    source = invocation.source

    def as_number(value: Any) -> Any:
        return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value

    def as_array(position: int, value: Any) -> Any:
        value = as_number(value) if isinstance(source, Map) and isinstance(value, np.generic) else value
        is_kept = isinstance(value, symbol_types) or (
            library_of(value)
            or isinstance(value, Coordinate)
            or (type(value) in _NUMBERS and not source._is_contraction)
        )
        return value if is_kept else convert(np.array(as_operand(value, position)))

    inputs = [as_array(position, value) for position, value in enumerate(invocation.inputs)]
    return replace(invocation, inputs=inputs, scalars=tuple(map(as_number, invocation.scalars)))


def with_defaults(invocation: Invocation) -> Mapping[str, Any]:
    """Its keywords and the present defaults, since what is derived from it may run later, or on another thread."""
    return {**dict(current_defaults()), **invocation.keywords}


def split_values(
    invocation: Invocation, array_types: Any, number_types: Any = _NUMBERS
) -> tuple[Roles, list[Any], list[Any]] | None:
    """A call's roles, arrays and numbers, or None if it has any other kind of value. torch.compile traces this."""
    arrays, numbers = [], []
    roles: list[Any] = []
    for value in (*invocation.inputs, *invocation.scalars):
        if isinstance(value, array_types):
            arrays.append(value)
            roles.append(ARRAY)
        elif isinstance(value, number_types):
            numbers.append(value)
            roles.append(NUMBER)
        elif isinstance(value, Coordinate):
            roles.append(value.shape)
        else:
            return None
    count = len(invocation.inputs)
    return Roles(tuple(roles[:count]), tuple(roles[count:])), arrays, numbers


def write_source(name: str, expression: str | Subscripts, keywords: Mapping[str, Any], roles: Roles) -> str | None:
    """Return None if the call has an argument that is no data."""
    if name not in FUNCTIONS:
        operation = BY_TOKEN[name]
        return operation._activity.call(_text_of_operation, operation, roles)
    settled = with_functions_recorded(keywords)
    if name == "einsum":
        if settled.get("order") not in (None, "K", "k", "C", "c"):
            return None
        settled["order"] = "C"
    if name == "map":
        settled["fn"] = read_function(settled["fn"], "fn", len(roles.inputs))
    if settled.get("dtype") is not None:
        settled["dtype"] = read_dtype(settled["dtype"]).name
    is_usual = set(roles.inputs) == {ARRAY} and set(roles.scalars) <= {NUMBER}
    try:
        return json.dumps(
            [name, as_string(expression), plain_keywords(settled), *([] if is_usual else to_plain(roles))]
        )
    except TypeError:
        return None


def _text_of_operation(operation: Any, roles: Roles) -> str:
    if roles not in operation._texts:
        description = describe(operation) | {"has_constants": operation._plans.constants is not None}
        operation._texts[roles] = json.dumps([operation._token, description, *to_plain(roles)])
    return operation._texts[roles]


def source_for(text: str) -> Source:
    """The source of an open operation is kept by that operation, so that closing it frees the source too."""
    if source := _in_use.get(text):  # A backward pass may come after `close`.
        return source
    operation = BY_TOKEN.get(text[2 : text.index('"', 2)])
    if operation is None or operation._activity.closed:
        return _sources.get(text) or _sources.add(text, _new_source(text, None))
    source = operation._sources[text] = _in_use[text] = _new_source(text, operation)
    source.activity = operation._activity.backward = operation._activity.backward or Activity()
    return source


def _new_source(text: str, operation: Operation | None) -> Source:
    name, description, *_ = json.loads(text)
    if name in FUNCTIONS:
        return FunctionSource(text)
    return (ProgramSource if description["kind"] == "program" else OperationSource)(text, operation)


def prepare(invocation: Invocation) -> tuple[Any, Call]:
    """Return the operation for a call that is no map or program, and the checked call."""
    operation, inputs, keywords = invocation.source, invocation.inputs, invocation.keywords
    if invocation.is_function and "gamma" in operation._scalar_names:
        inputs = numbers_promoted(inputs, {**keywords, "out": invocation.out})
    call = Call(inputs, invocation.out)
    if invocation.is_function:
        operation = operation_for(operation, invocation.expression, call, invocation.operand_count, keywords)
    return operation, operation._accept(call, invocation.scalars)


def execute(invocation: Invocation) -> Any:
    """Run a call unseen by any framework."""
    source, out, stream = invocation.source, invocation.out, invocation.stream
    if isinstance(source, Operation):
        return source._execute_directly((invocation.inputs, invocation.scalars), out, stream)
    if source is Map:
        keywords = dict(invocation.keywords)
        return run_map_directly(invocation.expression, keywords.pop("fn"), invocation.inputs, out, stream, keywords)
    operation, call = prepare(invocation)
    return operation._run(call, stream)


def run_directly(invocation: Invocation, outs: Sequence[Any] | None, stream: Any) -> Sequence[Any] | None:
    """The results of a call, as a list. Return None if being given the `outs` could change its arithmetic."""
    source = invocation.source
    if isinstance(source, FlatProgram):
        return execute(replace(invocation, out=outs, stream=stream))
    if outs and invocation.is_function and not source._is_contraction:
        return None
    return [execute(replace(invocation, out=outs and outs[0], stream=stream))]
