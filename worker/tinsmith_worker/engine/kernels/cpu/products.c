/* The products of a linear layer, or of a stack of experts, with its frozen weight and its adapters.
 *
 * Work is handed out dynamically, because the cores of a shared host do not run at one speed.
 */
#include "products.h"

#define BLOCK_ROWS 96   /* Rows that stay in the second-level cache while the panels go by. */
#define TURNED_ROWS 576 /* Rows that share the cost of transposing a panel. */
#define DOT_ROWS 18     /* Rows of `low` that make one piece of work. */
#define STRIP 96        /* Columns that make one piece of work. */
#define PREFETCH_BYTES 16384

INLINE const char *weights_from(Weight w, number place) { return w.panels + place * (w.narrow ? 2 : 4); }

/* Of the panels after the one that begins with output `first`. */
INLINE number bytes_after(Weight w, number first) {
    return (w.outputs - 1 - first) / WIDTH * WIDTH * w.inputs * (w.narrow ? 2 : 4);
}

/* WIDTH columns of `y = x W'`. */
INLINE void forward_block(Weight w, const float *x, float *y, number rows, number first) {
    Product p = {ROWS(x, w.inputs), weights_from(w, first * w.inputs), w.inputs, y + first, w.outputs,
                 MIN(WIDTH, w.outputs - first), 0, MIN(PREFETCH_BYTES, bytes_after(w, first))};
    multiply(&p, rows, w.narrow);
}

/* `turned[n][k] = W[start + n][first + k]` for WIDTH of each. Inputs past the last repeat it. */
INLINE void turn_weights(float (*turned)[WIDTH], Weight w, number start, number first) {
    const float *panel = (const float *)weights_from(w, start * w.inputs);
    int size = w.narrow ? LANES : WIDTH;
    for (int k = 0; k < WIDTH; k += 4)
        for (int n = 0; n < size; n += 4) {
            four square[4];
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) square[i] = *(four *)(panel + MIN(first + k + i, w.inputs - 1) * size + n);
            transpose(square);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                typedef uint32_t pairs __attribute__((vector_size(16)));
                *(four *)&turned[n + i][k] = w.narrow ? (four)((pairs)square[i] << 16) : square[i];
                if (w.narrow) *(four *)&turned[n + i + LANES][k] = (four)((pairs)square[i] & 0xffff0000);
            }
        }
}

/* Up to STRIP columns of `dx = dy W`, or of `dx += dy W`. */
static void backward_strip(Weight w, const float *dy, float *dx, number rows, number first, number end, int add) {
    Panel turned[STRIP / WIDTH];
    number bytes = (end - first) * WIDTH * (w.narrow ? 2 : 4);
    for (number start = 0; start < w.outputs; start += DEPTH) {
        number depth = MIN(DEPTH, w.outputs - start), next = start + DEPTH;
        for (number n = 0; n < depth; n += WIDTH)
            for (number j = first; j < end; j += WIDTH) turn_weights(turned[(j - first) / WIDTH] + n, w, start + n, j);
        for (number block = 0; block < rows; block += BLOCK_ROWS)
            for (number j = first; j < end; j += WIDTH)
                for (number row = block; row < MIN(rows, block + BLOCK_ROWS); row += BLOCK_ROWS / 4, next += WIDTH) {
                    /* The next weights are fetched a little at a time, so that the arithmetic never waits for them. */
                    for (number at = 0; next < MIN(start + 2 * DEPTH, w.outputs) && at < bytes; at += 64)
                        __builtin_prefetch(weights_from(w, next * w.inputs + first * WIDTH) + at, 0, 2);
                    multiply(&(Product){ROWS(dy + row * w.outputs + start, w.outputs), turned[(j - first) / WIDTH],
                                        depth, dx + row * w.inputs + j, w.inputs, MIN(WIDTH, end - j), add || start},
                             MIN(BLOCK_ROWS / 4, rows - row), 0);
                }
    }
}

/* WIDTH columns of `y += scale * low B'`, for the share's rows within `start:end`. */
INLINE void add_share(Share s, const float *low, number max_rank, float *y, number outputs, number start, number end,
                      number first) {
    start = MAX(start, s.start), end = MIN(end, s.start + s.rows);
    if (start < end)
        product(y + start * outputs + first, outputs, 1, s.scale, ROWS(low + start * max_rank, max_rank),
                TURNED(s.b + first * s.rank, s.rank), end - start, s.rank, MIN(WIDTH, outputs - first));
}

void forward(const Weight *weight, const float *x, float *y, number rows, number threads, const Share *shares,
             number count, float *low, number max_rank) {
    const Weight w = *weight;
    number blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(guided) collapse(2)
        for (number i = 0; i < count; i++)
            for (number row = 0; row < MIN(rows, BLOCK_ROWS); row += DOT_ROWS) {
                Share s = shares[i];
                dots(low + (s.start + row) * max_rank, max_rank, x + (s.start + row) * w.inputs, s.a,
                     MIN(DOT_ROWS, s.rows - row), w.inputs, s.rank);
            }
#pragma omp for schedule(guided) collapse(2) nowait
        for (number block = 0; block < blocks; block++)
            for (number first = 0; first < w.outputs; first += WIDTH) {
                number start = rows * block / blocks, end = rows * (block + 1) / blocks;
                for (const Share *s = shares; s < shares + count; s++)
                    if (s->start < end && start < s->start + s->rows)
                        for (number at = first * s->rank; at < MIN(first + WIDTH, w.outputs) * s->rank; at += 16)
                            __builtin_prefetch(s->b + at, 0, 2);
                forward_block(w, x + start * w.inputs, y + start * w.outputs, end - start, first);
                for (number i = 0; i < count; i++) add_share(shares[i], low, max_rank, y, w.outputs, start, end, first);
            }
    }
}

void backward(const Weight *weight, const float *dy, float *dx, number rows, number threads, number add) {
    const Weight w = *weight;
    number blocks = (rows + TURNED_ROWS - 1) / TURNED_ROWS, panels = (w.inputs + WIDTH - 1) / WIDTH;
    /* Strips of like width, and a whole number of them for each thread. */
    number strips = MIN(panels, ((w.inputs + STRIP - 1) / STRIP + threads - 1) / threads * threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(2)
    for (number strip = 0; strip < strips; strip++)
        for (number block = 0; block < blocks; block++) {
            number start = rows * block / blocks, end = rows * (block + 1) / blocks;
            backward_strip(w, dy + start * w.outputs, dx + start * w.inputs, end - start,
                           panels * strip / strips * WIDTH, MIN(panels * (strip + 1) / strips * WIDTH, w.inputs), add);
        }
}

void adapters_backward(const float *x, const float *low, const float *dy, float *dx, float *dlow, const Share *shares,
                       number count, number inputs, number max_rank, number outputs, number threads) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic) nowait
        for (number i = 0; i < count; i++) {
            Share s = shares[i];
            product(dlow + s.start * max_rank, max_rank, 0, s.scale, ROWS(dy + s.start * outputs, outputs),
                    ROWS(s.b, s.rank), s.rows, outputs, s.rank);
        }
        /* Shares may have one gradient, so a thread takes a strip of it through all of them. */
#pragma omp for schedule(dynamic)
        for (number first = 0; first < outputs; first += STRIP)
            for (const Share *s = shares; s < shares + count; s++)
                if (s->db)
                    product(s->db + first * s->rank, s->rank, 1, s->scale,
                            TURNED(dy + s->start * outputs + first, outputs), ROWS(low + s->start * max_rank, max_rank),
                            MIN(STRIP, outputs - first), s->rows, s->rank);
#pragma omp for schedule(dynamic) nowait
        for (number first = 0; first < inputs; first += STRIP)
            for (const Share *s = shares; s < shares + count; s++) {
                number columns = MIN(STRIP, inputs - first), corner = s->start * inputs + first;
                const float *own = dlow + s->start * max_rank;
                if (s->da && s->rank)
                    product(s->da + first, inputs, 1, 1, TURNED(own, max_rank), ROWS(x + corner, inputs), s->rank,
                            s->rows, columns);
                if (dx)
                    product(dx + corner, inputs, 1, 1, ROWS(own, max_rank), ROWS(s->a + first, inputs), s->rows,
                            s->rank, columns);
            }
    }
}

/* Rows `starts[g] : ends[g]` belong to matrix `g`. One thread owns each entry of a result. */
typedef struct {
    const number *starts, *ends;
    number count, threads;
} Groups;

/* A decode step leaves most experts without a row, and handing out their empty work would take longer than the rest. */
static number list_used(Groups groups, number *used) {
    number count = 0;
    for (number g = 0; g < groups.count; g++)
        if (groups.starts[g] < groups.ends[g]) used[count++] = g;
    return count;
}

/* `y = x W'`, or `y = x W` if `back`. `stack` has all experts' panels, and each expert's last one is padded. */
void stack_product(const Groups *groups, const Weight *stack, number outputs, const float *x, float *y, number back) {
    number used[groups->count], count = list_used(*groups, used), inputs = stack->inputs;
    number depth = back ? outputs : inputs, columns = back ? inputs : outputs, strip = back ? STRIP : 2 * STRIP;
#pragma omp parallel for num_threads(groups->threads) schedule(dynamic) collapse(2)
    for (number i = 0; i < count; i++)
        for (number from = 0; from < columns; from += strip) {
            number g = used[i], end = groups->ends[g], to = MIN(from + strip, columns);
            Weight w = {weights_from(*stack, g * (stack->outputs / groups->count) * inputs), inputs, outputs,
                        stack->narrow};
            for (number row = groups->starts[g], rows; row < end; row += rows) {
                rows = MIN(back ? TURNED_ROWS : BLOCK_ROWS, end - row);
                if (back) backward_strip(w, x + row * depth, y + row * columns, rows, from, to, 0);
                else
                    for (number first = from; first < to; first += WIDTH)
                        forward_block(w, x + row * depth, y + row * columns, rows, first);
            }
        }
}

/* `[count][depth][columns]` floats, of which one of the last two strides is 1. */
typedef struct {
    float *at;
    number depth, columns, stride, down, across;
    double scale;
} Matrices;

/* `y = scale * x M`, or `y += ...`. */
void grouped_product(const Groups *groups, const Matrices *matrices, const float *x, float *y, number add) {
    const Matrices m = *matrices;
    number used[groups->count], count = list_used(*groups, used);
#pragma omp parallel for num_threads(groups->threads) schedule(dynamic) collapse(2)
    for (number i = 0; i < count; i++)
        for (number first = 0; first < m.columns; first += 4 * STRIP) {
            number g = used[i], end = groups->ends[g];
            Matrix own = {m.at + g * m.stride + first * m.across, m.down, m.across};
            for (number row = groups->starts[g]; row < end; row += BLOCK_ROWS)
                product(y + row * m.columns + first, m.columns, add, m.scale, ROWS(x + row * m.depth, m.depth), own,
                        MIN(BLOCK_ROWS, end - row), m.depth, MIN(4 * STRIP, m.columns - first));
        }
}

/* `M += scale * left' right`, where `across` is 1. */
void grouped_outer(const Groups *groups, const Matrices *matrices, const float *left, const float *right) {
    const Matrices m = *matrices;
    number used[groups->count], count = list_used(*groups, used);
#pragma omp parallel for num_threads(groups->threads) schedule(dynamic)
    for (number i = 0; i < count; i++)
        for (number g = used[i], row = groups->starts[g]; row < groups->ends[g]; row += BLOCK_ROWS)
            product(m.at + g * m.stride, m.down, 1, m.scale, TURNED(left + row * m.depth, m.depth),
                    ROWS(right + row * m.columns, m.columns), m.depth, MIN(BLOCK_ROWS, groups->ends[g] - row),
                    m.columns);
}
