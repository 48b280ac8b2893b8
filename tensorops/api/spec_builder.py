"""Reading a constructor's arguments into an `OperationSpec`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tensorops.api import operator_arguments
from tensorops.api.defaults import current_defaults
from tensorops.api.numbers import numbers_promoted
from tensorops.base import dtypes, limits
from tensorops.base.dtypes import DType
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError, concerning
from tensorops.base.layout import Layout
from tensorops.base.options import Options, parse_memory_limit, parse_options
from tensorops.ir.notation import Subscripts, resolve, spell, split_arguments
from tensorops.paths.optimize import parse_optimize
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.arrays import is_array, layout_of, untracked
from tensorops.scalar.comparisons import with_exact_comparisons
from tensorops.scalar.formula import Formula, Scale, as_product, find_reduce, operand_under
from tensorops.scalar.inference import TypedFormula, infer_types
from tensorops.scalar.operators import BinaryOperator, UnaryOperator
from tensorops.scalar.semirings import UNDISTRIBUTIVE, Algebra, Semiring, under_semiring


@contextmanager
def building_spec(
    expr: Any, operands: Sequence[Any], count: int | None = None, elementwise: Mapping[str, Any] | None = None
) -> Iterator["SpecBuilder"]:
    """Errors raised inside the block name the expression.

    An elementwise operation passes its keywords as `elementwise`, so that Python numbers take the arrays' type.
    """
    expression, operands = split_arguments((expr, *operands))
    with concerning(spell(expression)):
        if count not in (None, len(operands)):
            raise InvalidValueError(f"this operation takes {count} operand(s), not {len(operands)}")
        limits.OPERANDS.check(len(operands), "the operation")
        yield SpecBuilder(expression, operands if elementwise is None else numbers_promoted(operands, elementwise))


class SpecBuilder:
    def __init__(self, expression: str | Subscripts, operands: Sequence[Any]) -> None:
        self.expression, self.arguments = expression, operands
        self.operands = tuple(layout_of(operand, position) for position, operand in enumerate(operands))
        self.shapes = tuple(layout.shape for layout in self.operands)
        self.dtypes = tuple(read_dtype(x.dtype, f"the dtype of operand {n}") for n, x in enumerate(self.operands))
        self.parameters: dict[str, Any] = {}
        self.keywords: dict[str, Any] = {}
        self._true_division = False
        self._semiring: Semiring | Algebra | None = None
        self._network: dict[str, Any] = {}

    def operator(self, name: str, value: object, arity: int = 1) -> Any:
        """Return a row of the operator table, or a trace. A trace gets its types later, in `spec`."""
        return self._noted(name, operator_arguments.read_operator(value, name, arity))

    def binary_operators(self, on_zero: object, **values: object) -> list[Any]:
        """Read the operators. Each `safe_div` among them gives `on_zero` where its divisor is zero."""
        on_zero = untracked(on_zero)
        operators = {name: self.operator(name, value, 2) for name, value in values.items()}
        if on_zero is None:
            return list(operators.values())
        if BinaryOperator.SAFE_DIV not in operators.values():
            raise InvalidValueError(f"on_zero is for 'safe_div', which is not given as {' or '.join(values)}")
        self._true_division, self.keywords["on_zero"] = True, operator_arguments.value_on_zero(on_zero)
        return [
            self._noted(name, operator_arguments.with_value_on_zero(one, self.keywords["on_zero"]))
            for name, one in operators.items()
        ]

    def reduction(self, name: str, value: object) -> Any:
        return self._noted(name, operator_arguments.read_reduction(value, name))

    def semiring(self, value: object) -> None:
        if value is not None:
            self._semiring = self._noted("semiring", operator_arguments.read_semiring(value))

    def _noted(self, name: str, choice: Any) -> Any:
        self.parameters[name] = operator_arguments.spelled(choice)
        self.keywords.setdefault(name, choice)
        return choice

    def term(self, position: int, name: str, operator: object) -> Formula:
        """An operand under its unary operator, times its scalar."""
        return Scale(position, (operand_under(self.operator(name, operator), position),))

    def network(self, optimize: Any, memory_limit: Any, constants: Sequence[int] = ()) -> None:
        self._network = {
            "optimize": parse_optimize(optimize, self.shapes),
            "memory_limit": parse_memory_limit(memory_limit),
            "constants": tuple(constants),
        }

    def spec(
        self,
        formula: Formula,
        out: Any,
        dtype: Any,
        options: Mapping[str, Any],
        op_c: Any = UnaryOperator.IDENTITY,
        converts: bool = False,
    ) -> OperationSpec:
        """`op_c` is the operator on the addend. With `converts`, the result may be stored in any type."""
        out = read_out(out)
        equation = resolve(self.expression, self.shapes, sums=find_reduce(formula) is not None)
        requested = (
            read_dtype(dtype) if dtype is not None else read_dtype(out.dtype, "the dtype of out") if out else None
        )
        self.keywords["dtype"] = None if dtype is None else requested
        if self._semiring and (product := as_product(formula)):
            typed = under_semiring(self._semiring, product, equation, self.dtypes, requested)
            if self._semiring in UNDISTRIBUTIVE:
                self._network["optimize"] = None
        else:
            # With `on_zero`, `safe_div` has become a trace, which does not turn integer operands into floats.
            operands = BinaryOperator.SAFE_DIV.signature(self.dtypes).arguments if self._true_division else self.dtypes
            typed = infer_types(formula, op_c, equation, operands, requested, converts)
            typed = with_exact_comparisons(formula, typed, equation, self.dtypes)
        return self.typed_spec(equation, typed, out, options)

    def typed_spec(
        self,
        equation: Equation,
        typed: TypedFormula,
        out: Layout | None,
        options: Mapping[str, Any],
        column_major: bool = False,
    ) -> OperationSpec:
        expression, settled = spell(self.expression), settled_options(options)
        return OperationSpec(
            expression,
            (self.expression, self.keywords),
            self.parameters,
            equation,
            typed,
            settled,
            self.operands,
            out,
            column_major,
            **self._network,
        )


def settled_options(options: Mapping[str, Any]) -> Options:
    return Options(**dict(current_defaults()) | parse_options(options))


def read_dtype(value: Any, subject: str = "dtype") -> DType:
    return dtypes.native(dtypes.parse_dtype(value, subject))


def read_out(out: Any) -> Layout | None:
    if out is not None and not isinstance(out, Layout) and not is_array(out):
        raise InvalidTypeError(f"out must be an array or a TensorSpec, not {type(out).__name__}")
    return None if out is None else layout_of(out, -1)
