"""A contraction as one node of PyTorch's autograd graph. Forwards, it runs the same plan as without a gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorops.api.function_cache import operation_for
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.interop.torch_gradients import Backward
from tensorops.runtime.arrays import Call, as_operand, library_of, untracked
from tensorops.runtime.recording import Invocation


def run(invocation: Invocation) -> Any:
    if not (torch.is_grad_enabled() and any(map(_requires_grad, (*invocation.inputs, invocation.out)))):
        return execute(invocation)
    if invocation.out is not None:
        raise InvalidValueError("a tensor requires a gradient, which out= cannot carry; use the result, and c= for C")
    if invocation.stream is not None:
        raise InvalidValueError(
            "a tensor requires a gradient, and autograd follows only the current stream; "
            "use `with torch.cuda.stream(...)` in place of stream="
        )
    refuse_function_transforms()
    for scalar in invocation.scalars:  # Inside the node, autograd is off and would not tell.
        untracked(scalar)
    invocation.inputs = _with_literals_as_tensors(invocation.inputs)
    return _Node.apply(invocation, *invocation.inputs)


def refuse_function_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise InvalidTypeError("torch.func's transforms cannot pass through tensorops; use torch.autograd")


def prepare(invocation: Invocation) -> tuple[Any, Call]:
    """The operation, and its checked call."""
    operation, call = invocation.source, Call(invocation.inputs, invocation.out)
    if isinstance(operation, type):
        operation = operation_for(operation, invocation.expression, call, invocation.operand_count, invocation.keywords)
    return operation, operation._accept(call, invocation.scalars)


def execute(invocation: Invocation) -> Any:
    """Without recording."""
    operation, call = prepare(invocation)
    return operation._run(call, invocation.stream)


def backward_of(operation: Any) -> Backward:
    """The operation keeps it, and so does each node, whose backward pass may come after `close`."""
    backward: Backward = operation._backward or operation._activity.call(_add_backward, operation)
    return backward


def _add_backward(operation: Any) -> Backward:
    operation._backward = backward = Backward(operation)
    return backward


class _Node(torch.autograd.Function):  # type: ignore[misc]
    # With `setup_context`, which torch.func needs, every call would have to inspect a signature.
    @staticmethod
    def forward(context: Any, invocation: Invocation, *inputs: torch.Tensor) -> Any:
        operation, call = prepare(invocation)
        context.backward_pass, context.scalars = backward_of(operation), call.scalars
        context.save_for_backward(*_as_far_as_read(inputs, context.needs_input_grad[1:][: invocation.operand_count]))
        return operation._run(call, None)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        wanted = context.needs_input_grad[1:]
        if gradient._is_zerotensor():  # Autograd's zeros that take no memory.
            gradient = gradient + torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        return None, *context.backward_pass.gradients(context.saved_tensors, context.scalars, gradient, wanted)


def _as_far_as_read(inputs: Sequence[torch.Tensor], wanted: Sequence[bool]) -> list[torch.Tensor]:
    """Only the other operands' gradients read an operand, and none reads C. What is not saved may change, or go."""
    total = sum(wanted)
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
