"""Reading a constructor's arguments into a `Statement`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tensorops.network.paths import parse_optimize
from tensorops.operations.defaults import current_defaults
from tensorops.operations.statement import Statement
from tensorops.problem import dtypes
from tensorops.problem.choices import Choice
from tensorops.problem.dtypes import DType
from tensorops.problem.errors import InvalidTypeError, InvalidValueError, concerning
from tensorops.problem.formula import Factor, Node, Scale, find_reduce
from tensorops.problem.layout import Layout
from tensorops.problem.notation import Subscripts, resolve, spell, split_arguments
from tensorops.problem.operators import UnaryOperator
from tensorops.problem.options import Options, parse_memory_limit, parse_options
from tensorops.problem.task import Task, infer_dtypes
from tensorops.runtime.arrays import layout_of, library_of

Chosen = TypeVar("Chosen", bound=Choice)


@contextmanager
def drafting(expr: Any, operands: Sequence[Any], count: int | None = None) -> Iterator["Draft"]:
    """Errors raised inside the block name the expression."""
    expression, operands = split_arguments((expr, *operands))
    with concerning(spell(expression)):
        if count not in (None, len(operands)):
            raise InvalidValueError(f"this operation takes {count} operand(s), not {len(operands)}")
        yield Draft(expression, operands)


class Draft:
    def __init__(self, expression: str | Subscripts, operands: Sequence[Any]) -> None:
        self.expression, self.arguments = expression, operands
        self.operands = tuple(layout_of(operand, position) for position, operand in enumerate(operands))
        self.shapes = tuple(layout.shape for layout in self.operands)
        self.dtypes = tuple(read_dtype(x.dtype, f"the dtype of operand {n}") for n, x in enumerate(self.operands))
        self.parameters: dict[str, Any] = {}
        self.addend_operator = UnaryOperator.IDENTITY
        self._network: dict[str, Any] = {}

    def choose(self, choices: type[Chosen], name: str, value: object) -> Chosen:
        self.parameters[name] = chosen = choices.parse(value, name)
        return chosen

    def term(self, position: int, name: str, operator: object) -> Node:
        """An operand under its unary operator, times its scalar."""
        return Scale(position, (Factor(position, self.choose(UnaryOperator, name, operator)).node,))

    def network(self, optimize: Any, memory_limit: Any, constants: Sequence[int] = ()) -> None:
        self._network = {
            "optimize": parse_optimize(optimize, self.shapes),
            "memory_limit": parse_memory_limit(memory_limit),
            "constants": tuple(constants),
        }

    def state(self, formula: Node, /, *, out: Any = None, dtype: Any = None, **options: Any) -> Statement:
        out = _read_out(out)
        equation = resolve(self.expression, self.shapes, sums=find_reduce(formula) is not None)
        requested = (
            read_dtype(dtype) if dtype is not None else read_dtype(out.dtype, "the dtype of out") if out else None
        )
        types = infer_dtypes(formula, self.addend_operator, self.dtypes, requested)
        return self.state_task(
            Task(equation, self.shapes, self.dtypes, formula, self.addend_operator, *types), out, options
        )

    def state_task(
        self, task: Task, out: Layout | None, options: Mapping[str, Any], column_major: bool = False
    ) -> Statement:
        settled = Options(**dict(current_defaults()) | parse_options(options))
        expression = spell(self.expression)
        return Statement(expression, self.parameters, task, settled, self.operands, out, column_major, **self._network)


def read_dtype(value: Any, subject: str = "dtype") -> DType:
    return dtypes.native(dtypes.parse_dtype(value, subject))


def _read_out(out: Any) -> Layout | None:
    if out is not None and not isinstance(out, Layout) and library_of(out) is None:
        raise InvalidTypeError(f"out must be an array or a TensorSpec, not {type(out).__name__}")
    return None if out is None else layout_of(out, -1)
