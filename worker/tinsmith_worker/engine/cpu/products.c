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
#define ZIP(a, b, i) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){i, i + 4, i + 1, i + 5})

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

/* `[outputs][inputs]`, held as the panels of its transpose. The last panel is padded. */
typedef struct {
    const char *panels;
    number inputs, outputs, narrow;
} Weight;

/* At most BLOCK_ROWS rows with one adapter. Its rank is zero if it has no matrices for this layer. */
typedef struct {
    number start, rows, rank;
    const float *a, *b;
    double scale;
} Share;

INLINE const char *weights_from(Weight w, number place) { return w.panels + place * (w.narrow ? 2 : 4); }

/* `low = x A'` for the share's rows, and WIDTH ranks from `first`. */
static void shrink(Share s, number first, const float *x, number inputs, float *low, number max_rank) {
    Panel panel;
    for (number k = 0; k < inputs && first < s.rank; k += DEPTH) {
        Product p = {x + s.start * inputs + k, inputs, panel, MIN(DEPTH, inputs - k),
                     low + s.start * max_rank + first, max_rank, MIN(WIDTH, s.rank - first), k > 0};
        transpose(panel, s.a + first * inputs + k, inputs, p.depth, p.columns, 1);
        multiply(p, s.rows, 0);
    }
}

/* `y += scale * low B'` for the share's rows, and WIDTH outputs from `first`. */
static void expand(Share s, number first, const float *low, number max_rank, float *y, number outputs) {
    Panel panel;
    for (number k = 0; k < s.rank; k += DEPTH) {
        Product p = {low + s.start * max_rank + k, max_rank, panel, MIN(DEPTH, s.rank - k),
                     y + s.start * outputs + first, outputs, MIN(WIDTH, outputs - first), 1};
        transpose(panel, s.b + first * s.rank + k, s.rank, p.depth, p.columns, s.scale);
        multiply(p, s.rows, 0);
    }
}

/* `y = x W'`, plus what the shares add. A row of `low` has room for the largest rank. */
void forward(const Weight *weight, const float *x, float *y, number rows, number threads, const Share *shares,
             number count, float *low, number max_rank) {
    const Weight w = *weight;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic) collapse(2) nowait
        for (number i = 0; i < count; i++)
            for (number first = 0; first < max_rank; first += WIDTH) shrink(shares[i], first, x, w.inputs, low, max_rank);
#pragma omp for schedule(guided) collapse(2)
        for (number row = 0; row < rows; row += BLOCK_ROWS)
            for (number first = 0; first < w.outputs; first += WIDTH) {
                Product p = {x + row * w.inputs, w.inputs, weights_from(w, first * w.inputs), w.inputs,
                             y + row * w.outputs + first, w.outputs, MIN(WIDTH, w.outputs - first), 0};
                multiply(p, MIN(BLOCK_ROWS, rows - row), w.narrow);
            }
#pragma omp for schedule(guided, 8) collapse(2) nowait
        for (number i = 0; i < count; i++)
            for (number first = 0; first < w.outputs; first += WIDTH) expand(shares[i], first, low, max_rank, y, w.outputs);
    }
}

/* `dx = dy W`, from the same panels. */
void backward(const Weight *weight, const float *dy, float *dx, number rows, number threads) {
    const Weight w = *weight;
#pragma omp parallel num_threads(threads)
    for (number row = 0; row < rows; row += TURNED_ROWS)
        for (number start = 0; start < w.outputs; start += DEPTH)
#pragma omp for schedule(guided)
            for (number first = 0; first < w.inputs; first += WIDTH) {
                number depth = MIN(DEPTH, w.outputs - start), columns = MIN(WIDTH, w.inputs - first);
                Panel turned;
                for (number n = 0; n < depth; n += WIDTH) {
                    number place = (start + n) * w.inputs + first * WIDTH;
                    floats square[WIDTH][2];
                    for (int k = 0; k < WIDTH; k++) {
                        load(weights_from(w, place), MIN(k, columns - 1), w.narrow, &square[k][0], &square[k][1]);
                        __builtin_prefetch(weights_from(w, place + (WIDTH + k) * WIDTH), 0, 2);
                    }
                    transpose(turned + n, (float *)square, WIDTH, WIDTH, WIDTH, 1);
                }
                Product p = {dy + row * w.outputs + start, w.outputs, turned, depth,
                             dx + row * w.inputs + first, w.inputs, columns, start > 0};
                multiply(p, MIN(TURNED_ROWS, rows - row), 0);
            }
}
