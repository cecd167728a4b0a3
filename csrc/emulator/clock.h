// Time, in nanoseconds on a clock that all processes share.
#pragma once

#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

static inline int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static inline int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

// The most by which a sleep is expected to overrun.
#define WORST_OVERRUN (5 * MILLISECOND)

void sleep_until(int64_t deadline);  // cheap, and may be late
void wait_until(int64_t deadline);   // precise

// Books the next `duration` on something that serves one user at a time. Returns when that ends.
int64_t reserve(_Atomic int64_t *free_at, int64_t duration);
