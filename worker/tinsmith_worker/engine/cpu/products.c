/* Float32 matrix products for frozen weights and their adapters.
 *
 * The right side of a product is read in panels of WIDTH columns, each `[depth][WIDTH]`. A wide panel holds floats.
 * A narrow one holds bfloat16, with columns `j` and `j + LANES` in the low and high half of word `j`.
 * Every sum runs in one fixed order, so a row's result depends on neither its batch nor the thread count.
 * Work is handed out dynamically, because the cores of a shared host do not run at one speed.
 */
#include <string.h>

#include "vectors.h"

#define WIDTH (2 * LANES)
#define TILE_ROWS 6          /* Twelve sums, two vectors of weights and two spares fill sixteen registers. */
#define BLOCK_ROWS 96        /* Rows that stay in the second-level cache while the panels go by. */
#define TURNED_ROWS 576      /* Rows that share the cost of transposing a panel. */
#define DEPTH 256            /* A panel that is built on the way stays in the first-level cache. */
#define PREFETCH_BYTES 16384
#ifdef __clang__
#define ZIP(a, b, i) __builtin_shufflevector(a, b, i, i + 4, i + 1, i + 5)
#else
#define ZIP(a, b, i) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){i, i + 4, i + 1, i + 5})
#endif

typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Panel[DEPTH][WIDTH] __attribute__((aligned(64)));

/* `y = x panel`, or `y += x panel`, of which the first `columns` are kept. */
typedef struct {
    const float *x;
    number x_stride;
    const void *panel;
    number depth;
    float *y;
    number y_stride, columns;
    int add;
} Product;

INLINE void load(const void *panel, number k, int narrow, floats *low, floats *high) {
    if (narrow) {
        words pairs = ((const words *)panel)[k];
        *low = (floats)(pairs << 16), *high = (floats)(pairs & 0xffff0000);
    } else {
        *low = ((const floats *)panel)[2 * k], *high = ((const floats *)panel)[2 * k + 1];
    }
}

INLINE void tile(Product p, int rows, int narrow) {
    floats sums[TILE_ROWS][2] = {0};
    for (number k = 0; k < p.depth; k++) {
        floats low, high;
        load(p.panel, k, narrow, &low, &high);
        __builtin_prefetch((const char *)p.panel + k * WIDTH * (narrow ? 2 : 4) + PREFETCH_BYTES, 0, 2);
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            sums[i][0] += p.x[i * p.x_stride + k] * low;
            sums[i][1] += p.x[i * p.x_stride + k] * high;
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
        floats *y = (floats *)(p.y + i * p.y_stride);
        if (p.add) y[0] += sums[i][0], y[1] += sums[i][1];
        else y[0] = sums[i][0], y[1] = sums[i][1];
    }
}

static void any_tile(Product p, int rows, int narrow) {
#define CASE(n) case n: narrow ? tile(p, n, 1) : tile(p, n, 0); break;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
}

static void edge_tile(Product p, int rows, int narrow) {
    float whole[TILE_ROWS][WIDTH];
    any_tile((Product){p.x, p.x_stride, p.panel, p.depth, whole[0], WIDTH, WIDTH, 0}, rows, narrow);
    for (int i = 0; i < rows; i++, p.y += p.y_stride)
        for (int j = 0; j < p.columns; j++) p.y[j] = p.add ? p.y[j] + whole[i][j] : whole[i][j];
}

static void multiply(Product p, int rows, int narrow) {
    /* Tiles of like height: a last one of one or two rows would wait on its own sums. */
    for (int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS; tiles; tiles--) {
        int own = rows / tiles;
        (p.columns == WIDTH ? any_tile : edge_tile)(p, own, narrow);
        p.x += own * p.x_stride, p.y += own * p.y_stride, rows -= own;
    }
}

/* `panel[k][j] = scale * matrix[j][k]`, with zeros past `columns`. */
INLINE void transpose(float (*restrict panel)[WIDTH], const float *restrict matrix, number stride, number depth,
                      number columns, float scale) {
    number done = 0;
    if (columns < WIDTH) memset(panel, 0, depth * sizeof *panel);
    else
        for (; done + 4 <= depth; done += 4)
#pragma GCC unroll 8
            for (int j = 0; j < WIDTH; j += 4) {
                const float *from = matrix + j * stride + done;
                four a = *(four *)from, b = *(four *)(from + stride);
                four c = *(four *)(from + 2 * stride), d = *(four *)(from + 3 * stride);
                four ac = ZIP(a, c, 0), bd = ZIP(b, d, 0), ac2 = ZIP(a, c, 2), bd2 = ZIP(b, d, 2);
                *(four *)&panel[done][j] = scale * ZIP(ac, bd, 0);
                *(four *)&panel[done + 1][j] = scale * ZIP(ac, bd, 2);
                *(four *)&panel[done + 2][j] = scale * ZIP(ac2, bd2, 0);
                *(four *)&panel[done + 3][j] = scale * ZIP(ac2, bd2, 2);
            }
    for (number k = done; k < depth; k++)
        for (number j = 0; j < columns; j++) panel[k][j] = scale * matrix[j * stride + k];
}

/* `y = x W'`, where `panels` hold W' and the last of them is padded. */
void forward(const float *x, float *y, number rows, const char *panels, number inputs, number outputs, number narrow,
             number threads) {
#pragma omp parallel num_threads(threads)
    for (number row = 0; row < rows; row += BLOCK_ROWS)
#pragma omp for schedule(guided) nowait
        for (number first = 0; first < outputs; first += WIDTH) {
            Product p = {x + row * inputs, inputs, panels + first * inputs * (narrow ? 2 : 4), inputs,
                         y + row * outputs + first, outputs, MIN(WIDTH, outputs - first), 0};
            multiply(p, MIN(BLOCK_ROWS, rows - row), narrow);
        }
}

/* `dx = dy W`, from the same panels. */
void backward(const float *dy, float *dx, number rows, const char *panels, number inputs, number outputs,
              number narrow, number threads) {
#pragma omp parallel num_threads(threads)
    for (number row = 0; row < rows; row += TURNED_ROWS)
        for (number start = 0; start < outputs; start += DEPTH)
#pragma omp for schedule(guided)
            for (number first = 0; first < inputs; first += WIDTH) {
                number depth = MIN(DEPTH, outputs - start), columns = MIN(WIDTH, inputs - first);
                Panel turned;
                for (number n = 0; n < depth; n += WIDTH) {
                    const char *source = panels + ((start + n) * inputs + first * WIDTH) * (narrow ? 2 : 4);
                    floats square[WIDTH][2];
                    for (int k = 0; k < WIDTH; k++) {
                        load(source, MIN(k, columns - 1), narrow, &square[k][0], &square[k][1]);
                        __builtin_prefetch(source + (WIDTH + k) * WIDTH * (narrow ? 2 : 4), 0, 2);
                    }
                    transpose(turned + n, (float *)square, WIDTH, WIDTH, WIDTH, 1);
                }
                Product p = {dy + row * outputs + start, outputs, turned, depth,
                             dx + row * inputs + first, inputs, columns, start > 0};
                multiply(p, MIN(TURNED_ROWS, rows - row), 0);
            }
}

/* At most BLOCK_ROWS rows with one adapter. Its rank is zero if it has no matrices for this layer. */
typedef struct {
    number start, rows, rank;
    const float *a, *b;
    double scale;
} Share;

/* `low = x A'` and `y += scale * low B'` on each share's rows. A row of `low` has room for the largest rank. */
void adapt(const float *x, float *low, float *y, const Share *shares, number count, number inputs, number max_rank,
           number outputs, number threads) {
#pragma omp parallel num_threads(threads)
    {
        Panel panel;
#pragma omp for schedule(dynamic) collapse(2)
        for (number i = 0; i < count; i++)
            for (number first = 0; first < max_rank; first += WIDTH)
                for (number k = 0; k < inputs && first < shares[i].rank; k += DEPTH) {
                    Share s = shares[i];
                    Product p = {x + s.start * inputs + k, inputs, panel, MIN(DEPTH, inputs - k),
                                 low + s.start * max_rank + first, max_rank, MIN(WIDTH, s.rank - first), k > 0};
                    transpose(panel, s.a + first * inputs + k, inputs, p.depth, p.columns, 1);
                    multiply(p, s.rows, 0);
                }
#pragma omp for schedule(guided) collapse(2) nowait
        for (number i = 0; i < count; i++)
            for (number first = 0; first < outputs; first += WIDTH)
                for (number k = 0; k < shares[i].rank; k += DEPTH) {
                    Share s = shares[i];
                    Product p = {low + s.start * max_rank + k, max_rank, panel, MIN(DEPTH, s.rank - k),
                                 y + s.start * outputs + first, outputs, MIN(WIDTH, outputs - first), 1};
                    transpose(panel, s.b + first * s.rank + k, s.rank, p.depth, p.columns, s.scale);
                    multiply(p, s.rows, 0);
                }
    }
}
