"""Copying operands between any library, layout and device, for an operation's own use."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensorops.api.permutation import Permutation
from tensorops.base.layout import ANYWHERE, HOST
from tensorops.base.spec import RawTensor
from tensorops.compiler.constants import Constants
from tensorops.runtime.arrays import layout_of
from tensorops.runtime.device import Device

PLAIN_OPTIONS: dict[str, Any] = {"autotune": "incremental", "engine": None, "algorithm": "default", "jit": False}
"""Options for internal operations. They override the user's defaults, and avoid compiling where possible."""


def copy_all(pairs: Iterable[tuple[Any, Any]], device: str) -> None:
    """Copy each source to its target, and wait. Either may be on the host or on `device`."""
    copiers: dict[object, Permutation] = {}
    for source, target in pairs:
        layouts = layout_of(source, 0), layout_of(target, 0)
        if layouts not in copiers:
            modes, place = range(len(layouts[0].shape)), device if device in [x.device for x in layouts] else HOST
            copiers[layouts] = Permutation(
                source, modes, modes, out=target, device=place, blocking=True, **PLAIN_OPTIONS
            )
        copiers[layouts].execute(source, out=target)


def copies_on(device: Device, tensors: Mapping[int, RawTensor]) -> Constants:
    """Copies without gaps. A broadcast axis still takes no room."""
    layouts = {n: tensor.layout.repacked(device.name)._replace(pending=()) for n, tensor in tensors.items()}
    copies = Constants(layouts, device)
    copy_all(zip(map(stored, tensors.values()), map(stored, copies.tensors.values()), strict=True), device.name)
    return copies


def stored(tensor: RawTensor) -> RawTensor:
    """Return the tensor with each broadcast axis cut to one element."""
    device = HOST if tensor.layout.device == ANYWHERE else tensor.layout.device
    return RawTensor(tensor.layout._replace(shape=tensor.layout.stored_shape, device=device), tensor.pointer)
