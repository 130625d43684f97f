/* The products of a linear layer, or of a stack of experts, with its frozen weight and its adapters.
 *
 * Work is handed out dynamically, because the cores of a shared host do not run at one speed.
 */
#include "tiles.h"

#define BLOCK_ROWS 96   /* Rows that stay in the second-level cache while the panels go by. */
#define TURNED_ROWS 576 /* Rows that share the cost of transposing a panel. */
#define STRIP 96        /* An adapter's inputs or outputs that make one piece of work. */
#define PREFETCH_BYTES 16384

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

INLINE const char *weights_from(Weight w, number place) { return w.panels + place * (w.narrow ? 2 : 4); }

/* Of the panels after the one that begins with output `first`. */
INLINE number bytes_after(Weight w, number first) {
    return (w.outputs - 1 - first) / WIDTH * WIDTH * w.inputs * (w.narrow ? 2 : 4);
}

/* WIDTH columns of `y = x W'`. */
INLINE void forward_block(Weight w, const float *x, float *y, number rows, number first) {
    Product p = {ROWS(x, w.inputs), weights_from(w, first * w.inputs), w.inputs, y + first, w.outputs,
                 MIN(WIDTH, w.outputs - first), 0, MIN(PREFETCH_BYTES, bytes_after(w, first))};
    multiply(p, rows, w.narrow);
}

/* What DEPTH outputs from `start` on add to WIDTH columns of `dx = dy W`. */
INLINE void backward_block(Weight w, const float *dy, float *dx, number rows, number start, number first) {
    number depth = MIN(DEPTH, w.outputs - start), columns = MIN(WIDTH, w.inputs - first);
    Panel turned;
    for (number n = 0; n < depth; n += WIDTH) {
        number place = (start + n) * w.inputs + first * WIDTH;
        floats square[WIDTH][2];
        for (int k = 0; k < WIDTH; k++) {
            load(weights_from(w, place), MIN(k, columns - 1), w.narrow, &square[k][0], &square[k][1]);
            if (first + WIDTH + k < w.inputs) __builtin_prefetch(weights_from(w, place + (WIDTH + k) * WIDTH), 0, 2);
        }
        fill(turned + n, TURNED((float *)square, WIDTH), WIDTH, WIDTH, 1);
    }
    multiply((Product){ROWS(dy + start, w.outputs), turned, depth, dx + first, w.inputs, columns, start > 0}, rows, 0);
}

/* `y = x W' + scale * low B'` and `low = x A'`. A row of `low` has room for the largest rank. */
void forward(const Weight *weight, const float *x, float *y, number rows, number threads, const Share *shares,
             number count, float *low, number max_rank) {
    const Weight w = *weight;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic) nowait
        for (number i = 0; i < count; i++) {
            Share s = shares[i];
            product(low + s.start * max_rank, max_rank, 0, 1, ROWS(x + s.start * w.inputs, w.inputs),
                    TURNED(s.a, w.inputs), s.rows, w.inputs, s.rank);
        }
#pragma omp for schedule(guided) collapse(2)
        for (number row = 0; row < rows; row += BLOCK_ROWS)
            for (number first = 0; first < w.outputs; first += WIDTH)
                forward_block(w, x + row * w.inputs, y + row * w.outputs, MIN(BLOCK_ROWS, rows - row), first);
#pragma omp for schedule(guided) collapse(2) nowait
        for (number i = 0; i < count; i++)
            for (number first = 0; first < w.outputs; first += STRIP) {
                Share s = shares[i];
                product(y + s.start * w.outputs + first, w.outputs, 1, s.scale,
                        ROWS(low + s.start * max_rank, max_rank), TURNED(s.b + first * s.rank, s.rank), s.rows, s.rank,
                        MIN(STRIP, w.outputs - first));
            }
    }
}

/* `dx = dy W`, from the same panels. */
void backward(const Weight *weight, const float *dy, float *dx, number rows, number threads) {
    const Weight w = *weight;
#pragma omp parallel num_threads(threads)
    for (number row = 0; row < rows; row += TURNED_ROWS)
        for (number start = 0; start < w.outputs; start += DEPTH)
#pragma omp for schedule(guided)
            for (number first = 0; first < w.inputs; first += WIDTH)
                backward_block(w, dy + row * w.outputs, dx + row * w.inputs, MIN(TURNED_ROWS, rows - row), start, first);
}

/* Adds the adapters' part to `dx`, unless that is null, and to their own gradients. `dlow` is scratch. */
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
    number depth = back ? outputs : inputs, columns = back ? inputs : outputs, strip = back ? 4 * STRIP : 2 * STRIP;
#pragma omp parallel for num_threads(groups->threads) schedule(dynamic) collapse(2)
    for (number i = 0; i < count; i++)
        for (number from = 0; from < columns; from += strip) {
            number g = used[i], end = groups->ends[g], to = MIN(from + strip, columns);
            Weight w = {weights_from(*stack, g * (stack->outputs / groups->count) * inputs), inputs, outputs,
                        stack->narrow};
            for (number row = groups->starts[g], rows; row < end; row += rows) {
                rows = MIN(back ? TURNED_ROWS : BLOCK_ROWS, end - row);
                for (number start = 0; start < (back ? depth : 1); start += DEPTH)
                    for (number first = from; first < to; first += WIDTH)
                        if (back) backward_block(w, x + row * depth, y + row * columns, rows, start, first);
                        else forward_block(w, x + row * depth, y + row * columns, rows, first);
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
