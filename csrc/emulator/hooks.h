// How a driver call is intercepted, and the real calls that the emulator makes for itself.
#pragma once

#include "cuda_abi.h"

// One form of a call: each version, with the legacy or the per-thread default stream, is its own.
typedef struct Form {
    const char *symbol;  // as exported
    const char *name;    // as asked of cuGetProcAddress
    int since;           // the first CUDA version that is given this form
    bool per_thread;
    void *hook, *real;
    struct Form *next;
} Form;

void register_form(Form *form);

// The body sees `real`, the driver's function of this very form, and `per_thread`.
#define HOOK_FORM(symbol, name, since, is_per_thread, parameters, ...)                      \
    __attribute__((visibility("default"))) Result symbol parameters;                        \
    static Form form_##symbol = {#symbol, #name, since, is_per_thread, symbol, NULL, NULL}; \
    __attribute__((constructor(101))) static void register_##symbol(void) {                 \
        register_form(&form_##symbol);                                                      \
    }                                                                                       \
    Result symbol parameters {                                                              \
        __attribute__((unused)) const bool per_thread = is_per_thread;                      \
        __typeof__(&symbol) real = form_##symbol.real;                                      \
        if (!real) return ERROR_NOT_SUPPORTED;                                              \
        __VA_ARGS__                                                                         \
    }

#define HOOK(symbol, name, since, parameters, ...) \
    HOOK_FORM(symbol, name, since, false, parameters, __VA_ARGS__)

// A call and its per-thread twin, whose symbol ends in `suffix`.
#define HOOK_BOTH(symbol, suffix, name, since, parameters, ...)    \
    HOOK_FORM(symbol, name, since, false, parameters, __VA_ARGS__) \
    HOOK_FORM(symbol##suffix, name, since, true, parameters, __VA_ARGS__)

// In a hook: the handle by which the legacy forms know the stream that this form was given.
#define STREAM(stream) (per_thread && !(stream) ? STREAM_PER_THREAD : (Stream)(stream))

#define DRIVER_CALLS(X)                                                   \
    X(cuCtxGetCurrent, (Context *))                                       \
    X(cuCtxGetDevice, (int *))                                            \
    X(cuDevicePrimaryCtxGetState, (int, unsigned *, int *))               \
    X(cuFuncGetParamInfo, (Function, size_t, size_t *, size_t *))         \
    X(cuGraphChildGraphNodeGetGraph, (GraphNode, Graph *))                \
    X(cuGraphGetNodes, (Graph, GraphNode *, size_t *))                    \
    X(cuGraphMemcpyNodeGetParams, (GraphNode, Copy3D *))                  \
    X(cuGraphNodeGetType, (GraphNode, int *))                             \
    X(cuKernelGetParamInfo, (Function, size_t, size_t *, size_t *))       \
    X(cuLaunchHostFunc, (Stream, void (*)(void *), void *))               \
    X(cuPointerGetAttributes, (unsigned, const int *, void **, Address))  \
    X(cuStreamGetCtx, (Stream, Context *))                                \
    X(cuStreamIsCapturing, (Stream, int *))                               \
    X(cuStreamQuery, (Stream))                                            \
    X(cuStreamSynchronize, (Stream))                                      \
    X(cuThreadExchangeStreamCaptureMode, (int *))

// A call that this driver lacks fails with ERROR_NOT_SUPPORTED.
typedef struct {
#define DECLARE(name, parameters) Result(*name) parameters;
    DRIVER_CALLS(DECLARE)
#undef DECLARE
} Driver;

extern Driver driver;
