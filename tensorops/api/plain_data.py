"""Our descriptions of work as JSON's kinds of value, for saved PyTorch exports and pickles.

Users' files hold this form, so it is a file format. Its tags are only strings, which stay when a class is renamed, and
a new field must come last and have a default.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorops.api.map_form import Coordinate, ScalarOperand
from tensorops.base import dtypes
from tensorops.base.block_structure import BlockStructure
from tensorops.base.choices import NamedChoice
from tensorops.base.errors import InvalidValueError
from tensorops.base.layout import Layout
from tensorops.base.sizes import Share
from tensorops.ir import computation as ir
from tensorops.ir.modes import ModeTable
from tensorops.paths.optimize import Given
from tensorops.plans.program_spec import NamedValue
from tensorops.problem.blocks import BlockTable, LabelledBlocks
from tensorops.scalar import formula as tree
from tensorops.scalar.function import Conversion, Function, FunctionStep, Literal
from tensorops.scalar.operators import BinaryOperator, Operator, Structural, UnaryOperator, UnnamedBinary, UnnamedUnary
from tensorops.scalar.semirings import Algebra
from tensorops.scalar.stored_text import function_name
from tensorops.scalar.tracing import Captured, Trace, TraceOp, captured

_RECORDS: dict[str, Any] = {
    "layout": Layout,
    "share": Share,
    "path": Given,
    "algebra": Algebra,
    "scalar": ScalarOperand,
    "trace": Trace,
    "op": TraceOp,
    "step": FunctionStep,
    "conversion": Conversion,
    "literal": Literal,
    "load": tree.Load,
    "constant": tree.Constant,
    "position": tree.Position,
    "total": tree.Total,
    "apply": tree.Apply,
    "scale": tree.Scale,
    "reduce": tree.Reduce,
    "value": ir.Value,
    "operand": ir.Operand,
    "einsum": ir.Einsum,
    "summand": ir.Summand,
    "sum": ir.Sum,
    "cut": ir.Cut,
    "window": ir.Window,
    "padding": ir.Padding,
    "reshape": ir.Reshape,
    "labelled_blocks": LabelledBlocks,
    "block_table": BlockTable,
    "block_product": ir.BlockProduct,
    "computation": ir.Computation,
    "named": NamedValue,
}
"""These are stored as all their fields, in order."""
_OPERATORS = {
    operator.value: operator
    for group in (UnaryOperator, BinaryOperator, UnnamedUnary, UnnamedBinary, Structural)
    for operator in group
}
_WITHOUT_TEXT = ("computation", "trace", "modes")
"""Kernels are generated from these, so a string must not get into them."""


def _function(*fields: Any) -> Function:
    return Function(*fields, function_name(*fields))  # type: ignore[call-arg]


_OTHERS: dict[str, tuple[Any, Callable[[Any], Sequence[Any]], Callable[..., Any]]] = {
    "function": (Function, lambda x: (x.parameters, x.steps, x.result, x.identity), _function),
    "captured": (Captured, lambda x: (x.value,), captured),
    "coordinate": (Coordinate, lambda x: x.shape, Coordinate),
    "modes": (ModeTable, lambda x: (x.extents, x.numbered), ModeTable),
    "block_structure": (BlockStructure, lambda x: x.fields, BlockStructure.of),
    "set": (frozenset, sorted, lambda *items: frozenset(items)),
    "element": (np.generic, lambda x: (x.tobytes(), x.dtype), lambda bits, dtype: np.frombuffer(bits, dtype)[0]),
    "complex": (complex, lambda x: (x.real, x.imag), complex),
}
"""For each tag, the class, its fields, and what builds it from those."""
_TAGS = {kind: tag for tag, kind in _RECORDS.items()}


def to_plain(value: Any) -> Any:
    """Lists and tuples both become lists. Raises TypeError for anything that has no plain form."""
    if tag := _TAGS.get(type(value)):
        fields = value if isinstance(value, tuple) else [getattr(value, x.name) for x in dataclasses.fields(value)]
        return {tag: list(map(to_plain, fields))}
    if isinstance(value, NamedChoice):
        return {"operator": value.value} if isinstance(value, Operator) else value.value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return list(map(to_plain, value))
    if isinstance(value, np.dtype):
        return {"pair": [to_plain(value[0]), to_plain(value[1])]} if value.names else {"dtype": value.name}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    for tag, (kind, fields_of, _) in _OTHERS.items():
        if isinstance(value, kind):
            return {tag: list(map(to_plain, fields_of(value)))}
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def from_plain(data: Any, allows_text: bool = True) -> Any:
    """Lists become tuples."""
    match data:
        case list():
            return tuple([from_plain(item, allows_text) for item in data])
        case {"operator": name} if name in _OPERATORS:
            return _OPERATORS[name]
        case {"dtype": name}:
            return dtypes.parse_dtype(name)
        case {"pair": parts}:
            return dtypes.pair(*from_plain(parts))
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case dict() if len(data) == 1 and ((tag := next(iter(data))) in _RECORDS or tag in _OTHERS):
            build = _RECORDS.get(tag) or _OTHERS[tag][2]
            return build(*from_plain(data[tag], allows_text and tag not in _WITHOUT_TEXT))
    if isinstance(data, dict) or (isinstance(data, str) and not allows_text):
        raise InvalidValueError(f"{str(data)[:80]} is damaged, or was saved by a later release of tensorops")
    return data
