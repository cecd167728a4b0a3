/* Big-endian numbers at any alignment. */
#pragma once

#include <stddef.h>
#include <stdint.h>

static inline uint64_t load_number(const uint8_t *from, size_t bytes) {
    uint64_t value = 0;
    for (size_t i = 0; i < bytes; i++)
        value = value << 8 | from[i];
    return value;
}

static inline void store_number(uint8_t *to, size_t bytes, uint64_t value) {
    for (; bytes > 0; value >>= 8)
        to[--bytes] = (uint8_t)value;
}

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
