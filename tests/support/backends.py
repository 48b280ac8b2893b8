"""Moving test data to a device with its exact layout, and back."""

import numpy as np
from numpy.lib.array_utils import byte_bounds


class Cpu:
    device, xp = "cpu", np

    def put(self, array):
        return array

    def get(self, array):
        assert isinstance(array, np.ndarray | np.generic)
        return np.asarray(array)

    def pointer(self, array):
        return array.ctypes.data


class Gpu:
    device = "cuda:0"

    def __init__(self):
        import cupy

        self.xp = cupy

    def put(self, array):
        """A device view with the same strides, and the same offset from the start of its buffer."""
        cuda = self.xp.cuda
        owner = array
        while isinstance(getattr(owner, "base", None), np.ndarray):
            owner = owner.base
        low, high = byte_bounds(owner)
        memory = cuda.alloc(max(high - low, 1))
        if not array.size:
            return self.xp.empty(array.shape, array.dtype)
        memory.copy_from_host(low, high - low)
        return self.xp.ndarray(array.shape, array.dtype, memory + (array.ctypes.data - low), array.strides)

    def get(self, array):
        """Copies raw bytes, so that no kernel of CuPy's has to be compiled, or trusted."""
        assert isinstance(array, self.xp.ndarray)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + array.itemsize
        buffer = np.empty(high - low, np.uint8)
        self.xp.cuda.get_current_stream().synchronize()
        (array.data + low).copy_to_host(buffer.ctypes.data, buffer.size)
        return np.ndarray(array.shape, array.dtype, buffer, -low, array.strides)

    def pointer(self, array):
        return array.data.ptr
