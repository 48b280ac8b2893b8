"""The custom operators `tensorops::contract` and `tensorops::contract_backward`, which torch.compile traces.

Eager calls do not go through them, because their dispatch costs more than a small contraction. An operator cannot take
a Python object, so the expression and options travel as JSON in its `recipe` argument.
"""

import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from string import ascii_letters
from typing import Any, NoReturn

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tensorops.api.contraction import BY_TOKEN, Contraction
from tensorops.api.defaults import Settings, current_defaults
from tensorops.api.einsum import TorchEinsum
from tensorops.api.spec_builder import read_dtype
from tensorops.base.errors import ClosedError, TensorOpsError, concerning
from tensorops.base.layout import HOST
from tensorops.interop import torch_autograd, versions
from tensorops.interop.pytorch import in_torch_terms, refuse_tangent
from tensorops.ir.notation import Subscripts, resolve, warn_of_negative_labels
from tensorops.runtime.recording import Invocation, caller_keeps_arrays

versions.require_version("torch", torch.__version__, versions.TORCH_COMPILE, "torch.compile and torch.export")

_CLASSES = {"contract": Contraction, "einsum": TorchEinsum}
"""The operation classes, keyed by the names that saved exports contain."""
_FIRST_IDEOGRAPH = 0x4E00


class SecondOrderError(TensorOpsError, RuntimeError):
    """The gradients of the operator were differentiated. PyTorch raises RuntimeError for a missing derivative."""


def trace(invocation: Invocation) -> Any:
    """Record a call as the custom operator. A call that the operator cannot express breaks the graph instead."""
    source, expression, scalars = invocation.source, invocation.expression, invocation.scalars
    if (
        invocation.out is None
        and invocation.stream is None
        and all(isinstance(tensor, torch.Tensor) for tensor in invocation.inputs)
        and all(isinstance(scalar, (int, float, complex, torch.SymInt, torch.SymFloat)) for scalar in scalars)
    ):
        name = ("einsum" if source is TorchEinsum else "contract") if isinstance(source, type) else source._token
        # The compiler would lose the fields of a named tuple.
        plain = expression if isinstance(expression, str) else (expression.inputs, expression.output)
        if recipe := _write_recipe(name, _specialised(plain), _specialised(invocation.keywords)):
            return torch.ops.tensorops.contract(list(invocation.inputs), recipe, list(scalars))
    return _run_eagerly(invocation)


def _specialised(value: Any) -> Any:
    """Turn symbolic numbers back into constants, which labels and options must be."""
    if isinstance(value, dict):
        return {name: _specialised(part) for name, part in value.items()}
    if isinstance(value, (list, tuple)):
        return tuple([_specialised(part) for part in value])
    if isinstance(value, (float, torch.SymFloat)):
        return guard_scalar(value)
    return operator.index(value) if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) else value


_run_eagerly = torch.compiler.disable(
    torch_autograd.run, reason="tensorops traces tensors and plain options, without out=, stream= or order='F'"
)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _write_recipe(name: str, expression: str | tuple[Any, Any], keywords: Mapping[str, Any]) -> str | None:
    """Encode a call as JSON, or return None if it cannot be. `name` is in `_CLASSES` or is an operation's token."""
    if name not in _CLASSES:
        return json.dumps([name, "", {}])
    if "order" in keywords and not (name == "einsum" and keywords["order"] in (None, "K", "k", "C", "c")):
        return None
    settled = {**keywords, "order": "C"} if name == "einsum" else {**keywords}
    if settled.get("dtype") is not None:
        settled["dtype"] = read_dtype(settled["dtype"]).name
    try:
        return json.dumps([name, _as_text(expression), settled])
    except TypeError:
        return None


def _as_text(expression: str | tuple[Any, Any]) -> str:
    if isinstance(expression, str):
        return expression
    inputs, output = expression
    if output is None:
        warn_of_negative_labels(inputs)
    labels: list[Any] = [
        *dict.fromkeys(label for term in (*inputs, output or ()) for label in term if label is not ...)
    ]
    alphabet = [*sorted(ascii_letters), *(chr(_FIRST_IDEOGRAPH + n) for n in range(len(labels)))]
    letters = dict(zip(sorted(labels) if output is None else labels, alphabet, strict=False)) | {...: "..."}
    terms = ["".join(map(letters.__getitem__, term)) for term in (*inputs, output or ())]
    return ",".join(terms[:-1]) + ("" if output is None else f"->{terms[-1]}")


@dataclass
class _Recipe:
    """The decoded `recipe` argument of the custom operators."""

    name: str
    expression: str
    keywords: dict[str, Any]
    defaults: Settings = ()
    """The defaults of the last forward call. Its backward pass may run outside their block or on another thread."""


@lru_cache(1024)
def _parse_recipe(text: str) -> _Recipe:
    return _Recipe(*json.loads(text))


def _read_recipe(inputs: Sequence[torch.Tensor], text: str, scalars: Sequence[Any]) -> Invocation:
    recipe = _parse_recipe(text)
    source: Any = _CLASSES.get(recipe.name) or BY_TOKEN.get(recipe.name)
    if source is None:
        raise ClosedError("the Contraction that this code was compiled for is gone, or lives in another process")
    keywords = dict(recipe.defaults) | recipe.keywords
    return Invocation(source, recipe.expression or source._expression, keywords, inputs, tuple(scalars), None, None)


@contextmanager
def _running(invocation: Invocation) -> Iterator[None]:
    token = caller_keeps_arrays.set(True)
    try:
        with concerning(str(invocation.expression)), torch.no_grad():
            yield
    finally:
        caller_keeps_arrays.reset(token)


def _contract(inputs: Sequence[torch.Tensor], recipe: str, scalars: Sequence[Any]) -> Any:
    _parse_recipe(recipe).defaults = current_defaults()
    invocation = _read_recipe(inputs, recipe, scalars)
    with _running(invocation):
        return torch_autograd.execute(invocation)


def _fake_result(inputs: Sequence[torch.Tensor], recipe: str, scalars: Sequence[Any]) -> Any:
    invocation = _read_recipe(inputs, recipe, scalars)
    place = next((str(x.device) for x in inputs if x.device.type != HOST), HOST)
    if isinstance(invocation.source, Contraction):
        result = invocation.source._spec.result
        strides, dtype, device = in_torch_terms(result.strides, result.dtype, place)
        return torch.empty_strided(result.shape, strides, dtype=dtype, device=device)
    with concerning(str(invocation.expression)):
        shape = _result_shape(invocation.expression, [tuple(x.shape) for x in inputs[: invocation.operand_count]])
        # Extents and scalars may be symbols, but the dtype is that of the same call on single elements.
        stand_in = replace(
            invocation,
            inputs=[np.zeros((1,) * x.ndim, read_dtype(x.dtype)) for x in inputs],
            keywords={**invocation.keywords, "device": invocation.keywords.get("device") or place},
            scalars=(1,) * len(scalars),
        )
        _, dtype, device = in_torch_terms((), torch_autograd.prepare(stand_in)[1].result_layout.dtype, place)
    return torch.empty(shape, dtype=dtype, device=device)


def _result_shape(expression: str | Subscripts, shapes: Sequence[tuple[Any, ...]]) -> list[Any]:
    """The result's shape. PyTorch broadcasts the extents, as comparing symbols would fix their current values."""
    known = [tuple(n if type(n) is int else 1 for n in shape) for shape in shapes]
    equation = resolve(expression, known, sums_ellipsis=True)
    extents: dict[int, torch.Size] = {}
    for term, shape in zip(equation.inputs, shapes, strict=True):
        for mode, extent in zip(term, shape, strict=True):
            extents[mode] = torch.broadcast_shapes(extents.get(mode, ()), (extent,))
    return [extents[mode][0] for mode in equation.output]


def _contract_backward(
    inputs: Sequence[torch.Tensor], recipe: str, scalars: Sequence[Any], gradient: torch.Tensor, wanted: Sequence[bool]
) -> Any:
    invocation = _read_recipe(inputs, recipe, scalars)
    with _running(invocation):
        operation, call = torch_autograd.prepare(invocation)
        backward = torch_autograd.backward_of(operation)
        return [x.contiguous() for x in backward.gradients(inputs, call.scalars, gradient, wanted) if x is not None]


def _fake_gradients(
    inputs: Sequence[torch.Tensor], recipe: str, scalars: Sequence[Any], gradient: torch.Tensor, wanted: Sequence[bool]
) -> Any:
    return [x.new_empty(x.shape) for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]


def _is_differentiated(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether autograd must record a call. Raises for forward mode and for torch.func's transforms."""
    if forward_ad._current_level >= 0:
        for tensor in tensors:
            refuse_tangent(tensor)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return False
    torch_autograd.refuse_function_transforms()
    return True


def _below_autograd(overload: Any, keys: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


class _ContractNode(torch.autograd.Function):  # type: ignore[misc]
    """The autograd node of `tensorops::contract`."""

    @staticmethod
    def forward(context: Any, keys: Any, recipe: str, scalars: Sequence[Any], *inputs: torch.Tensor) -> Any:
        context.recipe, context.scalars = recipe, scalars
        context.save_for_backward(*inputs)
        return _below_autograd(torch.ops.tensorops.contract.default, keys, list(inputs), recipe, scalars)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        wanted = list(context.needs_input_grad[3:])
        arguments = list(context.saved_tensors), context.recipe, context.scalars, gradient, wanted
        found = iter(torch.ops.tensorops.contract_backward(*arguments))
        return None, None, None, *[next(found) if is_wanted else None for is_wanted in wanted]


class _BackwardNode(torch.autograd.Function):  # type: ignore[misc]
    """The autograd node of the backward operator. It allows `create_graph=True`, but refuses a second derivative."""

    @staticmethod
    def forward(context: Any, run: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        return tuple(run())

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise SecondOrderError(
            "a compiled or exported contraction has first-order gradients only; call it eagerly for higher orders"
        )


def _contract_autograd(keys: Any, inputs: Sequence[torch.Tensor], recipe: str, scalars: Sequence[Any]) -> Any:
    if _is_differentiated(inputs):
        return _ContractNode.apply(keys, recipe, scalars, *inputs)
    return _below_autograd(torch.ops.tensorops.contract.default, keys, inputs, recipe, scalars)


def _contract_backward_autograd(
    keys: Any,
    inputs: Sequence[torch.Tensor],
    recipe: str,
    scalars: Sequence[Any],
    gradient: torch.Tensor,
    wanted: Sequence[bool],
) -> Any:
    overload = torch.ops.tensorops.contract_backward.default
    run = partial(_below_autograd, overload, keys, inputs, recipe, scalars, gradient, wanted)
    return list(_BackwardNode.apply(run, *inputs, gradient)) if _is_differentiated([*inputs, gradient]) else run()


def _define(
    name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], autograd: Callable[..., Any]
) -> None:
    """Register an operator. We avoid `torch.library.custom_op`, which silently drops forward-mode tangents."""
    _OPERATORS.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _OPERATORS.impl(name, torch.compiler.disable(kernel), "CompositeExplicitAutograd")
    _OPERATORS.impl(name, torch.compiler.disable(autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(f"tensorops::{name}", fake, lib=_OPERATORS)


_OPERATORS = torch.library.Library("tensorops", "FRAGMENT")
_CALL = "Tensor[] inputs, str recipe, Scalar[] scalars"
_define("contract", f"({_CALL}) -> Tensor", _contract, _fake_result, _contract_autograd)
_define(
    "contract_backward",
    f"({_CALL}, Tensor gradient, bool[] wanted) -> Tensor[]",
    _contract_backward,
    _fake_gradients,
    _contract_backward_autograd,
)
