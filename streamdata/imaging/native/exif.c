/* The orientation that Pillow's `exif_transpose` would apply, for files that state it in the usual way. */
#include <string.h>

#include "kernel.h"

enum { UNKNOWN = 0, UPRIGHT = 1, ABSENT = -1 };
enum { ORIENTATION_TAG = 0x0112, SHORT_TYPE = 3, ENTRY_BYTES = 12 };
enum { APP1 = 0xE1, START_OF_SCAN = 0xDA };

static uint32_t number_at(const uint8_t *data, int bytes, bool big_endian) {
    uint32_t number = 0;
    for (int i = 0; i < bytes; i++) number = number << 8 | data[big_endian ? i : bytes - 1 - i];
    return number;
}

static bool contains(const uint8_t *data, size_t length, const char *text) {
    size_t size = strlen(text);
    for (size_t at = 0; at + size <= length; at++) {
        const uint8_t *found = memchr(data + at, text[0], length - size + 1 - at);
        if (!found) return false;
        if (!memcmp(found, text, size)) return true;
        at = found - data;
    }
    return false;
}

/* EXIF is a small TIFF file, whose first directory has the orientation. */
static int orientation_in_tiff(const uint8_t *tiff, size_t length) {
    if (length < 8) return UNKNOWN;
    bool big = !memcmp(tiff, "MM\0*", 4);
    if (!big && memcmp(tiff, "II*\0", 4)) return UNKNOWN;
    size_t directory = number_at(tiff + 4, 4, big);
    if (directory > length - 2) return UNKNOWN;
    size_t count = number_at(tiff + directory, 2, big);
    if (count * ENTRY_BYTES > length - 2 - directory) return UNKNOWN;
    int orientation = ABSENT;
    for (const uint8_t *entry = tiff + directory + 2; count--; entry += ENTRY_BYTES) {
        if (number_at(entry, 2, big) != ORIENTATION_TAG) continue;
        if (number_at(entry + 2, 2, big) != SHORT_TYPE || number_at(entry + 4, 4, big) != 1) return UNKNOWN;
        orientation = number_at(entry + 8, 2, big);
        if (orientation < 1 || orientation > 8) orientation = UPRIGHT;
    }
    return orientation;
}

int jpeg_orientation(const uint8_t *data, size_t length) {
    int orientation = ABSENT;
    bool has_exif = false, is_in_xmp = false;
    for (size_t at = 2; at + 4 <= length && data[at] == 0xFF;) {
        uint8_t marker = data[at + 1];
        if (marker == START_OF_SCAN) {
            if (orientation != ABSENT) return orientation;
            return is_in_xmp ? UNKNOWN : UPRIGHT;
        }
        size_t size = number_at(data + at + 2, 2, true);
        if (marker == 0xFF || size < 2 || size > length - at - 2) break;
        const uint8_t *content = data + at + 4;
        if (marker == APP1 && size >= 8 && !memcmp(content, "Exif\0\0", 6)) {
            if (has_exif) break; /* Pillow joins the segments. */
            has_exif = true;
            orientation = orientation_in_tiff(content + 6, size - 8);
        } else if (marker == APP1) {
            is_in_xmp |= contains(content, size - 2, "tiff:Orientation");
        }
        at += 2 + size;
    }
    return UNKNOWN;
}

int webp_orientation(const uint8_t *data, size_t length) {
    enum { FLAGS_AT = 20, HAS_EXIF_OR_XMP = 0x0C };
    bool has_metadata = length > FLAGS_AT && !memcmp(data + 12, "VP8X", 4) && data[FLAGS_AT] & HAS_EXIF_OR_XMP;
    return has_metadata ? UNKNOWN : UPRIGHT;
}
