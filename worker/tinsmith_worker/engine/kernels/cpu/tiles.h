/* Float32 matrix products on one thread.
 *
 * The right side of a product is read in panels of WIDTH columns, each `[depth][WIDTH]`. A wide panel holds floats.
 * A narrow one holds bfloat16, with columns `j` and `j + LANES` in the low and high half of word `j`.
 * Every sum runs in one fixed order, so a row's result depends on neither its batch nor the thread count.
 */
#include "vectors.h"

#define WIDTH (2 * LANES)
#define DEPTH 256 /* A panel that is built on the way stays in the first-level cache. */

typedef float Panel[DEPTH][WIDTH] ALIGNED;

/* Entry `[i][j]` is `at[i * down + j * across]`. */
typedef struct {
    const float *at;
    number down, across;
} Matrix;

#define ROWS(at, stride) ((Matrix){at, stride, 1})
#define TURNED(at, stride) ((Matrix){at, 1, stride})

/* `y = x panel`, or `y += x panel`, of which the first `columns` are kept. */
typedef struct {
    Matrix x;
    const void *panel;
    number depth;
    float *y;
    number y_stride, columns;
    int add;
    /* How many bytes ahead to prefetch, if any. They must exist: an unmapped page costs a page walk every time. */
    number ahead;
} Product;

INLINE void load(const void *panel, number k, int narrow, floats *low, floats *high) {
    if (narrow) {
        words pairs = ((const words *)panel)[k];
        *low = (floats)(pairs << 16), *high = (floats)(pairs & 0xffff0000);
    } else {
        *low = ((const floats *)panel)[2 * k], *high = ((const floats *)panel)[2 * k + 1];
    }
}

void multiply(const Product *p, number rows, int narrow);

/* `panel = scale * matrix`, with zeros past `columns`. One of the matrix's strides is 1. */
void fill(float (*restrict panel)[WIDTH], Matrix matrix, number depth, number columns, float scale);

/* `y = scale * left right`, or `y += ...`, for `left` of `[rows][depth]` and `right` of `[depth][columns]`. */
void product(float *y, number y_stride, int add, float scale, Matrix left, Matrix right, number rows, number depth,
             number columns);

/* `y[i][j]` becomes the dot product of row `i` of `left` and row `j` of `right`. It transposes nothing, so it suits
 * a `right` of few rows that is read only once. */
void dots(float *y, number y_stride, const float *left, const float *right, number rows, number depth, number columns);
