// NCCL. A collective launches one kernel with NCCL's own name, and never talks to another rank or waits for it.
// Each rank gets its own data in place of the others'.
#include <cstring>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

struct Communicator {
    int ranks;
};

struct UniqueId {
    char bytes[128];
};

// By ncclDataType_t.
const size_t ITEM_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

}  // namespace

extern "C" {

int ncclCommInitRankConfig(Communicator** communicator, int ranks, UniqueId, int, void*) {
    *communicator = new Communicator{ranks};
    return 0;
}

int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }

int ncclCommCount(Communicator* communicator, int* ranks) {
    *ranks = communicator->ranks;
    return 0;
}

int ncclAllReduce(void*, void*, size_t, int, int, Communicator*, void* stream) {
    return launch_from_library("ncclDevKernel_AllReduce_Sum_f32_RING_LL", stream);
}

int ncclReduceScatter(void*, void*, size_t, int, int, Communicator*, void* stream) {
    return launch_from_library("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", stream);
}

int ncclAllGather(const char* own, char* all, size_t count, int type, Communicator* communicator, void* stream) {
    size_t bytes = count * ITEM_BYTES[type];
    for (int rank = 0; rank < communicator->ranks; rank++) memmove(all + rank * bytes, own, bytes);
    return launch_from_library("ncclDevKernel_AllGather_RING_LL", stream);
}

int ncclBcast(void*, size_t, int, int, Communicator*, void* stream) {
    return launch_from_library("ncclDevKernel_Broadcast_RING_LL", stream);
}

int ncclAlltoAll(void*, void*, size_t, int, Communicator*, void* stream) {
    return launch_from_library("ncclDevKernel_SendRecv", stream);
}

}  // extern "C"
