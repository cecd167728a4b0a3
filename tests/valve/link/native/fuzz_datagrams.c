/* libFuzzer target: what anyone on the network could send. None of it may be delivered, or end
 * the session. The input is laid over a real cell, a real greeting, or nothing. */
#include "bytes.h"
#include "pair.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static uint8_t originals[3][DATAGRAM_BYTES];
    if (!responder.peer.connected) {
        pair_start();
        CHECK(peer_next_datagram(&initiator.peer, now, originals[1]));
        end_start(&initiator);
        pair_run(20 * TICK);
    }
    if (size == 0)
        return 0;
    /* The cell is delivered first, so that even an unchanged copy must be dropped. */
    CHECK(peer_next_datagram(&initiator.peer, now, originals[0]));
    peer_receive(&responder.peer, now, originals[0], DATAGRAM_BYTES);
    CHECK(ring_count(&responder.peer.incoming) == 1);
    drain(&responder);

    size_t length = data[0] & 4 ? size - 1 : DATAGRAM_BYTES;
    uint8_t *forged = calloc(length, 1), answer[DATAGRAM_BYTES];
    memcpy(forged, originals[data[0] % 3], smaller(length, DATAGRAM_BYTES));
    for (size_t i = 0; i < smaller(length, size - 1); i++)
        forged[i] ^= data[i + 1];
    if (data[0] & 8) /* lifts the limit on how often a greeting is heard */
        responder.peer.handshake_began_at = -HANDSHAKE_TIMEOUT / 2;
    peer_receive(&responder.peer, now, forged, length);
    free(forged);

    CHECK(ring_count(&responder.peer.incoming) == 0);
    CHECK(peer_next_datagram(&responder.peer, now, answer));
    CHECK(responder.peer.connected && responder.peer.counters.handshakes == 1);
    return 0;
}
