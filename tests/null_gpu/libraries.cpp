// cuBLAS, cuFFT, cuSPARSE and cuDNN. A function that would compute launches one kernel of its own name, and none asks
// for a workspace. Pointers and enumerations that are not used have no names, and plain types.
#include <cudnn.h>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

// The handle of each library. cuFFT's plans are numbers, and its kernels go to the default stream.
struct Handle {
    void* stream = nullptr;
};

int create(Handle** handle) {
    *handle = new Handle;
    return 0;
}

int set_stream(Handle* handle, void* stream) {
    handle->stream = stream;
    return 0;
}

template <class Status = int>
Status no_bytes(size_t* size) {
    *size = 0;
    return Status(0);
}

}  // namespace

extern "C" {

// The stubs that build.py writes call this for each function that computes and takes a handle first.
int null_gpu_compute(const char* name, Handle* handle) { return launch_from_library(name, handle->stream); }

int cublasCreate_v2(Handle** handle) { return create(handle); }

int cublasSetStream_v2(Handle* handle, void* stream) { return set_stream(handle, stream); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    *found = 1;
    return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, void* stream) {
    return launch_from_library(__func__, stream);
}

int cufftXtMakePlanMany(int, int, void*, void*, long long, long long, int, void*, long long, long long, int, long long,
                        size_t* workspace, int) {
    return no_bytes(workspace);
}

int cufftXtExec(int, void*, void*, int) { return launch_from_library(__func__, nullptr); }

int cusparseCreate(Handle** handle) { return create(handle); }

int cusparseSetStream(Handle* handle, void* stream) { return set_stream(handle, stream); }

int cusparseSpMM_bufferSize(void*, int, int, void*, void*, void*, void*, void*, int, int, size_t* size) {
    return no_bytes(size);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return cudnnStatus_t(create(reinterpret_cast<Handle**>(handle))); }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    return cudnnStatus_t(set_stream(reinterpret_cast<Handle*>(handle), stream));
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
    *stream = static_cast<cudaStream_t>(reinterpret_cast<Handle*>(handle)->stream);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
    static char any;
    *descriptor = reinterpret_cast<cudnnBackendDescriptor_t>(&any);
    return CUDNN_STATUS_SUCCESS;
}

// Each convolution and each attention has one engine, with no notes and no workspace.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t* count, void* values) {
    if (count) *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS;
    if (values && wanted && type == CUDNN_TYPE_INT64) *static_cast<int64_t*>(values) = 0;
    if (values && wanted && type == CUDNN_TYPE_INT32) *static_cast<int32_t*>(values) = 0;
    return CUDNN_STATUS_SUCCESS;
}

using Tensor = cudnnTensorDescriptor_t;

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                       cudnnBatchNormOps_t, Tensor, Tensor, Tensor,
                                                                       Tensor, cudnnActivationDescriptor_t,
                                                                       size_t* size) {
    return no_bytes<cudnnStatus_t>(size);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                cudnnBatchNormOps_t, Tensor, Tensor, Tensor, Tensor,
                                                                Tensor, Tensor, cudnnActivationDescriptor_t,
                                                                size_t* size) {
    return no_bytes<cudnnStatus_t>(size);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                   cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
                                                                   Tensor, size_t* size) {
    return no_bytes<cudnnStatus_t>(size);
}
}
