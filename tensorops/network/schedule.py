"""The problems that make up one call, in order, and where each finds its tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorops.engines.chain import Buffer, Place
from tensorops.network.arena import Arena
from tensorops.network.paths import Path
from tensorops.problem import dtypes
from tensorops.problem.dtypes import DType
from tensorops.problem.formula import Factor, Node, Product, as_product
from tensorops.problem.layout import Layout, packed_layout
from tensorops.problem.options import Options, Precision
from tensorops.problem.problem import Problem, pose
from tensorops.problem.task import Task


class Signature(NamedTuple):
    """All that a plan depends on in a call."""

    inputs: tuple[Layout, ...]
    """The operands, and then C if the call has one."""
    result: Layout
    overlapping: bool = False
    """Whether the result shares memory with an input, so that it must be written last."""


class _Tensor(NamedTuple):
    modes: tuple[int, ...]
    layout: Layout
    place: Place


@dataclass(frozen=True)
class Step:
    problem: Problem
    places: tuple[Place, ...]
    scaled: bool
    terms: tuple[tuple[int, ...], ...]
    """The modes of each input and of the output, as the task numbers them."""


class Schedule:
    def __init__(self, task: Task, signature: Signature, path: Path, options: Options) -> None:
        self.steps: list[Step] = []
        self.overlap_bytes = 0
        self._equation, self._device, self._arena = task.equation, signature.result.device, Arena()
        if 0 in task.result_shape:
            return
        terms = [*task.equation.inputs, task.equation.output]
        inputs = [_Tensor(terms[n], layout, n) for n, layout in enumerate(signature.inputs)]
        result = _Tensor(task.equation.output, signature.result, len(inputs))
        formula, dtype = task.formula_for(len(inputs)), task.dtype
        # Partial sums of half types stay in float32 between steps too; and only tensor cores multiply halves.
        if (len(path) > 1 and not options.reduced_precision) or options.precision is Precision.STRICT:
            dtype = dtypes.arithmetic(dtype)
        if len(path) > 1:
            inputs, formula = self._contract_all_but_last(inputs, formula, path, dtype)
        if signature.overlapping:
            staged = self._intermediate(result.modes, result.layout.dtype)
            self.overlap_bytes = staged.layout.nbytes
            self._add(inputs, staged, formula, dtype, scaled=True)
            self._add([staged], result, Product((Factor(0),)).node, result.layout.dtype)
        else:
            self._add(inputs, result, formula, dtype, scaled=True)

    @property
    def buffer_bytes(self) -> int:
        return self._arena.nbytes

    def _contract_all_but_last(
        self, inputs: Sequence[_Tensor], formula: Node, path: Path, dtype: DType
    ) -> tuple[list[_Tensor], Node]:
        """Add every step of `path` but the last, and return that one's inputs and formula."""
        product = as_product(formula)
        assert product is not None
        pool = [(inputs[factor.operand], factor) for factor in product.factors]
        uses = Counter(mode for tensor, _ in pool for mode in set(tensor.modes)) + Counter(self._equation.output)
        for number, positions in enumerate(path, start=1):
            taken = [pool.pop(position) for position in sorted(positions, reverse=True)][::-1]
            tensors = [tensor for tensor, _ in taken]
            factors = tuple(factor._replace(operand=n) for n, (_, factor) in enumerate(taken))
            if number == len(path):
                break
            uses.subtract(mode for tensor in tensors for mode in set(tensor.modes))
            modes = [mode for mode in dict.fromkeys(m for tensor in tensors for m in tensor.modes) if uses[mode]]
            modes.sort(key=lambda mode: not all(mode in tensor.modes for tensor in tensors))  # Batch modes first.
            uses.update(modes)
            intermediate = self._intermediate(modes, dtype, tensors)
            self._add(tensors, intermediate, product._replace(factors=factors, addend=None).node, dtype)
            pool.append((intermediate, Factor(0)))
            for tensor in tensors:
                if isinstance(tensor.place, Buffer):
                    self._arena.release(tensor.place.offset)
        if product.addend is None:
            return tensors, product._replace(factors=factors).node
        addend = product.addend._replace(operand=len(factors))
        return [*tensors, inputs[-1]], product._replace(factors=factors, addend=addend).node

    def _intermediate(self, modes: Sequence[int], dtype: DType, sources: Sequence[_Tensor] = ()) -> _Tensor:
        extents = _extents(sources) if sources else dict(enumerate(self._equation.extents))
        layout = packed_layout([extents[mode] for mode in modes], dtype, self._device)
        return _Tensor(tuple(modes), layout, Buffer(self._arena.take(layout.nbytes)))

    def _add(
        self, inputs: Sequence[_Tensor], output: _Tensor, formula: Node, dtype: DType, scaled: bool = False
    ) -> None:
        if 0 not in output.layout.shape:
            tensors = [*inputs, output]
            problem = pose(_extents(tensors), [tensor[:2] for tensor in inputs], output[:2], formula, dtype)
            places, terms = tuple(t.place for t in tensors), tuple(t.modes for t in tensors)
            self.steps.append(Step(problem, places, scaled, terms))


def _extents(tensors: Sequence[_Tensor]) -> dict[int, int]:
    """Extents among these tensors alone: a mode that they all broadcast has extent 1 here."""
    extents: dict[int, int] = {}
    for tensor in tensors:
        for mode, extent in zip(tensor.modes, tensor.layout.shape, strict=True):
            if extents.get(mode, 1) == 1:
                extents[mode] = extent
    return extents
