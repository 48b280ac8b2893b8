"""The source of the warpgroup kernel as a whole."""

from tensorops.engines.kernels import source
from tensorops.engines.kernels.source import EntryPoint, KernelSource, c_type, counter_size
from tensorops.engines.kernels.warpgroup.loads import LoadWriter
from tensorops.engines.kernels.warpgroup.stores import StoreWriter
from tensorops.engines.kernels.warpgroup.tiling import WARPGROUP, WarpgroupLayout
from tensorops.engines.kernels.warpgroup.writer import TileWriter
from tensorops.scalar.operators import UnaryOperator

_EVEN_REGISTERS = 168
"""What each thread starts with. The producers give up what the consumers need beyond that."""
_FEWEST_PRODUCER_REGISTERS = {False: 104, True: 56}
"""By whether the panels are packed beforehand."""


def most_registers(is_packed: bool) -> int:
    """The registers that a consumer thread can have."""
    return (3 * _EVEN_REGISTERS - _FEWEST_PRODUCER_REGISTERS[is_packed]) // 2


def generate(layout: WarpgroupLayout, multiprocessors: int) -> KernelSource:
    return _WarpgroupWriter(layout, min(layout.work, multiprocessors)).program()


class _WarpgroupWriter(TileWriter):
    def program(self) -> KernelSource:
        layout, loads = self.layout, LoadWriter(self.layout, self.blocks)
        pieces = [
            source.preamble(self.problem),
            *map(source.header, ("tiles", "float16_parts", "warpgroup/instructions")),
            self._constants(),
            self._instructions(),
            *map(source.header, ("warpgroup/panels", "warpgroup/stages")),
            self._tile_order(),
            loads.producer(),
            StoreWriter(layout, self.blocks).store_tile(),
            self._kernel(),
        ]
        entries = [EntryPoint("contract", self.blocks, 3 * WARPGROUP, layout.shared_bytes)]
        if packed := layout.packed_panels:
            threads = max(panels.writers for panels in packed)
            pieces.append(loads.packing_kernel(threads))
            entries.insert(0, EntryPoint("pack", sum(panels.count for panels in packed), threads))
        return KernelSource("".join(pieces), tuple(entries), layout.packed_bytes)

    def _constants(self) -> str:
        layout, tiling, product = self.layout, self.tiling, self.problem.product
        assert product is not None
        signs = [-1 if product.factors[index].operator is UnaryOperator.CONJ else 1 for index in tiling.pairing[:2]]
        takes_turns = not layout.is_half and layout.all_steps > 2
        return f"""{self.indexing.declarations}using Element = {c_type(self.problem.dtype)};
constexpr int STAGES = {tiling.stages}, STAGE_BYTES = {layout.stage_bytes}, LEFT_BYTES = {layout.left_bytes};
constexpr int BARRIERS = {layout.barriers_offset};
constexpr int BLOCKS = {layout.blocks}, COLUMNS = {layout.columns}, DEPTH = {layout.depth}, REALS = {layout.reals};
constexpr int ROW_STRIDE = {layout.left_strides[0]}, INNER_STRIDE = {layout.left_strides[1]};
constexpr int LEFT_SIGN = {signs[0]}, RIGHT_SIGN = {signs[1]};
constexpr bool IS_ROUNDED = {int(layout.is_rounded)}, PACKS_LEFT = {int(tiling.packed == 2)};
constexpr bool TAKES_TURNS = {int(takes_turns)};
constexpr Index TILES = {counter_size(layout.tile_digits)}, STEPS = {layout.all_steps}, SPLITS = {tiling.splits};
using Sums = Accumulator<float, 1, COLUMNS / 8>;
"""

    def _instructions(self) -> str:
        """`wgmma` names each of its registers, so its text depends on the number of columns."""
        columns, kind = self.layout.columns, "bf16" if self.problem.dtype.name == "bfloat16" else "f16"
        count = columns // 2
        sums = ", ".join(f"%{n}" for n in range(count))
        outputs = ", ".join(f'"+f"(d.sum[0][{n // 4}][0][{n % 4}])' for n in range(count))

        def overload(parameter: str, operand: str, inputs: str, transposes: str) -> str:
            return f"""
INLINE void wgmma(Sums& d, {parameter}, unsigned long long b, bool accumulates) {{
    asm volatile(
        "{{ .reg .pred p; setp.ne.b32 p, %{count}, 0; wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
        "{{{sums}}}, {operand}, %{count + 1}, p, 1, 1, {transposes}; }}"
        : {outputs}
        : "r"(int(accumulates)), "l"(b), {inputs});
}}
"""

        registers, inputs = (
            ", ".join(form.format(n, count + 2 + n) for n in range(4)) for form in ("%{1}", '"r"(a[{0}])')
        )
        from_registers = overload("const unsigned (&a)[4]", f"{{{registers}}}", inputs, "0")
        return from_registers + overload("unsigned long long a", f"%{count + 2}", '"l"(a)', "0, 0")

    def _tile_order(self) -> str:
        if self.layout.band is None:
            return "INLINE Index tile_of(Index work) { return work % TILES; }\n"
        outer, inner, across = self.layout.band
        return f"""
// Tiles go in bands, so that those that run together share both operands in the second-level cache.
INLINE Index tile_of(Index work) {{
    const Index place = work % {outer * inner}, within = place % {across * inner}, band = (place - within) / {inner};
    const Index across = min(Index({across}), {outer} - band);
    return work % TILES - place + (band + within % across) * {inner} + within / across;
}}
"""

    def _kernel(self) -> str:
        layout, tiling, pairing = self.layout, self.tiling, self.tiling.pairing
        padded = (layout.rows, layout.depth // layout.reals) != (tiling.size(pairing.rows), tiling.size(pairing.inner))
        giving = taking = ""
        if layout.consumer_registers > _EVEN_REGISTERS - 16:
            giving = (
                f'asm volatile("setmaxnreg.dec.sync.aligned.u32 {_FEWEST_PRODUCER_REGISTERS[tiling.packed > 0]};");'
            )
            taking = f'asm volatile("setmaxnreg.inc.sync.aligned.u32 {most_registers(tiling.packed > 0)};");'
        return f"""
INLINE void consume(const Arguments& arguments, Ring ring) {{
    const int first_row = first_row_of(__shfl_sync(~0u, threadIdx.x / 32, 0) - 4);
    const bool is_first = consumer() == 0;
    if (TAKES_TURNS && !is_first) pass_turn();
    int buffer = 0;
    for (Index work = blockIdx.x; work < TILES * SPLITS; work += {self.blocks}) {{
        Sums sums[BLOCKS];
        #pragma unroll 1
        for (Index step = work / TILES; step < STEPS; step += SPLITS) {{
            await_phase(ring.filled(), ring.parity);
            multiply_stage<Element>(sums, ring.left(), first_row, ring.right(), step < SPLITS);
            arrive_as_warp(ring.released());
            ring.advance();
        }}
        store_tile(arguments, sums, work, ring.memory, buffer);
        buffer ^= {int(tiling.buffers == 2)};
    }}
    if (TAKES_TURNS && is_first) await_turn();
    {"await_stores<0>();" * bool(tiling.buffers)}
}}

extern "C" __global__ void __launch_bounds__({3 * WARPGROUP}, 1) contract(const Arguments arguments) {{
    extern __shared__ __align__(128) uint4 shared_words[];
    char* const shared = (char*)shared_words;
    if ({int(padded)} && !PACKS_LEFT) EACH(stage, STAGES) {{  // No copy ever writes the padding.
        uint4* const left = shared_words + stage * STAGE_BYTES / 16;
        for (int n = threadIdx.x; n < LEFT_BYTES / 16; n += {3 * WARPGROUP}) left[n] = {{}};
    }}
    if (threadIdx.x < STAGES) {{
        const Ring ring{{shared, int(threadIdx.x)}};
        start_barrier(ring.filled(), 4 + !PACKS_LEFT * {WARPGROUP}), start_barrier(ring.released(), 8);
        publish_shared();
    }}
    __syncthreads();
    if (__shfl_sync(~0u, threadIdx.x / {WARPGROUP}, 0) == 0) {{
        {giving}
        produce(arguments, {{shared}});
    }} else {{
        {taking}
        consume(arguments, {{shared}});
    }}
}}
"""
