/* Calls every function with each kind of bad argument. The call must give the documented status and
 * a message, and write no output; and the same call without the mistake must then succeed.
 * Usage: test_misuse testing.ptx trace.json */
#include <string.h>

#include "fixture.h"

enum { POISON = 0xa5 };

typedef struct {
    const char *text;
    curail_status (*call)(int mistake);
    int mistake;
    curail_status expected;
} misuse;

/* The one struct of a call that starts with its size. What lies beyond that size is poison. */
static union {
    size_t size;
    unsigned char bytes[2 * sizeof(curail_race)];
} room, room_before;
static size_t known_size;
static bool is_option;
static objects out_before;

static void *growable(size_t size, bool option) {
    memset(&room, POISON, sizeof room);
    if (option) memset(&room, 0, size);
    is_option = option;
    room.size = known_size = size;
    return &room;
}

static void resize(size_t size) {
    if (is_option && size > known_size) memset(room.bytes + known_size, 0, size - known_size);
    memset(room.bytes + size, POISON, sizeof room - size);
    room.size = size;
}

static void remember_outputs(void) {
    out_before = out;
    room_before = room;
}

#include "misuse_calls.h"

static bool all_are(const unsigned char *bytes, size_t from, size_t to, unsigned char value) {
    while (from < to && bytes[from] == value) from++;
    return from >= to;
}

/* Some have been released by the call under test, which makes this fail harmlessly. */
static void release(objects *some) {
    curail_scope_end(some->scope);
    curail_capture_cancel(some->capture);
    curail_unmap(some->view);
    curail_slot_cancel(some->slot);
    curail_graph_destroy(some->graph);
    curail_pipeline_destroy(some->pipeline);
    curail_kernel_destroy(some->kernel);
    curail_module_destroy(some->module);
    curail_buffer_destroy(some->buffer);
    curail_event_destroy(some->event);
    curail_stream_destroy(some->stream);
    curail_context_destroy(some->context);
    memset(some, 0, sizeof *some);
}

/* What is wrong with the outcome of one call, or NULL. */
static const char *judge(const misuse *misuse, int mistake, curail_status expected) {
    growable(sizeof(size_t), true);
    curail_device_count(NULL);
    char stale[200];
    snprintf(stale, sizeof stale, "%s", curail_error_message());
    out.plain = POISON;

    curail_status status = misuse->call(mistake);
    if (status != expected) {
        printf("%s, not %s (%s)\n", curail_status_name(status), curail_status_name(expected),
               status == CURAIL_OK ? "" : curail_error_message());
        return mistake ? "the status is wrong" : "the good call fails";
    }
    bool room_is_intact = memcmp(&room, &room_before, sizeof room) == 0;
    if (status != CURAIL_OK) {
        bool is_stale = strcmp(curail_error_message(), stale) == 0;
        if (is_stale && misuse->call != call_device_count) return "there is no message";
        if (memcmp(&out, &out_before, sizeof out) != 0) return "an output was written";
        return room_is_intact ? NULL : "the struct was written";
    }
    if (is_option) return room_is_intact ? NULL : "the options were written";
    if (room.size != room_before.size) return "struct_size was changed";
    if (!all_are(room.bytes, known_size, room.size, 0)) return "unknown fields are not zero";
    return all_are(room.bytes, room.size, sizeof room, POISON) ? NULL : "the struct was overrun";
}

static void make_lasting_and_dead_objects(void) {
    curail_buffer_info info = {.struct_size = sizeof info};
    CHECK(curail_context_primary(0, NULL, &lasting_context));
    CHECK(curail_stream_create(lasting_context, NULL, &lasting_stream));
    CHECK(curail_module_load(lasting_context, testing_ptx, sizeof testing_ptx, &lasting_module));
    CHECK(curail_kernel_load(lasting_module, "add_scalar", &lasting_kernel));
    CHECK(curail_buffer_create(lasting_context, SIZE, NULL, &lasting_buffer));
    CHECK(curail_buffer_get_info(lasting_buffer, &info));
    device_memory = info.device_pointer;

    /* Their places in the tables go to the live ones. */
    live_context(), live_stream(), live_event(), live_module(), live_kernel();
    live_view(), live_slot(), live_graph(), live_scope();
    dead = live;
    release(&live);
}

int main(int argc, char **argv) {
    EXPECT(argc == 3);
    setvbuf(stdout, NULL, _IOLBF, 0);
    ptx_path = argv[1], trace_path = argv[2];
    make_lasting_and_dead_objects();

    int failures = 0;
    for (const misuse *misuse = MISUSES; misuse < MISUSES + COUNT(MISUSES); misuse++) {
        const char *complaint = judge(misuse, misuse->mistake, misuse->expected);
        release(&out);
        if (!complaint && misuse->mistake) complaint = judge(misuse, 0, CURAIL_OK);
        if (complaint) printf("    %s: %s\n", misuse->text, complaint);
        failures += complaint != NULL;
        release(&out);
        release(&live);
        CHECK(curail_trace_stop());
    }

    curail_status late;
    CHECK(curail_context_take_error(lasting_context, &late));
    CHECK(late);
    printf("%d of %zu calls went wrong\n", failures, COUNT(MISUSES));
    return failures != 0;
}
