"""Contractions that PyTorch must see: cast for autocast, and then recorded for the compiler or for autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorops.interop import torch_autograd, versions
from tensorops.ir.notation import Subscripts
from tensorops.runtime.recording import Invocation

_READS_AUTOCAST = not versions.is_older(torch.__version__, versions.TORCH_AUTOCAST)


def run(invocation: Invocation) -> Any:
    if torch._C._is_any_autocast_enabled() and _leaves_dtype_open(invocation):
        if not _READS_AUTOCAST:
            versions.require_version("torch", torch.__version__, versions.TORCH_AUTOCAST, "autocast")
        invocation.inputs = _autocast(invocation.inputs, _contracts(invocation.expression, invocation.inputs))
    if torch.compiler.is_compiling():
        # Imported late, as it loads the compiler, which takes a second or two.
        from tensorops.interop import torch_operator

        return torch_operator.trace(invocation)
    return torch_autograd.run(invocation)


def _leaves_dtype_open(invocation: Invocation) -> bool:
    """Whether autocast applies: as in PyTorch, only to products whose dtype the caller has not fixed."""
    keywords = invocation.keywords
    is_product = invocation.operand_count > 1 and keywords.get("semiring") is None
    is_function = isinstance(invocation.source, type)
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
