/* Activations of the form `x * sigmoid(linear * x + cubic * x^3)`, which are SiLU and the usual GELUs.
 *
 * All work is done on whole vectors by one copy of the code, so an element's result does not depend on where it lies.
 */
#include <string.h>

#include "vectors.h"

#define PARALLEL_FROM 16384
#define AT(address) (*(floats *)(address))

typedef struct {
    float linear, cubic;
} Curve;

/* `y = activation(x) * up`. With `dy`, `y` and `dup` get the gradients of `x` and `up`. A null `up` stands for ones. */
typedef struct {
    const float *x, *up, *dy;
    float *y, *dup;
} Row;

/* Never inlined, since the compiler may fuse the arithmetic of each copy differently. */
static __attribute__((noipa)) void whole_vectors(Curve c, Row r, number count) {
    for (number d = 0; d < count; d += LANES) {
        floats x = AT(r.x + d), up = r.up ? AT(r.up + d) : everywhere(1), bend = c.cubic * x * x;
        floats inner = x * (c.linear + bend), small = decays((floats)((words)inner | 0x80000000));
        floats large = 1 / (1 + small), open = choose(inner < 0, small * large, large);
        if (!r.dy) {
            AT(r.y + d) = x * open * up;
            continue;
        }
        floats dy = AT(r.dy + d), slope = open + x * (small * large * large) * (c.linear + 3 * bend);
        AT(r.y + d) = dy * up * slope;
        if (r.up) AT(r.dup + d) = dy * (x * open);
    }
}

static void last_elements(Curve c, Row r, number first, number count) {
    float x[LANES] = {0}, up[LANES] = {0}, dy[LANES] = {0}, y[LANES], dup[LANES];
    number bytes = count * sizeof(float);
    Row padded = {memcpy(x, r.x + first, bytes), r.up ? memcpy(up, r.up + first, bytes) : 0,
                  r.dy ? memcpy(dy, r.dy + first, bytes) : 0, y, dup};
    whole_vectors(c, padded, LANES);
    memcpy(r.y + first, y, bytes);
    if (r.dup) memcpy(r.dup + first, dup, bytes);
}

/* Rows of `x` and `up` are `stride` apart, since they may be the halves of one tensor. */
void activate(const Curve *curve, const float *x, const float *up, const float *dy, float *y, float *dup, number rows,
              number width, number stride, number threads) {
    number rest = width % LANES;
#pragma omp parallel for num_threads(threads) schedule(guided) if (rows * width >= PARALLEL_FROM)
    for (number i = 0; i < rows; i++) {
        Row r = {x + i * stride, up ? up + i * stride : 0, dy ? dy + i * width : 0, y + i * width,
                 dup ? dup + i * width : 0};
        whole_vectors(*curve, r, width - rest);
        if (rest) last_elements(*curve, r, width - rest, rest);
    }
}
