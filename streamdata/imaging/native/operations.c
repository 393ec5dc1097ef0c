/* Augmentation on a canvas, one function to an operation, with Pillow's and torchvision's rounding.
 *
 * The loops are plain C that the compiler vectorises. The end of the file compiles them for any
 * processor, for AVX2 and for AVX-512, so the three cannot differ. */
#include <math.h>
#include <string.h>

#include "kernel.h"

#define INLINE static inline __attribute__((always_inline))

INLINE size_t area_of(const Canvas *canvas) { return canvas->width * canvas->height; }

INLINE uint8_t *plane(const Canvas *canvas, size_t channel) { return canvas->planes + channel * area_of(canvas); }

INLINE void swap_with_spare(Canvas *canvas) {
    uint8_t *planes = canvas->planes;
    canvas->planes = canvas->spare;
    canvas->spare = planes;
}

INLINE uint8_t clipped(int32_t level) { return MIN(MAX(level, 0), 255); }

/* ---- Rows in and out ---- */

INLINE void split(const uint8_t *restrict row, size_t count, uint8_t *restrict red, uint8_t *restrict green,
                  uint8_t *restrict blue) {
    for (size_t x = 0; x < count; x++) red[x] = row[3 * x], green[x] = row[3 * x + 1], blue[x] = row[3 * x + 2];
}

INLINE void merge(const uint8_t *restrict red, const uint8_t *restrict green, const uint8_t *restrict blue,
                  size_t count, uint8_t *restrict row) {
    for (size_t x = 0; x < count; x++) row[3 * x] = red[x], row[3 * x + 1] = green[x], row[3 * x + 2] = blue[x];
}

INLINE void put_row(const Canvas *canvas, const uint8_t *row, size_t count, size_t x, size_t y) {
    size_t at = y * canvas->width + x;
    split(row, count, plane(canvas, 0) + at, plane(canvas, 1) + at, plane(canvas, 2) + at);
}

INLINE void get_row(const Canvas *canvas, size_t y, uint8_t *row) {
    size_t at = y * canvas->width;
    merge(plane(canvas, 0) + at, plane(canvas, 1) + at, plane(canvas, 2) + at, canvas->width, row);
}

enum { TILE = 16 };

/* Interleaving the two halves of a tile turns each byte's index by one bit. Four turns swap row and column. */
INLINE void transpose_tile(const uint8_t *in, size_t in_stride, uint8_t *out, size_t out_stride) {
    enum { HALF = TILE * TILE / 2 };
    uint8_t tiles[5][TILE * TILE];
    for (size_t y = 0; y < TILE; y++) memcpy(tiles[0] + y * TILE, in + y * in_stride, TILE);
    for (size_t turn = 0; turn < 4; turn++)
        for (size_t i = 0; i < HALF; i++)
            tiles[turn + 1][2 * i] = tiles[turn][i], tiles[turn + 1][2 * i + 1] = tiles[turn][HALF + i];
    for (size_t y = 0; y < TILE; y++) memcpy(out + y * out_stride, tiles[4] + y * TILE, TILE);
}

INLINE void transpose_plane(const uint8_t *in, size_t width, size_t height, uint8_t *out) {
    if (width < TILE || height < TILE) {
        for (size_t y = 0; y < height; y++)
            for (size_t x = 0; x < width; x++) out[x * height + y] = in[y * width + x];
        return;
    }
    for (size_t top = 0; top < height; top += TILE) {
        for (size_t left = 0; left < width; left += TILE) {
            size_t x = MIN(left, width - TILE), y = MIN(top, height - TILE); /* The last tiles overlap. */
            transpose_tile(in + y * width + x, width, out + x * height + y, height);
        }
    }
}

INLINE void transpose(Canvas *canvas) {
    size_t width = canvas->width, height = canvas->height;
    for (size_t c = 0; c < 3; c++) transpose_plane(plane(canvas, c), width, height, canvas->spare + c * width * height);
    swap_with_spare(canvas);
    canvas->width = height, canvas->height = width;
}

/* ---- Colour ---- */

/* Into the spare planes. */
INLINE const uint8_t *make_luma(const Canvas *canvas) {
    canvas->passes->luma(canvas->planes, area_of(canvas), area_of(canvas), canvas->spare);
    return canvas->spare;
}

INLINE int32_t mean_level(const uint8_t *levels, size_t width, size_t height) {
    uint64_t total = 0;
    for (size_t y = 0; y < height; y++) {
        uint32_t sum = 0;
        for (size_t x = 0; x < width; x++) sum += levels[y * width + x];
        total += sum;
    }
    return (int32_t)((double)total / (double)(width * height) + 0.5);
}

INLINE void brightness(const Canvas *canvas, float factor) {
    canvas->passes->blend(canvas->planes, 3 * area_of(canvas), NULL, 0, factor);
}

INLINE void contrast(const Canvas *canvas, float factor) {
    int32_t mean = mean_level(make_luma(canvas), canvas->width, canvas->height);
    canvas->passes->blend(canvas->planes, 3 * area_of(canvas), NULL, mean, factor);
}

INLINE void saturation(const Canvas *canvas, float factor) {
    const uint8_t *luma = make_luma(canvas);
    for (size_t c = 0; c < 3; c++) canvas->passes->blend(plane(canvas, c), area_of(canvas), luma, 0, factor);
}

INLINE void grey(const Canvas *canvas) {
    const uint8_t *luma = make_luma(canvas);
    for (size_t c = 0; c < 3; c++) memcpy(plane(canvas, c), luma, area_of(canvas));
}

/* In place, to Pillow's HSV, in which a hue of 255 is the whole circle. */
INLINE void to_hsv(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint8_t r = red[i], g = green[i], b = blue[i];
        uint8_t most = MAX(r, MAX(g, b)), least = MIN(r, MIN(g, b));
        int16_t chroma = most - least;
        int16_t near_red = g - b, near_green = 2 * chroma + b - r, near_blue = 4 * chroma + r - g;
        int16_t angle = r == most ? near_red : g == most ? near_green : near_blue; /* 6 * chroma is the circle. */
        angle += angle < 0 ? 6 * chroma : 0;
        red[i] = (int32_t)(42.5f * angle / (float)MAX(chroma, 1));
        green[i] = (int32_t)(255.0f * chroma / (float)MAX(most, 1));
        blue[i] = most;
    }
}

/* One channel of a colour. `distance` is how far round the circle of 6 * 255 its hue is from the channel's own. */
INLINE uint8_t channel_of(int16_t distance, float value, float fading) {
    int16_t beyond_a_sixth = distance - 255;
    int16_t faded = MIN(MAX(beyond_a_sixth, 0), 255);
    return (int32_t)(value - fading * faded);
}

INLINE int16_t distance_round(int16_t angle, int16_t other) {
    int16_t difference = angle - other, direct = difference < 0 ? -difference : difference;
    int16_t other_way = 6 * 255 - direct;
    return MIN(direct, other_way);
}

INLINE void from_hsv(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue, size_t count,
                     uint8_t shift) {
    for (size_t i = 0; i < count; i++) {
        int16_t angle = 6 * (uint8_t)(red[i] + shift);
        float value = blue[i] + 0.5f, fading = (float)(uint16_t)(blue[i] * green[i]) * (1.0f / (255 * 255));
        red[i] = channel_of(distance_round(angle, 0), value, fading);
        green[i] = channel_of(distance_round(angle, 2 * 255), value, fading);
        blue[i] = channel_of(distance_round(angle, 4 * 255), value, fading);
    }
}

INLINE void hue(const Canvas *canvas, double turns) {
    to_hsv(plane(canvas, 0), plane(canvas, 1), plane(canvas, 2), area_of(canvas));
    from_hsv(plane(canvas, 0), plane(canvas, 1), plane(canvas, 2), area_of(canvas), (uint8_t)(int64_t)(turns * 255));
}

INLINE void solarize(uint8_t *levels, size_t count, int32_t threshold) {
    if (threshold > 255) return;
    uint8_t least = clipped(threshold);
    for (size_t i = 0; i < count; i++) levels[i] = levels[i] < least ? levels[i] : 255 - levels[i];
}

INLINE void solarize_add(uint8_t *levels, size_t count, uint8_t added) {
    for (size_t i = 0; i < count; i++) levels[i] = levels[i] < 128 ? clipped(levels[i] + added) : levels[i];
}

INLINE void posterize(uint8_t *levels, size_t count, int32_t bits) {
    uint8_t kept = 0xFF00 >> MIN(MAX(bits, 0), 8) & 0xFF;
    for (size_t i = 0; i < count; i++) levels[i] &= kept;
}

INLINE void autocontrast(const Passes *passes, uint8_t *levels, size_t count) {
    uint8_t least = 255, most = 0, table[256];
    for (size_t i = 0; i < count; i++) least = MIN(least, levels[i]), most = MAX(most, levels[i]);
    if (most == least || most - least == 255) return;
    double scale = 255.0 / (most - least);
    for (int level = 0; level < 256; level++) table[level] = clipped((int32_t)(level * scale - least * scale));
    passes->look_up(levels, count, table);
}

INLINE void count_levels(const uint8_t *levels, size_t count, size_t histogram[256]) {
    uint32_t counts[4][256] = {{0}}; /* Neighbours are often equal, and would wait for one counter. */
    size_t i = 0;
    for (; i + 4 <= count; i += 4)
        for (size_t k = 0; k < 4; k++) counts[k][levels[i + k]]++;
    for (; i < count; i++) counts[0][levels[i]]++;
    for (size_t level = 0; level < 256; level++)
        histogram[level] = (size_t)counts[0][level] + counts[1][level] + counts[2][level] + counts[3][level];
}

INLINE void equalize(const Passes *passes, uint8_t *levels, size_t count) {
    size_t histogram[256], brightest = 255;
    count_levels(levels, count, histogram);
    while (!histogram[brightest]) brightest--;
    size_t step = (count - histogram[brightest]) / 255, darker = step / 2;
    if (!step) return;
    uint8_t table[256];
    for (size_t level = 0; level < 256; level++) {
        table[level] = MIN(darker / step, 255);
        darker += histogram[level];
    }
    passes->look_up(levels, count, table);
}

/* ---- Filters ---- */

/* Pillow's SMOOTH, which leaves the border as it is. */
INLINE void smooth(const uint8_t *restrict in, size_t width, size_t height, uint8_t *restrict out) {
    memcpy(out, in, width * height);
    for (size_t y = 1; y + 1 < height; y++) {
        const uint8_t *row = in + y * width, *above = row - width, *below = row + width;
        for (size_t x = 1; x + 1 < width; x++) {
            uint16_t sum = above[x - 1] + above[x] + above[x + 1] + row[x - 1] + 5 * row[x] + row[x + 1] +
                           below[x - 1] + below[x] + below[x + 1] + 6;
            out[y * width + x] = sum / 13;
        }
    }
}

INLINE void sharpness(const Canvas *canvas, float factor) {
    for (size_t c = 0; c < 3; c++) {
        smooth(plane(canvas, c), canvas->width, canvas->height, canvas->spare);
        canvas->passes->blend(plane(canvas, c), area_of(canvas), canvas->spare, 0, factor);
    }
}

/* Half of a Gaussian, in 16 bits. Weight k is for the sum of the two inputs at distance k, also for k = 0. */
typedef struct {
    ptrdiff_t radius;
    uint16_t weights[LARGEST_BLUR_RADIUS + 1];
} Bell;

enum { FRACTION_BITS = 7 }; /* Of a level between the two passes. The sum of two still fits 16 bits. */

static Bell make_bell(double sigma, double kernel_size) {
    Bell bell = {.radius = (ptrdiff_t)MIN(MAX(kernel_size / 2, 0), LARGEST_BLUR_RADIUS)};
    double heights[LARGEST_BLUR_RADIUS + 1], total = 1, spread = MAX(sigma, 0.01);
    for (ptrdiff_t k = 1; k <= bell.radius; k++) {
        heights[k] = exp(-0.5 * k * k / (spread * spread));
        total += 2 * heights[k];
    }
    while (bell.radius && heights[bell.radius] < 1e-4 * total) bell.radius--; /* Worth a fortieth of a level. */
    bell.weights[0] = 32768;
    for (ptrdiff_t k = 1; k <= bell.radius; k++) {
        bell.weights[k] = (uint16_t)(65536 * heights[k] / total + 0.5);
        bell.weights[0] -= bell.weights[k];
    }
    return bell;
}

/* An index outside 0 to size - 1, mirrored at the ends without repeating them. */
INLINE ptrdiff_t reflected(ptrdiff_t index, ptrdiff_t size) {
    if (size == 1) return 0;
    while (index < 0 || index >= size) index = index < 0 ? -index : 2 * (size - 1) - index;
    return index;
}

INLINE uint16_t weighted(uint16_t value, uint16_t weight) { return (uint32_t)value * weight >> 16; }

/* Each product is cut off, by a half on average. The sums start with what that loses. */
INLINE void start_sums(uint16_t *sums, ptrdiff_t count, const Bell *bell, uint16_t rounding) {
    uint16_t start = rounding + (bell->radius + 1) / 2;
    for (ptrdiff_t x = 0; x < count; x++) sums[x] = start;
}

INLINE void blur_down(const uint8_t *in, ptrdiff_t width, ptrdiff_t height, ptrdiff_t y, const Bell *bell,
                      uint16_t *restrict sums) {
    start_sums(sums, width, bell, 0);
    for (ptrdiff_t k = 0; k <= bell->radius; k++) {
        const uint8_t *above = in + reflected(y - k, height) * width, *below = in + reflected(y + k, height) * width;
        uint16_t weight = bell->weights[k];
        for (ptrdiff_t x = 0; x < width; x++) sums[x] += weighted((above[x] + below[x]) << FRACTION_BITS, weight);
    }
}

/* `row` has room for the bell's radius on both sides. */
INLINE void blur_across(uint16_t *restrict row, ptrdiff_t width, const Bell *bell, uint16_t *restrict sums,
                        uint8_t *restrict out) {
    for (ptrdiff_t k = 1; k <= bell->radius; k++) {
        row[-k] = row[reflected(-k, width)];
        row[width - 1 + k] = row[reflected(width - 1 + k, width)];
    }
    start_sums(sums, width, bell, 1 << (FRACTION_BITS - 1));
    for (ptrdiff_t k = 0; k <= bell->radius; k++) {
        uint16_t weight = bell->weights[k];
        for (ptrdiff_t x = 0; x < width; x++) sums[x] += weighted(row[x - k] + row[x + k], weight);
    }
    for (ptrdiff_t x = 0; x < width; x++) out[x] = MIN(sums[x] >> FRACTION_BITS, 255);
}

INLINE void blur(Canvas *canvas, double sigma, double kernel_width, double kernel_height) {
    Bell across = make_bell(sigma, kernel_width), down = make_bell(sigma, kernel_height);
    ptrdiff_t width = canvas->width, height = canvas->height;
    uint16_t *sums = canvas->line, *row = sums + width + LARGEST_BLUR_RADIUS;
    for (ptrdiff_t c = 0; c < 3; c++) {
        for (ptrdiff_t y = 0; y < height; y++) {
            blur_down(plane(canvas, c), width, height, y, &down, row);
            blur_across(row, width, &across, sums, canvas->spare + (c * height + y) * width);
        }
    }
    swap_with_spare(canvas);
}

/* ---- Warps. Output (x, y) shows the input at (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]). ---- */

/* Pillow takes the nearest pixel in 16.16 fixed point, and its rounding decides which one that is. */
enum { ONE = 1 << 16 };

INLINE int64_t fixed(double value) { return (int64_t)floor(value * ONE + 0.5); }

/* Row y of the spare planes, from a row that has only moved. */
INLINE void copy_shifted(const Canvas *canvas, int64_t y, int64_t from_x, int64_t from_y) {
    int64_t width = canvas->width, first = MAX(-from_x, 0), end = MIN(width - from_x, width);
    if (from_y < 0 || from_y >= (int64_t)canvas->height || first >= end) return;
    for (size_t c = 0; c < 3; c++)
        memcpy(canvas->spare + c * area_of(canvas) + y * width + first,
               plane(canvas, c) + from_y * width + from_x + first, end - first);
}

INLINE void warp_nearest(const Canvas *canvas, const double *m) {
    const size_t width = canvas->width, height = canvas->height, area = width * height;
    const uint8_t *restrict in = canvas->planes;
    int64_t step_x = fixed(m[0]), step_y = fixed(m[3]);
    for (size_t y = 0; y < height; y++) {
        int64_t from_x = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5) + (int64_t)y * fixed(m[1]);
        int64_t from_y = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5) + (int64_t)y * fixed(m[4]);
        if (step_x == ONE && step_y == 0) {
            copy_shifted(canvas, y, from_x >> 16, from_y >> 16);
            continue;
        }
        uint8_t *restrict out = canvas->spare + y * width;
        for (size_t x = 0; x < width; x++, from_x += step_x, from_y += step_y) {
            size_t column = from_x >> 16, row = from_y >> 16; /* A negative one becomes huge. */
            if (column >= width || row >= height) continue;
            for (size_t c = 0; c < 3; c++) out[c * area + x] = in[c * area + row * width + column];
        }
    }
}

/* The four inputs round a position along one axis. Pillow's warps have a sharper cubic than its resizing. */
typedef struct {
    size_t at[4];
    float weights[4];
} Taps;

INLINE Taps taps_at(double position, ptrdiff_t size, bool cubic) {
    double before = floor(position - 0.5);
    float d = (float)(position - 0.5 - before), e = 1 - d;
    Taps taps = {.weights = {0, e, d, 0}};
    if (cubic) taps = (Taps){.weights = {-d * e * e, e + d * e * e, d + d * d * e, -d * d * e}};
    for (ptrdiff_t k = 0; k < 4; k++) taps.at[k] = MIN(MAX((ptrdiff_t)before - 1 + k, 0), size - 1);
    return taps;
}

INLINE uint8_t interpolate(const uint8_t *levels, size_t width, const Taps *across, const Taps *down, bool cubic) {
    size_t first = cubic ? 0 : 1, end = cubic ? 4 : 3;
    float total = 0.001f; /* Pillow cuts the fraction off. This keeps a flat area from losing a level by that. */
    for (size_t j = first; j < end; j++) {
        float sum = 0;
        for (size_t i = first; i < end; i++) sum += across->weights[i] * levels[down->at[j] * width + across->at[i]];
        total += down->weights[j] * sum;
    }
    return clipped((int32_t)total);
}

INLINE void warp_smoothly(const Canvas *canvas, const double *m, bool cubic) {
    const size_t width = canvas->width, height = canvas->height, area = width * height;
    for (size_t y = 0; y < height; y++) {
        for (size_t x = 0; x < width; x++) {
            double from_x = m[0] * (x + 0.5) + m[1] * (y + 0.5) + m[2];
            double from_y = m[3] * (x + 0.5) + m[4] * (y + 0.5) + m[5];
            if (from_x < 0 || from_x >= width || from_y < 0 || from_y >= height) continue;
            Taps across = taps_at(from_x, width, cubic), down = taps_at(from_y, height, cubic);
            for (size_t c = 0; c < 3; c++)
                canvas->spare[c * area + y * width + x] = interpolate(plane(canvas, c), width, &across, &down, cubic);
        }
    }
}

INLINE void warp(Canvas *canvas, const double *matrix, int interpolation, const double *fill) {
    size_t area = area_of(canvas);
    for (size_t c = 0; c < 3; c++) memset(canvas->spare + c * area, clipped((int32_t)fill[c]), area);
    switch (interpolation) {
    case BILINEAR: warp_smoothly(canvas, matrix, false); break;
    case BICUBIC: warp_smoothly(canvas, matrix, true); break;
    default: warp_nearest(canvas, matrix);
    }
    swap_with_spare(canvas);
}

INLINE void apply(Canvas *canvas, const Operation *operation) {
    const double *arguments = operation->arguments, first = arguments[0];
    const float factor = (float)MIN(MAX(first, 0), 65536); /* A larger one changes nothing more, and would overflow. */
    const size_t area = area_of(canvas);
    switch ((Kind)operation->kind) {
    case BRIGHTNESS: brightness(canvas, factor); break;
    case CONTRAST: contrast(canvas, factor); break;
    case SATURATION: saturation(canvas, factor); break;
    case SHARPNESS: sharpness(canvas, factor); break;
    case HUE: hue(canvas, first); break;
    case GREY: grey(canvas); break;
    case SOLARIZE: solarize(canvas->planes, 3 * area, (int32_t)ceil(first)); break;
    case SOLARIZE_ADD: solarize_add(canvas->planes, 3 * area, clipped((int32_t)first)); break;
    case POSTERIZE: posterize(canvas->planes, 3 * area, (int32_t)first); break;
    case AUTOCONTRAST:
        for (size_t c = 0; c < 3; c++) autocontrast(canvas->passes, plane(canvas, c), area);
        break;
    case EQUALIZE:
        for (size_t c = 0; c < 3; c++) equalize(canvas->passes, plane(canvas, c), area);
        break;
    case BLUR: blur(canvas, first, arguments[1], arguments[2]); break;
    case WARP: warp(canvas, arguments, (int)arguments[6], arguments + 7); break;
    default: break; /* Erasing is done in output.c. */
    }
}

#define PAINTER(name, target)                                                                                   \
    target static void name##_put_row(const Canvas *canvas, const uint8_t *row, size_t count, size_t x, size_t y) { \
        put_row(canvas, row, count, x, y);                                                                      \
    }                                                                                                           \
    target static void name##_get_row(const Canvas *canvas, size_t y, uint8_t *row) { get_row(canvas, y, row); } \
    target static void name##_transpose(Canvas *canvas) { transpose(canvas); }                                  \
    target static void name##_apply(Canvas *canvas, const Operation *operation) { apply(canvas, operation); }   \
    const Painter name##_painter = {name##_put_row, name##_get_row, name##_transpose, name##_apply};

PAINTER(portable, )
#if defined(__x86_64__)
PAINTER(avx2, AVX2)
PAINTER(avx512, AVX512)
#endif
