// Memory, contexts, streams, graphs and functions.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "driver.h"

enum { ERROR_INVALID_HANDLE = 400, ERROR_CAPTURE_UNSUPPORTED = 900, ERROR_CAPTURE_INVALIDATED = 901 };

_Atomic int stand_in_waits, stand_in_per_thread_waits, stand_in_parameter_queries;

int64_t stand_in_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

#define SUCCEEDS(name) Result name() { return SUCCESS; }
#define ANSWERS(name, type, value) Result name(type *answer) { *answer = value; return SUCCESS; }

SUCCEEDS(cuInit)
SUCCEEDS(cuTensorMapEncodeTiled)  // so that vLLM's kernel library loads
ANSWERS(cuDriverGetVersion, int, 13000)
ANSWERS(cuDeviceGetCount, int, 1)
ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDeviceGetAttribute, int, 1)
Result cuDeviceGetName(char *name, int size) { return !snprintf(name, size, "Stand-in GPU"); }

// Contexts. A context is its own default stream.
static __thread Context current;
static StandInStream primary = {.context = &primary};
static _Atomic int primary_users;

Result create_context(Context *context) {
    StandInStream *created = calloc(1, sizeof *created);
    *context = current = created->context = created;
    return SUCCESS;
}
SUCCEEDS(cuCtxDestroy_v2)
SUCCEEDS(cuCtxSynchronize)
ANSWERS(cuCtxGetCurrent, Context, current)
ANSWERS(cuCtxGetDevice, int, 0)
ANSWERS(cuDevicePrimaryCtxRetain, Context, (primary_users++, &primary))
Result cuDevicePrimaryCtxRelease_v2(void) { return primary_users--, SUCCESS; }
Result cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *active = primary_users > 0, SUCCESS;
}
Result cuCtxSetCurrent(Context context) { return current = context, SUCCESS; }

// Memory
static struct {
    Address start;
    _Atomic size_t size;
    int type;
    Context context;
} allocations[4096];
static _Atomic int allocation_count;

static Result add_allocation(Address start, size_t size, int type) {
    int index = allocation_count++;
    allocations[index].start = start;
    allocations[index].type = type;
    allocations[index].context = current;
    allocations[index].size = size;
    return SUCCESS;
}

static Result allocate(Address *start, size_t size, int type) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *start = (Address)mmap(NULL, size, type == MEMORY_HOST || moves_bytes() ? PROT_READ | PROT_WRITE : 0, flags, -1, 0);
    return add_allocation(*start, size, type);
}

Result cuMemAlloc_v2(Address *start, size_t size) { return allocate(start, size, MEMORY_DEVICE); }
Result cuMemAllocManaged(Address *start, size_t size) { return allocate(start, size, MEMORY_DEVICE); }
Result cuMemHostAlloc(Address *start, size_t size) { return allocate(start, size, MEMORY_HOST); }
Result cuMemHostRegister_v2(Address start, size_t size) { return add_allocation(start, size, MEMORY_HOST); }
Result cuMemHostGetDevicePointer_v2(Address *view, Address host) { return *view = host, SUCCESS; }
Result cuMemGetInfo_v2(size_t *left, size_t *total) { return *left = *total = 80L << 30, SUCCESS; }
SUCCEEDS(cuMemFree_v2)
SUCCEEDS(cuMemFreeHost)
SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuMemCreate)
SUCCEEDS(cuMulticastCreate)

Result cuPointerGetAttribute(void *answer, int attribute, Address address) {
    for (int index = 0; index < allocation_count; index++) {
        __auto_type found = &allocations[index];
        if (address - found->start >= found->size) continue;
        switch (attribute) {
            case POINTER_CONTEXT: *(Context *)answer = found->context; break;
            case POINTER_MEMORY_TYPE: *(int *)answer = found->type; break;
            case POINTER_DEVICE_POINTER: *(Address *)answer = address; break;
            case POINTER_RANGE_START: *(Address *)answer = found->start; break;
            case POINTER_RANGE_SIZE: *(size_t *)answer = found->size; break;
            default: *(int *)answer = 0;
        }
        return SUCCESS;
    }
    return ERROR_INVALID_VALUE;
}

Result cuPointerGetAttributes(unsigned count, int *attributes, void **answers, Address address) {
    while (count--) cuPointerGetAttribute(answers[count], attributes[count], address);
    return SUCCESS;
}

// Streams. Host functions run when their stream is waited for.
static __thread int capture_mode;
static _Atomic int captures, capture_spoiled;

StandInStream *stream_of(Stream handle) { return handle > STREAM_PER_THREAD ? handle : current; }

Result cuStreamCreate(Stream *handle) {
    StandInStream *stream = *handle = calloc(1, sizeof *stream);
    return stream->context = current, SUCCESS;
}
SUCCEEDS(cuStreamDestroy_v2)
Result cuStreamGetCtx(Stream handle, Context *context) { return *context = stream_of(handle)->context, SUCCESS; }

static bool spoils_capture(void) {
    return captures && capture_mode != CAPTURE_MODE_RELAXED && (capture_spoiled = 1);
}

Result cuStreamQuery(Stream handle) {
    if (spoils_capture()) return ERROR_CAPTURE_UNSUPPORTED;
    StandInStream *stream = stream_of(handle);
    return stream->host_function_count || stand_in_now() < stream->busy_until ? ERROR_NOT_READY : SUCCESS;
}

Result cuStreamSynchronize(Stream handle) {
    StandInStream *stream = stream_of(handle);
    if (spoils_capture() || stream->capture) return capture_spoiled = 1, ERROR_CAPTURE_UNSUPPORTED;
    stand_in_waits++;
    stand_in_per_thread_waits += handle == STREAM_PER_THREAD;
    while (stand_in_now() < stream->busy_until) nanosleep(&(struct timespec){0, 200000}, NULL);
    for (int index = 0; index < stream->host_function_count; index++)
        stream->host_functions[index].call(stream->host_functions[index].data);
    return stream->host_function_count = 0, SUCCESS;
}

Result cuLaunchHostFunc(Stream handle, void (*call)(void *), void *data) {
    StandInStream *stream = stream_of(handle);
    stream->host_functions[stream->host_function_count].call = call;
    stream->host_functions[stream->host_function_count++].data = data;
    return SUCCESS;
}

void stand_in_keep_busy(Stream handle, int64_t duration) {
    stream_of(handle)->busy_until = stand_in_now() + duration;
}

// Graphs. A node is a copy, and an executable graph is the graph itself.
Result cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, SUCCESS;
}
Result cuStreamIsCapturing(Stream handle, int *status) { return *status = !!stream_of(handle)->capture, SUCCESS; }
Result cuStreamBeginCapture_v2(Stream handle) {
    return captures++, stream_of(handle)->capture = calloc(1, sizeof(StandInGraph)), SUCCESS;
}
Result cuStreamEndCapture(Stream handle, Graph *graph) {
    *graph = stream_of(handle)->capture;
    stream_of(handle)->capture = NULL;
    return captures--, capture_spoiled ? ERROR_CAPTURE_INVALIDATED : SUCCESS;
}
Result cuGraphGetNodes(StandInGraph *graph, GraphNode *nodes, size_t *count) {
    for (size_t index = 0; nodes && index < graph->count; index++) nodes[index] = &graph->copies[index];
    return *count = graph->count, SUCCESS;
}
Result cuGraphNodeGetType(GraphNode node, int *type) { return *type = NODE_MEMCPY, SUCCESS; }
Result cuGraphMemcpyNodeGetParams(Copy3D *node, Copy3D *copy) { return *copy = *node, SUCCESS; }
SUCCEEDS(cuGraphExecUpdate_v2)
SUCCEEDS(cuGraphExecKernelNodeSetParams_v2)
SUCCEEDS(cuGraphExecDestroy)
SUCCEEDS(cuGraphDestroy)

// Functions. Each has two parameters of equal size.
ANSWERS(cuModuleLoadData, void *, &primary)
SUCCEEDS(cuModuleUnload)
Result cuModuleGetFunction(StandInFunction **function, void *module, const char *name) {
    *function = calloc(1, sizeof **function);
    return (*function)->spins = !strcmp(name, "spin"), SUCCESS;
}

static Result parameter(StandInFunction *function, bool is_kernel, size_t index, size_t *offset, size_t *size) {
    stand_in_parameter_queries++;
    if (function->is_kernel != is_kernel) return ERROR_INVALID_HANDLE;
    if (index > 1) return ERROR_INVALID_VALUE;
    *size = function->parameter_bytes / 2;
    return *offset = index * *size, SUCCESS;
}
Result cuFuncGetParamInfo(Function function, size_t index, size_t *offset, size_t *size) {
    return parameter(function, false, index, offset, size);
}
Result cuKernelGetParamInfo(Function function, size_t index, size_t *offset, size_t *size) {
    return parameter(function, true, index, offset, size);
}
