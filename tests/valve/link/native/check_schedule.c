/* Seeded properties of the schedule: it never drifts, and never makes up for a late tick. */
#include "check.h"
#include "schedule.h"

static void check(int64_t tick, size_t stall_percent) {
    struct schedule schedule = {tick, 0, 0};
    int64_t ticks = 0, missed = 0;
    for (int sent = 0; sent < 5000; sent++) {
        int64_t began = schedule.deadline + between(0, tick / 8);
        began += between(0, 99) < stall_percent ? between(0, 30 * tick) : 0;
        int64_t ended = began + between(0, tick / 8);
        ended += between(0, 99) < stall_percent ? between(0, 30 * tick) : 0;

        int64_t given_up = schedule_advance(&schedule, began, ended, (uint16_t)random());
        missed += given_up;
        ticks += 1 + given_up;
        CHECK(schedule.deadline >= ticks * tick && schedule.deadline <= ticks * tick + tick / 4);
        CHECK(schedule.deadline >= began + tick / 2 && schedule.deadline >= ended + tick / 4);
        CHECK(schedule.deadline <= ended + 3 * tick / 2);
    }
    CHECK((missed == 0) == (stall_percent == 0));
}

int main(void) {
    for (unsigned seed = 1; seed <= 100; seed++) {
        srandom(seed);
        check(between(2000, 50000000), seed % 2 * 10);
    }
}
