/* Decodes H.264 with NVDEC in curail's context, unpacks each borrowed surface with a kernel, and
 * compares the frames with a CPU decode. Usage: interop_nvdec clip.h264 clip.sums */
#include "nvdec.h"

#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <time.h>

#include "cases.h"

enum { WIDTH = 208, HEIGHT = 144, FRAMES = 24, FRAME_SIZE = WIDTH * HEIGHT * 3 / 2 };
/* With so few to map, a surface that came back early would be overwritten under its kernel. */
enum { OUTPUT_SURFACES = 3, DECODE_SURFACES = 20 };
enum { SKIPPED = 77 };

#define NVDEC(call) check_nvdec(cuvid.call, #call)

static nvdec_functions cuvid;
static void *decoder;
static pthread_mutex_t mapping = PTHREAD_MUTEX_INITIALIZER;
static sem_t free_surfaces;

static curail_context *context;
static curail_stream *decoding, *working;
static curail_kernel *spin, *unpack;
static curail_buffer *frames;
static size_t shown;

static void check_nvdec(int result, const char *call) {
    if (result == 0) return;
    fprintf(stderr, "%s gave %d, after %zu frames\n", call, result, shown);
    _Exit(EXIT_FAILURE);
}

static void load_nvdec(void) {
    void *library = dlopen("libnvcuvid.so.1", RTLD_NOW);
    if (!library) {
        printf("%s\n", dlerror());
        exit(SKIPPED);
    }
#define LOAD(name) EXPECT((*(void **)&cuvid.name = dlsym(library, #name)) != NULL)
    LOAD(cuvidCreateVideoParser);
    LOAD(cuvidParseVideoData);
    LOAD(cuvidDestroyVideoParser);
    LOAD(cuvidCreateDecoder);
    LOAD(cuvidDecodePicture);
    LOAD(cuvidMapVideoFrame64);
    LOAD(cuvidUnmapVideoFrame64);
    LOAD(cuvidDestroyDecoder);
}

static void take_free_surface(void) {
    struct timespec deadline = {.tv_sec = time(NULL) + 20};
    EXPECT(sem_timedwait(&free_surfaces, &deadline) == 0);
}

static void unmap_surface(void *address) {
    pthread_mutex_lock(&mapping);
    NVDEC(cuvidUnmapVideoFrame64(decoder, (uintptr_t)address));
    pthread_mutex_unlock(&mapping);
    sem_post(&free_surfaces);
}

static void *map_surface(const nvdec_picture *picture, unsigned *pitch) {
    nvdec_map_options options = {.progressive = picture->progressive,
                                 .top_field_first = picture->top_field_first};
    uint64_t address;
    CHECK(curail_stream_get_raw(decoding, &options.stream));
    take_free_surface();
    pthread_mutex_lock(&mapping);
    NVDEC(cuvidMapVideoFrame64(decoder, picture->index, &address, pitch, &options));
    pthread_mutex_unlock(&mapping);
    /* The parser may decode over this picture as soon as the callback has returned. */
    CHECK(curail_stream_synchronize(decoding, CURAIL_FOREVER, CURAIL_WAIT_DEFAULT));
    return (void *)(uintptr_t)address;
}

static void expect_our_context(void *address, unsigned pitch) {
    curail_pointer_info info = {.struct_size = sizeof info};
    struct CUctx_st *ours;
    CHECK(curail_context_get_raw(context, &ours));
    CHECK(curail_inspect_pointer(address, &info));
    printf("surface %p, pitch %u: kind %d, in %zu bytes at %p, context %p; ours is %p\n", address,
           pitch, (int)info.kind, info.size, info.start, (void *)info.context, (void *)ours);
    EXPECT(info.kind == CURAIL_MEMORY_DEVICE && info.context == ours);
}

static void delay(curail_stream *stream) {
    uint64_t ns = 4000000;
    curail_launch_config config = curail_linear(1);
    curail_arg arg = CURAIL_VALUE(ns);
    CHECK(curail_launch(stream, spin, &config, &arg, 1));
}

static int on_decoded_picture(void *user, nvdec_picture *picture) {
    (void)user;
    if (!picture) return 1;
    EXPECT(shown < FRAMES);
    unsigned pitch, width = WIDTH, height = HEIGHT;
    void *address = map_surface(picture, &pitch);
    if (shown == 0) expect_our_context(address, pitch);
    curail_range frame = curail_part(frames, shown++ * FRAME_SIZE, FRAME_SIZE);
    curail_launch_config config = curail_linear(WIDTH * HEIGHT);
    delay(working);

    curail_buffer *surface;
    size_t size = (size_t)pitch * height * 3 / 2;
    CHECK(curail_buffer_borrow(context, address, size, unmap_surface, address, &surface));
    curail_arg args[] = {curail_in(curail_whole(surface)), CURAIL_VALUE(pitch), curail_out(frame),
                         CURAIL_VALUE(width), CURAIL_VALUE(height)};
    CHECK(curail_launch(working, unpack, &config, args, COUNT(args)));
    CHECK(curail_buffer_destroy(surface)); /* unmap_surface runs when the kernel has finished. */
    return 1;
}

static int on_coded_picture(void *user, void *coded) {
    (void)user;
    NVDEC(cuvidDecodePicture(decoder, coded));
    return 1;
}

static int on_format(void *user, nvdec_format *format) {
    (void)user;
    printf("codec %d, chroma %d, %ux%u, %d surfaces needed\n", format->codec, format->chroma,
           format->coded_width, format->coded_height, format->surfaces_needed);
    EXPECT(format->coded_width == WIDTH && format->coded_height == HEIGHT);
    nvdec_decoder_options options = {
        .width = WIDTH, .most_width = WIDTH, .output_width = WIDTH, .right = WIDTH,
        .height = HEIGHT, .most_height = HEIGHT, .output_height = HEIGHT, .bottom = HEIGHT,
        .codec = NVDEC_H264, .chroma = NVDEC_CHROMA_420, .output_format = NVDEC_NV12,
        .flags = NVDEC_PREFER_ENGINE,
        .decode_surfaces = DECODE_SURFACES, .output_surfaces = OUTPUT_SURFACES,
    };
    if (!decoder) NVDEC(cuvidCreateDecoder(&decoder, &options));
    return DECODE_SURFACES;
}

static void decode(const char *path) {
    static unsigned char clip[1 << 16];
    FILE *file = fopen(path, "rb");
    EXPECT(file != NULL);
    nvdec_packet all = {.size = fread(clip, 1, sizeof clip, file), .bytes = clip};
    nvdec_packet end = {.flags = NVDEC_END_OF_STREAM};
    EXPECT(feof(file) && fclose(file) == 0);

    nvdec_parser_options options = {
        .codec = NVDEC_H264, .decode_surfaces = DECODE_SURFACES, .display_delay = 1,
        .on_format = on_format, .on_coded_picture = on_coded_picture,
        .on_decoded_picture = on_decoded_picture,
    };
    void *parser;
    curail_scope *scope;
    CHECK(curail_context_enter(context, &scope));
    NVDEC(cuvidCreateVideoParser(&parser, &options));
    NVDEC(cuvidParseVideoData(parser, &all));
    NVDEC(cuvidParseVideoData(parser, &end));
    printf("%zu frames decoded\n", shown);
    EXPECT(shown == FRAMES);
    for (int i = 0; i < OUTPUT_SURFACES; i++) take_free_surface();
    NVDEC(cuvidDestroyVideoParser(parser));
    NVDEC(cuvidDestroyDecoder(decoder));
    CHECK(curail_scope_end(scope));
}

static uint32_t crc32(const uint8_t *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

static int count_wrong_frames(const char *sums_path) {
    static uint8_t pixels[FRAMES][FRAME_SIZE];
    CHECK(curail_download(decoding, pixels, sizeof pixels, curail_whole(frames)));
    FILE *sums = fopen(sums_path, "r");
    EXPECT(sums != NULL);
    int wrong = 0;
    for (int i = 0; i < FRAMES; i++) {
        unsigned expected, actual = crc32(pixels[i], FRAME_SIZE);
        EXPECT(fscanf(sums, "%x", &expected) == 1);
        if (actual == expected) continue;
        printf("frame %d has the CRC %08x (luma alone %08x), not %08x\n", i, actual,
               crc32(pixels[i], WIDTH * HEIGHT), expected);
        wrong++;
    }
    fclose(sums);
    return wrong;
}

int main(int argc, char **argv) {
    EXPECT(argc == 3);
    setvbuf(stdout, NULL, _IOLBF, 0);
    load_nvdec();
    EXPECT(sem_init(&free_surfaces, 0, OUTPUT_SURFACES) == 0);
    CHECK(curail_context_primary(0, NULL, &context));
    CHECK(curail_stream_create(context, NULL, &decoding));
    CHECK(curail_stream_create(context, NULL, &working));
    CHECK(curail_buffer_create(context, FRAMES * FRAME_SIZE, NULL, &frames));
    spin = load_kernel(context, "spin");
    unpack = load_kernel(context, "nv12_to_planar");

    decode(argv[1]);
    EXPECT(count_wrong_frames(argv[2]) == 0);
    curail_status late;
    CHECK(curail_context_take_error(context, &late));
    CHECK(late);
    puts("all equal the CPU's");
    return 0;
}
