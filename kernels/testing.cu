/* Kernels for tests, examples and benchmarks. Each is correct for any launch shape. */
#include "common.h"

KERNEL nothing(void *a, void *b, void *c) {
    (void)a, (void)b, (void)c;
}

/* `in` may equal `out`. */
KERNEL add_scalar(const u32 *in, u32 *out, u32 value, u64 n) {
    FOR_EACH(i, n) out[i] = in[i] + value;
}

KERNEL add(const u32 *a, const u32 *b, u32 *out, u64 n) {
    FOR_EACH(i, n) out[i] = a[i] + b[i];
}

/* The result depends on the order of the calls, and the delay gives a race time to show. */
KERNEL mix(const u8 *in, u64 in_size, u8 *out, u64 out_size, u32 salt, u64 delay_ns) {
    wait_ns(delay_ns);
    if (in_size == 0) return;
    FOR_EACH(i, out_size) out[i] = (u8)(out[i] * 31u + in[i % in_size] + salt);
}

KERNEL spin(u64 ns) {
    wait_ns(ns);
}

/* A gate: holds its stream until the host sets `flag`, in pinned memory, or the limit passes. */
KERNEL wait_for_flag(const volatile u32 *flag, u64 limit_ns) {
    if (thread_index() != 0) return;
    for (u64 start = now_ns(); *flag == 0 && now_ns() - start < limit_ns;) {
    }
}

/* Writes image[i] = i + 1 after each step, visibly to copies on other streams. */
KERNEL progress(volatile u32 *image, u32 steps, u64 step_ns) {
    if (thread_index() != 0) return;
    for (u32 i = 0; i < steps; i++) {
        wait_ns(step_ns);
        image[i] = i + 1;
        publish_writes();
    }
}

/* Adds `times` to `counter` in all, one by one. */
KERNEL count_atomically(u32 *counter, u32 times) {
    FOR_EACH(i, times) atomic_increment(counter);
}

KERNEL fault(void) {
    access_illegal_address();
}

/* out[i] is the sum of planes[0][i] to planes[count - 1][i]. */
KERNEL sum_planes(const u32 *const *planes, u32 count, u32 *out, u64 n) {
    FOR_EACH(i, n) {
        u32 sum = 0;
        for (u32 plane = 0; plane < count; plane++) sum += planes[plane][i];
        out[i] = sum;
    }
}

/* A decoder's pitched NV12 surface to three packed planes. The width and height must be even. */
KERNEL nv12_to_planar(const u8 *surface, u32 pitch, u8 *planar, u32 width, u32 height) {
    u64 luma = (u64)width * height;
    FOR_EACH(i, luma) planar[i] = surface[i / width * pitch + i % width];
    FOR_EACH(i, luma / 4) {
        const u8 *pair = surface + (height + i / (width / 2)) * pitch + i % (width / 2) * 2;
        planar[luma + i] = pair[0];
        planar[luma + luma / 4 + i] = pair[1];
    }
}

/* With no rows, the texture is a line that is fetched by index. */
KERNEL read_texture(u64 texture, u32 *out, u32 width, u32 rows) {
    if (rows == 0) FOR_EACH(i, width) out[i] = fetch_1d(texture, (u32)i);
    FOR_EACH(i, (u64)width * rows) out[i] = fetch_2d(texture, (u32)i % width, (u32)i / width);
}

KERNEL add_to_surface(u64 surface, u32 width, u32 rows, u32 value) {
    FOR_EACH(i, (u64)width * rows) {
        u32 x = (u32)i % width, y = (u32)i / width;
        store_2d(surface, x, y, load_2d(surface, x, y) + value);
    }
}

CONSTANT_VARIABLE u32 step = 7;
DEVICE_VARIABLE u32 totals[4];

/* Adds `step` to each of `totals`. */
KERNEL advance_totals(void) {
    FOR_EACH(i, 4) totals[i] += step;
}

/* Visits `count` words of planes[0]: those that `indices` lists, or without a list every `stride`th from
 * `first`. Each is read if `way` is 0, written if it is 1, and otherwise incremented atomically. */
KERNEL visit(u32 *const *planes, const u32 *indices, u32 first, u32 stride, u32 count, u32 way) {
    FOR_EACH(i, count) {
        u32 *word = planes[0] + (indices ? indices[i] : first + i * stride);
        if (way == 0) {
            if (*word == 0xdeadbeef) access_illegal_address();
        } else if (way == 1) {
            *word = 1;
        } else {
            atomic_increment(word);
        }
    }
}
