/* The convolution and the scan of recurrent layers, token by token. `recurrent/hook.py` has the formulas.
 * A state stays in the cache of the core that advances it, so the chunked form would only add arithmetic. */
#include <math.h>
#include <string.h>

#include "vectors.h"

#define EMPTY 0
#define DISCARDED 1
#define ROWS 4     /* Of a state, which share the loads of one loop. */
#define ANCHOR 64  /* Tokens between exact values of the decay's gradient. */
#define STRIPE 256 /* Channels that one task convolves. */
#define L2_EPS 1e-6f

typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
#define AT(address) (*(eight *)(address))
#define EACH_ROW _Pragma("GCC unroll 4") for (int r = 0; r < ROWS; r++)

typedef struct {
    number start, rows, source, target;
} Segment;

/* Group `i` is `segments[bounds[i]:bounds[i + 1]]`, and reads no state that another group writes. */
typedef struct {
    const Segment *segments;
    const number *bounds;
    float *states, *dstates;
    number groups, threads;
} Pass;

/* `weight` is `[width][channels]`. */
typedef struct {
    const float *x, *weight, *bias, *dy;
    float *y, *dx;
    number channels, width, silu;
} Convolution;

/* `recalled` is `S' k` before each update. `dq` and `dk` have a row for every value head. */
typedef struct {
    const float *q, *k, *v, *g, *beta, *dout;
    float *out, *recalled, *dq, *dk, *dv, *dg, *dbeta;
    number heads, key_heads, key_size, value_size, q_stride, k_stride, v_stride;
} Scan;

INLINE float sigmoid(float x) {
    float small = decay(-fabsf(x));
    return (x < 0 ? small : 1) / (1 + small);
}

/* Row `t` of a segment. Negative rows lie in the state that it starts from. */
INLINE float *row_of(const Convolution *c, const float *rows, float *states, Segment s, number t) {
    return t < 0 ? states + ((s.source + 1) * (c->width - 1) + t) * c->channels : (float *)rows + (s.start + t) * c->channels;
}

INLINE void weigh(const Pass *p, const Convolution *c, Segment s, number t, number first, number count, float *sum) {
    for (number d = 0; d < count; d++) sum[d] = c->bias ? c->bias[first + d] : 0;
    for (number j = 0; j < c->width; j++) {
        const float *x = row_of(c, c->x, p->states, s, t + j + 1 - c->width) + first, *w = c->weight + j * c->channels + first;
#pragma omp simd
        for (number d = 0; d < count; d++) sum[d] += w[d] * x[d];
    }
}

void convolve(const Pass *p, const Convolution *c) {
#pragma omp parallel for num_threads(p->threads) schedule(guided) collapse(2)
    for (number first = 0; first < c->channels; first += STRIPE)
        for (number group = 0; group < p->groups; group++)
            for (number i = p->bounds[group]; i < p->bounds[group + 1]; i++) {
                Segment s = p->segments[i];
                number count = MIN(STRIPE, c->channels - first), kept = c->width - 1;
                for (number t = 0; t < s.rows; t++) {
                    float *y = c->y + (s.start + t) * c->channels + first;
                    weigh(p, c, s, t, first, count, y);
                    if (!c->silu) continue;
#pragma omp simd
                    for (number d = 0; d < count; d++) y[d] *= sigmoid(y[d]);
                }
                for (number j = 0; j < kept && s.target != DISCARDED; j++)
                    memcpy(p->states + (s.target * kept + j) * c->channels + first,
                           row_of(c, c->x, p->states, s, s.rows - kept + j) + first, count * sizeof(float));
            }
}

/* `dx` and `dstates` start at zero. */
void convolve_backward(const Pass *p, const Convolution *c) {
#pragma omp parallel for num_threads(p->threads) schedule(guided) collapse(2)
    for (number first = 0; first < c->channels; first += STRIPE)
        for (number group = 0; group < p->groups; group++)
            for (number i = p->bounds[group + 1] - 1; i >= p->bounds[group]; i--) {
                Segment s = p->segments[i];
                number count = MIN(STRIPE, c->channels - first), kept = c->width - 1, least = s.source == EMPTY ? 0 : -kept;
                for (number t = MAX(least, s.rows - kept); t < s.rows && s.target != DISCARDED; t++) {
                    float *dx = row_of(c, c->dx, p->dstates, s, t) + first;
                    const float *later = p->dstates + ((s.target + 1) * kept + t - s.rows) * c->channels + first;
                    for (number d = 0; d < count; d++) dx[d] += later[d];
                }
                for (number t = 0; t < s.rows; t++) {
                    const float *dy = c->dy + (s.start + t) * c->channels + first;
                    float dsum[STRIPE];
                    if (c->silu) {
                        weigh(p, c, s, t, first, count, dsum);
#pragma omp simd
                        for (number d = 0; d < count; d++) {
                            float open = sigmoid(dsum[d]);
                            dsum[d] = dy[d] * open * (1 + dsum[d] * (1 - open));
                        }
                        dy = dsum;
                    }
                    for (number j = MAX(0, least + kept - t); j < c->width; j++) {
                        float *dx = row_of(c, c->dx, p->dstates, s, t + j - kept) + first;
                        const float *w = c->weight + j * c->channels + first;
#pragma omp simd
                        for (number d = 0; d < count; d++) dx[d] += w[d] * dy[d];
                    }
                }
            }
}

INLINE float total(eight x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

/* Copies a head's query or key to `own`. The delta rule scales it to `length`, by the factor that is returned. */
INLINE float fetch(const Scan *c, const float *rows, number stride, number row, number head, float length, float *own) {
    const float *x = rows + row * stride + head / (c->heads / c->key_heads) * c->key_size;
    float factor = c->beta ? length / sqrtf(dot(x, x, c->key_size) + L2_EPS) : 1;
#pragma omp simd
    for (number i = 0; i < c->key_size; i++) own[i] = x[i] * factor;
    return factor;
}

/* The gradient of what `fetch` read, from that of what it wrote. */
INLINE void unfetch(const Scan *c, const float *own, float length, float factor, float *gradient) {
    if (!c->beta) return;
    float along = dot(own, gradient, c->key_size) / (length * length);
#pragma omp simd
    for (number i = 0; i < c->key_size; i++) gradient[i] = factor * (gradient[i] - along * own[i]);
}

INLINE void fetch_update(const Scan *c, number row, number head, const float *recalled, float *u) {
    const float *v = c->v + row * c->v_stride + head * c->value_size;
    for (number j = 0; j < c->value_size; j += 8) {
        AT(u + j) = AT(v + j);
        if (c->beta) AT(u + j) = c->beta[row * c->heads + head] * (AT(u + j) - AT(recalled + j));
    }
}

/* `after = a before + k u'` and `out = after' q`. With `next`, the same sweep gives `recalled = after' next`. */
INLINE void advance(number K, number V, const float *before, float *after, float a, const float *k, const float *u,
                    const float *q, float *out, const float *next, float *recalled) {
    for (number j = 0; j < V; j += 8) AT(out + j) = AT(recalled + j) = (eight){0};
    for (number i = 0; i < K; i += ROWS) {
        float own_k[ROWS], own_q[ROWS], own_next[ROWS];
        EACH_ROW own_k[r] = k[i + r], own_q[r] = q[i + r], own_next[r] = next ? next[i + r] : 0;
        for (number j = 0; j < V; j += 8) {
            eight update = AT(u + j), read = AT(out + j), reread = AT(recalled + j);
            EACH_ROW {
                eight s = AT(after + (i + r) * V + j) = a * AT(before + (i + r) * V + j) + own_k[r] * update;
                read += own_q[r] * s, reread += own_next[r] * s;
            }
            AT(out + j) = read;
            if (next) AT(recalled + j) = reread;
        }
    }
}

static void scan_head(const Pass *p, const Scan *c, Segment s, number head, float *spare) {
    number K = c->key_size, V = c->value_size;
    const float *before = p->states + (s.source * c->heads + head) * K * V;
    float *after = s.target == DISCARDED ? spare : p->states + (s.target * c->heads + head) * K * V;
    float q[K], keys[2][K], u[V], recalled[V];
    fetch(c, c->k, c->k_stride, s.start, head, 1, keys[0]);
    memset(recalled, 0, sizeof recalled);
    for (number i = 0; i < K && c->beta; i += ROWS)
        for (number j = 0; j < V; j += 8) {
            eight sum = AT(recalled + j);
            EACH_ROW sum += keys[0][i + r] * AT(before + (i + r) * V + j);
            AT(recalled + j) = sum;
        }
    for (number t = 0; t < s.rows; t++, before = after) {
        number row = s.start + t, place = row * c->heads + head;
        float a = expf(c->g[place]), *k = keys[t % 2], *next = keys[1 - t % 2], *out = c->out + place * V;
        for (number j = 0; j < V; j += 8) AT(recalled + j) *= a;
        if (c->recalled) memcpy(c->recalled + place * V, recalled, sizeof recalled);
        fetch_update(c, row, head, recalled, u);
        fetch(c, c->q, c->q_stride, row, head, 1 / sqrtf(K), q);
        if (t + 1 < s.rows) fetch(c, c->k, c->k_stride, row + 1, head, 1, next);
        if (t + 1 < s.rows && c->beta) advance(K, V, before, after, a, k, u, q, out, next, recalled);
        else advance(K, V, before, after, a, k, u, q, out, 0, recalled);
    }
}

void scan(const Pass *p, const Scan *c) {
#pragma omp parallel num_threads(p->threads)
    {
        float spare[c->key_size * c->value_size] __attribute__((aligned(64)));
#pragma omp for schedule(dynamic) collapse(2)
        for (number group = 0; group < p->groups; group++)
            for (number head = 0; head < c->heads; head++)
                for (number i = p->bounds[group]; i < p->bounds[group + 1]; i++) scan_head(p, c, p->segments[i], head, spare);
    }
}

/* The gradient of the state before a token is `a (dS + k dr')`, where `dr` is that of `recalled`. Going backward gives
 * all that needs only `dS`. It is written to `anchors` every `ANCHOR` tokens, which include the first. */
static void go_backward(const Pass *p, const Scan *c, Segment s, number head, float *ds, float *anchors) {
    number K = c->key_size, V = c->value_size;
    float q[K], k[K], later_k[K], u[V], dr[V], a = 1;
    memcpy(ds, p->dstates + (s.target * c->heads + head) * K * V, K * V * sizeof(float));
    memset(later_k, 0, sizeof later_k), memset(dr, 0, sizeof dr);
    for (number t = s.rows - 1; t >= 0; t--) {
        number row = s.start + t, place = row * c->heads + head;
        const float *dout = c->dout + place * V, *recalled = c->beta ? c->recalled + place * V : 0;
        float *du = c->dv + place * V;
        fetch(c, c->q, c->q_stride, row, head, 1 / sqrtf(K), q), fetch(c, c->k, c->k_stride, row, head, 1, k);
        fetch_update(c, row, head, recalled, u), memset(du, 0, V * sizeof(float));
        for (number i = 0; i < K; i += ROWS) {
            eight dk[ROWS] = {0};
            for (number j = 0; j < V; j += 8) {
                eight sum = AT(du + j), own_dr = AT(dr + j), own_dout = AT(dout + j), update = AT(u + j);
                EACH_ROW {
                    eight d = a * AT(ds + (i + r) * V + j) + later_k[i + r] * own_dr + q[i + r] * own_dout;
                    AT(ds + (i + r) * V + j) = d, sum += k[i + r] * d, dk[r] += d * update;
                }
                AT(du + j) = sum;
            }
            EACH_ROW c->dk[place * K + i + r] = total(dk[r]);
        }
        if (c->beta) {
            const float *v = c->v + row * c->v_stride + head * V;
            for (number j = 0; j < V; j += 8) AT(u + j) = AT(v + j) - AT(recalled + j);
            c->dbeta[place] = dot(du, u, V);
            for (number j = 0; j < V; j += 8) AT(dr + j) = -(AT(du + j) *= c->beta[place]);
        }
        a = expf(c->g[place]);
        for (number i = 0; i < K; i++) later_k[i] = a * k[i];
        for (number i = 0; i < K && t % ANCHOR == 0; i++)
            for (number j = 0; j < V; j += 8)
                AT(anchors + (t / ANCHOR * K + i) * V + j) = a * AT(ds + i * V + j) + later_k[i] * AT(dr + j);
    }
}

/* Going forward again gives all that needs the state. The decay's gradient needs both: it is the inner product of the
 * state and its gradient, which between anchors follows from the gradients of `q` and `k`. */
static void go_forward(const Pass *p, const Scan *c, Segment s, number head, float *state, const float *anchors) {
    number K = c->key_size, V = c->value_size;
    float q[K], k[K], u[V], length = 1 / sqrtf(K), dg = 0;
    memcpy(state, p->states + (s.source * c->heads + head) * K * V, K * V * sizeof(float));
    for (number t = 0; t < s.rows; t++) {
        number row = s.start + t, place = row * c->heads + head;
        const float *dout = c->dout + place * V, *dv = c->dv + place * V;
        float a = expf(c->g[place]), *dq = c->dq + place * K, *dk = c->dk + place * K;
        float q_factor = fetch(c, c->q, c->q_stride, row, head, length, q), k_factor = fetch(c, c->k, c->k_stride, row, head, 1, k);
        fetch_update(c, row, head, c->beta ? c->recalled + place * V : 0, u);
        if (t % ANCHOR == 0) dg = dot(anchors + t / ANCHOR * K * V, state, K * V);
        c->dg[place] = dg;
        float written = dot(k, dk, K);
        for (number i = 0; i < K; i += ROWS) {
            eight by_dv[ROWS] = {0}, by_dout[ROWS] = {0};
            for (number j = 0; j < V; j += 8) {
                eight own_dv = AT(dv + j), own_dout = AT(dout + j), update = AT(u + j);
                EACH_ROW {
                    eight decayed = a * AT(state + (i + r) * V + j), next = decayed + k[i + r] * update;
                    AT(state + (i + r) * V + j) = next, by_dv[r] += decayed * own_dv, by_dout[r] += next * own_dout;
                }
            }
            EACH_ROW dq[i + r] = total(by_dout[r]), dk[i + r] -= c->beta ? total(by_dv[r]) : 0;
        }
        dg += 2 * written - dot(k, dk, K) - dot(q, dq, K);
        unfetch(c, q, length, q_factor, dq), unfetch(c, k, 1, k_factor, dk);
    }
}

/* `states` has the states of the forks, and `dstates` starts at zero. Each thread has `room` floats of `scratch`. */
void scan_backward(const Pass *p, const Scan *c, float *scratch, number room) {
    number size = c->key_size * c->value_size, threads = 0;
#pragma omp parallel num_threads(p->threads)
    {
        float *own = scratch + room * __atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED), *anchors = own + size;
#pragma omp for schedule(dynamic) collapse(2)
        for (number group = 0; group < p->groups; group++)
            for (number head = 0; head < c->heads; head++)
                for (number i = p->bounds[group + 1] - 1; i >= p->bounds[group]; i--) {
                    Segment s = p->segments[i];
                    go_backward(p, c, s, head, own, anchors);
                    go_forward(p, c, s, head, own, anchors);
                    float *dstart = p->dstates + (s.source * c->heads + head) * size;
                    for (number j = 0; j < size && s.source != EMPTY; j += 8) AT(dstart + j) += AT(anchors + j);
                }
    }
}
