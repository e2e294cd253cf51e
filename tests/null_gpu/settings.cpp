// The hardware that the null GPU pretends to be: by default, one GPU with an A100's sizes.
#include <driver_types.h>

#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

#include "null_gpu.h"

namespace null_gpu {

long setting(const char* name, long otherwise) {
    const char* value = getenv(name);
    return value ? strtol(value, nullptr, 0) : otherwise;
}

// A UUID ends in its GPU's index plus one. A MIG instance has the UUID of its GPU.
static std::vector<int> visible_devices() {
    const int count = setting("NULLGPU_COUNT", 1);
    const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
    std::vector<int> indices;
    for (int index = 0; !chosen && index < count; index++) indices.push_back(index);
    std::istringstream names(chosen ? chosen : "");
    for (std::string name; std::getline(names, name, ',') && !name.empty();) {
        const bool is_uuid = name[0] == 'G' || name[0] == 'M';
        const int index = is_uuid ? name.back() - '1' : atoi(name.c_str());
        if (index < 0 || index >= count) break;
        indices.push_back(index);
    }
    return indices;
}

int device_count() { return visible_devices().size(); }

int physical_index(int device) { return visible_devices().at(device); }

size_t memory_bytes() { return size_t(setting("NULLGPU_MB", 81920)) << 20; }

int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor:
            return setting("NULLGPU_SM", 8);
        case cudaDevAttrMultiProcessorCount:
            return 108;
        case cudaDevAttrWarpSize:
            return 32;
        case cudaDevAttrMaxThreadsPerBlock:
            return 1024;
        case cudaDevAttrMaxThreadsPerMultiProcessor:
            return 2048;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor:
            return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock:
            return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin:
            return 227 << 10;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
            return 228 << 10;
        case cudaDevAttrL2CacheSize:
            return 40 << 20;
        case cudaDevAttrMaxGridDimX:
            return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ:
            return 65535;
        case cudaDevAttrClockRate:
        case cudaDevAttrMemoryClockRate:
            return 1'410'000;
        case cudaDevAttrGlobalMemoryBusWidth:
            return 5120;
        default:
            return 0;
    }
}

}  // namespace null_gpu
