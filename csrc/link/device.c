/* The thread that owns the TUN device. All work that grows with the load is here. */
#include <errno.h>
#include <poll.h>
#include <string.h>

#include "bytes.h"
#include "link.h"

#define IPV4_SOURCE_AT 12
#define IPV4_DESTINATION_AT 16
#define IPV4_HEADER_BYTES 20

/* The rings are polled, since waking this thread would be work that only real cells cause. */
#define MIN_POLL_INTERVAL (250 * MICROSECOND)
#define MAX_PACKETS_A_PASS 256

static bool holds(const struct subnets *subnets, const uint8_t *address) {
    uint32_t number = (uint32_t)load_number(address, 4);
    for (size_t i = 0; i < subnets->count; i++)
        if ((number & subnets->mask[i]) == subnets->network[i])
            return true;
    return false;
}

static bool goes_between(const struct subnets *from, const struct subnets *to,
                         const uint8_t *packet, size_t length) {
    return length >= IPV4_HEADER_BYTES && packet[0] >> 4 == 4 &&
           holds(from, packet + IPV4_SOURCE_AT) && holds(to, packet + IPV4_DESTINATION_AT);
}

static void route(struct link *link, const uint8_t *packet, size_t length) {
    for (size_t i = 0; i < link->remote_count; i++) {
        struct remote *remote = &link->remotes[i];
        if (!goes_between(&link->subnets, &remote->subnets, packet, length))
            continue;
        if (remote->peer.connected && packer_add(&remote->packer, packet, length)) {
            remote->peer.counters.packets_sent++;
            remote->peer.counters.bytes_sent += length;
        } else {
            remote->peer.counters.packets_dropped++;
        }
        return;
    }
    link->packets_unroutable++;
}

static void pull_packets(struct link *link) {
    /* One byte over, so that a packet that is too long is dropped, not cut short. */
    uint8_t packet[MAX_PACKET_BYTES + 1];
    for (int i = 0; i < MAX_PACKETS_A_PASS; i++) {
        ssize_t length = read(link->device_fd, packet, sizeof packet);
        if (length < 0 && (errno == EAGAIN || errno == EINTR))
            return;
        if (length < 0)
            FAIL("the link's device is gone: %s", strerror(errno));
        route(link, packet, smaller((size_t)length, sizeof packet));
    }
}

struct arrival {
    struct link *link;
    struct remote *remote;
};

static void deliver(void *context, const uint8_t *packet, size_t length) {
    struct arrival *arrival = context;
    struct peer_counters *counters = &arrival->remote->peer.counters;
    if (goes_between(&arrival->remote->subnets, &arrival->link->subnets, packet, length) &&
        write(arrival->link->device_fd, packet, length) >= 0) {
        counters->packets_received++;
        counters->bytes_received += length;
    } else {
        counters->packets_refused++;
    }
}

static void push_packets(struct link *link, struct remote *remote) {
    struct ring *ring = &remote->peer.incoming;
    struct arrival arrival = {link, remote};
    for (size_t waiting = ring_count(ring); waiting > 0; waiting--) {
        if (!unpack_cell(&remote->unpacker, ring_front(ring), ring->slot_bytes, deliver, &arrival))
            remote->peer.counters.packets_refused++;
        ring_release(ring);
    }
}

void device_run(struct link *link) {
    int64_t tick = link->terms.tick;
    int64_t interval = tick / 2 > MIN_POLL_INTERVAL ? tick / 2 : MIN_POLL_INTERVAL;
    const struct timespec timeout = {.tv_nsec = interval};
    struct pollfd watched[] = {{link->device_fd, POLLIN, 0}, {link->status_fd, POLLIN, 0}};
    for (;;) {
        if (ppoll(watched, 2, &timeout, NULL) < 0 && errno != EINTR)
            FAIL("cannot wait for packets: %s", strerror(errno));
        for (size_t i = 0; i < link->remote_count; i++)
            push_packets(link, &link->remotes[i]);
        pull_packets(link);
        /* A part-filled cell waits for more packets only while the ring will not run dry. */
        for (size_t i = 0; i < link->remote_count; i++)
            if ((int64_t)ring_count(&link->remotes[i].peer.outgoing) * tick < interval)
                packer_flush(&link->remotes[i].packer);
        status_log_changes(link);
        if (watched[1].revents)
            status_answer(link);
    }
}
