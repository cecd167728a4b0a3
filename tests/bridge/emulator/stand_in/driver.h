// A CUDA driver with no GPU behind it. It keeps what the emulator asks about: allocations,
// contexts, busy and capturing streams, graphs. It moves no data unless asked.
#pragma once

#include <stdatomic.h>
#include <stdlib.h>

#include "cuda_abi.h"

typedef uintptr_t Word;

typedef struct {
    size_t count;
    Copy3D copies[64];
} StandInGraph;

typedef struct {
    Context context;
    _Atomic int64_t busy_until;
    StandInGraph *capture;
    int host_function_count;
    struct {
        void (*call)(void *);
        void *data;
    } host_functions[256];
} StandInStream;

// A launch of `spin` keeps its stream busy for as many nanoseconds as its parameter says.
typedef struct {
    size_t parameter_bytes;
    bool is_kernel, spins;
} StandInFunction;

StandInStream *stream_of(Stream handle);
int64_t stand_in_now(void);

static inline bool moves_bytes(void) { return getenv("STAND_IN_MOVES_BYTES"); }
