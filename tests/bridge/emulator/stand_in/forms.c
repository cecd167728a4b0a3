// The calls that exist in several forms, and cuGetProcAddress. Each notes how it was called.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

Result create_context(Context *context);

static __thread const char *last_symbol;
static __thread Word last_arguments[11];
_Atomic int stand_in_next_result;

const char *stand_in_last_symbol(void) { return last_symbol; }
Word stand_in_last_argument(int index) { return last_arguments[index]; }

static bool is(const char *name, const char *other) { return !strcmp(name, other); }

static void move_bytes(const char *name, const Word *a) {
    if (is(name, "cuMemcpyPeerAsync"))
        memcpy((void *)a[0], (void *)a[2], a[4]);
    else if (is(name, "cuMemcpyHtoDAsync") || is(name, "cuMemcpyDtoDAsync") || is(name, "cuMemcpyDtoH"))
        memcpy((void *)a[0], (void *)a[1], a[2]);
}

static Result act(const char *symbol, const char *name, const Word *a) {
    last_symbol = symbol;
    memcpy(last_arguments, a, sizeof last_arguments);
    Result forced = atomic_exchange(&stand_in_next_result, SUCCESS);
    if (forced) return forced;
    if (moves_bytes()) move_bytes(name, a);

    bool upload = is(name, "cuMemcpyHtoDAsync");
    if (upload || is(name, "cuMemcpyDtoHAsync") || is(name, "cuMemcpyDtoDAsync")) {
        StandInGraph *graph = stream_of((Stream)a[3])->capture;
        if (graph)
            graph->copies[graph->count++] = (Copy3D){
                .target = {.memory_type = MEMORY_UNIFIED, .device = a[0]},
                .source = {.memory_type = upload ? MEMORY_HOST : MEMORY_UNIFIED,
                           .host = (void *)a[1], .device = a[1]},
                .width = a[2], .height = 1, .depth = 1};
    } else if (is(name, "cuLaunchKernel") && ((StandInFunction *)a[0])->spins) {
        stream_of((Stream)a[8])->busy_until = stand_in_now() + **(int64_t **)a[9];
    } else if (is(name, "cuCtxCreate")) {
        return create_context((Context *)a[0]);
    } else if (!strncmp(name, "cuGraphInstantiate", 18)) {
        *(Word *)a[0] = a[1];
    }
    return SUCCESS;
}

#define BOTH(X, symbol, suffix, name, since) X(symbol, name, since, 0) X(symbol##suffix, name, since, 1)
#define COPIES(X, name, version, since)           \
    BOTH(X, name##version, _ptds, name, since)    \
    BOTH(X, name##Async##version, _ptsz, name##Async, since)

// Oldest first.
#define FORMS(X)                                                                    \
    COPIES(X, cuMemcpy, , 4000)                                                     \
    COPIES(X, cuMemcpyPeer, , 4000)                                                 \
    COPIES(X, cuMemcpy3DPeer, , 4000)                                               \
    COPIES(X, cuMemcpyHtoD, _v2, 3020)                                              \
    COPIES(X, cuMemcpyDtoH, _v2, 3020)                                              \
    COPIES(X, cuMemcpyDtoD, _v2, 3020)                                              \
    COPIES(X, cuMemcpyHtoA, _v2, 3020)                                              \
    COPIES(X, cuMemcpyAtoH, _v2, 3020)                                              \
    COPIES(X, cuMemcpy2D, _v2, 3020)                                                \
    COPIES(X, cuMemcpy3D, _v2, 3020)                                                \
    BOTH(X, cuMemcpy2DUnaligned_v2, _ptds, cuMemcpy2DUnaligned, 3020)               \
    BOTH(X, cuMemcpyBatchAsync, _ptsz, cuMemcpyBatchAsync, 12080)                   \
    BOTH(X, cuMemcpyBatchAsync_v2, _ptsz, cuMemcpyBatchAsync, 13000)                \
    BOTH(X, cuMemcpy3DBatchAsync, _ptsz, cuMemcpy3DBatchAsync, 12080)               \
    BOTH(X, cuMemcpy3DBatchAsync_v2, _ptsz, cuMemcpy3DBatchAsync, 13000)            \
    X(cuMemcpy3DBatchAsync_v9, cuMemcpy3DBatchAsync, 99000, 0)                      \
    BOTH(X, cuLaunchKernel, _ptsz, cuLaunchKernel, 4000)                            \
    BOTH(X, cuLaunchKernelEx, _ptsz, cuLaunchKernelEx, 11060)                       \
    BOTH(X, cuLaunchCooperativeKernel, _ptsz, cuLaunchCooperativeKernel, 9000)      \
    BOTH(X, cuGraphLaunch, _ptsz, cuGraphLaunch, 10000)                             \
    X(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, 11040, 0)           \
    BOTH(X, cuGraphInstantiateWithParams, _ptsz, cuGraphInstantiateWithParams, 12000) \
    X(cuCtxCreate_v2, cuCtxCreate, 3020, 0)                                         \
    X(cuCtxCreate_v3, cuCtxCreate, 11040, 0)                                        \
    X(cuCtxCreate_v4, cuCtxCreate, 12050, 0)

#define WORDS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k
#define BODY(symbol, name) { return act(#symbol, #name, (Word[]){a, b, c, d, e, f, g, h, i, j, k}); }
#define DEFINE(symbol, name, since, per_thread) \
    Result symbol(WORDS) BODY(symbol, name) static Result unexported_##symbol(WORDS) BODY(symbol, name)
FORMS(DEFINE)

static const struct {
    const char *name;
    int since, per_thread;
    void *exported, *unexported;
} forms[] = {
#define ROW(symbol, name, since, per_thread) {#name, since, per_thread, symbol, unexported_##symbol},
    FORMS(ROW)
};

// When set, lookups give addresses that no exported symbol has.
int stand_in_hides_addresses;

Result cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    *function = NULL;
    for (size_t index = 0; index < sizeof forms / sizeof *forms; index++)
        if (is(forms[index].name, name) && forms[index].since <= version &&
            (!forms[index].per_thread || flags & LOOKUP_PER_THREAD_STREAM))
            *function = stand_in_hides_addresses ? forms[index].unexported : forms[index].exported;

    Dl_info self;
    dladdr(forms, &self);
    void *library = dlopen(self.dli_fname, RTLD_LAZY);
    char second_version[200] = "";
    strcat(strncat(second_version, name, 190), "_v2");
    if (!*function) *function = dlsym(library, second_version) ?: dlsym(library, name);
    return SUCCESS;
}

Result cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    cuGetProcAddress(name, function, version, flags);
    if (status) *status = !*function;
    return SUCCESS;
}
