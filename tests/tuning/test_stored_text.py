"""The text behind stored hashes. That it equals the release's is tested in `released/`, on the release's files."""

import dataclasses
import inspect
import typing

import pytest

from tensorops.plans import plan_file
from tensorops.problem import problem
from tensorops.scalar import formula, function, semirings, stored_text, tracing
from tensorops.tuning import store_keys

WRITTEN = [
    *typing.get_args(formula.Formula),
    *(function.Conversion, function.Literal, function.FunctionStep),
    *(problem.Access, problem.Problem, semirings.Algebra, tracing.TraceOp, tracing.Trace),
]


@pytest.mark.parametrize("kind", WRITTEN)
def test_no_field_is_left_out(kind):
    """Two functions that differed only in a forgotten field would share a name, and so a kernel."""
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    source = "".join(map(inspect.getsource, (stored_text, store_keys, plan_file.traced_name)))
    composed = {"body": "formula", "epilogue": "formula"}
    assert [name for name in fields if f".{composed.get(name, name)}" not in source] == []
