// The kernels before and after cuBLASLt's products of float16 parts. Needs sm_80.
//
// The workspace starts with the operands as lines of PITCH floats: PADDED_ROWS for each matrix of the left operand, and
// then COLUMNS for each of the right one. TOTAL, HALVES and RANGES are offsets in it. Each sum has its rows together.

static_assert(sizeof(Range) == RANGE_BYTES);
constexpr long long LEFT_LINES = BATCH * PADDED_ROWS;
constexpr int THREADS = 256, TILE = 128, STEP = 16, TILE_PITCH = STEP + 4;

extern "C" __global__ void __launch_bounds__(THREADS) split_lines(const Arguments arguments) {
    const long long line = blockIdx.x;
    const bool is_left = line < LEFT_LINES;
    if (is_left && line % PADDED_ROWS >= ROWS) return;
    const float4* const floats = (const float4*)arguments.workspace + line * PITCH / 4;
    Range range;
    for (int n = threadIdx.x; n < PITCH / 4; n += THREADS) {
        const float4 x = floats[n];
        range.include(x.x), range.include(x.y), range.include(x.z), range.include(x.w);
    }
    __shared__ float storage[THREADS / 32][sizeof(Range) / 4];
    range.join_lanes<32>();
    if (threadIdx.x % 32 == 0) *(Range*)storage[threadIdx.x / 32] = range;
    __syncthreads();
    range = *(const Range*)storage[threadIdx.x % (THREADS / 32)];
    range.join_lanes<THREADS / 32>();
    if (threadIdx.x == 0) ((Range*)(arguments.workspace + RANGES))[line] = range;
    uint2* const halves = (uint2*)(arguments.workspace + HALVES) + line * PITCH / 2;
    for (int n = threadIdx.x; n < PITCH / 4; n += THREADS) {
        const float4 x = floats[n];
        uint2 high, low;
        split_pair(x.x, x.y, range.inverse_scale(), is_left, high.x, low.x);
        split_pair(x.z, x.w, range.inverse_scale(), is_left, high.y, low.y);
        halves[n] = is_left ? high : low, halves[PITCH / 4 + n] = is_left ? low : high;
    }
}

// Each term of a line that is not narrow may be off by 2^-21. That is harmless if the sum of the terms' sizes is 2^26
// times as much, and the size of their sum is a lower bound for it.
INLINE bool is_doubtful(float total, Range row, Range column) {
    const bool is_exact = (row.is_narrow() && column.is_narrow()) || row.largest == 0 || column.largest == 0;
    return !row.is_scalable() || !column.is_scalable() || (!is_exact && fabsf(total) < PITCH * 0x1p6f);
}

// The lines of one tile along one side.
struct TileLines {
    long long first;
    int count;

    INLINE void copy(const Arguments& arguments, float* shared, int k) const {
        for (int n = threadIdx.x; n < TILE * STEP / 4; n += THREADS) {
            const int line = n / (STEP / 4), position = n % (STEP / 4) * 4;
            const float* source = (const float*)arguments.workspace + (first + min(line, count - 1)) * PITCH + k + position;
            copy_async<16>((char*)(shared + line * TILE_PITCH + position), (const char*)source, true);
        }
    }
};

INLINE void multiply_again(const Arguments& arguments, TileLines rows, TileLines columns, float* total) {
    __shared__ __align__(16) float stages[2][2][TILE * TILE_PITCH];
    using Lines = Tile<float, TILE_PITCH, 1, false>;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, row = threadIdx.x / 32 % 2 * 64, column = threadIdx.x / 64 * 32;
    Accumulator<float, 4, 4> sums;
    for (int step = -1; step < PITCH / STEP; step++) {
        await_copies<0>();
        __syncthreads();
        if (const int next = step + 1; next < PITCH / STEP)
            rows.copy(arguments, stages[next % 2][0], next * STEP), columns.copy(arguments, stages[next % 2][1], next * STEP);
        commit_copies();
        #pragma unroll 1
        for (int k = 0; step >= 0 && k < STEP; k += 8)
            sums.advance<FULL>(Lines::from((char*)stages[step % 2][0], row), Lines::from((char*)stages[step % 2][1], column), k);
    }
    EACH(m, 4) EACH(n, 4) EACH(e, 4) {
        const int i = row + 16 * m + g + e / 2 * 8, j = column + 8 * n + 2 * t + e % 2;
        if (i < rows.count && j < columns.count) total[j * PADDED_ROWS + i] = sums(m, n, e);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) finish_tiles(const Arguments arguments) {
    constexpr long long DOWN = (ROWS + TILE - 1) / TILE, ACROSS = (COLUMNS + TILE - 1) / TILE;
    const long long matrix = blockIdx.x / (DOWN * ACROSS), row = blockIdx.x % DOWN * TILE, column = blockIdx.x / DOWN % ACROSS * TILE;
    const TileLines rows{matrix * PADDED_ROWS + row, int(min(ROWS - row, 1ll * TILE))};
    const TileLines columns{LEFT_LINES + matrix * COLUMNS + column, int(min(COLUMNS - column, 1ll * TILE))};
    const Range* const ranges = (const Range*)(arguments.workspace + RANGES);
    float* const total = (float*)(arguments.workspace + TOTAL) + (matrix * COLUMNS + column) * PADDED_ROWS + row;
    bool doubtful = false;
    if (const int i = threadIdx.x % TILE; i < rows.count) {
        const Range left = ranges[rows.first + i];
        for (int first = threadIdx.x / TILE * 16; first < columns.count; first += THREADS / TILE * 16) {
            float sums[16];
            EACH(n, 16) if (first + n < columns.count) sums[n] = total[(first + n) * PADDED_ROWS + i];
            EACH(n, 16) if (first + n < columns.count) {
                const Range right = ranges[columns.first + first + n];
                doubtful |= is_doubtful(sums[n], left, right);
                total[(first + n) * PADDED_ROWS + i] = sums[n] * left.scale() * right.scale();
            }
        }
    }
    if (__syncthreads_or(doubtful)) multiply_again(arguments, rows, columns, total);
}
