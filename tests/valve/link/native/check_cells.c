/* Seeded properties of packing: what goes in comes out, whatever happens to the cells' order. */
#include <string.h>

#include "bytes.h"
#include "cell.h"
#include "check.h"

#define PACKETS 200

static uint8_t sent[PACKETS][MAX_PACKET_BYTES];
static size_t lengths[PACKETS], first_cell[PACKETS], last_cell[PACKETS], arrivals[PACKETS];
static struct unpacker unpacker;

static void note_arrival(void *unused, const uint8_t *packet, size_t length) {
    (void)unused;
    CHECK(packet[0] < PACKETS && length == lengths[packet[0]]);
    CHECK(memcmp(packet, sent[packet[0]], length) == 0);
    arrivals[packet[0]]++;
}

static void make_packet(size_t number, size_t cell_bytes) {
    size_t near_a_cell = smaller(cell_bytes - between(0, 24), MAX_PACKET_BYTES);
    size_t any = between(1, MAX_PACKET_BYTES);
    size_t choices[] = {between(1, 64), any, MAX_PACKET_BYTES, near_a_cell};
    lengths[number] = choices[between(0, 3)];
    for (size_t i = 0; i < lengths[number]; i++)
        sent[number][i] = i ? (uint8_t)random() : (uint8_t)number;
    arrivals[number] = 0;
}

static void check_packets_survive_any_order_and_only_lost_cells_lose_them(void) {
    struct ring ring;
    ring_init(&ring, PACKETS * 10, between(MIN_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES) - CELL_OVERHEAD);
    struct packer packer = {&ring, 0, UINT32_MAX - (uint32_t)between(0, PACKETS)};
    memset(&unpacker, 0, sizeof unpacker);
    for (size_t i = 0; i < PACKETS; i++) {
        make_packet(i, ring.slot_bytes);
        first_cell[i] = ring_count(&ring);
        CHECK(packer_add(&packer, sent[i], lengths[i]));
        last_cell[i] = ring_count(&ring) - (packer.filled == 0);
        if (between(0, 9) == 0)
            packer_flush(&packer);
    }
    packer_flush(&packer);

    size_t cells = ring_count(&ring), order[cells], loss_percent = between(0, 1) * 10;
    bool lost[cells];
    for (size_t i = 0; i < cells; i++) {
        size_t other = between(0, i);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
        lost[i] = between(0, 99) < loss_percent;
    }
    for (size_t i = 0; i < cells; i++)
        CHECK(lost[order[i]] || unpack_cell(&unpacker, ring.slots + order[i] * ring.slot_bytes,
                                            ring.slot_bytes, note_arrival, NULL));
    for (size_t i = 0; i < PACKETS; i++) {
        bool whole = !memchr(lost + first_cell[i], true, last_cell[i] - first_cell[i] + 1);
        CHECK(arrivals[i] == whole);
    }
    free(ring.slots);
}

static void check_a_full_ring_refuses_whole_packets(void) {
    struct ring ring;
    ring_init(&ring, between(1, 12), between(MIN_DATAGRAM_BYTES, 1500));
    struct packer packer = {&ring, 0, 0};
    bool accepted[PACKETS];
    size_t refusals = 0;
    memset(&unpacker, 0, sizeof unpacker);
    for (size_t i = 0; i <= PACKETS; i++) {
        if (i < PACKETS) {
            make_packet(i, ring.slot_bytes);
            refusals += !(accepted[i] = packer_add(&packer, sent[i], lengths[i]));
        } else {
            packer_flush(&packer);
        }
        CHECK(ring_count(&ring) <= ring.capacity);
        for (; ring_front(&ring) && (i == PACKETS || between(0, 3) == 0); ring_release(&ring))
            CHECK(unpack_cell(&unpacker, ring_front(&ring), ring.slot_bytes, note_arrival, NULL));
    }
    CHECK(refusals > 0);
    for (size_t i = 0; i < PACKETS; i++)
        CHECK(arrivals[i] == accepted[i]);
    free(ring.slots);
}

int main(void) {
    for (unsigned seed = 1; seed <= 50; seed++) {
        srandom(seed);
        check_packets_survive_any_order_and_only_lost_cells_lose_them();
        check_a_full_ring_refuses_whole_packets();
    }
}
