"""The source that brings the operands in: the producers' loop, and the kernel that packs panels."""

import itertools
from collections.abc import Iterator

from tensorops.engines.kernels.boxes import fastest_mode
from tensorops.engines.kernels.source import c_type, counter_size, lines
from tensorops.engines.kernels.warpgroup.tiling import Panels
from tensorops.engines.kernels.warpgroup.writer import TileWriter


class LoadWriter(TileWriter):
    def _line_loads(self, panels: Panels, origin: str) -> Iterator[str]:
        """Yield the statements by which a thread loads its line into `x`."""
        access, digits, inner = self.problem.inputs[panels.operand], panels.line_digits, self.layout.inner_digits
        fastest = fastest_mode(access)
        steps = {digit.mode: counter_size(inner[place + 1 :]) for place, digit in enumerate(inner)}
        step = next((step for mode, step in steps.items() if mode == fastest), 0)
        loading = f"load_along<{c_type(access.dtype)}, {panels.together}, {step}>"
        yield f"const unsigned line = threadIdx.x / {panels.copies}; {self._coordinates('line', digits)}"
        yield f"const bool exists = {self._inside('line', digits, panels.writers // panels.copies)};"
        yield f"const char* const first = {origin} + ({self._place(digits, access.strides)});"
        ranges = (range(0, digit.size, panels.together if digit.mode == fastest else 1) for digit in inner)
        for coordinates in itertools.product(*ranges):
            point = dict(zip(steps, coordinates, strict=True))
            inside = ["exists", *(f"{at} < left{mode}" for mode, at in point.items() if self._is_ragged(mode))]
            offset, k = (sum(at * strides[mode] for mode, at in point.items()) for strides in (access.strides, steps))
            yield f"if ({' && '.join(inside)}) {loading}(x + {k}, first + Offset({offset}));"

    def _packed(self, panels: Panels) -> str:
        """The address of an operand's first panel in the workspace."""
        right = self.layout.right_panels
        return f"arguments.workspace + Offset({0 if panels is right else right.count * right.nbytes})"

    def _packing(self, panels: Panels) -> str:
        offset = self._offset("panel", panels.digits, self.problem.inputs[panels.operand])
        loads = self._line_loads(panels, f"arguments.tensor[{panels.operand}] + {offset}")
        panel = f"Panel<{panels.lines}>{{{self._packed(panels)} + panel * {panels.nbytes}}}"
        return f"""
    if (panel < {panels.count}) {{
        if (threadIdx.x >= {panels.writers}) return;
        Element x[DEPTH / REALS] = {{}};
        {lines([*self._edges("panel", panels.digits), *loads], 2)}
        return write_line<{int(panels is self.layout.right_panels)}>({panel}, x);
    }}
    panel -= {panels.count};"""

    def packing_kernel(self, threads: int) -> str:
        return f"""
extern "C" __global__ void __launch_bounds__({threads}) pack(const Arguments arguments) {{
    Index panel = blockIdx.x;{"".join(map(self._packing, self.layout.packed_panels))}
}}
"""

    def _bulk_load(self, panels: Panels, target: str) -> str:
        strides = [0] * len(self.problem.extents)
        for place, digit in enumerate(panels.digits):
            strides[digit.mode] = panels.nbytes * counter_size(panels.digits[place + 1 :])
        tile, step = (
            self.indexing.offset(counter, [digit._replace(step=1) for digit in digits], strides)
            for counter, digits in (("tile", self.layout.tile_digits), ("step", self.layout.step_digits))
        )
        address = f"{self._packed(panels)} + ({tile}) + ({step})"
        return f"if (threadIdx.x == 0) bulk_load({target}, {address}, {panels.nbytes}, ring.filled());"

    def _origin(self, operand: int) -> str:
        """The address of an operand's part of the tile and the step."""
        layout, access = self.layout, self.problem.inputs[operand]
        offsets = self._offset("tile", layout.tile_digits, access), self._offset("step", layout.step_digits, access)
        return " + ".join([f"arguments.tensor[{operand}]", *offsets])

    def _filling(self) -> Iterator[str]:
        """Yield the statements that fill one stage. Loads into registers come first, as they need no free stage."""
        layout, pairing, packed = self.layout, self.tiling.pairing, self.tiling.packed
        if not packed:
            is_new = f"filled < STAGES && threadIdx.x < {layout.right_panels.writers}"
            loads = lines(self._line_loads(layout.right_panels, self._origin(pairing.right)), 4)
            yield from ("Element x[DEPTH / REALS] = {};", f"if ({is_new}) {{", f"    {loads}", "}")
        yield "await_phase(ring.released(), ring.parity ^ 1);"
        if packed:
            yield self._bulk_load(layout.right_panels, "ring.right().data")
        if packed == 2:
            yield self._bulk_load(layout.left_panels, "ring.left()")
        else:
            loader = layout.loader
            width = loader.elements * self.problem.dtype.itemsize
            yield f"const char* const source = {self._origin(pairing.left)} + ({loader.start(1)});"
            yield f"char* const target = ring.left() + {loader.start(0)};"
            yield loader.loop(f"copy_async<{width}>(target + shift0, source + shift1, valid);", "left")
            yield "arrive_after_copies(ring.filled());"
        if not packed:
            yield f"if ({is_new}) write_line<true>(ring.right(), x), publish_shared();"
            yield "filled += filled < STAGES;" * layout.keeps_panels

    def producer(self) -> str:
        layout = self.layout
        return f"""
INLINE void produce(const Arguments& arguments, Ring ring) {{
    int filled = 0;  // If panels are kept, the stages that have theirs.
    for (Index work = blockIdx.x; work < TILES * SPLITS; work += {self.blocks}) {{
        const Index tile = tile_of(work);
        {lines(self._edges("tile", layout.tile_digits), 2)}
        #pragma unroll 1
        for (Index step = work / TILES; step < STEPS; step += SPLITS) {{
            {lines([*self._edges("step", layout.step_digits), *self._filling()], 3)}
            arrive_as_warp(ring.filled());
            ring.advance();
        }}
    }}
    commit_copies();
    await_copies<0>();
}}
"""
