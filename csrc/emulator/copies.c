// Every call that copies. Each says what it moves; crossing.c does the rest.
#include "crossing.h"
#include "hooks.h"

static Traffic between(Place target, Place source, size_t bytes) {
    Traffic traffic = {0};
    traffic_add(&traffic, target, source, bytes);
    return traffic;
}

static Place host(const void *memory) { return locate((Address)memory, MEMORY_HOST); }
static Place device(Address address) { return locate(address, MEMORY_DEVICE); }
static Place anywhere(Address address) { return locate(address, MEMORY_UNIFIED); }
static Place an_array(void) { return locate(0, MEMORY_ARRAY); }

static Place owned_by(Context context, Address address) {
    Place place = device(address);
    if (context) place.context = context;
    return place;
}

static Place locate_2d(const Side2D *side) {
    return side->memory_type == MEMORY_HOST ? host(side->host)
                                            : locate(side->device, side->memory_type);
}

static Traffic in_2d(const Copy2D *copy) {
    if (!copy) return (Traffic){0};
    return between(locate_2d(&copy->target), locate_2d(&copy->source), copy->width * copy->height);
}

static Traffic in_3d(const Copy3D *copy, bool names_contexts) {
    Traffic traffic = {0};
    if (copy) traffic_add_3d(&traffic, copy, names_contexts);
    return traffic;
}

// The pieces of a batch mostly lie in the same allocation as the one before.
static Place relocate(Place *last, Address address) {
    if (address - last->start >= last->size) *last = anywhere(address);
    return *last;
}

static Traffic in_batch(const Address *targets, const Address *sources, const size_t *sizes,
                        size_t count) {
    Traffic traffic = {0};
    Place target = {0}, source = {0};
    for (size_t piece = 0; targets && sources && sizes && piece < count; piece++)
        traffic_add(&traffic, relocate(&target, targets[piece]), relocate(&source, sources[piece]),
                    sizes[piece]);
    return traffic;
}

static Place locate_operand(Place *last, const BatchOperand *operand) {
    return operand->type == OPERAND_POINTER ? relocate(last, operand->pointer) : an_array();
}

static Traffic in_3d_batch(const BatchCopy3D *copies, size_t count) {
    Traffic traffic = {0};
    Place target = {0}, source = {0};
    for (const BatchCopy3D *copy = copies; copies && copy < copies + count; copy++)
        traffic_add(&traffic, locate_operand(&target, &copy->target),
                    locate_operand(&source, &copy->source),
                    copy->width * copy->height * copy->depth);
    return traffic;
}

#define CROSS(moved, on_stream, is_synchronous, arguments)                                 \
    Crossing crossing = {                                                                  \
        .traffic = moved, .stream = STREAM(on_stream), .synchronous = is_synchronous};     \
    crossing_begin(&crossing);                                                             \
    return crossing_end(&crossing, real arguments);

#define LIST(...) __VA_ARGS__

#define SYNC_COPY(symbol, name, since, parameters, arguments, moved) \
    HOOK_BOTH(symbol, _ptds, name, since, parameters, CROSS(moved, NULL, true, arguments))

// The stream is always the last parameter, and is added here.
#define ASYNC_COPY(symbol, name, since, parameters, arguments, moved)       \
    HOOK_BOTH(symbol, _ptsz, name, since, (LIST parameters, Stream stream), \
              CROSS(moved, stream, false, (LIST arguments, stream)))

#define COPY(name, version, since, parameters, arguments, moved)        \
    SYNC_COPY(name##version, name, since, parameters, arguments, moved) \
    ASYNC_COPY(name##Async##version, name##Async, since, parameters, arguments, moved)

COPY(cuMemcpy, , 4000, (Address to, Address from, size_t size), (to, from, size),
     between(anywhere(to), anywhere(from), size))
COPY(cuMemcpyHtoD, _v2, 3020, (Address to, const void *from, size_t size), (to, from, size),
     between(device(to), host(from), size))
COPY(cuMemcpyDtoH, _v2, 3020, (void *to, Address from, size_t size), (to, from, size),
     between(host(to), device(from), size))
COPY(cuMemcpyDtoD, _v2, 3020, (Address to, Address from, size_t size), (to, from, size),
     between(device(to), device(from), size))
COPY(cuMemcpyHtoA, _v2, 3020, (Array to, size_t offset, const void *from, size_t size),
     (to, offset, from, size), between(an_array(), host(from), size))
COPY(cuMemcpyAtoH, _v2, 3020, (void *to, Array from, size_t offset, size_t size),
     (to, from, offset, size), between(host(to), an_array(), size))
COPY(cuMemcpyPeer, , 4000,
     (Address to, Context to_context, Address from, Context from_context, size_t size),
     (to, to_context, from, from_context, size),
     between(owned_by(to_context, to), owned_by(from_context, from), size))

COPY(cuMemcpy2D, _v2, 3020, (const Copy2D *copy), (copy), in_2d(copy))
SYNC_COPY(cuMemcpy2DUnaligned_v2, cuMemcpy2DUnaligned, 3020, (const Copy2D *copy), (copy),
          in_2d(copy))
COPY(cuMemcpy3D, _v2, 3020, (const Copy3D *copy), (copy), in_3d(copy, false))
COPY(cuMemcpy3DPeer, , 4000, (const Copy3D *copy), (copy), in_3d(copy, true))

ASYNC_COPY(cuMemcpyBatchAsync, cuMemcpyBatchAsync, 12080,
           (Address *to, Address *from, size_t *sizes, size_t count, void *attributes,
            size_t *starts, size_t attribute_count, size_t *failed),
           (to, from, sizes, count, attributes, starts, attribute_count, failed),
           in_batch(to, from, sizes, count))
ASYNC_COPY(cuMemcpyBatchAsync_v2, cuMemcpyBatchAsync, 13000,
           (Address *to, Address *from, size_t *sizes, size_t count, void *attributes,
            size_t *starts, size_t attribute_count),
           (to, from, sizes, count, attributes, starts, attribute_count),
           in_batch(to, from, sizes, count))
ASYNC_COPY(cuMemcpy3DBatchAsync, cuMemcpy3DBatchAsync, 12080,
           (size_t count, BatchCopy3D *copies, size_t *failed, uint64_t flags),
           (count, copies, failed, flags), in_3d_batch(copies, count))
ASYNC_COPY(cuMemcpy3DBatchAsync_v2, cuMemcpy3DBatchAsync, 13000,
           (size_t count, BatchCopy3D *copies, uint64_t flags), (count, copies, flags),
           in_3d_batch(copies, count))

ASYNC_COPY(cuMemcpyWithAttributesAsync, cuMemcpyWithAttributesAsync, 13020,
           (Address to, Address from, size_t size, void *attributes), (to, from, size, attributes),
           between(anywhere(to), anywhere(from), size))
ASYNC_COPY(cuMemcpy3DWithAttributesAsync, cuMemcpy3DWithAttributesAsync, 13020,
           (BatchCopy3D *copy, uint64_t flags), (copy, flags), in_3d_batch(copy, 1))
