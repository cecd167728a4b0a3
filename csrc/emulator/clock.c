#include "clock.h"

#include <errno.h>

#define LEAST_SPIN (500 * MICROSECOND)

// How much of a wait is spun. It follows how late this machine's timers have lately been.
static _Atomic int64_t spin = 2 * MILLISECOND;

void sleep_until(int64_t deadline) {
    struct timespec time = {deadline / SECOND, deadline % SECOND};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL) == EINTR) continue;
}

void wait_until(int64_t deadline) {
    int64_t tail = spin, wake_at = deadline - tail;
    if (now() < wake_at) {
        sleep_until(wake_at);
        int64_t overrun = now() - wake_at;
        tail = later(later(overrun + overrun / 4, tail - tail / 32), LEAST_SPIN);
        spin = tail < WORST_OVERRUN ? tail : WORST_OVERRUN;
    }
    while (now() < deadline) continue;
}

int64_t reserve(_Atomic int64_t *free_at, int64_t duration) {
    int64_t seen = *free_at, end;
    do end = later(seen, now()) + duration;
    while (!atomic_compare_exchange_weak(free_at, &seen, end));
    return end;
}
