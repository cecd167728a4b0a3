/* What `vllm-cc link status` reports. Each counter has one thread that writes it.
 *
 *   cells_lost            never came
 *   cells_altered         had the wrong size or form, or failed authentication
 *   cells_replayed        failed, with a number not above the newest: a replay, or over 63 late
 *   cells_stale           belonged to no live session, as after a restart
 *   cells_overflowed      came while the incoming ring was full
 *   cells_from_strangers  came from no peer's endpoint
 *   ticks_missed          were skipped after a long stall
 *   packets_dropped       met a full outgoing ring, or a peer that was not connected
 *   packets_refused       came in with addresses that the config does not allow
 *   packets_unroutable    were to go out with such addresses
 */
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
