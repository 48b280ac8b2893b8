"""The source that applies the epilogue to a tile and stores it, directly or by bulk copies from a buffer."""

import math

from tensorops.engines.kernels import costs, source
from tensorops.engines.kernels.source import c_type, counter_size, lines
from tensorops.engines.kernels.warpgroup.tiling import WARPGROUP
from tensorops.engines.kernels.warpgroup.writer import TileWriter
from tensorops.problem.problem import Access


class StoreWriter(TileWriter):
    def _each_column(self, together: int, has_edges: bool, body: str) -> str:
        """Run `body` for the thread's columns that exist. They are numbered by `n` and `e`, and have coordinates."""
        layout, digits = self.layout, self.layout.column_digits
        start, lane = f"(n * {8 // layout.reals}u)", "t" if layout.reals == 2 else "2 * t + e"
        coordinates = (
            self._coordinates(start, digits, lane)
            if layout.has_regular_columns
            else self._coordinates("column", digits)
        )
        return f"""EACH(n, COLUMNS / 8) _Pragma("unroll") for (int e = 0; e < 2 / REALS; e += {together}) {{
            const unsigned column = {start} + {lane}; {coordinates}
            if ({self._inside("column", digits, layout.columns // layout.reals, has_edges)}) {body}
        }}"""

    def _value(self, half: str, e: str) -> str:
        """One element of the result. Its coordinates must be declared if there is an addend."""
        layout, problem = self.layout, self.problem

        def addend(index: int) -> str:
            access, digits = problem.inputs[index], [*layout.row_digits, *layout.column_digits]
            offset = f"{self._offset('tile', layout.tile_digits, access)} + ({self._place(digits, access.strides)})"
            return source.load_from(problem, index, f"arguments.tensor[{index}] + ({offset})")

        real, imaginary = (f"sums[m](0, n, 2 * {half} + {part})" for part in ((0, 1) if layout.reals == 2 else (e, e)))
        return source.stored_value(problem, addend, f"Element({real}, {imaginary})" if layout.reals == 2 else real)

    def _element_stores(self, start: str, target: Access) -> str:
        layout, stored, together = self.layout, c_type(target.dtype), self.layout.stored_elements
        # What lies beyond an edge may be put in a buffer, from where it is not copied.
        has_edges = not self.tiling.buffers or len(self.problem.inputs) > 2
        computing = f"values[n][e] = {self._value('half', 'e')};"
        if len(self.problem.inputs) > 2:
            computing = self._each_column(1, has_edges, computing)
        else:
            computing = f"EACH(n, COLUMNS / 8) EACH(e, 2 / REALS) {computing}"
        pack = ", ".join(f"values[n][e + {e}]" for e in range(together))
        place = f"{start} + ({self._place([*layout.row_digits, *layout.column_digits], target.strides)})"
        return f"""EACH(m, BLOCKS) EACH(half, 2) {{
        const unsigned row = first_row_of(warp) + 64 * m + 8 * half + lane / 4, t = lane % 4;
        {self._coordinates("row", layout.row_digits)}
        if (!({self._inside("row", layout.row_digits, layout.rows, has_edges)})) continue;
        // The addend may be the result itself, so a load that followed a store would wait for it.
        {stored} values[COLUMNS / 8][2];
        {computing}
        {self._each_column(together, has_edges, f"store_pack<{stored}, {together}>({place}, {{{{{pack}}}}});")}
    }}"""

    def _matrix_stores(self, target: Access) -> str:
        layout, rows, columns = self.layout, self.layout.row_digits, self.layout.column_digits
        transposed = layout.matrix_side is rows
        inside = self._inside("row", rows, layout.rows, False), self._inside("column", columns, layout.columns, False)
        upper, lower = (f"{{{{{self._value(half, '0')}, {self._value(half, '1')}}}}}" for half in "01")
        return f"""EACH(m, BLOCKS) EACH(n, COLUMNS / 8) {{
        const unsigned row = first_row_of(warp) + 64 * m + lane % 16 {"/ 8 * 8" * transposed};
        const unsigned column = 8 * n {"+ lane % 8" * transposed};
        {self._coordinates("row", rows)} {self._coordinates("column", columns)}
        char* const line = buffer + ({self._place([*rows, *columns], target.strides)});
        store_matrices<{int(transposed)}, {c_type(target.dtype)}>(
            {" && ".join(inside)} ? line : shared + {layout.shared_bytes - 16}, {upper}, {lower});
    }}"""

    def store_tile(self) -> str:
        layout, problem, output = self.layout, self.problem, self.problem.output
        if self.tiling.buffers and layout.runs:
            target = Access(output.dtype, layout.runs.strides)
            stores = [
                f"char* const buffer = shared + STAGES * STAGE_BYTES + number * {layout.buffer_bytes}",
                f"    + (unsigned long long)result % {costs.SECTOR};",
                f"await_stores<{self.tiling.buffers - 1}>(), sync_consumers();",
                self._matrix_stores(target) if layout.matrix_side else self._element_stores("buffer", target),
                self._bulk_stores(),
            ]
        else:
            stores = [self._element_stores("result", output)]
        return f"""
INLINE void store_tile(const Arguments& arguments, const Sums (&sums)[BLOCKS], Index work, char* shared, int number) {{
    const unsigned lane = fresh_lane(), warp = threadIdx.x / 32 - 4;
    const Index tile = tile_of(work);
    char* const result = arguments.tensor[{len(problem.inputs)}] + {self._offset("tile", layout.tile_digits, output)}
        + Offset(work / TILES) * {problem.nbytes(output) if self.tiling.splits > 1 else 0};
    {lines([*self._edges("tile", layout.tile_digits), *stores])}
}}
"""

    def _bulk_stores(self) -> str:
        runs, output = self.layout.runs, self.problem.output
        assert runs is not None
        count, step = counter_size(runs.digits), output.strides[runs.mode]
        outer = (stride for stride in output.strides if abs(stride) > step or stride < 0)
        is_aligned = (
            math.gcd(output.alignment, runs.run_bytes, step * self.problem.extents[runs.mode], *outer) % 16 == 0
        )
        length = f"left{runs.mode}" if self._is_ragged(runs.mode) else self.tiling.block[runs.mode]
        return f"""publish_shared();
    sync_consumers();
    for (unsigned run = 8 * lane + warp; run < {count}; run += {2 * WARPGROUP}) {{
        {self._coordinates("run", runs.digits)}
        if ({self._inside("run", runs.digits, count)})
            store_run<{c_type(output.dtype)}, {int(is_aligned)}, {int(costs.streams_result(self.problem))}>(
                result + ({self._place(runs.digits, output.strides)}),
                buffer + ({self._place(runs.digits, runs.strides)}), {length} * {step});
    }}
    commit_stores();"""
