#include "memory.h"

#include <dlfcn.h>
#include <string.h>

#include "channel.h"
#include "hooks.h"
#include "shared.h"

// One bit for each 2 MiB that has ever held pinned memory, so that nearly every other address is
// ruled out by one load. Bits are shared and never cleared: the driver confirms each hit.
enum { REGION_SHIFT = 21, REGIONS = 1 << 20 };
static _Atomic uint64_t pinned_regions[REGIONS / 64];

static void note_pinned(const void *memory, size_t size) {
    Address first = (Address)memory >> REGION_SHIFT;
    Address last = ((Address)memory + (size ? size - 1 : 0)) >> REGION_SHIFT;
    for (Address region = first; region <= last; region++)
        pinned_regions[region % REGIONS / 64] |= UINT64_C(1) << region % 64;
}

static bool may_be_pinned(Address address) {
    Address region = address >> REGION_SHIFT;
    return pinned_regions[region % REGIONS / 64] >> region % 64 & 1;
}

// Unlike the call for one attribute, this one does not fail on pageable memory.
static Place ask_driver(Address address) {
    static const int attributes[] = {POINTER_MEMORY_TYPE, POINTER_DEVICE_ORDINAL, POINTER_CONTEXT,
                                     POINTER_RANGE_START, POINTER_RANGE_SIZE};
    Place place = {0};
    int type = 0;
    void *answers[] = {&type, &place.device, &place.context, &place.start, &place.size};
    if (driver.cuPointerGetAttributes(5, attributes, answers, address) != SUCCESS || !type)
        return (Place){.residence = PAGEABLE, .device = -1};
    place.residence = type == MEMORY_HOST ? PINNED : ON_DEVICE;
    return place;
}

static bool is_pinned(Address address) {
    return may_be_pinned(address) && ask_driver(address).residence == PINNED;
}

Place locate(Address address, int memory_type) {
    if (memory_type == MEMORY_UNIFIED) return ask_driver(address);
    if (memory_type == MEMORY_HOST) {
        bool pinned = settings->emulating && is_pinned(address);  // counting need not know
        return (Place){.residence = pinned ? PINNED : PAGEABLE, .device = -1};
    }
    // A "device" address may be a view of host memory, or belong to another context.
    if (memory_type == MEMORY_DEVICE && (may_be_pinned(address) || several_contexts())) {
        Place place = ask_driver(address);
        if (place.residence != PAGEABLE) return place;
    }
    return (Place){.residence = ON_DEVICE, .device = -1};
}

// NVIDIA's libraries map a little host memory for their own flags, and do run under CC.
static bool refuses_mapping(const void *caller) {
    static const char *const exempt[] = {"/libcublas", "/libcudnn",    "/libcufft",
                                         "/libnccl",   "/libcusolver", "/libcusparse"};
    if (!settings->memory_rules) return false;
    Dl_info library;
    const char *file = dladdr(caller, &library) ? strrchr(library.dli_fname, '/') : NULL;
    for (size_t index = 0; file && index < sizeof exempt / sizeof *exempt; index++)
        if (!strncmp(file, exempt[index], strlen(exempt[index]))) return false;
    return true;
}

#define REFUSE_MAPPING() \
    if (refuses_mapping(__builtin_return_address(0))) return ERROR_NOT_SUPPORTED

static Result allocated(Result result, void *const *memory, size_t size) {
    if (result == SUCCESS) note_pinned(*memory, size);
    return result;
}

HOOK(cuMemHostAlloc, cuMemHostAlloc, 2020, (void **memory, size_t size, unsigned flags), {
    return allocated(real(memory, size, flags), memory, size);
})

HOOK(cuMemAllocHost_v2, cuMemAllocHost, 3020, (void **memory, size_t size), {
    return allocated(real(memory, size), memory, size);
})

#define HOOK_REGISTER(symbol, since)                                                      \
    HOOK(symbol, cuMemHostRegister, since, (void *memory, size_t size, unsigned flags), { \
        if (settings->memory_rules) return ERROR_NOT_SUPPORTED;                            \
        return allocated(real(memory, size, flags), &memory, size);                       \
    })
HOOK_REGISTER(cuMemHostRegister, 4000)
HOOK_REGISTER(cuMemHostRegister_v2, 6050)

HOOK(cuMemHostGetDevicePointer_v2, cuMemHostGetDevicePointer, 3020,
     (Address *view, void *memory, unsigned flags), {
    REFUSE_MAPPING();
    return real(view, memory, flags);
})

// Its pages would migrate by faults, which the emulator cannot see or charge.
HOOK(cuMemAllocManaged, cuMemAllocManaged, 6000, (Address *memory, size_t size, unsigned flags), {
    REFUSE_MAPPING();
    return real(memory, size, flags);
})

HOOK(cuMemCreate, cuMemCreate, 10020,
     (uint64_t *handle, size_t size, const AllocationProperties *properties, uint64_t flags), {
    if (properties && properties->location_type >= LOCATION_HOST &&
        properties->location_type <= LOCATION_HOST_NUMA_CURRENT) {
        REFUSE_MAPPING();
    }
    return real(handle, size, properties, flags);
})

// The driver has written a zero, so one byte makes a bool or an int true.
static void report_managed(void *answer) { *(char *)answer = 1; }

HOOK(cuPointerGetAttribute, cuPointerGetAttribute, 4000,
     (void *answer, int attribute, Address address), {
    Result result = real(answer, attribute, address);
    if (result != SUCCESS || !settings->memory_rules) return result;
    if (attribute == POINTER_IS_MANAGED && is_pinned(address)) report_managed(answer);
    // This is how Triton hands a host tensor to a kernel. It checks for just this error.
    if (attribute == POINTER_DEVICE_POINTER && is_pinned(address) &&
        refuses_mapping(__builtin_return_address(0)))
        return ERROR_INVALID_VALUE;
    return SUCCESS;
})

HOOK(cuPointerGetAttributes, cuPointerGetAttributes, 7000,
     (unsigned count, const int *attributes, void **answers, Address address), {
    Result result = real(count, attributes, answers, address);
    if (result == SUCCESS && settings->memory_rules && is_pinned(address))
        for (unsigned index = 0; index < count; index++)
            if (attributes[index] == POINTER_IS_MANAGED) report_managed(answers[index]);
    return result;
})

HOOK(cuMulticastCreate, cuMulticastCreate, 12010, (uint64_t *handle, const void *properties), {
    return settings->emulating ? ERROR_NOT_SUPPORTED : real(handle, properties);
})

HOOK(cuDeviceGetAttribute, cuDeviceGetAttribute, 2000, (int *value, int attribute, int device), {
    Result result = real(value, attribute, device);
    if (result == SUCCESS && settings->emulating && attribute == DEVICE_MULTICAST_SUPPORTED)
        *value = 0;
    return result;
})
