// What processes see of each other: a fork of a process that has started the driver, contexts, and used memory.
//
// A process shows its use of a GPU as a read lock on a range of an empty file. The range's start names the machine, the
// GPU and the process, and its length is one more than the MiB in use. The kernel removes the lock when the process dies.
#include <dlfcn.h>
#include <driver_types.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <string>

#include "null_gpu.h"

namespace null_gpu {

namespace {

constexpr int MIB_BITS = 20, PID_BITS = 22, GPU_BITS = 3, MACHINE_BITS = 17;
std::atomic<pid_t> starter;
std::atomic<bool> contexts[64];
size_t own_bytes[64];
std::mutex lock;

int locks_file() {
    static const int descriptor = [] {
        Dl_info library;
        dladdr(reinterpret_cast<void*>(&device_count), &library);
        const std::string path = library.dli_fname;
        return open((path.substr(0, path.rfind('/')) + "/locks").c_str(), O_RDONLY | O_CLOEXEC);
    }();
    return descriptor;
}

// Each node of a test cluster has its own GPUs.
off_t start_of(int device, off_t pid) {
    std::string name;
    for (const char* variable : {"NULLGPU_MACHINE", "SLURMD_NODENAME"}) name += getenv(variable) ?: "";
    const off_t machine = std::hash<std::string>{}(name) % (1 << MACHINE_BITS);
    return ((((machine << GPU_BITS) + physical_index(device)) << PID_BITS) + pid) << MIB_BITS;
}

struct Others {
    int processes = 0;
    size_t bytes = 0;
};

// F_GETLK gives any one lock of another process, so both sides of it are searched too.
void add_others(off_t start, off_t end, Others& found) {
    struct flock range = {F_WRLCK, SEEK_SET, start, end - start, 0};
    if (start >= end || fcntl(locks_file(), F_GETLK, &range) || range.l_type == F_UNLCK) return;
    found.processes++, found.bytes += size_t(range.l_len - 1) << 20;
    add_others(start, range.l_start, found);
    add_others(range.l_start + range.l_len, end, found);
}

Others others_on(int device) {
    Others found;
    add_others(start_of(device, 0), start_of(device, 1 << PID_BITS), found);
    return found;
}

void publish(int device) {
    const off_t start = start_of(device, getpid()), length = 1 + (own_bytes[device] >> 20);
    struct flock used = {F_RDLCK, SEEK_SET, start, length, 0};
    struct flock rest = {F_UNLCK, SEEK_SET, start + length, (1 << MIB_BITS) - length, 0};
    fcntl(locks_file(), F_SETLK, &used), fcntl(locks_file(), F_SETLK, &rest);
}

// While this lives, no other thread or process takes a context or memory.
struct Turn {
    std::lock_guard<std::mutex> guard{lock};
    Turn() { flock(locks_file(), LOCK_EX); }
    ~Turn() { flock(locks_file(), LOCK_UN); }
};

}  // namespace

int start_driver() {
    pid_t nobody = 0;
    const pid_t self = getpid();
    starter.compare_exchange_strong(nobody, self);
    return starter == self ? cudaSuccess : cudaErrorInitializationError;
}

bool driver_is_started() { return starter == getpid(); }

bool has_context(int device) { return contexts[device]; }

int make_context(int device) {
    if (const int error = start_driver()) return error;
    if (contexts[device]) return cudaSuccess;
    if (device >= device_count()) return cudaErrorInvalidDevice;
    Turn turn;
    if (setting("NULLGPU_EXCLUSIVE", 0) && others_on(device).processes) return cudaErrorDevicesUnavailable;
    publish(device);
    contexts[device] = true;
    return cudaSuccess;
}

size_t free_bytes(int device) {
    const size_t used = own_bytes[device] + others_on(device).bytes;
    return used < memory_bytes() ? memory_bytes() - used : 0;
}

bool take_memory(int device, size_t size) {
    Turn turn;
    if (size > free_bytes(device)) return false;
    own_bytes[device] += size;
    publish(device);
    return true;
}

void return_memory(int device, size_t size) {
    Turn turn;
    own_bytes[device] -= size;
    publish(device);
}

}  // namespace null_gpu
