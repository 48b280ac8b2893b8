"""Device memory as ranges of addresses, and the check that none is reused while work may still touch it."""

import bisect
import ctypes
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

from tests.support.fake_cuda import machine

TOTAL_BYTES = 81559 * 2**20
GRAIN = 512
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3

_FIRST_ADDRESS = 2**60  # No host address is this high.
_MOST_STORED_BYTES = 2**24


@dataclass(eq=False)
class Allocation:
    """One lifetime of a block. When the pool hands the block out again, that is another allocation."""

    address: int
    nbytes: int
    device: int
    pool_stream: int | None = None
    """The stream whose pool it came from, or None if it came straight from the driver."""
    freed: bool = False
    users: list[machine.Work] = field(default_factory=list, repr=False)
    content: bytearray | None = field(default=None, repr=False)
    """Host memory that stands behind a small allocation once something is copied into it."""


_blocks: list[Allocation] = []
_pinned = weakref.WeakValueDictionary()
_reserved = [0] * machine.DEVICE_COUNT


def free_bytes():
    return TOTAL_BYTES - _reserved[machine.current_device()]


@machine.locked
def allocation_at(pointer):
    """The latest allocation that holds the address or ends at it, or None."""
    index = bisect.bisect_right(_blocks, pointer, key=lambda block: block.address) - 1
    return _blocks[index] if index >= 0 and pointer <= _blocks[index].address + _blocks[index].nbytes else None


@machine.locked
def allocate(nbytes, pool_stream=None):
    """The driver never uses an address twice, so a stale pointer is always recognised."""
    if nbytes > free_bytes():
        raise machine.CudaError(machine.Status.CUDA_ERROR_OUT_OF_MEMORY)
    address = _rounded(_blocks[-1].address + _blocks[-1].nbytes) + GRAIN if _blocks else _FIRST_ADDRESS
    _blocks.append(allocation := Allocation(address, nbytes, machine.current_device(), pool_stream))
    _reserved[allocation.device] += nbytes
    return allocation


def free(pointer, stream=None):
    """Free in the order of a stream, or without one after waiting for the whole device."""
    machine.check_allowed_during_capture()
    allocation = allocation_at(pointer)
    if stream is None:
        machine.finish()
    else:
        _check_users_precede({machine.submit(machine.Work(), stream)}, allocation, "freed")
    if allocation.freed:
        machine.faults.append(f"{allocation} is freed twice")
    allocation.freed = True
    _reserved[allocation.device] -= allocation.nbytes


def copy(target, source, nbytes, kind, stream):
    """An upload reads pageable memory at once, and a download to it waits. Pinned memory is used when the work ends."""
    if kind != DEVICE_TO_DEVICE and (block := _pinned.get(source if kind == HOST_TO_DEVICE else target)):
        machine.submit(_pinned_copy(target, source, nbytes, kind, weakref.ref(block)), stream)
        return
    if kind == HOST_TO_DEVICE:
        staged = ctypes.string_at(source, nbytes)
        work = machine.Work("upload", f"{nbytes} bytes", (target,), effect=lambda: _store(target, staged))
    elif kind == DEVICE_TO_HOST:
        work = machine.Work("download", f"{nbytes} bytes", (source,))
    else:
        work = machine.Work("copy", f"{nbytes} bytes", (source, target))
    machine.submit(work, stream)
    if kind == DEVICE_TO_HOST:
        machine.synchronize_stream(stream)
        ctypes.memmove(target, _load(source, nbytes), nbytes)


def allocate_pinned(nbytes):
    block = (ctypes.c_char * nbytes)()
    _pinned[ctypes.addressof(block)] = block
    return block


def _pinned_copy(target, source, nbytes, kind, reference):
    def effect():
        if (block := reference()) is None:
            machine.faults.append(f"the pinned memory of {work} is freed before that ends")
        elif kind == HOST_TO_DEVICE:
            _store(target, block[:nbytes])
        else:
            block[:nbytes] = _load(source, nbytes)

    name, pointer = ("upload", target) if kind == HOST_TO_DEVICE else ("download", source)
    work = machine.Work(name, f"{nbytes} bytes", (pointer,), effect=effect)
    return work


def _store(pointer, data):
    allocation = allocation_at(pointer)
    if allocation.nbytes <= _MOST_STORED_BYTES:
        allocation.content = allocation.content or bytearray(allocation.nbytes)
        allocation.content[pointer - allocation.address : pointer - allocation.address + len(data)] = data


def _load(pointer, nbytes):
    """What was uploaded there, or else zeros, since no launch writes anything."""
    allocation = allocation_at(pointer)
    return bytes((allocation.content or b"")[pointer - allocation.address :][:nbytes]).ljust(nbytes, b"\0")


class Pool:
    """Like CuPy's, it gives a freed block to the next request of that size on the stream that allocated it."""

    def __init__(self):
        self._free = defaultdict(list)

    @machine.locked
    def take(self, nbytes, stream):
        nbytes = _rounded(nbytes)
        if not (free_blocks := self._free[machine.current_device(), stream, nbytes]):
            if nbytes > free_bytes():
                self.free_all_blocks()
            return allocate(nbytes, stream)
        old = free_blocks.pop()
        _check_users_precede(machine.frontier(stream), old, "reused")
        _blocks[_blocks.index(old)] = new = Allocation(old.address, nbytes, old.device, stream)
        return new

    @machine.locked
    def give_back(self, allocation):
        allocation.freed = True
        self._free[allocation.device, allocation.pool_stream, allocation.nbytes].append(allocation)

    @machine.locked
    def free_bytes(self):
        return sum(block.nbytes for blocks in self._on_current_device() for block in blocks)

    def free_all_blocks(self):
        if self.free_bytes():
            machine.check_allowed_during_capture()
            machine.finish()
            self._forget_free_blocks()

    @machine.locked
    def _forget_free_blocks(self):
        _reserved[machine.current_device()] -= self.free_bytes()
        for blocks in self._on_current_device():
            blocks.clear()

    def _on_current_device(self):
        return [blocks for (device, *_), blocks in self._free.items() if device == machine.current_device()]


def _rounded(nbytes):
    return -(-nbytes // GRAIN) * GRAIN


@machine.locked
def _check_users_precede(point, allocation, verb):
    earlier = machine.ancestors(point, unfinished_only=True)
    if late := [work for work in allocation.users if not work.done and work not in earlier]:
        machine.faults.append(f"{allocation} is {verb} while {late[0]} may still use it")


def _note_users(work):
    work.allocations = tuple(map(allocation_at, work.pointers))
    for pointer, allocation in zip(work.pointers, work.allocations, strict=True):
        if pointer and (allocation is None or allocation.freed or allocation.device != machine.current_device()):
            machine.faults.append(f"{work} is given {pointer:#x}, which is not live memory of its device")
        elif allocation:
            allocation.users.append(work)
    for span in filter(None, work.reads + work.writes):
        if (allocation := allocation_at(span.start)) and span.stop > allocation.address + allocation.nbytes:
            machine.faults.append(f"{work} runs past the end of {allocation}")


machine.on_launch.append(_note_users)
