/* Edge detection on video frames. */
#include "common.h"

KERNEL grey(const u8 *rgb, u8 *grey, u32 width, u32 height) {
    FOR_EACH(i, (u64)width * height) {
        const u8 *pixel = rgb + 3 * i;
        grey[i] = (u8)((77 * pixel[0] + 150 * pixel[1] + 29 * pixel[2] + 128) >> 8);
    }
}

HELPER int magnitude(int value) { return value < 0 ? -value : value; }

/* |gx| + |gy| of the 3x3 Sobel operator, clamped to 255, with the borders replicated. */
KERNEL sobel(const u8 *grey, u8 *edges, u32 width, u32 height) {
    FOR_EACH(i, (u64)width * height) {
        u64 y = i / width;
        u32 x = (u32)(i - y * width);
        u32 left = x > 0 ? x - 1 : x, right = x + 1 < width ? x + 1 : x;
        const u8 *row = grey + y * width;
        const u8 *above = y > 0 ? row - width : row, *below = y + 1 < height ? row + width : row;

        int gx = above[right] + 2 * row[right] + below[right] -
                 (above[left] + 2 * row[left] + below[left]);
        int gy = below[left] + 2 * below[x] + below[right] -
                 (above[left] + 2 * above[x] + above[right]);
        int sum = magnitude(gx) + magnitude(gy);
        edges[i] = (u8)(sum < 255 ? sum : 255);
    }
}
