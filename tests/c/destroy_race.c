/* One thread launches with handles that another destroys. Each launch runs whole, or is refused. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "cases.h"

enum { ROUNDS = 200, STREAM = 0, KERNEL, INPUT, VICTIMS };

static curail_stream *stream;
static curail_kernel *add_scalar;
static curail_buffer *input, *count;
static atomic_uint launched;

/* Adds one to `count` until a handle is gone. */
static void *launch_until_refused(void *unused) {
    uint32_t one = 1;
    uint64_t n = 1;
    curail_launch_config config = curail_linear(1);
    curail_arg args[] = {curail_in(curail_whole(count)), curail_out(curail_whole(count)),
                         CURAIL_VALUE(one), CURAIL_VALUE(n),
                         curail_indirect(curail_reads(curail_whole(input)))};
    curail_status status;
    while ((status = curail_launch(stream, add_scalar, &config, args, COUNT(args))) == CURAIL_OK) {
        if (++launched % 16 == 0) sched_yield();
    }
    EXPECT(status == CURAIL_ERROR_INVALID_HANDLE);
    return unused;
}

int main(void) {
    curail_context *context;
    curail_stream *reader;
    curail_module *module;
    uint32_t counted = 0;
    CHECK(curail_context_primary(0, NULL, &context));
    CHECK(curail_module_load(context, testing_ptx, sizeof testing_ptx, &module));
    CHECK(curail_stream_create(context, NULL, &reader));
    CHECK(curail_buffer_create(context, sizeof counted, NULL, &count));
    CHECK(curail_upload(reader, curail_whole(count), &counted, sizeof counted));

    for (int round = 0; round < ROUNDS; round++) {
        CHECK(curail_stream_create(context, NULL, &stream));
        CHECK(curail_kernel_load(module, "add_scalar", &add_scalar));
        CHECK(curail_buffer_create(context, 64, NULL, &input));
        pthread_t launcher;
        unsigned before = launched;
        EXPECT(pthread_create(&launcher, NULL, launch_until_refused, NULL) == 0);
        while (launched == before) sched_yield();

        for (int i = 0; i < VICTIMS; i++) {
            int victim = (round + i) % VICTIMS;
            if (victim == STREAM) CHECK(curail_stream_destroy(stream));
            if (victim == KERNEL) CHECK(curail_kernel_destroy(add_scalar));
            if (victim == INPUT) CHECK(curail_buffer_destroy(input));
            if (i == 0) EXPECT(pthread_join(launcher, NULL) == 0);
        }
        CHECK(curail_download(reader, &counted, sizeof counted, curail_whole(count)));
        EXPECT(counted == launched);
    }

    CHECK(curail_buffer_destroy(count));
    CHECK(curail_stream_destroy(reader));
    CHECK(curail_module_destroy(module));
    CHECK(curail_context_destroy(context));
    puts("done");
    return 0;
}
