"""The plans of one node's tiles. Each shape of tile takes the ordinary passes from `select` on."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorops.base.dtypes import BYTE, DType
from tensorops.base.layout import HOST, Layout, alignment_of, packed_layout, slowest_first
from tensorops.base.options import Autotune, Options
from tensorops.base.sizes import ceil_div
from tensorops.compiler.memory import offsets_of
from tensorops.compiler.pipeline import compile_plan, plan_for
from tensorops.compiler.schedule import Buffer, Schedule, Storage, TensorView, make_step
from tensorops.compiler.target import CallSignature, Target
from tensorops.compiler.tiles import search
from tensorops.compiler.tiles.search import TiledArray, TileSearch
from tensorops.engines.chain import Chain, Link
from tensorops.engines.decision import Request
from tensorops.ir.computation import Computation, Einsum, Sum, Summand, Value
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.tree import Path
from tensorops.problem import partial_sums
from tensorops.runtime.executable import Executable
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import Apply, Formula, Load, Position, Reduce
from tensorops.scalar.operators import BinaryOperator, Structural

_SHARE_FOR_TILES, _SHARE_IN_A_NETWORK = 0.75, 0.25
"""The rest is left for the engines' workspace, and for a network's intermediates."""
_LARGEST_TILES = 2**31


class TileBody(NamedTuple):
    """What runs for a tile. Each executable takes the pointers of the operands, offsets, result and sums."""

    first: Sequence[Executable]
    later: Sequence[Executable] = ()
    """Runs in place of `first` for the further terms of a sum that is cut."""
    finish: Sequence[Executable] = ()
    """Applies the epilogue, after the last term."""


class TilePlan:
    """How one node is cut, and the executables of its tiles. It holds no data."""

    def __init__(
        self,
        node: Einsum,
        extents: Sequence[int],
        arrays: Sequence[TiledArray],
        room: int,
        request: Request,
        path: Path,
    ) -> None:
        """`arrays` are the operands and then the result. With a `path`, the node is a network, and may be sliced."""
        self.arrays, self.extents, self._node, self._request, self._path = arrays, extents, node, request, path
        body, _ = tree.split_epilogue(node.formula)
        scalars = tree.scalar_dtype(node.formula, node.dtype, node.result.dtype)
        part = tree.node_dtype(body, node.dtype, scalars) if isinstance(body, Reduce) else BYTE
        costs = search.ON_HOST if request.device.name == HOST else search.ON_GPU
        tiles = TileSearch(arrays, extents, 3 * part.itemsize, costs, bool(path))
        self.lengths = tiles.best(min(room * (_SHARE_IN_A_NETWORK if path else _SHARE_FOR_TILES), _LARGEST_TILES))
        self.counts = {m: ceil_div(extents[m], self.lengths[m]) for m in tiles.order if self.lengths[m] < extents[m]}
        """The ranges of each mode that is cut, from the outermost loop."""
        self.count = math.prod(self.counts.values())
        self.terms = math.prod(count for mode, count in self.counts.items() if mode not in node.result.dimensions)
        self.positions = [
            at for at in tree.positions(node.formula) if any(at.steps[m : m + 1] > (0,) for m in self.counts)
        ]
        """A tile counts its elements from 0, so for each of these it is given an offset."""
        self._limit = max(room - tiles.judge(self.lengths)[1], room // 8)

        adds = isinstance(body, Reduce) and body.operator is BinaryOperator.ADD and part == node.dtype
        total = partial_sums.total_dtype(body, part, self.terms) if isinstance(body, Reduce) and adds else part
        self._sums: tuple[DType, ...] = (part, total) if self.terms > 1 or path else ()
        points = math.prod(arrays[-1].tile(self.lengths).shape)
        *self.sum_offsets, self.sum_bytes = offsets_of(points * dtype.itemsize for dtype in self._sums)
        self.sum_offsets += self.sum_offsets[-1:]  # The total is updated in place.
        sizes = [dict.fromkeys((self.lengths[m], extents[m] % self.lengths[m] or self.lengths[m])) for m in self.counts]
        self.bodies = {shape: self._body(self.lengths_of(shape)) for shape in itertools.product(*sizes)}
        self.workspace_bytes = max(
            one.workspace_bytes for body in self.bodies.values() for stage in body for one in stage
        )

    def lengths_of(self, shape: Sequence[int]) -> list[int]:
        """The extents of all the modes, in a tile that has this `shape` along those that are cut."""
        cut = dict(zip(self.counts, shape, strict=True))
        return [cut.get(mode, extent) for mode, extent in enumerate(self.extents)]

    def _layout(self, array: TiledArray, lengths: Sequence[int]) -> Layout:
        """A tile as the device sees it."""
        tile = array.tile(lengths)
        if array.is_staged:
            return tile.repacked(self._request.device.name)
        moves = [
            self.lengths[m] * stride for m, stride in zip(array.modes, tile.strides, strict=True) if m in self.counts
        ]
        return tile._replace(alignment=math.gcd(tile.alignment, *map(alignment_of, moves)))

    def _body(self, lengths: Sequence[int]) -> TileBody:
        node, device = self._node, self._request.device.name
        *operands, (kept, out) = [(array.modes, self._layout(array, lengths)) for array in self.arrays]
        operands += [((), packed_layout((), position.dtype, device)) for position in self.positions]
        sums = [(kept, packed_layout(out.shape, dtype, device, slowest_first(out.strides))) for dtype in self._sums]
        tensors = [*operands, (kept, out), *sums, *sums[-1:]]
        views = [TensorView(*tensor, Buffer(Storage.ARGUMENT, n)) for n, tensor in enumerate(tensors)]
        result, part, total, new_total = range(len(operands), len(operands) + 4)

        def shifted(index: Formula, at: Position) -> Formula:
            return Apply(BinaryOperator.ADD, (index, Load(len(node.operands) + self.positions.index(at), at.dtype)))

        def in_tile(leaf: Formula) -> Formula:
            if isinstance(leaf, Position) and leaf in self.positions:
                return shifted(leaf, leaf)
            if isinstance(leaf, Reduce):
                return replace(leaf, extents=tuple((mode, lengths[mode]) for mode, _ in leaf.extents))
            return leaf

        formula = tree.rewrite(node.formula, in_tile)
        if not sums:
            return TileBody([self._step(views, formula, result, node.dtype, scaled=True)])
        body, epilogue = tree.split_epilogue(formula)
        assert isinstance(body, Reduce)
        (narrow, wide), is_plain = self._sums, self._sums[0] == node.dtype

        latest: Formula = Load(part, wide)
        match tree.find_reduce(node.formula):
            case Reduce(_, (Apply(Structural.PAIR, (_, Position() as at)),)) if at in self.positions:
                # The engines find an argmax by its plain position, so the offset is added to what they found.
                body = replace(body, arguments=(Apply(Structural.PAIR, (body.arguments[0].arguments[0], at)),))
                value, index = (Apply(side, (latest,)) for side in (Structural.FIRST, Structural.SECOND))
                latest = Apply(Structural.PAIR, (value, shifted(index, at)))
        if self._path:
            term = self._network(views, lengths, part)
        else:
            term = self._step(views, body, part, node.dtype, scaled=tree.has_parameters(body))
        both = Apply(body.operator, (Load(total, wide), latest))
        working = wide if is_plain else node.dtype
        start = self._step(views, latest, total, working, is_helper=True)
        add = self._step(views, both, new_total, working, is_helper=True)
        # As a reduction of one term, the total tells a semiring's conversions what they apply to.
        summed = replace(body, arguments=(Load(total, None if is_plain else narrow),), extents=())
        finish = tree.with_epilogue(summed, epilogue)
        return TileBody(
            [term, start], [term, add], [self._step(views, finish, result, working, scaled=True, is_helper=True)]
        )

    def _step(
        self,
        views: Sequence[TensorView],
        formula: Formula,
        output: int,
        dtype: DType,
        scaled: bool = False,
        is_helper: bool = False,
    ) -> Executable:
        """A step that is `scaled` takes the node's scalars. Any engine may run a helper."""
        read = tree.loaded(formula)
        formula = tree.renumbered(formula, {old: new for new, old in enumerate(read)})
        # Every problem has an input, so a step without one takes its own result, and does not read it.
        step = make_step([views[n] for n in read or [output]], views[output], formula, dtype, scaled)
        if scaled and self._node.scalars:
            step = replace(step, takes_scalars=False, scalars=self._node.scalars)
        request = replace(self._request, options=Options()) if is_helper else self._request
        schedule = Schedule(tuple(view.buffer for view in views), (step.output,), (), (step,))
        return plan_for(
            schedule, (), self._limit, request, timed=request.options.autotune is Autotune.MEASURE
        ).executable

    def _network(self, views: Sequence[TensorView], lengths: Sequence[int], output: int) -> Executable:
        node, request, layout = self._node, self._request, views[output].layout
        operands = node.operands[: len(tree.loaded(node.body))]
        product, part = (Value(len(operands) + n, layout.dtype, node.result.dimensions) for n in range(2))
        nodes = Einsum(operands, node.body, product, node.dtype), Sum((Summand(product.operand, 0),), part, node.dtype)
        signature = CallSignature(tuple(view.layout for view in views[: len(operands)]), layout)
        plan = compile_plan(
            Computation(tuple(operand.value for operand in operands), nodes, (part,)),
            Target(tuple(lengths), signature, request.options, PathCostModel.of(request.device, node.dtype)),
            self._path,
            self._limit,
            request,
            sliced=(),
            constants=None,
            timed=False,
            given=(),
        )
        return Chain([Link(plan.executable, (*range(len(operands)), output), (1,))], 0)
