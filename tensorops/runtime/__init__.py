"""Devices, the arrays on them, and work in flight. The modules that import CUDA are loaded only for a GPU."""
