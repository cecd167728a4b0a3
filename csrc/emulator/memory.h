// Where an address lies, and the rules on pinned and mapped memory.
#pragma once

#include "cuda_abi.h"

typedef enum { PAGEABLE, PINNED, ON_DEVICE } Residence;

typedef struct {
    Residence residence;
    int device;       // -1 where unknown
    Context context;  // NULL where unknown, or where the memory belongs to none
    Address start;    // of the allocation, so that a batch need not ask about each piece
    size_t size;
} Place;

// `memory_type` is what the caller declared. The driver is asked only where that leaves a doubt.
Place locate(Address address, int memory_type);
