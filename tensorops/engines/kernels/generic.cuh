// The generic kernel. Extents and strides are arguments, so one compilation serves every shape of a formula.
//
// The generated text before this defines the constants (STRIDES counts the tensors and the positions), Total, identity
// and fold. The text after it defines the two functions that hold the formula.

struct Mode { unsigned extent; int stride[STRIDES]; };

struct Geometry {
    unsigned teams;  // Each computes one box of outputs.
    unsigned terms;  // The length of the whole reduction, or the number of partial results to combine.
    unsigned team_bits, adjacent, combines;
    int box_mode[2];  // The kept modes along which a box has its rows and its columns, or -1.
    unsigned kept, reduced;
    Mode mode[MOST_MODES];  // The kept modes and then the reduced ones, each from the fastest to the slowest.
};

// Where a thread's box lies in each tensor, in elements.
struct Box {
    int start[STRIDES], stride[2][STRIDES], size[2];

    // Points beyond the box repeat its last row or column, so that loads need no condition.
    INLINE int offset(int t, int row, int column) const {
        return start[t] + min(row, size[0] - 1) * stride[0][t] + min(column, size[1] - 1) * stride[1][t];
    }
};

INLINE void add_terms(const Arguments& arguments, const Box& box, Total* total);
INLINE void store_box(const Arguments& arguments, const Box& box, const Total* total);

INLINE Box box_of(const Geometry& geometry, unsigned number) {
    Box box = {{}, {}, {1, 1}};
    #pragma unroll 1
    for (int m = 0; m < geometry.kept; m++) {
        const Mode& mode = geometry.mode[m];
        const bool is_side[2] = {ROWS > 1 && m == geometry.box_mode[0], COLUMNS > 1 && m == geometry.box_mode[1]};
        const unsigned side = is_side[0] ? ROWS : is_side[1] ? COLUMNS : 1;
        const unsigned count = side > 1 ? (mode.extent + side - 1) / side : mode.extent;
        // A box's points lie far apart, so that neighbouring threads read neighbours. A strip that runs across the
        // fastest mode is for a transposition, and reads neighbours itself.
        const bool is_dense = COLUMNS == 1 && m > 0;
        const unsigned spacing = is_dense ? 1 : count, coordinate = number % count * (is_dense ? side : 1);
        number /= count;
        for (int t = 0; t < STRIDES; t++) box.start[t] += int(coordinate) * mode.stride[t];
        for (int s = 0; s < 2; s++) {
            if (is_side[s]) {
                box.size[s] = min(side, (mode.extent - coordinate + spacing - 1) / spacing);
                for (int t = 0; t < STRIDES; t++) box.stride[s][t] = mode.stride[t] * int(spacing);
            }
        }
    }
    return box;
}

// If several modes are reduced, the offsets of this many terms are worked out once for the whole block.
constexpr unsigned CHUNK = STRIDES <= 4 ? 1024 : 128;
// A thread adds no more terms than this in turn, so that long sums stay accurate.
constexpr unsigned LONGEST_PLAIN_SUM = 128;

INLINE void tabulate(const Geometry& geometry, unsigned first, unsigned length, int (&offsets)[STRIDES][CHUNK]) {
    __syncthreads();
    #pragma unroll 1
    for (unsigned n = threadIdx.x; n < length; n += THREADS) {
        int offset[STRIDES] = {};
        unsigned rest = first + n;
        #pragma unroll 1
        for (unsigned m = 1; m <= geometry.reduced; m++) {
            const Mode& mode = geometry.mode[geometry.kept + m - 1];
            unsigned coordinate = rest;
            if (m < geometry.reduced) { coordinate %= mode.extent; rest /= mode.extent; }
            for (int t = 0; t < STRIDES; t++) offset[t] += int(coordinate) * mode.stride[t];
        }
        for (int t = 0; t < STRIDES; t++) offsets[t][n] = offset[t];
    }
    __syncthreads();
}

// Adds one member's terms, of those that fall to this block, to `total`.
INLINE void add_share(
    const Arguments& arguments, const Geometry& geometry, const Box& box, unsigned member, Total* total
) {
    constexpr int IN_FLIGHT = OUTPUTS > 1 ? 2 : 4;
    __shared__ int offsets[STRIDES][CHUNK];
    const bool uses_table = geometry.reduced > 1;
    const unsigned team = 1u << geometry.team_bits, share = (geometry.terms + gridDim.y - 1) / gridDim.y;
    const unsigned stop = min(geometry.terms, (blockIdx.y + 1) * share);
    const unsigned chunk = uses_table ? min(CHUNK, LONGEST_PLAIN_SUM * team) : LONGEST_PLAIN_SUM * team;
    int stride[STRIDES];
    for (int t = 0; t < STRIDES; t++) stride[t] = geometry.mode[geometry.kept].stride[t];
    #pragma unroll 1
    for (unsigned first = blockIdx.y * share; first < stop; first += chunk) {
        const unsigned length = min(chunk, stop - first);
        if (uses_table) tabulate(geometry, first, length, offsets);
        Total part[OUTPUTS];
        for (Total& one : part) one = identity();
        const auto add_term = [&](unsigned n) {
            Box moved = box;
            for (int t = 0; t < STRIDES; t++) moved.start[t] += uses_table ? offsets[t][n] : int(first + n) * stride[t];
            add_terms(arguments, moved, part);
        };
        // With a branch between terms, each load would wait for the one before.
        unsigned n = member;
        #pragma unroll 1
        for (; n + (IN_FLIGHT - 1) * team < length; n += IN_FLIGHT * team) {
            #pragma unroll
            for (int turn = 0; turn < IN_FLIGHT; turn++) add_term(n + turn * team);
        }
        #pragma unroll 1
        for (; n < length; n += team) add_term(n);
        for (int o = 0; o < OUTPUTS; o++) total[o] = fold(total[o], part[o]);
    }
}

#if __CUDA_ARCH__ >= 700
#define IN_PLACE const __grid_constant__
#else
#define IN_PLACE const
#endif

extern "C" __global__ void __launch_bounds__(THREADS) generic(IN_PLACE Arguments arguments, IN_PLACE Geometry geometry) {
    const unsigned team = 1u << geometry.team_bits, per_block = THREADS >> geometry.team_bits;
    const unsigned member = geometry.adjacent ? threadIdx.x & (team - 1) : threadIdx.x / per_block;
    const unsigned own_team = geometry.adjacent ? threadIdx.x >> geometry.team_bits : threadIdx.x & (per_block - 1);
    const unsigned number = blockIdx.x * per_block + own_team;
    const bool wanted = number < geometry.teams;
    const Box box = box_of(geometry, number);
    Total total[OUTPUTS];
    if constexpr (REDUCES) {
        const unsigned splits = geometry.combines ? geometry.terms : gridDim.y;
        Total* const partials = (Total*)arguments.workspace + size_t(number) * OUTPUTS * splits;
        for (Total& one : total) one = identity();
        if (geometry.combines) {
            #pragma unroll 1
            for (unsigned split = member; wanted && split < geometry.terms; split += team)
                for (int o = 0; o < OUTPUTS; o++) total[o] = fold(total[o], partials[o * splits + split]);
        } else {
            add_share(arguments, geometry, box, wanted ? member : 1u << 31, total);
        }
        __shared__ Total totals[OUTPUTS][THREADS / 2];
        #pragma unroll 1
        for (unsigned half = team / 2; half > 0; half /= 2) {
            const unsigned pair = member & (half - 1);
            const unsigned slot = geometry.adjacent ? own_team * half + pair : pair * per_block + own_team;
            if (member >= half && member < 2 * half) for (int o = 0; o < OUTPUTS; o++) totals[o][slot] = total[o];
            __syncthreads();
            if (member < half) for (int o = 0; o < OUTPUTS; o++) total[o] = fold(total[o], totals[o][slot]);
            __syncthreads();
        }
        if (gridDim.y > 1) {
            if (wanted && member == 0) for (int o = 0; o < OUTPUTS; o++) partials[o * splits + blockIdx.y] = total[o];
            return;
        }
    }
    if (wanted && member == 0) store_box(arguments, box, total);
}
