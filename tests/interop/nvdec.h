/* The part of libnvcuvid's binary interface that nvdec.c uses, on 64-bit Linux. */
#ifndef NVDEC_H
#define NVDEC_H

#include <stdint.h>

enum { NVDEC_H264 = 4, NVDEC_CHROMA_420 = 1, NVDEC_NV12 = 0 };
enum { NVDEC_PREFER_ENGINE = 4, NVDEC_END_OF_STREAM = 1 };

/* What the parser has read in a sequence header. The library's structure goes on after these. */
typedef struct {
    int codec;
    unsigned frame_rate[2];
    unsigned char progressive, extra_luma_bits, extra_chroma_bits, surfaces_needed;
    unsigned coded_width, coded_height;
    int left, top, right, bottom;
    int chroma;
} nvdec_format;

/* A decoded picture whose turn to be shown has come. */
typedef struct {
    int index, progressive, top_field_first, repeat_first_field;
    long long timestamp;
} nvdec_picture;

typedef struct {
    int codec;
    unsigned decode_surfaces, clock_rate, error_threshold, display_delay, unused[5];
    void *user;
    /* Each returns 0 to stop the parser. The first returns the number of decode surfaces. */
    int (*on_format)(void *user, nvdec_format *format);
    int (*on_coded_picture)(void *user, void *coded);
    int (*on_decoded_picture)(void *user, nvdec_picture *picture);
    void *more_unused[8];
} nvdec_parser_options;

typedef struct {
    unsigned long flags, size;
    const unsigned char *bytes;
    long long timestamp;
} nvdec_packet;

typedef struct {
    unsigned long width, height, decode_surfaces;
    int codec, chroma;
    unsigned long flags, extra_bits, intra_only, most_width, most_height, unused;
    short left, top, right, bottom;
    int output_format, deinterlacing;
    unsigned long output_width, output_height, output_surfaces;
    void *lock;
    short output_rectangle[4];
    unsigned long more_unused[5];
} nvdec_decoder_options;

typedef struct {
    int progressive, second_field, top_field_first, unpaired_field;
    uint64_t unused[5];
    /* The stream on which the library fills the surface. */
    struct CUstream_st *stream;
    uint64_t more_unused[25];
} nvdec_map_options;

/* Each returns a driver result code. */
typedef struct {
    int (*cuvidCreateVideoParser)(void **parser, nvdec_parser_options *options);
    int (*cuvidParseVideoData)(void *parser, nvdec_packet *packet);
    int (*cuvidDestroyVideoParser)(void *parser);
    int (*cuvidCreateDecoder)(void **decoder, nvdec_decoder_options *options);
    int (*cuvidDecodePicture)(void *decoder, void *coded);
    int (*cuvidMapVideoFrame64)(void *decoder, int index, uint64_t *address, unsigned *pitch,
                                nvdec_map_options *options);
    int (*cuvidUnmapVideoFrame64)(void *decoder, uint64_t address);
    int (*cuvidDestroyDecoder)(void *decoder);
} nvdec_functions;

#endif
