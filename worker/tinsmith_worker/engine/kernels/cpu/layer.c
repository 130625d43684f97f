/* A decoder layer of Llama's form, in the two halves that lie before and after its attention.
 *
 * It calls the kernels that the layer's modules would call, so its results have the same bits as theirs.
 */
#include "products.h"

#define PARALLEL_FROM 32768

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
    Linear qkv[3], o, gate, up, down;
    Norm first, second, of_heads[2];
    const void *curve;
    number head_size;
} Layer;

/* `shares` is `[sites][count]`. Tensors are cut from the front of `kept`, which the backward pass gets again, and
 * of `scratch`. `layer.py` gives both their sizes. */
typedef struct {
    const Share *shares;
    number count, max_rank, rows, threads;
    float *kept, *scratch;
} Pass;

static float *take(const Pass *p, float **memory, number width) {
    float *taken = *memory;
    *memory += p->rows * width;
    return taken;
}

static void add(const Pass *p, float *y, const float *x, number width, number x_stride) {
#pragma omp parallel for num_threads(p->threads) if (p->rows * width >= PARALLEL_FROM)
    for (number row = 0; row < p->rows; row++)
#pragma omp simd
        for (number i = 0; i < width; i++) y[row * width + i] += x[row * x_stride + i];
}

static void norm(const Pass *p, Norm n, const float *x, const float *dy, float *y, number width, number size) {
    normalize(x, dy, y, n.weight, n.eps, p->rows * width / size, size, p->threads);
}

/* It keeps the adapters' `low`. */
static void project(Pass *p, Linear l, const float *x, float *y) {
    const Share *shares = p->shares + l.site * p->count;
    forward(l.weight, x, y, p->rows, p->threads, shares, p->count, take(p, &p->kept, p->max_rank), p->max_rank);
    if (l.bias) add(p, y, l.bias, l.weight->outputs, 0);
}

static void project_back(const Pass *p, Linear l, const float *x, const float *low, const float *dy, float *dx,
                         int sum) {
    backward(l.weight, dy, dx, p->rows, p->threads, sum);
    adapters_backward(x, low, dy, dx, p->scratch, p->shares + l.site * p->count, p->count, l.weight->inputs,
                      p->max_rank, l.weight->outputs, p->threads);
}

void before_attention(const Layer *l, Pass *p, const float *x, const float *cosines, const float *sines, float *q,
                      float *k, float *v) {
    number size = l->o.weight->outputs, head = l->head_size;
    float *normed = take(p, &p->scratch, size), *unturned = p->scratch;
    norm(p, l->first, x, 0, normed, size, size);
    for (int i = 0; i < 2; i++) {
        number width = l->qkv[i].weight->outputs;
        float *raw = l->of_heads[i].weight ? take(p, &p->kept, width) : unturned;
        project(p, l->qkv[i], normed, raw);
        if (raw != unturned) norm(p, l->of_heads[i], raw, 0, unturned, width, head);
        rotate(unturned, i ? k : q, cosines, sines, p->rows, width / head, head / 2, 0, p->threads);
    }
    project(p, l->qkv[2], normed, v);
}

void before_attention_backward(const Layer *l, Pass *p, const float *x, const float *cosines, const float *sines,
                               const float *dq, const float *dk, const float *dv, float *dx) {
    number size = l->o.weight->outputs, head = l->head_size, widest = l->o.weight->inputs;
    float *normed = take(p, &p->scratch, size), *dnormed = take(p, &p->scratch, size);
    float *unturned = take(p, &p->scratch, widest), *draw = take(p, &p->scratch, widest);
    norm(p, l->first, x, 0, normed, size, size);
    for (int i = 0; i < 2; i++) {
        number width = l->qkv[i].weight->outputs;
        const float *raw = l->of_heads[i].weight ? take(p, &p->kept, width) : 0;
        rotate(i ? dk : dq, unturned, cosines, sines, p->rows, width / head, head / 2, 1, p->threads);
        if (raw) norm(p, l->of_heads[i], raw, unturned, draw, width, head);
        project_back(p, l->qkv[i], normed, take(p, &p->kept, p->max_rank), raw ? draw : unturned, dnormed, i);
    }
    project_back(p, l->qkv[2], normed, p->kept, dv, dnormed, 1);
    norm(p, l->first, x, dnormed, dx, size, size);
}

void after_attention(const Layer *l, Pass *p, const float *x, const float *attended, float *y) {
    number size = l->o.weight->outputs, inner = l->gate.weight->outputs;
    float *middle = take(p, &p->kept, size), *gate = take(p, &p->kept, inner), *up = take(p, &p->kept, inner);
    float *normed = take(p, &p->scratch, size), *hidden = p->scratch;
    project(p, l->o, attended, middle);
    add(p, middle, x, size, size);
    norm(p, l->second, middle, 0, normed, size, size);
    project(p, l->gate, normed, gate), project(p, l->up, normed, up);
    activate(l->curve, gate, up, 0, hidden, 0, p->rows, inner, inner, p->threads);
    project(p, l->down, hidden, y);
    add(p, y, middle, size, size);
}

void after_attention_backward(const Layer *l, Pass *p, const float *attended, const float *dy, float *dx,
                              float *dattended) {
    number size = l->o.weight->outputs, inner = l->gate.weight->outputs, low = p->rows * p->max_rank;
    const float *middle = take(p, &p->kept, size), *gate = take(p, &p->kept, inner), *up = take(p, &p->kept, inner);
    float *normed = take(p, &p->scratch, size), *dnormed = take(p, &p->scratch, size);
    float *hidden = take(p, &p->scratch, inner), *dhidden = take(p, &p->scratch, inner);
    float *dgate = dhidden, *dup = hidden; /* Each overwrites what has just been used. */
    activate(l->curve, gate, up, 0, hidden, 0, p->rows, inner, inner, p->threads);
    project_back(p, l->down, hidden, p->kept + 3 * low, dy, dhidden, 0);
    activate(l->curve, gate, up, dhidden, dgate, dup, p->rows, inner, inner, p->threads);
    norm(p, l->second, middle, 0, normed, size, size);
    project_back(p, l->gate, normed, p->kept + low, dgate, dnormed, 0);
    project_back(p, l->up, normed, p->kept + 2 * low, dup, dnormed, 1);
    norm(p, l->second, middle, dnormed, dx, size, size);
    add(p, dx, dy, size, size);
    project_back(p, l->o, attended, p->kept, dx, dattended, 0);
}
