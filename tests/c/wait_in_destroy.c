/* Destroying registered memory that has no release hook waits for the work on its deleted tensors. These tests
 * make that wait fail or last, so they need the simulator. */
#include <pthread.h>
#include <sched.h>

#include "cases.h"
#include "renderer.h"

enum { SIZE = 4096 };

static curail_context *context;
static curail_stream *stream;
static _Alignas(4096) unsigned char page[SIZE];

static void *export_whole(curail_buffer *buffer) {
    curail_tensor_layout layout = {.struct_size = sizeof layout, .bits = 8, .dimensions = 1, .shape = {SIZE}};
    void *tensor;
    CHECK(curail_tensor_export(stream, curail_whole(buffer), &layout, CURAIL_DLPACK_VERSIONED, &tensor));
    return tensor;
}

static void delete_tensor(void *tensor) {
    struct versioned_tensor {
        uint32_t version[2];
        void *manager;
        void (*deleter)(struct versioned_tensor *);
    };
    ((struct versioned_tensor *)tensor)->deleter(tensor);
}

static curail_buffer *registered_with_a_deleted_tensor(void) {
    curail_buffer *buffer;
    CHECK(curail_buffer_register(context, page, SIZE, NULL, NULL, &buffer));
    delete_tensor(export_whole(buffer));
    return buffer;
}

static void *destroy_and_expect_it_unpinned(void *buffer) {
    curail_pointer_info info = {.struct_size = sizeof info};
    CHECK(curail_buffer_destroy(buffer));
    CHECK(curail_inspect_pointer(page, &info));
    EXPECT(info.kind == CURAIL_MEMORY_ORDINARY);
    return NULL;
}

static void limit_memory(uint64_t bytes) {
    EXPECT(RENDERER(limit)("device_bytes", bytes) == 0 && RENDERER(limit)("pinned_bytes", bytes) == 0);
}

static void a_wait_that_fails_is_made_again(void) {
    pthread_t destroyer;
    curail_status error = CURAIL_OK;
    curail_buffer *registered = registered_with_a_deleted_tensor();
    limit_memory(0);
    EXPECT(pthread_create(&destroyer, NULL, destroy_and_expect_it_unpinned, registered) == 0);
    while (error == CURAIL_OK) CHECK(curail_context_take_error(context, &error));
    EXPECT(error == CURAIL_ERROR_OUT_OF_MEMORY);
    limit_memory(UINT64_MAX);
    EXPECT(pthread_join(destroyer, NULL) == 0);
}

static void a_wait_is_made_again_whatever_its_error(void) {
    enum { OPERATING_SYSTEM = 304 };
    curail_status error;
    curail_buffer *registered = registered_with_a_deleted_tensor();
    EXPECT(RENDERER(fail)("cuMemFree_v2", 1, OPERATING_SYSTEM) == 0);
    destroy_and_expect_it_unpinned(registered);
    CHECK(curail_context_take_error(context, &error));
    EXPECT(error != CURAIL_OK);
}

static void a_wait_without_memory_frees_what_is_cached(void) {
    curail_status error;
    curail_buffer *cached, *registered = registered_with_a_deleted_tensor();
    CHECK(curail_buffer_create(context, 64 << 20, NULL, &cached));
    CHECK(curail_buffer_destroy(cached));
    EXPECT(RENDERER(limit)("device_bytes", 32 << 20) == 0 && RENDERER(limit)("pinned_bytes", 0) == 0);
    destroy_and_expect_it_unpinned(registered);
    limit_memory(UINT64_MAX);
    CHECK(curail_context_take_error(context, &error));
    EXPECT(error == CURAIL_ERROR_OUT_OF_MEMORY);
}

static void a_trim_gets_the_memory_that_another_threads_wait_releases(void) {
    pthread_t destroyer;
    curail_pool_stats pool = {.struct_size = sizeof pool};
    curail_kernel *spin = load_kernel(context, "spin");
    curail_launch_config config = curail_linear(1);
    uint64_t ns = 500000000;
    curail_arg arg = CURAIL_VALUE(ns);
    curail_buffer *pooled, *registered = registered_with_a_deleted_tensor();
    CHECK(curail_buffer_create(context, SIZE, NULL, &pooled));
    delete_tensor(export_whole(pooled));
    CHECK(curail_launch(stream, spin, &config, &arg, 1));
    CHECK(curail_buffer_destroy(pooled));

    int64_t frees = RENDERER(calls)("cuMemFree_v2");
    EXPECT(pthread_create(&destroyer, NULL, destroy_and_expect_it_unpinned, registered) == 0);
    while (RENDERER(calls)("cuMemFree_v2") == frees) sched_yield();
    CHECK(curail_context_trim(context));
    CHECK(curail_context_get_pool_stats(context, CURAIL_MEMORY_DEVICE, &pool));
    EXPECT(pool.in_use == 0 && pool.pending == 0 && pool.cached == 0);
    EXPECT(pthread_join(destroyer, NULL) == 0);
    CHECK(curail_kernel_destroy(spin));
}

/* curail cannot know that it is in another library's host function until the driver refuses the wait. */
static void a_deleter_in_a_host_function_leaves_the_wait_to_another_thread(bool trims) {
    typedef int launch_host_function(struct CUstream_st *stream, void (*function)(void *), void *data);
    launch_host_function *launch = __extension__(launch_host_function *) renderer_symbol("cuLaunchHostFunc");
    curail_pointer_info info = {.struct_size = sizeof info};
    curail_status error;
    curail_buffer *buffer;
    struct CUstream_st *raw;
    CHECK(curail_buffer_register(context, page, SIZE, NULL, NULL, &buffer));
    void *tensor = export_whole(buffer);
    CHECK(curail_buffer_destroy(buffer));
    CHECK(curail_stream_get_raw(stream, &raw));
    EXPECT(launch(raw, delete_tensor, tensor) == 0);
    CHECK(curail_stream_synchronize(stream, CURAIL_FOREVER, CURAIL_WAIT_DEFAULT));
    if (trims) CHECK(curail_context_trim(context));
    do CHECK(curail_inspect_pointer(page, &info));
    while (!trims && info.kind != CURAIL_MEMORY_ORDINARY);
    EXPECT(info.kind == CURAIL_MEMORY_ORDINARY);
    CHECK(curail_context_take_error(context, &error));
    EXPECT(error == CURAIL_ERROR_DRIVER);
}

int main(void) {
    CHECK(curail_context_primary(0, NULL, &context));
    CHECK(curail_stream_create(context, NULL, &stream));
    a_trim_gets_the_memory_that_another_threads_wait_releases();
    a_deleter_in_a_host_function_leaves_the_wait_to_another_thread(false);
    a_deleter_in_a_host_function_leaves_the_wait_to_another_thread(true);
    a_wait_is_made_again_whatever_its_error();
    a_wait_without_memory_frees_what_is_cached();
    a_wait_that_fails_is_made_again();
    CHECK(curail_stream_destroy(stream));
    CHECK(curail_context_close(context, CURAIL_FOREVER));
    puts("done");
    return 0;
}
