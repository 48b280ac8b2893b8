"""A source with the transformations that have been applied to it. Every recipe runs as one program.

The frameworks' rules only ever ask for another recipe, so they compose in any order and to any depth.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tensorops.api.flat_program import FlatProgram
from tensorops.base.errors import concerning
from tensorops.base.layout import ANYWHERE, HOST
from tensorops.base.options import Options
from tensorops.compiler.programs.nodes import modes_of
from tensorops.compiler.programs.pipeline import Equations
from tensorops.ir.computation import Einsum
from tensorops.plans import derived_programs
from tensorops.plans.program_plans import FactorisationChooser
from tensorops.plans.program_spec import ProgramSpec
from tensorops.runtime.arrays import layout_of
from tensorops.runtime.device import get_device
from tensorops.transforms.invocations import run_directly
from tensorops.transforms.sources import ArrayType, Broadcast, Source

GRADIENTS, TANGENTS, BATCH = "gradients", "tangents", "batch"


class Transformation(NamedTuple):
    """A recipe's arrays are counted as its inputs, and the arrays that it returns as its results.

    - `GRADIENTS` also takes the gradients of the `given` results, and returns those of the `wanted` inputs.
    - `TANGENTS` also takes the tangents of the `given` inputs, and returns those of the `wanted` results.
    - `BATCH` takes the `given` inputs with one more axis in front, and returns all the results with that axis.
    """

    name: str
    given: tuple[int, ...]
    wanted: tuple[int, ...] = ()

    def inner_types(self, types: Sequence[ArrayType]) -> list[ArrayType]:
        """The inputs of the recipe that is transformed."""
        if self.name == BATCH:
            return [one._replace(shape=one.shape[1:]) if n in self.given else one for n, one in enumerate(types)]
        return list(types[: len(types) - len(self.given)])

    def derive(self, inner: ProgramSpec, types: Sequence[ArrayType]) -> ProgramSpec:
        if self.name == BATCH:
            return derived_programs.of_batches(inner, self.given, types[self.given[0]].shape[0])
        derive = derived_programs.of_gradients if self.name == GRADIENTS else derived_programs.of_tangents
        return derive(inner, self.given, self.wanted)


@lru_cache(maxsize=1024)
def parse_transformations(text: str) -> tuple[Transformation, ...]:
    return tuple(Transformation(name, tuple(given), tuple(wanted)) for name, given, wanted in json.loads(text))


@dataclass(frozen=True)
class Recipe:
    source: Source
    transformations: tuple[Transformation, ...] = ()
    """The first is applied first."""

    def __repr__(self) -> str:
        return " of ".join([*(one.name for one in reversed(self.transformations)), repr(self.source.expression)])

    def then(self, name: str, given: Sequence[int], wanted: Sequence[int] = ()) -> "Recipe":
        return Recipe(self.source, (*self.transformations, Transformation(name, tuple(given), tuple(wanted))))

    @property
    def inner(self) -> "Recipe":
        return Recipe(self.source, self.transformations[:-1])

    def result_types(self, types: Sequence[ArrayType], numbers: Sequence[Any], broadcast: Broadcast) -> list[ArrayType]:
        if not self.transformations:
            with concerning(self.source.expression):
                return self.source.result_types(types, numbers, broadcast)
        last = self.transformations[-1]
        if last.name == GRADIENTS:
            return [types[n] for n in last.wanted]
        results = self.inner.result_types(last.inner_types(types), numbers, broadcast)
        if last.name == TANGENTS:
            return [results[n] for n in last.wanted]
        return [one._replace(shape=(types[last.given[0]].shape[0], *one.shape)) for one in results]

    def varying(self, numbers: Sequence[Any]) -> list[Any]:
        """The numbers that its program takes."""
        return [x for x, is_fixed in zip(numbers, self.source.fixed(numbers), strict=True) if not is_fixed]

    def key(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> tuple[Any, ...]:
        pairs = zip(numbers, self.source.fixed(numbers), strict=True)
        kinds = [(type(x), x if is_fixed else None) for x, is_fixed in pairs]
        return self.transformations, tuple(types), tuple(kinds)

    def spec(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> ProgramSpec:
        """Its program, on the host and with no options."""
        cache, key = self.source.cache, self.key(types, numbers)
        if (spec := cache.get(key)) is None:
            with concerning(self.source.expression):
                if self.transformations:
                    last = self.transformations[-1]
                    spec = last.derive(self.inner.spec(last.inner_types(types), numbers), types)
                else:
                    spec = self.source.spec(types, numbers)
            cache.add(key, spec)
        return spec

    def reads(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> list[bool]:
        """For each input, whether more than its shape matters."""
        spec = self.spec(types, numbers)
        return [one.value in spec.values_read for one in spec.arrays]

    def equations(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> Equations:
        """Its program with sums factored and products in pairs, for a framework that looks at the steps."""
        cache, key = self.source.cache, (self.key(types, numbers), "equations")
        if (equations := cache.get(key)) is None:
            spec = self.spec(types, numbers).on(HOST, Options(precision=self.source.options().precision))
            equations = cache.add(key, FactorisationChooser(spec, get_device(HOST)).equations(None))
        return equations

    def summed_products(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> list[Einsum]:
        nodes = [node for node in self.equations(types, numbers).computation.nodes if isinstance(node, Einsum)]
        return [node for node in nodes if node.product and node.reduced_modes and len(node.operands) > 1]

    def matrix_flops(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> int:
        """Two for each term of a product that is summed, as PyTorch counts for a matrix product."""
        table = self.equations(types, numbers).table
        return sum(2 * table.volume(modes_of(node)) for node in self.summed_products(types, numbers))

    def bytes_moved(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> int:
        spec = self.spec(types, numbers)
        moved = [*(one for one in spec.arrays if one.value in spec.values_read), *spec.results]
        return sum(one.layout.nbytes for one in moved)

    def run(
        self, arrays: Sequence[Any], numbers: Sequence[Any], outs: Sequence[Any] | None = None, stream: Any = None
    ) -> Sequence[Any]:
        """Compute the results from plain arrays, which no framework follows."""
        with concerning(self.source.expression):
            layouts = [layout_of(array, position) for position, array in enumerate(arrays)]
            device = next((layout.device for layout in layouts if layout.device not in (HOST, ANYWHERE)), HOST)
            call = None if self.transformations else self.source.invocation(arrays, numbers, device)
            if call and (results := run_directly(call, outs, stream)):
                return results
            program = self._program([ArrayType(one.shape, one.dtype) for one in layouts], numbers, device)
            return program._execute_directly((arrays, tuple(self.varying(numbers))), outs, stream)

    def _program(self, types: Sequence[ArrayType], numbers: Sequence[Any], device: str) -> FlatProgram:
        source = self.source
        key = self.key(types, numbers), device, source.defaults
        return source.cache.get(key) or source.cache.add(
            key, self.new_program(types, numbers, device, source.options())
        )

    def new_program(
        self, types: Sequence[ArrayType], numbers: Sequence[Any], device: str, options: Options
    ) -> FlatProgram:
        source = self.source
        device = source.constants.device if source.constants else options.device or device
        program = FlatProgram(self.spec(types, numbers).on(device, options))
        program._plans.constants = source.constants_of(program._spec)
        if source.activity:
            program._activity = program._plans._activity = source.activity
        return program
