// NVML. A device's handle is its index plus one. Its power is constant, and its energy counter moves ten times a
// second, as a real one does. It is throttled while the file NULLGPU_THROTTLE_FILE exists.
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

enum Status { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9 };
constexpr int SM_CLOCK = 1;
constexpr unsigned long long POWER_CAP = 0x4;

template <class Value>
Status answer(Value* place, long long value) {
    *place = value;
    return SUCCESS;
}

long watts(long device) { return 100 * device + 150; }

bool throttled() {
    const char* file = getenv("NULLGPU_THROTTLE_FILE");
    return file && access(file, F_OK) == 0;
}

}  // namespace

extern "C" {

Status nvmlInit() { return setting("NULLGPU_NO_NVML", 0) ? DRIVER_NOT_LOADED : SUCCESS; }

Status nvmlInit_v2() { return nvmlInit(); }

Status nvmlInitWithFlags(unsigned) { return nvmlInit(); }

Status nvmlShutdown() { return SUCCESS; }

const char* nvmlErrorString(int) { return "an error of the null GPU"; }

Status nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, setting("NULLGPU_COUNT", 1)); }

Status nvmlDeviceGetHandleByIndex_v2(unsigned index, long* device) { return answer(device, index + 1); }

Status nvmlDeviceGetHandleByUUID(const char* uuid, long* device) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    const char* prefix = visible && strncmp(visible, "MIG-", 4) == 0 ? "MIG-" : "GPU-";
    return strncmp(uuid, prefix, 4) ? NOT_FOUND : answer(device, uuid[strlen(uuid) - 1] - '0');
}

Status nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long instance, long* device) { return answer(device, instance); }

Status nvmlDeviceGetUUID(long device, char* uuid, unsigned size) {
    snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012lx", device);
    return SUCCESS;
}

Status nvmlDeviceGetPowerUsage(long device, unsigned* milliwatts) { return answer(milliwatts, 1000 * watts(device)); }

Status nvmlDeviceGetEnforcedPowerLimit(long, unsigned* milliwatts) { return answer(milliwatts, 400'000); }

Status nvmlDeviceGetTotalEnergyConsumption(long device, unsigned long long* millijoules) {
    const auto time = std::chrono::steady_clock::now().time_since_epoch();
    return answer(millijoules, time / std::chrono::milliseconds(100) * 100 * watts(device));
}

Status nvmlDeviceGetClockInfo(long, int clock, unsigned* megahertz) {
    return answer(megahertz, clock != SM_CLOCK ? 1593 : throttled() ? 900 : 1410);
}

Status nvmlDeviceGetTemperature(long, int, unsigned* celsius) { return answer(celsius, 55); }

Status nvmlDeviceGetCurrentClocksEventReasons(long, unsigned long long* reasons) {
    return answer(reasons, throttled() ? POWER_CAP : 0);
}

// torch looks these up when it runs out of memory.
Status nvmlDeviceGetHandleByPciBusId_v2(const char*, long* device) { return answer(device, 1); }

Status nvmlDeviceGetComputeRunningProcesses(long, unsigned* count, void*) { return answer(count, 0); }

Status nvmlDeviceGetGpuFabricInfoV() { return NOT_SUPPORTED; }

Status nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }

Status nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }

Status nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer(version, 13000); }
}
