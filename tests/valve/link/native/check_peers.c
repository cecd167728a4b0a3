/* The life of a connection, with real OpenSSL at both ends. */
#include "bytes.h"
#include "pair.h"

static void seal(struct end *from, uint64_t number, uint8_t *datagram) {
    uint8_t *payload = ring_back(&from->peer.outgoing);
    memset(payload, 0, PAYLOAD_BYTES);
    store_number(payload, 8, number);
    ring_publish(&from->peer.outgoing);
    CHECK(peer_next_datagram(&from->peer, now, datagram));
}

/* The number in the cell, or 0 if it was dropped. */
static uint64_t deliver(struct end *to, const uint8_t *datagram, size_t length) {
    peer_receive(&to->peer, now, datagram, length);
    const uint8_t *payload = ring_front(&to->peer.incoming);
    uint64_t number = payload ? load_number(payload, 8) : 0;
    drain(to);
    return number;
}

static void check_carries_both_ways(void) {
    uint8_t datagram[DATAGRAM_BYTES];
    seal(&initiator, 7, datagram);
    CHECK(deliver(&responder, datagram, sizeof datagram) == 7);
    seal(&responder, 8, datagram);
    CHECK(deliver(&initiator, datagram, sizeof datagram) == 8);
}

static uint64_t dropped(const struct end *end) {
    const struct peer_counters *counters = &end->peer.counters;
    return counters->cells_altered + counters->cells_replayed + counters->cells_stale;
}

static void check_any_changed_bit_or_length_is_dropped_and_counted(void) {
    uint8_t datagram[DATAGRAM_BYTES + 1] = {0};
    pair_connect();
    seal(&initiator, 1, datagram);
    for (size_t bit = 0; bit < 8 * DATAGRAM_BYTES; bit++) {
        datagram[bit / 8] ^= 1 << bit % 8;
        CHECK(deliver(&responder, datagram, DATAGRAM_BYTES) == 0 && dropped(&responder) == bit + 1);
        datagram[bit / 8] ^= 1 << bit % 8;
    }
    for (size_t length = 0; length <= DATAGRAM_BYTES + 1; length++)
        CHECK(length == DATAGRAM_BYTES || deliver(&responder, datagram, length) == 0);
    CHECK(dropped(&responder) == 9 * DATAGRAM_BYTES + 1);
    CHECK(deliver(&responder, datagram, DATAGRAM_BYTES) == 1);
}

static void check_reordered_cells_pass_once_and_reflected_ones_never(void) {
    uint8_t datagrams[65][DATAGRAM_BYTES];
    pair_connect();
    for (size_t i = 0; i < 65; i++)
        seal(&initiator, i + 1, datagrams[i]);
    for (size_t i = 65; i-- > 1;) {
        CHECK(deliver(&initiator, datagrams[i], DATAGRAM_BYTES) == 0);
        CHECK(deliver(&responder, datagrams[i], DATAGRAM_BYTES) == i + 1);
        CHECK(deliver(&responder, datagrams[i], DATAGRAM_BYTES) == 0);
    }
    CHECK(responder.peer.counters.cells_replayed == 64 && responder.peer.counters.cells_lost == 1);
    CHECK(deliver(&responder, datagrams[0], DATAGRAM_BYTES) == 0); /* 64 cells late */
    pair_run(REKEY_AFTER + 2 * OLD_KEY_GRACE);
    uint64_t stale = responder.peer.counters.cells_stale;
    CHECK(deliver(&responder, datagrams[0], DATAGRAM_BYTES) == 0);
    CHECK(responder.peer.counters.cells_stale == stale + 1);
}

static void check_renewing_keys_loses_nothing(void) {
    enum { DELAY = 9 };
    uint8_t in_flight[2][DELAY][DATAGRAM_BYTES];
    uint64_t offered[2] = {0}, received[2] = {0};
    struct end *ends[] = {&initiator, &responder};
    pair_connect();
    for (int64_t step = 0; step < 7 * REKEY_AFTER / 2 / TICK; step++, now += TICK) {
        for (int way = 0; way < 2; way++) {
            uint8_t *datagram = in_flight[way][step % DELAY];
            uint64_t number = step < DELAY ? 0 : deliver(ends[!way], datagram, DATAGRAM_BYTES);
            CHECK(number == 0 || number == ++received[way]);
            seal(ends[way], ++offered[way], datagram);
        }
    }
    CHECK(initiator.peer.counters.handshakes == 4 && responder.peer.counters.handshakes == 4);
    CHECK(received[0] + RING_CELLS > offered[0] && received[1] + RING_CELLS > offered[1]);
}

static void check_either_end_may_restart(void) {
    pair_connect();
    for (int round = 0; round < 4; round++) {
        end_start(round % 2 ? &initiator : &responder);
        pair_run(2 * SILENCE_BEFORE_HANDSHAKE);
        check_carries_both_ways();
    }
}

static void check_a_replayed_handshake_does_not_disturb_the_session(void) {
    uint8_t greeting[DATAGRAM_BYTES];
    pair_start();
    CHECK(peer_next_datagram(&initiator.peer, now, greeting));
    end_start(&initiator);
    pair_run(2 * HANDSHAKE_MIN_INTERVAL);
    deliver(&responder, greeting, sizeof greeting);
    CHECK(responder.peer.next);
    pair_run(20 * TICK);
    check_carries_both_ways();
    CHECK(responder.peer.counters.handshakes == 1);
    pair_run(REKEY_AFTER);
    CHECK(responder.peer.counters.handshakes == 2);
}

static void check_an_impostor_is_refused(struct end *impostor, struct end *victim) {
    pair_start();
    end_give_key(impostor);
    pair_run(4 * HANDSHAKE_MIN_INTERVAL);
    CHECK(!victim->peer.connected && victim->peer.counters.cells_received == 0);
    CHECK(victim->peer.problem == PROBLEM_WRONG_KEY && victim->peer.counters.handshakes_failed > 0);
    CHECK(!impostor->peer.connected && impostor->peer.problem == PROBLEM_OUR_KEY_REFUSED);
}

static void check_an_initiator_without_a_certificate_is_refused(void) {
    pair_start();
    initiator.peer.next = session_new(&initiator.terms, initiator.peer.fingerprint, 1, true);
    initiator.peer.handshake_began_at = now;
    SSL_certs_clear(initiator.peer.next->ssl);
    pair_run(20 * TICK);
    CHECK(!responder.peer.connected && responder.peer.counters.handshakes_failed == 1);
}

static void check_a_silent_peer_is_given_up(void) {
    uint8_t datagram[DATAGRAM_BYTES];
    pair_connect();
    now += SILENCE_BEFORE_DOWN - SECOND;
    CHECK(peer_next_datagram(&responder.peer, now, datagram));
    now += 2 * SECOND;
    CHECK(!peer_next_datagram(&responder.peer, now, datagram) && !responder.peer.connected);
    pair_run(20 * TICK);
    check_carries_both_ways();
}

static void check_blocking_handshakes_cannot_keep_a_key_in_use(void) {
    uint8_t datagram[DATAGRAM_BYTES];
    pair_connect();
    int64_t limit = now + REKEY_AFTER + KEY_OVERDUE_LIMIT;
    for (; now < limit + SECOND; now += 50 * TICK) {
        CHECK(now > limit - SECOND || (initiator.peer.connected && responder.peer.connected));
        if (peer_next_datagram(&initiator.peer, now, datagram) &&
            datagram[HEADER_KIND_AT] == KIND_CELL)
            deliver(&responder, datagram, sizeof datagram);
        carry(&responder, &initiator);
    }
    CHECK(!initiator.peer.connected && !responder.peer.connected);
}

static void check_a_full_ring_does_not_end_the_session(void) {
    pair_connect();
    for (int i = 0; i < RING_CELLS + 10; i++)
        carry(&initiator, &responder);
    CHECK(responder.peer.counters.cells_overflowed == 10);
    drain(&responder);
    check_carries_both_ways();
}

int main(void) {
    check_any_changed_bit_or_length_is_dropped_and_counted();
    check_reordered_cells_pass_once_and_reflected_ones_never();
    check_renewing_keys_loses_nothing();
    check_either_end_may_restart();
    check_a_replayed_handshake_does_not_disturb_the_session();
    check_an_impostor_is_refused(&initiator, &responder);
    check_an_impostor_is_refused(&responder, &initiator);
    check_an_initiator_without_a_certificate_is_refused();
    check_a_silent_peer_is_given_up();
    check_blocking_handshakes_cannot_keep_a_key_in_use();
    check_a_full_ring_does_not_end_the_session();
}
