"""Einsum notation: from a string or interleaved lists to numbered modes with extents."""

import math
import re
import sys
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from tensorops.base import limits
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError, concerning

Term = tuple[Hashable, ...]

_LETTERS, _FIRST_IDEOGRAPH = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz", 0x4E00


class Subscripts(NamedTuple):
    """The labels of each operand, and of the result unless that is implicit. `...` stays an Ellipsis."""

    inputs: tuple[Term, ...]
    output: Term | None


@dataclass(frozen=True)
class _BroadcastAxis:
    """An axis that `...` stands for, counted from the last."""

    from_last: int

    def __repr__(self) -> str:
        return f"{-1 - self.from_last} of '...'"


def split_arguments(arguments: tuple[Any, ...]) -> tuple[str | Subscripts, tuple[Any, ...]]:
    """Separate `(expr, *operands)` or the interleaved form into a hashable expression and the operands."""
    if not arguments:
        raise InvalidValueError("give an expression and at least one operand")
    if isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    if isinstance(arguments[0], bytes):
        return arguments[0].decode(errors="replace"), arguments[1:]
    if isinstance(arguments[0], Subscripts):
        return arguments[0], arguments[1:]
    if len(arguments) == 1:
        raise InvalidValueError("give an expression before the operand, or its list of labels after it")
    limits.OPERANDS.check(len(arguments) // 2, "the expression")
    output = read_labels(arguments[-1]) if len(arguments) % 2 else None
    inputs = tuple([read_labels(labels) for labels in arguments[1::2]])
    if output is None and not _is_compiling():
        warn_of_negative_labels(inputs)
    return Subscripts(inputs, output), arguments[:-1:2]


def _is_compiling() -> bool:
    """Whether torch.compile is tracing. A warning would break its graph, so `interop` issues the warning instead."""
    try:
        return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()
    except AttributeError:  # This PyTorch is too old to ask.
        return False


def warn_of_negative_labels(inputs: Sequence[Term]) -> None:
    """Warn that an implicit result sorts negative labels as -2, -1, the reverse of the ncon convention."""
    negative = _negative(chain.from_iterable(inputs))
    if len(negative) > 1 and len(kept := sorted(label for label, n in Counter(negative).items() if n == 1)) > 1:
        warnings.warn(
            f"the result's labels are not given, so its modes are sorted as {kept}, the reverse of the ncon "
            "convention; use tensorops.ncon, or list the result's labels",
            stacklevel=_level_of_caller(),
        )


def _negative(labels: Iterable[Hashable]) -> list[int]:
    return [label for label in labels if type(label) is int and label < 0]


def _level_of_caller() -> int:
    """The `stacklevel` of the user's line, which is deeper for some entry points than for others."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("tensorops", "torch", "contextlib"):
        frame, level = frame.f_back, level + 1
    return level


def read_labels(labels: Any) -> Term:
    """Read one list of labels. torch.compile traces this, and some versions cannot trace `islice` or type unions."""
    try:
        if isinstance(labels, (set, frozenset)):
            raise TypeError
        term = tuple(labels if isinstance(labels, (list, tuple)) else islice(labels, limits.MODES.most + 1))
        dict.fromkeys(term)  # Checks that the labels are hashable, in a way that torch.compile can trace.
    except TypeError:
        raise InvalidTypeError(
            "the first argument is not a string, so each operand must be followed by a list of "
            f"hashable labels; this {type(labels).__name__} is not one"
        ) from None
    limits.MODES.check(len(term), "a list of labels")
    return tuple([label.item() if isinstance(label, np.generic) else label for label in term])


def spell(expression: str | Subscripts) -> str:
    """An expression as text, for messages."""
    if isinstance(expression, str):
        return expression

    def term(labels: Term) -> str:
        return "[" + " ".join("..." if label is Ellipsis else str(label) for label in labels) + "]"

    arrow = "" if expression.output is None else f"->{term(expression.output)}"
    return ",".join(map(term, expression.inputs)) + arrow


def as_string(expression: str | Subscripts) -> str:
    """An expression with letters for labels. They sort as the labels do, if the result is implicit."""
    if isinstance(expression, str):
        return expression
    inputs, output = expression
    labels: list[Any] = [*dict.fromkeys(label for label in chain(*inputs, output or ()) if label is not ...)]
    alphabet = [*_LETTERS, *(chr(_FIRST_IDEOGRAPH + n) for n in range(len(labels)))]
    letters = dict(zip(sorted(labels) if output is None else labels, alphabet, strict=False)) | {...: "..."}
    terms = ["".join(map(letters.__getitem__, term)) for term in (*inputs, output or ())]
    return ",".join(terms[:-1]) + ("" if output is None else f"->{terms[-1]}")


def parse(expression: str | Subscripts) -> Subscripts:
    return _parse(expression) if isinstance(expression, str) else expression


@lru_cache(maxsize=1024)
def _parse(text: str) -> Subscripts:
    limits.EXPRESSION.check(len(text), "the expression")
    limits.OPERANDS.check(text.count(",") + 1, "the expression")
    inputs, *outputs = text.split("->")
    if len(outputs) > 1:
        raise InvalidValueError("there is more than one '->'")
    return Subscripts(tuple(map(_parse_term, inputs.split(","))), _parse_term(outputs[0]) if outputs else None)


def _parse_term(text: str) -> Term:
    if text.isalpha() and len(text) <= limits.MODES.most:
        return tuple(text)
    tokens = re.findall(r"\.\.\.|\S", text)
    limits.MODES.check(len(tokens), "a term of the expression")
    for token in tokens:
        # opt_einsum's generated labels run through all of Unicode, letters or not.
        if token != "..." and ((token.isascii() and not token.isalpha()) or token in "→…"):
            hint = {
                ".": "an ellipsis is exactly '...'",
                "…": "an ellipsis is exactly '...'",
                ",": "there is only one result",
                **dict.fromkeys("->→", "the arrow is '->'"),
            }.get(token, "labels are letters")
            raise InvalidValueError(f"{token!r} cannot stand in {text.strip()!r}: {hint}")
    return tuple(Ellipsis if token == "..." else token for token in tokens)


def label_axes(inputs: Sequence[Term], shapes: Sequence[tuple[int, ...]]) -> tuple[list[Term], dict[Hashable, int]]:
    """A label for each axis of each operand, `...` included, and each label's extent."""
    if len(inputs) != len(shapes):
        raise InvalidValueError(f"the expression names {len(inputs)} operand(s), but {len(shapes)} were given")
    terms = [_expand(term, shape, n) for n, (term, shape) in enumerate(zip(inputs, shapes, strict=True))]
    return terms, _extents(terms, shapes)


def resolve(
    expression: str | Subscripts,
    shapes: Sequence[tuple[int, ...]],
    *,
    sums: bool = True,
    diagonal: bool = False,
    sums_ellipsis: bool = False,
) -> Equation:
    """Match labels with axes. Without `sums`, an implicit result keeps repeated labels too.

    With `diagonal`, a label may repeat in the result. With `sums_ellipsis`, the result may lack `...`.
    """
    subscripts = parse(expression)
    terms, extents = label_axes(subscripts.inputs, shapes)
    output = _output(subscripts.output, terms, sums, diagonal, sums_ellipsis)
    limits.MODES.check(len(output), "the result")
    limits.ELEMENTS.check(math.prod(extents[label] or 1 for label in output), "the result")
    modes = {label: mode for mode, label in enumerate(extents)}
    return Equation(
        inputs=tuple(tuple(modes[label] for label in term) for term in terms),
        output=tuple(modes[label] for label in output),
        extents=tuple(extents.values()),
        labels=tuple(extents),
    )


def _expand(term: Term, shape: tuple[int, ...], operand: int) -> Term:
    limits.MODES.check(len(shape), f"operand {operand}")
    limits.ELEMENTS.check(math.prod([n for n in shape if type(n) is int and n]), f"operand {operand}")
    named = sum(label is not Ellipsis for label in term)
    if len(term) > named + 1:
        raise InvalidValueError(f"operand {operand} has more than one '...'")
    if len(shape) < named or (len(shape) > named and len(term) == named):
        raise InvalidValueError(f"operand {operand} has shape {shape}, {len(shape)} axes, but {named} label(s)")
    return _fill_ellipsis(term, len(shape) - named)


def _fill_ellipsis(term: Term, rank: int) -> Term:
    axes = [_BroadcastAxis(from_last) for from_last in reversed(range(rank))]
    return tuple(filled for label in term for filled in (axes if label is Ellipsis else [label]))


def _extents(terms: Sequence[Term], shapes: Sequence[tuple[int, ...]]) -> dict[Hashable, int]:
    extents: dict[Hashable, int] = {}
    source: dict[Hashable, int] = {}
    for operand, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        own: dict[Hashable, int] = {}
        for label, extent in zip(term, shape, strict=True):
            if own.setdefault(label, extent) != extent:
                raise InvalidValueError(
                    f"mode {label!r} repeats in operand {operand} with extents {own[label]} and {extent}"
                )
            if extents.get(label, 1) == 1:
                extents[label], source[label] = extent, operand
            elif extent not in (1, extents[label]):
                raise InvalidValueError(
                    f"mode {label!r} has extent {extents[label]} in operand {source[label]} "
                    f"but {extent} in operand {operand}"
                )
    return extents


def _output(explicit: Term | None, terms: Sequence[Term], sums: bool, diagonal: bool, sums_ellipsis: bool) -> Term:
    counts = Counter(label for term in terms for label in term)
    broadcast_rank = sum(isinstance(label, _BroadcastAxis) for label in counts)
    if explicit is None:
        named: list[Any] = [label for label in counts if not isinstance(label, _BroadcastAxis)]
        try:
            explicit = (Ellipsis, *sorted(label for label in named if counts[label] == 1 or not sums))
        except TypeError:
            raise InvalidTypeError("these labels cannot be sorted, so list the result's labels too") from None
        if not sums and sum(counts[label] == 1 for label in _negative(named)) < 2:
            # Repeated labels are kept here, which `split_arguments` could not know when it chose not to warn.
            warn_of_negative_labels([tuple(named)])
    for label, count in Counter(explicit).items():
        if count > 1 and (label is Ellipsis or not diagonal):
            raise InvalidValueError(f"{'...' if label is Ellipsis else label!r} stands {count} times in the result")
        if label is not Ellipsis and label not in counts:
            raise InvalidValueError(f"mode {label!r} of the result is in no operand")
    if broadcast_rank and Ellipsis not in explicit and not sums_ellipsis:
        raise InvalidValueError(f"'...' stands for {broadcast_rank} axes in the operands, so the result needs it too")
    return _fill_ellipsis(explicit, broadcast_rank)


class Explicit(NamedTuple):
    """A call whose results are all written out, and may have labels that no operand has."""

    text: str
    inputs: tuple[Term, ...]
    outputs: tuple[Term, ...]
    operands: tuple[Any, ...]

    def labelled(self, shapes: Sequence[tuple[int, ...]]) -> tuple[list[Term], list[Term], dict[Hashable, int]]:
        """A label for each axis of the operands and of the results, and the extents of the operands' labels."""
        terms, extents = label_axes(self.inputs, shapes)
        broadcast_rank = sum(isinstance(label, _BroadcastAxis) for label in extents)
        outputs = [_fill_ellipsis(output, broadcast_rank) for output in self.outputs]
        for label, count in (pair for term in (*terms, *outputs) for pair in Counter(term).items()):
            if count > 1:
                raise InvalidValueError(f"mode {label!r} stands {count} times in one tensor; take its diagonal first")
        return terms, outputs, extents


@lru_cache(maxsize=1024)
def _parse_explicit(text: str, result_count: int) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
    with concerning(text):
        limits.EXPRESSION.check(len(text), "the expression")
        head, arrow, tail = text.partition("->")
        if not arrow or tail.count(",") + 1 != result_count:
            raise InvalidValueError(f"the expression must name {result_count} result(s) after '->'")
        return _parse(head).inputs, tuple(map(_parse_term, tail.split(",")))


def split_explicit(arguments: tuple[Any, ...], operand_count: int | None = None, result_count: int = 1) -> Explicit:
    """Read `(expr, *operands)`, or the interleaved form with a list of labels for each result at its end."""
    if arguments and isinstance(text := arguments[0], str):
        inputs, outputs = _parse_explicit(text, result_count)
        call = Explicit(text, inputs, outputs, arguments[1:])
    else:
        pairs = arguments[:-result_count]
        if not pairs or len(pairs) % 2:
            raise InvalidValueError(
                f"give an expression and the operands, or each operand with its labels and then those of "
                f"{result_count} result(s)"
            )
        inputs, outputs = tuple(map(read_labels, pairs[1::2])), tuple(map(read_labels, arguments[-result_count:]))
        text = f"{spell(Subscripts(inputs, None))}->{spell(Subscripts(outputs, None))}"
        call = Explicit(text, inputs, outputs, pairs[::2])
    if not call.operands or operand_count not in (None, len(call.operands)):
        with concerning(call.text):
            raise InvalidValueError(f"this takes {operand_count or 'some'} operand(s), not {len(call.operands)}")
    return call
