"""The text behind stored hashes. That it equals the release's is tested in `released/`, on the release's files."""

import dataclasses
import inspect
import typing

import pytest

from tensorops.problem import formula, function, problem, semirings, stored_text, tracing

WRITTEN = [
    *typing.get_args(formula.Node),
    *(function.Conversion, function.Literal, function.Step, function.Function),
    *(problem.Access, problem.Problem, semirings.Algebra, tracing.Entry, tracing.Recipe),
]


@pytest.mark.parametrize("kind", WRITTEN)
def test_no_field_is_left_out(kind):
    """Two functions that differed only in a forgotten field would share a name, and so a kernel."""
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
    assert [name for name in fields if f".{name}" not in inspect.getsource(stored_text)] == []
