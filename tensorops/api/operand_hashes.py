"""Hashes of operands' values, which depend on neither their strides, their byte order nor their device."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tensorops.api.copies import copy_all, stored
from tensorops.base import dtypes
from tensorops.base.layout import alignment_of
from tensorops.base.spec import RawTensor

_PIECE_BYTES = 2**20
_X87_FRACTION_BITS, _X87_BYTES = 63, 10


def hashes_of(operands: Sequence[RawTensor], device: str) -> list[str]:
    """The SHA-256 of each one's stored shape and of its elements in C order. No operand is copied whole."""
    tensors = list(map(stored, operands))
    hashes = [hashlib.sha256(str(list(tensor.layout.shape)).encode()) for tensor in tensors]

    def copies() -> Iterator[tuple[RawTensor, np.ndarray]]:
        for tensor, running in zip(tensors, hashes, strict=True):
            for piece in _pieces(tensor):
                yield piece, (values := np.empty(piece.layout.shape, dtypes.native(piece.layout.dtype)))
                running.update(_significant_bytes(values).data)

    copy_all(copies(), device)
    return [running.hexdigest() for running in hashes]


def _pieces(tensor: RawTensor) -> Iterator[RawTensor]:
    layout = tensor.layout
    if layout.nbytes <= _PIECE_BYTES:
        yield tensor
        return
    axis, extent = next((axis, extent) for axis, extent in enumerate(layout.shape) if extent > 1)
    length = max(1, _PIECE_BYTES * extent // layout.nbytes)
    alignment = math.gcd(layout.alignment, alignment_of(length * layout.strides[axis]))
    for start in range(0, extent, length):
        shape = (*layout.shape[:axis], min(length, extent - start), *layout.shape[axis + 1 :])
        piece = layout._replace(shape=shape, alignment=alignment)
        yield from _pieces(RawTensor(piece, tensor.pointer + start * layout.strides[axis]))


def _significant_bytes(values: np.ndarray) -> np.ndarray:
    """An x86 long double is padded with bytes that hold whatever was there before."""
    raw, real = values.reshape(-1).view(np.uint8), dtypes.real_part(values.dtype)
    is_padded = real.itemsize > _X87_BYTES and np.finfo(real).nmant == _X87_FRACTION_BITS
    return raw.reshape(-1, real.itemsize)[:, :_X87_BYTES].copy() if is_padded else raw
