"""The tiled kernel: a contraction on tensor cores that gathers its operands and scatters its result in place.

A tile is a box of the iteration space, so it can span the fastest modes of all three tensors at once.
Operands are copied into a ring of buffers (stages) ahead of the products, even across tiles. The result passes
through shared memory, and is written in its own order.
"""

from tensorops.engines.kernels import costs, source
from tensorops.engines.kernels.direct import WIDEST_ACCESS
from tensorops.engines.kernels.source import EntryPoint, Indexing, KernelSource, c_type, counter_size, lines
from tensorops.engines.kernels.tiling import BLOCK_COLUMNS, BLOCK_ROWS, TileLayout, is_short_sum
from tensorops.scalar.operators import UnaryOperator


def generate(layout: TileLayout, multiprocessors: int, resident: int) -> KernelSource:
    problem, tiling = layout.problem, layout.tiling
    indexing = Indexing(
        problem, max(layout.work, layout.steps * tiling.splits, problem.nbytes(problem.output) * tiling.splits)
    )
    (m, n), stages, element = tiling.blocks_per_warp, tiling.stages, c_type(problem.dtype)
    conjugates = [int(layout.product.factors[index].operator is UnaryOperator.CONJ) for index in tiling.pairing[:2]]
    left, right = (
        f"Tile<{c_type(matrix.access.dtype)}, {matrix.strides[0]}, {matrix.strides[1]}, {conjugate}, {element}>"
        for matrix, conjugate in zip((layout.left, layout.right), conjugates, strict=True)
    )
    padded = (layout.rows, layout.columns, layout.depth) != tuple(map(tiling.size, tiling.pairing[2:5]))
    blocks = min(layout.work, multiprocessors * resident) if tiling.persistent else layout.work
    method = "FULL" if layout.method == "SPLIT" and is_short_sum(problem) else layout.method
    run = f"(blockIdx.x + {{}}) * {layout.work}ull / {blocks}"
    text = f"""{source.preamble(problem)}{source.header("tiles")}{indexing.declarations}
constexpr int STAGES = {stages}, STAGE_BYTES = {layout.stage_bytes}, STEPS = {layout.steps};
constexpr Index TILES = {counter_size(layout.tile_digits)};
constexpr Index WORK_STEP = {1 if layout.takes_runs else blocks};
INLINE Index first_work() {{ return {run.format(0) if layout.takes_runs else "blockIdx.x"}; }}
INLINE Index end_of_work() {{ return {run.format(1) if layout.takes_runs else layout.work}; }}
using Sums = Accumulator<{element}, {m}, {n}>;
using Left = {left};
using Right = {right};
{_fetcher(layout, indexing)}{_store(layout, indexing)}
extern "C" __global__ void __launch_bounds__({tiling.threads}, {resident}) contract(const Arguments arguments) {{
    extern __shared__ uint4 shared_words[];
    char* const shared = (char*)shared_words;
    if ({int(padded)}) {{  // No copy ever writes the padding.
        for (int n = threadIdx.x; n < STAGES * STAGE_BYTES / 16; n += {tiling.threads}) shared_words[n] = {{}};
        __syncthreads();
    }}
    const int warp = threadIdx.x / 32;
    const int row = warp % {tiling.warps[0]} * {BLOCK_ROWS * m};
    const int column = warp / {tiling.warps[0]} * {BLOCK_COLUMNS * n};
    Fetcher fetcher;
    #pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) fetcher.next(arguments, shared + stage * STAGE_BYTES);
    int stage = 0;
    for (Index work = first_work(); work < end_of_work(); work += WORK_STEP) {{
        Sums sums;
        #pragma unroll 1
        for (int step = 0; step < STEPS; step++) {{
            await_copies<STAGES - 2>();
            __syncthreads();
            fetcher.next(arguments, shared + (stage ? stage - 1 : STAGES - 1) * STAGE_BYTES);
            const char* const operands = shared + stage * STAGE_BYTES;
            const Left left = Left::from(operands, row);
            const Right right = Right::from(operands + {layout.left.nbytes}, column);
            #pragma unroll {1 if layout.method == "SPLIT" else 4}
            for (int k = 0; k < {layout.depth}; k += Sums::DEPTH) sums.advance<{method}>(left, right, k);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }}
        {"" if tiling.persistent else "__syncthreads();"}
        store_tile(arguments, sums, shared + {stages * layout.stage_bytes * tiling.persistent}, work, row, column);
    }}
}}
"""
    return KernelSource(text, (EntryPoint("contract", blocks, tiling.threads, layout.shared_bytes),))


def _fetcher(layout: TileLayout, indexing: Indexing) -> str:
    of_tile = indexing.left_over(layout.problem.extents, "tile", layout.tile_digits)
    of_step = indexing.left_over(layout.problem.extents, "position", layout.step_digits)
    beyond = layout.steps * layout.tiling.splits > counter_size(layout.step_digits)
    origins, copies = [], []
    for side, (index, loader) in enumerate(zip(layout.tiling.pairing[:2], layout.loaders, strict=True)):
        strides = layout.problem.inputs[index].strides
        origin = f"({indexing.offset('tile', layout.tile_digits, strides)}) + ({loader.start(1)})"
        origins.append(f"move({side}, arguments.tensor[{index}] + {origin});")
        width = loader.elements * layout.problem.inputs[index].dtype.itemsize
        copies += [
            f"source = origin[{side}] + ({indexing.offset('position', layout.step_digits, strides)});",
            f"target = stage + {side * layout.left.nbytes} + {loader.start(0)};",
            f"if (filled[{side}]++ < STAGES)" if layout.reloads[side] < 1 else "",
            loader.loop(f"copy_async<{width}>(target + shift0, source + shift1, valid && exists);", "left"),
        ]
    return f"""
// Copies the operands for one step after another, running ahead of the products.
struct Fetcher {{
    Index work = first_work(), end = end_of_work();
    int step = 0{"".join(f", {name}" for name in of_tile)};
    const char* origin[2] = {{}};
    Index filled[2] = {{}};  // Steps since each operand's origin moved.

    INLINE void move(int side, const char* to) {{
        if (to != origin[side]) origin[side] = to, filled[side] = 0;
    }}

    INLINE void next(const Arguments& arguments, char* stage) {{
        if (work < end) copy(arguments, stage);
        commit_copies();
    }}

    INLINE void copy(const Arguments& arguments, char* stage) {{
        if (step == 0) {{
            const Index tile = {"work % TILES" if layout.tiling.splits > 1 else "work"};
            {lines([*origins, *(f"{name} = {value};" for name, value in of_tile.items())], 3)}
        }}
        const Index position = Index(step) * {layout.tiling.splits}{" + work / TILES" * (layout.tiling.splits > 1)};
        const bool exists = {f"position < {counter_size(layout.step_digits)}" if beyond else "true"};
        const char* source;
        char* target;
        {lines([*(f"const int {name} = {value};" for name, value in of_step.items()), *copies], 2)}
        if (++step == STEPS) step = 0, work += WORK_STEP;
    }}
}};
"""


def _store(layout: TileLayout, indexing: Indexing) -> str:
    problem, addend = layout.problem, layout.product.addend
    _, matrix, copier = layout.staging
    (m, n), staged, stored = layout.tiling.blocks_per_warp, c_type(matrix.access.dtype), c_type(problem.output.dtype)
    size, along = matrix.access.dtype.itemsize, copier.axes[0].strides

    def early(e: str) -> str:
        total = f"sums(m, n, {e})"
        return total if addend else source.stored_value(problem, str, total)

    place = f"corner + ((16 * m + 8 * half) * {matrix.strides[0]} + 8 * n * {matrix.strides[1]}) * {size}"
    if matrix.strides[1] == 1 and size < WIDEST_ACCESS:
        write = f"store_pack<{staged}, 2>({place}, {{{{{early('2 * half')}, {early('2 * half + 1')}}}}});"
    else:
        write = f"EACH(e, 2) *({staged}*)({place} + e * {matrix.strides[1] * size}) = {early('2 * half + e')};"
    late = "total"
    starts = []
    if addend:
        offset = indexing.offset("tile", layout.tile_digits, problem.inputs[addend.operand].strides)
        starts.append(f"const char* addend = arguments.tensor[{addend.operand}] + ({offset}) + ({copier.start(2)});")
        late = source.stored_value(
            problem, lambda c: source.load_from(problem, c, f"addend + shift2 + e * Offset({along[2]})")
        )
    together = copier.shared_elements
    read = f"load_pack<{staged}, {together}>(source + shift0 + first * {along[0]})"
    body = f"""if (valid) {{
                Pack<{stored}, {copier.elements}> values;
                _Pragma("unroll") for (int first = 0; first < {copier.elements}; first += {together}) {{
                    const auto totals = {read};
                    _Pragma("unroll") for (int e = first; e < first + {together}; e++) {{
                        const auto total = totals.item[e - first];
                        values.item[e] = {late};
                    }}
                }}
                {"stream_pack" if costs.streams_result(problem) else "store_pack"}(target + shift1, values);
            }}"""
    origin = indexing.offset("tile", layout.tile_digits, problem.output.strides)
    split = f" + Offset(work / TILES) * {problem.nbytes(problem.output)}" * (layout.tiling.splits > 1)
    left_over = (
        f"const int {name} = {v};"
        for name, v in indexing.left_over(layout.problem.extents, "tile", layout.tile_digits).items()
    )
    return f"""
INLINE void store_tile(const Arguments& arguments, const Sums& sums, char* staging, Index work, int row, int column) {{
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    char* const corner = staging + ((row + g) * {matrix.strides[0]} + (column + 2 * t) * {matrix.strides[1]}) * {size};
    EACH(m, {m}) EACH(n, {n}) EACH(half, 2) {write}
    __syncthreads();
    const Index tile = {"work % TILES" if layout.tiling.splits > 1 else "work"};
    const char* source = staging + {copier.start(0)};
    char* target = arguments.tensor[{len(problem.inputs)}] + ({origin}){split} + ({copier.start(1)});
    {lines([*starts, *left_over])}
    {copier.loop(body, "left")}
}}
"""
