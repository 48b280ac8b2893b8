"""`Map`: a Python function of the operands' elements, traced and run as one step."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorops.api.function_cache import operation_for
from tensorops.api.lifecycle import Arguments, Operation
from tensorops.api.map_form import MapForm, Relayout, Role, ScalarOperand, role_of
from tensorops.api.operator_arguments import read_function, read_reduction
from tensorops.api.spec_builder import read_dtype, read_out
from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError, TensorOpsError, concerning
from tensorops.base.layout import HOST, Layout
from tensorops.ir.notation import Subscripts, spell, split_arguments
from tensorops.runtime.arrays import NUMPY, Call, allocate, gpu_library
from tensorops.scalar.tracing import Trace


def _arrays(operands: Sequence[Any], roles: Sequence[Role]) -> list[Any]:
    return [operand for operand, role in zip(operands, roles, strict=True) if role is None]


def _split(arguments: tuple[Any, ...]) -> tuple[str | Subscripts, Any, tuple[Any, ...]]:
    """The expression, the function and the operands. In the interleaved form the function comes first."""
    if len(arguments) < 3:
        raise InvalidValueError("give an expression, a function and at least one operand")
    if callable(arguments[0]):
        expression, operands = split_arguments(arguments[1:])
        return expression, arguments[0], operands
    if not isinstance(arguments[0], str | bytes | Subscripts):
        raise InvalidTypeError(f"a map starts with an expression or a function, not {type(arguments[0]).__name__}")
    return split_arguments(arguments[:1])[0], arguments[1], arguments[2:]


class Map(Operation):
    """D = fn(*operands), reduced over the dropped modes by `reduce`, as `Map(expr, fn, *operands)`.

    `fn` is traced here, once, with the values that it captures now. An operand is an array, a scalar or a
    `Coordinate`. `out` may be an operand, and a label that repeats in the result writes only a diagonal of `out`.
    """

    _scalar_names = ()

    def __init__(self, *arguments: Any, reduce: Any = None, out: Any = None, dtype: Any = None, **options: Any) -> None:
        expression, function, operands = _split(arguments)
        with concerning(spell(expression)):
            trace, target = read_function(function, "fn", len(operands)), read_out(out)
            how = None if reduce is None else read_reduction(reduce, "reduce")
            requested = None if target is None else read_dtype(target.dtype, "the dtype of out")
            requested = requested if dtype is None else read_dtype(dtype)
            self._roles = tuple(role_of(operand) for operand in operands)
            self._form = form = MapForm(expression, operands, self._roles, trace, how, requested)
            super().__init__(form.spec(target, options))

    def execute(self, *operands: Any, out: Any = None, stream: Any = None) -> Any:
        """Takes the constructor's operands again. Scalars may have other values, which compiles nothing."""
        try:
            arguments = self._arguments(*operands, out=out)
        except TensorOpsError as error:
            error.concerning(self._expression)
            raise
        return self._execute(arguments, out, stream)

    def _arguments(self, *operands: Any, out: Any) -> Arguments:
        if len(operands) != len(self._roles):
            raise InvalidValueError(f"the operation takes {len(self._roles)} operand(s), not {len(operands)}")
        for position, (operand, role) in enumerate(zip(operands, self._roles, strict=True)):
            if not _can_play(operand, role):
                given, needed = _described(role_of(operand)), _described(role)
                raise InvalidTypeError(f"operand {position} is {given}, but the operation is for {needed}")
        return _arrays(operands, self._roles), self._form.words(operands)

    def _accept(self, call: Call, scalars: tuple[Any, ...]) -> Call:
        form = self._form
        if form.writes_diagonal and not call.has_result:
            raise InvalidValueError("a label repeats in the result, so pass out=, whose diagonal is then written")
        if None not in self._roles:  # The result stands in as the one input.
            call = call if call.has_result else Call([], self._new_result())
            call.arrays, call.layouts, call.pointers = 2 * call.arrays, 2 * call.layouts, 2 * call.pointers
        if form.writes_diagonal:
            call.layouts = tuple(form.on_diagonals([Layout(*fields) for fields in call.layouts]))
        call.scalars, call.result_layout = scalars, self._spec.result
        return call

    def _new_result(self) -> Any:
        self._check_fits(self._spec.result)
        with self._device.active():
            return allocate(NUMPY if self._device.name == HOST else gpu_library(), self._spec.result, "result")[0]


def _can_play(operand: Any, role: Role) -> bool:
    own = role_of(operand)
    if isinstance(role, ScalarOperand) and isinstance(own, ScalarOperand):
        return dtypes.keeps_kind(own.dtype, role.dtype)
    return own == role or (role is None and isinstance(own, ScalarOperand))


def _described(role: Role) -> str:
    if isinstance(role, ScalarOperand):
        return f"a scalar of {role.dtype}"
    return "an array" if role is None else repr(role)


class _CachedMap(Map):
    """Built by the cache, which passes the arrays apart from the rest."""

    def __init__(self, expr: Any, /, *layouts: Layout, fn: Trace, roles: Sequence[Role], **keywords: Any) -> None:
        arrays = iter(layouts)
        super().__init__(expr, fn, *(next(arrays) if role is None else role for role in roles), **keywords)


def map(*arguments: Any, out: Any = None, stream: Any = None, **keywords: Any) -> Any:
    """fn(*operands), reduced by `reduce=`, as `map(expr, fn, *operands)`. See `Map`.

    `fn` is called once in each call, so it always computes with the values that it captures at the time.
    """
    expression, function, operands = _split(arguments)
    try:
        return run_map(expression, function, operands, out, stream, keywords)
    except TensorOpsError as error:
        error.concerning(spell(expression))
        raise


def run_map(
    expression: str | Subscripts,
    function: Any,
    operands: Sequence[Any],
    out: Any,
    stream: Any,
    keywords: Mapping[str, Any],
    relayout: Relayout | None = None,
) -> Any:
    if "fn" in keywords or "roles" in keywords:
        raise InvalidTypeError("the function and the operands are given by position")
    roles = tuple(role_of(operand) for operand in operands)
    call, count = Call(_arrays(operands, roles), out), roles.count(None)
    if relayout:
        layouts = [Layout(*fields) for fields in call.layouts]
        call.layouts = tuple((relayout.inputs if n < count else relayout.out)(one) for n, one in enumerate(layouts))
    keywords = {**keywords, "fn": read_function(function, "fn", len(operands)), "roles": roles}
    operation: Any = operation_for(_CachedMap, expression, call, count, keywords)
    return operation._run(operation._accept(call, operation._form.words(operands)), stream)
