"""A contraction as one node of PyTorch's autograd graph. The forward pass runs the usual plan."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorops.api.function_cache import operation_for
from tensorops.api.generic_operation import GenericOperation
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.interop.torch_gradients import Backward, GenericBackward
from tensorops.runtime.arrays import Call, as_operand, library_of, untracked
from tensorops.runtime.recording import Invocation


def run(invocation: Invocation) -> Any:
    if not (torch.is_grad_enabled() and any(map(_requires_grad, (*invocation.inputs, invocation.out)))):
        return execute(invocation)
    check_recordable(invocation.out, invocation.stream)
    for scalar in invocation.scalars:  # Check now, as autograd is off inside the node.
        untracked(scalar)
    if not all(map(library_of, invocation.inputs)):
        invocation.inputs = _with_literals_as_tensors(invocation.inputs)
    return _EagerContractNode.apply(invocation, *invocation.inputs)


def check_recordable(out: Any, stream: Any) -> None:
    """Refuse what autograd cannot follow."""
    if out is not None:
        raise InvalidValueError("a tensor requires a gradient, which out= cannot carry; use the result, and c= for C")
    if stream is not None:
        raise InvalidValueError(
            "a tensor requires a gradient, and autograd follows only the current stream; "
            "use `with torch.cuda.stream(...)` in place of stream="
        )
    refuse_function_transforms()


def refuse_function_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise InvalidTypeError("torch.func's transforms cannot pass through tensorops; use torch.autograd")


def prepare(invocation: Invocation) -> tuple[Any, Call]:
    """Return the operation for `invocation`, and its checked call."""
    operation, call = invocation.source, Call(invocation.inputs, invocation.out)
    if isinstance(operation, type):
        operation = operation_for(operation, invocation.expression, call, invocation.operand_count, invocation.keywords)
    return operation, operation._accept(call, invocation.scalars)


def execute(invocation: Invocation) -> Any:
    """Run the call without recording it for autograd."""
    operation, call = prepare(invocation)
    return operation._run(call, invocation.stream)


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
        context.save_for_backward(*_tensors_to_save(inputs, context.needs_input_grad[1:][: invocation.operand_count]))
        return operation._run(call, None)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        wanted = context.needs_input_grad[1:]
        if gradient._is_zerotensor():  # Autograd's lazy zeros have no memory to read.
            gradient = gradient + torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        return None, *context.backward_pass.gradients(context.saved_tensors, context.scalars, gradient, wanted)


def _tensors_to_save(inputs: Sequence[torch.Tensor], wanted: Sequence[bool]) -> Sequence[torch.Tensor]:
    """Replace each input that the backward pass will not read with a placeholder, so it may change or be freed.

    An operand is read only for the gradients of the other operands, and C is never read.
    """
    if (total := sum(wanted)) > 1 and len(wanted) == len(inputs):
        return inputs
    return [
        x if n < len(wanted) and total > wanted[n] else x.new_empty(()).expand(x.shape) for n, x in enumerate(inputs)
    ]


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _with_literals_as_tensors(inputs: Sequence[Any]) -> list[Any]:
    device = next(filter(_requires_grad, inputs)).device
    return [
        value if library_of(value) else torch.from_numpy(np.array(as_operand(value, position))).to(device)
        for position, value in enumerate(inputs)
    ]
