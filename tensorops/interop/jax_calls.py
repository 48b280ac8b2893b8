"""Calls with JAX arrays: read with JAX's keywords and promotion, and then run or bound to the primitive."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorops.api.flat_program import FlatProgram
from tensorops.api.mapping import Map
from tensorops.api.tracing.structure import is_traced_number
from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.options import Precision
from tensorops.interop import jax_primitive
from tensorops.interop.jax_arrays import LIBRARY, UnavailableDtypeError, can_run_now, is_on_one_device
from tensorops.runtime.arrays import layout_of
from tensorops.runtime.recording import Invocation
from tensorops.transforms import invocations
from tensorops.transforms.recipes import Recipe
from tensorops.transforms.sources import ARRAY, TRACED_NUMBER

_PRECISIONS = {
    **dict.fromkeys(("highest", "float32"), Precision.FULL),
    **dict.fromkeys(("high", "tensorfloat32", "bfloat16_3x", "default", "fastest"), Precision.TF32),
    **dict.fromkeys(("f32_f32_f32", "f64_f64_f64", "tf32_tf32_f32_x3", "bf16_bf16_f32_x6"), Precision.FULL),
    **dict.fromkeys(("tf32_tf32_f32", "bf16_bf16_f32_x3"), Precision.TF32),
    **dict.fromkeys(("bfloat16", "bf16_bf16_f32"), Precision.BF16),
    "f16_f16_f32": Precision.FP16,
}
"""On a GPU, JAX's own default for float32 is TF32."""
_FROM_THE_COARSEST = Precision.BF16, Precision.FP16, Precision.TF32, Precision.FULL, Precision.STRICT


def run(invocation: Invocation) -> Any:
    keywords = dict(invocation.keywords)
    if (given := keywords.pop("precision", None)) is not None:
        each = map(_precision, given if isinstance(given, tuple | list) else [given])
        keywords["precision"] = max(each, key=_FROM_THE_COARSEST.index, default=Precision.FULL)
    if (preferred := keywords.pop("preferred_element_type", None)) is None:
        return _with_promotion(replace(invocation, keywords=keywords))
    if keywords.get("dtype") is not None or invocation.out is not None:
        raise InvalidTypeError("preferred_element_type= cannot be given with dtype= or out=")
    dtype = LIBRARY.result_dtype(dtypes.native(dtypes.parse_dtype(preferred)))
    invocation = _with_jax_arrays(replace(invocation, keywords=keywords | {"dtype": dtype}))
    if all(dtypes.can_cast(x.dtype, dtype) for x in invocation.inputs if isinstance(x, jax.Array)):
        keywords["dtype"] = dtype
    return _with_promotion(replace(invocation, keywords=keywords)).astype(dtype)


def _precision(value: Any) -> Precision:
    name = value.name if isinstance(value, jax.lax.Precision | jax.lax.DotAlgorithmPreset) else value
    return _PRECISIONS.get(str(name).lower()) or Precision.parse(value, "precision")


def _with_promotion(invocation: Invocation) -> Any:
    """Promote as NumPy does, unless that gives a dtype that JAX does not have. Then promote as JAX does."""
    source, keywords, is_traced = invocation.source, invocation.keywords, _is_traced(invocation)
    if is_traced and (invocation.out is not None or invocation.stream is not None):
        raise InvalidValueError("JAX transforms this call, so it runs on XLA's buffers and takes no out= or stream=")
    if is_traced or (invocation.out is None and any(isinstance(x, np.ndarray) for x in invocation.inputs)):
        invocation = _with_jax_arrays(invocation)
    try:
        return _run(invocation)
    except UnavailableDtypeError:
        if not invocation.is_function or keywords.get("dtype") is not None:
            raise
    invocation = _with_jax_arrays(invocation)
    if source is not Map:
        common = jnp.result_type(*[x for x in invocation.inputs if isinstance(x, jax.Array)])
        invocation.inputs = [x.astype(common) if isinstance(x, jax.Array) else x for x in invocation.inputs]
    try:
        return _run(invocation)
    except UnavailableDtypeError as error:
        return _run(replace(invocation, keywords={**keywords, "dtype": LIBRARY.result_dtype(error.dtype)}))


def _run(invocation: Invocation) -> Any:
    arrays = [x for x in (*invocation.inputs, *invocation.scalars) if isinstance(x, jax.Array)]
    if invocation.out is not None or invocation.stream is not None or can_run_now(arrays):
        return invocations.execute(invocation)
    invocation = invocation if _is_traced(invocation) else _with_jax_arrays(invocation)
    results = jax_primitive.bind(*_recipe_of(invocation))
    return results if isinstance(invocation.source, FlatProgram) else results[0]


def _is_traced(invocation: Invocation) -> bool:
    return any(isinstance(x, jax.Array) and not is_on_one_device(x) for x in (*invocation.inputs, *invocation.scalars))


def _recipe_of(invocation: Invocation) -> tuple[Recipe, list[Any], list[Any]]:
    if (values := invocations.split_values(invocation, jax.Array)) is None:
        raise InvalidTypeError("an array is JAX's, so the others must be JAX's or NumPy's, and a scalar a number")
    roles = values[0]._replace(
        inputs=tuple(map(_role, values[0].inputs, invocation.inputs, _scalar_places(invocation)))
    )
    name, keywords = invocations.name_of_source(invocation.source), invocations.with_defaults(invocation)
    if (text := invocations.write_source(name, invocation.expression, keywords, roles)) is None:
        raise InvalidValueError("a JAX result is in C order, and under a transformation the options must be plain data")
    return Recipe(invocations.source_for(text)), values[1], values[2]


def _role(role: Any, value: Any, takes_scalar: bool) -> Any:
    return TRACED_NUMBER if takes_scalar and role == ARRAY and is_traced_number(value) else role


def _scalar_places(invocation: Invocation) -> Iterator[bool]:
    """For each input, whether a map takes a Python number there."""
    roles = invocation.source._roles if isinstance(invocation.source, Map) else ()
    return chain((role is not None for role in roles), repeat(invocation.source is Map))


def _with_jax_arrays(invocation: Invocation) -> Invocation:
    """Give other arrays the device of JAX's, and the dtype that JAX gives them. A traced number stays a number."""
    source, arrays = invocation.source, [x for x in invocation.inputs if isinstance(x, jax.Array)]
    strong, concrete = [x for x in arrays if not is_traced_number(x)], list(filter(is_on_one_device, arrays))
    # In a contraction, a Python number is an array of 64 bits, as it is in `numpy.einsum`.
    is_wide = source._is_contraction and jax.config.jax_enable_x64
    yields = invocation.is_function and strong and source is not Map and not is_wide
    asked: list[Any] = [] if (dtype := invocation.keywords.get("dtype")) is None else [dtypes.parse_dtype(dtype)]
    if any(str(invocation.keywords.get(name)).lower() in ("div", "safe_div") for name in ("op_ac", "op_ab", "op_abc")):
        asked.append(1.0)  # Integers are divided as floats, so the divisor need not fit the dividend's type.

    def convert(array: np.ndarray) -> Any:
        layout_of(array, 0)  # This refuses a masked array.
        array = np.asarray(array, dtypes.native(dtypes.parse_dtype(array.dtype, "an array's dtype")))
        return jax.device_put(array, concrete[0].device) if concrete else jnp.asarray(array)

    def promoted(x: Any) -> Any:
        if yields and (is_traced_number(x) or (source._is_contraction and type(x) in (int, float, complex))):
            return jnp.asarray(x, jnp.result_type(*strong, *asked, x))
        return convert(x) if isinstance(x, np.ndarray) else x

    inputs = list(map(promoted, invocation.inputs))
    return invocations.with_literals_as_arrays(replace(invocation, inputs=inputs), convert)
