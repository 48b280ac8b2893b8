// Reading the table of a block-sparse step. It holds where each item's job is, then the jobs, and then the products.
// Its words are of the type `Index`, and its offsets and strides count elements.

using Long = long long;

enum Side { ROWS, COLUMNS, BATCH, INNER };

struct Geometry {
    Long products;  // Where they start in the table.
    Long size;      // The result's elements.
    Long step[3];   // In bytes, for both factors and the result.
    int items, rounds, splits, factors;
    int first[5];   // Each side's first mode, and then the number of modes.
    int conjugated[2], inner_is_fastest[2];
    int adding_bits;  // The logarithm of the lanes that add one element's splits.
};

#define KERNEL extern "C" __global__ void
#define PARAMETERS const __grid_constant__ Arguments arguments, const __grid_constant__ Geometry geometry

INLINE Index divided_up(Index x, Index y) { return Unsigned(x + y - 1) / Unsigned(y); }

// Adds the offsets of N indices in each of the tensors. Modes come fastest first, and the last needs no division.
template <int TENSORS, int N>
INLINE void locate(Index (&offset)[TENSORS][N], const Index (&index)[N], const Index* extents, const Index* strides, int modes) {
    if (!modes) return;
    Unsigned rest[N];
    EACH(n, N) rest[n] = index[n];
    #pragma unroll 1
    for (; modes > 1; modes--, extents++, strides += TENSORS) {
        const Unsigned extent = __ldg(extents);
        EACH(n, N) {
            EACH(t, TENSORS) offset[t][n] += Index(rest[n] % extent) * __ldg(strides + t);
            rest[n] /= extent;
        }
    }
    EACH(t, TENSORS) EACH(n, N) offset[t][n] += Index(rest[n]) * __ldg(strides + t);
}

// A block's first element, and the bytes from one element of the flat data to the next.
struct Elements {
    char* first;
    Index step;
    INLINE Elements at(Long offset) const { return {first + offset * step, step}; }

    // Left to itself, the compiler adds the block's start to the offset first, and then multiplies in 64 bits.
    INLINE T* operator+(Index offset) const {
        T* address = (T*)at(offset).first;
        if constexpr (sizeof(Index) == 4) asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(int(offset)), "r"(int(step)), "l"(first));
        return address;
    }
};

// Each split writes a whole result of its own, in the workspace.
INLINE Elements result_of(const Arguments& arguments, const Geometry& geometry) {
    if (geometry.splits == 1) return {arguments.tensor[3], Index(geometry.step[2])};
    return Elements{arguments.workspace, sizeof(T)}.at(blockIdx.y * geometry.size);
}

// A block of the result. After its header come its extents, and then its strides.
struct Job {
    enum { START, FIRST_ITEM, FIRST_PRODUCT, PRODUCTS, BEGIN, END, TEAM_BITS, SIZES, HEADER = SIZES + 3 };
    const Index* words;

    INLINE Job(const Arguments& arguments, unsigned item) {
        const Index* const table = (const Index*)arguments.tensor[0];
        words = table + __ldg(table + item);
    }
    INLINE Index operator[](int field) const { return __ldg(words + field); }
    INLINE Index size(int side) const { return (*this)[SIZES + side]; }
    INLINE const Index* extents(const Geometry& geometry, int side) const { return words + HEADER + geometry.first[side]; }

    template <int N> INLINE void locate_in_result(
        const Geometry& geometry, int side, Index (&offset)[1][N], const Index (&index)[N]
    ) const {
        const Index* const own = extents(geometry, side);
        locate(offset, index, own, own + geometry.first[INNER], geometry.first[side + 1] - geometry.first[side]);
    }
};

// The terms of a job that fall to this split, product by product. After a product's header come both factors' strides
// along each mode, and then the extents of the inner modes.
struct Terms {
    enum { BEGIN, END, STARTS, HEADER = STARTS + 2 };
    const Index* product;
    Index next, stop;

    static INLINE int words(const Geometry& geometry) { return HEADER + 3 * geometry.first[4] - geometry.first[INNER]; }

    INLINE Terms(const Arguments& arguments, const Geometry& geometry, Job job) : next(job[Job::BEGIN]), stop(job[Job::END]) {
        product = (const Index*)arguments.tensor[0] + geometry.products + job[Job::FIRST_PRODUCT] * words(geometry);
        if (geometry.splits == 1) return;
        const Index share = divided_up(stop - next, geometry.splits);
        next += blockIdx.y * share;
        stop = min(stop, next + share);
        #pragma unroll 1
        for (int count = job[Job::PRODUCTS]; count > 1; count -= count / 2) {
            const Index* const middle = product + Index(count / 2) * words(geometry);
            if (__ldg(middle + BEGIN) <= next) product = middle;
        }
    }

    INLINE bool remain() const { return next < stop; }
    INLINE Elements block(const Arguments& arguments, const Geometry& geometry, int factor) const {
        return Elements{arguments.tensor[1 + factor], Index(geometry.step[factor])}.at(__ldg(product + STARTS + factor));
    }
    // The terms that are left of the present product, counted from its first.
    INLINE Index first() const { return next - __ldg(product + BEGIN); }
    INLINE Index length() const { return min(stop, __ldg(product + END)) - next; }

    INLINE void skip(const Geometry& geometry, Index count) {
        next += count;
        if (next == __ldg(product + END)) product += words(geometry);
    }

    template <int N> INLINE void locate_in_factors(
        const Geometry& geometry, Job job, int side, Index (&offset)[2][N], const Index (&index)[N]
    ) const {
        const Index* const extents = side == INNER ? product + HEADER + 2 * geometry.first[4] : job.extents(geometry, side);
        const int first = geometry.first[side];
        locate(offset, index, extents, product + HEADER + 2 * first, geometry.first[side + 1] - first);
    }
};

KERNEL clear(PARAMETERS) {
    #pragma unroll 1
    for (Long n = blockIdx.x * THREADS + threadIdx.x; n < geometry.size; n += gridDim.x * THREADS)
        *(T*)result_of(arguments, geometry).at(n).first = T(0);
}

KERNEL add_splits(PARAMETERS) {
    const int bits = geometry.adding_bits, member = threadIdx.x % (1 << bits);
    #pragma unroll 1
    for (Long n = (blockIdx.x * THREADS + threadIdx.x) >> bits; n < geometry.size; n += gridDim.x * THREADS >> bits) {
        Wide total = Wide(0);
        #pragma unroll 4
        for (int split = member; split < geometry.splits; split += 1 << bits)
            total = add(total, convert<Wide>(((const T*)arguments.workspace)[split * geometry.size + n]));
        for (int distance = (1 << bits) / 2; distance; distance /= 2) total = add(total, from_lane_above(total, distance));
        if (!member) *(T*)(arguments.tensor[3] + n * geometry.step[2]) = convert<T>(total);
    }
}
