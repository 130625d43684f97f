/* Products of ordinary tensors. A BLAS would choose the order of its sums by the number of rows and threads. */
#include "tiles.h"

#define PARALLEL_FROM 65536 /* Multiplications. */
#define BLOCK_ROWS 384      /* Rows that share the cost of filling a panel. */

/* Entry `[i][j]` of matrix `b` is `at[b * stride + i * down + j * across]`. */
typedef struct {
    const float *at;
    number stride, down, across;
} Batch;

INLINE Matrix corner(Batch m, number b, number i, number j) {
    return (Matrix){m.at + b * m.stride + i * m.down + j * m.across, m.down, m.across};
}

/* `y[b] = left[b] right[b]`. One of the last two strides of `right` is 1. */
void batched_product(const Batch *sides, float *y, number count, number rows, number depth, number columns,
                     number threads) {
#pragma omp parallel for num_threads(threads) schedule(guided) collapse(3) if (count * rows * depth * columns >= PARALLEL_FROM)
    for (number b = 0; b < count; b++)
        for (number i = 0; i < rows; i += BLOCK_ROWS)
            for (number j = 0; j < columns; j += WIDTH)
                product(y + (b * rows + i) * columns + j, columns, 0, 1, corner(sides[0], b, i, 0),
                        corner(sides[1], b, 0, j), MIN(BLOCK_ROWS, rows - i), depth, MIN(WIDTH, columns - j));
}
