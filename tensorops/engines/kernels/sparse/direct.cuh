// Small and skinny products, and steps of one factor. A thread keeps R x C totals, and loads U terms of each at once.
// A team of neighbouring lanes shares each sum. The batch counts among the rows, so both factors may move with those.

// Single precision adds no more terms than this before they join a total in double precision.
constexpr int LONGEST_NARROW_SUM = 8;

INLINE T element(const T* address, bool conjugated) {
    const T x = *address;
    return conjugated ? conjugate(x) : x;
}

// A sum that starts from negative zero keeps the sign of a lone zero.
template <class S> INLINE S negative_zero() {
    if constexpr (is_complex<S>) return S(-0.0f, -0.0f);
    else return -0.0f;
}

template <int R, int C, int U> struct Totals {
    static constexpr bool IS_NARROW = !same<T, Wide>;
    T recent[R][C];
    Wide earlier[R][C];
    unsigned turns = 0;

    INLINE Totals() { EACH(r, R) EACH(c, C) recent[r][c] = negative_zero<T>(), earlier[r][c] = negative_zero<Wide>(); }

    INLINE Wide operator()(int r, int c) const {
        return IS_NARROW ? add(earlier[r][c], convert<Wide>(recent[r][c])) : convert<Wide>(recent[r][c]);
    }

    INLINE void end_turn() {
        if (IS_NARROW && ++turns % (LONGEST_NARROW_SUM / U) == 0)
            EACH(r, R) EACH(c, C) earlier[r][c] = (*this)(r, c), recent[r][c] = negative_zero<T>();
    }
};

template <int R, int C, int U> INLINE void direct(const Arguments& arguments, const Geometry& geometry) {
    const unsigned item = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    if (item >= geometry.items) return;
    const Job job(arguments, item);
    const int bits = job[Job::TEAM_BITS], team = 1 << bits, teams = 32 >> bits, member = threadIdx.x & (team - 1);
    const bool is_lone = geometry.factors == 1;
    #pragma unroll 1
    for (int round = 0; round < geometry.rounds; round++) {
        const Unsigned box = Unsigned(item - job[Job::FIRST_ITEM]) * geometry.rounds + round;
        const Unsigned groups = divided_up(job.size(COLUMNS), C), bands = divided_up(job.size(ROWS), R * teams);
        if (box / groups >= bands) return;
        const Index row = box / groups * R * teams + (threadIdx.x % 32 >> bits), column = box % groups * C;
        const int width = min(job.size(COLUMNS) - column, Index(C));
        // Beyond the block's edge, the last row, column or term is read again, and that result is not used.
        Index rows[R], columns[C];
        EACH(r, R) rows[r] = min(row + r * teams, job.size(ROWS) - 1);
        EACH(c, C) columns[c] = column + min(c, width - 1);
        Totals<R, C, U> totals;
        #pragma unroll 1
        for (Terms terms(arguments, geometry, job); terms.remain();) {
            const Elements left = terms.block(arguments, geometry, 0), right = terms.block(arguments, geometry, 1);
            Index down[2][R] = {}, across[2][C] = {};
            terms.locate_in_factors(geometry, job, ROWS, down, rows);
            terms.locate_in_factors(geometry, job, COLUMNS, across, columns);
            const Index first = terms.first(), end = first + terms.length();
            #pragma unroll 1
            for (Index k = first + member; k < end; k += U * team) {
                Index inner[U], along[2][U] = {};
                EACH(u, U) inner[u] = u ? min(k + u * team, end - 1) : k;
                terms.locate_in_factors(geometry, job, INNER, along, inner);
                T x[R][U], y[R][U];
                EACH(r, R) EACH(u, U) x[r][u] = is_lone ? T(1) : element(left + (down[0][r] + along[0][u]), geometry.conjugated[0]);
                EACH(c, C) if (c < width) {
                    EACH(r, R) EACH(u, U) y[r][u] = element(right + (down[1][r] + across[1][c] + along[1][u]), geometry.conjugated[1]);
                    EACH(r, R) EACH(u, U) if (!u || k + u * team < end) {
                        T& sum = totals.recent[r][c];
                        // Multiplying by 1 + 0i would spoil infinities.
                        sum = is_complex<T> && is_lone ? add(sum, y[r][u]) : add(sum, multiply(x[r][u], y[r][u]));
                    }
                }
                totals.end_turn();
            }
            terms.skip(geometry, end - first);
        }
        Index down[1][R] = {}, across[1][C] = {};
        job.locate_in_result(geometry, ROWS, down, rows);
        job.locate_in_result(geometry, COLUMNS, across, columns);
        const Elements block = result_of(arguments, geometry).at(job[Job::START]);
        const Index height = job.size(ROWS);
        const bool is_reached = job[Job::PRODUCTS];
        EACH(c, C) if (c < width) {
            Wide sums[R];
            EACH(r, R) sums[r] = is_reached ? totals(r, c) : Wide(0);
            #pragma unroll 1
            for (int distance = team / 2; distance; distance /= 2) EACH(r, R) sums[r] = add(sums[r], from_lane_above(sums[r], distance));
            EACH(r, R) if (!member && row + r * teams < height) *(block + (down[0][r] + across[0][c])) = convert<T>(sums[r]);
        }
    }
}
