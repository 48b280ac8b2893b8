"""Running a recipe under `jit` with our own engines, on XLA's buffers and stream, with no copy and no wait."""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from tensorops.base.dtypes import COMPLEX64, FLOAT32, is_bfloat16
from tensorops.base.forking import import_module
from tensorops.base.layout import HOST, Layout, alignment_of, packed_layout
from tensorops.base.options import Autotune, Precision
from tensorops.base.spec import RawTensor
from tensorops.compiler.programs.nodes import modes_of
from tensorops.ir.computation import Einsum
from tensorops.runtime.recording import caller_keeps_arrays
from tensorops.transforms import fixed_shapes
from tensorops.transforms.recipes import Recipe
from tensorops.transforms.sources import ArrayType

_LEAST_HOST_FLOPS, _LEAST_HOST_FLOPS_A_BYTE = 1e8, 4
_LEAST_GPU_FLOPS, _LEAST_SINGLE_FLOPS, _LEAST_SINGLE_BYTES = 1e11, 2e9, 2**27


def pays(recipe: Recipe, types: Sequence[ArrayType], numbers: Sequence[Any], platform: str) -> bool:
    """Whether our engines can run a recipe here, and either the user asks for them or they gain more than they cost."""
    source, options = recipe.source, recipe.source.options()
    if not (
        platform == HOST
        or (platform == "cuda" and find_spec("cupy") and find_spec("cuda") and find_spec("cuda.bindings"))
    ):
        return False
    places = [options.device, source.constants and source.constants.device]
    if not all(one.is_concrete for one in types) or any(x and x.partition(":")[0] != platform for x in places):
        return False
    spec = recipe.spec(types, numbers)
    if not any(one.layout.nbytes for one in spec.results):
        return False
    if (
        options.required_engine
        or options.autotune is Autotune.MEASURE
        or options.deterministic
        or spec.memory_limit is not None
    ):
        return True
    return _gains(recipe, types, numbers, platform)


def _gains(recipe: Recipe, types: Sequence[ArrayType], numbers: Sequence[Any], platform: str) -> bool:
    """XLA fuses elementwise work with its neighbours, which a callback would prevent. So only products can gain.

    On the CPU, they must be bound by arithmetic, where BLAS is quicker than XLA's code. On a GPU, XLA is slow at
    products in full single precision, unless it can fuse them. Any other must last long enough to hide the callback.
    """
    flops, nbytes = recipe.matrix_flops(types, numbers), recipe.bytes_moved(types, numbers)
    if platform == HOST:
        return flops >= max(_LEAST_HOST_FLOPS, _LEAST_HOST_FLOPS_A_BYTE * nbytes)
    options = recipe.source.options()
    is_slow_in_xla = options.precision is Precision.FULL and any(
        node.dtype in (FLOAT32, COMPLEX64) and not _xla_fuses(node) for node in recipe.summed_products(types, numbers)
    )
    if is_slow_in_xla and fixed_shapes.serves(recipe, types, options.device or platform):
        return flops >= _LEAST_SINGLE_FLOPS or nbytes >= _LEAST_SINGLE_BYTES
    return flops >= _LEAST_GPU_FLOPS


def _xla_fuses(product: Einsum) -> bool:
    """Whether one operand has all the modes, with the summed or the kept ones adjacent. Otherwise XLA may copy it."""
    largest = max((operand.modes for operand in product.operands), key=len)
    runs = list(groupby(mode in product.reduced_modes for mode in largest))
    return len(set(largest)) == len(modes_of(product)) and len(runs) <= 3


def run(recipe: Recipe, types: Sequence[ArrayType], numbers: Sequence[Any], platform: str, *arrays: Any) -> list[Any]:
    """An input whose values do not matter is not passed, so XLA need not keep it, or even compute it."""
    reads = recipe.reads(types, numbers)
    results = [ArrayType(one.layout.shape, one.value.dtype) for one in recipe.spec(types, numbers).returned]
    layouts = [packed_layout(*one, HOST) for one in (*types, *results)]
    layouts = [
        x._replace(strides=(0,) * len(x.shape)) if n < len(types) and not reads[n] else x for n, x in enumerate(layouts)
    ]

    known: dict[int, fixed_shapes.FixedCall | None] = {}

    def checked(addresses: Sequence[int], stream: int) -> None:
        device = HOST if platform == HOST else _gpu_of(max(addresses[len(types) :]))
        tensors = [RawTensor(_placed(layout, device, at), at) for layout, at in zip(layouts, addresses, strict=True)]
        inputs, outs = tensors[: len(types)], tensors[len(types) :]
        fixed = known[stream] = fixed_shapes.call_for(recipe, (tuple(types), device), inputs, numbers)
        (fixed or recipe).run(inputs, numbers, outs, None if platform == HOST else stream)

    def callback(context: Any, outs: Sequence[Any], *buffers: Any) -> None:
        given, addresses = iter(buffers), list(map(address_of, outs))
        spare, stream = max(addresses), 0 if platform == HOST else context.stream
        addresses[:0] = [address_of(next(given)) if is_read else spare for is_read in reads]
        token = caller_keeps_arrays.set(True)
        try:
            if not ((fixed := known.get(stream)) and fixed.try_launch(addresses, numbers, stream)):
                checked(addresses, stream)
        finally:
            caller_keeps_arrays.reset(token)

    address_of = _host_address if platform == HOST else _gpu_address
    shapes = [jax.ShapeDtypeStruct(shape, _carried(dtype)) for shape, dtype in results]
    passed = [x.view(_carried(x.dtype)) for x, is_read in zip(arrays, reads, strict=True) if is_read]
    return [x.view(one.dtype) for x, one in zip(buffer_callback(callback, shapes)(*passed), results, strict=True)]


def _carried(dtype: Any) -> Any:
    """The array interfaces have no name for bfloat16."""
    return jnp.uint16 if is_bfloat16(dtype) else dtype


def _host_address(buffer: Any) -> int:
    return np.asarray(buffer).ctypes.data


def _gpu_address(buffer: Any) -> int:
    return buffer.__cuda_array_interface__["data"][0]


def _gpu_of(address: int) -> str:
    return f"cuda:{import_module('cupy').cuda.runtime.pointerGetAttributes(address).device}"


def _placed(layout: Layout, device: str, address: int) -> Layout:
    return layout if device == HOST else layout._replace(device=device, alignment=alignment_of(address))
