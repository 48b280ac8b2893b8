"""Finding the C of a call that may add beta * C."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorops.api.lifecycle import Arguments
from tensorops.base.errors import InvalidValueError, concerning
from tensorops.ir.notation import Subscripts, spell
from tensorops.runtime.arrays import is_transformed
from tensorops.runtime.recording import Traceable, is_followed


def with_addend(
    expression: str | Subscripts, operands: Sequence[Any], alpha: Any, beta: Any, c: Any, out: Any
) -> Arguments:
    """The arguments of a call that may add beta * C."""
    is_plain = isinstance(beta, (int, float))  # torch.compile cannot ask a symbolic number for an attribute.
    is_number = is_plain or not (is_transformed(beta) or isinstance(beta, Traceable))
    is_zero = is_number and (is_plain or getattr(beta, "ndim", 0) == 0) and beta == 0
    if is_zero and (c is None or not is_followed(c)):  # A C that autograd follows stays, to get a zero gradient.
        return operands, (alpha,)
    if c is None and out is None:
        with concerning(spell(expression)):
            raise InvalidValueError(f"{f'beta={beta!r}' if is_number else 'beta'} scales C, so pass c= or out=")
    return (*operands, out if c is None else c), (alpha, beta)
