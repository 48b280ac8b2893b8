"""The source of the sparse kernels, the table of one step, and the executable that joins them."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from tensorops.base.dtypes import FLOAT64, DType, promote
from tensorops.base.layout import FULL_ALIGNMENT
from tensorops.base.sizes import ceil_div, round_up
from tensorops.engines.chain import Chain, Link, Place, WorkspaceOffset
from tensorops.engines.decision import Request
from tensorops.engines.kernels import source
from tensorops.engines.kernels.direct import WARP
from tensorops.engines.kernels.source import EntryPoint, KernelSource, c_type
from tensorops.engines.kernels.sparse import search
from tensorops.engines.kernels.sparse.jobs import BlockJobs, Run, jobs_of
from tensorops.engines.kernels.sparse.search import STAGES, THREADS, SparseChoice
from tensorops.engines.uploads import Uploads
from tensorops.problem.blocks import BlockProblem, LabelledBlocks
from tensorops.problem.problem import Access, Problem, copy_problem
from tensorops.runtime.device import Block
from tensorops.runtime.executable import Executable, Launch, Scalars
from tensorops.scalar.formula import SCALING, Factor, Product

_GEOMETRY = struct.Struct("=5q14i")
"""This and the records below are those of `table.cuh`."""
_HUGE = 2**30
"""So many elements, terms or words need 64-bit indices, which are slower and so are compiled apart."""
_ITEMS_WANTED = 2**15
"""With more boxes than this, a warp takes several, so that the table does not grow with the data."""
_MOST_BLOCKS_FOR_ELEMENTS = 2**13


@cache
def _stand_in(dtype: DType) -> Problem:
    """A problem with the kernels' pointers: the table, both factors and the result."""
    access = Access(dtype, ())
    return Problem((), 0, (access,) * 3, access, Product((Factor(0), Factor(1))).body, SCALING, dtype)


@cache
def source_for(dtype: DType, on_tensor_cores: bool, is_huge: bool = False) -> str:
    index = "long long" if is_huge else "int"
    kernels = "".join(
        f"KERNEL __launch_bounds__(THREADS, {one.resident}) {one.kernel}(PARAMETERS) {{\n"
        f"    {one.method}<{one.rows}, {one.columns}, {one.depth}>(arguments, geometry);\n}}\n"
        for one in search.variants(dtype)
    )
    return f"""{source.preamble(_stand_in(dtype))}{source.header("tiles")}
using T = {c_type(dtype)};
using Wide = {c_type(promote([dtype, FLOAT64]))};
using Index = {index};
using Unsigned = unsigned {index};
constexpr Method METHOD = {"NATIVE" if on_tensor_cores else "PLAIN"};
constexpr int THREADS = {THREADS}, STAGES = {STAGES};
{"".join(source.header(f"sparse/{name}") for name in ("table", "direct", "tiled"))}{kernels}"""


def generate(problem: BlockProblem, choice: SparseChoice, request: Request) -> tuple[KernelSource, np.ndarray]:
    """Return the launches of a step, and its table."""
    jobs, (variant, splits), dtype = jobs_of(problem.table), choice, problem.dtype
    size, steps = problem.extents[0], [sum(access.strides) for access in problem.tensors]
    if variant.is_tiled:
        sides, rounds = [jobs.rows, jobs.columns, jobs.batch], 1
        teams, items = np.zeros(len(jobs.blocks), np.int64), search.tile_counts(jobs, variant)
    else:
        sides, (teams, boxes) = [jobs.lines, jobs.columns, []], search.teams_and_boxes(jobs, variant, request.chip)
        rounds = 1 + int(boxes.sum()) // _ITEMS_WANTED
        items = -(-boxes // rounds)
    kept, count = [run for side in sides for run in side], int(items.sum())

    # The longest sums start first, so that the launch does not end with one of them.
    order, first_items = (-jobs.terms).argsort(kind="stable"), np.empty_like(items)
    first_items[order] = items[order].cumsum() - items[order]
    start, *strides = _places(jobs.table.result, kept, jobs.blocks)
    header = [start, first_items, jobs.bounds[:-1], jobs.counts, jobs.first_terms[:-1], jobs.first_terms[1:], teams]
    job_fields = [*header, *map(jobs.volume, sides), *(jobs.extents[run] for run in kept), *strides]
    product_fields = _product_fields(jobs, kept)

    first_product = count + len(job_fields) * len(items)
    words = first_product + len(product_fields) * len(jobs.products[0])
    is_huge = max(words, int(jobs.positions[-1]), *problem.extents, *map(abs, steps)) >= _HUGE
    table = np.empty(words, np.int64 if is_huge else np.int32)
    table[:count] = (count + len(job_fields) * order).repeat(items[order])
    for part, fields in (table[count:first_product], job_fields), (table[first_product:], product_fields):
        for number, field in enumerate(fields):
            part[number :: len(fields)] = field

    ends = itertools.accumulate(map(len, [*sides, jobs.inner]), initial=0)
    flags = [own[n] for own in (jobs.table.conjugated, jobs.inner_is_fastest) for n in (jobs.left, jobs.right)]
    numbers = (
        first_product,
        size,
        *(steps[n] for n in (jobs.left, jobs.right, -1)),
        count,
        rounds,
        splits,
        len(problem.inputs),
        *ends,
        *flags,
    )
    adding_bits = 5 if splits > WARP else 0
    geometry, entries = _GEOMETRY.pack(*numbers, adding_bits), []

    def for_elements(threads: int) -> int:
        return min(ceil_div(threads, THREADS), _MOST_BLOCKS_FOR_ELEMENTS)

    if jobs.leaves_gaps:
        entries.append(EntryPoint("clear", for_elements(size), THREADS, 0, splits, geometry))
    if count:
        blocks = count if variant.is_tiled else ceil_div(count * WARP, THREADS)
        entries.append(EntryPoint(variant.kernel, blocks, THREADS, variant.shared_bytes(dtype), splits, geometry))
    if splits > 1:
        entries.append(EntryPoint("add_splits", for_elements(size << adding_bits), THREADS, 0, 1, geometry))
    text = source_for(dtype, search.uses_tensor_cores(dtype, request), is_huge)
    return KernelSource(text, tuple(entries), (splits > 1) * splits * size * dtype.itemsize, _GEOMETRY.size), table


def _places(tensor: LabelledBlocks, runs: Sequence[Run], blocks: np.ndarray) -> list[np.ndarray | int]:
    """Where each of these blocks starts, and then its stride along each run."""
    strides: dict[int, np.ndarray] = {}
    for mode, own in zip(tensor.modes, tensor.structure.strides.T, strict=True):
        strides[mode] = strides[mode] + own if mode in strides else own
    return [tensor.structure.starts[blocks], *[strides[run[0]][blocks] if run[0] in strides else 0 for run in runs]]


def _product_fields(jobs: BlockJobs, kept: Sequence[Run]) -> list[np.ndarray | int]:
    left, right = (
        _places(jobs.table.factors[n], [*kept, *jobs.inner], jobs.products[n]) for n in (jobs.left, jobs.right)
    )
    places = [place for pair in zip(left, right, strict=True) for place in pair]
    return [jobs.positions[:-1], jobs.positions[1:], *places, *(jobs.extents[run] for run in jobs.inner)]


def build(problem: BlockProblem, choice: SparseChoice, request: Request) -> Executable:
    from tensorops.engines.kernels.loaded import load  # Only loading needs CuPy.

    if not all(access.is_regular for access in problem.tensors):
        return _on_aligned_copies(problem, choice, request)
    program, table = generate(problem, choice, request)
    kernel, jobs = load(_stand_in(problem.dtype), program, request.device), jobs_of(problem.table)
    uploads = request.uploads or Uploads(request.device)
    block = uploads.add(table)
    if uploads is not request.uploads:
        uploads.send()
    return _SparseStep(kernel, block, jobs.left, jobs.right, program.workspace_bytes)


def _on_aligned_copies(problem: BlockProblem, choice: SparseChoice, request: Request) -> Executable:
    tensors, places, copies, nbytes = list(problem.tensors), list[Place](range(len(problem.tensors))), [], 0
    for position, access in enumerate(problem.tensors):
        if not access.is_regular:
            tensors[position], places[position] = problem.packed(access, access.dtype), WorkspaceOffset(nbytes)
            nbytes += round_up(problem.nbytes(access), FULL_ALIGNMENT)
            way = -1 if position == len(problem.inputs) else 1
            source_access, target = (access, tensors[position])[::way]
            copy = request.plan_helper(
                copy_problem(problem.extents, source_access, target, access.dtype), "aligned copy"
            )
            copies.append(Link(copy, (position, places[position])[::way]))
    aligned = replace(problem, inputs=tuple(tensors[:-1]), output=tensors[-1])
    copies.insert(len(copies) - (not problem.output.is_regular), Link(build(aligned, choice, request), tuple(places)))
    return Chain(copies, nbytes)


@dataclass(frozen=True)
class _SparseStep:
    kernel: Executable
    table: Block
    left: int
    right: int
    workspace_bytes: int

    def launcher(self, pointers: Sequence[int], scalars: Scalars, workspace: int, stream: int) -> Launch:
        tensors = self.table.pointer, pointers[self.left], pointers[self.right], pointers[-1]
        return self.kernel.launcher(tensors, (1,), workspace if self.workspace_bytes else 0, stream)
