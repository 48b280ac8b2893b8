"""Each operation as one call, taking its constructor's and `execute`'s arguments together.

Plans are kept in a bounded cache, and `autotune` defaults to "incremental".
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorops.api.classes import (
    ElementwiseBinary,
    ElementwiseTrinary,
    Permutation,
    Reduction,
    with_addend,
)
from tensorops.api.contraction import Contraction
from tensorops.api.function_cache import operation_for
from tensorops.api.lifecycle import Operation
from tensorops.api.numbers import numbers_promoted
from tensorops.base.errors import TensorOpsError, concerning
from tensorops.ir.notation import spell, split_arguments
from tensorops.runtime.arrays import Call
from tensorops.runtime.recording import Invocation, NeedsGradientError, Recorder, is_intercepted


def contract(
    *operands: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, out: Any = None, stream: Any = None, **keywords: Any
) -> Any:
    """alpha * (sum of the product of the operands) + beta * C, as `contract(expr, *operands)`. See `Contraction`."""
    if keywords and ("executor" in keywords or "progress" in keywords):
        spreading = {"executor": keywords.pop("executor", None), "progress": keywords.pop("progress", False)}
        if spreading["executor"] is not None or spreading["progress"] is not False:
            expression, arrays = split_arguments(operands)
            with concerning(spell(expression)):
                call = Call(with_addend(expression, arrays, alpha, beta, c, out)[0], out)
                operation: Any = operation_for(Contraction, expression, call, len(arrays), keywords)
            return operation.execute(*arrays, alpha=alpha, beta=beta, c=c, out=out, stream=stream, **spreading)
    return _run(Contraction, operands, (alpha, beta), out, stream, keywords, c)


async def contract_async(
    *operands: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, out: Any = None, stream: Any = None, **keywords: Any
) -> Any:
    """`contract`, returning once the result is complete. See `Contraction.execute_async`."""
    expression, operands = split_arguments(operands)
    with concerning(spell(expression)):
        inputs, scalars = with_addend(expression, operands, alpha, beta, c, out)
        call = Call(inputs, out)
        operation = operation_for(Contraction, expression, call, len(operands), keywords)
        return await operation._run_async(operation._accept(call, scalars), stream)


def permute(*operands: Any, alpha: Any = 1, out: Any = None, stream: Any = None, **keywords: Any) -> Any:
    """alpha * op_a(A), as `permute(expr, a)`. See `Permutation`."""
    return _run(Permutation, operands, (alpha,), out, stream, keywords)


def reduce(
    *operands: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, out: Any = None, stream: Any = None, **keywords: Any
) -> Any:
    """alpha * (op over the dropped modes of op_a(A)) + beta * op_c(C), as `reduce(expr, a)`. See `Reduction`."""
    return _run(Reduction, operands, (alpha, beta), out, stream, keywords, c)


def elementwise_binary(
    *operands: Any, alpha: Any = 1, gamma: Any = 1, out: Any = None, stream: Any = None, **keywords: Any
) -> Any:
    """op_ac(alpha * op_a(A), gamma * op_c(C)), as `elementwise_binary(expr, a, c)`. See `ElementwiseBinary`."""
    return _run(ElementwiseBinary, operands, (alpha, gamma), out, stream, keywords)


def elementwise_trinary(
    *operands: Any, alpha: Any = 1, beta: Any = 1, gamma: Any = 1, out: Any = None, stream: Any = None, **keywords: Any
) -> Any:
    """op_abc(op_ab(alpha * a, beta * b), gamma * c), as `elementwise_trinary(expr, a, b, c)`.

    See `ElementwiseTrinary`.
    """
    return _run(ElementwiseTrinary, operands, (alpha, beta, gamma), out, stream, keywords)


def _run(
    kind: type[Operation],
    arguments: tuple[Any, ...],
    scalars: tuple[Any, ...],
    out: Any,
    stream: Any,
    keywords: Mapping[str, Any],
    c: Any = None,
) -> Any:
    expression, operands = split_arguments(arguments)
    inputs: Sequence[Any] = operands
    if kind in (Contraction, Reduction):
        inputs, scalars = with_addend(expression, operands, scalars[0], scalars[1], c, out)
    try:
        if kind is ElementwiseBinary or kind is ElementwiseTrinary:
            inputs = numbers_promoted(operands, {**keywords, "out": out})
        if not (kind is Contraction and is_intercepted(inputs)):
            try:
                call = Call(inputs, out)
                operation = operation_for(kind, expression, call, len(operands), keywords)
                return operation._run(operation._accept(call, scalars), stream)
            except NeedsGradientError:
                if kind is not Contraction:
                    raise
        return Recorder.run(Invocation(kind, expression, keywords, inputs, scalars, out, stream))
    except TensorOpsError as error:
        error.concerning(spell(expression))
        raise
