/* Where the elements of an image go in a batch: in planes, with the channels last, or in patches. */
#include <math.h>
#include <string.h>

#include "kernel.h"

/* Counted in elements from the image's first. */
static size_t place_of(const Output *output, size_t x, size_t y, size_t channel) {
    size_t patch = output->format->patch_size;
    switch (output->format->layout) {
    case PLANES: return (channel * output->height + y) * output->width + x;
    case CHANNELS_LAST: return 3 * (y * output->width + x) + channel;
    default: {
        size_t number = y / patch * (output->width / patch) + x / patch;
        return 3 * ((number * patch + y % patch) * patch + x % patch) + channel;
    }
    }
}

void store_row(const Output *output, const uint8_t *row, size_t y) {
    const Format *format = output->format;
    size_t size = element_size(format->element), patch = format->patch_size, width = output->width;
    uint8_t *out = output->image + size * place_of(output, 0, y, 0);
    switch (format->layout) {
    case PLANES: output->passes->store_planes(format, row, width, out, size * width * output->height); break;
    case CHANNELS_LAST: output->passes->store_runs(format, row, width, 1, out, 0); break;
    case PATCHES: output->passes->store_runs(format, row, patch, width / patch, out, 3 * size * patch * patch); break;
    }
}

void finish_output(const Output *output) {
    size_t used = 3 * element_size(output->format->element) * output->width * output->height;
    memset(output->image + used, 0, output->format->bytes - used); /* The patches that the image does not fill. */
    output->passes->finish();
}

/* Normal noise is a random one of these quantiles, which is many times cheaper than a logarithm. */
enum { QUANTILE_BITS = 12, QUANTILES = 1 << QUANTILE_BITS };
static float normal_quantiles[QUANTILES];

void prepare_noise(void) {
    double x = 0;
    for (int i = QUANTILES / 2; i < QUANTILES; i++) {
        for (int step = 0; step < 5; step++) /* Newton's method, from the quantile before. */
            x -= (0.5 * erfc(-x / sqrt(2)) - (i + 0.5) / QUANTILES) * sqrt(2 * M_PI) * exp(x * x / 2);
        normal_quantiles[i] = (float)x;
        normal_quantiles[QUANTILES - 1 - i] = (float)-x;
    }
}

/* The mixing function of order/hashing.py. */
static uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

static size_t within(double value, size_t most) { return (size_t)MIN(MAX(value, 0), (double)most); }

void erase(const Output *output, const double *arguments) {
    size_t left = within(arguments[0], output->width), right = within(arguments[0] + arguments[2], output->width);
    size_t top = within(arguments[1], output->height), bottom = within(arguments[1] + arguments[3], output->height);
    const double *values = arguments + 4;
    uint64_t seed = within(arguments[7], LARGEST_ARGUMENT), counter = seed << 32;
    Element element = output->format->element;
    size_t size = element_size(element), next_channel = place_of(output, 0, 0, 1);
    for (size_t y = top; y < bottom; y++) {
        for (size_t x = left; x < right; x++) {
            uint8_t *out = output->image + size * place_of(output, x, y, 0);
            uint64_t bits = scramble(counter++);
            for (size_t c = 0; c < 3; c++, bits >>= QUANTILE_BITS) {
                float value = seed ? normal_quantiles[bits % QUANTILES] : (float)values[c];
                store_value(element, value, out + size * c * next_channel);
            }
        }
    }
}
