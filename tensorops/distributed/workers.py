"""What an executor's worker is sent, and what it does with it."""

import math
import os
import socket
import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from tensorops.base import dtypes
from tensorops.base.errors import DeviceError, OutOfMemoryError
from tensorops.base.forking import import_module, new_lock
from tensorops.base.layout import HOST, Layout, packed_layout
from tensorops.base.options import Autotune, Options
from tensorops.compiler import pipeline
from tensorops.compiler.constants import Constants
from tensorops.compiler.pipeline import Plan
from tensorops.compiler.target import CallSignature, ResultForm, Target
from tensorops.distributed.parts import Part, PartRunner, range_length_for
from tensorops.engines.decision import Request
from tensorops.ir.computation import Computation, Einsum
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.slicing import Slicing, SlicingEstimate
from tensorops.paths.tree import Path
from tensorops.problem import partial_sums
from tensorops.runtime.device import Device, get_device, import_gpu_module
from tensorops.runtime.files import cache_folder
from tensorops.scalar.formula import Reduce
from tensorops.scalar.numpy_forms import Array
from tensorops.tuning.planner import workspace_limit
from tensorops.tuning.store import SavedDecision

_IDLE_SECONDS = 60
"""After this long without a task, a worker lets go of a job's operands."""


@dataclass(frozen=True)
class RemoteSpec:
    """How a network is cut into parts. It holds no data, and suits any device."""

    computation: Computation
    extents: tuple[int, ...]
    options: Options
    form: ResultForm
    path: Path
    memory_limit: float
    slicing: Slicing
    range_length: int = 1
    """How many slices are summed where they run, before their sum is added to the rest."""
    decisions: Sequence[SavedDecision] = ()
    """A plan follows these where they apply."""

    @property
    def contraction(self) -> Einsum:
        node = self.computation.nodes[0]
        assert isinstance(node, Einsum)
        return node

    @property
    def part_bytes(self) -> int:
        """The most that the sum of a range of slices takes."""
        node = self.contraction
        assert isinstance(node.body, Reduce)
        dtype = partial_sums.total_dtype(node.body, dtypes.arithmetic(node.dtype), self.slicing.terms)
        return dtype.itemsize * math.prod(self.slicing.extents[mode] for mode in node.result.dimensions)

    def fitted(self, layouts: Sequence[Layout], device: Device, sliced: Sequence[int]) -> Self:
        """The same with the slices that the memory limit forces. The modes in `sliced` are cut in any case."""
        if self.form is not ResultForm.SCALED_PARTIAL_SUMS:
            return self._cut(layouts, device, sliced)
        # Copies of all the operands keep more of the range, but they are not worth a slice.
        lean = replace(self, form=ResultForm.LEAN_SCALED_PARTIAL_SUMS)._cut(layouts, device, sliced)
        with suppress(OutOfMemoryError):
            if (full := self._cut(layouts, device, sliced)).slicing.count <= lean.slicing.count:
                return full
        return lean

    def _cut(self, layouts: Sequence[Layout], device: Device, sliced: Sequence[int]) -> Self:
        target = self.target(layouts, device)
        loop = pipeline.fitted_schedule(self.computation, target, self.path, self.memory_limit, sliced).loop
        assert loop is not None
        estimate = SlicingEstimate(
            pipeline.tree_of(self.computation, target, self.path), loop.slicing, target.cost_model
        )
        return replace(self, slicing=loop.slicing, range_length=range_length_for(loop.slicing.count, estimate.seconds))

    def target(self, layouts: Sequence[Layout], device: Device) -> Target:
        (result,) = self.computation.outputs
        layout = packed_layout([self.extents[mode] for mode in result.dimensions], result.dtype, device.name)
        signature = CallSignature(tuple(layouts), layout, form=self.form)
        return Target(self.extents, signature, self.options, PathCostModel.of(device, self.contraction.dtype))

    def plan(self, layouts: Sequence[Layout], device: Device) -> Plan:
        target = self.target(layouts, device)
        request = Request(device, self.options, workspace_limit(self.options, device))
        tree = pipeline.tree_of(self.computation, target, self.path)
        schedule = pipeline.schedule_for(self.computation, target, tree, self.slicing)
        timed = self.options.autotune is Autotune.MEASURE
        return pipeline.plan_for(schedule, self.path, self.memory_limit, request, timed=timed, given=self.decisions)


@dataclass(eq=False)
class RemoteJob:
    """A `RemoteSpec` with its operands, as contiguous host arrays."""

    spec: RemoteSpec
    operands: Sequence[Array]
    needs_gpu: bool | None
    """None if a worker may use a GPU, but need not."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        self._lock, self._thread = new_lock(), threading.local()
        self._plans: dict[Device, tuple[Plan, Sequence[int], object]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteJob, (self.spec, self.operands, self.needs_gpu, self.token)

    def sum(self, numbers: range) -> Part:
        """Sum a range of slices. Threads share the operands and the plan for a device, but not the workspace."""
        if not hasattr(self._thread, "runner"):
            device = _own_device(self.needs_gpu)
            with self._lock:
                if device not in self._plans:
                    self._plans[device] = self._plan(device)
            plan, pointers, _ = self._plans[device]
            self._thread.runner = PartRunner(self.spec.contraction, plan.executable, device, pointers)
        part: Part = self._thread.runner.sum(numbers)
        return part

    def _plan(self, device: Device) -> tuple[Plan, Sequence[int], object]:
        layouts = [packed_layout(array.shape, array.dtype, device.name) for array in self.operands]
        spec = replace(self.spec, options=replace(self.spec.options, device=None))
        if device.name == HOST:
            return spec.plan(layouts, device), [array.ctypes.data for array in self.operands], None
        copies = Constants(dict(enumerate(layouts)), device)
        pointers = [tensor.pointer for tensor in copies.tensors.values()]
        for pointer, array in zip(pointers, self.operands, strict=True):
            device.write(pointer, array)
        return spec.plan(layouts, device), pointers, copies


class Answer(NamedTuple):
    """A worker's reply: which process and thread it is, and the sum that it computed."""

    process: str
    thread: int
    part: Part | None
    """None if the worker lacks the job."""


_jobs: dict[str, tuple[RemoteJob, threading.Timer]] = {}
_jobs_lock = new_lock()


def answer(token: str, numbers: range, job: RemoteJob | None = None) -> Answer:
    """Run one task on a worker. The worker caches the job, so that later tasks need only send its token."""
    job = _keep(token, job)
    part = job.sum(numbers) if job else None
    _keep(token, job)
    return Answer(f"{socket.gethostname()} {os.getpid()}", threading.get_ident(), part)


def _keep(token: str, job: RemoteJob | None) -> RemoteJob | None:
    with _jobs_lock:
        if job := forget(token) or job:
            timer = threading.Timer(_IDLE_SECONDS, forget, [token])
            timer.daemon, _jobs[token] = True, (job, timer)
            timer.start()
        return job


def forget(token: str) -> RemoteJob | None:
    job, timer = _jobs.pop(token, (None, None))
    if timer:
        timer.cancel()
    return job


_claims = threading.local()


def _own_device(needs_gpu: bool | None) -> Device:
    """Choose this worker's device. It claims the first free GPU with a file lock, or shares one if none is free."""
    if needs_gpu is False:
        return get_device(HOST)
    try:
        gpus = import_gpu_module("tensorops.runtime.cuda.gpu").identities()
    except DeviceError:
        if needs_gpu:
            raise
        return get_device(HOST)
    folder, filelock = cache_folder() / "gpus", import_module("filelock")
    for index, identity in enumerate(() if hasattr(_claims, "index") else gpus):
        with suppress(OSError):
            claim = filelock.FileLock(folder / f"{socket.gethostname()}-{identity}", thread_local=False)
            claim.acquire(blocking=False)
            _claims.lock, _claims.index = claim, index
            break
    return get_device(f"cuda:{getattr(_claims, 'index', threading.get_native_id() % len(gpus))}")
