"""The programs that follow from another: those of its gradients and of its tangents, and its batched form.

An array is named by its position among a spec's `arrays`, and a result by its position among those `returned`.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorops.base.layout import packed_layout
from tensorops.compiler.programs.batch import batch_program
from tensorops.compiler.programs.differentiate import differentiate_program
from tensorops.ir.computation import Computation, Value
from tensorops.ir.modes import ModeTable
from tensorops.plans.program_plans import FactorisationChooser
from tensorops.plans.program_spec import NamedValue, ProgramSpec, empty_first
from tensorops.runtime.device import get_device


def of_gradients(spec: ProgramSpec, given: Sequence[int], wanted: Sequence[int]) -> ProgramSpec:
    """The program from the arrays and the gradients of the `given` results to those of the `wanted` arrays."""
    table, results, arrays = spec.table.copy(), [spec.returned[n] for n in given], [spec.arrays[n] for n in wanted]
    find_path = FactorisationChooser(spec, get_device(spec.device)).path_of
    traced = differentiate_program(spec.traced, table, [x.value for x in results], [x.value for x in arrays], find_path)

    def gradients(values: Sequence[Value], originals: Sequence[NamedValue]) -> list[NamedValue]:
        pairs = zip(values, originals, strict=False)
        return [_named(spec, value, f"the gradient of {x.name}", x.layout.shape) for value, x in pairs]

    seeds = gradients(traced.inputs[len(spec.scalars) + len(spec.arrays) :], results)
    return _derived(spec, traced, table, [*spec.arrays, *seeds], gradients(traced.outputs, arrays))


def of_tangents(spec: ProgramSpec, given: Sequence[int], wanted: Sequence[int]) -> ProgramSpec:
    """The program from the arrays and the tangents of the `given` ones to those of the `wanted` results.

    Gradients are linear in the results' gradients, and the transpose of that map is the map of tangents. So this
    differentiates twice, and the results' gradients drop out.
    """
    seeds = range(len(spec.arrays), len(spec.arrays) + len(wanted))
    twice = of_gradients(of_gradients(spec, wanted, given), range(len(given)), seeds)
    dropped = {twice.arrays[n].value for n in seeds}
    assert dropped.isdisjoint(twice.values_read)
    traced = replace(twice.traced, inputs=tuple(value for value in twice.traced.inputs if value not in dropped))
    tangents = [
        x._replace(name=f"the tangent of {spec.arrays[n].name}")
        for n, x in zip(given, twice.arrays[seeds.stop :], strict=True)
    ]
    return _derived(spec, traced, twice.table, [*spec.arrays, *tangents], twice.returned)


def of_batches(spec: ProgramSpec, mapped: Sequence[int], extent: int) -> ProgramSpec:
    """The same program, in which the `mapped` arrays and all the results have one more axis, which comes first."""
    table = spec.table.copy()
    traced = batch_program(spec.traced, table, {spec.arrays[n].value for n in mapped}, extent)
    olds, news = (*spec.traced.inputs, *spec.traced.outputs), (*traced.inputs, *traced.outputs)
    values = dict(zip(olds, news, strict=True))

    def batch_of(one: NamedValue) -> NamedValue:
        return _named(spec, values[one.value], one.name, (extent, *one.layout.shape))

    arrays = [batch_of(one) if n in mapped else one for n, one in enumerate(spec.arrays)]
    return _derived(spec, traced, table, arrays, list(map(batch_of, spec.returned)))


def _named(spec: ProgramSpec, value: Value, name: str, shape: Sequence[int]) -> NamedValue:
    return NamedValue(value, name, packed_layout(shape, value.dtype, spec.device))


def _derived(
    spec: ProgramSpec,
    traced: Computation,
    table: ModeTable,
    arrays: Sequence[NamedValue],
    returned: Sequence[NamedValue],
) -> ProgramSpec:
    results, positions = empty_first(returned)
    traced = replace(traced, outputs=tuple([result.value for result in results]))
    return replace(spec, traced=traced, table=table, arrays=tuple(arrays), results=results, positions=positions)
