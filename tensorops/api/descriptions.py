"""An operation as plain data, and an equal operation from that. Neither has constants' values or a plan."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorops.api.contraction import Contraction
from tensorops.api.elementwise import ElementwiseBinary, ElementwiseTrinary
from tensorops.api.flat_program import FlatProgram
from tensorops.api.lifecycle import Operation
from tensorops.api.mapping import Map
from tensorops.api.permutation import Permutation
from tensorops.api.plain_data import from_plain, to_plain
from tensorops.api.reduction import Reduction
from tensorops.base.layout import ANYWHERE, Layout
from tensorops.base.options import Options, parse_options
from tensorops.ir.notation import Subscripts, as_string
from tensorops.paths.optimize import Given
from tensorops.plans.program_spec import Naming, ProgramSpec

CLASSES: dict[str, Any] = {
    "program": FlatProgram,
    "contract": Contraction,
    "permute": Permutation,
    "reduce": Reduction,
    "binary": ElementwiseBinary,
    "trinary": ElementwiseTrinary,
    "map": Map,
}
"""Keyed by the names that users' files hold. A block-sparse contraction is a program too, and must be found as one."""

Description = dict[str, Any]


def plain_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: to_plain(value) for name, value in keywords.items()}


def keywords_from(plain: Mapping[str, Any]) -> dict[str, Any]:
    return {name: from_plain(value) for name, value in plain.items()}


def describe(operation: Any) -> Description:
    kind, spec = next(name for name, kind in CLASSES.items() if isinstance(operation, kind)), operation._spec
    common = {"kind": kind, "options": plain_keywords(vars(spec.options))}
    if isinstance(spec, ProgramSpec):
        parts = spec.traced, spec.table, spec.scalars, spec.arrays, spec.results, spec.positions, spec.device
        return common | {"name": spec.expression, "program": to_plain(parts), "limit": to_plain(spec.memory_limit)}
    expression, keywords = spec.as_given
    operands, out = (operation._form.operands, operation._form.out) if kind == "map" else (spec.operands, spec.out)
    keywords = {**keywords, "out": out}
    if kind == "contract":  # An optimizer is no data, so the path that it finds stands in for it.
        optimize = Given(operation._plans.path) if callable(spec.optimize) else spec.optimize
        keywords |= {"optimize": optimize, "memory_limit": spec.memory_limit}
    return common | {
        "expression": as_string(expression),
        "operands": to_plain(operands),
        "keywords": plain_keywords(keywords),
        "constants": list(spec.constants),
    }


def rebuild(description: Description, device: str = ANYWHERE, kind: Any = None, labels: Any = None) -> Any:
    """`device` is for the arrays that had none. `kind` is a subclass, and `labels` are those of an interleaved form."""
    base, options = CLASSES[description["kind"]], keywords_from(description["options"])
    operation = object.__new__(kind or base)

    def placed(one: Any) -> Any:
        return one._replace(device=device) if isinstance(one, Layout) and one.device == ANYWHERE else one

    if base is FlatProgram:
        traced, table, scalars, arrays, results, positions, own = from_plain(description["program"])
        settled, limit = Options(**parse_options(options)), from_plain(description["limit"])
        own = own if device == ANYWHERE else settled.device or device
        arrays = tuple(one._replace(layout=placed(one.layout)) for one in arrays)
        naming = Naming({one.value: one.name for one in (*scalars, *arrays, *results)}, dict[int, Counter[str]]())
        fields = traced, table, scalars, arrays, results, positions, own, settled, limit, naming, ()
        base.__init__(operation, ProgramSpec(description["name"], *fields))
        return operation
    keywords = keywords_from(description["keywords"])
    expression = Subscripts(*labels) if labels else description["expression"]
    function = [keywords.pop("fn")] if base is Map else []
    base.__init__(
        operation, expression, *function, *map(placed, from_plain(description["operands"])), **keywords, **options
    )
    if constants := tuple(description["constants"]):
        Operation.__init__(operation, replace(operation._spec, constants=constants))
    return operation
