"""Saved plans: versioned JSON that holds decisions, never code."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path as FilePath
from typing import Any

from tensorops.base import limits
from tensorops.base.errors import InvalidTypeError, InvalidValueError, MissingPlanFileError, PlanFileError
from tensorops.base.forking import import_module
from tensorops.paths.tree import Path, path_fields, with_stored_slices
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.files import write_atomically
from tensorops.scalar.semirings import Algebra
from tensorops.scalar.stored_text import action_text, digest
from tensorops.scalar.tracing import Trace
from tensorops.tuning.store import SavedDecision

FORMATS = (1, 2)
"""Format 2 adds the decisions for helper problems. A plan that has none is written in format 1."""
File = str | os.PathLike[str]

_SCHEMA: dict[str, Any] = {
    "problem": {
        "operation": str,
        "input_modes": [[int]],
        "output_modes": [int],
        "shapes": [[int]],
        "dtypes": [str],
        "result_dtype": str,
    },
    "environment": {"device": str},
    "path": [[int]],
    "steps": [{"engine": str, "candidate": str}],
}
_HELPERS_SCHEMA = [{"problem": str, "engine": str, "candidate": str}]
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


@dataclass(frozen=True)
class SavedPlan:
    environment: Mapping[str, str]
    path: Path
    decisions: list[SavedDecision]

    def changes_from(self, here: Mapping[str, str]) -> list[str]:
        """How the environment in which the plan was made differs from this one."""
        made = self.environment
        return [f"{part} {made[part]}, not {value}" for part, value in here.items() if made.get(part, value) != value]


def identify(operation: str, spec: OperationSpec) -> dict[str, Any]:
    """What makes two problems the same one. Labels and strides do not."""
    return {
        "operation": operation,
        **spec.parameters,
        "input_modes": [list(modes) for modes in spec.equation.inputs],
        "output_modes": list(spec.equation.output),
        "shapes": [list(layout.shape) for layout in spec.operands],
        "dtypes": [dtype.name for dtype in spec.dtypes],
        "result_dtype": spec.typed.result_dtype.name,
    }


def traced_name(traced: Trace | Algebra) -> str:
    """What a plan file calls a traced function, or a semiring of the user's own."""
    if isinstance(traced, Trace):
        text = action_text(traced)
    else:
        add, multiply = action_text(traced.add), action_text(traced.multiply)
        text = f"Algebra(add={add}, multiply={multiply}, identity={traced.identity!r})"
    return f"function {digest(text)[:16]}"


def as_text(expression: str, problem: Mapping[str, Any], plan: SavedPlan) -> str:
    fields = {
        "format": 2 if any(step.helpers for step in plan.decisions) else 1,
        "expression": expression,
        "problem": problem,
        "environment": plan.environment,
        **path_fields(plan.path),
        "steps": [_step_fields(step) for step in plan.decisions],
    }
    json = import_module("json")
    return "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()) + "\n}\n"


def write(file: File, text: str) -> None:
    try:
        target = _located(file)
        if os.fspath(file).endswith(os.sep) or (FilePath(file).exists() and not target.is_file()):
            with open(file, "wb") as stream:  # noqa: PTH123 - a pipe or device is not replaced, and a folder refuses.
                stream.write(text.encode())
        else:
            write_atomically(target, text.encode())
    except OSError as error:
        raise PlanFileError(f"the plan cannot be written to {file}: {error.strerror}") from error


def read(file: File) -> bytes:
    try:
        with _located(file).open("rb") as source:
            content = source.read(limits.PLAN_FILE.most + 1)
    except OSError as error:
        kind = MissingPlanFileError if isinstance(error, FileNotFoundError) else PlanFileError
        raise kind(f"the plan cannot be read from {file}: {error.strerror}") from error
    limits.PLAN_FILE.check(len(content), str(file))
    return content


def from_text(
    content: str | bytes, file: str, problem: Mapping[str, Any], checked_path: Callable[[list[list[int]]], Path]
) -> SavedPlan:
    try:
        fields = import_module("json").loads(content)
        refusal = _refusal(fields, problem)
        if refusal is None:
            # The version of tensorops is for people: a decision holds for as long as its candidate is offered.
            return SavedPlan(
                {name: value for name, value in fields["environment"].items() if name != "tensorops"},
                with_stored_slices(checked_path(fields["path"]), fields),
                [_read_step(step, f"steps[{number}]") for number, step in enumerate(fields["steps"])],
            )
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]
        raise InvalidValueError(f"{file} is damaged, or is not a plan file: {cause}") from error
    raise InvalidValueError(f"{file} {refusal}")


def _step_fields(step: SavedDecision) -> dict[str, Any]:
    fields: dict[str, Any] = {"engine": step.engine, "candidate": step.candidate}
    if step.helpers:
        fields["helpers"] = [{"problem": problem, **_step_fields(helper)} for problem, helper in step.helpers.items()]
    return fields


def _read_step(fields: Mapping[str, Any], name: str) -> SavedDecision:
    listed = fields.get("helpers", [])
    _check(listed, _HELPERS_SCHEMA, f"{name}.helpers")
    helpers = {helper["problem"]: SavedDecision(helper["engine"], helper["candidate"]) for helper in listed}
    return replace(SavedDecision.from_file(fields["engine"], fields["candidate"]), helpers=helpers)


def _refusal(fields: Any, problem: Mapping[str, Any]) -> str | None:
    """Why a sound file does not apply, if it does not. A damaged one raises ValueError."""
    _check(fields, {"format": int})
    if fields["format"] not in FORMATS:
        return f"has format {fields['format']!r:.200}, and this release of tensorops reads formats 1 and 2"
    _check(fields, _SCHEMA)
    _check(fields["environment"], dict.fromkeys(fields["environment"], str), "environment")
    for name, value in fields["problem"].items():
        if value is not None and name in problem and name not in _SCHEMA["problem"]:
            _check(value, [int] if name == "conj" else str, f"problem.{name}")
    for name in {**problem, **fields["problem"]}:
        if (saved := fields["problem"].get(name)) != (value := problem.get(name)):
            return f"is for another problem: its {name} is {str(saved)[:200]}, not {str(value)[:200]}"
    return None


def _check(value: Any, schema: Any, name: str = "") -> None:
    """A schema is a type, a list of the one schema of all the items, or a dict of the fields that must be there."""
    kind: Any = schema if isinstance(schema, type) else type(schema)
    if type(value) is not kind:
        found = _KINDS[type(value)] if isinstance(value, list | dict) else import_module("json").dumps(value)[:50]
        raise ValueError(f"{name or 'its content'} is {found}, but must be {_KINDS[kind]}")
    if isinstance(schema, list):
        for position, item in enumerate(value):
            _check(item, schema[0], f"{name}[{position}]")
    elif isinstance(schema, dict):
        for field, part in schema.items():
            if field not in value:
                raise ValueError(f"{name or 'it'} has no {field!r}")
            _check(value[field], part, f"{name}.{field}" if name else field)


def _located(file: File) -> FilePath:
    if not isinstance(file, str | os.PathLike):
        raise InvalidTypeError(f"a plan file is named by a path, not by {type(file).__name__}")
    try:
        return FilePath(file).expanduser().resolve()
    except (ValueError, RuntimeError) as error:
        raise InvalidValueError(f"{file!r} is not a usable path: {error}") from error
