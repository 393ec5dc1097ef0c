/* The image kernel: decode part of a JPEG, resample it as Pillow does, normalise it into a batch.
 * Nothing here touches Python, so all of it runs with the GIL released. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int32_t left, top, right, bottom;
} Box;

/* The pixels of `box`, a part of some image, as rows of RGB bytes. */
typedef struct {
    const uint8_t *data;
    size_t stride, readable; /* Bytes from one row to the next, and in all. */
    Box box;
} Pixels;

/* Along one axis: `length` pixels from `start` are resized to `resized`, and the output begins at
 * `offset` among those. */
typedef struct {
    int32_t start, length, resized, offset;
} Axis;

/* One row of the array that `crops.py` makes. */
typedef struct {
    Axis x, y;
    int32_t flip;
} Geometry;

typedef enum { UINT8, FLOAT16, BFLOAT16, FLOAT32 } Element;

/* What is made of an image: elements of `level * scale + bias`. */
typedef struct {
    int width, height, bicubic, channels_last;
    Element element;
    float scale[3], bias[3];
} Format;

static inline size_t element_size(Element element) {
    return element == UINT8 ? 1 : element == FLOAT32 ? 4 : 2;
}

/* Output i is the sum of weights[i * taps + k] * input[first[i] + k], shifted right by `shift`.
 * `taps` is even, so a row of weights may end in zeros that lie past the input. */
typedef struct {
    int size, taps, shift;
    int32_t *first, *count;
    int16_t *weights;
} Filter;

/* Memory that grows to the largest need and is used again, since fresh pages are slow. */
typedef struct {
    uint8_t *data;
    size_t capacity;
} Scratch;

/* So that they need no special case for edges, the passes may read one row and SLACK bytes past their
 * input, and write SLACK bytes past a row that they make. */
enum { SLACK = 64 };

/* The three passes, in portable C or in vector instructions. All give the same bits. */
typedef struct {
    const char *name;
    /* Filters 4 rows along their length. */
    void (*across)(const Filter *, const uint8_t *const rows[4], uint8_t *const out[4]);
    /* Blends `count` rows of `bytes` bytes into one. */
    void (*down)(const int16_t *weights, int count, int shift, const uint8_t *rows, size_t stride,
                 size_t bytes, uint8_t *out);
    /* Normalises a row of RGB bytes into row `y` of an output image. */
    void (*store)(const Format *, const uint8_t *row, int y, uint8_t *image);
} Passes;

extern const Passes portable_passes;
const Passes *best_passes(void);

/* resample.c */
uint8_t *reserve(Scratch *, size_t bytes);
Box box_needed(const Geometry *, const Format *);
bool resample(const Passes *, const Pixels *, const Geometry *, const Format *, Scratch *, uint8_t *image);

/* jpeg.c. Both refuse whatever is unusual, and leave it to Pillow. */
bool jpeg_bind(const char *library);
bool jpeg_measure(const uint8_t *data, size_t length, int32_t size[2]);
bool jpeg_decode(const uint8_t *data, size_t length, Box wanted, Scratch *, Pixels *);
