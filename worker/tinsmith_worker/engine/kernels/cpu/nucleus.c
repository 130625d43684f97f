/* Top-p truncation without a sort: a bisection over the whole row, and then over the few tokens left in doubt. */
#include <math.h>

#include "vectors.h"

#define FEW 128
#define MARGIN 1e-4f /* In nats. It covers the rounding of an exponential. */
#define UNROLL 4

typedef struct { double mass; number count; } Share;

/* The probabilities that are at least `least`. */
static Share share_from(const float *probabilities, number size, float least) {
    Share share = {0};
    number i = 0;
    floats masses[UNROLL] = {0};
    /* Positive floats are in the order of their bits. GCC would compare wide vectors one lane at a time. */
    words counts = {0}, below = (words)(masses[0] + least) - 1;
    for (; i + UNROLL * LANES <= size; i += UNROLL * LANES)
#pragma GCC unroll 4
        for (int part = 0; part < UNROLL; part++) {
            words own = ((const words *)(probabilities + i))[part], kept = (below - own) >> 31;
            masses[part] += (floats)(own & -kept);
            counts += kept;
        }
    for (int lane = 0; lane < LANES; lane++) {
        for (int part = 0; part < UNROLL; part++) share.mass += masses[part][lane];
        share.count += counts[lane];
    }
    for (; i < size; i++)
        if (probabilities[i] >= least) share.mass += probabilities[i], share.count++;
    return share;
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
        for (number most = size, least = 0; most - least > FEW && high - low > MARGIN;) {
            float middle = (low + high) / 2;
            Share share = share_from(result, size, expf(middle));
            if (share.mass < *top_p) high = middle, least = share.count;
            else low = middle, most = share.count;
        }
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
