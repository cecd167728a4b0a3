/* The thread that owns the wire. Nothing that it does depends on what the cells hold. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#include "keys.h"
#include "link.h"

/* How late a sleeper wakes depends on the load, so the end of each wait is spent spinning. */
#define MAX_SPIN (40 * MICROSECOND)
/* Where cells are close together, a full spin would leave no time for any other thread. */
#define MAX_SPIN_PERCENT 36
#define RECEIVE_BATCH 4
#define MAX_BATCHES_A_TICK 16

static int64_t clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static int64_t wait_until(int64_t deadline, int64_t spin) {
    int64_t now, wake = deadline - spin;
    while ((now = clock_now()) < deadline) {
        struct timespec until = {.tv_sec = wake / SECOND, .tv_nsec = wake % SECOND};
        if (now < wake)
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
    }
    return now;
}

static uint16_t next_random(void) {
    static uint16_t pool[256];
    static size_t left;
    if (left == 0) {
        random_fill(pool, sizeof pool);
        left = sizeof pool / sizeof *pool;
    }
    return pool[--left];
}

static bool same_endpoint(const union endpoint *a, const union endpoint *b) {
    if (a->any.sa_family != b->any.sa_family)
        return false;
    if (a->any.sa_family == AF_INET)
        return a->v4.sin_port == b->v4.sin_port && a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
    return a->v6.sin6_port == b->v6.sin6_port &&
           IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

static struct remote *remote_at(struct link *link, const union endpoint *endpoint) {
    for (size_t i = 0; i < link->remote_count; i++)
        if (same_endpoint(&link->remotes[i].endpoint, endpoint))
            return &link->remotes[i];
    return NULL;
}

static struct remote *first_due(struct link *link) {
    struct remote *first = link->remotes;
    for (size_t i = 1; i < link->remote_count; i++)
        if (link->remotes[i].schedule.deadline < first->schedule.deadline)
            first = &link->remotes[i];
    return first;
}

static void send_datagram(struct link *link, struct remote *remote) {
    bool sent = sendto(link->wire_fd, remote->datagram, link->terms.datagram_bytes, MSG_DONTWAIT,
                       &remote->endpoint.any, sizeof remote->endpoint) >= 0;
    remote->send_error = sent ? 0 : errno;
    if (sent)
        remote->peer.counters.cells_sent++;
    else
        remote->peer.counters.send_errors++;
}

/* Returns whether more may be waiting. */
static bool receive_batch(struct link *link, int64_t now) {
    /* One byte over, so that a datagram that is too long does not pass for a cell. */
    static uint8_t buffers[RECEIVE_BATCH][MAX_DATAGRAM_BYTES + 1];
    union endpoint senders[RECEIVE_BATCH];
    struct iovec spans[RECEIVE_BATCH];
    struct mmsghdr messages[RECEIVE_BATCH];
    for (int i = 0; i < RECEIVE_BATCH; i++) {
        spans[i] = (struct iovec){buffers[i], sizeof buffers[i]};
        messages[i].msg_hdr = (struct msghdr){.msg_name = &senders[i],
                                              .msg_namelen = sizeof senders[i],
                                              .msg_iov = &spans[i],
                                              .msg_iovlen = 1};
    }
    int count = recvmmsg(link->wire_fd, messages, RECEIVE_BATCH, MSG_DONTWAIT, NULL);
    for (int i = 0; i < count; i++) {
        struct remote *remote = remote_at(link, &senders[i]);
        if (remote)
            peer_receive(&remote->peer, now, buffers[i], messages[i].msg_len);
        else
            link->cells_from_strangers++;
    }
    return count == RECEIVE_BATCH;
}

/* A backlog or a flood gets only the time that is spare before the next deadline. */
static void receive_until(struct link *link, int64_t now, int64_t limit) {
    for (int batch = 0; batch < MAX_BATCHES_A_TICK && receive_batch(link, now); batch++)
        if (clock_now() >= limit)
            break;
}

void regulator_run(struct link *link) {
    int64_t tick = link->terms.tick, start = clock_now();
    int64_t spin = tick / (int64_t)link->remote_count * MAX_SPIN_PERCENT / 100;
    spin = spin < MAX_SPIN ? spin : MAX_SPIN;
    for (size_t i = 0; i < link->remote_count; i++) {
        int64_t first = start + tick * (int64_t)i / (int64_t)link->remote_count;
        link->remotes[i].schedule = (struct schedule){tick, first, first, 0};
    }
    for (struct remote *remote = link->remotes;;) {
        int64_t began = wait_until(remote->schedule.deadline, spin);
        if (remote->has_datagram)
            send_datagram(link, remote);
        int64_t now = clock_now();
        int64_t missed = schedule_advance(&remote->schedule, began, now, next_random());
        if (remote->has_datagram)
            remote->peer.counters.ticks_missed += missed;
        /* Sealed a tick ahead, so that only the send itself follows a deadline. */
        remote->has_datagram = peer_next_datagram(&remote->peer, now, remote->datagram);
        remote = first_due(link);
        receive_until(link, now, remote->schedule.deadline - spin);
    }
}
