"""The custom operator `tensorops::compute`, which runs any recipe and takes part in all of PyTorch's transformations.

An operator cannot take a Python object, so a recipe travels as text. `tensorops::contract` is the same operator for a
contraction itself, and `tensorops::contract_backward` is kept for the exports that hold it.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry, register_flop_formula

from tensorops.api.defaults import current_defaults
from tensorops.api.flat_program import FlatProgram
from tensorops.api.plain_data import from_plain, to_plain
from tensorops.base.dtypes import parse_dtype
from tensorops.base.errors import InvalidTypeError, concerning
from tensorops.base.layout import HOST
from tensorops.interop import torch_autograd, torch_fixed_calls, versions
from tensorops.interop.pytorch import in_torch_terms
from tensorops.interop.torch_guards import specialised
from tensorops.runtime.recording import Invocation, NeedsFrameworkError, caller_keeps_arrays
from tensorops.transforms.invocations import prepare, source_for
from tensorops.transforms.recipes import BATCH, GRADIENTS, TANGENTS, Recipe, parse_transformations
from tensorops.transforms.sources import ArrayType, ProgramSource

versions.require_version("torch", torch.__version__, versions.TORCH_OPERATOR, "its custom operator")

Tensors = Sequence[torch.Tensor]
Kernel = Callable[..., Sequence[Any]]
_PLAIN_BACKENDS = torch.DispatchKey.CPU, torch.DispatchKey.CUDA
_PLAIN_KEYS = set[int]()
"""The sets of dispatch keys that have only a plain backend below autograd. They are kept, as the test is slow."""


def call(invocation: Invocation, text: str, tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
    """Run a user's call as the operator. torch.compile traces this."""
    first_scalar = len(tensors) - sum([isinstance(x, torch.Tensor) for x in invocation.scalars])
    tensors = [x if n < first_scalar else x.to(tensors[0].device) for n, x in enumerate(tensors)]
    if not torch.compiler.is_compiling():
        _teach_flop_counters()
    if invocation.source._is_contraction and numbers and _can_be_saved(numbers):
        return torch.ops.tensorops.contract(tensors, text, numbers)
    results = compute(tensors, text, numbers)
    return results if isinstance(invocation.source, FlatProgram) else results[0]


def compute(tensors: Tensors, text: str, numbers: Sequence[Any], transformations: str = "[]") -> list[torch.Tensor]:
    """torch.compile traces this."""
    fixed = ""
    if not _can_be_saved(numbers):
        are_fixed = [isinstance(x, complex) or has_static_value(x) for x in numbers]
        fixed = _as_text(specialised([x if is_fixed else None for x, is_fixed in zip(numbers, are_fixed)]))  # noqa: B905
        numbers = [x for x, is_fixed in zip(numbers, are_fixed) if not is_fixed]  # noqa: B905
    return torch.ops.tensorops.compute(list(tensors), text, list(numbers) or None, transformations, fixed)


def _can_be_saved(numbers: Sequence[Any]) -> bool:
    """An export's file holds only lists of real numbers of one type. Others go into it as text."""
    kinds = [type(x) for x in numbers]
    return not torch.compiler.is_exporting() or all([kind is kinds[0] and kind is not complex for kind in kinds])  # noqa: C419


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _as_text(numbers: Sequence[Any]) -> str:
    return json.dumps(to_plain(numbers))


def _all_numbers(given: Sequence[Any] | None, fixed: str) -> list[Any]:
    others = iter(given or ())
    return [next(others) if x is None else x for x in from_plain(json.loads(fixed))] if fixed else list(others)


def _apply(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> list[torch.Tensor]:
    return compute(tensors, recipe.source.text, numbers, json.dumps(recipe.transformations))


def _types_of(tensors: Tensors) -> list[ArrayType]:
    return [ArrayType(tuple(x.shape), parse_dtype(x.dtype, "a tensor's dtype")) for x in tensors]


def _example(types: Sequence[ArrayType], numbers: Sequence[Any]) -> tuple[list[ArrayType], list[Any]] | None:
    """The call with each symbol's value while it is traced, or None if an extent depends on the data."""
    shapes = [tuple([n if type(n) is int else n.node.hint for n in one.shape]) for one in types]
    if any(None in shape for shape in shapes):
        return None
    return [one._replace(shape=shape) for one, shape in zip(types, shapes, strict=True)], _stand_ins(numbers)


def _stand_ins(numbers: Sequence[Any]) -> list[Any]:
    """A symbol may later be any number, so its stand-in is not 0 or 1."""
    return [2 if isinstance(x, torch.SymInt) else 0.5 if isinstance(x, torch.SymFloat) else x for x in numbers]


# Running


def _run(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> Sequence[torch.Tensor]:
    with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
        return _run_unfollowed(recipe, tensors, numbers)


def _run_unfollowed(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> Sequence[torch.Tensor]:
    if not recipe.transformations:
        recipe.source.defaults = current_defaults()
    token = caller_keeps_arrays.set(True)
    try:
        return (
            torch_fixed_calls.run(recipe, tensors, numbers)
            or _backward_pass(recipe, tensors, numbers)
            or recipe.run(tensors, numbers)
        )
    finally:
        caller_keeps_arrays.reset(token)


def _backward_pass(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> list[torch.Tensor] | None:
    """A contraction has a backward pass of its own, which serves any shape and follows its path and its slices."""
    if not (recipe.source.is_product and [one.name for one in recipe.transformations] == [GRADIENTS]):
        return None
    *inputs, gradient = tensors
    if (invocation := recipe.source.invocation(inputs, numbers, str(gradient.device))) is None:
        return None
    with suppress(NeedsFrameworkError), concerning(recipe.source.expression):
        operation, checked = prepare(invocation)
        wanted = [n in recipe.transformations[0].wanted for n in range(len(inputs))]
        found = torch_autograd.backward_of(operation).gradients(inputs, checked.scalars, gradient, wanted)
        return [x.contiguous() for x in found if x is not None]
    return None


def _fake_results(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> list[torch.Tensor]:
    place = next((str(x.device) for x in tensors if x.device.type != HOST), HOST)
    results, order = [], None if recipe.transformations else recipe.source.order_of_result
    for shape, dtype in recipe.result_types(_types_of(tensors), _stand_ins(numbers), _broadcast):
        _, own_dtype, device = in_torch_terms((), dtype, place)
        results.append(torch.empty_permuted(shape, list(order or range(len(shape))), dtype=own_dtype, device=device))
    return results


def _broadcast(one: Any, other: Any) -> Any:
    return torch.broadcast_shapes((one,), (other,))[0]


def _flops(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> int:
    example = _example(_types_of(tensors), numbers)
    return recipe.matrix_flops(*example) if example else 0


def _teach_flop_counters() -> None:
    """A counter copies the formulas when it is made, which may be before this module is loaded."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(known := getattr(getattr(mode, "counter", None), "flop_registry", None), dict):
            for packet in (torch.ops.tensorops.contract, torch.ops.tensorops.compute):
                known.setdefault(packet, flop_registry[packet])


# Derivatives


class _OperatorNode(torch.autograd.function._SingleLevelFunction):  # type: ignore[misc]
    """Like the node of a built-in operator, it serves one level of torch.func's transforms, or autograd itself."""

    @staticmethod
    def forward(context: Any, run: Callable[[], Tensors], recipe: Recipe, numbers: Any, *tensors: torch.Tensor) -> Any:
        results, types = run(), _types_of(tensors)
        context.text, context.transformations, context.numbers = recipe.source.text, recipe.transformations, numbers
        # A backward pass may come after `close`. But the nodes of a trace outlive it, and must not hold the constants.
        context.source = None if is_fake(results[0]) else recipe.source
        context.likes = [(x.shape, x.dtype, x.device) for x in tensors]
        context.sources = sources = _sources(recipe, types, numbers, results)
        followed = _followed(sources, context.needs_input_grad[3:], tensors)
        context.mark_non_differentiable(*[x for x, is_on in zip(results, followed, strict=True) if not is_on])
        context.followed = list(compress(range(len(results)), followed))
        reads = _reads(recipe, types, numbers, context.followed, _types_of(results), context.needs_input_grad[3:])
        context.save_for_backward(*[x if is_read else None for x, is_read in zip(tensors, reads, strict=True)])
        context.save_for_forward(*tensors)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        """As in PyTorch, an input that has no effect gets None, which an optimizer treats differently from zeros."""
        given = [n for n in context.followed if gradients[n] is not None]
        reached = [any(context.sources[n] >> position & 1 for n in given) for position in range(len(context.likes))]
        wanted = [n for n, need in enumerate(context.needs_input_grad[3:]) if need and reached[n]]
        found: dict[int, torch.Tensor] = {}
        if wanted:
            tensors = [
                torch.empty((), dtype=dtype, device=device).expand(shape) if x is None else x
                for x, (shape, dtype, device) in zip(context.saved_tensors, context.likes, strict=True)
            ]
            seeds = [torch_autograd.with_memory(gradients[n]) for n in given]
            results = _apply(_recipe_of(context).then(GRADIENTS, given, wanted), [*tensors, *seeds], context.numbers)
            found = {n: result.to(context.likes[n][2]) for n, result in zip(wanted, results, strict=True)}
        return None, None, None, *map(found.get, range(len(context.likes)))

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        given, found = [n for n, tangent in enumerate(tangents[3:]) if tangent is not None], {}
        if given and context.followed:
            with forward_ad._set_fwd_grad_enabled(True):  # Otherwise an outer level would take the result as constant.
                tensors = [forward_ad.unpack_dual(x, level=0).primal for x in context.saved_tensors]
                seeds = [torch_autograd.with_memory(tangents[3 + n]).to(tensors[n].dtype) for n in given]
                results = _apply(
                    _recipe_of(context).then(TANGENTS, given, context.followed), tensors + seeds, context.numbers
                )
            found = dict(zip(context.followed, results, strict=True))
        return tuple(map(found.get, range(len(context.sources))))


def _recipe_of(context: Any) -> Recipe:
    return Recipe(context.source or source_for(context.text), context.transformations)


def _followed(sources: Sequence[int], needs: Sequence[bool], tensors: Tensors) -> list[bool]:
    """For each result, whether it depends on an input that requires a gradient or has a tangent."""
    if set(sources) <= {0, -1}:
        return [bool(bits) for bits in sources]
    varying = sum(1 << n for n, x in enumerate(tensors) if needs[n] or _has_tangent(x))
    return [bool(bits & varying) for bits in sources]


def _has_tangent(tensor: torch.Tensor) -> bool:
    """The level is named, since compiled code enters it without telling `forward_ad`."""
    with forward_ad._set_fwd_grad_enabled(True):
        return forward_ad.unpack_dual(tensor, level=0).tangent is not None


def _needs_only_running(keys: Any, tensors: Tensors) -> bool:
    """Whether neither autograd nor anything below it follows a call, as in compiled code."""
    if (bits := keys.raw_repr()) not in _PLAIN_KEYS:
        if (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() not in _PLAIN_BACKENDS:
            return False
        _PLAIN_KEYS.add(bits)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(tensors):
        return False
    return not forward_ad._is_fwd_grad_enabled() or all([torch._unpack_dual(x, 0)[1] is None for x in tensors])  # noqa: C419


def _sources(recipe: Recipe, types: Sequence[ArrayType], numbers: Sequence[Any], results: Tensors) -> list[int]:
    """For each result, a bit for each input that gets a gradient from it."""
    example = isinstance(recipe.source, ProgramSource) and not recipe.transformations and _example(types, numbers)
    bits = recipe.spec(*example).sources if example else [-1] * len(results)
    return [own if x.is_floating_point() or x.is_complex() else 0 for own, x in zip(bits, results, strict=True)]


def _reads(
    recipe: Recipe,
    types: Sequence[ArrayType],
    numbers: Sequence[Any],
    followed: Sequence[int],
    results: Sequence[ArrayType],
    needs: Sequence[bool],
) -> list[bool]:
    """Which inputs the backward pass reads."""
    if not (followed and any(needs)):
        return [False] * len(types)
    if recipe.source.is_product and not recipe.transformations:
        return torch_autograd.inputs_read(needs, len(types) + 1 - len(numbers))
    if (example := _example([*types, *(results[n] for n in followed)], numbers)) is None:
        return [True] * len(types)
    return recipe.then(GRADIENTS, followed, list(compress(range(len(types)), needs))).reads(*example)[: len(types)]


def _with_autograd(run: Callable[[], Tensors], recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> Tensors:
    is_recording, is_forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

    def below_autograd() -> Tensors:
        # A node turns both modes off, but the outer levels of torch.func's transforms need them.
        with (
            torch.set_grad_enabled(is_recording),
            forward_ad._set_fwd_grad_enabled(is_forward),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return run()

    if not (is_recording or is_forward):
        return below_autograd()
    with enable_single_level_autograd_function():
        return _OperatorNode.apply(below_autograd, recipe, numbers, *tensors)


# Batches


def _batched(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any], axes: Sequence[int | None]) -> Tensors:
    moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)]
    return _apply(recipe.then(BATCH, [n for n, axis in enumerate(axes) if axis is not None]), moved, numbers)


def _batched_gradients(recipe: Recipe, tensors: Tensors, numbers: Sequence[Any]) -> Tensors:
    """`vectorize=True` and `is_grads_batched=True` use an older vmap, which has no public way to add a rule."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    plain = [torch._remove_batch_dim(x, 1, 1, 0) if is_batched(x) else x for x in tensors]
    if any(map(is_batched, plain)):
        raise InvalidTypeError("batched gradients cannot be nested; use torch.func.vmap")
    results = _batched(recipe, plain, numbers, [0 if is_batched(x) else None for x in tensors])
    return [torch._add_batch_dim(x, 0, 1) for x in results]


# Registering


def _define(name: str, schema: str) -> None:
    """`torch.library.custom_op` would drop forward-mode tangents, and refuses torch.func's transforms."""
    has_several = schema.endswith("[]")

    def adapted(kernel: Kernel) -> Callable[..., Any]:
        def on_arguments(
            inputs: Tensors, text: str, numbers: Any, transformations: str = "[]", fixed: str = "", **more: Any
        ) -> Any:
            recipe = Recipe(source_for(text), parse_transformations(transformations))
            results = kernel(recipe, inputs, _all_numbers(numbers, fixed), **more)
            return results if isinstance(results, int) else list(results) if has_several else results[0]

        return on_arguments

    run_unfollowed = adapted(_run_unfollowed)

    def autograd(keys: Any, *arguments: Any) -> Any:
        if _needs_only_running(keys, arguments[0]):
            return run_unfollowed(*arguments)

        def run() -> Tensors:
            results = packet.default.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
            return results if has_several else [results]

        return adapted(lambda *call: _with_autograd(run, *call))(*arguments)

    def vmap(_: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        results = adapted(_batched)(*arguments, axes=axes[0])
        return results, [0] * len(results) if has_several else 0

    _OPERATORS.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet = getattr(torch.ops.tensorops, name)
    _OPERATORS.impl(name, torch.compiler.disable(adapted(_run)), "CompositeExplicitAutograd")
    _OPERATORS.impl(name, torch.compiler.disable(autograd), "Autograd", with_keyset=True)
    _OPERATORS.impl(name, adapted(_batched_gradients), "Batched")
    torch.library.register_fake(f"tensorops::{name}", adapted(_fake_results), lib=_OPERATORS)
    torch.library.register_vmap(f"tensorops::{name}", vmap, lib=_OPERATORS)
    register_flop_formula(packet, get_raw=True)(lambda *arguments, **_: adapted(_flops)(*arguments))  # type: ignore[arg-type]


def _contract_backward(
    inputs: Tensors, text: str, numbers: Sequence[Any], gradient: torch.Tensor, wanted: Sequence[bool]
) -> list[torch.Tensor]:
    positions = list(compress(range(len(inputs)), wanted))
    return (
        _apply(Recipe(source_for(text)).then(GRADIENTS, [0], positions), [*inputs, gradient], numbers)
        if positions
        else []
    )


_OPERATORS = torch.library.Library("tensorops", "FRAGMENT")
_CALL = "Tensor[] inputs, str recipe, Scalar[] scalars"
_define("compute", "(Tensor[] inputs, str recipe, Scalar[]? scalars, str transformations, str fixed) -> Tensor[]")
_define("contract", f"({_CALL}) -> Tensor")
_OPERATORS.define(f"contract_backward({_CALL}, Tensor gradient, bool[] wanted) -> Tensor[]")
_OPERATORS.impl("contract_backward", _contract_backward, "CompositeImplicitAutograd")
