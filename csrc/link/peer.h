/* The lasting connection to one peer: which session is in use, and when to make another.
 *
 * One of the two ends starts every handshake. A session is `next` until both ends can read it,
 * then `current`, then briefly `previous`, for cells still on their way.
 */
#pragma once

#include "counters.h"
#include "ring.h"
#include "session.h"

struct peer {
    const struct terms *terms;
    uint8_t fingerprint[FINGERPRINT_BYTES];
    bool initiates;
    struct session *previous, *current, *next;
    int64_t keyed_at, heard_at, handshake_began_at;

    /* The rest is shared with the thread that serves the device. */
    struct ring outgoing, incoming;
    struct peer_counters counters;
    _Atomic bool connected;
    _Atomic enum problem problem;
};

void peer_init(struct peer *peer, const struct terms *terms, const uint8_t *fingerprint,
               bool initiates, size_t outgoing_cells, size_t incoming_cells);
/* Writes the datagram for the next tick. Only a peer that is not connected may have none. */
bool peer_next_datagram(struct peer *peer, int64_t now, uint8_t *datagram);
void peer_receive(struct peer *peer, int64_t now, const uint8_t *bytes, size_t length);
