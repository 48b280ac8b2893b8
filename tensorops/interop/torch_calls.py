"""Eager calls that PyTorch must see: cast for autocast, and then recorded for autograd or as the operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.forking import import_module
from tensorops.interop import torch_autograd, versions
from tensorops.interop.pytorch import CANNOT_FOLLOW
from tensorops.ir.notation import Subscripts
from tensorops.runtime.arrays import is_transformed
from tensorops.runtime.recording import FrameworkHooks, Invocation, NeedsFrameworkError
from tensorops.transforms import invocations

NUMBERS = int, float, complex, torch.SymInt, torch.SymFloat
_READS_AUTOCAST = not versions.is_older(torch.__version__, versions.TORCH_AUTOCAST)
_HAS_OPERATOR = not versions.is_older(torch.__version__, versions.TORCH_OPERATOR)


def run(invocation: Invocation) -> Any:
    if torch.compiler.is_dynamo_compiling():  # After a graph break, the compiler may start again here.
        return FrameworkHooks.traced_call(invocation)
    apply_autocast(invocation)
    return run_eagerly(invocation)


def apply_autocast(invocation: Invocation) -> None:
    """torch.compile traces this."""
    if torch._C._is_any_autocast_enabled() and _leaves_dtype_open(invocation):
        if not _READS_AUTOCAST:
            versions.require_version("torch", torch.__version__, versions.TORCH_AUTOCAST, "autocast")
        invocation.inputs = _autocast(invocation.inputs, _contracts(invocation.expression, invocation.inputs))


def run_eagerly(invocation: Invocation) -> Any:
    """Take the quickest way that PyTorch can follow. The operator is the slowest, and serves every transformation."""
    if invocation.out is not None or invocation.stream is not None:
        return _run_unseen(invocation)
    is_watched = _HAS_OPERATOR and torch._C._len_torch_dispatch_stack() > 0
    if not (is_watched or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()):
        try:
            if not (torch.is_grad_enabled() and any(map(_requires_grad, invocation.inputs))):
                return invocations.execute(invocation)
            if invocation.source._is_contraction and not any(map(is_transformed, invocation.scalars)):
                is_plain = all(isinstance(x, torch.Tensor) for x in invocation.inputs)
                return torch_autograd.run(invocation if is_plain else _with_tensors(invocation))
        except NeedsFrameworkError:
            pass
    values = invocations.split_values(_with_tensors(invocation), torch.Tensor, NUMBERS)
    name = invocations.name_of_source(invocation.source)
    keywords = invocation.keywords if torch.compiler.is_compiling() else invocations.with_defaults(invocation)
    if values and (text := invocations.write_source(name, invocation.expression, keywords, values[0])):
        return import_module("tensorops.interop.torch_operator").call(invocation, text, *values[1:])
    return _run_unseen(invocation)


def _run_unseen(invocation: Invocation) -> Any:
    try:
        return invocations.execute(invocation)
    except NeedsFrameworkError as error:
        cause = str(error.args[0]).partition(f", {CANNOT_FOLLOW}")[0]
    if invocation.out is not None:
        raise InvalidValueError(f"{cause}, which PyTorch cannot follow through out=; use the result, and c= for C")
    if invocation.stream is not None:
        raise InvalidValueError(
            f"{cause}, which PyTorch cannot follow through stream=; use `with torch.cuda.stream(...)`"
        )
    raise InvalidTypeError(f"{cause}, so all the arrays must be PyTorch's, and order= must be 'C' or 'K'")


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _with_tensors(invocation: Invocation) -> Invocation:
    tensors = [x for x in (*invocation.inputs, *invocation.scalars) if isinstance(x, torch.Tensor)]
    device = tensors[0].device
    return invocations.with_literals_as_arrays(
        invocation, lambda array: torch.from_numpy(array).to(device), (torch.SymInt, torch.SymFloat)
    )


def _leaves_dtype_open(invocation: Invocation) -> bool:
    """Whether autocast applies: as in PyTorch, only to products whose dtype the caller has not fixed."""
    keywords = invocation.keywords
    is_product = invocation.operand_count > 1 and keywords.get("semiring") is None
    is_function = invocation.is_function and invocation.source._is_contraction
    return is_product and is_function and invocation.out is None and keywords.get("dtype") is None


def _contracts(expression: str | Subscripts, operands: Sequence[Any]) -> bool:
    """Whether a mode that two operands share is summed. This avoids our parser, which torch.compile cannot trace."""
    terms: Sequence[Sequence[Any]]
    kept: Sequence[Any]
    if isinstance(expression, str):
        inputs, arrow, output = expression.replace(" ", "").replace("...", ".").partition("->")
        terms, kept = inputs.split(","), tuple(output if arrow else ".")
    else:
        terms, kept = expression.inputs, (...,) if expression.output is None else expression.output
    labels = [
        label
        for term, x in zip(terms, operands, strict=False)
        for label in dict.fromkeys(term)
        if label not in kept and (label not in (".", ...) or getattr(x, "ndim", 0) >= len(term))
    ]
    return len(labels) > len(dict.fromkeys(labels))


def _autocast(inputs: Sequence[Any], contracts: bool) -> list[Any]:
    """Cast the inputs for autocast. As in torch.einsum, products that sum nothing are cast only on a GPU."""

    def is_eligible(x: Any) -> bool:
        is_single_or_half = isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64
        return is_single_or_half and (contracts or x.is_cuda) and torch.is_autocast_enabled(x.device.type)

    return [x.to(torch.get_autocast_dtype(x.device.type)) if is_eligible(x) else x for x in inputs]
