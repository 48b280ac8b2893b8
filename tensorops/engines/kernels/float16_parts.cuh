// A row of floats as float16 parts: x = scale * (high + low * LOW_UNIT), to within 2^-23 of x.
//
// The scale is a power of two that brings the row's largest element to between 2^14 and 2^15.

constexpr float LOW_UNIT = 0x1p-11f;  // Low parts are enlarged, so that they underflow no sooner than high ones.

// The sizes of a row's elements.
struct Range {
    float largest = 0, total = 0;
    unsigned least = ~0u;  // Twice the bits of the least element, less one. That drops the sign and puts zero last.

    INLINE void include(float x) {
        largest = maximum(largest, fabsf(x));
        total += fabsf(x);
        least = min(least, 2 * __float_as_uint(x) - 1);
    }

    template <int lanes> INLINE void join_lanes() {
        #pragma unroll
        for (int distance = 1; distance < lanes; distance *= 2) {
            largest = maximum(largest, __shfl_xor_sync(~0u, largest, distance));
            total += __shfl_xor_sync(~0u, total, distance);
            least = min(least, __shfl_xor_sync(~0u, least, distance));
        }
    }

    INLINE unsigned exponent() const { return __float_as_uint(largest) >> 23; }

    // Whether the row is finite, and a sum of products of parts times its scale neither overflows nor underflows.
    INLINE bool is_scalable() const { return largest == 0 || exponent() - (127 - 80) <= 160; }

    // Whether no element is below 2^-27 of the largest. The parts of a smaller one are off by up to 2^-36.
    INLINE bool is_narrow() const { return least >= ((exponent() - 27) << 24) - 1; }

    // Whether a few elements outweigh the rest. A sum may then be little more than one term, on which SGEMM hardly errs.
    INLINE bool is_peaked() const { return total < 4 * largest; }

    // Whether even TF32 parts would fail.
    INLINE bool is_extreme() const { return !(largest < 3e38f) || least < (127 - 112) << 24; }

    INLINE float scale() const { return largest == 0 ? 0 : __uint_as_float((exponent() - 14) << 23); }
    INLINE float inverse_scale() const { return largest == 0 ? 0 : __uint_as_float((254 + 14 - exponent()) << 23); }
};

INLINE unsigned two_halves(float first, float second) {
    unsigned both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
    return both;
}

// Two parts hold 23 of a float's 24 digits. The last is rounded up in one operand and down in the other, so that the two
// errors never add. That leaves room within the promised error for the tensor cores' own.
INLINE float without_last_digit(float x, bool rounds_up) { return __uint_as_float((__float_as_uint(x) + rounds_up) & ~1u); }

INLINE void split_pair(float first, float second, float inverse_scale, bool rounds_up, unsigned& high, unsigned& low) {
    first = without_last_digit(first, rounds_up) * inverse_scale, second = without_last_digit(second, rounds_up) * inverse_scale;
    high = two_halves(first, second);
    const Half parts[2] = {{(unsigned short)high}, {(unsigned short)(high >> 16)}};
    low = two_halves((first - widen(parts[0])) / LOW_UNIT, (second - widen(parts[1])) / LOW_UNIT);
}
