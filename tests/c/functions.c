/* Calls every function with good arguments, and checks what it did. tests/c/run makes sure that
 * none is missing. Usage: test_functions testing.ptx trace.json */
#ifndef _WIN32
#include <poll.h>
#endif
#include <semaphore.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cases.h"

enum { WORDS = 1024, SIZE = WORDS * sizeof(uint32_t) };
#define WHOLE curail_whole

static curail_context *context;
static curail_stream *stream, *other;
static curail_kernel *add_scalar, *gate;
static curail_device_info device = {.struct_size = sizeof device};
static uint32_t ramp[WORDS];
static sem_t called;

static curail_buffer *allocate(curail_memory_kind kind, size_t size) {
    curail_buffer_options options = {.struct_size = sizeof options, .kind = kind, .zeroed = 1};
    curail_buffer *buffer;
    CHECK(curail_buffer_create(context, size, &options, &buffer));
    return buffer;
}

static curail_buffer_info describe(curail_buffer *buffer) {
    curail_buffer_info info = {.struct_size = sizeof info};
    CHECK(curail_buffer_get_info(buffer, &info));
    return info;
}

static curail_status add(curail_stream *on, curail_kernel *kernel, curail_buffer *in,
                         curail_buffer *out, uint32_t value) {
    uint64_t words = describe(in).size / sizeof(uint32_t);
    curail_launch_config config = curail_linear(words);
    curail_arg args[] = {curail_in(WHOLE(in)), curail_out(WHOLE(out)), CURAIL_VALUE(value),
                         CURAIL_VALUE(words)};
    return curail_launch(on, kernel, &config, args, COUNT(args));
}

static bool is_ramp(const uint32_t *words, uint32_t start) {
    for (uint32_t i = 0; i < WORDS; i++) {
        if (words[i] != start + i) return false;
    }
    return true;
}

static bool holds_ramp(curail_buffer *buffer, uint32_t start) {
    uint32_t words[WORDS];
    CHECK(curail_download(other, words, SIZE, WHOLE(buffer)));
    return is_ramp(words, start);
}

static curail_buffer *upload_ramp(curail_memory_kind kind) {
    curail_buffer *buffer = allocate(kind, SIZE);
    CHECK(curail_upload(stream, WHOLE(buffer), ramp, SIZE));
    return buffer;
}

static void on_release(void *user_data) { sem_post(user_data); }

static void on_success(curail_status status, void *user_data) {
    if (status == CURAIL_OK) sem_post(user_data);
}

static void test_library_and_devices(void) {
    EXPECT(curail_version() == CURAIL_VERSION);
    EXPECT(strcmp(curail_status_name(CURAIL_ERROR_BUSY), "CURAIL_ERROR_BUSY") == 0);
    EXPECT(strcmp(curail_status_name(1000), "unknown status") == 0);
    curail_note_site(NULL, 0);

    int count, value, (*get_version)(int *);
    curail_driver_info driver = {.struct_size = sizeof driver};
    CHECK(curail_driver_get_info(&driver));
    CHECK(curail_driver_get_symbol("cuDriverGetVersion", (void **)&get_version));
    EXPECT(get_version(&value) == 0 && value == driver.version && driver.path[0]);
    CHECK(curail_device_count(&count));
    EXPECT(curail_device_get_info(count, &device) == CURAIL_ERROR_NO_DEVICE);
    EXPECT(strstr(curail_error_message(), "no device") && curail_error_driver_code() == 0);
    CHECK(curail_device_get_info(0, &device));
    CHECK(curail_device_get_attribute(0, 16 /* The number of multiprocessors. */, &value));
    EXPECT(value > 0 && (uint32_t)value == device.multiprocessors && !device.primary_active);
    EXPECT(curail_device_get_attribute(0, 100000, &value) != CURAIL_OK);
    EXPECT(curail_error_driver_code() == 1);
}

static void test_contexts(void) {
    curail_context *borrowed, *separate, *found;
    struct CUctx_st *raw, *same, *current;
    curail_context_info info = {.struct_size = sizeof info};
    curail_context_options spinning = {.struct_size = sizeof spinning, .flags = 1};
    EXPECT(curail_context_primary(0, &spinning, &found) == CURAIL_ERROR_WRONG_CONTEXT);
    CHECK(curail_context_get_raw(context, &raw));
    CHECK(curail_context_borrow(raw, &borrowed));
    CHECK(curail_context_get_info(borrowed, &info));
    EXPECT(info.is_primary && info.device == 0);
    CHECK(curail_context_of(stream, &found));
    CHECK(curail_context_get_raw(found, &same));
    EXPECT(same == raw);
    CHECK(curail_context_destroy(found));
    EXPECT(curail_context_close(borrowed, CURAIL_TRY) == CURAIL_ERROR_BUSY);

    int (*get_current)(struct CUctx_st **);
    curail_scope *scope;
    CHECK(curail_driver_get_symbol("cuCtxGetCurrent", (void **)&get_current));
    CHECK(curail_context_separate(0, NULL, &separate));
    CHECK(curail_context_get_info(separate, &info));
    CHECK(curail_context_get_raw(separate, &same));
    CHECK(curail_context_enter(separate, &scope));
    EXPECT(!info.is_primary && get_current(&current) == 0 && current == same && same != raw);
    CHECK(curail_scope_end(scope));
    EXPECT(get_current(&current) == 0 && current == NULL);
    CHECK(curail_context_close(separate, CURAIL_FOREVER));
}

static void test_pools_and_staging(void) {
    static char large[4 << 20];
    curail_pool_stats pool = {.struct_size = sizeof pool};
    curail_staging_stats staging = {.struct_size = sizeof staging};
    size_t threads;
    CHECK(curail_set_transfer_threads(2));
    CHECK(curail_get_transfer_threads(&threads));
    CHECK(curail_context_set_pool_cap(context, CURAIL_MEMORY_DEVICE, 32 << 20));
    CHECK(curail_context_set_staging_limit(context, 16 << 20));

    curail_buffer *buffer = allocate(CURAIL_MEMORY_DEVICE, sizeof large);
    CHECK(curail_upload(stream, WHOLE(buffer), large, sizeof large));
    CHECK(curail_context_get_pool_stats(context, CURAIL_MEMORY_DEVICE, &pool));
    CHECK(curail_context_get_staging_stats(context, &staging));
    EXPECT(threads == 2 && pool.cap == 32 << 20 && pool.in_use == sizeof large);
    EXPECT(staging.limit == 16 << 20 && staging.held > 0 && staging.staged > 0);

    CHECK(curail_range_synchronize(WHOLE(buffer), CURAIL_WRITE, CURAIL_FOREVER, CURAIL_WAIT_SPIN));
    CHECK(curail_buffer_destroy(buffer));
    CHECK(curail_context_trim(context));
    CHECK(curail_context_get_pool_stats(context, CURAIL_MEMORY_DEVICE, &pool));
    EXPECT(pool.in_use == 0 && pool.pending == 0 && pool.cached == 0);
}

static void test_events_behind_a_gate(void) {
    curail_buffer *flag = allocate(CURAIL_MEMORY_PINNED, sizeof(uint32_t));
    curail_buffer_info where = describe(flag);
    uint64_t limit_ns = UINT64_C(20000000000), elapsed_ns;
    curail_launch_config config = curail_linear(1);
    curail_arg args[] = {CURAIL_VALUE(where.device_pointer), CURAIL_VALUE(limit_ns)};
    curail_event *start, *end, *borrowed, *later;
    struct CUevent_st *raw;
    int descriptor;
    CHECK(curail_event_record_timed(stream, &start));
    CHECK(curail_launch(stream, gate, &config, args, COUNT(args)));
    CHECK(curail_event_record_timed(stream, &end));
    CHECK(curail_event_get_raw(end, &raw));
    CHECK(curail_event_borrow(context, raw, &borrowed));
    CHECK(curail_stream_wait_event(other, borrowed));
    CHECK(curail_event_record(other, &later));
    CHECK(curail_event_on_complete(later, on_success, &called));
#ifdef _WIN32
    EXPECT(curail_event_create_descriptor(later, &descriptor) == CURAIL_ERROR_UNSUPPORTED);
#else
    CHECK(curail_event_create_descriptor(later, &descriptor));
    struct pollfd ready = {.fd = descriptor, .events = POLLIN};
#endif

    bool done, idle;
    EXPECT(curail_event_synchronize(later, 20000000, CURAIL_WAIT_SLEEP) == CURAIL_ERROR_TIMEOUT);
    EXPECT(curail_stream_synchronize(other, CURAIL_TRY, CURAIL_WAIT_DEFAULT) == CURAIL_ERROR_BUSY);
    EXPECT(curail_event_elapsed(start, end, &elapsed_ns) == CURAIL_ERROR_BUSY);
    CHECK(curail_event_query(borrowed, &done));
    CHECK(curail_stream_query(stream, &idle));
    EXPECT(!done && !idle && sem_trywait(&called) != 0);
#ifndef _WIN32
    EXPECT(poll(&ready, 1, 0) == 0);
#endif

    *(volatile uint32_t *)where.host_pointer = 1;
#ifndef _WIN32
    EXPECT(poll(&ready, 1, -1) == 1 && close(ready.fd) == 0);
#endif
    EXPECT(sem_wait(&called) == 0);
    CHECK(curail_event_query(borrowed, &done));
    CHECK(curail_stream_query(stream, &idle));
    CHECK(curail_event_elapsed(start, end, &elapsed_ns));
    EXPECT(done && idle && elapsed_ns > 0);

    curail_event *events[] = {borrowed, start, end, later};
    for (size_t i = 0; i < COUNT(events); i++) CHECK(curail_event_destroy(events[i]));
    CHECK(curail_buffer_destroy(flag));
}

static void test_manual_order(void) {
    int (*record)(struct CUevent_st *, struct CUstream_st *);
    struct CUevent_st *raw_event;
    struct CUstream_st *raw_stream;
    curail_event *event;
    curail_scope *scope;
    curail_race race = {.struct_size = sizeof race};
    curail_buffer *buffer = allocate(CURAIL_MEMORY_DEVICE, SIZE);
    CHECK(curail_buffer_set_policy(buffer, CURAIL_POLICY_MANUAL));
    CHECK(curail_check_start());
    CHECK(curail_upload(stream, WHOLE(buffer), ramp, SIZE));
    CHECK(curail_stream_wait_stream(other, stream));
    EXPECT(holds_ramp(buffer, 0));
    CHECK(curail_check_stop());
    CHECK(curail_check_take_race(&race));
    EXPECT(race.count == 0);

    CHECK(add(stream, add_scalar, buffer, buffer, 4));
    CHECK(curail_driver_get_symbol("cuEventRecord", (void **)&record));
    CHECK(curail_event_create_unrecorded(context, &event));
    CHECK(curail_event_get_raw(event, &raw_event));
    CHECK(curail_stream_get_raw(stream, &raw_stream));
    CHECK(curail_scope_begin(stream, NULL, 0, &scope));
    EXPECT(record(raw_event, raw_stream) == 0);
    CHECK(curail_scope_end(scope));
    CHECK(curail_stream_wait_event(other, event));
    EXPECT(holds_ramp(buffer, 4));
    CHECK(curail_event_destroy(event));
    CHECK(curail_buffer_destroy(buffer));
}

static void test_copies(void) {
    enum { HALF = SIZE / 2, ROW = 256, ROWS = SIZE / ROW };
    uint32_t words[WORDS] = {0}, pattern = 0x01020304;
    curail_buffer *a = upload_ramp(CURAIL_MEMORY_DEVICE), *b = allocate(CURAIL_MEMORY_PINNED, SIZE);
    CHECK(curail_copy(other, WHOLE(b), WHOLE(a)));
    CHECK(curail_fill(stream, curail_part(a, 4, 8), &pattern, sizeof pattern));
    EXPECT(holds_ramp(b, 0));
    CHECK(curail_snapshot(stream, WHOLE(b), WHOLE(a)));
    CHECK(curail_download(other, words, SIZE, WHOLE(b)));
    EXPECT(words[0] == 0 && words[1] == pattern && words[2] == pattern && words[3] == 3);

    size_t pitch;
    curail_buffer *image;
    CHECK(curail_buffer_create_pitched(context, ROW + 1, ROWS, NULL, &pitch, &image));
    curail_rect in = {ROW, ROWS, pitch, ROW, 0}, out = {ROW, ROWS, ROW, pitch, 0};
    CHECK(curail_upload_2d(stream, WHOLE(image), ramp, SIZE, &in));
    CHECK(curail_copy_2d(other, WHOLE(a), WHOLE(image), &out));
    CHECK(curail_download_2d(other, words, SIZE, WHOLE(image), &out));
    EXPECT(pitch > ROW && is_ramp(words, 0) && holds_ramp(a, 0));

    /* The upload and the copy each swap the halves. */
    curail_range front = curail_part(a, 0, HALF), back = curail_part(a, HALF, HALF);
    curail_range low = curail_part(image, 0, HALF), high = curail_part(image, HALF, HALF);
    curail_upload_item ups[] = {{back, ramp, HALF, 0}, {front, ramp + WORDS / 2, HALF, 0}};
    curail_copy_item copies[] = {{low, back, 0}, {high, front, 0}};
    curail_download_item downs[] = {{words, HALF, low, 0}, {words + WORDS / 2, HALF, high, 0}};
    memset(words, 0, SIZE);
    CHECK(curail_upload_batch(stream, ups, COUNT(ups)));
    CHECK(curail_copy_batch(other, copies, COUNT(copies)));
    CHECK(curail_download_batch(stream, downs, COUNT(downs)));
    EXPECT(is_ramp(words, 0));
    CHECK(curail_buffer_destroy(image));
    CHECK(curail_buffer_destroy(b));
    CHECK(curail_buffer_destroy(a));
}

static void on_done(curail_status status, void *semaphore) {
    CHECK(status);
    sem_post(semaphore);
}

static void on_mapped(curail_status status, curail_view view, void *semaphore) {
    EXPECT(status == CURAIL_OK && view.size == SIZE && is_ramp(view.data, 1));
    CHECK(curail_unmap(view));
    sem_post(semaphore);
}

static void test_callback_transfers_and_files(const char *path) {
    uint32_t words[WORDS];
    curail_upload_method method;
    curail_buffer *a = allocate(CURAIL_MEMORY_PINNED, SIZE), *b = allocate(CURAIL_MEMORY_DEVICE, SIZE);
    CHECK(curail_upload_async(stream, WHOLE(a), ramp, SIZE, on_done, &called));
    CHECK(curail_download_async(other, words, SIZE, WHOLE(a), on_done, &called));
    CHECK(add(stream, add_scalar, a, a, 1));
    CHECK(curail_map_async(WHOLE(a), CURAIL_READ, on_mapped, &called));
    for (int i = 0; i < 3; i++) EXPECT(sem_wait(&called) == 0);
    EXPECT(is_ramp(words, 0));

    curail_file_item written = {WHOLE(a), 3, 0}, read = {WHOLE(b), 3, 0}, too_far = {WHOLE(b), 1 << 30, 0};
    CHECK(curail_download_file(stream, path, &written, 1));
    CHECK(curail_upload_file(other, path, &read, 1));
    EXPECT(curail_upload_file(other, path, &too_far, 1) == CURAIL_ERROR_IO);
    EXPECT(strstr(curail_error_message(), path) && holds_ramp(b, 1));

    CHECK(curail_set_upload_method(CURAIL_UPLOAD_CACHED));
    CHECK(curail_get_upload_method(&method));
    EXPECT(method == CURAIL_UPLOAD_CACHED);
    CHECK(curail_buffer_destroy(b));
    CHECK(curail_buffer_destroy(a));
}

static void test_out_of_order_stream(void) {
    const curail_stream_options options = {.struct_size = sizeof options, .out_of_order = 1};
    uint32_t results[3][WORDS];
    curail_stream *unordered;
    curail_pending_download *first;
    struct CUstream_st *raw;
    bool is_out_of_order;
    CHECK(curail_stream_create(context, &options, &unordered));
    for (uint32_t frame = 0; frame < 3; frame++) {
        curail_buffer *image = allocate(CURAIL_MEMORY_DEVICE, SIZE);
        CHECK(curail_upload(unordered, WHOLE(image), ramp, SIZE));
        CHECK(add(unordered, add_scalar, image, image, frame));
        CHECK(curail_download_later(unordered, results[frame], SIZE, WHOLE(image), frame ? NULL : &first));
        CHECK(curail_buffer_destroy(image));
    }
    CHECK(curail_pending_download_wait(first, CURAIL_FOREVER));
    EXPECT(is_ramp(results[0], 0));
    CHECK(curail_pending_download_destroy(first));
    CHECK(curail_stream_synchronize(unordered, CURAIL_FOREVER, CURAIL_WAIT_DEFAULT));
    EXPECT(is_ramp(results[1], 1) && is_ramp(results[2], 2));

    CHECK(curail_stream_is_out_of_order(unordered, &is_out_of_order));
    EXPECT(is_out_of_order);
    CHECK(curail_stream_get_raw(unordered, &raw));
    CHECK(curail_stream_is_out_of_order(unordered, &is_out_of_order));
    EXPECT(!is_out_of_order);
    CHECK(curail_stream_destroy(unordered));
}

static void double_first(curail_status status, void *words) {
    if (status == CURAIL_OK) *(uint32_t *)words *= 2;
}

static void test_managed_memory(void) {
    bool prefetched, advised;
    curail_view view;
    curail_buffer *buffer = upload_ramp(CURAIL_MEMORY_MANAGED);
    curail_use use = curail_writes(WHOLE(buffer));
    CHECK(curail_prefetch(stream, WHOLE(buffer), 0, &prefetched));
    CHECK(curail_advise(WHOLE(buffer), CURAIL_ADVICE_PREFERRED_LOCATION, CURAIL_HOST, &advised));
    EXPECT(prefetched == device.concurrent_managed_access && advised == prefetched);
    CHECK(curail_attach(stream, buffer, CURAIL_ATTACH_GLOBAL));
    CHECK(add(stream, add_scalar, buffer, buffer, 21));
    CHECK(curail_host_function(other, &use, 1, double_first, describe(buffer).host_pointer));

    CHECK(curail_map(curail_part(buffer, 0, 8), CURAIL_READ, CURAIL_FOREVER, &view));
    EXPECT(view.size == 8 && ((uint32_t *)view.data)[0] == 42 && ((uint32_t *)view.data)[1] == 22);
    EXPECT(add(stream, add_scalar, buffer, buffer, 1) == CURAIL_ERROR_BUSY);
    CHECK(curail_unmap(view));
    CHECK(curail_buffer_destroy(buffer));
}

static void test_borrowing_and_inspecting(void) {
    curail_stream *borrowed;
    curail_buffer *owner = upload_ramp(CURAIL_MEMORY_PINNED), *buffer;
    const void *address = describe(owner).device_pointer;
    struct CUstream_st *raw;
    curail_stream_info whose = {.struct_size = sizeof whose};
    curail_pointer_info what = {.struct_size = sizeof what};
    CHECK(curail_stream_synchronize(stream, CURAIL_FOREVER, CURAIL_WAIT_DEFAULT));
    CHECK(curail_stream_get_raw(stream, &raw));
    CHECK(curail_inspect_stream(raw, &whose));
    CHECK(curail_inspect_pointer(address, &what));
    EXPECT(whose.is_primary && what.kind == CURAIL_MEMORY_PINNED && what.context == whose.context);
    CHECK(curail_inspect_together(raw, &address, 1));
    CHECK(curail_inspect_pointer(ramp, &what));
    EXPECT(what.kind == CURAIL_MEMORY_ORDINARY && what.device == -1);

    CHECK(curail_stream_borrow(context, raw, &borrowed));
    CHECK(curail_buffer_borrow(context, (void *)address, SIZE, on_release, &called, &buffer));
    CHECK(add(borrowed, add_scalar, buffer, buffer, 5));
    CHECK(curail_stream_destroy(borrowed));
    CHECK(curail_buffer_destroy(buffer));
    EXPECT(sem_wait(&called) == 0 && holds_ramp(owner, 5));

    static _Alignas(4096) uint32_t page[WORDS];
    curail_status status =
        curail_buffer_register(context, page, SIZE, on_release, &called, &buffer);
    EXPECT(status == (device.host_registration ? CURAIL_OK : CURAIL_ERROR_UNSUPPORTED));
    if (status == CURAIL_OK) {
        CHECK(curail_copy(stream, WHOLE(buffer), WHOLE(owner)));
        CHECK(curail_buffer_destroy(buffer));
        EXPECT(sem_wait(&called) == 0 && is_ramp(page, 5));
    }
    CHECK(curail_buffer_destroy(owner));

    curail_scope *scope, *second;
    CHECK(curail_buffer_create_opaque(context, 1, on_release, &called, &buffer));
    curail_use use = curail_writes(WHOLE(buffer));
    CHECK(curail_scope_begin(stream, &use, 1, &scope));
    EXPECT(curail_scope_begin(other, &use, 1, &second) == CURAIL_ERROR_BUSY);
    CHECK(curail_scope_end(scope));
    CHECK(curail_buffer_destroy(buffer));
    EXPECT(sem_wait(&called) == 0);
}

static void test_modules_and_labels(const char *ptx_path) {
    curail_module *module, *borrowed;
    curail_kernel *kernel, *wrapped;
    struct CUmod_st *raw_module;
    struct CUfunc_st *raw_kernel;
    EXPECT(curail_module_load(context, "not PTX", 7, &module) == CURAIL_ERROR_INVALID_CODE);
    EXPECT(curail_module_load_file(context, "", &module) == CURAIL_ERROR_IO);
    CHECK(curail_module_load_file(context, ptx_path, &module));
    CHECK(curail_module_get_raw(module, &raw_module));
    CHECK(curail_module_borrow(context, raw_module, &borrowed));
    EXPECT(curail_kernel_load(borrowed, "absent", &kernel) == CURAIL_ERROR_NOT_FOUND);
    CHECK(curail_kernel_load(borrowed, "add_scalar", &kernel));
    CHECK(curail_kernel_get_raw(kernel, &raw_kernel));
    CHECK(curail_kernel_borrow(context, raw_kernel, &wrapped));
    curail_buffer *buffer = upload_ramp(CURAIL_MEMORY_DEVICE);
    CHECK(add(stream, wrapped, buffer, buffer, 6));
    EXPECT(holds_ramp(buffer, 6));

    char label[5];
    CHECK(curail_set_label(buffer, "caf\xc3\xa9"));
    CHECK(curail_get_label(buffer, label, sizeof label));
    EXPECT(strcmp(label, "caf") == 0);
    CHECK(curail_buffer_destroy(buffer));
    CHECK(curail_kernel_destroy(wrapped));
    CHECK(curail_kernel_destroy(kernel));
    CHECK(curail_module_destroy(borrowed));
    CHECK(curail_module_destroy(module));
}

static curail_status add_to_chunk(const curail_chunk *chunk, void *value) {
    return add(chunk->stream, add_scalar, chunk->input, chunk->output, *(uint32_t *)value);
}

static void test_pipeline(void) {
    curail_pipeline_options options = {.struct_size = sizeof options, .depth = 2};
    curail_pipeline *pipeline;
    curail_slot dropped, slot, third;
    uint32_t words[WORDS], value = 9;
    size_t size;
    CHECK(curail_pipeline_create(context, SIZE, SIZE, &options, &pipeline));
    CHECK(curail_pipeline_acquire(pipeline, CURAIL_TRY, &dropped));
    CHECK(curail_pipeline_acquire(pipeline, CURAIL_TRY, &slot));
    EXPECT(curail_pipeline_acquire(pipeline, CURAIL_TRY, &third) == CURAIL_ERROR_BUSY);
    CHECK(curail_slot_cancel(dropped));
    CHECK(curail_slot_upload(slot, ramp, SIZE));
    CHECK(add(slot.stream, add_scalar, slot.input, slot.output, 8));
    CHECK(curail_slot_submit(slot, SIZE));
    CHECK(curail_pipeline_close(pipeline));
    CHECK(curail_pipeline_receive(pipeline, words, SIZE, CURAIL_FOREVER, &size));
    EXPECT(size == SIZE && is_ramp(words, 8));
    EXPECT(curail_pipeline_receive(pipeline, words, SIZE, CURAIL_TRY, NULL) == CURAIL_ERROR_CLOSED);
    CHECK(curail_pipeline_destroy(pipeline));

    CHECK(curail_process(context, ramp, SIZE, words, SIZE, WORDS, add_to_chunk, &value));
    EXPECT(is_ramp(words, value));
}

static void test_graphs(void) {
    curail_stream *streams[] = {stream, other};
    curail_capture *capture;
    curail_graph *graph;
    struct CUgraphExec_st *raw = NULL;
    curail_buffer *buffer = upload_ramp(CURAIL_MEMORY_DEVICE);
    CHECK(curail_capture_begin(streams, 1, &capture));
    CHECK(add(stream, add_scalar, buffer, buffer, 100));
    CHECK(curail_capture_cancel(capture));

    CHECK(curail_capture_begin(streams, COUNT(streams), &capture));
    CHECK(add(stream, add_scalar, buffer, buffer, 1));
    CHECK(add(other, add_scalar, buffer, buffer, 2));
    CHECK(curail_capture_end(capture, &graph));
    CHECK(curail_graph_get_raw(graph, &raw));
    EXPECT(raw != NULL && holds_ramp(buffer, 0));
    CHECK(curail_replay(stream, graph));
    CHECK(curail_replay(other, graph));
    CHECK(curail_graph_destroy(graph));
    EXPECT(holds_ramp(buffer, 6));
    CHECK(curail_buffer_destroy(buffer));
}

static bool file_holds(const char *path, const char *wanted) {
    static char text[1 << 16];
    FILE *file = fopen(path, "r");
    EXPECT(file != NULL);
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
    return strstr(text, wanted) != NULL;
}

static void test_trace(const char *path) {
    CHECK(curail_trace_start(path));
    curail_buffer *buffer = upload_ramp(CURAIL_MEMORY_DEVICE);
    CHECK(curail_trace_flush());
    EXPECT(file_holds(path, "traceEvents") && !file_holds(path, "add_scalar"));
    CHECK(add(stream, add_scalar, buffer, buffer, 1));
    CHECK(curail_stream_synchronize(stream, CURAIL_FOREVER, CURAIL_WAIT_DEFAULT));
    CHECK(curail_trace_stop());
    EXPECT(file_holds(path, "add_scalar") && file_holds(path, __FILE__));
    CHECK(curail_buffer_destroy(buffer));
}

static void test_arrays_and_textures(void) {
    curail_array_options shape = {sizeof shape, {CURAIL_CHANNEL_U32, 1}, 32, 32, 0, 0, 1, 0};
    curail_buffer *array, *lent, *out = allocate(CURAIL_MEMORY_DEVICE, SIZE);
    CHECK(curail_buffer_create_array(context, &shape, &array));
    EXPECT(describe(array).kind == CURAIL_MEMORY_ARRAY && describe(array).pitch == 128);
    shape.format.channels = 3;
    EXPECT(curail_buffer_create_array(context, &shape, &lent) == CURAIL_ERROR_UNSUPPORTED);
    EXPECT(strstr(curail_error_message(), "3 x U32"));

    uint32_t side = 32, value = 9, words[WORDS];
    curail_volume halves = {{128, 16, 0, 0, 0}, 2, SIZE / 2, SIZE / 2, 0};
    curail_texture *texture, *lent_texture;
    curail_surface *surface, *lent_surface;
    unsigned long long raw_texture, raw_surface;
    CHECK(curail_upload_3d(stream, WHOLE(array), ramp, SIZE, &halves));
    CHECK(curail_texture_create(WHOLE(array), NULL, &texture));
    CHECK(curail_surface_create(WHOLE(array), &surface));
    CHECK(curail_texture_get_raw(texture, &raw_texture));
    CHECK(curail_surface_get_raw(surface, &raw_surface));
    CHECK(curail_texture_borrow(WHOLE(array), raw_texture, &lent_texture));
    CHECK(curail_surface_borrow(WHOLE(array), raw_surface, &lent_surface));

    curail_kernel *writer = load_kernel(context, "add_to_surface");
    curail_kernel *reader = load_kernel(context, "read_texture");
    curail_launch_config config = curail_linear(WORDS);
    curail_arg adding[] = {curail_out_surface(lent_surface), CURAIL_VALUE(side), CURAIL_VALUE(side),
                           CURAIL_VALUE(value)};
    curail_arg reading[] = {curail_in_texture(lent_texture), curail_out(WHOLE(out)),
                            CURAIL_VALUE(side), CURAIL_VALUE(side)};
    CHECK(curail_launch(other, writer, &config, adding, COUNT(adding)));
    CHECK(curail_launch(stream, reader, &config, reading, COUNT(reading)));
    CHECK(curail_texture_destroy(lent_texture));
    CHECK(curail_surface_destroy(lent_surface));
    CHECK(curail_texture_destroy(texture));
    CHECK(curail_surface_destroy(surface));
    EXPECT(curail_launch(stream, reader, &config, reading, 4) == CURAIL_ERROR_INVALID_HANDLE);
    EXPECT(holds_ramp(out, 9));

    curail_format any = {CURAIL_CHANNEL_NONE, 0};
    CHECK(curail_buffer_borrow_array(context, describe(array).array, any, on_release, &called, &lent));
    CHECK(curail_copy_3d(stream, WHOLE(out), WHOLE(lent), &halves));
    CHECK(curail_download_3d(other, words, SIZE, WHOLE(out), &halves));
    CHECK(curail_buffer_destroy(lent));
    EXPECT(is_ramp(words, 9) && sem_wait(&called) == 0);
    CHECK(curail_kernel_destroy(writer));
    CHECK(curail_kernel_destroy(reader));
    CHECK(curail_buffer_destroy(array));
    CHECK(curail_buffer_destroy(out));
}

static void test_variables_and_raw_launches(void) {
    curail_module *module;
    curail_kernel *kernel;
    curail_buffer *step, *totals;
    struct CUfunc_st *raw;
    CHECK(curail_module_load(context, testing_ptx, sizeof testing_ptx, &module));
    CHECK(curail_kernel_load(module, "advance_totals", &kernel));
    CHECK(curail_kernel_get_raw(kernel, &raw));
    CHECK(curail_module_get_global(module, "totals", &totals));
    CHECK(curail_buffer_borrow_variable(context, describe(totals).device_pointer, 16, &step));
    CHECK(curail_buffer_destroy(step));
    CHECK(curail_module_get_global(module, "step", &step));

    uint32_t sums[4];
    curail_launch_config config = curail_linear(4);
    curail_occupancy occupancy = {.struct_size = sizeof occupancy};
    curail_arg uses[] = {curail_indirect(curail_reads(WHOLE(step))),
                         curail_indirect(curail_writes(WHOLE(totals)))};
    CHECK(curail_kernel_get_occupancy(kernel, &config, &occupancy));
    EXPECT(occupancy.blocks == occupancy.blocks_per_multiprocessor * device.multiprocessors);
    CHECK(curail_launch_raw(stream, raw, &config, uses, COUNT(uses)));
    CHECK(curail_download(other, sums, sizeof sums, WHOLE(totals)));
    EXPECT(sums[3] == 7);
    CHECK(curail_buffer_destroy(step));
    CHECK(curail_buffer_destroy(totals));
    CHECK(curail_kernel_destroy(kernel));
    CHECK(curail_module_destroy(module));
}

static void test_changing_graphs(void) {
    curail_buffer *numbers = upload_ramp(CURAIL_MEMORY_DEVICE);
    curail_capture *capture;
    curail_graph *graph, *lent;
    CHECK(curail_capture_begin(&stream, 1, &capture));
    CHECK(curail_capture_end(capture, &graph));
    for (uint32_t value = 1; value <= 2; value++) {
        bool in_place;
        CHECK(curail_capture_begin(&stream, 1, &capture));
        CHECK(add(stream, add_scalar, numbers, numbers, value));
        CHECK(curail_capture_update(capture, graph, &in_place));
        EXPECT(in_place == (value == 2));
    }
    struct CUgraphExec_st *raw;
    struct CUgraph_st *source = NULL;
    curail_use use = curail_writes(WHOLE(numbers));
    CHECK(curail_graph_get_raw(graph, &raw));
    CHECK(curail_graph_get_raw_template(graph, &source));
    CHECK(curail_graph_borrow(context, raw, &use, 1, &lent));
    CHECK(curail_replay(stream, lent));
    EXPECT(source && holds_ramp(numbers, 2));
    CHECK(curail_graph_destroy(lent));
    CHECK(curail_graph_destroy(graph));
    CHECK(curail_buffer_destroy(numbers));
}

static void test_frames_in_planes_and_in_place(void) {
    curail_pipeline *pipeline;
    curail_slot slot;
    curail_view view;
    CHECK(curail_pipeline_create(context, SIZE, SIZE, NULL, &pipeline));
    CHECK(curail_pipeline_acquire(pipeline, CURAIL_TRY, &slot));
    CHECK(curail_slot_map(slot, CURAIL_FOREVER, &view));
    memcpy(view.data, ramp, SIZE / 2);
    CHECK(curail_unmap(view));
    CHECK(curail_slot_upload_mapped(slot, SIZE / 2));
    curail_plane rest = {ramp + WORDS / 2, SIZE / 2, SIZE / 2, {64, SIZE / 128, 0, 0, 0}, 0};
    CHECK(curail_slot_upload_planes(slot, &rest, 1));
    CHECK(add(slot.stream, add_scalar, slot.input, slot.output, 4));
    CHECK(curail_slot_submit(slot, SIZE));
    CHECK(curail_pipeline_receive_mapped(pipeline, CURAIL_FOREVER, &view));
    CHECK(curail_pipeline_destroy(pipeline));
    EXPECT(view.size == SIZE && is_ramp(view.data, 4));
    CHECK(curail_unmap(view));
}

static void test_the_whole_context(void) {
    int least, greatest;
    bool idle;
    CHECK(curail_context_get_priority_range(context, &least, &greatest));
    EXPECT(greatest < least);
    CHECK(curail_context_enable_peer_access(context, context));

    curail_view view;
    curail_buffer *numbers = upload_ramp(CURAIL_MEMORY_PINNED);
    CHECK(curail_context_synchronize(context, CURAIL_FOREVER, CURAIL_WAIT_DEFAULT));
    CHECK(curail_stream_query(stream, &idle));
    CHECK(curail_map(WHOLE(numbers), CURAIL_READ, CURAIL_TRY, &view));
    CHECK(curail_buffer_set_busy_timeout(numbers, CURAIL_FOREVER));
    EXPECT(idle && add(stream, add_scalar, numbers, numbers, 1) == CURAIL_ERROR_WRONG_THREAD);
    CHECK(curail_unmap(view));
    CHECK(curail_buffer_destroy(numbers));
}

static void test_tensors(curail_dlpack_form form) {
    curail_buffer *ours = upload_ramp(CURAIL_MEMORY_DEVICE), *imported;
    curail_tensor_layout layout = {.struct_size = sizeof layout, .type_code = 1, .bits = 32,
                                   .dimensions = 2, .shape = {2, WORDS / 2}};
    curail_tensor_layout back = {.struct_size = sizeof back};
    void *tensor;
    CHECK(curail_tensor_export(other, WHOLE(ours), &layout, form, &tensor));
    CHECK(curail_buffer_destroy(ours));
    CHECK(curail_tensor_import(other, tensor, form, &back, &imported));
    EXPECT(back.dimensions == 2 && back.strides[0] == WORDS / 2 && back.strides[1] == 1);
    EXPECT(back.lanes == 1 && !back.read_only && holds_ramp(imported, 0));
    CHECK(curail_buffer_destroy(imported));
}

/* Destroying such a buffer waits for its deleted tensors itself, so the memory can be registered again at once. */
static void test_tensors_over_registered_memory(void) {
    enum { ROUNDS = 6 };
    struct versioned_tensor {
        uint32_t version[2];
        void *manager;
        void (*deleter)(struct versioned_tensor *);
    };
    curail_tensor_layout layout = {.struct_size = sizeof layout, .bits = 8, .dimensions = 1, .shape = {SIZE}};
    void *memory = malloc(SIZE), *tensor;
    time_t start = time(NULL);
    for (int round = 0; round < ROUNDS; round++) {
        curail_buffer *buffer;
        CHECK(curail_buffer_register(context, memory, SIZE, NULL, NULL, &buffer));
        CHECK(curail_tensor_export(other, WHOLE(buffer), &layout, CURAIL_DLPACK_VERSIONED, &tensor));
        ((struct versioned_tensor *)tensor)->deleter(tensor);
        CHECK(curail_buffer_destroy(buffer));
    }
    EXPECT(difftime(time(NULL), start) < ROUNDS);
    free(memory);
}

#ifdef _WIN32
static void test_sharing(const char *path) {
    curail_publisher *publisher = NULL;
    EXPECT(curail_publisher_create(context, path, SIZE, NULL, &publisher) == CURAIL_ERROR_UNSUPPORTED);
    EXPECT(!publisher && strstr(curail_error_message(), "only on Linux"));
    CHECK(curail_publisher_destroy(NULL));
}
#else
static void test_shareable_buffers(curail_buffer *shareable) {
    int descriptor;
    curail_buffer *imported, *plain = allocate(CURAIL_MEMORY_DEVICE, SIZE);
    CHECK(curail_upload(stream, WHOLE(shareable), ramp, SIZE));
    CHECK(curail_stream_synchronize(stream, CURAIL_FOREVER, CURAIL_WAIT_DEFAULT));
    CHECK(curail_buffer_export(shareable, &descriptor));
    CHECK(curail_buffer_destroy(shareable));
    CHECK(curail_buffer_import(context, descriptor, SIZE, &imported));
    EXPECT(close(descriptor) == 0 && holds_ramp(imported, 0));
    CHECK(curail_buffer_destroy(imported));

    curail_ipc_handle handle;
    if (!device.integrated) {
        CHECK(curail_buffer_export_ipc(curail_part(plain, 8, 4), &handle));
        EXPECT(handle.size == 4 && handle.offset % 256 == 8);
        EXPECT(curail_buffer_import_ipc(context, &handle, &imported) == CURAIL_ERROR_INVALID_ARGUMENT);
    }
    CHECK(curail_buffer_destroy(plain));
}

static void test_a_channel(const char *path) {
    size_t count;
    curail_buffer *slot;
    curail_publisher *publisher;
    curail_subscriber *subscriber;
    curail_frame frame = {.struct_size = sizeof frame};
    curail_publisher_options options = {.struct_size = sizeof options, .slots = 2};
    struct pollfd both[2] = {{.events = POLLIN}, {.events = POLLIN}};
    CHECK(curail_publisher_create(context, path, SIZE, &options, &publisher));
    CHECK(curail_subscriber_connect(context, path, CURAIL_DELIVER_LATEST, CURAIL_FOREVER, &subscriber));
    CHECK(curail_subscriber_destroy(subscriber));
    CHECK(curail_subscriber_connect_to_user(context, path, geteuid(), CURAIL_DELIVER_LATEST, CURAIL_FOREVER,
                                            &subscriber));
    CHECK(curail_publisher_wait_for_subscribers(publisher, 1, CURAIL_TRY));
    do CHECK(curail_publisher_count_subscribers(publisher, &count));
    while (count > 1);
    CHECK(curail_publisher_get_descriptor(publisher, &both[0].fd));
    CHECK(curail_subscriber_get_descriptor(subscriber, &both[1].fd));
    EXPECT(count == 1 && poll(both, 2, 0) == 1 && both[0].revents);

    CHECK(curail_publisher_acquire(publisher, CURAIL_TRY, &slot));
    EXPECT(curail_buffer_destroy(slot) == CURAIL_ERROR_INVALID_ARGUMENT);
    CHECK(curail_publisher_cancel(publisher, slot));
    CHECK(curail_publisher_acquire(publisher, CURAIL_TRY, &slot));
    CHECK(curail_upload(stream, WHOLE(slot), ramp, SIZE));
    CHECK(curail_publisher_publish(publisher, slot, SIZE, 77, "RGB", 3));
    EXPECT(curail_upload(stream, WHOLE(slot), ramp, SIZE) == CURAIL_ERROR_INVALID_HANDLE);
    CHECK(curail_publisher_close(publisher, CURAIL_FOREVER));
    CHECK(curail_publisher_destroy(publisher));

    CHECK(curail_subscriber_receive(subscriber, CURAIL_TRY, &frame));
    EXPECT(curail_subscriber_receive(subscriber, CURAIL_TRY, &frame) == CURAIL_ERROR_CLOSED);
    CHECK(curail_subscriber_destroy(subscriber));
    EXPECT(frame.size == SIZE && frame.timestamp == 77 && !strcmp((char *)frame.metadata, "RGB"));
    EXPECT(holds_ramp(frame.buffer, 0));
    CHECK(curail_buffer_destroy(frame.buffer));
}

static void test_sharing(const char *file) {
    char path[200];
    curail_buffer *shareable;
    curail_buffer_options options = {.struct_size = sizeof options, .shareable = 1};
    curail_status status = curail_buffer_create(context, SIZE, &options, &shareable);
    if (status == CURAIL_ERROR_UNSUPPORTED && !device.concurrent_managed_access) {
        puts("SKIPPED sharing: the device cannot export its memory");
        return;
    }
    CHECK(status);
    test_shareable_buffers(shareable);
    snprintf(path, sizeof path, "%s.socket", file);
    test_a_channel(path);
}
#endif

int main(int argc, char **argv) {
    EXPECT(argc == 3 && sem_init(&called, 0, 0) == 0);
    for (uint32_t i = 0; i < WORDS; i++) ramp[i] = i;
    test_library_and_devices();

    CHECK(curail_context_primary(0, NULL, &context));
    CHECK(curail_stream_create(context, NULL, &stream));
    CHECK(curail_stream_create(context, NULL, &other));
    add_scalar = load_kernel(context, "add_scalar");
    gate = load_kernel(context, "wait_for_flag");
    test_contexts();
    test_pools_and_staging();
    test_events_behind_a_gate();
    test_manual_order();
    test_copies();
    test_callback_transfers_and_files(argv[2]);
    test_out_of_order_stream();
    test_managed_memory();
    test_borrowing_and_inspecting();
    test_modules_and_labels(argv[1]);
    test_pipeline();
    test_graphs();
    test_arrays_and_textures();
    test_variables_and_raw_launches();
    test_changing_graphs();
    test_frames_in_planes_and_in_place();
    test_the_whole_context();
    if (device.host_registration) test_tensors_over_registered_memory();
    test_tensors(CURAIL_DLPACK_VERSIONED);
    test_tensors(CURAIL_DLPACK_UNVERSIONED);
    test_sharing(argv[2]);
    test_trace(argv[2]);

    curail_status late;
    CHECK(curail_context_check_health(context));
    CHECK(curail_context_take_error(context, &late));
    CHECK(late);
    CHECK(curail_kernel_destroy(gate));
    CHECK(curail_kernel_destroy(add_scalar));
    CHECK(curail_stream_destroy(other));
    CHECK(curail_stream_destroy(stream));
    CHECK(curail_context_close(context, CURAIL_FOREVER));
    return 0;
}
