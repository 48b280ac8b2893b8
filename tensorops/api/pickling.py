"""An operation's pickle: its description, its constants' values and its plan file. Users' files name `restore`."""

from collections import Counter
from dataclasses import replace
from typing import Any

from tensorops.api.contraction import Contraction
from tensorops.api.descriptions import CLASSES, Description, describe, rebuild
from tensorops.api.lifecycle import Operation
from tensorops.api.plain_data import from_plain, to_plain
from tensorops.api.program import Program
from tensorops.api.tracing.structure import Structure
from tensorops.base.layout import HOST
from tensorops.compiler.constants import Constants
from tensorops.plans.program_spec import Naming
from tensorops.runtime.arrays import NUMPY, gpu_library, library_named


def reduced(operation: Any) -> tuple[Any, ...]:
    """A subclass comes back as itself, with its public attributes."""
    plans, kind = operation._plans, type(operation)
    parts: dict[str, Any] = {"plan": plans.first and operation._plan_text(plans.first)}
    if plans.constants:
        tensors = plans.constants.tensors.items()
        parts["constants"] = [(n, to_plain(one.layout), plans.constants.on_host(n)) for n, one in tensors]
    if isinstance(operation, Program):
        parts |= _parts_of_program(operation)
    elif not isinstance(expression := operation._spec.as_given[0], str):
        parts["labels"] = tuple(expression)
    if isinstance(operation, Contraction) and plans.constants:
        parts["result"] = operation._result_kind[0].name, operation._result_kind[1]
    subclass = None if kind is Program or kind in CLASSES.values() else kind
    public = {name: value for name, value in vars(operation).items() if not name.startswith("_")}
    return restore, (describe(operation), parts, subclass), public or None


def restore(description: Description, parts: dict[str, Any], subclass: Any) -> Operation:
    is_program = description["kind"] == "program"
    operation = rebuild(description, kind=subclass or (Program if is_program else None), labels=parts.get("labels"))
    if is_program:
        _restore_program(operation, parts)
    if "constants" in parts:
        constants = Constants({n: from_plain(layout) for n, layout, _ in parts["constants"]}, operation._device)
        for number, _, values in parts["constants"]:
            if values.size:
                operation._device.write(constants.tensors[number].pointer, values)
        operation._plans.constants = constants
    if "result" in parts:
        name, device = parts["result"]
        operation._result_kind = library_named(name) or (NUMPY if device == HOST else gpu_library()), device
    if parts["plan"]:
        operation._follow(parts["plan"], "the pickled plan")
    return operation


def _parts_of_program(program: Program) -> dict[str, Any]:
    spec = program._spec
    return {
        "arguments": [(name, structure.as_tuples()) for name, structure in program._parameters],
        "returns": program._returns.as_tuples(),
        "numbers": list(program._numbers),
        "library": program._library and program._library.name,
        "explanation": to_plain((list(spec.naming.values.items()), spec.as_written)),
        "letters": {extent: dict(counts) for extent, counts in spec.naming.labels.items()},
    }


def _restore_program(program: Program, parts: dict[str, Any]) -> None:
    names, as_written = from_plain(parts["explanation"])
    naming = Naming(dict(names), {extent: Counter(counts) for extent, counts in parts["letters"].items()})
    program._take(
        replace(program._spec, naming=naming, as_written=as_written),
        [(name, Structure.from_tuples(tuples)) for name, tuples in parts["arguments"]],
        Structure.from_tuples(parts["returns"]),
        parts["numbers"],
    )
    program._library = parts["library"] and library_named(parts["library"])
