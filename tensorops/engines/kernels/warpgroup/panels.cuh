// Panels: one stage of an operand, in the form that `wgmma` reads from shared memory.
//
// A line is a row of the left operand or a column of the right one, and has DEPTH real numbers. A matrix of halves holds
// 16 bytes of one line, then the same of the next line, and so on. A panel of halves is one such matrix. A panel of
// floats has one of high parts and one of low parts, then each line's scale, and then its format.

enum Format : unsigned {
    PARTS,
    PEAKED_PARTS,    // Some line is peaked, so the products of low parts are needed too.
    FLOATS,          // Some line does not fit. The floats themselves replace both matrices, 64 bytes of a line at a time.
    EXTREME_FLOATS,  // The same, and even TF32 parts would fail.
};

template <int LINES> struct Panel {
    static constexpr int MATRIX_BYTES = 2 * LINES * DEPTH, WRITERS = (LINES + 31) / 32 * 32;
    char* data;

    template <class T> INLINE T* at(int line, int k, int part = 0) const {
        constexpr int together = sizeof(T) == 2 ? 8 : 16;
        return (T*)(data + part * MATRIX_BYTES) + (k / together * LINES + line) * together + k % together;
    }

    INLINE float* scales() const { return (float*)(data + 2 * MATRIX_BYTES); }
    INLINE Format& format() const { return *(Format*)(scales() + LINES); }

    // Describes 16 inner positions to `wgmma`: the start, the step between their halves, and the step between groups of
    // 8 lines, each in units of 16 bytes.
    INLINE unsigned long long descriptor(int first_line, int k, int part) const {
        const unsigned start = (shared_address(data) & 0x3ffff) / 16 + (part * DEPTH + k) / 8 * LINES + first_line;
        return (start + (LINES << 16)) | 8ull << 32;
    }

    // ---- Writing. Each of the first WRITERS threads brings the line of its own number, or zeros if there is none.

    template <class T> INLINE void write_unchanged(const T (&x)[DEPTH]) const {
        constexpr int together = 16 / sizeof(T);
        if (threadIdx.x < LINES) EACH(k, DEPTH / together) {
            Pack<T, together> pack;
            EACH(e, together) pack.item[e] = x[together * k + e];
            store_pack((char*)at<T>(threadIdx.x, together * k), pack);
        }
    }

    INLINE void write(const Half (&x)[DEPTH], bool) const { write_unchanged(x); }
    INLINE void write(const BFloat (&x)[DEPTH], bool) const { write_unchanged(x); }

    static INLINE bool any_writer(bool own) { return any_at_barrier<WRITERS>(WRITERS_BARRIER, own); }

    INLINE void write(const float (&x)[DEPTH], bool is_column) const {
        const bool rounds_up = is_column != PACKS_LEFT;  // Gathered rows round down, which takes fewer instructions.
        Range range;
        EACH(k, DEPTH) range.include(x[k]);
        const bool fits = !any_writer(!range.is_scalable() || !range.is_narrow());
        const bool is_worse = any_writer(fits ? range.is_peaked() : range.is_extreme());
        if (threadIdx.x == 0) format() = fits ? (is_worse ? PEAKED_PARTS : PARTS) : (is_worse ? EXTREME_FLOATS : FLOATS);
        if (!fits) {
            write_unchanged(x);
        } else if (threadIdx.x < LINES) {
            scales()[threadIdx.x] = range.scale();
            EACH(k, DEPTH / 8) {
                Pack<unsigned, 4> high, low;
                EACH(e, 4) split_pair(x[8 * k + 2 * e], x[8 * k + 2 * e + 1], range.inverse_scale(), rounds_up, high.item[e], low.item[e]);
                store_pack((char*)at<Half>(threadIdx.x, 8 * k, 0), high);
                store_pack((char*)at<Half>(threadIdx.x, 8 * k, 1), low);
            }
        }
    }

    // ---- Reading floats back

    template <int N> INLINE Pack<float, N> read(int line, int k, bool has_floats) const {
        if (has_floats) return load_pack<float, N>((char*)at<float>(line, k));
        const auto high = load_pack<Half, N>((char*)at<Half>(line, k, 0)), low = load_pack<Half, N>((char*)at<Half>(line, k, 1));
        Pack<float, N> x;
        EACH(e, N) x.item[e] = fmaf(widen(low.item[e]), LOW_UNIT, widen(high.item[e])) * scales()[line];
        return x;
    }
};

using LeftPanel = Panel<128 * BLOCKS>;
using RightPanel = Panel<COLUMNS>;

template <class Stored, int N, int STEP> INLINE void load_along(Element* x, const char* address) {
    const Pack<Stored, N> pack = load_pack<Stored, N>(address);
    EACH(e, N) x[e * STEP] = convert<Element>(pack.item[e]);
}

template <bool is_column, class P, class T> INLINE void write_line(P panel, const T (&x)[DEPTH]) { panel.write(x, is_column); }

// A complex product is a real one of twice the depth, in which each column becomes two: the first gives the result's
// real part, and the second its imaginary part. The columns also take on the conjugation of either operand.
template <bool is_column, class P> INLINE void write_line(P panel, const Complex<float> (&z)[DEPTH / 2]) {
    float x[DEPTH];
    EACH(k, DEPTH / 2) {
        const float re = z[k].re, im = RIGHT_SIGN * z[k].im;
        x[2 * k] = !is_column ? re : threadIdx.x % 2 ? im : re;
        x[2 * k + 1] = !is_column ? z[k].im : LEFT_SIGN * (threadIdx.x % 2 ? re : -im);
    }
    panel.write(x, is_column);
}
