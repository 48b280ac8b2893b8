"""The generic kernel for generic problems. It is compiled in the background, and offered once it is there."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from tensorops.base.dtypes import DType
from tensorops.base.errors import DeviceError
from tensorops.base.forking import new_lock, thread_pool
from tensorops.engines.decision import DeclinedError, Request
from tensorops.engines.generic.offers import COMPILER_THREADS, Offer
from tensorops.engines.kernels import compiler, costs, generic
from tensorops.engines.kernels.loaded import LoadedKernel, LoadedSource, Module
from tensorops.problem.generic import GenericProblem, SizeKey, Sizes
from tensorops.problem.problem import Access, Problem
from tensorops.runtime.device import Chip, Device
from tensorops.runtime.executable import Executable
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Factor, Product, Reduce
from tensorops.scalar.operators import UnaryOperator

FAMILY = "generic kernel"
LAUNCH_SECONDS = 5e-6


class _KernelConfiguration(NamedTuple):
    kept: Sequence[Sequence[SizeKey]]
    summed: Sequence[Sequence[SizeKey]]
    """For each run of modes from the fastest, its extent and each tensor's stride."""
    box: generic.Box


def offers(
    problem: GenericProblem, kept: Sequence[str], summed: Sequence[str], sizes: Sizes, chip: Chip
) -> list[Offer]:
    tensors, slots, found = problem.tensors, costs.arithmetic_slots(problem.dtype, chip), []
    keys = [[(run, *[tensor.stride(run) for tensor in tensors]) for run in runs[::-1]] for runs in (kept, summed)]
    modes = _modes(keys[0], sizes), _modes(keys[1], sizes)
    with suppress(DeclinedError):
        for box in generic.boxes_for(*modes, len(problem.factors) == 2):
            geometry = generic.arrange(*modes, len(tensors) - 1, box, chip)
            seconds = generic.seconds(geometry, [tensor.dtype.itemsize for tensor in tensors], slots, chip)
            overhead = LAUNCH_SECONDS * (1 + (geometry.splits > 1))
            found.append(Offer(problem, FAMILY, _KernelConfiguration(keys[0], keys[1], box), seconds, overhead))
    return found


def _modes(keys: Sequence[Sequence[SizeKey]], sizes: Sizes) -> list[generic.Mode]:
    size_of = sizes.__getitem__
    return [tuple(map(size_of, mode)) for mode in keys]


def prepare(offer: Offer, request: Request) -> Callable[[Sizes], Executable]:
    kernel, (kept, summed, box), chip = kernel_for(offer, request.device), offer.configuration, request.chip
    source, inputs, total_bytes = kernel.source, len(kernel.problem.inputs), generic.total_bytes(kernel.problem)
    assert source is not None

    def bind(sizes: Sizes) -> Executable:
        geometry = generic.arrange(_modes(kept, sizes), _modes(summed, sizes), inputs, box, chip)
        return LoadedKernel(source, geometry.entries(), geometry.partial_results * total_bytes)

    return bind


class PendingKernel:
    """The generic kernel of one formula on one GPU, which may not be compiled yet."""

    def __init__(self, problem: Problem, box: generic.Box, gpu: Any) -> None:
        self.problem, self._box, self._gpu, self._lock = problem, box, gpu, new_lock()
        self.source: LoadedSource | None = None
        self.compiling: Future[bytes] | None = None
        self._failed = False

    @property
    def is_loaded(self) -> bool:
        return self.source is not None

    def load(self) -> bool:
        """Load the kernel if it is compiled, and otherwise see that it will be. Return whether it is loaded."""
        with self._lock:
            if not (self.source or self._failed):
                try:
                    binary = self._binary()
                except (DeclinedError, DeviceError):  # The exact route has other engines, and reports why if all fail.
                    binary, self.compiling, self._failed = None, None, True
                if binary:
                    self.source = LoadedSource(
                        self.problem, Module(binary, self._gpu), generic.geometry_bytes(self.problem)
                    )
            return self.is_loaded

    def _binary(self) -> bytes | None:
        if self.compiling:
            return self.compiling.result() if self.compiling.done() else None
        text, architecture = generic.generate(self.problem, self._box), self._gpu.chip.architecture
        if binary := compiler.cached_binary(text, architecture):
            return binary
        compiler.check_architecture(architecture)
        with suppress(RuntimeError):  # Pools take no work once the main thread has ended.
            self.compiling = thread_pool("compiler", COMPILER_THREADS).submit(compiler.binary_for, text, architecture)
        return None


def kernel_for(offer: Offer, device: Device) -> PendingKernel:
    problem, (_, summed, box) = offer.problem, offer.configuration
    conjugated, dtypes = [factor.conjugated for factor in problem.factors], [x.dtype for x in problem.tensors]
    return _kernel(tuple(conjugated), bool(summed), tuple(dtypes), problem.dtype, box, device)


@lru_cache(maxsize=256)
def _kernel(
    conjugated: tuple[bool, ...], sums: bool, stored: tuple[DType, ...], dtype: DType, box: generic.Box, device: Device
) -> PendingKernel:
    *inputs, output = (Access(one, ()) for one in stored)
    factors = [
        Factor(n, UnaryOperator.CONJ) if is_conjugated else Factor(n) for n, is_conjugated in enumerate(conjugated)
    ]
    formula = Product(tuple(factors), addend=Factor(len(factors)) if len(inputs) > len(factors) else None).node
    if not sums:
        formula = tree.rewrite(formula, lambda node: node.arguments[0] if isinstance(node, Reduce) else node)
    return PendingKernel(Problem((), 0, tuple(inputs), output, *tree.split_epilogue(formula), dtype), box, device)
