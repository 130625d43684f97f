/* The softmax over a vocabulary, and drawing from it. A row stays in the core's cache between its passes. */
#include <math.h>
#include <string.h>

#include "vectors.h"

#define BLOCK (32 * LANES) /* Floats are summed only this far, or a long tail would vanish beside the best token. */
#define PARALLEL_FROM 32768

typedef double doubles __attribute__((vector_size(8 * LANES)));
typedef struct { float best, total, log_total, entropy; } Row;

/* The next vector of a row that has `left` more numbers. Those beyond its end have no probability. */
INLINE floats load(const float *from, number left) {
    if (left >= LANES) return *(const floats *)from;
    floats own = everywhere(-INFINITY);
    memcpy(&own, from, 4 * left);
    return own;
}

static float highest(const float *x, number size) {
    float best = -INFINITY;
#pragma omp simd reduction(max : best)
    for (number i = 0; i < size; i++) best = MAX(best, x[i]);
    return best;
}

/* Writes `exp(x - best)`. The sampler and the trainer must run the same instructions, so GCC may not specialize it. */
__attribute__((noipa)) static Row exponentiate(const float *x, float *out, number size) {
    float best = highest(x, size);
    doubles totals = {0}, moments = {0};
    for (number first = 0; first < size; first += BLOCK) {
        floats total = {0}, moment = {0};
        for (number i = first; i < MIN(first + BLOCK, size); i += LANES) {
            floats gap = load(x + i, size - i) - best, weight = decays(gap);
            total += weight, moment += weight * (floats)(~(gap < -87) & (integers)gap);
            if (size - i >= LANES) *(floats *)(out + i) = weight;
            else memcpy(out + i, &(floats[]){weight}, 4 * (size - i));
        }
        totals += __builtin_convertvector(total, doubles), moments += __builtin_convertvector(moment, doubles);
    }
    double total = 0, moment = 0;
    for (int lane = 0; lane < LANES; lane++) total += totals[lane], moment += moments[lane];
    return (Row){best, total, log(total), log(total) - moment / total};
}

void log_softmax(const float *logits, float *logprobs, number rows, number size, number threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * size >= PARALLEL_FROM)
    for (number first = 0; first < rows * size; first += size) {
        Row row = exponentiate(logits + first, logprobs + first, size);
#pragma omp simd
        for (number i = first; i < first + size; i++) logprobs[i] = (logits[i] - row.best) - row.log_total;
    }
}

void to_probabilities(float *logits, Row *found, number rows, number size, number threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * size >= PARALLEL_FROM)
    for (number row = 0; row < rows; row++) {
        float *own = logits + row * size, share = 1 / (found[row] = exponentiate(own, own, size)).total;
#pragma omp simd
        for (number i = 0; i < size; i++) own[i] *= share;
    }
}

static number winner(const float *rates, const float *times, number count) {
    number first = 0;
    float best = 0;
    for (number i = 0; i < count; i++) {
        float speed = rates[i] / MAX(times[i], 1e-30f);
        if (speed > best) best = speed, first = i;
    }
    return first;
}

/* `logprobs` has rows of `size` that lie `stride` apart, `times` is `[rows][2][draws][side]`. */
void race(const float *logprobs, const float *times, number *tokens, number rows, number size, number stride,
          number draws, number side, number threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * size >= PARALLEL_FROM)
    for (number row = 0; row < rows; row++) {
        const float *own = logprobs + row * stride;
        number lines = (size + side - 1) / side;
        float masses[lines], places[side];
        for (number line = 0; line < lines; line++) {
            floats mass = {0};
            number end = MIN((line + 1) * side, size);
            for (number i = line * side; i < end; i += LANES) mass += decays(load(own + i, end - i));
            masses[line] = 0;
            for (int lane = 0; lane < LANES; lane++) masses[line] += mass[lane];
        }
        for (number draw = 0; draw < draws; draw++) {
            const float *time = times + (2 * row * draws + draw) * side;
            number first = side * winner(masses, time, lines), count = MIN(side, size - first);
#pragma omp simd
            for (number i = 0; i < count; i++) places[i] = decay(own[first + i]);
            tokens[row * draws + draw] = first + winner(places, time + draws * side, count);
        }
    }
}
