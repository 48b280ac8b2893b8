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
    """A tensor's shape, dtype, strides and device, without its data. That is enough to build and plan an operation.

    Parameters
    ----------
    shape
        The extent of each axis.
    dtype
        The type of the elements.
    strides
        The step along each axis, in elements. By default the tensor is packed.
    order
        How a tensor without `strides` is packed: `"C"` for row-major, or `"F"` for column-major.
    device
        `"cpu"` or `"cuda:N"`. `"cuda"` means `"cuda:0"`.

    Raises
    ------
    ValueError
        If an extent is negative, there is not one stride for each axis, or `order` or `device` is wrong.
    TypeError
        If `shape` or `strides` does not hold integers, or the dtype is not supported.

    Examples
    --------
    >>> spec = to.TensorSpec((2, 3), "float32", order="F")
    >>> spec.strides
    (1, 2)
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
        """Wrap a raw address as a tensor of this description, to pass to `execute`.

        Keep that memory alive until the work ends. A call with such an operand needs `out`.

        Parameters
        ----------
        pointer
            The address of element (0, ..., 0).

        Returns
        -------
        RawTensor
            An operand, or an `out`.

        Raises
        ------
        ValueError
            If the address is negative, too large, or null for a tensor that has elements.
        TypeError
            If the address is not an integer.

        Examples
        --------
        >>> a, spec = np.arange(3.0), to.TensorSpec(3, "float64")
        >>> float(to.Reduction("i->", spec).execute(spec.at(a.ctypes.data), out=np.empty(())))
        3.0
        """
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
