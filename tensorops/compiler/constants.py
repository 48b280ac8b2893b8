"""An operation's own copies of its constant operands, and what is computed from them alone."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from tensorops.base.dtypes import BYTE
from tensorops.base.layout import Layout
from tensorops.base.spec import RawTensor
from tensorops.compiler.memory import offsets_of
from tensorops.compiler.schedule import Schedule, Storage
from tensorops.runtime.device import Block, Device
from tensorops.runtime.executable import Executable, Launch, Scalars


class Constants:
    """Device memory for the constant operands, whose packed layouts are given by position. The caller fills it."""

    def __init__(self, layouts: Mapping[int, Layout], device: Device) -> None:
        self.layouts, self._device = layouts, device
        *offsets, nbytes = offsets_of([math.prod(x.stored_shape) * x.dtype.itemsize for x in layouts.values()])
        self._block = device.hold(nbytes, "copy of the constants")
        self.tensors = {
            position: RawTensor(layout, self._block.pointer + offset)
            for (position, layout), offset in zip(layouts.items(), offsets, strict=True)
        }
        self._folded: WeakValueDictionary[Hashable, Block] = WeakValueDictionary()

    @property
    def device(self) -> str:
        return self._device.name

    def on_host(self, number: int) -> np.ndarray:
        """A copy of one tensor's memory."""
        layout = self.layouts[number]
        memory = np.empty(layout._replace(shape=layout.stored_shape).nbytes, BYTE)
        if memory.size:
            self._device.read(self.tensors[number].pointer, memory)
        return memory

    def viewed_as(self, tensors: Mapping[int, RawTensor]) -> "Constants":
        """The same memory, under other numbers or with other layouts."""
        other = copy.copy(self)
        other.tensors, other.layouts = dict(tensors), {number: one.layout for number, one in tensors.items()}
        other._folded = WeakValueDictionary()
        return other

    def bound_to(self, executable: Executable, schedule: Schedule, folding: Executable) -> Executable:
        """Return `executable` with the constants and the folded results appended to each call's pointers.

        `folding` computes those results once, and plans for other strides share them.
        """
        folded = schedule.buffers_in(Storage.FOLDED)
        steps = [(step.problem, step.scalars, *step.inputs, step.output) for step in schedule.folding]
        key = (*folded, *steps)
        *offsets, nbytes = offsets_of(buffer.nbytes for buffer in folded)
        known = self._folded.get(key)
        block = known or self._device.hold(nbytes, "result of the steps on constants")
        pointers = [*(tensor.pointer for tensor in self.tensors.values()), *(block.pointer + n for n in offsets)]
        if schedule.folding and not known:
            workspace = self._device.hold(folding.workspace_bytes, "workspace")
            with self._device.own_stream() as stream:
                no_arguments = [0] * len(schedule.buffers_in(Storage.ARGUMENT))
                folding.launcher(no_arguments + pointers, (), workspace.pointer, stream)()
            self._folded[key] = block
        return _WithConstants(executable, pointers, (self._block, block), executable.workspace_bytes)


@dataclass(frozen=True)
class _WithConstants:
    """An executable that appends the constants' pointers to each call's, and keeps their memory alive."""

    inner: Executable
    pointers: Sequence[int]
    blocks: tuple[Block, ...]
    workspace_bytes: int

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        launch = self.inner.launcher([*pointers, *self.pointers], scalars, workspace, stream)
        return lambda _keep_alive=self.blocks: launch()  # type: ignore[misc]
