/* Two peers that talk in memory, on a clock that the test moves. */
#pragma once

#include <string.h>

#include "check.h"
#include "keys.h"
#include "peer.h"

#define DATAGRAM_BYTES 548 /* the smallest that a config allows, so that handshakes are split */
#define PAYLOAD_BYTES (DATAGRAM_BYTES - CELL_OVERHEAD)
#define TICK MILLISECOND
#define REKEY_AFTER (5 * SECOND)
#define RING_CELLS 128

struct end {
    struct terms terms;
    uint8_t fingerprint[FINGERPRINT_BYTES];
    struct peer peer;
};

static struct end initiator, responder;
static int64_t now;

static inline void end_give_key(struct end *end) {
    EVP_PKEY *key = key_generate();
    SSL_CTX_free(end->terms.tls);
    end->terms = (struct terms){DATAGRAM_BYTES, TICK, REKEY_AFTER, NULL, {0}};
    CHECK(key_fingerprint(key, end->fingerprint));
    terms_init(&end->terms, key);
    EVP_PKEY_free(key);
}

/* Also a restart: all that the end knew is forgotten. */
static inline void end_start(struct end *end) {
    struct peer *peer = &end->peer;
    session_free(peer->previous);
    session_free(peer->current);
    session_free(peer->next);
    free(peer->outgoing.slots);
    free(peer->incoming.slots);
    const struct end *other = end == &initiator ? &responder : &initiator;
    peer_init(peer, &end->terms, other->fingerprint, end == &initiator, RING_CELLS, RING_CELLS);
}

static inline void pair_start(void) {
    end_give_key(&initiator);
    end_give_key(&responder);
    end_start(&initiator);
    end_start(&responder);
}

static inline void carry(struct end *from, struct end *to) {
    uint8_t datagram[DATAGRAM_BYTES];
    bool sends = peer_next_datagram(&from->peer, now, datagram);
    CHECK(sends || !from->peer.connected);
    if (sends)
        peer_receive(&to->peer, now, datagram, sizeof datagram);
}

static inline void drain(struct end *end) {
    while (ring_front(&end->peer.incoming))
        ring_release(&end->peer.incoming);
}

static inline void pair_run(int64_t duration) {
    for (int64_t end = now + duration; now < end; now += TICK) {
        carry(&initiator, &responder);
        carry(&responder, &initiator);
        drain(&initiator);
        drain(&responder);
    }
}

static inline void pair_connect(void) {
    pair_start();
    pair_run(20 * TICK);
    CHECK(initiator.peer.connected && responder.peer.connected);
}
