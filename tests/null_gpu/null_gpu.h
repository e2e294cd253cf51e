// What the parts of the null GPU share. README.md says what it is for.
#pragma once

#include <cstddef>
#include <cstdint>

namespace null_gpu {

// settings.cpp: the NULLGPU_ variables, and the hardware that they describe.
long setting(const char* name, long otherwise);
int device_count();
int physical_index(int device);  // The number that NVML gives to a device that CUDA_VISIBLE_DEVICES left.
size_t memory_bytes();
int attribute(int which);  // The runtime and the driver number a device's attributes alike.

// processes.cpp: the functions that return an int give a cudaError_t.
int start_driver();  // It fails in a fork of a process that has started the driver.
bool driver_is_started();
int make_context(int device);  // It starts the driver too.
bool has_context(int device);
size_t free_bytes(int device);
bool take_memory(int device, size_t size);
void return_memory(int device, size_t size);

// Small copies are made, so that a shape or an index that passes through the device comes back. Large ones are not,
// so that device memory is never touched and takes none of the host's.
constexpr size_t LARGEST_REAL_COPY = 64 << 10;

// streams.cpp: all times are ticks of the CPU's counter, which is the clock that Kineto asks CUPTI to use.
using Ticks = int64_t;
Ticks now();
Ticks ticks_of(double microseconds);
void wait_until(Ticks time);

enum class Kind { kernel, copy_to_device, copy_to_host, copy_on_device, memset };

struct Work {
    Kind kind;
    const char* name;  // Of a kernel. It must live as long as the process.
    Ticks length;
};

struct Run {
    Work work;
    int device, stream;
    Ticks start, end;
};

extern thread_local int current_device;
Work kernel(const char* name);
Work transfer(Kind kind);

// cupti.cpp: one call to the runtime or the driver. It lasts as long as this object does.
class Call {
   public:
    explicit Call(uint32_t callback_id, bool to_driver = false);
    ~Call();
    void started(const Run& run) const;

   private:
    uint32_t callback_id_, correlation_id_;
    bool to_driver_;
    Ticks start_;
};

// streams.cpp: puts work at the end of a stream, or into the graph that the stream is capturing.
void enqueue(const Call& call, void* stream, const Work& work, Ticks launched_at = 0);
Ticks ready_at(void* stream);  // When work that is launched now would start.
// What a library's function does in place of its own kernels.
int launch_from_library(const char* name, void* stream);

}  // namespace null_gpu
