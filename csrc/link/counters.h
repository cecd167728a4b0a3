/* What `vllm-cc link status` reports. Each counter has one thread that writes it. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define PEER_COUNTERS(X)                                                                           \
    X(handshakes)                                                                                  \
    X(handshakes_failed)                                                                           \
    X(cells_sent)                                                                                  \
    X(cells_received)                                                                              \
    X(cells_lost)                                                                                  \
    X(cells_altered)                                                                               \
    X(cells_replayed)                                                                              \
    X(cells_stale)                                                                                 \
    X(cells_overflowed)                                                                            \
    X(ticks_missed)                                                                                \
    X(send_errors)                                                                                 \
    X(packets_sent)                                                                                \
    X(packets_received)                                                                            \
    X(packets_dropped)                                                                             \
    X(packets_refused)                                                                             \
    X(bytes_sent)                                                                                  \
    X(bytes_received)

struct peer_counters {
#define DECLARE(name) _Atomic uint64_t name;
    PEER_COUNTERS(DECLARE)
#undef DECLARE
};
