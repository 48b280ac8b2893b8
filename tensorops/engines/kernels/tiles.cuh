// Tiles in shared memory, and their products on tensor cores. Needs sm_80.
//
// A warp holds 16 x 8 blocks of the result. Lane 4g + t has rows g and g + 8 of columns 2t and 2t + 1.

enum Method {
    PLAIN,    // multiply-adds, outside the tensor cores
    NATIVE,   // the tensor cores' own type: half, double, or float rounded to TF32
    SPLIT,    // float as two TF32 parts, in three products
    FULL,     // the same with the fourth product, for sums so short that SGEMM hardly errs
};

// ---- Machine instructions

template <int bytes> INLINE void copy_async(char* shared, const char* global, bool valid) {
    const unsigned target = __cvta_generic_to_shared(shared), size = valid ? bytes : 0;
    if constexpr (bytes == 16)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(global), "r"(size));
    else if constexpr (bytes >= 4)
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(target), "l"(global), "r"(size), "n"(bytes));
    else
        *(unsigned short*)shared = valid ? __ldg((const unsigned short*)global) : 0;
}

// A store that leaves the second-level cache first.
template <class T, int N> INLINE void stream_pack(char* address, Pack<T, N> pack) {
    typename Word<sizeof pack>::type word;
    memcpy(&word, &pack, sizeof pack);
    __stcs((decltype(word)*)address, word);
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }
template <int pending> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }

INLINE void mma(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

INLINE void mma(double (&d)[4], const double (&a)[4], const double (&b)[2]) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
    #pragma unroll
    for (int n = 0; n < 4; n++)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+d"(d[n % 2 * 2]), "+d"(d[n % 2 * 2 + 1]) : "d"(a[n]), "d"(b[n / 2]));
#endif
}

#define HALF_MMA(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <class T> INLINE void half_mma(float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    if constexpr (same<T, Half>) HALF_MMA("f16");
    else HALF_MMA("bf16");
}

// Lanes 8n to 8n + 7 give the rows of the nth 8 x 8 matrix.
template <bool transposed, int N> INLINE void load_matrices(unsigned (&x)[N], const void* row) {
    const unsigned address = __cvta_generic_to_shared(row);
    if constexpr (N == 4 && transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address));
    else if constexpr (N == 4)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address));
    else if constexpr (transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "r"(address));
}

// ---- Products

// One warp's part of an operand. `free` counts rows of A or columns of B.
template <class T, int FREE_STRIDE, int INNER_STRIDE, bool CONJUGATE, class Element = T> struct Tile {
    static constexpr bool free_is_contiguous = FREE_STRIDE == 1;
    const T* data;

    static INLINE Tile from(const char* matrix, int first) { return {(const T*)matrix + first * FREE_STRIDE}; }
    INLINE const T* address(int free, int inner) const { return data + free * FREE_STRIDE + inner * INNER_STRIDE; }
    INLINE Element operator()(int free, int inner) const {
        const Element x = convert<Element>(*address(free, inner));
        return CONJUGATE ? conjugate(x) : x;
    }
};

template <class T> struct Parts { using Real = T; static constexpr int count = 1; };
template <class R> struct Parts<Complex<R>> { using Real = R; static constexpr int count = 2; };
template <> struct Parts<Half> : Parts<float> {};
template <> struct Parts<BFloat> : Parts<float> {};

template <class T> INLINE T part(T x, int) { return x; }
template <class R> INLINE R part(Complex<R> x, int n) { return n ? x.im : x.re; }

#define EACH(name, count) _Pragma("unroll") for (int name = 0; name < count; name++)

// M x N blocks of the result, with real and imaginary parts apart.
template <class T, int M, int N> struct Accumulator {
    using Real = typename Parts<T>::Real;
    static constexpr int P = Parts<T>::count, DEPTH = sizeof(T) == 2 ? 16 : 8;
    Real sum[M][N][P][4] = {};

    INLINE auto operator()(int m, int n, int e) const {
        if constexpr (P == 1) return sum[m][n][0][e];
        else return T(sum[m][n][0][e], sum[m][n][1][e]);
    }

    // Add the products over DEPTH inner positions, starting at k.
    template <Method method, class A, class B> INLINE void advance(A a, B b, int k) {
        if constexpr (method == PLAIN) plain(a, b, k);
        else if constexpr (sizeof(T) == 2) halves(a, b, k);
        else {
            const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
            Real x[M][P][4], y[N][P][2];
            EACH(m, M) EACH(e, 4) {
                const T item = a(16 * m + g + e % 2 * 8, k + t + e / 2 * 4);
                EACH(p, P) x[m][p][e] = part(item, p);
            }
            EACH(n, N) EACH(e, 2) {
                const T item = b(8 * n + g, k + t + e * 4);
                EACH(p, P) y[n][p][e] = part(item, p);
            }
            if constexpr (method == SPLIT || method == FULL) {
                if (!split<method == FULL>(x, y)) plain(a, b, k);
            } else {
                if constexpr (same<Real, float>) {
                    EACH(m, M) EACH(p, P) EACH(e, 4) x[m][p][e] = rounded(x[m][p][e]);
                    EACH(n, N) EACH(p, P) EACH(e, 2) y[n][p][e] = rounded(y[n][p][e]);
                }
                EACH(m, M) EACH(n, N) product(sum[m][n], x[m], y[n]);
            }
        }
    }

    static INLINE float rounded(float x) { return fabsf(x) < 3e38f ? nearest_tf32(x) : x; }

    static INLINE void product(Real (&d)[P][4], const Real (&x)[P][4], const Real (&y)[P][2]) {
        EACH(p, P) mma(d[p], x[0], y[p]);
        if constexpr (P == 2) {
            const Real negated[2] = {-y[1][0], -y[1][1]};
            mma(d[0], x[1], negated);
            mma(d[1], x[1], y[0]);
        }
    }

    // Leaves the high part in x. A low part has at most 12 digits, so its last 12 bits are clear, and so are
    // those of half of it, unless x is not finite, overflows when rounded, or is too small to be split.
    static INLINE float take_low_part(float& x, unsigned& evidence) {
        const float high = nearest_tf32(x), low = x - high;
        evidence |= __float_as_uint(low) | __float_as_uint(fmaf(low, -0.5f, low));
        x = high;
        return low;
    }

    // Tensor cores drop the twelfth digit of a low part. If one operand's is rounded away from zero instead, the two
    // errors cannot both add to that of the missing fourth product, and a single term stays within 4 eps.
    static INLINE float rounded_away(float low) { return low * (1 + 0x1p-11f); }

    template <bool fourth> INLINE bool split(Real (&x)[M][P][4], Real (&y)[N][P][2]) {
        float x_low[M][P][4], y_low[N][P][2];
        unsigned evidence = 0;
        EACH(m, M) EACH(p, P) EACH(e, 4) x_low[m][p][e] = take_low_part(x[m][p][e], evidence);
        EACH(n, N) EACH(p, P) EACH(e, 2) y_low[n][p][e] = rounded_away(take_low_part(y[n][p][e], evidence));
        if (__any_sync(~0u, evidence & 0xfff)) return false;
        EACH(m, M) EACH(n, N) {
            // Tensor cores truncate as they accumulate, so the running sum is kept outside them.
            float fresh[P][4] = {};
            if constexpr (fourth) product(fresh, x_low[m], y_low[n]);
            product(fresh, x_low[m], y[n]);
            product(fresh, x[m], y_low[n]);
            product(fresh, x[m], y[n]);
            EACH(p, P) EACH(e, 4) sum[m][n][p][e] += fresh[p][e];
        }
        return true;
    }

    template <class A, class B> INLINE void halves(A a, B b, int k) {
        const int lane = threadIdx.x % 32, row = lane % 8, second = lane / 8 % 2 * 8, third = lane / 16 * 8;
        unsigned x[M][4], y[N][2];
        EACH(m, M) load_matrices<A::free_is_contiguous>(
            x[m], A::free_is_contiguous ? a.address(16 * m + second, k + third + row) : a.address(16 * m + second + row, k + third));
        EACH(n, N) load_matrices<B::free_is_contiguous>(
            y[n], B::free_is_contiguous ? b.address(8 * n, k + second + row) : b.address(8 * n + row, k + second));
        EACH(m, M) EACH(n, N) half_mma<T>(sum[m][n][0], x[m], y[n]);
    }

    template <class A, class B> INLINE void plain(A a, B b, int first) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        #pragma unroll 1
        for (int k = first; k < first + DEPTH; k++) {
            EACH(m, M) EACH(n, N) EACH(e, 4) {
                const T x = a(16 * m + g + e / 2 * 8, k), y = b(8 * n + 2 * t + e % 2, k);
                EACH(p, P) sum[m][n][p][e] = fma(part(x, 0), part(y, p), sum[m][n][p][e]);
                if constexpr (P == 2) {
                    sum[m][n][0][e] = fma(-x.im, y.im, sum[m][n][0][e]);
                    sum[m][n][1][e] = fma(x.im, y.re, sum[m][n][1][e]);
                }
            }
        }
    }
};
