"""A computation as a list of loops over tiles, one for each node.

An intermediate stays on the device if there is room. Otherwise it goes to the host's memory or to a temporary file.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.dtypes import native
from tensorops.base.layout import HOST, packed_layout, reshaped_strides
from tensorops.compiler.programs.lower import part_of
from tensorops.compiler.programs.nodes import is_view
from tensorops.compiler.schedule import Buffer, Storage, TensorView
from tensorops.compiler.tiles.plans import TilePlan
from tensorops.compiler.tiles.search import TiledArray
from tensorops.compiler.tiles.sources import DatasetSource, MemorySource, SourceView, temporary_file
from tensorops.engines.decision import Request
from tensorops.ir.builder import with_operands
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Reshape, Sum, Value, Window
from tensorops.paths.tree import Path
from tensorops.runtime.device import get_device
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Load

_SHARE_FOR_INTERMEDIATES = 0.5
_SHARE_OF_THE_HOST = 0.25
"""Of its free memory, for an intermediate that does not fit on a GPU."""


class TileJob(NamedTuple):
    plan: TilePlan
    views: Sequence[SourceView]


class TileScheduler:
    """Plans every loop before any runs, so that a refusal leaves `out` untouched. It allocates nothing."""

    def __init__(self, extents: Sequence[int], room: int, request: Request, plans: BoundedCache[TilePlan]) -> None:
        self._extents, self._room, self._request, self._plans = tuple(extents), room, request, plans
        self._device, self._jobs = request.device, list[TileJob]()
        self._resident: list[tuple[int, int]] = []
        """The intermediates on the device: the last node that reads each, and its bytes."""

    def jobs(
        self, computation: Computation, arrays: Sequence[SourceView], in_place: Collection[int], path: Path
    ) -> list[TileJob]:
        """`arrays` are the inputs and then the outputs. The inputs at the positions `in_place` may be the output."""
        count, nodes = len(computation.inputs), computation.nodes
        inputs, outs = list(map(self._sliceable, arrays[:count])), list(map(self._sliceable, arrays[count:]))
        overlapping = any(
            out.overlaps(other) and not (n in in_place and out.coincides(other))
            for place, out in enumerate(arrays[count:], count)
            for n, other in enumerate(arrays[:place])
            if out.layout.nbytes and other.layout.nbytes
        )
        targets = [self._temporary(out.layout.shape, out, len(nodes)) if overlapping else out for out in outs]
        views = dict(zip((*computation.inputs, *computation.outputs), (*inputs, *targets), strict=True))
        last_reads = _last_reads(nodes)
        computed = {node.result for node in nodes if isinstance(node, Einsum)}
        for node in nodes:  # A value that is only copied to an output is computed there.
            if isinstance(node, Sum) and (value := node.operands[0].value) in computed and value not in views:
                modes, out = node.operands[0].modes, views[node.result]
                if (value.dtype, sorted(modes)) == (node.result.dtype, sorted(node.result.dimensions)):
                    views[value] = _transposed(out, [node.result.dimensions.index(mode) for mode in modes])
        for place, node in enumerate(nodes):
            self._resident = [(last, nbytes) for last, nbytes in self._resident if last >= place]
            views[node.result] = self._add(node, views, last_reads.get(node.result, place), path)
        for given, out, target in zip(arrays[count:], outs, targets, strict=True):
            if target is not out:
                self._copy(target, out)
            if isinstance(given.source, DatasetSource) and out is not given:
                whole = SourceView(given.source.layout._replace(device=HOST), given.source)
                self._copy(whole._replace(source=out.source), whole)
        return self._jobs

    def _add(self, node: Node, views: dict[Value, SourceView], last_read: int, path: Path) -> SourceView:
        """Return the view of the node's result."""
        operands, kept = [views[operand.value] for operand in node.operands], node.result.dimensions
        shape = tuple(self._extents[mode] for mode in kept)
        if isinstance(node, Window):
            layout, source, offset = operands[0]
            whole = TensorView(node.operands[0].modes, layout, Buffer(Storage.ARGUMENT, 0), offset)
            part = part_of(whole, node.cuts, whole._replace(modes=kept, layout=layout._replace(shape=shape)))
            return self._sliceable(SourceView(part.layout, source, part.offset))
        if isinstance(node, Reshape):
            old = _transposed(operands[0], [node.operands[0].modes.index(mode) for mode in node.order])
            if (strides := reshaped_strides(*old.layout[:2], shape)) is None:
                self._copy(old, old := self._temporary(old.layout.shape, old, last_read))
                strides = packed_layout(shape, old.layout.dtype, HOST).strides
            return self._sliceable(old._replace(layout=old.layout._replace(shape=shape, strides=strides)))
        result = views.get(node.result) or self._temporary(shape, node.result, last_read)
        if isinstance(node, Sum):
            if operands[0].source is not result.source:
                self._loop(Einsum(node.operands, Load(0), node.result, node.dtype), [*operands, result])
        else:
            assert isinstance(node, Einsum)
            self._loop(node, [*operands, result], path=path)
        return result

    def _loop(self, node: Einsum, views: Sequence[SourceView], extents: tuple[int, ...] = (), path: Path = ()) -> None:
        if not views[-1].layout.nbytes:
            return
        read = tree.loaded(node.formula)
        if len(read) < len(node.operands):
            if isinstance(node.body, tree.Reduce):  # Its modes may be those of an operand that it does not read.
                sizes = tuple((mode, self._extents[mode]) for mode in node.reduced_modes)
                node = replace(node, body=replace(node.body, extents=sizes))
            numbers = {old: new for new, old in enumerate(read)}
            body, epilogue = (tree.renumbered(part, numbers) for part in (node.body, node.epilogue))
            node = replace(with_operands(node, [node.operands[n] for n in read]), body=body, epilogue=epilogue)
            views = [views[n] for n in (*read, -1)]
        operands = map(self._described, [x.modes for x in node.operands], views)
        arrays = (*operands, self._described(node.result.dimensions, views[-1], is_written=True))
        key = node, extents or self._extents, arrays, self._room - sum(nbytes for _, nbytes in self._resident)
        plan = self._plans.get((key, path)) or self._plans.add((key, path), TilePlan(*key, self._request, path))
        self._jobs.append(TileJob(plan, views))

    def _described(self, modes: tuple[int, ...], view: SourceView, is_written: bool = False) -> TiledArray:
        layout, source, offset = view
        strides = tuple(stride if extent > 1 else 0 for extent, stride in zip(*layout[:2], strict=True))
        is_staged = isinstance(source, DatasetSource) or layout.device != self._device.name
        if source.is_file and layout.nbytes:  # Such a memory map would need a copy for a matrix product anyway.
            steps = [stride for stride in strides if stride] or [layout.dtype.itemsize]
            is_staged |= not layout.dtype.isnative or layout.alignment == 1 or min(steps) != layout.dtype.itemsize
        chunks = source.chunks(offset, layout, is_written) if layout.nbytes else ()
        return TiledArray(modes, layout._replace(strides=strides), is_staged, source.is_file, chunks)

    def _copy(self, source: SourceView, target: SourceView) -> None:
        modes, dtype = tuple(range(len(target.layout.shape))), native(target.layout.dtype)
        node = Einsum((Operand(Value(0, dtype, modes), modes),), Load(0), Value(1, dtype, modes), dtype)
        self._loop(node, [source, target], target.layout.shape)

    def _temporary(self, shape: Sequence[int], like: Value | SourceView, last_read: int) -> SourceView:
        dtype = like.dtype if isinstance(like, Value) else native(like.layout.dtype)
        device, layout = self._device, packed_layout(shape, dtype, HOST)
        if layout.nbytes + sum(nbytes for _, nbytes in self._resident) <= _SHARE_FOR_INTERMEDIATES * self._room:
            self._resident.append((last_read, layout.nbytes))
        elif device.name != HOST and layout.nbytes <= _SHARE_OF_THE_HOST * get_device(HOST).free_memory():
            device = get_device(HOST)
        else:
            return SourceView(layout, MemorySource(partial(temporary_file, layout.nbytes), is_file=True))
        source = MemorySource(partial(device.hold, layout.nbytes, "intermediate"))
        return SourceView(layout._replace(device=device.name), source)

    def _sliceable(self, view: SourceView) -> SourceView:
        """A view of a dataset that no slices give, such as a reshape, is taken from a copy in a temporary file."""
        layout, source, offset = view
        if not isinstance(source, DatasetSource) or not layout.nbytes or source.selection(offset, layout):
            return view
        whole = SourceView(source.layout._replace(device=HOST), source)
        copy = MemorySource(partial(temporary_file, whole.layout.nbytes), is_file=True)
        self._copy(whole, whole._replace(source=copy))
        return view._replace(source=copy)


def _last_reads(nodes: Sequence[Node]) -> dict[Value, int]:
    """For each value, the place of the last node that reads it or a view of it."""
    places: dict[Value, int] = {}
    for place, node in reversed(list(enumerate(nodes))):
        for value, _ in node.operands:
            places[value] = max(places.get(value, place), places.get(node.result, place) if is_view(node) else place)
    return places


def _transposed(view: SourceView, axes: Sequence[int]) -> SourceView:
    shape, strides = (tuple(numbers[axis] for axis in axes) for numbers in view.layout[:2])
    return view._replace(layout=view.layout._replace(shape=shape, strides=strides))
