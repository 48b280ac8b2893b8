"""Saved plans: versioned JSON that holds decisions, never code."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import Any

from tensorops.network.paths import checked_path
from tensorops.network.tree import Path
from tensorops.planning.store import Decision
from tensorops.problem import limits
from tensorops.problem.errors import InvalidTypeError, InvalidValueError, MissingPlanFileError, PlanFileError
from tensorops.problem.task import Task
from tensorops.runtime.files import write_atomically

FORMAT = 1
File = str | os.PathLike[str]


@dataclass(frozen=True)
class SavedPlan:
    environment: Mapping[str, str]
    path: Path
    decisions: list[Decision]


def identify(operation: str, parameters: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """What makes two problems the same one. Labels and strides do not."""
    return {
        "operation": operation,
        **parameters,
        "input_modes": [list(modes) for modes in task.equation.inputs],
        "output_modes": list(task.equation.output),
        "shapes": [list(shape) for shape in task.shapes],
        "dtypes": [dtype.name for dtype in task.dtypes],
        "result_dtype": task.result_dtype.name,
    }


def write(file: File, expression: str, problem: Mapping[str, Any], plan: SavedPlan) -> None:
    fields = {
        "format": FORMAT,
        "expression": expression,
        "problem": problem,
        "environment": plan.environment,
        "path": plan.path,
        "steps": [decision._asdict() for decision in plan.decisions],
    }
    text = "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()) + "\n}\n"
    try:
        target = _located(file)
        if os.fspath(file).endswith(os.sep) or (FilePath(file).exists() and not target.is_file()):
            with open(file, "wb") as stream:  # noqa: PTH123 - a pipe or device is not replaced, and a folder refuses.
                stream.write(text.encode())
        else:
            write_atomically(target, text.encode())
    except OSError as error:
        raise PlanFileError(f"the plan cannot be written to {file}: {error.strerror}") from error


def read(file: File, problem: Mapping[str, Any]) -> SavedPlan:
    try:
        with _located(file).open("rb") as source:
            content = source.read(limits.PLAN_FILE.most + 1)
    except OSError as error:
        kind = MissingPlanFileError if isinstance(error, FileNotFoundError) else PlanFileError
        raise kind(f"the plan cannot be read from {file}: {error.strerror}") from error
    limits.PLAN_FILE.check(len(content), str(file))
    try:
        fields = json.loads(content)
        refusal = _refusal(fields, problem)
        if refusal is None:
            # Looking up the device, and adding "" to each name, raise for a file that has no device or no text there.
            return SavedPlan(
                {**fields["environment"], "device": fields["environment"]["device"]},
                checked_path(fields["path"], len(problem["shapes"])),
                [Decision(step["engine"] + "", step["candidate"] + "") for step in fields["steps"]],
            )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InvalidValueError(f"{file} is damaged, or is not a plan file: {str(cause)[:200]}") from error
    raise InvalidValueError(f"{file} {refusal}")


def _refusal(fields: Any, problem: Mapping[str, Any]) -> str | None:
    if fields["format"] != FORMAT:
        return f"has format {fields['format']!r:.200}, and this release of tensorops reads format {FORMAT}"
    if not {"operation", "shapes"} <= fields["problem"].keys():
        raise KeyError("problem")
    for name in {**problem, **fields["problem"]}:
        if (saved := fields["problem"].get(name)) != (value := problem.get(name)):
            return f"is for another problem: its {name} is {str(saved)[:200]}, not {str(value)[:200]}"
    return None


def _located(file: File) -> FilePath:
    if not isinstance(file, str | os.PathLike):
        raise InvalidTypeError(f"a plan file is named by a path, not by {type(file).__name__}")
    try:
        return FilePath(file).expanduser().resolve()
    except (ValueError, RuntimeError) as error:
        raise InvalidValueError(f"{file!r} is not a usable path: {error}") from error
