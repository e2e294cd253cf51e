// CUPTI's activity records, which Kineto turns into a trace.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

std::mutex lock;
std::atomic<bool> enabled[CUPTI_ACTIVITY_KIND_COUNT];
std::atomic<uint32_t> calls;
thread_local std::vector<uint64_t> external_ids[CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM2 + 1];

CUpti_BuffersCallbackRequestFunc request_buffer;
CUpti_BuffersCallbackCompleteFunc complete_buffer;
uint8_t* buffer;
size_t capacity, filled;

void flush() {
    if (buffer) complete_buffer(nullptr, 0, buffer, capacity, filled);
    buffer = nullptr;
}

// Each record follows its size. When Kineto gives no more buffers, records are dropped.
template <class Record>
void write(CUpti_ActivityKind kind, Record record) {
    if (!enabled[kind]) return;
    std::lock_guard guard(lock);
    const size_t size = sizeof(size_t) + (sizeof record + 7) / 8 * 8;
    if (buffer && filled + size > capacity) flush();
    if (!buffer) {
        size_t most_records;
        request_buffer(&buffer, &capacity, &most_records);
        filled = 0;
        if (!buffer) return;
    }
    record.kind = kind;
    memcpy(buffer + filled, &size, sizeof size);
    memcpy(buffer + filled + sizeof size, &record, sizeof record);
    filled += size;
}

template <class Record>
Record record_of(const Run& run, uint32_t correlation_id) {
    const Ticks skew = ticks_of(setting("NULLGPU_SKEW_US", 0));
    Record record{};
    record.start = run.start + skew, record.end = run.end + skew;
    record.deviceId = run.device, record.streamId = run.stream, record.correlationId = correlation_id;
    return record;
}

void write_kernel(const Run& run, uint32_t correlation_id) {
    const char* dropped = getenv("NULLGPU_DROP");
    if (dropped && strstr(run.work.name, dropped)) return;
    auto record = record_of<CUpti_ActivityKernel10>(run, correlation_id);
    record.name = run.work.name;
    record.gridX = record.gridY = record.gridZ = record.blockX = record.blockY = record.blockZ = 1;
    write(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, record);
}

void write_copy(const Run& run, uint32_t correlation_id) {
    auto record = record_of<CUpti_ActivityMemcpy6>(run, correlation_id);
    const bool from_host = run.work.kind == Kind::copy_to_device, to_host = run.work.kind == Kind::copy_to_host;
    record.srcKind = from_host ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    record.dstKind = to_host ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    record.copyKind = from_host ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                      : to_host ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    write(CUPTI_ACTIVITY_KIND_MEMCPY, record);
}

void write_memset(const Run& run, uint32_t correlation_id) {
    auto record = record_of<CUpti_ActivityMemset4>(run, correlation_id);
    record.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    write(CUPTI_ACTIVITY_KIND_MEMSET, record);
}

}  // namespace

namespace null_gpu {

Call::Call(uint32_t callback_id, bool to_driver)
    : callback_id_(callback_id), correlation_id_(++calls), to_driver_(to_driver), start_(now()) {
    if (!enabled[CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION]) return;
    for (const auto& ids : external_ids) {
        if (ids.empty()) continue;
        CUpti_ActivityExternalCorrelation record{};
        record.externalKind = CUpti_ExternalCorrelationKind(&ids - external_ids);
        record.externalId = ids.back(), record.correlationId = correlation_id_;
        write(CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, record);
    }
}

Call::~Call() {
    const CUpti_ActivityKind kind = to_driver_ ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME;
    if (!enabled[kind]) return;
    static const pid_t process = getpid();
    CUpti_ActivityAPI record{};
    record.cbid = callback_id_, record.correlationId = correlation_id_;
    record.start = start_, record.end = now();
    record.processId = process, record.threadId = pthread_self();
    write(kind, record);
}

void Call::started(const Run& run) const {
    if (!enabled[CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL]) return;
    if (run.work.kind == Kind::kernel) return write_kernel(run, correlation_id_);
    if (run.work.kind == Kind::memset) return write_memset(run, correlation_id_);
    write_copy(run, correlation_id_);
}

}  // namespace null_gpu

extern "C" {

CUptiResult cuptiGetVersion(uint32_t* version) {
    *version = CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

// build.py writes these three from the headers. The real library cannot give a name without a real driver.
const char* null_gpu_runtime_call(unsigned);
const char* null_gpu_driver_call(unsigned);
const char* null_gpu_result(unsigned);

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
    *name = domain == CUPTI_CB_DOMAIN_DRIVER_API ? null_gpu_driver_call(id) : null_gpu_runtime_call(id);
    return *name ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
    *text = null_gpu_result(result);
    return *text ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
    request_buffer = request, complete_buffer = complete;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    if (setting("NULLGPU_DENY", 0)) return CUPTI_ERROR_INSUFFICIENT_PRIVILEGES;
    enabled[kind] = request_buffer != nullptr;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    enabled[kind] = false;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
    external_ids[kind].push_back(id);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t*) {
    if (!external_ids[kind].empty()) external_ids[kind].pop_back();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* count) {
    *count = 0;
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
    std::lock_guard guard(lock);
    flush();
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* records, size_t valid_bytes, CUpti_Activity** record) {
    uint8_t* next = records + sizeof(size_t);
    if (*record) next = reinterpret_cast<uint8_t*>(*record) + reinterpret_cast<size_t*>(*record)[-1];
    if (next >= records + valid_bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = reinterpret_cast<CUpti_Activity*>(next);
    return CUPTI_SUCCESS;
}
}
