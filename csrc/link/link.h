/* The link's data path: two threads, joined by two rings for each peer.
 *
 *               device.c                        regulator.c
 *           works when there is load       does the same work on every tick
 *
 *   TUN --> route, pack --> outgoing ring --> seal a cell or a dummy, send on the deadline --> UDP
 *   TUN <-- check, unpack <-- incoming ring <-- open <-------------------------------------- UDP
 *
 * The regulator never waits for the other thread, wakes it, or shares a lock with it.
 */
#pragma once

#include <netinet/in.h>

#include "cell.h"
#include "peer.h"
#include "schedule.h"

union endpoint {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* The IPv4 addresses that a node may send from, and that are sent to it. */
struct subnets {
    size_t count;
    uint32_t network[MAX_SUBNETS], mask[MAX_SUBNETS];
};

struct remote {
    const char *name;
    union endpoint endpoint;
    struct subnets subnets;
    struct peer peer;

    /* The regulator's. */
    struct schedule schedule;
    bool has_datagram;
    uint8_t datagram[MAX_DATAGRAM_BYTES];
    _Atomic int send_error;

    /* The device thread's. */
    struct packer packer;
    struct unpacker unpacker;
    const char *logged_state;
};

struct link {
    int device_fd, wire_fd, status_fd;
    struct terms terms;
    struct subnets subnets;
    struct remote *remotes;
    size_t remote_count;
    bool realtime;
    _Atomic uint64_t cells_from_strangers, packets_unroutable;
};

/* Reads the words that `vllm-cc link up` passes. */
void link_init(struct link *link, int count, char **words);
_Noreturn void regulator_run(struct link *link);
_Noreturn void device_run(struct link *link);
void status_answer(const struct link *link);
void status_log_changes(struct link *link);
