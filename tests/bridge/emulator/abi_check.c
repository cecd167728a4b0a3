// Compiles only if csrc/emulator/cuda_abi.h agrees with NVIDIA's header.
#include <cuda.h>

#include "cuda_abi.h"

#define SAME(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours);
#define FIELD(our_type, ours, their_type, theirs) \
    SAME(offsetof(our_type, ours), offsetof(their_type, theirs))
#define SIDE(our_type, their_type, ours, theirs)                         \
    FIELD(our_type, ours.memory_type, their_type, theirs##MemoryType)    \
    FIELD(our_type, ours.host, their_type, theirs##Host)                 \
    FIELD(our_type, ours.device, their_type, theirs##Device)
#define COPY(ours, theirs)                                               \
    SAME(sizeof(ours), sizeof(theirs))                                   \
    SIDE(ours, theirs, source, src) SIDE(ours, theirs, target, dst)      \
    FIELD(ours, width, theirs, WidthInBytes) FIELD(ours, height, theirs, Height)

COPY(Copy2D, CUDA_MEMCPY2D)
COPY(Copy3D, CUDA_MEMCPY3D)
COPY(Copy3D, CUDA_MEMCPY3D_PEER)
FIELD(Copy3D, source.context, CUDA_MEMCPY3D_PEER, srcContext)
FIELD(Copy3D, target.context, CUDA_MEMCPY3D_PEER, dstContext)
SAME(sizeof(BatchCopy3D), sizeof(CUDA_MEMCPY3D_BATCH_OP))
FIELD(BatchCopy3D, target.pointer, CUDA_MEMCPY3D_BATCH_OP, dst.op.ptr.ptr)
FIELD(BatchCopy3D, depth, CUDA_MEMCPY3D_BATCH_OP, extent.depth)
FIELD(LaunchConfig, stream, CUlaunchConfig, hStream)
FIELD(KernelNode, extra, CUDA_KERNEL_NODE_PARAMS, extra)
FIELD(KernelNode, kernel, CUDA_KERNEL_NODE_PARAMS, kern)
FIELD(AllocationProperties, location_type, CUmemAllocationProp, location.type)

SAME(ERROR_INVALID_VALUE, CUDA_ERROR_INVALID_VALUE)
SAME(ERROR_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY)
SAME(ERROR_NOT_SUPPORTED, CUDA_ERROR_NOT_SUPPORTED)
SAME(MEMORY_HOST, CU_MEMORYTYPE_HOST)
SAME(MEMORY_DEVICE, CU_MEMORYTYPE_DEVICE)
SAME(MEMORY_ARRAY, CU_MEMORYTYPE_ARRAY)
SAME(MEMORY_UNIFIED, CU_MEMORYTYPE_UNIFIED)
SAME(POINTER_CONTEXT, CU_POINTER_ATTRIBUTE_CONTEXT)
SAME(POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
SAME(POINTER_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
SAME(POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED)
SAME(POINTER_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
SAME(POINTER_RANGE_START, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
SAME(POINTER_RANGE_SIZE, CU_POINTER_ATTRIBUTE_RANGE_SIZE)
SAME(NODE_MEMCPY, CU_GRAPH_NODE_TYPE_MEMCPY)
SAME(NODE_CHILD_GRAPH, CU_GRAPH_NODE_TYPE_GRAPH)
SAME(LAUNCH_EXTRA_END, CU_LAUNCH_PARAM_END_AS_INT)
SAME(LAUNCH_EXTRA_BUFFER_SIZE, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT)
SAME(LOCATION_HOST, CU_MEM_LOCATION_TYPE_HOST)
SAME(LOCATION_HOST_NUMA_CURRENT, CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT)
SAME(CAPTURE_MODE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED)
SAME(DEVICE_MULTICAST_SUPPORTED, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)
SAME(LOOKUP_PER_THREAD_STREAM, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
SAME(OPERAND_POINTER, CU_MEMCPY_OPERAND_TYPE_POINTER)
SAME(STREAM_PER_THREAD, CU_STREAM_PER_THREAD)
