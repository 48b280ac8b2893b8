"""JAX's arrays. Outside `jit` JAX exposes no stream, so a call waits for its operands and its own work."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from tensorops.base.dtypes import DType
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import ANYWHERE, FULL_ALIGNMENT, HOST, Layout, alignment_of, packed_layout, packed_strides
from tensorops.interop import versions
from tensorops.runtime.arrays import LayoutFields, Library
from tensorops.runtime.recording import NeedsFrameworkError

versions.require_version("jax", jax.__version__, versions.JAX, "JAX arrays")

_BUFFER_MAKERS_KEPT = 1024


class UnavailableDtypeError(InvalidTypeError):
    """A result has 64 bits, and `jax_enable_x64` is off."""

    dtype: DType


def check_available(dtype: DType) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        error = UnavailableDtypeError(f"the result is {dtype}, which JAX has only under jax_enable_x64")
        error.dtype = dtype
        raise error


def _name_of(device: Any) -> str:
    if device.platform not in ("cpu", "gpu"):
        raise InvalidValueError(f"a JAX array is on {device}, but only the CPU and CUDA work")
    return HOST if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"


def is_on_one_device(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and (array.is_deleted() or len(array.devices()) == 1)


def can_run_now(arrays: Sequence[Any]) -> bool:
    """Whether a result that we allocate would lie where JAX expects it. We know only one device for the CPU."""
    if not all(map(is_on_one_device, arrays)) or not jax.sharding.get_abstract_mesh().empty:
        return False
    devices = [x.device for x in arrays if not x.is_deleted()]
    return all(one.platform != HOST or one == jax.local_devices(backend=HOST)[0] for one in devices)


@lru_cache(_BUFFER_MAKERS_KEPT)
def _buffer_maker(shape: tuple[int, ...], dtype: DType, device: str) -> Any:
    """Return a function that allocates an array. It is precompiled, so it gives a real buffer even during tracing."""
    place = next(
        one for one in jax.local_devices(backend="cpu" if device == HOST else "gpu") if _name_of(one) == device
    )
    sharding = jax.sharding.SingleDeviceSharding(place)
    return jax.jit(lambda: jnp.empty(shape, dtype), out_shardings=sharding).lower().compile()


class _JaxFunctions:
    """See `Library.functions`. An index that is traced cannot be checked, so one out of range reads as NaN."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def converted(self, array: Any, dtype: DType) -> Any:
        return jnp.asarray(array).astype(jax.dtypes.canonicalize_dtype(dtype))

    def selected(self, array: Any, key: Any) -> Any:
        return array.at[key].get(mode="fill")

    def with_added(self, array: Any, key: Any, terms: Any) -> Any:
        return array.at[key].add(terms, mode="drop")

    def stored(self, result: Any, out: Any) -> Any:
        return result.astype(out.dtype)

    def packed(self, array: Any) -> Any:
        return array


class _Jax(Library):
    """The adapter for JAX arrays."""

    name = "JAX"
    is_immutable = sums_ellipsis = takes_numpy = True

    def describe(self, array: Any) -> tuple[LayoutFields, int]:
        if isinstance(array, jax.core.Tracer):
            raise NeedsFrameworkError(
                "an array is traced by jax.jit, jax.grad or the like, which JAX cannot follow through this call"
            )
        if array.is_deleted():
            raise InvalidValueError("a JAX array has been deleted or donated")
        if len(devices := array.devices()) > 1:
            raise InvalidValueError(f"a JAX array lies on {len(devices)} devices; put it on one with jax.device_put")
        device, pointer = _name_of(*devices), array.block_until_ready().unsafe_buffer_pointer()
        strides = packed_strides(array.shape, array.dtype.itemsize, array.format.layout.major_to_minor)
        alignment = FULL_ALIGNMENT if device == HOST else alignment_of(pointer)
        return (array.shape, strides, array.dtype, device, alignment, ()), pointer

    def layout(self, array: Any) -> LayoutFields:
        """A traced array has no device yet. One that is spread over several is left to XLA, as a traced one is."""
        if not is_on_one_device(array):
            if not all(type(extent) is int for extent in array.shape):
                raise InvalidTypeError(f"an operation or a program is for fixed shapes, not for {array.shape}")
            return packed_layout(array.shape, array.dtype, ANYWHERE)
        return self.describe(array)[0]

    def follows(self, array: Any) -> bool:
        return not is_on_one_device(array)

    def functions(self, like: Any) -> Any:
        return _JaxFunctions()

    def result_dtype(self, dtype: DType) -> DType:
        return jax.dtypes.canonicalize_dtype(dtype)

    def is_writable(self, array: Any) -> bool:
        return False

    def empty(self, layout: Layout) -> tuple[Any, int]:
        """Allocate a result. JAX arrays are immutable, but this one may be written because nobody has seen it yet."""
        shape, strides, dtype, device, *_ = layout
        check_available(dtype)
        axes = zip(shape, strides, packed_strides(shape, dtype.itemsize), strict=True)
        if layout.nbytes and any(extent > 1 and stride != packed for extent, stride, packed in axes):
            raise InvalidValueError("a JAX result is in C order, but another order was asked for")
        try:
            with jax.disable_jit(False):
                array = _buffer_maker(shape, dtype, device)().block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError from error
            raise
        return array, array.unsafe_buffer_pointer()


LIBRARY = _Jax()
