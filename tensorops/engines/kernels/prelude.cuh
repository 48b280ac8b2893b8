// Types and operators for generated kernels. It includes no header, so NVRTC alone compiles it.
// Results follow NumPy: integers wrap, bool adds as "or", and NaN wins a maximum.

#define INLINE __device__ __forceinline__

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

template <class R> struct alignas(2 * sizeof(R)) Complex {
    R re, im;
    Complex() = default;
    INLINE Complex(R re, R im = 0) : re(re), im(im) {}
};

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_complex = false;
template <class R> constexpr bool is_complex<Complex<R>> = true;
template <class T> constexpr bool is_float = same<T, float> || same<T, double>;

// ---- Conversion

INLINE float widen(Half x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
INLINE float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }

template <class To, class From> INLINE To convert(From x) {
    if constexpr (same<To, From>) {
        return x;
    } else if constexpr (same<From, Half> || same<From, BFloat>) {
        return convert<To>(widen(x));
    } else if constexpr (is_complex<From>) {
        if constexpr (is_complex<To>) return To(x.re, x.im);
        else if constexpr (same<To, bool>) return x.re != 0 || x.im != 0;
        else return convert<To>(x.re);
    } else if constexpr (same<To, Half>) {
        Half y;
        if constexpr (same<From, float>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
        else asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.bits) : "d"(double(x)));
        return y;
    } else if constexpr (same<To, BFloat>) {
#if __CUDA_ARCH__ >= 800  // One instruction in place of six.
        BFloat y;
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(float(x)));
        return y;
#else
        const unsigned bits = __float_as_uint(float(x));
        const unsigned nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        return BFloat{(unsigned short)(x != x ? 0x7fff : nearest_even)};
#endif
    } else if constexpr (is_float<From> && !is_float<To> && !is_complex<To> && !same<To, bool>) {
        // Through 64 bits, so that values just beyond a narrow type wrap and do not saturate.
        return x < 0 ? To((long long)x) : To((unsigned long long)x);
    } else {
        return To(x);
    }
}

// N elements that move in one instruction.
template <class T, int N> struct alignas(N * sizeof(T)) Pack { T item[N]; };

template <int bytes> struct Word { using type = unsigned char; };
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

template <class T, int N> INLINE Pack<T, N> load_pack(const char* address) {
    const auto word = *(const typename Word<N * sizeof(T)>::type*)address;
    Pack<T, N> pack;
    memcpy(&pack, &word, sizeof pack);
    return pack;
}

template <class T, int N> INLINE void store_pack(char* address, Pack<T, N> pack) {
    typename Word<sizeof pack>::type word;
    memcpy(&word, &pack, sizeof pack);
    *(decltype(word)*)address = word;
}

template <class T> INLINE T from_lane_above(T x, int distance) {
    unsigned words[(sizeof x + 3) / 4] = {};
    memcpy(words, &x, sizeof x);
    for (unsigned& word : words) word = __shfl_down_sync(~0u, word, distance);
    memcpy(&x, words, sizeof x);
    return x;
}

template <class T, bool aligned> INLINE T load(const char* address) {
    if constexpr (aligned) return *(const T*)address;
    else { T x; memcpy(&x, address, sizeof x); return x; }
}

template <class T, bool aligned> INLINE void store(char* address, T x) {
    if constexpr (aligned) {
        *(T*)address = x;
    } else {
        // Unrolled, CUDA 13.0 stores a half's value where its low byte belongs.
        #pragma unroll 1
        for (int byte = 0; byte < sizeof x; byte++) address[byte] = ((const char*)&x)[byte];
    }
}

// ---- Real operators. Integer arithmetic is unsigned, where overflow is defined.

template <class T> INLINE auto wrapping(T x) {
    if constexpr (is_float<T>) return x;
    else if constexpr (sizeof(T) == 8) return (unsigned long long)x;
    else return (unsigned)x;
}

template <class T> INLINE T add(T x, T y) { return T(wrapping(x) + wrapping(y)); }
template <class T> INLINE T multiply(T x, T y) { return T(wrapping(x) * wrapping(y)); }
template <class T> INLINE T negate(T x) { return T(-wrapping(x)); }
template <class T> INLINE T maximum(T x, T y) { return x >= y || x != x ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x <= y || x != x ? x : y; }
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800  // One instruction in place of three.
INLINE float maximum(float x, float y) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
INLINE float minimum(float x, float y) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
#endif
template <class T> INLINE T conjugate(T x) { return x; }
template <class T> INLINE T reciprocal(T x) { return 1 / x; }
template <class T> INLINE bool equals(T x, int y) { return x == T(y); }
template <class T> INLINE T round_up(T x) { if constexpr (is_float<T>) return ceil(x); else return x; }
template <class T> INLINE T round_down(T x) { if constexpr (is_float<T>) return floor(x); else return x; }
template <class T> INLINE T soft_plus(T x) { return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x)); }

template <class T> INLINE T magnitude(T x) {
    if constexpr (is_float<T>) return fabs(x);
    else return x > T(0) ? x : negate(x);
}

// ---- Complex operators

#define COMPLEX template <class R> INLINE Complex<R>

COMPLEX add(Complex<R> x, Complex<R> y) { return {x.re + y.re, x.im + y.im}; }
COMPLEX multiply(Complex<R> x, Complex<R> y) { return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re}; }
COMPLEX negate(Complex<R> x) { return {-x.re, -x.im}; }
COMPLEX conjugate(Complex<R> x) { return {x.re, -x.im}; }
template <class R> INLINE R magnitude(Complex<R> x) { return hypot(x.re, x.im); }
template <class R> INLINE bool equals(Complex<R> x, int y) { return x.re == y && x.im == 0; }
template <class R> INLINE bool has_nan(Complex<R> x) { return x.re != x.re || x.im != x.im; }
template <class R> INLINE bool precedes(Complex<R> x, Complex<R> y) { return x.re < y.re || (x.re == y.re && x.im <= y.im); }
COMPLEX maximum(Complex<R> x, Complex<R> y) { return has_nan(x) || (!has_nan(y) && precedes(y, x)) ? x : y; }
COMPLEX minimum(Complex<R> x, Complex<R> y) { return has_nan(x) || (!has_nan(y) && precedes(x, y)) ? x : y; }

// A zero scalar gives zero and a unit scalar changes nothing, whatever infinities x holds.
template <class T> INLINE T scale(T scalar, T x) {
    return is_complex<T> && equals(scalar, 1) ? x : equals(scalar, 0) ? T(0) : multiply(scalar, x);
}

// ---- A float as a sum of TF32 numbers

INLINE float nearest_tf32(float x) { return __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu); }
