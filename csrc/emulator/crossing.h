// What one driver call moves, and what the bridge makes it wait for.
#pragma once

#include "channel.h"
#include "memory.h"

typedef struct {
    uint64_t pieces[DIRECTIONS], bytes[DIRECTIONS];
    bool pinned_upload;
    uint64_t peer_bytes;  // between two contexts of one GPU
    int peer_device;
} Traffic;

void traffic_add(Traffic *traffic, Place target, Place source, uint64_t bytes);
void traffic_add_3d(Traffic *traffic, const Copy3D *copy, bool names_contexts);

static inline bool traffic_crosses(const Traffic *traffic) {
    return traffic->pieces[UPLOAD] || traffic->pieces[DOWNLOAD];
}

typedef struct {
    Traffic traffic;
    Stream stream;
    bool synchronous;  // the call's own form waits for its stream, as cuMemcpyHtoD does

    bool counted, waits;
    int64_t entered_at, started_at;
    Channel *channel;
    struct PeerCopy *peer_copy;
} Crossing;

// These two go around the real call.
void crossing_begin(Crossing *crossing);
Result crossing_end(Crossing *crossing, Result result);

// These two follow a launch that carried data.
Result cross_in_graph(const Traffic *traffic, Stream stream, int64_t entered_at);
void cross_in_parameters(uint64_t bytes, Stream stream);
