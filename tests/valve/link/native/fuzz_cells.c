/* libFuzzer target: the payloads that a peer which holds a valid key could send. */
#include <string.h>

#include "bytes.h"
#include "cell.h"
#include "check.h"

static void read_packet(void *unused, const uint8_t *packet, size_t length) {
    static volatile uint8_t ends;
    (void)unused;
    CHECK(length > 0 && length <= MAX_PACKET_BYTES);
    ends ^= packet[0] ^ packet[length - 1];
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct unpacker unpacker;
    for (size_t slot = 0; slot < REASSEMBLY_SLOTS; slot++)
        unpacker.partial[slot].missing = 0;
    /* Each payload is a length and its bytes, copied so that the sanitizer guards its end. */
    for (size_t at = 0; at + 2 <= size;) {
        size_t length = smaller(load_number(data + at, 2), size - at - 2);
        uint8_t *payload = memcpy(malloc(length), data + at + 2, length);
        unpack_cell(&unpacker, payload, length, read_packet, NULL);
        free(payload);
        at += 2 + length;
    }
    /* An overflow from one slot into the next stays inside the struct, unseen by the sanitizer. */
    for (size_t slot = 0; slot < REASSEMBLY_SLOTS; slot++) {
        const struct partial_packet *partial = &unpacker.partial[slot];
        CHECK(partial->missing <= partial->length && partial->length <= MAX_PACKET_BYTES);
    }
    return 0;
}
