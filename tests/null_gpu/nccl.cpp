// NCCL, for ranks on one host. They meet in shared memory, so a collective does not end before every rank has started
// it. Unlike NCCL's own calls, these wait on the host. Only small buffers are exchanged, as in runtime.cpp.
#include <cupti_runtime_cbid.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>

#include "null_gpu.h"

#pragma GCC diagnostic ignored "-Wattribute-alias"

using namespace null_gpu;

namespace {

constexpr int MAX_RANKS = 8;
enum Type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64 };
enum Reduction { SUM, PRODUCT, MAX, MIN, MEAN };
const size_t ITEM_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

// What a rank brings to one collective.
struct Offer {
    Ticks ready_at;
    char data[LARGEST_REAL_COPY];
};

// A rank can be one collective ahead of another, so it has two offers.
struct Seat {
    std::atomic<long> started;
    Offer offers[2];
};

struct Communicator {
    int ranks, rank;
    Seat* seats;

    const char* data_of(int other) const { return seats[other].offers[seats[rank].started % 2].data; }
};

// The path of the shared memory.
struct UniqueId {
    char path[128];
};

// Returns whether the ranks' buffers were small enough to be offered.
bool meet(Communicator& group, const char* name, const void* data, size_t bytes, void* stream) {
    Call call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000);
    Seat& own = group.seats[group.rank];
    const long number = own.started + 1;
    const Ticks start = own.offers[number % 2].ready_at = ready_at(stream);
    if (bytes <= LARGEST_REAL_COPY) memcpy(own.offers[number % 2].data, data, bytes);
    own.started = number;
    Ticks last = start;
    for (int rank = 0; rank < group.ranks; rank++) {
        while (group.seats[rank].started < number) usleep(20);
        last = std::max(last, group.seats[rank].offers[number % 2].ready_at);
    }
    Work work = kernel(name);
    work.length += last - start;
    enqueue(call, stream, work, start);
    return bytes <= LARGEST_REAL_COPY;
}

template <class Number>
void reduce_as(const Communicator& group, void* output, size_t first, size_t count, int reduction) {
    for (size_t at = 0; at < count; at++) {
        Number total = reinterpret_cast<const Number*>(group.data_of(0))[first + at];
        for (int rank = 1; rank < group.ranks; rank++) {
            const Number value = reinterpret_cast<const Number*>(group.data_of(rank))[first + at];
            if (reduction == MAX || reduction == MIN)
                total = reduction == MAX ? std::max(total, value) : std::min(total, value);
            else
                total = reduction == PRODUCT ? total * value : total + value;
        }
        static_cast<Number*>(output)[at] = reduction == MEAN ? total / group.ranks : total;
    }
}

void reduce(const Communicator& group, void* output, size_t first, size_t count, int type, int reduction) {
    if (type == INT8 || type == UINT8) reduce_as<uint8_t>(group, output, first, count, reduction);
    if (type == INT32 || type == UINT32) reduce_as<int32_t>(group, output, first, count, reduction);
    if (type == INT64 || type == UINT64) reduce_as<int64_t>(group, output, first, count, reduction);
    if (type == FLOAT32) reduce_as<float>(group, output, first, count, reduction);
    if (type == FLOAT64) reduce_as<double>(group, output, first, count, reduction);
}

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
    const int memory = memfd_create("nccl", MFD_CLOEXEC);
    snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), memory);
    return ftruncate(memory, MAX_RANKS * sizeof(Seat)) != 0;
}

int ncclCommInitRankConfig(Communicator** group, int ranks, UniqueId id, int rank, void*) {
    const int memory = open(id.path, O_RDWR);
    void* seats = mmap(nullptr, MAX_RANKS * sizeof(Seat), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    close(memory);
    *group = new Communicator{ranks, rank, static_cast<Seat*>(seats)};
    return seats == MAP_FAILED || ranks > MAX_RANKS;
}

int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }

int ncclCommCount(Communicator* group, int* ranks) {
    *ranks = group->ranks;
    return 0;
}

int ncclCommUserRank(Communicator* group, int* rank) {
    *rank = group->rank;
    return 0;
}

int ncclAllReduce(void* own, void* all, size_t count, int type, int reduction, Communicator* group, void* stream) {
    if (meet(*group, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", own, count * ITEM_BYTES[type], stream))
        reduce(*group, all, 0, count, type, reduction);
    return 0;
}

int ncclReduceScatter(void* all, void* part, size_t count, int type, int reduction, Communicator* group, void* stream) {
    if (meet(*group, "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", all, group->ranks * count * ITEM_BYTES[type], stream))
        reduce(*group, part, group->rank * count, count, type, reduction);
    return 0;
}

int ncclAllGather(const char* own, char* all, size_t count, int type, Communicator* group, void* stream) {
    const size_t bytes = count * ITEM_BYTES[type];
    if (meet(*group, "ncclDevKernel_AllGather_RING_LL", own, bytes, stream))
        for (int rank = 0; rank < group->ranks; rank++) memcpy(all + rank * bytes, group->data_of(rank), bytes);
    return 0;
}

int ncclBroadcast(void* sent, void* received, size_t count, int type, int root, Communicator* group, void* stream) {
    const size_t bytes = count * ITEM_BYTES[type];
    if (meet(*group, "ncclDevKernel_Broadcast_RING_LL", group->rank == root ? sent : received, bytes, stream))
        memcpy(received, group->data_of(root), bytes);
    return 0;
}

int ncclBcast(void* data, size_t count, int type, int root, Communicator* group, void* stream) {
    return ncclBroadcast(data, data, count, type, root, group, stream);
}

int ncclAlltoAll(void* sent, char* received, size_t count, int type, Communicator* group, void* stream) {
    const size_t bytes = count * ITEM_BYTES[type];
    if (meet(*group, "ncclDevKernel_SendRecv", sent, group->ranks * bytes, stream))
        for (int rank = 0; rank < group->ranks; rank++)
            memcpy(received + rank * bytes, group->data_of(rank) + group->rank * bytes, bytes);
    return 0;
}

// Each of these has one more argument at its end, which is not read.
int ncclAllReduceConfig() __attribute__((alias("ncclAllReduce")));
int ncclReduceScatterConfig() __attribute__((alias("ncclReduceScatter")));
int ncclAllGatherConfig() __attribute__((alias("ncclAllGather")));
int ncclBroadcastConfig() __attribute__((alias("ncclBroadcast")));
int ncclAlltoAllConfig() __attribute__((alias("ncclAlltoAll")));

}  // extern "C"
