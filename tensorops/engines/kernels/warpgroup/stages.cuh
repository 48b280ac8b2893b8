// The stages of the warpgroup kernel, and their products.
//
// A stage holds the right operand as a panel, and the left one as a panel too or as it is in global memory.
// The constants are defined before this file. COLUMNS and DEPTH count real numbers.

// ---- The ring of stages. A stage is filled once the four producer warps and their copies have arrived at its first
// barrier, and released once the eight consumer warps have at its second.

struct Ring {
    char* memory;
    int stage = 0;
    unsigned parity = 0;

    INLINE char* left() const { return memory + stage * STAGE_BYTES; }
    INLINE RightPanel right() const { return {left() + LEFT_BYTES}; }
    INLINE unsigned filled() const { return shared_address(memory) + BARRIERS + 16 * stage; }
    INLINE unsigned released() const { return filled() + 8; }
    INLINE void advance() { if (++stage == STAGES) stage = 0, parity ^= 1; }
};

// ---- Products of halves

template <class T> INLINE void multiply_halves(Sums (&sums)[BLOCKS], char* left, int first_row, RightPanel b, bool is_first) {
    const int lane = threadIdx.x % 32, line = lane % 8, second = lane / 8 % 2 * 8, third = lane / 16 * 8;
    const auto a = Tile<T, ROW_STRIDE, INNER_STRIDE, false>::from(left, first_row);
    unsigned x[BLOCKS][DEPTH / 16][4];
    if constexpr (!PACKS_LEFT) EACH(m, BLOCKS) {
        EACH(k, DEPTH / 16) load_matrices<ROW_STRIDE == 1>(
            x[m][k], ROW_STRIDE == 1 ? a.address(64 * m + second, 16 * k + third + line) : a.address(64 * m + second + line, 16 * k + third));
        pin(x[m]);
    }
    EACH(m, BLOCKS) pin(sums[m]);
    begin_products();
    EACH(m, BLOCKS) EACH(k, DEPTH / 16) {
        if constexpr (PACKS_LEFT) wgmma(sums[m], LeftPanel{left}.descriptor(first_row / 64 * 64 + 64 * m, 16 * k, 0), b.descriptor(0, 16 * k, 0), k || !is_first);
        else wgmma(sums[m], x[m][k], b.descriptor(0, 16 * k, 0), k || !is_first);
    }
    commit_products();
    await_products();
    EACH(m, BLOCKS) pin(sums[m]);
}

// ---- The slower method, for floats that do not fit float16 parts

struct GatheredRows {
    const float* data;

    INLINE float operator()(int row, int k) const { return data[(row * ROW_STRIDE + k / REALS * INNER_STRIDE) * REALS + k % REALS]; }

    // Positions 2 * pair and the next.
    INLINE float2 pair(int row, int pair) const {
        const float* first = data + row * ROW_STRIDE * REALS + 2 * pair * INNER_STRIDE;
        return REALS == 2 || INNER_STRIDE == 1 ? *(const float2*)first : float2{first[0], first[INNER_STRIDE]};
    }
};

template <class P> struct PanelLines {
    P panel;
    int first;
    bool has_floats;

    // Reading both formats takes no branch, and branches here would double the time of compiling.
    template <int N> INLINE Pack<float, N> read(int line, int k) const {
        Pack<float, N> floats = panel.template read<N>(first + line, k, true), parts = panel.template read<N>(first + line, k, false);
        EACH(e, N) floats.item[e] = has_floats ? floats.item[e] : parts.item[e];
        return floats;
    }

    INLINE float operator()(int line, int k) const { return read<1>(line, k).item[0]; }

    INLINE float2 pair(int line, int pair) const {
        const Pack<float, 2> x = read<2>(line, 2 * pair);
        return {x.item[0], x.item[1]};
    }
};

// TF32 parts have the range of floats, and where even they fail, plain multiply-adds remain. Returns which groups of 16
// terms were skipped for those. The order of the terms is free, so each lane takes four neighbours.
template <bool has_floats, class Left> INLINE unsigned multiply_tf32(Sums& sums, Left a, RightPanel b) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    unsigned skipped = 0;
    #pragma unroll 1
    for (int k = 0; k < DEPTH / 16; k++) {
        float x[2][4], x_low[2][4];
        unsigned evidence = 0;
        EACH(j, 2) EACH(half, 2) {
            const float2 pair = a.pair(g + 8 * half, 8 * k + 2 * t + j);
            x[j][half] = pair.x, x[j][2 + half] = pair.y;
        }
        EACH(j, 2) EACH(e, 4) x_low[j][e] = Sums::take_low_part(x[j][e], evidence);
        if (__any_sync(~0u, evidence & 0xfff)) {
            skipped |= 1 << k;
            continue;
        }
        EACH(n, COLUMNS / 8) {
            const Pack<float, 4> four = b.read<4>(8 * n + g, 16 * k + 4 * t, has_floats);
            float y[2][2], y_low[2][2], fresh[4] = {};
            EACH(j, 2) EACH(e, 2) {
                y[j][e] = nearest_tf32(four.item[2 * j + e]);
                y_low[j][e] = Sums::rounded_away(four.item[2 * j + e] - y[j][e]);
            }
            // Floats that were put together from parts have lost their last digit already, so they need every product.
            if constexpr (!IS_ROUNDED && !has_floats) EACH(j, 2) mma(fresh, x_low[j], y_low[j]);
            if constexpr (!IS_ROUNDED) EACH(j, 2) mma(fresh, x_low[j], y[j]), mma(fresh, x[j], y_low[j]);
            EACH(j, 2) mma(fresh, x[j], y[j]);
            EACH(e, 4) sums.sum[0][n][0][e] += fresh[e];
        }
    }
    return skipped;
}

template <class Left> INLINE void multiply_safely(Sums& sums, Left a, RightPanel b, Format format) {
    const unsigned skipped = format == EXTREME_FLOATS ? ~0u
        : format == FLOATS ? multiply_tf32<true>(sums, a, b) : multiply_tf32<false>(sums, a, b);
    #pragma unroll 1
    for (int k = 0; skipped && k < DEPTH; k += Sums::DEPTH)
        if (skipped >> k / 16 & 1) sums.plain(a, PanelLines<RightPanel>{b, 0, format >= FLOATS}, k);
}

// ---- Products of float16 parts

// The warp's 16 rows as parts, in the registers from which `wgmma` takes them. A lane has two of the rows.
struct RowsInRegisters {
    static constexpr bool TURN_FOR_EACH_SIZE = false;
    unsigned parts[2][DEPTH / 16][4];
    Range ranges[2];

    INLINE RowsInRegisters(GatheredRows a) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        float2 x[DEPTH / 16][4];
        EACH(k, DEPTH / 16) EACH(e, 4) {
            x[k][e] = a.pair(g + e % 2 * 8, 8 * k + e / 2 * 4 + t);
            ranges[e % 2].include(x[k][e].x), ranges[e % 2].include(x[k][e].y);
        }
        EACH(half, 2) ranges[half].join_lanes<4>();
        EACH(k, DEPTH / 16) EACH(e, 4)
            split_pair(x[k][e].x, x[k][e].y, ranges[e % 2].inverse_scale(), false, parts[0][k][e], parts[1][k][e]);
        EACH(part, 2 - IS_ROUNDED) pin(parts[part]);
    }

    INLINE auto& operand(int part, int k) const { return parts[part][k]; }
};

struct RowsInPanel {
    static constexpr bool TURN_FOR_EACH_SIZE = true;
    LeftPanel panel;
    int first;

    INLINE auto operand(int part, int k) const { return panel.descriptor(first, 16 * k, part); }
};

// Adds the products in which so many of the two parts are low ones. The sum so far must be in the same unit.
template <int lows, class Rows> INLINE void add_products(Sums& total, const Rows& a, RightPanel b, bool accumulates) {
    pin(total);
    if (TAKES_TURNS && Rows::TURN_FOR_EACH_SIZE) await_turn();
    begin_products();
    EACH(part, 2) if (0 <= lows - part && lows - part < 2) EACH(k, DEPTH / 16) {
        wgmma(total, a.operand(part, k), b.descriptor(0, 16 * k, lows - part), accumulates);
        accumulates = true;
    }
    commit_products();
    if (TAKES_TURNS && (Rows::TURN_FOR_EACH_SIZE || !lows)) pass_turn();
    await_products();
    pin(total);
    if constexpr (lows > 0) EACH(n, COLUMNS / 8) EACH(e, 4) total.sum[0][n][0][e] *= LOW_UNIT;
}

// One stage's sum, in units of the scales. Tensor cores truncate as they accumulate, so the small products come first.
// All four warps of a warpgroup must come here together.
template <class Rows> INLINE Sums multiply_parts(const Rows& a, RightPanel b, bool is_peaked) {
    Sums total;
    EACH(n, COLUMNS / 8) EACH(e, 4) asm("" : "=f"(total.sum[0][n][0][e]));  // The first product overwrites it.
    if (TAKES_TURNS && !Rows::TURN_FOR_EACH_SIZE) await_turn();
    if constexpr (!IS_ROUNDED) {
        if (is_peaked) add_products<2>(total, a, b, false);
        add_products<1>(total, a, b, is_peaked);
    }
    add_products<0>(total, a, b, !IS_ROUNDED);
    return total;
}

INLINE float column_scale(RightPanel b, int n, int e) {
    const float2 both = ((const float2*)b.scales())[4 * n + threadIdx.x % 4];
    return e % 2 ? both.y : both.x;
}

// The running sum is kept outside the tensor cores, where it is rounded.
INLINE void add_scaled(Sums& sums, const Sums& total, const float (&row_scales)[2], RightPanel b) {
    EACH(n, COLUMNS / 8) EACH(e, 4)
        sums.sum[0][n][0][e] = fmaf(total(0, n, e) * column_scale(b, n, e), row_scales[e / 2], sums(0, n, e));
}

// Whether a row that is not narrow may have lost digits that matter. Its 64 terms are off by 2^-15 at most together,
// which is harmless if the sum of their sizes reaches 2^11. The size of their sum is a lower bound for that.
INLINE bool is_doubtful(const Sums& total, const Range (&rows)[2], RightPanel b) {
    if (__all_sync(~0u, rows[0].is_narrow() && rows[1].is_narrow())) return false;
    bool is_small[2] = {};
    EACH(n, COLUMNS / 8) EACH(e, 4) is_small[e / 2] |= (column_scale(b, n, e) != 0) & (fabsf(total(0, n, e)) < 0x1p11f);
    return __any_sync(~0u, (is_small[0] && !rows[0].is_narrow()) || (is_small[1] && !rows[1].is_narrow()));
}

// Reading through a reduction tells the compiler that the whole warp has the same value.
template <class P> INLINE Format format_of(P panel) { return Format(__reduce_max_sync(~0u, unsigned(panel.format()))); }

INLINE void multiply_gathered(Sums& sums, GatheredRows left, RightPanel b) {
    const Format format = format_of(b);
    if (format < FLOATS) {
        const RowsInRegisters a(left);
        const Range(&rows)[2] = a.ranges;
        const bool is_peaked = format == PEAKED_PARTS || rows[0].is_peaked() || rows[1].is_peaked();
        const Sums total = multiply_parts(a, b, !IS_ROUNDED && any_in_warpgroup(is_peaked));
        if (__all_sync(~0u, rows[0].is_scalable() && rows[1].is_scalable()) && !is_doubtful(total, rows, b))
            return add_scaled(sums, total, {rows[0].scale(), rows[1].scale()}, b);
    }
    multiply_safely(sums, left, b, format);
}

INLINE void multiply_packed(Sums& sums, LeftPanel a, int first_row, RightPanel b) {
    const Format left_format = format_of(a), format = format_of(b);
    if (left_format >= FLOATS || format >= FLOATS)
        return multiply_safely(sums, PanelLines<LeftPanel>{a, first_row, left_format >= FLOATS}, b, format);
    const Sums total = multiply_parts(RowsInPanel{a, first_row / 64 * 64}, b, left_format == PEAKED_PARTS || format == PEAKED_PARTS);
    const float* scales = a.scales() + first_row + threadIdx.x % 32 / 4;
    add_scaled(sums, total, {scales[0], scales[8]}, b);
}

// Adds the products of one stage. The warp has 16 rows at `first_row`, and as many of each further block of 64.
template <class T> INLINE void multiply_stage(Sums (&sums)[BLOCKS], char* left, int first_row, RightPanel b, bool is_first) {
    if constexpr (sizeof(T) == 2) {
        multiply_halves<T>(sums, left, first_row, b, is_first);
    } else EACH(m, BLOCKS) {
        if constexpr (PACKS_LEFT) multiply_packed(sums[m], {left}, first_row + 64 * m, b);
        else multiply_gathered(sums[m], {(const float*)((const T*)left + (first_row + 64 * m) * ROW_STRIDE)}, b);
    }
}

INLINE int first_row_of(int consumer_warp) { return consumer_warp / 4 * 64 * BLOCKS + consumer_warp % 4 * 16; }
