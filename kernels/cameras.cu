/* The kernels of c-examples/cameras.cpp. Each is correct for any launch shape. */
#include "common.h"

/* Scales a packed NV12 frame to three planes, Y, U and V, of `side` by `side` samples each. */
KERNEL nv12_to_square(const u8 *frame, u32 width, u32 height, u8 *planes, u32 side) {
    u64 area = (u64)side * side;
    FOR_EACH(i, area) {
        u64 x = i % side * width / side, y = i / side * height / side;
        const u8 *chroma = frame + (height + y / 2) * width + x / 2 * 2;
        planes[i] = frame[y * width + x];
        planes[area + i] = chroma[0];
        planes[2 * area + i] = chroma[1];
    }
}

/* Stands in for a network. Score k of an image is a weighted sum of every `classes`th byte from k. */
KERNEL score_images(const u8 *images, u32 count, u32 size, u32 *scores, u32 classes, u64 ns) {
    wait_ns(ns);
    FOR_EACH(i, (u64)count * classes) {
        u32 sum = 0;
        for (u32 at = i % classes; at < size; at += classes) {
            sum += images[i / classes * size + at] * (at % 251 + 1);
        }
        scores[i] = sum;
    }
}
