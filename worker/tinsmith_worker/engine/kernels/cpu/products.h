/* What `products.c` offers to other kernels. */
#include "tiles.h"

/* `[outputs][inputs]`, held as the panels of its transpose. The last panel is padded. */
typedef struct {
    const char *panels;
    number inputs, outputs, narrow;
} Weight;

/* At most BLOCK_ROWS rows with one adapter. Its rank is zero if it has no matrices for this layer. */
typedef struct {
    number start, rows, rank;
    const float *a, *b;
    float *da, *db; /* Null where no gradient is wanted. */
    double scale;
} Share;

/* `y = x W' + scale * low B'` and `low = x A'`. A row of `low` has room for the largest rank. */
void forward(const Weight *weight, const float *x, float *y, number rows, number threads, const Share *shares,
             number count, float *low, number max_rank);

/* `dx = dy W`, or `dx += dy W`, from the same panels. */
void backward(const Weight *weight, const float *dy, float *dx, number rows, number threads, number add);

/* Adds the adapters' part to `dx`, unless that is null, and to their own gradients. `dlow` is scratch. */
void adapters_backward(const float *x, const float *low, const float *dy, float *dx, float *dlow, const Share *shares,
                       number count, number inputs, number max_rank, number outputs, number threads);
