/* Packs IP packets into cell payloads, and takes them out again in whatever order cells come. */
#pragma once

#include <stdbool.h>

#include "protocol.h"
#include "ring.h"

struct packer {
    struct ring *ring;
    size_t filled; /* bytes in the ring's back slot */
    uint32_t next_id;
};

/* Queues the whole packet, or none of it and returns false. */
bool packer_add(struct packer *packer, const uint8_t *packet, size_t length);
/* Pads the cell in the making, if there is one, and publishes it. */
void packer_flush(struct packer *packer);

struct partial_packet {
    uint32_t id;
    size_t length, missing; /* the slot is free when nothing is missing */
    uint8_t bytes[MAX_PACKET_BYTES];
};

struct unpacker {
    struct partial_packet partial[REASSEMBLY_SLOTS];
};

typedef void packet_handler(void *context, const uint8_t *packet, size_t length);

/* Hands over each packet that this payload completes. Stops, with false, at a malformed part. */
bool unpack_cell(struct unpacker *unpacker, const uint8_t *payload, size_t payload_bytes,
                 packet_handler *handle, void *context);
