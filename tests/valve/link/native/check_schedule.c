/* Seeded properties of the schedule: it never drifts, and never bursts after a stall. */
#include "check.h"
#include "schedule.h"

#define SENDS 5000
#define WINDOW 32

/* Returns the ticks given up. */
static int64_t check(int64_t tick, size_t stalls_in_1000, int64_t longest_stall) {
    struct schedule schedule = {tick, 0, 0, 0};
    int64_t missed = 0, sent_at[SENDS];
    for (int sent = 0; sent < SENDS; sent++) {
        size_t stalls = sent < SENDS - 1000 ? stalls_in_1000 : 0;
        int64_t began = schedule.deadline + between(0, tick / 8);
        began += between(0, 999) < stalls ? between(0, longest_stall) : 0;
        int64_t ended = began + between(0, tick / 8);
        ended += between(0, 999) < stalls ? between(0, longest_stall) : 0;
        sent_at[sent] = began;

        missed += schedule_advance(&schedule, began, ended, (uint16_t)random());
        CHECK(schedule.deadline >= (sent + 1 + missed) * tick);
        CHECK(schedule.deadline >= began + tick / 2 && schedule.deadline >= ended + tick / 4);
        CHECK(schedule.deadline <= ended + 3 * tick / 2);
        /* Easing may take two ticks off the window, and dither and one late send another. */
        CHECK(sent < WINDOW || began - sent_at[sent - WINDOW] >= (WINDOW - 3) * tick);
    }
    CHECK(schedule.deadline <= (SENDS + missed) * tick + tick / 4);
    return missed;
}

int main(void) {
    for (unsigned seed = 1; seed <= 50; seed++) {
        srandom(seed);
        int64_t tick = between(2000, 10000000);
        CHECK(check(tick, 0, 0) == 0);
        CHECK(check(tick, 3, 3 * tick) == 0);
        CHECK(check(tick, 100, 100 * tick) > 0);
    }
}
