// The CUDA driver, as far as Triton's kernels and the kernels that torch compiles at run time need it.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cupti_driver_cbid.h>
#include <dlfcn.h>

#include <cstring>

#include "null_gpu.h"

using namespace null_gpu;

static char context, module;

static CUresult succeed() { return CUDA_SUCCESS; }

// A function's handle is its name.
static CUresult launch(uint32_t callback_id, CUfunction function, CUstream stream) {
    enqueue(Call(callback_id, true), stream, kernel(reinterpret_cast<const char*>(function)));
    return CUDA_SUCCESS;
}

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
    void* own = dlsym(RTLD_DEFAULT, name);
    *function = own ? own : reinterpret_cast<void*>(succeed);
    if (found) *found = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// NVRTC asks for the driver's private functions, and compiles without them.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

CUresult cuInit(unsigned) { return CUresult(start_driver()); }

CUresult cuDeviceGetCount(int* count) {
    *count = device_count();
    return driver_is_started() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
    *device = index;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
    *value = attribute(which);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    *flags = 0, *active = has_context(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* retained, CUdevice device) {
    *retained = reinterpret_cast<CUcontext>(&context);
    return CUresult(make_context(device));
}

CUresult cuCtxGetCurrent(CUcontext* current) {
    *current = reinterpret_cast<CUcontext>(&context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return cuDeviceGet(device, current_device); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return CUresult(cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}

CUresult cuModuleLoadData(CUmodule* loaded, const void*) {
    *loaded = reinterpret_cast<CUmodule>(&module);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* loaded, const char*) { return cuModuleLoadData(loaded, nullptr); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
    *function = reinterpret_cast<CUfunction>(strdup(name));
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
    if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *static_cast<CUdeviceptr*>(value) = pointer;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
    return launch(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, function, stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
    return launch(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, function, config->hStream);
}
}
