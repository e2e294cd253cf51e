// Streams, events and graphs. No work is done: each stream only keeps the time at which its last work would end,
// and a synchronisation waits until then. So the host runs ahead of the device, as it does with a real one.
#include <cuda_runtime_api.h>
#include <cupti_runtime_cbid.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

struct Graph {
    unsigned long long id;
    std::vector<Work> nodes;
};

struct Stream {
    int device, id;
    Ticks free_at = 0;
    Graph* capture = nullptr;
};

struct Event {
    Ticks time = 0;
    Graph* capture = nullptr;
};

constexpr int DEFAULT_STREAM_ID = 7;
constexpr double LAUNCH_LATENCY_US = 1;
std::mutex lock;

// Never destroyed, since torch still calls while the process exits.
std::vector<Stream*>& streams() {
    static auto* all = new std::vector<Stream*>;
    return *all;
}

Stream* new_stream(int id) { return streams().emplace_back(new Stream{current_device, id}); }

Stream& stream_of(void* handle) {
    if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return *static_cast<Stream*>(handle);
    static Stream* defaults[64];
    if (!defaults[current_device]) defaults[current_device] = new_stream(DEFAULT_STREAM_ID);
    return *defaults[current_device];
}

Ticks end_of(void* stream) {
    std::lock_guard guard(lock);
    return stream_of(stream).free_at;
}

double ticks_per_microsecond() {
    static const double rate = [] {
        using Clock = std::chrono::steady_clock;
        // A thread can be interrupted between its readings of the two clocks, so this takes a median.
        std::vector<double> rates;
        while (rates.size() < 9) {
            const auto began = Clock::now();
            const Ticks first = now();
            std::chrono::duration<double, std::micro> passed;
            while ((passed = Clock::now() - began).count() < 300) continue;
            rates.push_back((now() - first) / passed.count());
        }
        std::sort(rates.begin(), rates.end());
        return rates[rates.size() / 2];
    }();
    return rate;
}

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

}  // namespace

namespace null_gpu {

thread_local int current_device = 0;

Ticks now() {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    Ticks ticks;
    asm volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#endif
}

Ticks ticks_of(double microseconds) { return microseconds * ticks_per_microsecond(); }

void wait_until(Ticks time) {
    while (time - now() > ticks_of(400)) std::this_thread::sleep_for(std::chrono::microseconds(200));
    while (now() < time) continue;
}

Work kernel(const char* name) {
    static const Ticks length = ticks_of(setting("NULLGPU_KERNEL_US", 10));
    return {Kind::kernel, name, length};
}

Work transfer(Kind kind) { return {kind, "", kernel("").length}; }

Ticks ready_at(void* stream) { return std::max(now() + ticks_of(LAUNCH_LATENCY_US), end_of(stream)); }

void enqueue(const Call& call, void* handle, const Work& work, Ticks launched_at) {
    std::lock_guard guard(lock);
    Stream& stream = stream_of(handle);
    if (stream.capture) return stream.capture->nodes.push_back(work);
    const Ticks start = std::max(launched_at ?: now() + ticks_of(LAUNCH_LATENCY_US), stream.free_at);
    stream.free_at = start + work.length;
    call.started({work, stream.device, stream.id, start, stream.free_at});
}

int launch_from_library(const char* name, void* stream) {
    enqueue(Call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000), stream, kernel(name));
    return 0;
}

}  // namespace null_gpu

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
    std::lock_guard guard(lock);
    *stream = reinterpret_cast<cudaStream_t>(new_stream(DEFAULT_STREAM_ID + 1 + streams().size()));
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0, *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return end_of(stream) > now() ? cudaErrorNotReady : cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Call call(CUPTI_RUNTIME_TRACE_CBID_cudaStreamSynchronize_v3020);
    wait_until(end_of(stream));
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    Call call(CUPTI_RUNTIME_TRACE_CBID_cudaDeviceSynchronize_v3020);
    Ticks last = 0;
    {
        std::lock_guard guard(lock);
        for (const Stream* stream : streams())
            if (stream->device == current_device) last = std::max(last, stream->free_at);
    }
    wait_until(last);
    return cudaError_t(make_context(current_device));
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
    *event = reinterpret_cast<cudaEvent_t>(new Event);
    return cudaError_t(make_context(current_device));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete &event_of(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    std::lock_guard guard(lock);
    const Stream& stream = stream_of(handle);
    event_of(event) = {std::max(now(), stream.free_at), stream.capture};
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return event_of(event).time > now() ? cudaErrorNotReady : cudaSuccess; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Call call(CUPTI_RUNTIME_TRACE_CBID_cudaEventSynchronize_v3020);
    wait_until(event_of(event).time);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = double(event_of(end).time - event_of(start).time) / ticks_of(1000);
    return cudaSuccess;
}

// A stream that waits for an event of a capture joins that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    std::lock_guard guard(lock);
    Stream& stream = stream_of(handle);
    stream.free_at = std::max(stream.free_at, event_of(event).time);
    if (event_of(event).capture) stream.capture = event_of(event).capture;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    static unsigned long long captures = 0;
    std::lock_guard guard(lock);
    stream_of(stream).capture = new Graph{++captures, {}};
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
    std::lock_guard guard(lock);
    Graph* captured = stream_of(handle).capture;
    for (Stream* stream : streams())
        if (stream->capture == captured) stream->capture = nullptr;
    *graph = reinterpret_cast<cudaGraph_t>(captured);
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
    std::lock_guard guard(lock);
    Graph* capture = stream_of(stream).capture;
    *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
    if (dependencies) *dependencies = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    *count = reinterpret_cast<Graph*>(graph)->nodes.size();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    *executable = reinterpret_cast<cudaGraphExec_t>(graph);
    return cudaSuccess;
}

// All of a graph's kernels belong to its one launch.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    Call call(CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000);
    for (const Work& node : reinterpret_cast<Graph*>(executable)->nodes) enqueue(call, stream, node);
    return cudaSuccess;
}
}
