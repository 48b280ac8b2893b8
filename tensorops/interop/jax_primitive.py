"""The JAX primitive `tensorops`, which runs any recipe. Each of its rules binds it again with another recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tensorops.base import dtypes
from tensorops.base.errors import InvalidValueError
from tensorops.interop import jax_callback, jax_lowering
from tensorops.interop.jax_arrays import can_run_now, check_available
from tensorops.transforms.recipes import BATCH, GRADIENTS, TANGENTS, Recipe
from tensorops.transforms.sources import ArrayType


@dataclass(frozen=True)
class _Numbers:
    """They are compared as text, since 1 equals 1.0 and 0.0 equals -0.0."""

    values: Sequence[Any] = field(compare=False)
    text: str

    def __repr__(self) -> str:
        return self.text


_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # It moved in JAX 0.8.
_varying = partial(jax.lax.pcast, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary
_PRIMITIVE = Primitive("tensorops")
_PRIMITIVE.multiple_results = True


def bind(recipe: Recipe, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, the arrays are made to vary over the same axes of the mesh, as JAX does for its own."""
    own = [_varying_axes(jax.typeof(x)) for x in arrays]
    if every := frozenset().union(*own):
        arrays = [_varying(x, tuple(every - axes)) if every - axes else x for x, axes in zip(arrays, own, strict=True)]
    return _PRIMITIVE.bind(*arrays, recipe=recipe, numbers=_Numbers(tuple(numbers), repr(tuple(numbers))))


def _varying_axes(aval: Any) -> frozenset[Any]:
    return aval.mat.varying if hasattr(aval, "mat") else aval.vma


def types_of(arrays: Sequence[Any]) -> list[ArrayType]:
    return [ArrayType(tuple(x.shape), dtypes.parse_dtype(x.dtype, "an array's dtype")) for x in arrays]


def result_types(recipe: Recipe, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[ArrayType]:
    return recipe.result_types(types_of(arrays), numbers, _broadcast)


def _broadcast(one: Any, other: Any) -> Any:
    try:
        return jnp.broadcast_shapes((one,), (other,))[0]
    except (ValueError, TypeError):
        raise InvalidValueError(f"a mode has extent {one} in one operand, but {other} in another") from None


def _run(*arrays: Any, recipe: Recipe, numbers: _Numbers) -> Sequence[Any]:
    arrays = tuple([x if hasattr(x, "is_deleted") else jnp.asarray(x) for x in arrays])
    if can_run_now(arrays) and len({x.device for x in arrays}) == 1:
        return recipe.run(arrays, numbers.values)
    with jax.disable_jit(False):
        return _compiled(recipe, numbers, *arrays)


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(recipe: Recipe, numbers: _Numbers, *arrays: Any) -> list[Any]:
    return bind(recipe, arrays, numbers.values)


def _abstract(*arrays: Any, recipe: Recipe, numbers: _Numbers) -> list[Any]:
    results = result_types(recipe, arrays, numbers.values)
    for _, dtype in results:
        check_available(dtype)
    like = arrays[0]  # It has the mesh, and the axes over which the results vary.
    replicated = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [like.update(shape=shape, dtype=dtype, weak_type=False, sharding=replicated) for shape, dtype in results]


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, recipe: Recipe, numbers: _Numbers) -> tuple[Any, Any]:
    results = bind(recipe, arrays, numbers.values)
    given = [n for n, tangent in enumerate(tangents) if type(tangent) is not ad.Zero and _is_inexact(arrays[n])]
    wanted, found = [n for n, result in enumerate(results) if _is_inexact(result)], dict[int, Any]()
    if given and wanted:
        linear = recipe.then(TANGENTS, given, wanted)
        found = dict(zip(wanted, bind(linear, [*arrays, *(tangents[n] for n in given)], numbers.values), strict=True))
    return results, [
        found[n] if n in found else ad.Zero(jax.typeof(x).to_tangent_aval()) for n, x in enumerate(results)
    ]


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)


def _transpose(cotangents: Sequence[Any], *arrays: Any, recipe: Recipe, numbers: _Numbers) -> list[Any]:
    """The recipe is linear in the undefined inputs. JAX's cotangents are the conjugates of our gradients."""
    linear = [n for n, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    given = [n for n, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    if not given:
        return [None] * len(arrays)
    seeds, last = [jnp.conj(cotangents[n]) for n in given], recipe.transformations[-1:]
    if last and last[0].name == TANGENTS and linear[0] >= (count := len(arrays) - len(last[0].given)):
        # These are the gradients of the recipe whose tangents it gives.
        transposed = recipe.inner.then(
            GRADIENTS, [last[0].wanted[n] for n in given], [last[0].given[n - count] for n in linear]
        )
        inputs = list(arrays[:count])
    else:
        transposed = recipe.then(GRADIENTS, given, linear)
        inputs = [jnp.zeros(x.aval.shape, x.aval.dtype) if n in linear else x for n, x in enumerate(arrays)]
        types = types_of([*inputs, *seeds])
        if all(one.is_concrete for one in types) and any(transposed.reads(types, numbers.values)[n] for n in linear):
            raise InvalidValueError(f"{recipe!r} is not linear in the arrays for which it is transposed")
    found = dict(zip(linear, map(jnp.conj, bind(transposed, [*inputs, *seeds], numbers.values)), strict=True))
    return list(map(found.get, range(len(arrays))))


def _batch(_: Any, arrays: Sequence[Any], axes: Sequence[Any], *, recipe: Recipe, numbers: _Numbers) -> tuple[Any, Any]:
    mapped = [n for n, axis in enumerate(axes) if axis is not None]
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    results = bind(recipe.then(BATCH, mapped) if mapped else recipe, moved, numbers.values)
    return results, [0 if mapped else None] * len(results)


def _lower(context: Any, *arrays: Any, recipe: Recipe, numbers: _Numbers) -> Any:
    module, types = context.module_context, types_of(context.avals_in)
    # An export must run without Python, and XLA can spread its own operations over several devices.
    is_portable = module.lowering_parameters.for_export or getattr(module.axis_context, "num_devices", 2) > 1
    platform = module.platforms[0] if len(module.platforms) == 1 and not is_portable else None
    if platform and jax_callback.pays(recipe, types, numbers.values, platform):
        function = partial(jax_callback.run, recipe, types, numbers.values, platform)
    else:
        function = partial(jax_lowering.run, recipe, types, numbers.values)
    # An intermediate may need 64 bits, even if no result does. But an export's symbols have their type already.
    with _enable_x64(jax.config.jax_enable_x64 or not module.shape_poly_state.dim_vars):
        return mlir.lower_fun(function, multiple_results=True)(context, *arrays)


_PRIMITIVE.def_impl(_run)
_PRIMITIVE.def_abstract_eval(_abstract)
ad.primitive_jvps[_PRIMITIVE], ad.primitive_transposes[_PRIMITIVE] = _jvp, _transpose
batching.fancy_primitive_batchers[_PRIMITIVE] = _batch
mlir.register_lowering(_PRIMITIVE, _lower)
