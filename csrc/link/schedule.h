/* When a peer's cells are due: one in each tick of a grid that is fixed at start-up. */
#pragma once

#include <stdint.h>

struct schedule {
    int64_t tick;
    int64_t grid_point; /* where the coming tick begins */
    int64_t deadline;
    int64_t lag; /* how far behind the grid a stall has left the deadlines */
};

/* Each deadline lies a secret, random way into the first part of its tick. That buries the small
 * delays that load causes, such as cache misses, in noise which load does not cause. */
#define DITHER_PERCENT 25

/* After a stall, the deadlines ease back onto the grid by this fraction of a tick at a time.
 * Skipping the late ticks would let load, which causes short stalls, show in the rate. */
#define EASING_DIVISOR 16
/* The ticks of a longer stall are given up. */
#define MAX_LAG_TICKS 32

/* Moves on from a send that began and ended at these times, and returns the ticks given up.
 * The next send begins at least half a tick after this one began. Since a stall can come in the
 * middle of a send, it also begins at least a quarter of a tick after this one ended. */
static inline int64_t schedule_advance(struct schedule *schedule, int64_t began, int64_t ended,
                                       uint16_t random) {
    int64_t tick = schedule->tick;
    int64_t dither = tick * DITHER_PERCENT / 100 * random / (UINT16_MAX + 1);
    int64_t earliest = ended - began < tick / 4 ? began + tick / 2 : ended + tick / 4;
    int64_t forced = earliest - (schedule->grid_point + tick + dither);
    int64_t eased = schedule->lag - tick / EASING_DIVISOR;
    int64_t lag = forced > eased ? forced : eased;
    int64_t missed = lag > MAX_LAG_TICKS * tick ? lag / tick : 0;
    schedule->lag = lag > 0 ? lag - missed * tick : 0;
    schedule->grid_point += (1 + missed) * tick;
    schedule->deadline = schedule->grid_point + schedule->lag + dither;
    return missed;
}
