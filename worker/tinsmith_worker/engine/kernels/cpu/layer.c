/* A decoder layer of Llama's form, without a backward pass. It only calls the kernels that the layer's modules call. */
#include "products.h"

void normalize(const float *x, const float *dy, float *y, const float *weight, const float *eps, number rows,
               number size, number threads);
void rotate(const float *x, float *y, const float *cosines, const float *sines, number rows, number heads, number half,
            number back, number threads);
void activate(const void *curve, const float *x, const float *up, const float *dy, float *y, float *dup, number rows,
              number width, number stride, number threads);

/* `site` is the layer's place among the adapters' sites. The bias may be null. */
typedef struct {
    const Weight *weight;
    const float *bias;
    number site;
} Linear;

/* The weight is null if the layer has no such norm. */
typedef struct {
    const float *weight, *eps;
} Norm;

typedef struct {
    Linear q, k, v, o, gate, up, down;
    Norm first, second, of_q, of_k;
    const void *curve;
    number head_size;
} Layer;

/* `shares` is `[sites][count]`. */
typedef struct {
    const Share *shares;
    number count;
    float *low;
    number max_rank, rows, threads;
} Pass;

static void add(float *y, const float *x, number count) {
#pragma omp simd
    for (number i = 0; i < count; i++) y[i] += x[i];
}

static void project(const Pass *p, Linear l, const float *x, float *y) {
    forward(l.weight, x, y, p->rows, p->threads, p->shares + l.site * p->count, p->count, p->low, p->max_rank);
    for (number row = 0; l.bias && row < p->rows; row++) add(y + row * l.weight->outputs, l.bias, l.weight->outputs);
}

/* Makes queries or keys. `scratch` has their size. */
static void project_heads(const Pass *p, Linear l, Norm norm, number size, const float *x, const float *cosines,
                          const float *sines, float *y, float *scratch) {
    number heads = l.weight->outputs / size;
    project(p, l, x, norm.weight ? y : scratch);
    if (norm.weight) normalize(y, 0, scratch, norm.weight, norm.eps, p->rows * heads, size, p->threads);
    rotate(scratch, y, cosines, sines, p->rows, heads, size / 2, 0, p->threads);
}

/* `scratch` has room for `x` and `q`. */
void before_attention(const Layer *l, const Pass *p, const float *x, const float *cosines, const float *sines, float *q,
                      float *k, float *v, float *scratch) {
    number size = l->q.weight->inputs;
    normalize(x, 0, scratch, l->first.weight, l->first.eps, p->rows, size, p->threads);
    project_heads(p, l->q, l->of_q, l->head_size, scratch, cosines, sines, q, scratch + p->rows * size);
    project_heads(p, l->k, l->of_k, l->head_size, scratch, cosines, sines, k, scratch + p->rows * size);
    project(p, l->v, scratch, v);
}

/* `scratch` has room for `x`, and for two of the MLP's inner tensors. */
void after_attention(const Layer *l, const Pass *p, const float *x, const float *attended, float *y, float *scratch) {
    number size = l->o.weight->outputs, inner = l->gate.weight->outputs;
    float *gate = scratch + p->rows * size, *up = gate + p->rows * inner;
    project(p, l->o, attended, y);
    add(y, x, p->rows * size);
    normalize(y, 0, scratch, l->second.weight, l->second.eps, p->rows, size, p->threads);
    project(p, l->gate, scratch, gate), project(p, l->up, scratch, up);
    activate(l->curve, gate, up, 0, gate, 0, p->rows, inner, inner, p->threads);
    project(p, l->down, gate, scratch);
    add(y, scratch, p->rows * size);
}
