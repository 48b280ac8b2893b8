"""An eager contraction as one node of PyTorch's autograd graph, without the cost of the operator's dispatch."""

from collections.abc import Sequence
from typing import Any

import torch

from tensorops.api.generic_operation import GenericOperation
from tensorops.interop.torch_gradients import Backward, GenericBackward
from tensorops.runtime.recording import Invocation
from tensorops.transforms.invocations import prepare


def run(invocation: Invocation) -> Any:
    """Raises NeedsFrameworkError for a call that only the operator can record."""
    return _EagerContractNode.apply(invocation, *invocation.inputs)


def backward_of(operation: Any) -> Backward:
    """Return the operation's `Backward`. Each node holds it too, since a backward pass may come after `close`."""
    if isinstance(operation, GenericOperation):
        return GenericBackward(operation, backward_of)
    backward: Backward = operation._backward or operation._activity.call(_add_backward, operation)
    return backward


def _add_backward(operation: Any) -> Backward:
    operation._backward = backward = Backward(operation)
    return backward


class _EagerContractNode(torch.autograd.Function):  # type: ignore[misc]
    """The autograd node of an eager contraction."""

    # `setup_context`, which torch.func needs, is not defined: it would make every call inspect a signature.
    @staticmethod
    def forward(context: Any, invocation: Invocation, *inputs: torch.Tensor) -> Any:
        operation, call = prepare(invocation)
        context.backward_pass, context.scalars = backward_of(operation), call.scalars
        reads = inputs_read(context.needs_input_grad[1:], invocation.operand_count)
        context.save_for_backward(
            *[x if read else x.new_empty(()).expand(x.shape) for x, read in zip(inputs, reads, strict=True)]
        )
        return operation._run(call, None)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        wanted = context.needs_input_grad[1:]
        gradient = with_memory(gradient)
        return None, *context.backward_pass.gradients(context.saved_tensors, context.scalars, gradient, wanted)


def with_memory(gradient: torch.Tensor) -> torch.Tensor:
    """Autograd's lazy zeros have no memory to read."""
    if gradient._is_zerotensor():
        return gradient + torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient


def inputs_read(wanted: Sequence[bool], operand_count: int) -> list[bool]:
    """Which inputs the backward pass reads. The others are not saved, so they may change or be freed.

    An operand is read only for the gradients of the other operands, and C is never read.
    """
    total = sum(wanted[:operand_count])
    return [position < operand_count and total > own for position, own in enumerate(wanted)]
