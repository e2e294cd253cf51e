// The CUDA runtime's devices, memory and kernel launches.
#include <cuda_runtime_api.h>
#include <cupti_runtime_cbid.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

constexpr int CUDA_VERSION_NUMBER = 13000;
constexpr double CYCLES_PER_MICROSECOND = 2000;

struct Block {
    size_t size;
    int device;
};

std::mutex lock;

// These two are never destroyed, since torch still calls while the process exits.
std::map<void*, Block>& blocks() {
    static auto* all = new std::map<void*, Block>;
    return *all;
}

std::unordered_map<const void*, const char*>& kernel_names() {
    static auto* all = new std::unordered_map<const void*, const char*>;
    return *all;
}

void* pages(size_t size) {
    return mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

cudaError_t launch(const void* function, void** arguments, cudaStream_t stream) {
    if (!has_context(current_device))
        if (const int error = make_context(current_device)) return cudaError_t(error);
    const auto found = kernel_names().find(function);
    Work work = kernel(found == kernel_names().end() ? "kernel" : found->second);
    // torch.cuda._sleep keeps its length, so that a test can plant a known time.
    if (strstr(work.name, "spin_kernel"))
        work.length = ticks_of(1 + *static_cast<int64_t*>(arguments[0]) / CYCLES_PER_MICROSECOND);
    enqueue(Call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000), stream, work);
    return cudaSuccess;
}

Kind kind_of(cudaMemcpyKind direction) {
    if (direction == cudaMemcpyHostToDevice) return Kind::copy_to_device;
    return direction == cudaMemcpyDeviceToHost ? Kind::copy_to_host : Kind::copy_on_device;
}

struct Configuration {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
};
thread_local Configuration configuration;

}  // namespace

extern "C" {

// nvcc writes calls to the functions whose names start with two underscores.
void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) { kernel_names()[function] = name; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    configuration = {grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
    *grid = configuration.grid, *block = configuration.block;
    *shared_bytes = configuration.shared_bytes, *stream = configuration.stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* function) {
    *handle = function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
    return launch(function, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
    return launch(function, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
    return launch(function, arguments, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    attributes->ptxVersion = attributes->binaryVersion = 10 * attribute(cudaDevAttrComputeCapabilityMajor);
    attributes->numRegs = 32;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
    *count = 2;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDA_VERSION_NUMBER;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
    *count = device_count();
    return cudaError_t(start_driver());
}

cudaError_t cudaGetDevice(int* device) {
    *device = current_device;
    return cudaError_t(start_driver());
}

cudaError_t cudaSetDevice(int device) {
    const int error = make_context(device);
    if (!error) current_device = device;
    return cudaError_t(error);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
    *value = attribute(which);
    return cudaError_t(start_driver());
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    cudaDeviceProp& p = *properties = {};
    strcpy(p.name, "Null GPU");
    p.uuid.bytes[15] = physical_index(device) + 1;
    p.totalGlobalMem = memory_bytes();
    p.major = attribute(cudaDevAttrComputeCapabilityMajor);
    p.multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    p.warpSize = attribute(cudaDevAttrWarpSize);
    p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = attribute(cudaDevAttrMaxThreadsPerBlock);
    p.maxThreadsDim[2] = 64;
    p.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    p.maxBlocksPerMultiProcessor = 32;
    p.maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
    p.maxGridSize[1] = p.maxGridSize[2] = attribute(cudaDevAttrMaxGridDimY);
    p.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    p.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    p.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    p.regsPerBlock = p.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
    p.l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    return cudaError_t(start_driver());
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
    if (const int error = make_context(current_device)) return cudaError_t(error);
    if (!take_memory(current_device, size)) return cudaErrorMemoryAllocation;
    std::lock_guard guard(lock);
    *pointer = pages(size);
    blocks()[*pointer] = {size, current_device};
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    std::lock_guard guard(lock);
    if (const auto block = blocks().extract(pointer)) {
        munmap(pointer, block.mapped().size + 1);
        return_memory(block.mapped().device, block.mapped().size);
    }
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
    *pointer = pages(size);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *total = memory_bytes(), *free = free_bytes(current_device);
    return cudaError_t(make_context(current_device));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
    *attributes = {};
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind direction, cudaStream_t stream) {
    Call call(CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020);
    if (size <= LARGEST_REAL_COPY) memmove(to, from, size);
    if (size) enqueue(call, stream, transfer(kind_of(direction)));
    return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
    Call call(CUPTI_RUNTIME_TRACE_CBID_cudaMemsetAsync_v3020);
    if (size <= LARGEST_REAL_COPY) memset(to, value, size);
    if (size) enqueue(call, stream, transfer(Kind::memset));
    return cudaSuccess;
}
}
