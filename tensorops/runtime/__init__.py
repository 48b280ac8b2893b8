"""Devices, the arrays on them, and work in flight. Only `gpu`, `streams` and `cupy_arrays` load CUDA."""
