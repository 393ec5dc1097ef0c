/* JPEG decoding with the libjpeg-turbo that Pillow has already loaded.
 *
 * Calling it directly gives Pillow's pixels exactly, needs no other library, lets a whole batch run
 * without the GIL, and skips what lies outside the crop. Wheels carry no headers, so the few parts of
 * libjpeg's ABI that we use are declared here. The library itself checks the version and the size of
 * the struct that it is given, and refuses a mismatch. */
#include <dlfcn.h>
#include <setjmp.h>

#include "kernel.h"

enum { GREYSCALE = 1, RGB = 2, YCBCR = 3 };

/* Smooth chroma upsampling looks at neighbours, which the edge of a partial decode lacks. */
enum { MARGIN = 8 };

typedef struct Decoder Decoder;

typedef struct {
    void (*on_error)(Decoder *);
    void (*on_message)(Decoder *, int level);
    void *others[62];
} Handlers;

/* `jpeg_decompress_struct` as far as we use it, which is the same in ABI versions 62 and 80. */
struct Decoder {
    Handlers *handlers;
    void *memory_manager, *progress_monitor;
    jmp_buf *escape; /* libjpeg's `client_data` */
    int is_decompressor, state;
    void *source;
    unsigned width, height;
    int components, stored_colours, output_colours;
    unsigned scale_numerator, scale_denominator;
    void *others[120];
};

static struct {
    int version;
    size_t struct_size;
    Handlers *(*std_error)(Handlers *);
    void (*CreateDecompress)(Decoder *, int, size_t);
    void (*mem_src)(Decoder *, const uint8_t *, unsigned long);
    int (*read_header)(Decoder *, int);
    int (*has_multiple_scans)(Decoder *);
    int (*start_decompress)(Decoder *);
    void (*crop_scanline)(Decoder *, unsigned *, unsigned *);
    unsigned (*skip_scanlines)(Decoder *, unsigned);
    unsigned (*read_scanlines)(Decoder *, uint8_t **, unsigned);
    void (*destroy_decompress)(Decoder *);
} libjpeg;

static void give_up(Decoder *decoder) { longjmp(*decoder->escape, 1); }

static void give_up_on_warning(Decoder *decoder, int level) {
    if (level < 0) give_up(decoder);
}

/* Runs `work` on a fresh decoder. False if libjpeg raises an error or a warning. */
static bool with_decoder(bool (*work)(Decoder *, void *), void *job) {
    if (!libjpeg.version) return false;
    Handlers handlers;
    jmp_buf escape;
    Decoder decoder = {.handlers = libjpeg.std_error(&handlers), .escape = &escape};
    handlers.on_error = give_up;
    handlers.on_message = give_up_on_warning;
    volatile bool done = false;
    if (!setjmp(escape)) {
        libjpeg.CreateDecompress(&decoder, libjpeg.version, libjpeg.struct_size);
        done = !work || work(&decoder, job);
    }
    libjpeg.destroy_decompress(&decoder);
    return done;
}

#define BIND(name) (*(void **)&libjpeg.name = dlsym(handle, "jpeg_" #name))

bool jpeg_bind(const char *library) {
    static const int abis[][2] = {{62, 632}, {80, 656}}; /* Version and struct size, with 64-bit pointers. */
    void *handle = dlopen(library, RTLD_LAZY);           /* Lookups also search what it links to. */
    if (!(handle && BIND(std_error) && BIND(CreateDecompress) && BIND(mem_src) && BIND(read_header) &&
          BIND(start_decompress) && BIND(crop_scanline) && BIND(skip_scanlines) && BIND(read_scanlines) &&
          BIND(has_multiple_scans) && BIND(destroy_decompress)))
        return false;
    for (int i = 0; i < 2; i++) {
        libjpeg.version = abis[i][0];
        libjpeg.struct_size = abis[i][1];
        if (with_decoder(NULL, NULL)) return true;
    }
    libjpeg.version = 0;
    return false;
}

typedef struct {
    const uint8_t *data;
    size_t length;
    Box box;
    int reduction;
    Scratch *scratch;
    Pixels *pixels;
} Job;

static bool read_header(Decoder *decoder, const Job *job) {
    libjpeg.mem_src(decoder, job->data, job->length);
    libjpeg.read_header(decoder, true);
    return decoder->stored_colours == YCBCR || decoder->stored_colours == GREYSCALE || decoder->stored_colours == RGB;
}

static bool measure(Decoder *decoder, void *argument) {
    Job *job = argument;
    if (!read_header(decoder, job)) return false;
    job->box = (Box){0, 0, decoder->width, decoder->height};
    return true;
}

bool jpeg_measure(const uint8_t *data, size_t length, Header *header) {
    Job job = {.data = data, .length = length};
    if (!with_decoder(measure, &job)) return false;
    header->width = job.box.right, header->height = job.box.bottom;
    return true;
}

static bool decode(Decoder *decoder, void *argument) {
    Job *job = argument;
    Box box = job->box;
    if (!read_header(decoder, job)) return false;
    unsigned full_width = (decoder->width + job->reduction - 1) / job->reduction;
    unsigned full_height = (decoder->height + job->reduction - 1) / job->reduction;
    if ((unsigned)box.right > full_width || (unsigned)box.bottom > full_height) return false;
    /* A file that does not end as JPEGs do is read to its last row, to see whether it is cut off. */
    if (job->data[job->length - 2] != 0xFF || job->data[job->length - 1] != 0xD9) box.bottom = full_height;
    /* Where a progressive file lacks its last scans, libjpeg smooths each block by its neighbours, and takes
     * the edge of a crop for the edge of the image. All of such a file is read before the first row anyway. */
    if (libjpeg.has_multiple_scans(decoder)) box = (Box){0, 0, full_width, box.bottom};

    decoder->output_colours = RGB;
    decoder->scale_numerator = 1, decoder->scale_denominator = job->reduction;
    libjpeg.start_decompress(decoder);
    unsigned left = box.left > MARGIN ? box.left - MARGIN : 0, right = box.right + MARGIN;
    unsigned width = MIN(right, full_width) - left;
    libjpeg.crop_scanline(decoder, &left, &width); /* Widens the two to the edges of blocks. */
    box.left = left, box.right = left + width;

    size_t stride = (3 * (size_t)width + 31) / 32 * 32, readable = stride * (box.bottom - box.top + 2) + SLACK;
    uint8_t *data = reserve(job->scratch, readable + 1);
    if (!data) return false;
    /* libjpeg-turbo writes aligned rows past the cache, and we are about to read them. */
    data += 1;
    if (box.top && libjpeg.skip_scanlines(decoder, box.top) != (unsigned)box.top) return false;
    for (size_t y = 0; y < (size_t)(box.bottom - box.top); y++) {
        uint8_t *row = data + y * stride;
        if (!libjpeg.read_scanlines(decoder, &row, 1)) return false;
    }
    *job->pixels = (Pixels){data, stride, readable, box, job->reduction};
    return true;
}

bool jpeg_decode(const uint8_t *data, size_t length, Box wanted, int reduction, Scratch *scratch, Pixels *pixels) {
    Job job = {data, length, wanted, reduction, scratch, pixels};
    return with_decoder(decode, &job);
}
