/* GCC's portable vectors. LANES comes from the command line. */
#include <stdint.h>

#ifdef __clang__
#error "Clang would load a second OpenMP runtime beside torch's, and their threads would fight over the cores"
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef int64_t number;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

INLINE float dot(const float *a, const float *b, number size) {
    floats sums = {0};
    number d = 0;
    for (; d + LANES <= size; d += LANES) sums += *(const floats *)(a + d) * *(const floats *)(b + d);
    four folded = *(four *)&sums;
    for (int i = 1; i < LANES / 4; i++) folded += ((four *)&sums)[i];
    float sum = (folded[0] + folded[2]) + (folded[1] + folded[3]);
    for (; d < size; d++) sum += a[d] * b[d];
    return sum;
}
