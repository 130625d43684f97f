/* Top-p truncation without a sort: a search over the whole row, and then over the few tokens left in doubt. */
#include <math.h>

#include "vectors.h"

#define FEW 256
#define MARGIN 1e-4f /* In nats. It covers the rounding of an exponential. */
#define UNROLL 4

typedef struct { double mass; number count; } Share;

/* The sum of the probabilities that are at least `least`. */
static double sum_from(const float *probabilities, number size, float least) {
    floats sums[UNROLL] = {0};
    /* Positive floats are in the order of their bits. GCC would compare wide vectors one lane at a time. */
    integers below = (integers)(sums[0] + least) - 1;
    number i = 0;
    for (; i + UNROLL * LANES <= size; i += UNROLL * LANES)
#pragma GCC unroll 4
        for (int part = 0; part < UNROLL; part++) {
            integers own = ((const integers *)(probabilities + i))[part];
            sums[part] += (floats)(own & ((below - own) >> 31));
        }
    double sum = 0;
    for (int lane = 0; lane < UNROLL * LANES; lane++) sum += sums[lane / LANES][lane % LANES];
    for (; i < size; i++) sum += probabilities[i] >= least ? probabilities[i] : 0;
    return sum;
}

/* Brings `low` and `high` together until the mass between them can be that of only a few tokens. */
static void narrow(const float *probabilities, number size, double top_p, float *low, float *high) {
    for (double most = 1, least = 0; most - least > FEW * exp(*low) && *high - *low > MARGIN;) {
        /* Cut a little beyond where a straight line has the edge, so that the further end moves too. */
        double share = (most - top_p) / (most - least);
        float cut = *low + (*high - *low) * (share + (share < 0.5 ? 0.1 : -0.1));
        double mass = sum_from(probabilities, size, expf(cut));
        if (mass < top_p) *high = cut, least = mass;
        else *low = cut, most = mass;
    }
}

/* Moves the logprobs within `[low, high]` to the front of `probabilities`. Returns their number, and the mass above. */
static Share gather(const float *logprobs, float *probabilities, number size, float low, float high) {
    Share found = {0};
    for (number first = 0; first < size; first += 64) {
        number end = MIN(first + 64, size);
        float mass = 0;
        int any = 0;
#pragma omp simd reduction(+ : mass) reduction(| : any)
        for (number i = first; i < end; i++) {
            float probability = probabilities[i];
            mass += logprobs[i] > high ? probability : 0;
            any |= (logprobs[i] >= low) & (logprobs[i] <= high);
        }
        found.mass += mass;
        for (number i = first; any && i < end; i++)
            if ((logprobs[i] >= low) & (logprobs[i] <= high)) probabilities[found.count++] = logprobs[i];
    }
    return found;
}

static double mass_from(const float *logprobs, number count, float floor) {
    double mass = 0;
#pragma omp simd reduction(+ : mass)
    for (number i = 0; i < count; i++) mass += logprobs[i] >= floor ? decay(logprobs[i]) : 0;
    return mass;
}

/* `logprobs` has rows of `size` that lie `stride` apart. */
void keep_nucleus(const float *logprobs, float *out, const double *top_p, number rows, number size, number stride,
                  number threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (number row = 0; row < rows; row++) {
        const float *own = logprobs + row * stride;
        float *result = out + row * size;
        float low = 0, high = -INFINITY; /* The last token to keep lies between these. */
#pragma omp simd reduction(min : low) reduction(max : high)
        for (number i = 0; i < size; i++) result[i] = decay(own[i]), low = MIN(low, own[i]), high = MAX(high, own[i]);
        low = MAX(low, log(MAX(1 - *top_p, 1e-20) / size)); /* All tokens below this together are too unlikely. */
        narrow(result, size, *top_p, &low, &high);
        low -= MARGIN, high += MARGIN;
        Share found = gather(own, result, size, low, high);
        high = nextafterf(high, INFINITY);
        for (float middle; (middle = (low + high) / 2) > low && middle < high;)
            if (found.mass + mass_from(result, found.count, middle) < *top_p) high = middle;
            else low = middle;
        float shift = log(found.mass + mass_from(result, found.count, low));
#pragma omp simd
        for (number i = 0; i < size; i++) result[i] = own[i] < low ? -INFINITY : own[i] - shift;
    }
}
