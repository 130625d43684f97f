/* GCC's portable vectors. LANES comes from the command line. */
#include <stdint.h>

#ifdef __clang__
#error "Clang would load a second OpenMP runtime beside torch's, and their threads would fight over the cores"
#endif

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t number;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

INLINE four fold(floats x) {
    union { floats whole; four parts[LANES / 4]; } own = {x};
#pragma GCC unroll 4
    for (int i = 1; i < LANES / 4; i++) own.parts[0] += own.parts[i];
    return own.parts[0];
}

INLINE float dot(const float *a, const float *b, number size) {
    floats sums = {0};
    number d = 0;
    for (; d + LANES <= size; d += LANES) sums += *(const floats *)(a + d) * *(const floats *)(b + d);
    four folded = fold(sums);
    float sum = (folded[0] + folded[2]) + (folded[1] + folded[3]);
    for (; d < size; d++) sum += a[d] * b[d];
    return sum;
}

INLINE void transpose(four rows[4]) {
#define ZIP(a, b, i) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){i, i + 4, i + 1, i + 5})
    four ac = ZIP(rows[0], rows[2], 0), bd = ZIP(rows[1], rows[3], 0);
    four ac2 = ZIP(rows[0], rows[2], 2), bd2 = ZIP(rows[1], rows[3], 2);
    rows[0] = ZIP(ac, bd, 0), rows[1] = ZIP(ac, bd, 2), rows[2] = ZIP(ac2, bd2, 0), rows[3] = ZIP(ac2, bd2, 2);
}

/* Transposes four rows of four floats, and scales them. */
INLINE void turn_four(float *to, number stride, const float *a, const float *b, const float *c, const float *d,
                      float scale) {
    four rows[4] = {*(four *)a, *(four *)b, *(four *)c, *(four *)d};
    transpose(rows);
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) *(four *)(to + i * stride) = scale * rows[i];
}

/* `exp(x)` for `x <= 0`, in a form that a loop can vectorise: a power of two times a short series. */
INLINE float decay(float x) {
    union { float value; uint32_t bits; } rounded = {(x < -87 ? -87 : x) * 1.44269504f + 12582912}, power;
    float n = rounded.value - 12582912, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    power.bits = (rounded.bits + 127) << 23;
    return x < -87 ? 0 : series * power.value;
}

/* The functions below give a lane the same instructions wherever it lies, which a loop that GCC vectorises does not. */

INLINE floats choose(integers mask, floats yes, floats no) {
    return (floats)((mask & (integers)yes) | (~mask & (integers)no));
}

INLINE floats everywhere(float x) { return x - (floats){0}; }

/* As `decay`. */
INLINE floats decays(floats x) {
    floats rounded = x * 1.44269504f + 12582912, n = rounded - 12582912, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    floats series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
    return (floats)(~(x < -87) & (integers)(series * (floats)(((words)rounded + 127) << 23)));
}

/* Near zero, the quotient would cancel most of its digits. */
INLINE floats tanhs(floats x) {
    words sign = (words)x & 0x80000000;
    floats size = (floats)((words)x ^ sign), e = decays(-2 * size), square = x * x;
    floats tail = -1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835)));
    return (floats)((words)choose(size < 0.3f, size + size * square * tail, (1 - e) / (1 + e)) | sign);
}
