"""`BlockTensor`: a block-sparse tensor, as a structure and one flat array."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, final

import numpy as np

from tensorops.base import dtypes, limits
from tensorops.base.block_structure import BlockStructure, Sections
from tensorops.base.dtypes import DType
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.forking import import_module
from tensorops.base.layout import HOST
from tensorops.runtime.recording import Traceable, is_tensor, traceable_among

Coordinates = tuple[int, ...]


def block_calls() -> Any:
    """The module that computes with these tensors. It builds on `Program`, and so loads when it is first needed."""
    return import_module("tensorops.api.block_calls")


@final
@dataclass(init=False, repr=False, eq=False, frozen=True)
class BlockTensor:
    """A tensor whose modes are cut into sections, and which stores only some of the blocks that result.

    It means its dense form, except that an absent block hides the NaNs and infinities that it meets. `einsum`,
    `contract`, `Contraction`, `permute`, programs, and `svd`, `qr` and `eigh` of `linalg` take it. Two of them can be
    added and subtracted, which unites their blocks, and one can be multiplied or divided by a number.

    Parameters
    ----------
    sections
        For each mode, the extents of its sections. An extent may be 0.
    blocks
        The stored blocks by their coordinates, which number a section of each mode. They are copied. All are NumPy
        arrays or lists, or all are CuPy or PyTorch arrays on one device.
    dtype
        float32, float64, complex64 or complex128. The default is the blocks' promoted dtype, and float64 for integers.

    Attributes
    ----------
    data : array
        The blocks by sorted coordinates, each in C order, in one flat array with no padding.
    structure
        The sections and the coordinates. Tensors with the same ones share it.

    Raises
    ------
    ValueError
        If a block has the wrong shape, is out of range or is on another device than the first.
    TypeError
        If a block or the dtype is of a kind that is not supported.

    Examples
    --------
    >>> a = to.BlockTensor([[1, 2], [2, 1]], {(0, 0): [[1, 2]], (1, 1): [[3], [4]]})
    >>> a.to_dense().tolist()
    [[1.0, 2.0, 0.0], [0.0, 0.0, 3.0], [0.0, 0.0, 4.0]]
    >>> {where: block.tolist() for where, block in to.einsum("ij,kj->ik", a, a).blocks.items()}
    {(0, 0): [[5.0]], (1, 1): [[9.0, 12.0], [12.0, 16.0]]}
    """

    structure: BlockStructure
    data: Any

    def __init__(self, sections: Sequence[Sequence[int]], blocks: Mapping[Coordinates, Any], dtype: Any = None) -> None:
        cuts = read_sections(sections)
        if not isinstance(blocks, Mapping):
            raise InvalidTypeError(f"blocks must map coordinates to arrays, and is a {type(blocks).__name__}")
        named = sorted(((_read_coordinates(key, cuts), block) for key, block in blocks.items()), key=lambda x: x[0])
        structure = BlockStructure.of(cuts, [where for where, _ in named])
        if len(structure) < len(named):
            raise InvalidValueError("two of the blocks have the same coordinates")
        arrays = [_read_block(*one, tuple(shape)) for one, shape in zip(named, structure.shapes.tolist(), strict=True)]
        for (where, _), array in zip(named, arrays, strict=True):
            if _kind_of(array) != _kind_of(arrays[0]):
                raise InvalidValueError(
                    f"block {where} is {_kind_of(array)}, but block {named[0][0]} is {_kind_of(arrays[0])}"
                )
        vars(self).update(structure=structure, data=_joined(arrays, dtype))

    @classmethod
    def from_flat(cls, structure: BlockStructure, data: Any) -> BlockTensor:
        """Wrap flat data, with no check and no copy. `with_data` is the checked way."""
        tensor = object.__new__(cls)
        vars(tensor).update(structure=structure, data=data)
        return tensor

    @classmethod
    def from_dense(cls, dense: Any, sections: Sequence[Sequence[int]]) -> BlockTensor:
        """Cut a dense array into these sections, and keep the blocks that are not all zero.

        Parameters
        ----------
        dense
            A NumPy, CuPy or PyTorch array.
        sections
            For each mode, the extents of its sections. They add up to the mode's extent.

        Returns
        -------
        BlockTensor
            It holds a copy, on the same device.
        """
        cuts, dense = read_sections(sections), _as_array(dense, "the dense array")
        if tuple(dense.shape) != tuple(map(sum, cuts)):
            raise InvalidValueError(
                f"the dense array has shape {tuple(dense.shape)}, but the sections add up to {tuple(map(sum, cuts))}"
            )
        nonzero = dense != 0
        if not isinstance(dense, np.ndarray):
            nonzero = nonzero.cpu().numpy() if is_tensor(dense) else nonzero.get()
        filled = [np.flatnonzero(own) for own in cuts]
        for axis, own in enumerate(cuts if nonzero.size else ()):
            nonzero = np.logical_or.reduceat(nonzero, np.cumsum([0, *own])[filled[axis]], axis)
        found = np.argwhere(nonzero)
        for axis, numbers in enumerate(filled):
            found[:, axis] = numbers[found[:, axis]]
        flat = _joined([dense], None, copies=False)
        return cls.from_flat(BlockStructure.of(cuts, found, is_dense=True), flat)._moved(BlockStructure.of(cuts, found))

    @property
    def sections(self) -> Sections:
        """For each mode, the extents of its sections."""
        return self.structure.sections

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense form."""
        return self.structure.shape

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.structure.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of `data`."""
        return self.data.dtype

    @property
    def blocks(self) -> Mapping[Coordinates, Any]:
        """The stored blocks by their sorted coordinates, as views of `data`."""
        return _Blocks(self)

    def __repr__(self) -> str:
        stored = f"{len(self.structure):,} blocks, {self.structure.size:,} elements"
        return f"<BlockTensor {self.dtype}{list(self.shape)}: {stored}>"

    def with_data(self, flat: Any) -> BlockTensor:
        """Return the same structure on other data, which is not copied.

        Parameters
        ----------
        flat
            An array as long as `data`, of any supported dtype and on any device.

        Returns
        -------
        BlockTensor
            Its `data` is `flat`.
        """
        flat = flat if isinstance(flat, Traceable) else _as_array(flat, "the data")
        if tuple(flat.shape) != (self.structure.size,):
            raise InvalidValueError(f"the data has shape {tuple(flat.shape)}, not ({self.structure.size},)")
        checked_dtype(dtype_of(flat))
        return BlockTensor.from_flat(self.structure, flat)

    def to_dense(self) -> Any:
        """Return the dense form, as a new array of the same kind as `data`."""
        dense = BlockStructure.of(self.sections, self.structure.coordinates, is_dense=True)
        return self._moved(dense).data.reshape(self.shape)

    def conj(self) -> BlockTensor:
        """Return the complex conjugate, as a new tensor."""
        data = self.data.conj() if dtype_of(self.data).kind == "c" else +self.data
        data = data.resolve_conj() if is_tensor(data) else data
        return self.with_data(data.clone() if data is self.data and is_tensor(data) else data)

    def transpose(self, *axes: Any) -> BlockTensor:
        """Return a new tensor with the modes in another order.

        Parameters
        ----------
        *axes
            As for NumPy: the old axis for each new one, or one sequence of those. By default they are reversed.

        Returns
        -------
        BlockTensor
            It holds a copy.
        """
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence | np.ndarray | None) else axes or None
        try:
            order = np.lib.array_utils.normalize_axis_tuple(
                range(self.ndim)[::-1] if given is None else given, self.ndim
            )
        except (TypeError, ValueError, IndexError):
            order = None
        if order is None or len(order) != self.ndim:
            raise InvalidValueError(f"axes={given!r} is not an order of the tensor's {self.ndim} modes")
        sections = [self.sections[axis] for axis in order]
        return self._moved(BlockStructure.of(sections, self.structure.coordinates[:, order]), order)

    def _moved(self, structure: BlockStructure, order: Sequence[int] | None = None) -> BlockTensor:
        return block_calls().moved(self, structure, tuple(range(self.ndim) if order is None else order))

    def _combined(self, other: Any, combine: Any) -> BlockTensor:
        if not isinstance(other, BlockTensor):
            raise InvalidTypeError(
                f"a BlockTensor can be added only to another, since this {type(other).__name__} would fill its absent "
                "blocks; use to_dense or from_dense"
            )
        if other.sections != self.sections:
            raise InvalidValueError(f"the sections {self.sections} and {other.sections} differ")
        if _kind_of(self.data) != _kind_of(other.data) and traceable_among(self.data, other.data) is None:
            raise InvalidValueError(
                f"one tensor's data is {_kind_of(self.data)}, and the other's {_kind_of(other.data)}"
            )
        both = self.structure | other.structure
        own, others = (x if x.structure == both else x._moved(both) for x in (self, other))
        return BlockTensor.from_flat(both, combine(own.data, others.data))

    def _scaled(self, number: Any, scale: Any) -> BlockTensor:
        if getattr(number, "ndim", 0) or not (isinstance(number, int | float | complex) or hasattr(number, "dtype")):
            raise InvalidTypeError(f"a BlockTensor can be scaled only by a number, not a {type(number).__name__}")
        return self.with_data(scale(self.data, number))

    def __add__(self, other: BlockTensor) -> BlockTensor:
        return self._combined(other, operator.add)

    def __radd__(self, other: Any) -> BlockTensor:
        """Python's `sum` starts from the integer 0."""
        return self * 1 if type(other) is int and not other else self + other

    def __sub__(self, other: BlockTensor) -> BlockTensor:
        return self._combined(other, operator.sub)

    def __rsub__(self, other: Any) -> BlockTensor:
        return -self + other

    def __neg__(self) -> BlockTensor:
        return BlockTensor.from_flat(self.structure, -self.data)

    def __mul__(self, number: Any) -> BlockTensor:
        return self._scaled(number, operator.mul)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> BlockTensor:
        return self._scaled(number, operator.truediv)

    __array_ufunc__ = None  # NumPy's scalars then leave `*` to this class, and its ufuncs raise a TypeError.

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidTypeError("this does not take a BlockTensor, which is never made dense unasked; call to_dense")


def has_blocks(operands: Sequence[Any]) -> bool:
    for operand in operands:  # noqa: SIM110  # Every call asks, and a loop is quicker than a generator.
        if type(operand) is BlockTensor:
            return True
    return False


class _Blocks(Mapping[Coordinates, Any]):
    def __init__(self, tensor: BlockTensor) -> None:
        self._structure, self._data = tensor.structure, tensor.data

    def __len__(self) -> int:
        return len(self._structure)

    def __iter__(self) -> Iterator[Coordinates]:
        return iter(self._structure.numbers)

    def __getitem__(self, where: Coordinates) -> Any:
        structure, number = self._structure, self._structure.numbers[where if isinstance(where, tuple) else (where,)]
        start, stop = structure.offsets[number : number + 2].tolist()
        return self._data[start:stop].reshape(tuple(structure.shapes[number].tolist()))

    def __repr__(self) -> str:
        return repr(dict(self))


def read_sections(sections: Any) -> Sections:
    try:
        cuts = tuple(tuple(map(operator.index, own)) for own in sections)
    except TypeError:
        raise InvalidTypeError("sections must list each mode's extents as integers, such as [[2, 3], [4, 1]]") from None
    limits.MODES.check(len(cuts), "a block-sparse tensor")
    for mode, own in enumerate(cuts):
        if min(own, default=0) < 0 or sum(own) >= 2**63:
            raise InvalidValueError(
                f"mode {mode} has the sections {list(own)}, whose extents are negative or too large"
            )
    return cuts


def _read_coordinates(key: Any, sections: Sections) -> Coordinates:
    try:
        where = tuple(map(operator.index, key if isinstance(key, tuple) else (key,)))
    except TypeError:
        raise InvalidTypeError(f"block {key!r} needs a tuple of integers as its coordinates") from None
    counts = tuple(map(len, sections))
    if len(where) != len(counts) or not all(0 <= n < count for n, count in zip(where, counts, strict=True)):
        raise InvalidValueError(f"block {where} is out of range, as the modes have {counts} sections")
    return where


def _as_array(value: Any, name: str) -> Any:
    if is_tensor(value) or (hasattr(value, "__cuda_array_interface__") and type(value).__module__.startswith("cupy")):
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"{name} is not a NumPy, CuPy or PyTorch array: {error}") from error
    if array.dtype.kind not in "biufc":
        raise InvalidTypeError(f"{name} holds {array.dtype}, and not numbers")
    return array


def _read_block(where: Coordinates, block: Any, shape: tuple[int, ...]) -> Any:
    array = _as_array(block, f"block {where}")
    if tuple(array.shape) != shape:
        raise InvalidValueError(f"block {where} has shape {tuple(array.shape)}, but its sections make it {shape}")
    return array


def _kind_of(array: Any) -> str:
    library = type(array).__module__.partition(".")[0] if not is_tensor(array) else "torch"
    return f"a {library} array on {getattr(array, 'device', HOST)}"


def dtype_of(array: Any) -> DType:
    return dtypes.native(dtypes.parse_dtype(array.dtype))


def checked_dtype(dtype: DType) -> DType:
    if dtype not in dtypes.BLAS_TYPES:
        raise InvalidTypeError(f"block-sparse tensors are float32, float64, complex64 or complex128, and not {dtype}")
    return dtype


def _joined(arrays: Sequence[Any], dtype: Any, copies: bool = True) -> Any:
    """One flat array of the same kind as these."""
    if dtype is None:
        dtype = dtypes.promote(list({dtype_of(array) for array in arrays} or [dtypes.FLOAT64]))
        dtype = dtype if dtypes.is_inexact(dtype) else dtypes.FLOAT64
    dtype = checked_dtype(dtypes.parse_dtype(dtype))
    if dtype.kind != "c" and any(dtype_of(array).kind == "c" for array in arrays):
        raise InvalidTypeError(f"complex blocks cannot be stored as {dtype}")
    if not arrays:
        return np.zeros(0, dtype)
    library = import_module("torch" if is_tensor(arrays[0]) else type(arrays[0]).__module__.partition(".")[0])
    if is_tensor(arrays[0]):
        flat = [array.reshape(-1).to(getattr(library, dtype.name)) for array in arrays]
    else:
        flat = [array.reshape(-1).astype(dtype, copy=False) for array in arrays]
    return library.concatenate(flat) if copies else flat[0]
