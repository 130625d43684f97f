/* Attention for decoding, prefill and training. It reads keys and values where they lie, and needs no mask tensor.
 *
 * A query's result has the same bits in any company. Queries lie side by side in a vector's lanes, so every sum runs
 * down one lane in the order of positions. The softmax advances in blocks that begin at fixed positions, and a key
 * that a query does not see adds exactly zero to it.
 */
#include <math.h>
#include <string.h>

#include "vectors.h"

#define KEYS 64                 /* Positions in a block. */
#define QUERIES 96              /* The most that a thread takes through the blocks together. */
#define LINE (QUERIES + LANES)  /* A group of queries may begin in any lane, so its last vector can overhang. */
#define PARTS 4                 /* As in `attention.py`. */
#define AT(array, i) (*(floats *)((array) + (i)))

/* Tensors are `[rows or slots][heads][size]`. Row `r` finds the key of position `p` in `slots[tables[r] + p]`.
 * A softcap of zero is none. */
typedef struct {
    const float *q, *k, *v, *sinks, *dout;
    float *out, *log_total, *dq, *dk, *dv;
    const number *slots, *tables, *positions;
    const number *trees; /* The first row of each, and the row count. */
    number tree_count, rows, heads, kv_heads, key_size, value_size, window, threads;
    float scale, softcap;
} Pass;

/* Consecutive queries of one KV head, row by row. */
typedef struct {
    int count;
    number head, first, end; /* Between them, they see positions `first:end`. */
    number row[QUERIES], place[QUERIES];
    int32_t from[LINE], to[LINE]; /* The positions that each sees. */
} Queries;

/* Queries `start:stop` find the same keys in a block, at `count` positions from `first` on. */
typedef struct {
    int start, stop, count, seen_by_all;
    number first, place[KEYS];
} Group;

/* `y[i] = keep[i] * y[i] + sum over k of x[i][k * across] * right[k]`, where every row has a pointer of its own.
 * Without `keep`, `y` is overwritten. */
typedef struct {
    float *const *y;
    const float *keep;
    float *const *x;
    number across;
    float *const *right;
    int rows, depth;
} Mix;

INLINE void mix_tile(const Mix *m, int row, int rows, number column, int vectors) {
    floats sums[8][3];
    const float *x[8];
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) x[i] = m->x[row + i], sums[i][0] = sums[i][1] = sums[i][2] = (floats){0};
    for (number k = 0, at = 0; k < m->depth; k++, at += m->across) {
        floats right[3];
#pragma GCC unroll 3
        for (int j = 0; j < vectors; j++) right[j] = AT(m->right[k], column + j * LANES);
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++)
#pragma GCC unroll 3
            for (int j = 0; j < vectors; j++) sums[i][j] += x[i][at] * right[j];
    }
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) {
        floats *y = (floats *)(m->y[row + i] + column);
        const float *keep = m->keep, kept = keep ? keep[row + i] : 0;
#pragma GCC unroll 3
        for (int j = 0; j < vectors; j++)
            if (keep) y[j] = kept * y[j] + sums[i][j];
            else y[j] = sums[i][j];
    }
}

static __attribute__((noinline)) void mix(const Mix *m, number column, number end) {
    for (int vectors; (vectors = MIN(3, (end - column) / LANES)); column += vectors * LANES) {
        int most = 10 - 2 * vectors; /* Rows whose sums fit in sixteen registers. */
        for (int row = 0, rows; (rows = MIN(most, m->rows - row)); row += rows) {
#define CASE(r, v) case 4 * r + v: mix_tile(m, row, r, column, v); break;
#define CASES(v) CASE(1, v) CASE(2, v) CASE(3, v) CASE(4, v)
            switch (4 * rows + vectors) {
                CASES(1) CASE(5, 1) CASE(6, 1) CASE(7, 1) CASE(8, 1) CASES(2) CASE(5, 2) CASE(6, 2) CASES(3)
            }
        }
    }
    for (; column < end; column++)
        for (int i = 0; i < m->rows; i++) {
            float sum = 0;
            for (number k = 0; k < m->depth; k++) sum += m->x[i][k * m->across] * m->right[k][column];
            m->y[i][column] = m->keep ? m->keep[i] * m->y[i][column] + sum : sum;
        }
}

static void point(float **rows, const float *tensor, const number *places, int count, number size) {
    for (int i = 0; i < count; i++) rows[i] = (float *)tensor + places[i] * size;
}

static void point_evenly(float **rows, float *first, int count, number stride) {
    for (int i = 0; i < count; i++) rows[i] = first + i * stride;
}

/* `turned[d][i] = scale * rows[i][d]`, and zero in the lanes that overhang. */
static void turn(float (*turned)[LINE], float *const *rows, int count, number size, float scale) {
    int i = 0;
    for (; i + 4 <= count && size % 4 == 0; i += 4)
        for (number d = 0; d < size; d += 4)
            turn_four(&turned[d][i], LINE, rows[i] + d, rows[i + 1] + d, rows[i + 2] + d, rows[i + 3] + d, scale);
    for (; i < count; i++)
        for (number d = 0; d < size; d++) turned[d][i] = scale * rows[i][d];
    for (number d = 0; d < size; d++) AT(turned[d], count) = (floats){0};
}

static void take_queries(const Pass *p, Queries *q, number head, number start, number end) {
    number sharing = p->heads / p->kv_heads;
    *q = (Queries){end - start, head, INT64_MAX, 0};
    for (int i = 0; i < q->count; i++) {
        number row = q->row[i] = (start + i) / sharing;
        q->place[i] = row * p->heads + head * sharing + (start + i) % sharing;
        q->to[i] = p->positions[row] + 1, q->from[i] = MAX(0, q->to[i] - p->window);
        q->first = MIN(q->first, q->from[i]), q->end = MAX(q->end, q->to[i]);
    }
}

/* Moves on to the block's next group, or returns 0. Samples of one prompt are one group in its blocks. */
static int next_group(const Pass *p, const Queries *q, number block, Group *g) {
    const number *table = 0;
    number first = 0, end = 0;
    for (g->start = g->stop; g->stop < q->count; g->stop++) {
        const number *own = p->slots + p->tables[q->row[g->stop]];
        number from = MAX(block, q->from[g->stop]), to = MIN(block + KEYS, q->to[g->stop]);
        if (from >= to && table) break;
        if (from >= to) g->start++;
        else if (!table) table = own, first = from, end = to;
        else if (own == table && from < end) first = MIN(first, from), end = MAX(end, to);
        else if (q->row[g->stop] == q->row[g->stop - 1]) continue;
        else if (from < first || to > end || memcmp(own + from, table + from, (to - from) * sizeof *own)) break;
    }
    g->first = first, g->count = end - first, g->seen_by_all = 1;
    for (int i = g->start; i < g->stop; i++) g->seen_by_all &= q->from[i] <= first && q->to[i] >= end;
    for (int j = 0; j < g->count; j++) g->place[j] = table[first + j] * p->kv_heads + q->head;
    return g->count;
}

/* Points at a group's rows of a tensor. Few queries would wait for them, since the hardware cannot guess them. */
static void fetch(float **rows, const float *tensor, const Group *g, number size) {
    point(rows, tensor, g->place, g->count, size);
    for (int j = 0; j < g->count && g->stop - g->start <= QUERIES / 2; j++)
        for (number d = 0; d < size; d += 16) __builtin_prefetch(rows[j] + d, 0, 2);
}

/* `products[j][i]` becomes the product of key or value `j` and column `i`, for whole vectors of the group's queries. */
static void compare(float *const *products, const Group *g, float *const *rows, float *const *turned, number size) {
    int lanes = (g->stop - g->start + LANES - 1) / LANES * LANES;
    mix(&(Mix){products, 0, rows, 1, turned, g->count, size}, g->start, g->start + lanes);
}

/* Caps the scores of the vector that begins in lane `i`, and hides those that its queries do not see. */
INLINE void finish_scores(const Pass *p, const Queries *q, const Group *g, float (*scores)[LINE], int i) {
    integers from = *(integers *)(q->from + i), to = *(integers *)(q->to + i);
    for (int lane = g->stop - i; lane < LANES; lane++) to[lane] = 0;
    if (p->softcap)
        for (int j = 0; j < g->count; j++) AT(scores[j], i) = p->softcap * tanhs(AT(scores[j], i) / p->softcap);
    if (i + LANES <= g->stop && g->seen_by_all) return;
    for (int32_t j = 0, position = g->first; j < g->count; j++, position++)
        AT(scores[j], i) = choose((position >= from) & (position < to), AT(scores[j], i), everywhere(-INFINITY));
}

INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }

/* Two maxima run side by side, since each step waits for the one before. */
INLINE floats highest(float (*scores)[LINE], int count, int i, floats best) {
    floats other = larger(AT(scores[count - 1], i), best);
    for (int j = 0; j + 1 < count; j += 2)
        best = larger(AT(scores[j], i), best), other = larger(AT(scores[j + 1], i), other);
    return larger(other, best);
}

static void attend_queries(const Pass *p, const Queries *q) {
    number ks = p->key_size, vs = p->value_size;
    float turned[ks][LINE] ALIGNED, scores[KEYS][LINE] ALIGNED, best[LINE] = {0}, total[LINE] = {0}, keep[LINE];
    float *turned_rows[ks], *by_key[KEYS], *by_query[QUERIES], *rows[QUERIES], *keys[KEYS], *values[KEYS];
    point_evenly(turned_rows, turned[0], ks, LINE);
    point_evenly(by_key, scores[0], KEYS, LINE), point_evenly(by_query, scores[0], q->count, 1);
    point(rows, p->q, q->place, q->count, ks), turn(turned, rows, q->count, ks, p->scale);
    point(rows, p->out, q->place, q->count, vs);
    for (int i = 0; i < q->count; i++) {
        /* A sink is a key without a value. */
        best[i] = p->sinks ? p->sinks[q->place[i] % p->heads] : -1e30f, total[i] = p->sinks ? 1 : 0;
        memset(rows[i], 0, vs * sizeof(float));
    }
    Group g;
    for (number block = q->first / KEYS * KEYS; block < q->end; block += KEYS)
        for (g.stop = 0; next_group(p, q, block, &g);) {
            fetch(keys, p->k, &g, ks), fetch(values, p->v, &g, vs);
            compare(by_key, &g, keys, turned_rows, ks);
            for (int i = g.start; i < g.stop; i += LANES) {
                finish_scores(p, q, &g, scores, i);
                floats before = AT(best, i), level = AT(best, i) = highest(scores, g.count, i, before), sum = {0};
                for (int j = 0; j < g.count; j++) sum += AT(scores[j], i) = decays(AT(scores[j], i) - level);
                AT(keep, i) = decays(before - level);
                AT(total, i) = AT(total, i) * AT(keep, i) + sum;
            }
            int count = g.stop - g.start;
            mix(&(Mix){rows + g.start, keep + g.start, by_query + g.start, LINE, values, count, g.count}, 0, vs);
        }
    for (int i = 0; i < q->count; i++) {
        if (p->log_total) p->log_total[q->place[i]] = best[i] + logf(total[i]);
#pragma omp simd
        for (number d = 0; d < vs; d++) rows[i][d] /= total[i];
    }
}

/* The gradients that pass through every PARTS-th block, from block `part` on. Each part has its own copy of `dq`. */
static void differentiate_queries(const Pass *p, const Queries *q, number part) {
    number ks = p->key_size, vs = p->value_size, block = q->first / KEYS;
    if ((block = (block + (part - block % PARTS + PARTS) % PARTS) * KEYS) >= q->end) return;
    float turned[ks + vs][LINE] ALIGNED, scores[2 * KEYS][LINE] ALIGNED, (*slopes)[LINE] = scores + KEYS;
    float level[LINE] = {0}, mean[LINE] = {0}, ones[MAX(KEYS, QUERIES)];
    float *turned_rows[ks + vs], *by_key[2 * KEYS], *by_query[QUERIES], *keys[KEYS], *values[KEYS], *dkeys[KEYS];
    float *queries[QUERIES], *dout[QUERIES], *dq[QUERIES], *dvalues[KEYS];
    point_evenly(turned_rows, turned[0], ks + vs, LINE);
    point_evenly(by_key, scores[0], 2 * KEYS, LINE), point_evenly(by_query, slopes[0], q->count, 1);
    point(queries, p->q, q->place, q->count, ks), turn(turned, queries, q->count, ks, p->scale);
    point(dout, p->dout, q->place, q->count, vs), turn(turned + ks, dout, q->count, vs, 1);
    point(dq, p->dq + part * p->rows * p->heads * ks, q->place, q->count, ks);
    for (int i = 0; i < MAX(KEYS, QUERIES); i++) ones[i] = 1;
    for (int i = 0; i < q->count; i++)
        level[i] = p->log_total[q->place[i]], mean[i] = dot(dout[i], p->out + q->place[i] * vs, vs);
    Group g;
    for (; block < q->end; block += PARTS * KEYS)
        for (g.stop = 0; next_group(p, q, block, &g);) {
            int count = g.stop - g.start;
            fetch(keys, p->k, &g, ks), fetch(values, p->v, &g, vs);
            compare(by_key, &g, keys, turned_rows, ks), compare(by_key + KEYS, &g, values, turned_rows + ks, vs);
            fetch(dkeys, p->dk, &g, ks), fetch(dvalues, p->dv, &g, vs);
            for (int i = g.start; i < g.stop; i += LANES) {
                finish_scores(p, q, &g, scores, i);
                for (int j = 0; j < g.count; j++) {
                    floats score = AT(scores[j], i), weight = AT(scores[j], i) = decays(score - AT(level, i));
                    floats slope = weight * p->scale * (AT(slopes[j], i) - AT(mean, i));
                    if (p->softcap) score /= p->softcap, slope *= choose(weight == 0, weight, 1 - score * score);
                    AT(slopes[j], i) = slope;
                }
            }
            float *own[2 * KEYS];
            point_evenly(own, scores[0] + g.start, 2 * KEYS, LINE);
            mix(&(Mix){dvalues, ones, own, 1, dout + g.start, g.count, count}, 0, vs);
            mix(&(Mix){dkeys, ones, own + KEYS, 1, queries + g.start, g.count, count}, 0, ks);
            mix(&(Mix){dq + g.start, ones, by_query + g.start, LINE, keys, count, g.count}, 0, ks);
        }
}

void attend(const Pass *p) {
    /* A token's heads lie side by side, so one thread takes them all if that leaves two turns for each thread. */
    number count = p->rows * p->heads / p->kv_heads, turns = 2 * p->threads;
    number together = count >= turns * LANES ? p->kv_heads : 1, share = count * p->kv_heads / together / turns;
    number step = MIN(QUERIES, MAX(1, share / LANES) * LANES);
#pragma omp parallel for num_threads(p->threads) schedule(dynamic, together) collapse(2)
    for (number start = (count - 1) / step * step; start >= 0; start -= step)
        for (number head = 0; head < p->kv_heads; head++) {
            Queries q;
            take_queries(p, &q, head, start, MIN(start + step, count));
            attend_queries(p, &q);
        }
}

/* Adds to `dk` and `dv`. `dq` must be PARTS tensors of zeros, of which the first gets the result.
 * One thread adds to each key, in an order that only its own tree decides. */
void attend_backward(const Pass *p) {
    number sharing = p->heads / p->kv_heads, size = p->rows * p->heads * p->key_size;
#pragma omp parallel num_threads(p->threads)
    {
#pragma omp for schedule(dynamic) collapse(3)
        for (number part = 0; part < PARTS; part++)
            for (number head = 0; head < p->kv_heads; head++)
                for (number tree = 0; tree < p->tree_count; tree++)
                    for (number start = p->trees[tree] * sharing, end = p->trees[tree + 1] * sharing; start < end;
                         start += QUERIES) {
                        Queries q;
                        take_queries(p, &q, head, start, MIN(start + QUERIES, end));
                        differentiate_queries(p, &q, part);
                    }
#pragma omp for simd nowait
        for (number i = 0; i < size; i++) p->dq[i] += p->dq[size + i] + p->dq[2 * size + i] + p->dq[3 * size + i];
    }
}
