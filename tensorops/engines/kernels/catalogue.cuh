// The operators beyond those of the prelude, and what traced functions need. Results follow NumPy.

template <class T> constexpr bool is_signed = T(-1) < T(0);

template <class T> INLINE T from_words(unsigned long long low, unsigned long long high) {
    const unsigned long long words[] = {low, high};
    T x;
    memcpy(&x, words, sizeof x);
    return x;
}

// ---- Choices and pairs

template <class A, class B> struct Pair { A first; B second; };

template <class T> INLINE T chosen(bool condition, T x, T y) { return condition ? x : y; }
template <class A, class B> INLINE Pair<A, B> paired(A first, B second) { return {first, second}; }
template <class A, class B> INLINE A first_of(Pair<A, B> x) { return x.first; }
template <class A, class B> INLINE B second_of(Pair<A, B> x) { return x.second; }

// ---- Tests. Complex numbers are ordered by their real parts first.

template <class T> INLINE bool has_nan(T x) { return x != x; }
template <class T> INLINE bool has_infinity(T x) { if constexpr (is_float<T>) return isinf(x); else return false; }
template <class T> INLINE bool is_equal(T x, T y) { return x == y; }
template <class T> INLINE bool is_less(T x, T y) { return x < y; }
template <class T> INLINE bool is_at_most(T x, T y) { return x <= y; }

template <class R> INLINE bool has_infinity(Complex<R> x) { return isinf(x.re) || isinf(x.im); }
template <class R> INLINE bool is_equal(Complex<R> x, Complex<R> y) { return x.re == y.re && x.im == y.im; }
template <class R> INLINE bool is_at_most(Complex<R> x, Complex<R> y) { return !has_nan(x) && !has_nan(y) && precedes(x, y); }
template <class R> INLINE bool is_less(Complex<R> x, Complex<R> y) { return is_at_most(x, y) && !is_equal(x, y); }

// Of two (value, index) pairs. NaN beats any number, and a tie goes to the lower index.
template <bool largest, class T, class I> INLINE Pair<T, I> winner(Pair<T, I> x, Pair<T, I> y) {
    const bool x_holds = has_nan(x.first) | (largest ? is_at_most(y.first, x.first) : is_at_most(x.first, y.first));
    const bool y_holds = has_nan(y.first) | (largest ? is_at_most(x.first, y.first) : is_at_most(y.first, x.first));
    const bool x_stays = !y_holds | (x_holds & (x.second < y.second));
    return {x_stays ? x.first : y.first, x_stays ? x.second : y.second};
}

// ---- Real operators. An integer division by zero gives zero.

template <class T> INLINE T real_of(T x) { return x; }
template <class T> INLINE T imaginary_of(T) { return T(0); }
template <class T> INLINE T subtract(T x, T y) { return T(wrapping(x) - wrapping(y)); }
template <class T> INLINE T divide(T x, T y) { return x / y; }
template <class T> INLINE T sign_of(T x) { return x != x ? x : T((x > T(0)) - (x < T(0))); }
template <class T> INLINE T round_to_even(T x) { if constexpr (is_float<T>) return rint(x); else return x; }
template <class T> INLINE T round_to_zero(T x) { if constexpr (is_float<T>) return trunc(x); else return x; }

template <class T> INLINE T log_add_exp(T x, T y) {
    return maximum(x, y) + log1p(x == y ? T(1) : exp(-fabs(x - y)));  // Equal infinities have no difference.
}

template <class T> INLINE T truncated_remainder(T x, T y) {
    if constexpr (is_float<T>) return fmod(x, y);
    else return y == T(0) || (is_signed<T> && y == T(-1)) ? T(0) : T(x % y);
}

template <class T> INLINE bool rounded_up(T remainder, T y) { return remainder != T(0) && (remainder < T(0)) != (y < T(0)); }

template <class T> INLINE T floored_remainder(T x, T y) {
    const T remainder = truncated_remainder(x, y);
    if constexpr (is_float<T>) if (remainder == 0) return copysign(T(0), y);
    return rounded_up(remainder, y) ? T(remainder + y) : remainder;
}

template <class T> INLINE T floored_quotient(T x, T y) {
    const T remainder = truncated_remainder(x, y);
    if constexpr (is_float<T>) {
        if (y == 0) return x / y;
        const T quotient = (x - remainder) / y - rounded_up(remainder, y), whole = floor(quotient);
        return quotient == 0 ? copysign(T(0), x / y) : whole + (quotient - whole > T(0.5));
    } else {
        return y == T(0) ? T(0) : is_signed<T> && y == T(-1) ? negate(x) : T(x / y - rounded_up(remainder, y));
    }
}

template <class T> INLINE T by_squaring(T x, unsigned long long exponent) {
    T product = exponent & 1 ? x : T(1);
    while (exponent >>= 1) {
        x = multiply(x, x);
        if (exponent & 1) product = multiply(product, x);
    }
    return product;
}

template <class T> INLINE T raised(T x, T y) {
    if constexpr (is_float<T>) return pow(x, y);
    else return y >= T(0) ? by_squaring(x, y) : magnitude(x) == T(1) ? by_squaring(x, y & 1) : T(0);
}

template <class T> INLINE bool shifts_out(T count) { return (unsigned long long)count >= 8 * sizeof(T); }
template <class T> INLINE T shifted_left(T x, T y) { return shifts_out(y) ? T(0) : T(wrapping(x) << y); }
template <class T> INLINE T shifted_right(T x, T y) { return shifts_out(y) ? T(x < T(0) ? -1 : 0) : T(x >> y); }

template <class T> INLINE unsigned char bits_set(T x) {
    const auto size = x < T(0) ? -wrapping(x) : wrapping(x);
    if constexpr (sizeof(T) == 8) return __popcll(size);
    else return __popc(size);
}

// The saturating sum of two integers. The lowest signed value absorbs under max-plus, and the highest under min-plus.
// Each bound depends on one argument, so a matrix product computes it once for a whole row or column.
template <bool max_plus, class T> INLINE T tropical_product(T x, T y) {
    if constexpr (!is_signed<T>) {
        return add(x, minimum(y, T(~x)));
    } else {
        constexpr T highest = T(~0ull >> (65 - 8 * sizeof(T))), lowest = T(~highest);
        constexpr T infinity = max_plus ? lowest : highest;
        const T least = x == infinity ? T(0) : subtract(lowest, minimum(x, T(0)));
        const T most = x == infinity ? T(0) : subtract(highest, maximum(x, T(0)));
        const T sum = add(x, minimum(maximum(y, least), most)), bound = y == infinity ? infinity : T(~infinity);
        return max_plus ? minimum(sum, bound) : maximum(sum, bound);
    }
}

// ---- Complex operators

template <class R> INLINE R real_of(Complex<R> z) { return z.re; }
template <class R> INLINE R imaginary_of(Complex<R> z) { return z.im; }
COMPLEX subtract(Complex<R> x, Complex<R> y) { return {x.re - y.re, x.im - y.im}; }
COMPLEX round_to_even(Complex<R> z) { return {rint(z.re), rint(z.im)}; }

COMPLEX log10(Complex<R> z) {
    const Complex<R> natural = log(z);
    const R log10_of_e = 0.4342944819032518;
    return {natural.re * log10_of_e, natural.im * log10_of_e};
}

COMPLEX sign_of(Complex<R> z) {
    if (isinf(z.re) != isinf(z.im)) return isinf(z.re) ? Complex<R>(sign_of(z.re)) : Complex<R>(0, sign_of(z.im));
    const R radius = magnitude(z);
    return radius == 0 ? Complex<R>(0) : Complex<R>(z.re / radius, z.im / radius);
}

// Smith's method, which squares no part.
COMPLEX divide(Complex<R> x, Complex<R> y) {
    if (equals(y, 0)) return {x.re / R(0), x.im / R(0)};
    if (fabs(y.re) >= fabs(y.im)) {
        const R ratio = y.im / y.re, divisor = y.re + y.im * ratio;
        return {(x.re + x.im * ratio) / divisor, (x.im - x.re * ratio) / divisor};
    }
    const R ratio = y.re / y.im, divisor = y.im + y.re * ratio;
    return {(x.re * ratio + x.im) / divisor, (x.im * ratio - x.re) / divisor};
}

COMPLEX raised(Complex<R> x, Complex<R> y) {
    const R nan = __int_as_float(0x7fc00000);
    if (equals(y, 0)) return Complex<R>(1);
    if (equals(x, 0)) return y.re > 0 ? Complex<R>(0) : Complex<R>(nan, nan);
    if (y.im == 0 && fabs(y.re) < 100 && y.re == rint(y.re)) {
        const Complex<R> product = by_squaring(x, (unsigned)fabs(y.re));
        return y.re > 0 ? product : divide(Complex<R>(1), product);
    }
    return exp(multiply(y, log(x)));
}
