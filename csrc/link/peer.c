#include "peer.h"

#include <string.h>

#include "keys.h"

void peer_init(struct peer *peer, const struct terms *terms, const uint8_t *fingerprint,
               bool initiates, size_t outgoing_cells, size_t incoming_cells) {
    *peer = (struct peer){
        .terms = terms,
        .initiates = initiates,
        .handshake_began_at = INT64_MIN / 2, /* never */
        .problem = PROBLEM_NO_ANSWER,
    };
    memcpy(peer->fingerprint, fingerprint, FINGERPRINT_BYTES);
    ring_init(&peer->outgoing, outgoing_cells, payload_bytes(terms));
    ring_init(&peer->incoming, incoming_cells, payload_bytes(terms));
}

static void discard(struct session **session) {
    session_free(*session);
    *session = NULL;
}

static bool has_id(const struct session *session, uint32_t id) {
    return session && session->id == id;
}

static bool may_begin_handshake(const struct peer *peer, int64_t now) {
    return now - peer->handshake_began_at >= HANDSHAKE_MIN_INTERVAL + 16 * peer->terms->tick;
}

static void begin_handshake(struct peer *peer, int64_t now, uint32_t id) {
    discard(&peer->next);
    peer->next = session_new(peer->terms, peer->fingerprint, id, peer->initiates);
    peer->handshake_began_at = now;
}

static void adopt_next(struct peer *peer, int64_t now) {
    discard(&peer->previous);
    peer->previous = peer->current;
    peer->current = peer->next;
    peer->next = NULL;
    peer->keyed_at = peer->heard_at = now;
    peer->counters.handshakes++;
    peer->problem = PROBLEM_NONE;
    peer->connected = true;
}

static void retire_old_sessions(struct peer *peer, int64_t now) {
    if (peer->previous && now - peer->keyed_at > OLD_KEY_GRACE)
        discard(&peer->previous);
    if (peer->next && now - peer->handshake_began_at > HANDSHAKE_TIMEOUT)
        discard(&peer->next);
    if (!peer->current)
        return;
    bool silent = now - peer->heard_at > SILENCE_BEFORE_DOWN;
    bool overdue = now - peer->keyed_at > peer->terms->rekey_after + KEY_OVERDUE_LIMIT;
    if (silent || overdue || peer->current->failure) {
        discard(&peer->current);
        if (peer->problem == PROBLEM_NONE)
            peer->problem = silent ? PROBLEM_NO_ANSWER : PROBLEM_HANDSHAKE;
        peer->connected = false;
    }
}

static bool wants_handshake(const struct peer *peer, int64_t now) {
    return !peer->current || now - peer->heard_at > SILENCE_BEFORE_HANDSHAKE ||
           now - peer->keyed_at >= peer->terms->rekey_after;
}

static bool next_handshake_datagram(struct peer *peer, int64_t now, uint8_t *datagram) {
    if (peer->initiates && !peer->next && wants_handshake(peer, now) &&
        may_begin_handshake(peer, now)) {
        uint32_t id;
        do
            random_fill(&id, sizeof id);
        while (has_id(peer->current, id) || has_id(peer->previous, id));
        begin_handshake(peer, now, id);
    }
    if (!peer->next)
        return false;
    session_resend_if_due(peer->next);
    if (session_write_handshake(peer->next, datagram))
        return true;
    /* Only now, so that the alert that tells the peer why has gone out. */
    if (peer->next->failure)
        discard(&peer->next);
    return false;
}

bool peer_next_datagram(struct peer *peer, int64_t now, uint8_t *datagram) {
    static uint8_t dummy[MAX_DATAGRAM_BYTES];
    retire_old_sessions(peer, now);
    if (next_handshake_datagram(peer, now, datagram))
        return true;
    const uint8_t *payload = ring_front(&peer->outgoing);
    bool sealed = peer->current && session_seal(peer->current, payload ? payload : dummy, datagram);
    if (payload)
        ring_release(&peer->outgoing);
    return sealed;
}

static void receive_handshake(struct peer *peer, int64_t now, const struct datagram *datagram) {
    uint32_t id = datagram->session;
    /* Anyone can forge a greeting, so it displaces only a handshake, never a session in use. */
    if (datagram->is_greeting && !peer->initiates && may_begin_handshake(peer, now) &&
        !has_id(peer->next, id) && !has_id(peer->current, id) && !has_id(peer->previous, id))
        begin_handshake(peer, now, id);
    if (!has_id(peer->next, id) || peer->next->failure) {
        peer->counters.cells_stale++;
        return;
    }
    session_take_handshake(peer->next, datagram);
    if (peer->next->failure) {
        peer->counters.handshakes_failed++;
        peer->problem = peer->next->failure;
    } else if (peer->initiates && peer->next->established) {
        adopt_next(peer, now);
    }
}

static void count_arrival(struct peer *peer, struct session *session, uint64_t sequence) {
    peer->counters.cells_received++;
    if (sequence < session->highest_sequence) {
        /* It was counted as lost when a later one overtook it, unless that was the first. */
        peer->counters.cells_lost -= peer->counters.cells_lost > 0;
        return;
    }
    /* The handshake uses the first numbers, and more of them if it had to repeat itself. */
    if (session->highest_sequence > 0)
        peer->counters.cells_lost += sequence - session->highest_sequence - 1;
    session->highest_sequence = sequence;
}

static void receive_cell(struct peer *peer, int64_t now, const struct datagram *datagram) {
    static uint8_t overflow[MAX_DATAGRAM_BYTES];
    struct session *session = has_id(peer->current, datagram->session)    ? peer->current
                              : has_id(peer->previous, datagram->session) ? peer->previous
                              : has_id(peer->next, datagram->session)     ? peer->next
                                                                          : NULL;
    if (!session || !session->established) {
        peer->counters.cells_stale++;
        return;
    }
    uint8_t *slot = ring_back(&peer->incoming);
    if (!session_open(session, datagram, slot ? slot : overflow)) {
        /* OpenSSL drops both kinds without saying which. */
        if (datagram->sequence <= session->highest_sequence)
            peer->counters.cells_replayed++;
        else
            peer->counters.cells_altered++;
        return;
    }
    count_arrival(peer, session, datagram->sequence);
    /* Dummies are queued too: this thread never looks inside a cell. */
    if (slot)
        ring_publish(&peer->incoming);
    else
        peer->counters.cells_overflowed++;
    if (session == peer->next) /* the initiator has finished too */
        adopt_next(peer, now);
    else if (session == peer->current)
        peer->heard_at = now;
}

void peer_receive(struct peer *peer, int64_t now, const uint8_t *bytes, size_t length) {
    struct datagram datagram;
    bool right_size = length == peer->terms->datagram_bytes;
    if (!right_size || !datagram_parse(&datagram, bytes, length)) {
        peer->counters.cells_altered++;
        if (!peer->current && length > HEADER_BYTES && bytes[HEADER_KIND_AT] == KIND_HANDSHAKE)
            peer->problem = bytes[0] != PROTOCOL_VERSION ? PROBLEM_OTHER_VERSION
                            : right_size                 ? PROBLEM_HANDSHAKE
                                                         : PROBLEM_OTHER_SIZE;
    } else if (datagram.kind == KIND_CELL) {
        receive_cell(peer, now, &datagram);
    } else {
        receive_handshake(peer, now, &datagram);
    }
}
