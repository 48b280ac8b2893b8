"""Putting a plan's tables on the device together, since each allocation and each copy waits for the driver."""

import numpy as np

from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import round_up
from tensorops.runtime.device import Block, Device


class Uploads:
    """Tables that are waiting to be sent. Those that go together share one block, which lives as long as any does.

    It has no lock, so a decision that `compiles`, and is therefore built on another thread, must not use it.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._waiting, self._nbytes = device, list[tuple[Block, int, np.ndarray]](), 0

    def add(self, table: np.ndarray) -> Block:
        """Return the table's place, which has no address until `send`."""
        place = Block(0)
        if table.size:
            start = round_up(self._nbytes, FULL_ALIGNMENT)
            self._waiting.append((place, start, table))
            self._nbytes = start + table.nbytes
        return place

    def send(self) -> None:
        if self._waiting:
            block, joined = self._device.hold(self._nbytes, "table of blocks"), np.zeros(self._nbytes, np.uint8)
            for place, start, table in self._waiting:
                joined[start : start + table.nbytes] = table.view(np.uint8)
                place.pointer, place.owner = block.pointer + start, block
            self._device.write(block.pointer, joined)
            self._waiting, self._nbytes = [], 0
