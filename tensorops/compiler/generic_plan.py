"""A generic plan: decisions that serve every shape of a size class, and only need arithmetic on the extents."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cache

from tensorops.base.layout import HOST
from tensorops.compiler.generic_select import GenericNode, floor_seconds, select_generic, spanned
from tensorops.engines.decision import Request
from tensorops.engines.generic.cpu import CpuEngine, one_einsum, one_matmul
from tensorops.engines.generic.offers import Binder, GenericEngine, Offer
from tensorops.problem.generic import GenericTensor, Sizes
from tensorops.runtime.device import import_gpu_module

_MATMUL_SECONDS, _EINSUM_SECONDS = (2e-11, 1e-9), (6e-9, 0.0)
"""What going unplanned may lose on each multiply-add, and on each element of the factors."""


@cache
def _gpu_engine() -> type:
    return import_gpu_module("tensorops.engines.generic.gpu").GpuEngine


class Unplanned:
    """What a small product on the CPU runs until its calls have paid for planning.

    That is one matrix product of copies where the modes allow it, and otherwise NumPy's own einsum loops.
    """

    overhead, efficiency = 0.0, 1.0
    outputs: Sequence[GenericTensor] = ()
    nodes: Sequence[GenericNode] = ()

    def __init__(self, arguments: Sequence[GenericTensor], terms: Sequence[str], modes: str) -> None:
        self._modes, self._factors, matmul = modes, [x.modes for x in arguments[:2]], one_matmul(arguments, terms)
        self._a_point, self._an_element = _MATMUL_SECONDS if matmul else _EINSUM_SECONDS
        self.bind: Binder = matmul or one_einsum(arguments, terms)

    def seconds(self, sizes: Sizes) -> float:
        """The time that a plan might save."""
        first, second = self._factors
        return sizes[self._modes] * self._a_point + (sizes[first] + sizes[second]) * self._an_element

    def slot_bytes(self, sizes: Sizes) -> list[int]:
        return []


class GenericPlan:
    """Selects and links the nodes for one call's `sizes`. Raises DeclinedError if the device has no way to run them."""

    def __init__(
        self,
        nodes: Sequence[GenericNode],
        arguments: Sequence[GenericTensor],
        sizes: Sizes,
        request: Request,
        awaited: list[Future[bytes]],
        ranks: Mapping[int, int] | None = None,
    ) -> None:
        """If the best plan needs kernels that are still being compiled, their compilations are added to `awaited`."""
        self.nodes, request = nodes, request.with_tf32() if nodes[0].rounds_products else request
        engine: GenericEngine = (CpuEngine if request.device.name == HOST else _gpu_engine())(request)
        rates = request.device.rates
        self.offers = select_generic(nodes, arguments, sizes, engine, rates, ranks)
        if engine.withdraw_unready(self.offers, awaited):
            self.offers = select_generic(nodes, arguments, sizes, engine, rates, ranks)
        slots, self._tenants = _slots(self.offers, len(arguments), sizes)
        self.bind: Binder = engine.link(self.offers, arguments, sizes.terms, slots)
        self.outputs = [one.problem.output for one in self.offers if one.problem.output.number < len(arguments)]
        self.overhead, self._seconds_a_point, seconds, floor = 0.0, [], 0.0, 0.0
        for offer in self.offers:
            span = spanned(offer.problem)
            self.overhead += offer.overhead
            self._seconds_a_point.append((offer.seconds / sizes[span], span))
            seconds += offer.seconds
            if len(offer.problem.factors) > 1 or len(self.offers) == 1:
                floor += floor_seconds(offer.problem, sizes, rates)
        self.efficiency = min(1, floor / seconds)
        """The share of the time that the same path would take at the device's rates, and with no copies."""

    def seconds(self, sizes: Sizes) -> float:
        """Predict the time at other sizes, less the `overhead`, by taking each step to grow with its multiply-adds."""
        total = 0.0
        for seconds, span in self._seconds_a_point:
            total += seconds * sizes[span]
        return total

    def slot_bytes(self, sizes: Sizes) -> list[int]:
        if not self._tenants:
            return []
        return [max([sizes[modes] * itemsize for modes, itemsize in tenants]) for tenants in self._tenants]


def _slots(offers: Sequence[Offer], arguments: int, sizes: Sizes) -> tuple[dict[int, int], list[list[tuple[str, int]]]]:
    """Let temporaries that are never alive together share a slot of memory.

    Return each one's slot, and for each slot the modes and the item size of those that take it.
    """
    last_reads = {x.number: step for step, offer in enumerate(offers) for x in offer.problem.factors}
    slots: dict[int, int] = {}
    tenants: list[list[tuple[str, int]]] = []
    free: set[int] = set()
    for step, offer in enumerate(offers):
        output = offer.problem.output
        if output.number >= arguments:
            nbytes = sizes[output.modes] * output.dtype.itemsize
            misfits = {slot: abs(sizes[tenants[slot][0][0]] * tenants[slot][0][1] - nbytes) for slot in free}
            slots[output.number] = slot = min(misfits, key=misfits.__getitem__, default=len(tenants))
            if slot == len(tenants):
                tenants.append([])
            tenants[slot].append((output.modes, output.dtype.itemsize))
            free.discard(slot)
        for factor in offer.problem.factors:
            if factor.number >= arguments and last_reads[factor.number] == step:
                free.add(slots[factor.number])
    return slots, tenants
