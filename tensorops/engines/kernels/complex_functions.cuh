// Elementary functions of a complex argument, in forms that avoid cancellation.
// Branch cuts follow the sign of a zero part, as in C99.

COMPLEX times_i(Complex<R> z) { return {-z.im, z.re}; }
COMPLEX over_i(Complex<R> z) { return {z.im, -z.re}; }

// x * y, where an exact zero x outweighs an infinite y.
template <class R> INLINE R absorbing(R x, R y) { return x == 0 && isinf(y) ? x * copysign(R(1), y) : x * y; }

COMPLEX reciprocal(Complex<R> z) {
    if (fabs(z.im) <= fabs(z.re)) {
        const R ratio = z.im / z.re, divisor = z.re + z.im * ratio;
        return {1 / divisor, -ratio / divisor};
    }
    const R ratio = z.re / z.im, divisor = z.re * ratio + z.im;
    return {ratio / divisor, -1 / divisor};
}

COMPLEX sqrt(Complex<R> z) {
    if (isinf(z.im) || (z.re == 0 && z.im == 0)) return {fabs(z.im), z.im};
    const R larger = sqrt(fabs(z.re) / 2 + hypot(z.re / 2, z.im / 2)), smaller = fabs(z.im) / (2 * larger);
    return z.re >= 0 ? Complex<R>(larger, copysign(smaller, z.im)) : Complex<R>(smaller, copysign(larger, z.im));
}

COMPLEX exp(Complex<R> z) { return {exp(z.re) * cos(z.im), absorbing(sin(z.im), exp(z.re))}; }

COMPLEX log(Complex<R> z) {
    const R larger = fmax(fabs(z.re), fabs(z.im)), smaller = fmin(fabs(z.re), fabs(z.im)), radius = magnitude(z);
    const bool near_one = radius > R(0.7) && radius < R(1.4);
    return {near_one ? log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2 : log(radius), atan2(z.im, z.re)};
}

COMPLEX sinh(Complex<R> z) { return {sinh(z.re) * cos(z.im), absorbing(sin(z.im), cosh(z.re))}; }
COMPLEX cosh(Complex<R> z) { return {cosh(z.re) * cos(z.im), absorbing(sin(z.im), sinh(z.re))}; }

COMPLEX tanh(Complex<R> z) {
    if (fabs(z.re) > 20) return {copysign(R(1), z.re), 4 * sin(z.im) * cos(z.im) * exp(-2 * fabs(z.re))};
    const R t = tan(z.im), secant2 = 1 + t * t, s = sinh(z.re), divisor = 1 + secant2 * s * s;
    return {secant2 * cosh(z.re) * s / divisor, t / divisor};
}

COMPLEX asin(Complex<R> z) {
    const Complex<R> below = sqrt(Complex<R>(1 - z.re, -z.im)), above = sqrt(Complex<R>(1 + z.re, z.im));
    return {atan2(z.re, below.re * above.re - below.im * above.im), asinh(below.re * above.im - below.im * above.re)};
}

COMPLEX acos(Complex<R> z) {
    const Complex<R> below = sqrt(Complex<R>(1 - z.re, -z.im)), above = sqrt(Complex<R>(1 + z.re, z.im));
    return {2 * atan2(below.re, above.re), asinh(above.re * below.im - above.im * below.re)};
}

COMPLEX acosh(Complex<R> z) {
    const Complex<R> below = sqrt(Complex<R>(z.re - 1, z.im)), above = sqrt(Complex<R>(z.re + 1, z.im));
    return {asinh(below.re * above.re + below.im * above.im), 2 * atan2(below.im, above.re)};
}

COMPLEX atanh(Complex<R> z) {
    const R x = fabs(z.re), distance = hypot(1 - x, z.im);
    const R angle = atan2(2 * z.im, (1 - x) * (1 + x) - z.im * z.im);
    return {copysign(log1p(4 * (x / distance) / distance) / 4, z.re), angle / 2};
}

COMPLEX sin(Complex<R> z) { return over_i(sinh(times_i(z))); }
COMPLEX cos(Complex<R> z) { return cosh(times_i(z)); }
COMPLEX tan(Complex<R> z) { return over_i(tanh(times_i(z))); }
COMPLEX asinh(Complex<R> z) { return times_i(asin(over_i(z))); }
COMPLEX atan(Complex<R> z) { return over_i(atanh(times_i(z))); }
