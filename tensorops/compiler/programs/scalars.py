"""Passing a program's scalars through memory, so that one CUDA graph serves all their values."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import COMPLEX128, DType
from tensorops.base.layout import FULL_ALIGNMENT, packed_layout
from tensorops.base.options import Autotune, Options
from tensorops.base.sizes import round_up
from tensorops.compiler.pipeline import plan_for
from tensorops.compiler.schedule import Buffer, Schedule, Storage, TensorView, make_step
from tensorops.engines.chain import launch_all
from tensorops.engines.decision import Request
from tensorops.runtime.executable import Executable, Launch, Scalars
from tensorops.scalar.formula import Parameter

SCALAR_BYTES, _WORDS = 16, 2


def words_of(numbers: Iterable[complex], types: Iterable[DType]) -> Scalars:
    """The bits of each number, as the scalars of a call."""
    bits = [
        dtypes.scalar_as(x, dtype).tobytes().ljust(SCALAR_BYTES, b"\0") for x, dtype in zip(numbers, types, strict=True)
    ]
    return tuple(np.frombuffer(b"".join(bits), np.uint64).tolist())


def bytes_for_scalars(count: int) -> int:
    return round_up(count * SCALAR_BYTES, FULL_ALIGNMENT)


class WithScalars:
    """Writes each scalar to the workspace, and gives the executable their addresses before the call's pointers."""

    def __init__(self, inner: Executable, count: int, request: Request) -> None:
        self._inner, self._count, self._start = inner, count, bytes_for_scalars(count)
        self.workspace_bytes = self._start + inner.workspace_bytes
        layout = packed_layout((), COMPLEX128, request.device.name)._replace(alignment=SCALAR_BYTES)
        view = TensorView((), layout, Buffer(Storage.ARGUMENT, 0))
        step = make_step([view], view, Parameter(0, COMPLEX128), COMPLEX128)
        plain = replace(request, options=Options(autotune=Autotune.NONE))
        self._writer = plan_for(Schedule((view.buffer,), (view,), (), (step,)), (), float("inf"), plain).executable

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        addresses, rest = (
            range(workspace, workspace + self._count * SCALAR_BYTES, SCALAR_BYTES),
            workspace + self._start,
        )
        launches = [
            self._writer.launcher([address], scalars[_WORDS * n : _WORDS * (n + 1)], rest, stream)
            for n, address in enumerate(addresses)
        ]
        return partial(launch_all, [*launches, self._inner.launcher([*addresses, *pointers], (), rest, stream)])
