"""`numpy.einsum`'s signature and meaning, on top of `Contraction`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorops.api.contraction import Contraction
from tensorops.api.function_cache import operation_for
from tensorops.api.lifecycle import Operation
from tensorops.api.spec_builder import building_spec, read_dtype
from tensorops.base import dtypes
from tensorops.base.choices import NamedChoice
from tensorops.base.dtypes import DType
from tensorops.base.equation import Equation
from tensorops.base.errors import InvalidTypeError, InvalidValueError, TensorOpsError, concerning
from tensorops.base.layout import Layout, packed_strides
from tensorops.ir.notation import Subscripts, resolve, spell, split_arguments
from tensorops.runtime.arrays import Call, check_items
from tensorops.runtime.recording import Invocation, NeedsGradientError, Recorder, is_intercepted
from tensorops.scalar.formula import Factor, Product
from tensorops.scalar.inference import TypedFormula
from tensorops.scalar.operators import UnaryOperator


class _Order(NamedChoice):
    K = "k"
    C = "c"
    F = "f"
    A = "a"


class _Casting(NamedChoice):
    SAFE = "safe"
    NO = "no"
    EQUIV = "equiv"
    SAME_KIND = "same_kind"
    UNSAFE = "unsafe"


def einsum(*operands: Any, out: Any = None, stream: Any = None, **keywords: Any) -> Any:
    """einsum(subscripts, *operands, out=None, dtype=None, order="K", casting="safe", optimize=False)

    As `numpy.einsum`, on NumPy, CuPy, PyTorch or JAX arrays, with `stream`, `memory_limit` and the options too.
    It always optimises, never returns a view of an input, and gives C or F order for `order="K"`.
    """
    expression, operands = split_arguments(operands)
    if len(operands) == 1 and _is_list_of_tensors(operands[0]):
        operands = tuple(operands[0])
    try:
        if not is_intercepted(operands):
            try:
                operation, call = _prepare(expression, operands, out, keywords)
                return _returned(operation._run(call, stream), out)
            except NeedsGradientError:
                pass
        return Recorder.run(Invocation(TorchEinsum, expression, keywords, operands, (1,), out, stream))
    except TensorOpsError as error:
        error.concerning(spell(expression))
        raise


async def einsum_async(*operands: Any, out: Any = None, stream: Any = None, **keywords: Any) -> Any:
    """`einsum`, returning once the result is complete. See `Contraction.execute_async`."""
    expression, operands = split_arguments(operands)
    with concerning(spell(expression)):
        operation, call = _prepare(expression, operands, out, keywords)
        return _returned(await operation._run_async(call, stream), out)


def _is_list_of_tensors(operand: Any) -> bool:
    """torch.einsum also takes its operands as one list."""
    return isinstance(operand, (list, tuple)) and len(operand) > 0 and hasattr(operand[0], "requires_grad")


def _prepare(
    expression: str | Subscripts, operands: Sequence[Any], out: Any, keywords: dict[str, Any]
) -> tuple[Operation, Call]:
    call = Call(operands, out)
    if keywords.get("dtype") is not None and any(fields[2].kind == "O" for fields in call.layouts):
        dtype, casting = read_dtype(keywords["dtype"]), _Casting.parse(keywords.get("casting", "safe"), "casting")
        call = Call(
            [_from_objects(array, dtype, casting, n) for n, array in enumerate(call.arrays[: len(operands)])], out
        )
    kind = TorchEinsum if call.library.sums_ellipsis else NumPyEinsum
    operation = operation_for(kind, expression, call, len(operands), keywords)
    return operation, operation._accept(call, (1,))


def _returned(result: Any, out: Any) -> Any:
    return result[()] if out is None and type(result) is np.ndarray and not result.ndim else result


def _from_objects(array: Any, dtype: DType, casting: _Casting, position: int) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype.kind != "O":
        return array
    _check_cast(f"operand {position}", array.dtype, dtype, casting)
    check_items(list(array.flat))
    try:
        return array.astype(dtype)
    except (TypeError, ValueError, OverflowError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidValueError
        raise kind(f"operand {position} cannot be converted to {dtype}: {error}") from error


class NumPyEinsum(Contraction):
    """Here `dtype` is the type of the arithmetic, and `casting` rules every conversion."""

    _sums_ellipsis = False

    def __init__(
        self,
        expr: Any,
        /,
        *operands: Layout,
        out: Layout | None = None,
        dtype: Any = None,
        order: Any = "K",
        casting: Any = None,
        optimize: Any = False,
        memory_limit: Any = None,
        **options: Any,
    ) -> None:
        with building_spec(expr, operands) as builder:
            order = _Order.parse("K" if order is None else order, "order")
            rule = _Casting.parse("safe" if casting is None else casting, "casting")
            builder.network(optimize, memory_limit)
            equation = resolve(builder.expression, builder.shapes, sums_ellipsis=self._sums_ellipsis)
            results = [] if out is None else [read_dtype(out.dtype, "the dtype of out")]
            working = dtypes.promote([*builder.dtypes, *results]) if dtype is None else read_dtype(dtype)
            for position, operand in enumerate(operands):
                _check_cast(f"operand {position}", operand.dtype, working, rule)
            if out is not None:
                equation = _broadcast_to(equation, out.shape)
                # When it optimises, NumPy assigns to a 0-d `out` whatever its type, and its tests rely on that.
                if out.shape or casting is not None or optimize is False:
                    _check_cast("the result", working, out.dtype, rule)
            formula = Product(tuple(map(Factor, range(len(operands))))).node
            typed = TypedFormula(formula, UnaryOperator.IDENTITY, working, [*results, working][0])
            Operation.__init__(
                self, builder.typed_spec(equation, typed, out, options, _is_column_major(order, operands))
            )


class TorchEinsum(NumPyEinsum):
    """As PyTorch's and JAX's, it sums over `...` where the result lacks it. To NumPy that is an error."""

    _sums_ellipsis = True


def _check_cast(subject: str, source: DType, target: DType, casting: _Casting) -> None:
    if not dtypes.can_cast(source, target, casting.value):
        raise InvalidTypeError(f"{subject} cannot be cast from {source} to {target} under casting={casting.value!r}")


def _broadcast_to(equation: Equation, shape: tuple[int, ...]) -> Equation:
    """NumPy lets `out` stretch the modes of extent 1."""
    stretched = dict(zip(equation.output, shape, strict=False))
    extents = [stretched.get(mode, 1) if extent == 1 else extent for mode, extent in enumerate(equation.extents)]
    return replace(equation, extents=tuple(extents))


def _is_column_major(order: _Order, operands: Sequence[Layout]) -> bool:
    def all_packed(step: int) -> bool:
        return all(
            extent <= 1 or stride == packed
            for shape, strides, dtype, *_ in operands
            for extent, stride, packed in zip(
                shape, strides, packed_strides(shape, dtype.itemsize, range(len(shape))[::step]), strict=True
            )
        )

    if order in (_Order.C, _Order.F):
        return order is _Order.F
    return all_packed(-1) and (order is _Order.A or not all_packed(1))
