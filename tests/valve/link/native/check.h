/* What the native tests share: an assertion, and seeded random numbers. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);                \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static inline size_t between(size_t lowest, size_t highest) {
    return lowest + (size_t)random() % (highest - lowest + 1);
}
