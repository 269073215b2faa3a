/* A mock NVTX tool, which prints what it is told. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef void (*function)(void);
struct callbacks {
    size_t size;
    int (*function_table)(int module, function ***table, unsigned *length);
};

static int push(const char *name) { return printf("nvtx push %s\n", name); }
static int pop(void) { return printf("nvtx pop\n"); }
static void name_stream(void *stream, const char *name) {
    printf("nvtx stream %s%s\n", name, stream ? "" : " (null)");
}

static int install(const struct callbacks *client, int module, unsigned index, function ours) {
    function **table;
    unsigned length;
    if (!client->function_table(module, &table, &length) || index >= length) return 0;
    *table[index] = ours;
    return 1;
}

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t id)) {
    const struct callbacks *client = export_table(1);
    return client && client->size >= sizeof *client && install(client, 1, 9, (function)push) &&
           install(client, 1, 11, (function)pop) && install(client, 2, 5, (function)name_stream);
}
