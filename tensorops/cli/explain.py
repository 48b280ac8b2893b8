"""Plan a contraction from its extents, and say what was chosen."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Hashable, Iterable

from tensorops.api.contraction import Contraction
from tensorops.base.errors import InvalidValueError, concerning
from tensorops.base.options import Autotune, Engine, Precision
from tensorops.base.spec import TensorSpec
from tensorops.ir.notation import parse

_OPTIONS = ("autotune", "tune_seconds", "optimize", "memory_limit", "workspace", "engine", "precision")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("expression", help='in quotes, such as "ij,jk,kl->il"')
    add("extents", nargs="+", help="one for each label, such as i=8,j=900,k=8,l=900")
    add("--dtype", default="float64", help="of every operand (default: float64)")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--tune", dest="autotune", action="store_const", const=Autotune.MEASURE, help="time the candidates")
    add("--tune-seconds", type=float, metavar="SECONDS", help="tune for about this long (default: 3)")
    add("--optimize", metavar="FINDER", help="the path finder, such as greedy (default: auto)")
    add("--memory-limit", metavar="SIZE", help="for intermediates and workspace, such as 8GiB or 50%%")
    add("--workspace", metavar="SIZE", help="default, min, max or a limit")
    add("--engine", help=f"one of {', '.join(Engine)}")
    add("--precision", help=f"one of {', '.join(Precision)}")
    add("--save", metavar="FILE", help="write a plan file, for load_plan")
    add("--plot", metavar="FILE", help="draw the roofline and the tree, as .png, .svg or .pdf")


def run(arguments: Namespace) -> None:
    with concerning(arguments.expression):
        shapes = _shapes(arguments.expression, _extents(arguments.extents))
    specs = [TensorSpec(shape, arguments.dtype, device=arguments.device) for shape in shapes]
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    if "tune_seconds" in options:
        options["autotune"] = Autotune.MEASURE
    with Contraction(arguments.expression, *specs, **options) as operation:
        explanation = operation.explain()
        print(explanation)
        if arguments.save is not None:
            operation.save_plan(arguments.save)
    if arguments.plot is not None:
        explanation.plot(arguments.plot)


def _extents(words: Iterable[str]) -> dict[Hashable, int]:
    extents: dict[Hashable, int] = {}
    for pair in re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", " ".join(words))):
        if not (match := re.fullmatch(r"(.)=(\d(?:_?\d){0,18})", pair)):
            raise InvalidValueError(f"{pair!r} is not one label and its extent in up to 19 digits, as in i=8")
        label, extent = match[1], int(match[2])
        if extents.setdefault(label, extent) != extent:
            raise InvalidValueError(f"mode {label!r} is given extents {extents[label]} and {extent}")
    return extents


def _shapes(expression: str, extents: dict[Hashable, int]) -> list[list[int]]:
    terms = parse(expression).inputs
    labels = dict.fromkeys(label for term in terms for label in term)
    if Ellipsis in labels:
        raise InvalidValueError("extents cannot say what '...' stands for, so give those modes labels")
    faults = [f"mode {label!r} has no extent" for label in labels if label not in extents]
    faults += [f"no operand has a mode {label!r}" for label in extents if label not in labels]
    if faults:
        raise InvalidValueError("; ".join(faults))
    return [[extents[label] for label in term] for term in terms]
