#include "tiles.h"

#include <string.h>

#define TILE_ROWS 6 /* Twelve sums, two vectors of weights and two spares fill sixteen registers. */

static __attribute__((noinline)) void store_part(float *y, floats low, floats high, number columns, int add) {
    for (int j = 0; j < columns; j++) y[j] = (add ? y[j] : 0) + (j < LANES ? low : high)[j % LANES];
}

/* Rows `row:end`, in tiles of `height`. */
INLINE void tiles(const Product *p, number row, number end, int height, int narrow) {
    for (; row < end; row += height) {
        floats sums[TILE_ROWS][2] = {0};
        const float *x = p->x.at + row * p->x.down;
        const char *ahead = (const char *)p->panel + p->ahead;
        for (number k = 0; k < p->depth; k++, x += p->x.across) {
            floats low, high;
            load(p->panel, k, narrow, &low, &high);
            if (p->ahead) __builtin_prefetch(ahead + k * WIDTH * (narrow ? 2 : 4), 0, 2);
#pragma GCC unroll 6
            for (int i = 0; i < height; i++)
                sums[i][0] += x[i * p->x.down] * low, sums[i][1] += x[i * p->x.down] * high;
        }
        number stride = p->y_stride, columns = p->columns, add = p->add;
        float *first = p->y + row * stride;
#pragma GCC unroll 6
        for (int i = 0; i < height; i++) {
            floats *y = (floats *)(first + i * stride);
            if (columns < WIDTH) store_part((float *)y, sums[i][0], sums[i][1], columns, add);
            else if (add) y[0] += sums[i][0], y[1] += sums[i][1];
            else y[0] = sums[i][0], y[1] = sums[i][1];
        }
    }
}

static __attribute__((noinline)) void any_tiles(const Product *p, number row, number end, int height, int narrow) {
#define CASE(n) case n: narrow ? tiles(p, row, end, n, 1) : tiles(p, row, end, n, 0); break;
    switch (height) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
}

void multiply(const Product *p, number rows, int narrow) {
    /* A last tile of fewer than four rows would wait on its own sums, so it takes some from the one before. */
    number rest = rows % TILE_ROWS, last = rest && rest < 4 && rows > rest ? rest + TILE_ROWS : rest;
    number whole = rows - last, middle = last > TILE_ROWS ? whole + last / 2 : whole;
    if (whole) any_tiles(p, 0, whole, TILE_ROWS, narrow);
    if (middle > whole) any_tiles(p, whole, middle, middle - whole, narrow);
    if (rows > middle) any_tiles(p, middle, rows, rows - middle, narrow);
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
            multiply(&p, rows, 0);
        }
}

/* The last row or column stands in for those that a tile at the edge lacks, so every entry takes the same code. */
void dots(float *y, number y_stride, const float *left, const float *right, number rows, number depth, number columns) {
    number whole = depth - depth % LANES;
    for (number row = 0; row < rows; row += 3)
        for (number column = 0; column < columns; column += 4) {
            const float *a[3], *b[4];
            for (int i = 0; i < 3; i++) a[i] = left + MIN(row + i, rows - 1) * depth;
            for (int j = 0; j < 4; j++) b[j] = right + MIN(column + j, columns - 1) * depth;
            floats sums[3][4] = {0};
            for (number k = 0; k < whole; k += LANES)
#pragma GCC unroll 4
                for (int j = 0; j < 4; j++)
#pragma GCC unroll 3
                    for (int i = 0; i < 3; i++) sums[i][j] += *(floats *)(a[i] + k) * *(floats *)(b[j] + k);
            four totals[3];
#pragma GCC unroll 3
            for (int i = 0; i < 3; i++) {
                four parts[4];
#pragma GCC unroll 4
                for (int j = 0; j < 4; j++) parts[j] = fold(sums[i][j]);
                transpose(parts);
                totals[i] = (parts[0] + parts[2]) + (parts[1] + parts[3]);
            }
            for (int i = 0; i < MIN(3, rows - row); i++) {
                for (number k = whole; k < depth; k++)
                    totals[i] += a[i][k] * (four){b[0][k], b[1][k], b[2][k], b[3][k]};
                for (int j = 0; j < MIN(4, columns - column); j++) y[(row + i) * y_stride + column + j] = totals[i][j];
            }
        }
}
