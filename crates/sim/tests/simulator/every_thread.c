/* Plays each thread of a launch in turn, which the simulator itself does not, and checks that the
 * library's kernels write every byte that they should and no other. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static unsigned long long thread, threads;
#define THREAD_INDEX thread
#define THREAD_COUNT threads
#include "builtin.cu"

enum { SIZE = 8192, ROWS = 5 };
static _Alignas(16) u8 source[SIZE], expected[SIZE], by_rows[SIZE], by_items[SIZE];

static int fills_exactly(void) {
    u64 pattern[2], start = rand() % 32, size = rand() % 200;
    memcpy(pattern, source, sizeof pattern);
    memset(expected, 0, SIZE), memset(by_rows, 0, SIZE);
    for (u64 i = start; i < start + size; i++) expected[i] = source[i % 16];
    for (thread = 0; thread < threads; thread++) curail_fill(by_rows + start, size, pattern[0], pattern[1]);
    return memcmp(by_rows, expected, SIZE) == 0;
}

int main(void) {
    for (int i = 0; i < SIZE; i++) source[i] = (u8)(rand() | 1);
    for (int round = 0; round < 5000; round++) {
        u64 step = 1u << rand() % 5, width = rand() % (round % 2 ? 40 : 1200), rows = rand() % ROWS + 1;
        u64 to = rand() % 16, from = to + rand() % 8 * step;
        u64 to_pitch = width + rand() % 16, from_pitch = to_pitch + rand() % 4 * step;
        Item items[ROWS];
        memset(expected, 0, SIZE), memset(by_rows, 0, SIZE), memset(by_items, 0, SIZE);
        for (u64 row = 0; row < rows; row++) {
            u8 *start = source + from + row * from_pitch;
            memcpy(expected + to + row * to_pitch, start, width);
            items[row] = (Item){(u64)(by_items + to + row * to_pitch), (u64)start, width};
        }
        threads = rand() % 300 + 1;
        for (thread = 0; thread < threads; thread++) {
            /* The same rows make one slice, two slices, or a slice each. */
            u64 slices = rows == 4 ? 2 : round % 3 ? 1 : rows, each = rows / slices;
            curail_copy_rows(by_rows + to, to_pitch, source + from, from_pitch, width, each, slices,
                             each * to_pitch, each * from_pitch);
            curail_copy_items(items, (u32)rows);
        }
        if (memcmp(by_rows, expected, SIZE) || memcmp(by_items, expected, SIZE) || !fills_exactly()) {
            printf("wrong bytes in round %d, with %llu threads\n", round, threads);
            return 1;
        }
    }
    return 0;
}
