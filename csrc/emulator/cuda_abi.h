// The part of the CUDA driver's ABI that the emulator touches, so that it builds with no toolkit.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef int Result;
typedef uint64_t Address;
typedef void *Context, *Stream, *Function, *Graph, *GraphNode, *GraphExec, *Array;

enum {
    SUCCESS = 0,
    ERROR_INVALID_VALUE = 1,
    ERROR_OUT_OF_MEMORY = 2,
    ERROR_NOT_READY = 600,
    ERROR_NOT_SUPPORTED = 801,
};
enum { MEMORY_HOST = 1, MEMORY_DEVICE = 2, MEMORY_ARRAY = 3, MEMORY_UNIFIED = 4 };
enum {
    POINTER_CONTEXT = 1,
    POINTER_MEMORY_TYPE = 2,
    POINTER_DEVICE_POINTER = 3,
    POINTER_IS_MANAGED = 8,
    POINTER_DEVICE_ORDINAL = 9,
    POINTER_RANGE_START = 11,
    POINTER_RANGE_SIZE = 12,
};
enum { NODE_MEMCPY = 1, NODE_CHILD_GRAPH = 4 };
enum { LAUNCH_EXTRA_END = 0, LAUNCH_EXTRA_BUFFER_SIZE = 2 };
enum { LOCATION_HOST = 2, LOCATION_HOST_NUMA_CURRENT = 4 };
enum {
    CAPTURE_MODE_RELAXED = 2,
    DEVICE_MULTICAST_SUPPORTED = 132,
    LOOKUP_PER_THREAD_STREAM = 2,
    OPERAND_POINTER = 1,
};
#define STREAM_PER_THREAD ((Stream)2)

typedef struct {
    size_t x, y;
    int memory_type;
    const void *host;
    Address device;
    Array array;
    size_t pitch;
} Side2D;

typedef struct {
    Side2D source, target;
    size_t width, height;
} Copy2D;

// CUDA_MEMCPY3D and CUDA_MEMCPY3D_PEER share a layout. Only the second sets `context`.
typedef struct {
    size_t x, y, z, level;
    int memory_type;
    const void *host;
    Address device;
    Array array;
    Context context;
    size_t pitch, height;
} Side3D;

typedef struct {
    Side3D source, target;
    size_t width, height, depth;
} Copy3D;

typedef struct {
    int type;
    Address pointer;
    size_t layout[3];
} BatchOperand;

typedef struct {
    BatchOperand source, target;
    size_t width, height, depth;
    int access_order;
    unsigned flags;
} BatchCopy3D;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    Stream stream;
    void *attributes;
    unsigned attribute_count;
} LaunchConfig;

// The first version ends before `kernel`.
typedef struct {
    Function function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra;
    Function kernel;
    Context context;
} KernelNode;

// The leading fields of CUmemAllocationProp.
typedef struct {
    int type, handle_types, location_type, location_id;
} AllocationProperties;
