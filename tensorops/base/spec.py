"""Tensors described without their data."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tensorops.base.choices import NamedChoice
from tensorops.base.dtypes import DType, parse_dtype
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import HOST, Layout, alignment_of, packed_strides, parse_device
from tensorops.base.limits import check_nesting


class _MemoryOrder(NamedChoice):
    """The values of `order`: row-major or column-major."""

    C = "c"
    F = "f"


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor's shape, dtype, strides (in elements) and device: enough to plan with.

    Without `strides` the tensor is packed, row-major for `order="C"` and column-major for `order="F"`.
    """

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    device: str

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: Any,
        *,
        strides: Iterable[int] | None = None,
        order: str = "C",
        device: str = HOST,
    ) -> None:
        for name, value in (("shape", shape), ("dtype", dtype), ("strides", strides), ("device", device)):
            check_nesting(value, name)
        shape = _integers(shape, "shape")
        if any(extent < 0 for extent in shape):
            raise InvalidValueError(f"shape {shape} has a negative extent")
        axes = range(len(shape))
        packed = packed_strides(shape, 1, axes if _MemoryOrder.parse(order, "order") is _MemoryOrder.C else axes[::-1])
        strides = packed if strides is None else _integers(strides, "strides")
        if len(strides) != len(shape):
            raise InvalidValueError(f"strides {strides} do not give one stride for each axis of shape {shape}")
        vars(self).update(shape=shape, dtype=parse_dtype(dtype), strides=strides, device=parse_device(device))

    def at(self, pointer: int) -> "RawTensor":
        """Wrap the address of element (0, ..., 0). The caller keeps that memory alive until the work ends."""
        try:
            address = operator.index(pointer)
        except TypeError:
            raise InvalidTypeError(f"a pointer is an integer address, not {type(pointer).__name__}") from None
        if not 0 <= address < 2**63 or (address == 0 and 0 not in self.shape):
            raise InvalidValueError(f"{address} is not a usable address")
        layout = spec_layout(self)
        return RawTensor(layout if self.device == HOST else layout._replace(alignment=alignment_of(address)), address)


@dataclass(frozen=True)
class RawTensor:
    """A tensor at a raw address, from `TensorSpec.at`."""

    layout: Layout
    pointer: int


def spec_layout(spec: TensorSpec) -> Layout:
    return Layout(spec.shape, tuple(stride * spec.dtype.itemsize for stride in spec.strides), spec.dtype, spec.device)


def _integers(values: Any, name: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if isinstance(values, Iterable) else [values]))
    except TypeError:
        raise InvalidTypeError(f"{name} must be a sequence of integers, not {values!r}") from None
