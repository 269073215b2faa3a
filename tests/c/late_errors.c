/* What must be settled before a call returns, because the caller could not learn of it later.
 * Usage: test_late_errors FILE */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cases.h"

enum { SIZE = 4096 };

static curail_context *context;
static curail_stream *stream;
static struct stat on_full_disk;

/* Stands in for the C library's, and fails for one file as NFS does on a full disk. */
int close(int descriptor) {
    struct stat file;
    bool is_lost = fstat(descriptor, &file) == 0 && file.st_ino == on_full_disk.st_ino &&
                   file.st_dev == on_full_disk.st_dev;
    int result = (int)syscall(SYS_close, descriptor);
    if (is_lost) errno = ENOSPC;
    return is_lost ? -1 : result;
}

static void a_download_reports_the_error_of_close(const char *path) {
    curail_buffer *buffer;
    CHECK(curail_buffer_create(context, SIZE, NULL, &buffer));
    curail_file_item item = {.range = curail_whole(buffer)};
    CHECK(curail_download_file(stream, path, &item, 1));
    EXPECT(stat(path, &on_full_disk) == 0);
    EXPECT(curail_download_file(stream, path, &item, 1) == CURAIL_ERROR_IO);
    EXPECT(strstr(curail_error_message(), path) && strstr(curail_error_message(), "No space"));
    CHECK(curail_buffer_destroy(buffer));
}

static void ignore(curail_status status, void *user_data) { (void)status, (void)user_data; }

static void memory_without_a_hook_is_unpinned_when_its_buffer_is_destroyed(void) {
    static _Alignas(4096) unsigned char page[SIZE];
    curail_pointer_info info = {.struct_size = sizeof info};
    curail_kernel *spin = load_kernel(context, "spin");
    curail_launch_config config = curail_linear(1);
    uint64_t ns = 100000000;
    curail_arg arg = CURAIL_VALUE(ns);
    curail_buffer *buffer;
    CHECK(curail_buffer_register(context, page, SIZE, NULL, NULL, &buffer));
    CHECK(curail_launch(stream, spin, &config, &arg, 1));
    CHECK(curail_fill(stream, curail_whole(buffer), "7", 1));
    CHECK(curail_buffer_destroy(buffer));
    CHECK(curail_inspect_pointer(page, &info));
    EXPECT(info.kind == CURAIL_MEMORY_ORDINARY && page[SIZE - 1] == '7');
    CHECK(curail_kernel_destroy(spin));

    static const unsigned char eights[SIZE] = {8};
    CHECK(curail_buffer_register(context, page, SIZE, NULL, NULL, &buffer));
    CHECK(curail_upload_async(stream, curail_whole(buffer), eights, SIZE, ignore, NULL));
    CHECK(curail_buffer_destroy(buffer));
    CHECK(curail_inspect_pointer(page, &info));
    EXPECT(info.kind == CURAIL_MEMORY_ORDINARY && page[0] == 8);
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    CHECK(curail_context_primary(0, NULL, &context));
    CHECK(curail_stream_create(context, NULL, &stream));
    a_download_reports_the_error_of_close(argv[1]);
    memory_without_a_hook_is_unpinned_when_its_buffer_is_destroyed();
    CHECK(curail_stream_destroy(stream));
    CHECK(curail_context_destroy(context));
    puts("done");
}
