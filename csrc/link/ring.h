/* A bounded queue of cell payloads between one writer and one reader. Neither ever waits. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

#include "fail.h"

struct ring {
    uint8_t *slots;
    size_t slot_bytes, capacity;
    _Alignas(64) _Atomic uint64_t written;
    _Alignas(64) _Atomic uint64_t read;
};

static inline void ring_init(struct ring *ring, size_t capacity, size_t slot_bytes) {
    *ring = (struct ring){.slot_bytes = slot_bytes, .capacity = capacity};
    if (!(ring->slots = calloc(capacity, slot_bytes)))
        FAIL("out of memory");
}

static inline size_t ring_count(const struct ring *ring) { return ring->written - ring->read; }

/* The slot that ring_publish will hand over, or NULL if the ring is full. */
static inline uint8_t *ring_back(struct ring *ring) {
    if (ring_count(ring) == ring->capacity)
        return NULL;
    return ring->slots + ring->written % ring->capacity * ring->slot_bytes;
}

static inline void ring_publish(struct ring *ring) { ring->written++; }

/* The slot that ring_release will give back, or NULL if the ring is empty. */
static inline const uint8_t *ring_front(const struct ring *ring) {
    if (ring_count(ring) == 0)
        return NULL;
    return ring->slots + ring->read % ring->capacity * ring->slot_bytes;
}

static inline void ring_release(struct ring *ring) { ring->read++; }
