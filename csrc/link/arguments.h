/* Numbers on the command line. */
#pragma once

#include <limits.h>
#include <stdint.h>
#include <stdlib.h>

#include "fail.h"

static inline int64_t parse_number(const char *word, int64_t lowest, int64_t highest) {
    char *end;
    int64_t number = strtoll(word, &end, 10);
    if (end == word || *end || number < lowest || number > highest)
        FAIL("bad number %s", word);
    return number;
}

static inline int parse_fd(const char *word) { return (int)parse_number(word, 0, INT_MAX); }
