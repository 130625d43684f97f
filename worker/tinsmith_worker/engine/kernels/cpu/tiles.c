#include "tiles.h"

#include <string.h>

#define TILE_ROWS 6 /* Twelve sums, two vectors of weights and two spares fill sixteen registers. */

INLINE void tile(Product p, int rows, int narrow) {
    floats sums[TILE_ROWS][2] = {0};
    for (number k = 0; k < p.depth; k++) {
        floats low, high;
        load(p.panel, k, narrow, &low, &high);
        if (p.ahead) __builtin_prefetch((const char *)p.panel + k * WIDTH * (narrow ? 2 : 4) + p.ahead, 0, 2);
#pragma GCC unroll 6
        for (int i = 0; i < rows; i++) {
            sums[i][0] += p.x.at[i * p.x.down + k * p.x.across] * low;
            sums[i][1] += p.x.at[i * p.x.down + k * p.x.across] * high;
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
    any_tile((Product){p.x, p.panel, p.depth, whole[0], WIDTH, WIDTH, 0, p.ahead}, rows, narrow);
    for (int i = 0; i < rows; i++, p.y += p.y_stride)
        for (int j = 0; j < p.columns; j++) p.y[j] = p.add ? p.y[j] + whole[i][j] : whole[i][j];
}

void multiply(Product p, int rows, int narrow) {
    /* Tiles of like height: a last one of one or two rows would wait on its own sums. */
    for (int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS; tiles; tiles--) {
        int own = rows / tiles;
        (p.columns == WIDTH ? any_tile : edge_tile)(p, own, narrow);
        p.x.at += own * p.x.down, p.y += own * p.y_stride, rows -= own;
    }
}

void fill(float (*restrict panel)[WIDTH], Matrix matrix, number depth, number columns, float scale) {
    number done = 0, stride = matrix.across;
    if (columns < WIDTH) memset(panel, 0, depth * sizeof *panel);
    else if (stride == 1)
        for (; done < depth; done++)
            for (int half = 0; half < 2; half++)
                ((floats *)panel[done])[half] = scale * ((const floats *)(matrix.at + done * matrix.down))[half];
    else
        for (; done + 4 <= depth; done += 4)
#pragma GCC unroll 8
            for (int j = 0; j < WIDTH; j += 4) {
                const float *from = matrix.at + j * stride + done;
                turn_four(&panel[done][j], WIDTH, from, from + stride, from + 2 * stride, from + 3 * stride, scale);
            }
    for (number k = done; k < depth; k++)
        for (number j = 0; j < columns; j++) panel[k][j] = scale * matrix.at[k * matrix.down + j * stride];
}

void product(float *y, number y_stride, int add, float scale, Matrix left, Matrix right, number rows, number depth,
             number columns) {
    Panel panel;
    for (number j = 0; j < columns; j += WIDTH)
        for (number k = 0; k < depth; k += DEPTH) {
            Product p = {left, panel, MIN(DEPTH, depth - k), y + j, y_stride, MIN(WIDTH, columns - j), add || k};
            Matrix part = {right.at + k * right.down + j * right.across, right.down, right.across};
            p.x.at += k * left.across;
            fill(panel, part, p.depth, p.columns, scale);
            multiply(p, rows, 0);
        }
}
