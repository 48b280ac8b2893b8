"""A program as one node of PyTorch's autograd graph. Its backward pass is a program too, with gradients in turn."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorops.api.flat_program import FlatProgram
from tensorops.base.errors import InvalidTypeError
from tensorops.interop.torch_autograd import check_recordable


def run(
    program: FlatProgram, arrays: Sequence[Any], scalars: Sequence[Any], outs: Sequence[Any] | None, stream: Any
) -> Sequence[torch.Tensor]:
    check_recordable(outs, stream)
    if not all(isinstance(array, torch.Tensor) for array in arrays):
        raise InvalidTypeError("a tensor requires a gradient, so all the arrays must be PyTorch's")
    return _ProgramNode.apply(program, scalars, *arrays)


class _ProgramNode(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, program: FlatProgram, scalars: Sequence[Any], *arrays: torch.Tensor) -> Any:
        results = program._results(arrays, scalars, None, None)
        context.program, context.scalars, context.constants = program, scalars, program._plans.constants
        context.save_for_backward(*arrays)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        arrays, needs = context.saved_tensors, context.needs_input_grad[2:]
        given = {n: x for n, x in enumerate(gradients) if x is not None and x.numel() and not x._is_zerotensor()}
        wanted = tuple(n for n, array in enumerate(arrays) if needs[n] and array.numel())
        found: dict[int, torch.Tensor] = {}
        if given and wanted:
            program = context.program._gradient_program(tuple(given), wanted, context.constants)
            results = program._results([*arrays, *given.values()], context.scalars, None, None)
            found = {n: result.to(arrays[n].device) for n, result in zip(wanted, results, strict=True)}
        return (
            None,
            None,
            *(found[n] if n in found else torch.zeros_like(x) if needs[n] else None for n, x in enumerate(arrays)),
        )
