"""Every public name has a docstring that describes each of its parameters, and an example that runs."""

import doctest
import importlib
import inspect
import re
import typing

import numpy as np
import pytest

import tensorops as to
from tensorops.api.bound import BoundCall
from tensorops.api.lifecycle import Operation
from tensorops.api.signatures import SharedOptions
from tensorops.base.options import Options
from tensorops.plans.explanation import Explanation

NOT_BUILT_BY_USERS = (BoundCall, Explanation)


def public_objects():
    found = {"array": to.array, "BoundCall": BoundCall, "Explanation": Explanation}
    for name in set(to.__all__) - {"__version__"}:
        value = getattr(to, name)
        found |= {f"{name}.{x}": getattr(value, x) for x in value.__all__} if inspect.ismodule(value) else {name: value}
    for owner in [value for value in found.values() if inspect.isclass(value)]:
        if issubclass(owner, (Operation, to.TensorSpec, *NOT_BUILT_BY_USERS)):
            for name, method in inspect.getmembers(owner, inspect.isfunction):
                # An override without a docstring of its own shows that of the method which it extends.
                inherits = (
                    method.__doc__ is None and hasattr(Operation, name) and method is not getattr(Operation, name)
                )
                if (name == "__call__" or not name.startswith("_")) and not inherits:
                    found[method.__qualname__] = method
    return found


PUBLIC = public_objects()


def section(name, title):
    found = re.search(rf"^{title}\n-+\n(.*?)(?=^[\w ]+\n-+\n|\Z)", inspect.getdoc(PUBLIC[name]) or "", re.M | re.S)
    return found[1] if found else ""


def entries(text):
    """The names that are followed by a description."""
    return re.findall(r"^\**(\w+).*\n    \S", text, re.M)


def called_function(name):
    value = PUBLIC[name]
    if not inspect.isclass(value):
        return value
    return None if value in NOT_BUILT_BY_USERS else vars(value).get("__init__")


@pytest.mark.parametrize("name", [name for name in sorted(PUBLIC) if called_function(name)])
def test_every_parameter_is_described(name):
    function = called_function(name)
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    assert entries(section(name, "Parameters")) == [one.name for one in parameters]
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        (keywords,) = typing.get_args(typing.get_type_hints(function)[parameters[-1].name])
        described = set(entries(section(name, "Other Parameters")))
        named = set(
            re.findall(r"`(\w+)`", section(name, "Parameters").partition("\n**")[2] or section(name, "Parameters"))
        )
        assert described <= set(keywords.__annotations__) <= described | named


def test_the_typed_options_are_the_real_ones_and_set_defaults_describes_them():
    described = set(entries(section("set_defaults", "Other Parameters")))
    assert described == set(SharedOptions.__annotations__) == set(Options.__annotations__)


@pytest.mark.parametrize("choices", [to.Algorithm, to.Autotune, to.Engine, to.Precision, to.Workspace])
def test_the_typed_choices_are_those_of_the_enum(choices):
    literal = typing.get_args(SharedOptions.__annotations__[choices.__name__.lower()])[0]
    assert set(typing.get_args(literal)) == {member.value for member in choices}


@pytest.mark.parametrize("name", sorted(PUBLIC))
def test_the_example_runs(name, tmp_path, monkeypatch):
    if name == "Explanation.plot":
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    # The example of `set_defaults` must not reach other tests.
    monkeypatch.setattr(importlib.import_module("tensorops.api.defaults"), "_for_process", ())
    example = doctest.DocTestParser().get_doctest(section(name, "Examples"), {"np": np, "to": to}, name, None, 0)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted, "there is no example"
    assert not failed, "".join(report)
