// The generic kernel. Extents and strides are arguments, so one compilation serves every shape of a formula.
//
// The generated text before this defines THREADS, MOST_ROWS, MOST_MODES, STRIDES (one for each tensor and each
// position), REDUCES, Total, identity and fold. The text after it defines the two functions that hold the formula.

// Where a thread is in each tensor, and how it gets to its other rows. All are counted in elements.
struct Place { int offset[STRIDES], row_stride[STRIDES], rows; };

template <int ROWS> INLINE void add_terms(const Arguments& arguments, const Place& place, Total* total);
template <int ROWS> INLINE void store_results(const Arguments& arguments, const Place& place, const Total* total);

// A tensor that lacks the row mode is read once for all the rows.
template <class T, int ROWS> INLINE void load_rows(T (&x)[ROWS], const char* tensor, const Place& place, int t) {
    const T* const first = (const T*)tensor + place.offset[t];
    x[0] = *first;
    #pragma unroll
    for (int r = 1; r < ROWS; r++) {
        x[r] = x[0];
        if (r < place.rows && place.row_stride[t]) x[r] = first[r * place.row_stride[t]];
    }
}

struct Mode { unsigned extent; int stride[STRIDES]; };

struct Geometry {
    unsigned elements;  // How many teams there are. Each computes up to `rows` outputs along the row mode.
    unsigned terms;  // The length of the whole reduction, or the number of partial results to combine.
    unsigned team_bits, adjacent, combines;
    unsigned rows, row_mode;
    unsigned kept, reduced;
    Mode mode[MOST_MODES];  // The kept modes and then the reduced ones, each from the fastest to the slowest.
};

#if __CUDA_ARCH__ >= 700
#define IN_PLACE const __grid_constant__
#else
#define IN_PLACE const
#endif

// The offsets of this many terms are worked out once for the whole block.
constexpr unsigned CHUNK = STRIDES <= 4 ? 1024 : 128;
// A thread adds no more terms than this in turn, so that long sums stay accurate.
constexpr unsigned LONGEST_PLAIN_SUM = 128;

template <int ROWS> INLINE void compute(const Arguments& arguments, const Geometry& geometry) {
    const unsigned team = 1u << geometry.team_bits, per_block = THREADS >> geometry.team_bits;
    const unsigned member = geometry.adjacent ? threadIdx.x & (team - 1) : threadIdx.x / per_block;
    const unsigned own_team = geometry.adjacent ? threadIdx.x >> geometry.team_bits : threadIdx.x & (per_block - 1);
    const unsigned element = blockIdx.x * per_block + own_team;
    const bool wanted = element < geometry.elements;

    Place place = {{}, {}, 1};
    unsigned rest = element;
    #pragma unroll 1
    for (unsigned m = 0; m < geometry.kept; m++) {
        const Mode& mode = geometry.mode[m];
        const bool has_rows = ROWS > 1 && m == geometry.row_mode;
        const unsigned size = has_rows ? (mode.extent + geometry.rows - 1) / geometry.rows : mode.extent;
        unsigned coordinate = rest % size;
        rest /= size;
        if (has_rows) {
            // Along the fastest mode a thread's rows lie far apart, so that neighbouring threads stay neighbours.
            const unsigned spacing = m ? 1 : size;
            coordinate *= m ? geometry.rows : 1;
            place.rows = min(geometry.rows, (mode.extent - coordinate + spacing - 1) / spacing);
            for (int t = 0; t < STRIDES; t++) place.row_stride[t] = mode.stride[t] * int(spacing);
        }
        for (int t = 0; t < STRIDES; t++) place.offset[t] += int(coordinate) * mode.stride[t];
    }

    Total total[ROWS];
    if constexpr (REDUCES) {
        Total* const partials = (Total*)arguments.workspace;
        for (Total& one : total) one = identity();
        if (geometry.combines) {
            #pragma unroll 1
            for (unsigned split = member; wanted && split < geometry.terms; split += team)
                for (int r = 0; r < ROWS; r++)
                    total[r] = fold(total[r], partials[(element * ROWS + r) * geometry.terms + split]);
        } else {
            __shared__ int offsets[STRIDES][CHUNK];
            const unsigned share = (geometry.terms + gridDim.y - 1) / gridDim.y;
            const unsigned stop = min(geometry.terms, (blockIdx.y + 1) * share);
            const unsigned chunk = min(CHUNK, LONGEST_PLAIN_SUM * team);
            #pragma unroll 1
            for (unsigned first = blockIdx.y * share; first < stop; first += chunk) {
                const unsigned length = min(chunk, stop - first);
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
                Total part[ROWS];
                for (Total& one : part) one = identity();
                #pragma unroll(ROWS > 1 ? 1 : 4)
                for (unsigned n = wanted ? member : length; n < length; n += team) {
                    Place term = place;
                    for (int t = 0; t < STRIDES; t++) term.offset[t] += offsets[t][n];
                    add_terms<ROWS>(arguments, term, part);
                }
                for (int r = 0; r < ROWS; r++) total[r] = fold(total[r], part[r]);
            }
        }
        __shared__ Total totals[ROWS][THREADS / 2];
        #pragma unroll 1
        for (unsigned half = team / 2; half > 0; half /= 2) {
            const unsigned slot = (member & (half - 1)) * per_block + own_team;
            if (member >= half && member < 2 * half) for (int r = 0; r < ROWS; r++) totals[r][slot] = total[r];
            __syncthreads();
            if (member < half) for (int r = 0; r < ROWS; r++) total[r] = fold(total[r], totals[r][slot]);
            __syncthreads();
        }
        if (gridDim.y > 1) {
            if (wanted && member == 0)
                for (int r = 0; r < ROWS; r++) partials[(element * ROWS + r) * gridDim.y + blockIdx.y] = total[r];
            return;
        }
    }
    if (wanted && member == 0) store_results<ROWS>(arguments, place, total);
}

#define ENTRY extern "C" __global__ void __launch_bounds__(THREADS)

ENTRY one_row(IN_PLACE Arguments arguments, IN_PLACE Geometry geometry) { compute<1>(arguments, geometry); }
ENTRY several_rows(IN_PLACE Arguments arguments, IN_PLACE Geometry geometry) { compute<MOST_ROWS>(arguments, geometry); }
