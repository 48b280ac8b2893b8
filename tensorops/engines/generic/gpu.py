"""Generic decisions on a GPU: cuBLAS's strided batched GEMM, and the generic kernel."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

from tensorops.base.dtypes import DType
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import round_up
from tensorops.engines.chain import Chain, Link, WorkspaceOffset
from tensorops.engines.decision import Request
from tensorops.engines.generic import gemm, kernel
from tensorops.engines.generic.offers import Binder, Offer
from tensorops.problem.generic import GenericProblem, GenericTensor, Sizes
from tensorops.runtime.executable import Executable


class GpuEngine:
    call_seconds = kernel.LAUNCH_SECONDS

    def __init__(self, request: Request) -> None:
        self._request, self._only_loaded = request, False

    def working_dtype(self, dtype: DType) -> DType:
        return dtype

    def offers(self, problem: GenericProblem, sizes: Sizes) -> list[Offer]:
        kept, summed = problem.runs()
        offers = gemm.offers(problem, kept, summed, sizes, self._request)
        for offer in kernel.offers(problem, kept, summed, sizes, self._request.chip):
            if not self._only_loaded or kernel.kernel_for(offer, self._request.device).is_loaded:
                offers.append(offer)
        return offers

    def withdraw_unready(self, offers: Sequence[Offer], awaited: list[Future[bytes]]) -> bool:
        kernels = [kernel.kernel_for(offer, self._request.device) for offer in offers if offer.family == kernel.FAMILY]
        missing = [one for one in kernels if not one.load()]
        awaited += [one.compiling for one in missing if one.compiling]
        self._only_loaded |= bool(missing)
        if missing and len(kernels) < len(offers):  # The call that takes these offers later may be in a graph capture.
            gemm.start(self._request)
        return bool(missing)

    def link(
        self,
        offers: Sequence[Offer],
        arguments: Sequence[GenericTensor],
        terms: Sequence[str],
        slots: Mapping[int, int],
    ) -> Binder:
        binders = [(kernel if one.family == kernel.FAMILY else gemm).prepare(one, self._request) for one in offers]
        numbers = [[tensor.number for tensor in offer.problem.tensors] for offer in offers]
        if numbers == [[argument.number for argument in arguments]]:
            return lambda sizes, _: binders[0](sizes)
        scalars = [None if offer.problem.takes_scalars else (1,) for offer in offers]
        places = [[len(arguments) + slots[n] if n in slots else n for n in own] for own in numbers]
        return partial(_chain, list(zip(binders, places, scalars, strict=True)), range(len(arguments)))


def _chain(
    steps: Sequence[tuple[Callable[[Sizes], Executable], Sequence[int], tuple[int] | None]],
    arguments: Sequence[int],
    sizes: Sizes,
    slot_bytes: Sequence[int],
) -> Executable:
    places: list[int | WorkspaceOffset] = [*arguments]
    end = 0
    for nbytes in slot_bytes:
        places.append(WorkspaceOffset(end))
        end += round_up(nbytes, FULL_ALIGNMENT)
    return Chain([Link(bind(sizes), tuple(map(places.__getitem__, own)), scalars) for bind, own, scalars in steps], end)
