#include "cell.h"

#include <string.h>

#include "bytes.h"

static bool has_room(const struct packer *packer, size_t length) {
    const struct ring *ring = packer->ring;
    size_t free_cells = ring->capacity - ring_count(ring);
    return free_cells * (ring->slot_bytes - FRAGMENT_HEADER_BYTES) >= packer->filled + length;
}

bool packer_add(struct packer *packer, const uint8_t *packet, size_t length) {
    if (length == 0 || length > MAX_PACKET_BYTES || !has_room(packer, length))
        return false;
    size_t cell_bytes = packer->ring->slot_bytes;
    for (size_t offset = 0; offset < length;) {
        uint8_t *fragment = ring_back(packer->ring) + packer->filled;
        size_t part = smaller(length - offset, cell_bytes - packer->filled - FRAGMENT_HEADER_BYTES);
        store_number(fragment, 2, part);
        store_number(fragment + FRAGMENT_OFFSET_AT, 2, offset);
        store_number(fragment + FRAGMENT_PACKET_LENGTH_AT, 2, length);
        store_number(fragment + FRAGMENT_ID_AT, 4, packer->next_id);
        memcpy(fragment + FRAGMENT_HEADER_BYTES, packet + offset, part);
        offset += part;
        packer->filled += FRAGMENT_HEADER_BYTES + part;
        if (cell_bytes - packer->filled <= FRAGMENT_HEADER_BYTES)
            packer_flush(packer);
        /* Only split packets use up an id, so that small ones cannot evict them on arrival. */
        if (offset == length && part < length)
            packer->next_id++;
    }
    return true;
}

void packer_flush(struct packer *packer) {
    if (packer->filled == 0)
        return;
    memset(ring_back(packer->ring) + packer->filled, 0, packer->ring->slot_bytes - packer->filled);
    ring_publish(packer->ring);
    packer->filled = 0;
}

static struct partial_packet *find_partial(struct unpacker *unpacker, uint32_t id, size_t length) {
    struct partial_packet *partial = &unpacker->partial[id % REASSEMBLY_SLOTS];
    if (partial->missing == 0 || partial->id != id || partial->length != length) {
        partial->id = id;
        partial->length = partial->missing = length;
        /* Overlapping fragments would otherwise leave an earlier packet showing through. */
        memset(partial->bytes, 0, length);
    }
    return partial;
}

bool unpack_cell(struct unpacker *unpacker, const uint8_t *payload, size_t payload_bytes,
                 packet_handler *handle, void *context) {
    for (size_t at = 0; payload_bytes - at > FRAGMENT_HEADER_BYTES;) {
        const uint8_t *fragment = payload + at;
        size_t part = load_number(fragment, 2);
        size_t offset = load_number(fragment + FRAGMENT_OFFSET_AT, 2);
        size_t length = load_number(fragment + FRAGMENT_PACKET_LENGTH_AT, 2);
        uint32_t id = (uint32_t)load_number(fragment + FRAGMENT_ID_AT, 4);
        if (part == 0)
            break;
        at += FRAGMENT_HEADER_BYTES;
        if (part > payload_bytes - at || length > MAX_PACKET_BYTES || offset + part > length)
            return false;
        if (part == length) {
            handle(context, payload + at, length);
        } else {
            /* Counting bytes is enough, since DTLS never lets a cell through twice. */
            struct partial_packet *partial = find_partial(unpacker, id, length);
            if (part > partial->missing)
                return false;
            memcpy(partial->bytes + offset, payload + at, part);
            partial->missing -= part;
            if (partial->missing == 0)
                handle(context, partial->bytes, length);
        }
        at += part;
    }
    return true;
}
