// Large products. Four warps compute one tile of a block, and gather its factors into a ring of stages.

// A running sum in single precision joins a total in double precision after so many steps.
constexpr int STEPS_IN_A_NARROW_SUM = 16;

template <bool wide> struct Arithmetic { using type = Wide; };
template <> struct Arithmetic<false> { using type = T; };
using Sum = Arithmetic<METHOD == NATIVE>::type;

#if __CUDA_ARCH__ >= 800
INLINE void fetch(T* target, const T* source, bool valid) { copy_async<sizeof(T)>((char*)target, (const char*)source, valid); }
INLINE void end_fetches() { commit_copies(); }
INLINE void await_stage() { await_copies<STAGES - 2>(); }
#else
INLINE void fetch(T* target, const T* source, bool valid) { *target = valid ? *source : T(0); }
INLINE void end_fetches() {}
INLINE void await_stage() {}
#endif

// One factor's part of a stage. It keeps the factor's fastest side, and is padded so that no lanes share a bank.
template <int LINES, int DEPTH> struct Panel {
    static constexpr int PITCH = DEPTH + 4, OTHER_PITCH = LINES + 32 / sizeof(T), SIZE = LINES * PITCH;
    static_assert(DEPTH * OTHER_PITCH <= SIZE);
    T* data;
    bool inner_is_fastest, conjugated;

    INLINE int place(int line, int k) const { return line * (inner_is_fastest ? PITCH : 1) + k * (inner_is_fastest ? 1 : OTHER_PITCH); }
    INLINE Panel from(int line) const { return {data + place(line, 0), inner_is_fastest, conjugated}; }
    INLINE Sum operator()(int line, int k) const { return convert<Sum>(element(data + place(line, k), conjugated)); }

    // Terms from `depth` on are zero. A copy would wait for each offset that is read after it, so all are read first.
    INLINE void fill(Elements factor, const Index* lines, const Index* terms, int depth) const {
        constexpr int COPIES = LINES * DEPTH / THREADS;
        Index offsets[COPIES];
        if (inner_is_fastest) {
            const int line = threadIdx.x / DEPTH, k = threadIdx.x % DEPTH, step = THREADS / DEPTH;
            EACH(e, COPIES) offsets[e] = lines[line + e * step] + terms[k];
            EACH(e, COPIES) fetch(data + (line + e * step) * PITCH + k, factor + offsets[e], k < depth);
        } else {
            const int line = threadIdx.x % LINES, k = threadIdx.x / LINES, step = THREADS / LINES;
            EACH(e, COPIES) offsets[e] = lines[line] + terms[k + e * step];
            EACH(e, COPIES) fetch(data + (k + e * step) * OTHER_PITCH + line, factor + offsets[e], k + e * step < depth);
        }
    }
};

// Where a tile lies in its block.
template <int HEIGHT, int WIDTH> struct Place {
    Index batch, row, column;
    int height, width;

    INLINE Place(Job job, unsigned tile) {
        const unsigned across = divided_up(job.size(COLUMNS), WIDTH), down = divided_up(job.size(ROWS), HEIGHT);
        batch = tile / across / down, row = Index(tile / across % down) * HEIGHT, column = Index(tile % across) * WIDTH;
        height = min(job.size(ROWS) - row, Index(HEIGHT)), width = min(job.size(COLUMNS) - column, Index(WIDTH));
    }

    // Counts the rows and then the columns. Beyond the block's edge the last one repeats, and its result is not used.
    INLINE Index line(int n) const { return n < HEIGHT ? row + min(n, height - 1) : column + min(n - HEIGHT, width - 1); }
};

template <int HEIGHT, int WIDTH, int DEPTH> INLINE void tiled(const Arguments& arguments, const Geometry& geometry) {
    using Left = Panel<HEIGHT, DEPTH>;
    using Right = Panel<WIDTH, DEPTH>;
    constexpr int STAGE = Left::SIZE + Right::SIZE, M = HEIGHT / 32, N = WIDTH / 16;
    extern __shared__ uint4 shared_words[];
    T* const stages = (T*)shared_words;
    // The offsets of the tile's rows and columns, and in each factor those of a batch of terms from one product.
    Index* const line_offsets = (Index*)(stages + STAGES * STAGE);
    Index* const term_offsets = line_offsets + HEIGHT + WIDTH;

    const Job job(arguments, blockIdx.x);
    const Place<HEIGHT, WIDTH> place(job, blockIdx.x - job[Job::FIRST_ITEM]);
    const int row = threadIdx.x / 32 % 2 * (HEIGHT / 2), column = threadIdx.x / 64 * (WIDTH / 2);

    Terms terms(arguments, geometry, job);
    Elements factors[2] = {};
    Accumulator<Sum, M, N> sums;
    Accumulator<Wide, M, N> earlier;
    int tabulated = 0, fetched = 0, stage = 0, steps = 0;
    int depths[STAGES - 1] = {};  // The terms in each stage that waits to be multiplied, oldest first.
    #pragma unroll 1
    for (bool waiting = true; waiting;) {
        await_stage();
        __syncthreads();
        if (fetched >= tabulated && terms.remain()) {
            tabulated = min(terms.length(), Index(THREADS)), fetched = 0;
            Index offset[2][1] = {};
            EACH(t, 2) factors[t] = terms.block(arguments, geometry, t);
            terms.locate_in_factors(geometry, job, BATCH, offset, {place.batch});
            terms.locate_in_factors(geometry, job, INNER, offset, {terms.first() + min(int(threadIdx.x), tabulated - 1)});
            EACH(t, 2) term_offsets[t * THREADS + threadIdx.x] = offset[t][0];
            #pragma unroll 1
            for (int n = threadIdx.x; n < HEIGHT + WIDTH; n += THREADS) {
                Index line[2][1] = {};
                terms.locate_in_factors(geometry, job, n < HEIGHT ? ROWS : COLUMNS, line, {place.line(n)});
                line_offsets[n] = n < HEIGHT ? line[0][0] : line[1][0];
            }
            terms.skip(geometry, tabulated);
            __syncthreads();
        }
        Left left{stages + stage * STAGE, bool(geometry.inner_is_fastest[0]), bool(geometry.conjugated[0])};
        Right right{left.data + Left::SIZE, bool(geometry.inner_is_fastest[1]), bool(geometry.conjugated[1])};
        const int depth = min(tabulated - fetched, DEPTH);
        if (depth) {
            left.fill(factors[0], line_offsets, term_offsets + fetched, depth);
            right.fill(factors[1], line_offsets + HEIGHT, term_offsets + THREADS + fetched, depth);
            fetched += depth;
        }
        end_fetches();

        stage = stage + 1 == STAGES ? 0 : stage + 1;
        left.data = stages + stage * STAGE, right.data = left.data + Left::SIZE;
        if (row < place.height && column < place.width) {
            #pragma unroll 1
            for (int k = 0; k < depths[0]; k += 8) sums.template advance<METHOD>(left.from(row), right.from(column), k);
        }
        waiting = depth;
        EACH(n, STAGES - 2) waiting |= bool(depths[n] = depths[n + 1]);
        depths[STAGES - 2] = depth;
        if (!same<Sum, Wide> && (++steps % STEPS_IN_A_NARROW_SUM == 0 || !waiting))
            EACH(m, M) EACH(n, N) EACH(p, sums.P) EACH(e, 4) {
                earlier.sum[m][n][p][e] += sums.sum[m][n][p][e];
                sums.sum[m][n][p][e] = waiting ? 0 : earlier.sum[m][n][p][e];
            }
    }

    // The last turn of the loop read no offsets, so those of the result can take their place.
    #pragma unroll 1
    for (int n = threadIdx.x; n < HEIGHT + WIDTH; n += THREADS) {
        Index line[1][1] = {};
        if (n < HEIGHT) job.locate_in_result(geometry, BATCH, line, {place.batch});
        job.locate_in_result(geometry, n < HEIGHT ? ROWS : COLUMNS, line, {place.line(n)});
        line_offsets[n] = line[0][0];
    }
    __syncthreads();
    const Elements block = result_of(arguments, geometry).at(job[Job::START]);
    const int own_row = row + threadIdx.x % 32 / 4, own_column = column + threadIdx.x % 4 * 2;
    Index rows[M][2], columns[N][2];
    EACH(m, M) EACH(i, 2) rows[m][i] = line_offsets[own_row + 16 * m + 8 * i];
    EACH(n, N) EACH(j, 2) columns[n][j] = line_offsets[HEIGHT + own_column + 8 * n + j];
    EACH(m, M) EACH(i, 2) EACH(n, N) EACH(j, 2) if (own_row + 16 * m + 8 * i < place.height && own_column + 8 * n + j < place.width)
        *(block + (rows[m][i] + columns[n][j])) = convert<T>(sums(m, n, 2 * i + j));
}
