"""Four of the five operations; `Contraction` has its own module.

Each states its formula and the arguments of `execute`; the lifecycle does the rest. Every constructor also
takes `out=` (an array or spec), `dtype=` and the options, and NumPy's interleaved form
in place of `expr, *operands`. `out` may overlap any input.
An operator is a name, or a function to trace.
"""

from collections.abc import Sequence
from typing import Any

from tensorops.api.lifecycle import Arguments, Operation
from tensorops.api.numbers import numbers_as_stated
from tensorops.api.spec_builder import building_spec
from tensorops.base.choices import NamedChoice
from tensorops.base.errors import InvalidValueError, concerning
from tensorops.ir.notation import Subscripts, spell
from tensorops.runtime.arrays import untracked
from tensorops.runtime.recording import is_followed
from tensorops.scalar.formula import Apply, Factor, Product


class Nest(NamedChoice):
    LEFT = "left"
    RIGHT = "right"


class Permutation(Operation):
    """D = alpha * op_a(A), with the modes in the result's order, converted to any type."""

    _scalar_names = ("alpha",)

    def __init__(self, expr: Any, /, *operands: Any, op_a: Any = "identity", **options: Any) -> None:
        with building_spec(expr, operands, count=1) as builder:
            builder.converts = True
            super().__init__(builder.spec(builder.term(0, "op_a", op_a), **options))

    def execute(self, a: Any, alpha: Any = 1, *, out: Any = None, stream: Any = None) -> Any:
        return self._execute(self._arguments(a, alpha, out=out), out, stream)

    def _arguments(self, a: Any, alpha: Any = 1, *, out: Any) -> Arguments:
        return (a,), (alpha,)


class Reduction(Operation):
    """D = alpha * (op over the dropped modes of op_a(A)) + beta * op_c(C)."""

    _scalar_names = ("alpha", "beta")

    def __init__(
        self,
        expr: Any,
        /,
        *operands: Any,
        op: Any = "add",
        op_a: Any = "identity",
        op_c: Any = "identity",
        **options: Any,
    ) -> None:
        with building_spec(expr, operands, count=1) as builder:
            product = Product((Factor(0, builder.operator("op_a", op_a)),), builder.reduction("op", op))
            builder.addend_operator = builder.operator("op_c", op_c)
            super().__init__(builder.spec(product.node, **options))

    def execute(
        self, a: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, *, out: Any = None, stream: Any = None
    ) -> Any:
        """With `beta` and no `c`, C is `out`. With beta = 0, C is not read."""
        return self._execute(self._arguments(a, alpha, beta, c, out=out), out, stream)

    def _arguments(self, a: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, *, out: Any) -> Arguments:
        return with_addend(self._spec.expression, (a,), alpha, beta, c, out)


class ElementwiseBinary(Operation):
    """D = op_ac(alpha * op_a(A), gamma * op_c(C)). An operand may omit modes of the result."""

    _scalar_names = ("alpha", "gamma")

    def __init__(
        self,
        expr: Any,
        /,
        *operands: Any,
        op_ac: Any = "add",
        op_a: Any = "identity",
        op_c: Any = "identity",
        on_zero: Any = None,
        **options: Any,
    ) -> None:
        with building_spec(expr, operands, count=2, elementwise=options | {"op_a": op_a, "op_c": op_c}) as builder:
            terms = builder.term(0, "op_a", op_a), builder.term(1, "op_c", op_c)
            (joining,) = builder.binary_operators(untracked(on_zero), op_ac=op_ac)
            super().__init__(builder.spec(Apply(joining, terms), **options))

    def execute(self, a: Any, c: Any, alpha: Any = 1, gamma: Any = 1, *, out: Any = None, stream: Any = None) -> Any:
        return self._execute(self._arguments(a, c, alpha, gamma, out=out), out, stream)

    def _arguments(self, a: Any, c: Any, alpha: Any = 1, gamma: Any = 1, *, out: Any) -> Arguments:
        return numbers_as_stated((a, c), self._spec), (alpha, gamma)


class ElementwiseTrinary(Operation):
    """D = op_abc(op_ab(a, b), c), or with `nest="right"` op_abc(a, op_ab(b, c)).

    Here a = alpha * op_a(A), b = beta * op_b(B) and c = gamma * op_c(C). An operand may omit modes of the result.
    """

    _scalar_names = ("alpha", "beta", "gamma")

    def __init__(
        self,
        expr: Any,
        /,
        *operands: Any,
        op_ab: Any = "add",
        op_abc: Any = "add",
        op_a: Any = "identity",
        op_b: Any = "identity",
        op_c: Any = "identity",
        nest: str = "left",
        on_zero: Any = None,
        **options: Any,
    ) -> None:
        keywords = options | {"op_a": op_a, "op_b": op_b, "op_c": op_c}
        with building_spec(expr, operands, count=3, elementwise=keywords) as builder:
            a, b, c = builder.term(0, "op_a", op_a), builder.term(1, "op_b", op_b), builder.term(2, "op_c", op_c)
            inner, outer = builder.binary_operators(untracked(on_zero), op_ab=op_ab, op_abc=op_abc)
            left = builder.choose(Nest, "nest", nest) is Nest.LEFT
            formula = Apply(outer, (Apply(inner, (a, b)), c) if left else (a, Apply(inner, (b, c))))
            super().__init__(builder.spec(formula, **options))

    def execute(
        self,
        a: Any,
        b: Any,
        c: Any,
        alpha: Any = 1,
        beta: Any = 1,
        gamma: Any = 1,
        *,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        return self._execute(self._arguments(a, b, c, alpha, beta, gamma, out=out), out, stream)

    def _arguments(
        self, a: Any, b: Any, c: Any, alpha: Any = 1, beta: Any = 1, gamma: Any = 1, *, out: Any
    ) -> Arguments:
        return numbers_as_stated((a, b, c), self._spec), (alpha, beta, gamma)


def with_addend(
    expression: str | Subscripts, operands: Sequence[Any], alpha: Any, beta: Any, c: Any, out: Any
) -> Arguments:
    """The arguments of a call that may add beta * C."""
    is_zero = getattr(beta, "ndim", 0) == 0 and (beta if type(beta) is int else untracked(beta)) == 0
    if is_zero and (c is None or not is_followed(c)):  # Autograd is owed a gradient of zeros.
        return operands, (alpha,)
    if c is None and out is None:
        with concerning(spell(expression)):
            raise InvalidValueError(f"beta={beta!r} scales C, so pass c= or out=")
    return (*operands, out if c is None else c), (alpha, beta)
