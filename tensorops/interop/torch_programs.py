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
        needed = sum(need << position for position, need in enumerate(context.needs_input_grad[2:]))
        sources = program._spec.sources
        context.mark_non_differentiable(*[result for n, result in enumerate(results) if not sources[n] & needed])
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        """As in PyTorch, an array that has no effect gets None, which an optimizer treats differently from zeros."""
        arrays, needs, sources = context.saved_tensors, context.needs_input_grad[2:], context.program._spec.sources
        present = {n: gradient for n, gradient in enumerate(gradients) if gradient is not None}
        reached = [n for n in range(len(arrays)) if needs[n] and any(sources[result] >> n & 1 for result in present)]
        given = {n: gradient for n, gradient in present.items() if gradient.numel() and not gradient._is_zerotensor()}
        wanted = tuple(n for n in reached if given and arrays[n].numel())
        found = {n: torch.zeros_like(arrays[n]) for n in reached if n not in wanted}
        if wanted:
            program = context.program._gradient_program(tuple(given), wanted, context.constants)
            results = program._results([*arrays, *given.values()], context.scalars, None, None)
            found |= {n: result.to(arrays[n].device) for n, result in zip(wanted, results, strict=True)}
        return None, None, *map(found.get, range(len(arrays)))
