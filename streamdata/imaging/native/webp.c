/* WebP decoding with the libwebp that Pillow has loaded. Its simple interface has no structs to declare. */
#include <dlfcn.h>
#include <string.h>

#include "kernel.h"

static int (*get_info)(const uint8_t *data, size_t length, int32_t *width, int32_t *height);
static uint8_t *(*decode_rgb_into)(const uint8_t *data, size_t length, uint8_t *out, size_t bytes, int stride);

bool webp_bind(const char *library) {
    void *handle = dlopen(library, RTLD_LAZY);
    if (!handle) return false;
    *(void **)&get_info = dlsym(handle, "WebPGetInfo");
    *(void **)&decode_rgb_into = dlsym(handle, "WebPDecodeRGBInto");
    return get_info && decode_rgb_into;
}

bool is_webp(const uint8_t *data, size_t length) {
    return length >= 16 && !memcmp(data, "RIFF", 4) && !memcmp(data + 8, "WEBP", 4);
}

bool webp_measure(const uint8_t *data, size_t length, Header *header) {
    return get_info && decode_rgb_into && get_info(data, length, &header->width, &header->height);
}

/* libwebp refuses animations here. Alpha is dropped, as Pillow's conversion to RGB drops it. */
bool webp_decode(const uint8_t *data, size_t length, Scratch *scratch, Pixels *pixels) {
    enum { LONGEST_SIDE = 16384 };
    Header header;
    if (!webp_measure(data, length, &header) || MAX(header.width, header.height) > LONGEST_SIDE) return false;
    size_t stride = 3 * (size_t)header.width, readable = stride * (header.height + 2) + SLACK;
    uint8_t *out = reserve(scratch, readable);
    if (!out || !decode_rgb_into(data, length, out, readable, (int)stride)) return false;
    *pixels = (Pixels){out, stride, readable, {0, 0, header.width, header.height}, 1};
    return true;
}
